"""Everything that mlfleet relies on in Airflow beyond its public interface.

``FACTS`` lists it all, the Fleet page's reads of the database included, for a test and for ``mlfleet doctor``.
The scheduler imports this module, so it imports nothing else of mlfleet's.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import airflow
import structlog
from airflow.sdk import conf
from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_KEY, XCOM_SKIPMIXIN_SKIPPED
from airflow.sdk.bases.xcom import BaseXCom as BaseXCom
from airflow.sdk.crypto import get_fernet
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.exceptions import AirflowException, AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.xcom import XCom as XCom
from airflow.sdk.log import mask_secret as mask_secret
from cryptography.fernet import InvalidToken

#: The method that Airflow resumes a task with when the deferral itself failed, and the cause if it timed out.
DEFERRAL_FAILED = "__fail__"
DEFERRAL_TIMED_OUT = "Trigger timeout"
#: The argument of a deferral by which the scheduler knows our tasks. It is empty, but release 0.1 put the goal in it.
GOAL_ARGUMENT = "mlfleet_goal"
#: The versions of Airflow on which ``guard_resumes`` has been tested. On any other, the executor is left alone.
GUARDED_VERSIONS = ("3.3.1", "3.3.2")
_FAILURE_EVENT = "Task failed with exception"
_GUARDED = "_MLFLEET_RESUMES_GUARDED"


class Fact(NamedTuple):
    """Something that is true of Airflow as long as its ``file`` holds each of ``evidence``."""

    statement: str
    file: str
    evidence: tuple[str, ...]


_RUNNER = "sdk/execution_time/task_runner.py"
_ROUTES = "api_fastapi/execution_api/routes/task_instances.py"
FACTS = (
    Fact("a task can ask for states", _RUNNER, ("SUPERVISOR_COMMS:", "def get_task_states(", "def get_dr_count(")),
    Fact("a mapped task's state is keyed by id and index", _ROUTES, ('f"{task.task_id}_{task.map_index}"',)),
    Fact("a task is retried until max_tries", _ROUTES, ("try_number <= max_tries",)),
    Fact("a retry policy can end the retries", _RUNNER, ("policy.evaluate(", "decision.action == RetryAction.FAIL")),
    Fact("a failed task's stack is logged", _RUNNER, (f'log.exception("{_FAILURE_EVENT}")',)),
    Fact(
        "a clear renews the task's trace context and max_tries",
        "models/taskinstance.py",
        ("ti.context_carrier = new_task_run_carrier(", "ti.max_tries = ti.try_number + task.retries"),
    ),
    Fact(
        "fields are rendered by _do_render_template_fields",
        "sdk/definitions/mappedoperator.py",
        ("unmapped_task._do_render_template_fields(",),
    ),
    Fact("rendered fields are masked before they are stored", _RUNNER, ("redact(serialized, field)",)),
    Fact("a mapped task keeps its fixed arguments", "sdk/definitions/mappedoperator.py", ("partial_kwargs:",)),
    Fact("a failed deferral resumes the task", "sdk/bases/operator.py", (f'"{DEFERRAL_FAILED}"', DEFERRAL_TIMED_OUT)),
    Fact("the test commands run inline", "sdk/execution_time/supervisor.py", ("class InProcessSupervisorComms",)),
    Fact("a task can start a run", _RUNNER, ("TriggerDagRun(", "ErrorType.DAGRUN_ALREADY_EXISTS")),
    Fact("a task can skip others", _ROUTES, ("/skip-downstream",)),
    Fact("an XCom keeps a task skipped", "ti_deps/deps/not_previously_skipped_dep.py", ("XCOM_SKIPMIXIN_SKIPPED",)),
    Fact("a command can read the database", "sdk/execution_time/supervisor.py", ("_AIRFLOW_PROCESS_CONTEXT",)),
    Fact("the scheduler asks the executor before failing a task", "jobs/scheduler_job_runner.py", (".has_task(ti)",)),
    Fact(
        "LocalExecutor reports each worker's exit",
        "executors/local_executor.py",
        ("def _process_workloads(self, workload_list)", "self.change_state(key, state)"),
    ),
    Fact("the Fleet page can read XComs", "models/xcom.py", ("class XComModel(",)),
    Fact("the Fleet page can read rendered fields", "models/renderedtifields.py", ("rendered_fields:",)),
    Fact(
        "the Fleet page can check a login",
        "api_fastapi/core_api/security.py",
        ("GetUserDep =", "def requires_access_dag(", "def requires_access_view("),
    ),
)


def broken_facts() -> list[str]:
    """Return the facts that the installed Airflow's source no longer bears out."""

    def holds(fact: Fact) -> bool:
        files = [file for folder in airflow.__path__ if (file := Path(folder, fact.file)).is_file()]
        return bool(files) and all(text in files[0].read_text(encoding="utf-8") for text in fact.evidence)

    return [fact.statement for fact in FACTS if not holds(fact)]


def in_task() -> bool:
    """Say whether this is a task or a trigger. The API server and commands cannot make every call that they can."""
    return getattr(task_runner, "SUPERVISOR_COMMS", None) is not None


def runs_inline() -> bool:
    """Say whether this is ``airflow tasks test`` or ``airflow dags test``, which have no triggerer."""
    return type(getattr(task_runner, "SUPERVISOR_COMMS", None)).__name__ == "InProcessSupervisorComms"


def is_tasks_test() -> bool:
    return sys.argv[1:3] == ["tasks", "test"]


def has_connection(conn_id: str) -> bool | None:
    """Ask the API server itself, since a hook reports its outage as "no such connection". None if it is away."""
    try:
        reply = task_runner.SUPERVISOR_COMMS.send(comms.GetConnection(conn_id=conn_id))
    except Exception as error:
        reply = error.error if isinstance(error, AirflowRuntimeError) else comms.ErrorResponse()
    if not isinstance(reply, comms.ErrorResponse):
        return True
    return False if reply.error == ErrorType.CONNECTION_NOT_FOUND else None


def task_states(dag_id: str, run_id: str, task_ids: Collection[str], map_index: int | None) -> dict[str, str | None]:
    states = task_runner.RuntimeTaskInstance.get_task_states(
        dag_id=dag_id, run_ids=[run_id], task_ids=list(task_ids), map_index=map_index
    )
    return dict(states.get(run_id, {}))


def count_runs(dag_id: str, states: list[str], run_ids: list[str] | None = None) -> int:
    return task_runner.RuntimeTaskInstance.get_dr_count(dag_id=dag_id, run_ids=run_ids, states=states)


def start_run(dag_id: str, run_id: str, conf: dict[str, Any]) -> bool:
    """Return False if the run exists. ``TriggerDagRunOperator`` would end the caller, and can start only one."""
    reply = task_runner.SUPERVISOR_COMMS.send(comms.TriggerDagRun(dag_id=dag_id, run_id=run_id, conf=conf))
    return not (isinstance(reply, comms.ErrorResponse) and reply.error == ErrorType.DAGRUN_ALREADY_EXISTS)


def skip_tasks(tasks: Collection[tuple[str, int]]) -> None:
    """Skip tasks of this run by id and map index, deferred ones too, and go on. ``SkipMixin`` would end the caller."""
    task_runner.SUPERVISOR_COMMS.send(comms.SkipDownstreamTasks(tasks=list(tasks)))


def skipping_xcom(task_ids: list[str]) -> tuple[str, Any]:
    """Return the XCom by which a task with ``_can_skip_downstream`` skips these, also after they are cleared."""
    return XCOM_SKIPMIXIN_KEY, {XCOM_SKIPMIXIN_SKIPPED: task_ids}


def is_expanded_over(task: Any, argument: str) -> bool:
    """Say whether a running task is mapped, and was not given this argument in ``partial``."""
    declared = dag.task_dict.get(task.task_id) if (dag := task.get_dag()) else None
    return isinstance(declared, MappedOperator) and argument not in declared.partial_kwargs


def clear_stamp(ti: Any) -> str:
    """Return a text that changes when this task instance is cleared, and at no other time.

    It is the trace context, which Airflow renews at a clear whether or not tracing is on. The run's
    ``clear_number`` would also change when any other task is cleared.
    """
    return json.dumps(carrier, sort_keys=True) if (carrier := getattr(ti, "context_carrier", None)) else ""


@functools.cache
def guard_resumes() -> None:
    """In a scheduler, keep LocalExecutor from failing a task of ours that resumes quickly from a deferral.

    A task is deferred before its worker has exited, and the executor reports that exit under the same key as the
    resumed task. The scheduler fails a queued or running task on such a report unless ``has_task`` says that the
    executor still has it. LocalExecutor never says so, as it does not track what it has handed out. So count that.
    Upstream: https://github.com/apache/airflow/issues/72716 and https://github.com/apache/airflow/issues/67287.
    """
    if airflow.__version__ not in GUARDED_VERSIONS:
        return
    from airflow.executors.local_executor import LocalExecutor

    executor: Any = LocalExecutor
    hand_out, report, has_task = executor._process_workloads, executor.change_state, executor.has_task
    workers = Counter[Any]()

    def counting_hand_out(self: Any, workloads: Any) -> None:
        workers.update(workload.key for workload in workloads)
        hand_out(self, workloads)

    def counting_report(self: Any, key: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        if state in ("success", "failed"):
            workers[key] -= 1
            if workers[key] <= 0:
                del workers[key]
        report(self, key, state, *args, **kwargs)

    def has_resumed_task(self: Any, ti: Any) -> bool:
        return bool(has_task(self, ti) or (ti.key in workers and GOAL_ARGUMENT in (ti.next_kwargs or {})))

    executor._process_workloads = counting_hand_out
    executor.change_state = counting_report
    executor.has_task = has_resumed_task
    os.environ[_GUARDED] = "true"


def executor_name() -> str:
    """Return the executor's class name, or a text that is none if several are configured."""
    executors = str(conf.get("core", "executor", fallback=""))
    return executors if "," in executors else executors.rpartition(".")[2]


def resumes_safely() -> bool:
    """On a worker, say whether the task may resume before this worker has exited.

    LocalExecutor's workers inherit the scheduler's environment. Celery follows only a task's latest message.
    """
    executor = executor_name()
    return executor == "CeleryExecutor" or (executor == "LocalExecutor" and _GUARDED in os.environ)


def log_without_stack(error: BaseException) -> None:
    """Make Airflow end the task's log with this error's message, where it would print its stack."""

    def shorten(logger: Any, level: str, line: dict[str, Any]) -> dict[str, Any]:
        if line.get("event") == _FAILURE_EVENT and sys.exception() is error:
            line["event"] = str(error)
            line.pop("exc_info", None)
        return line

    # The list is changed in place, because existing loggers hold a reference to it.
    processors = structlog.get_config()["processors"]
    others = [each for each in processors if getattr(each, "__code__", None) is not shorten.__code__]
    processors[:] = [shorten, *others]


def read_database_directly() -> None:
    """Do as Airflow's own commands do. Otherwise the SDK takes the process for a worker, and skips the database."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"


def variable_keys(prefix: str) -> list[str]:
    """List the Variables' keys in the API server or a command, which cannot ask the SDK for a listing."""
    from airflow.models.variable import Variable as Row
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with create_session(scoped=False) as session:
        return list(session.scalars(select(Row.key).where(Row.key.startswith(prefix, autoescape=True))))


def encrypt(text: str) -> str:
    """Encrypt with ``[core] fernet_key``. With no key the text stays plain."""
    with suppress(AirflowException):
        return get_fernet().encrypt(text.encode()).decode()
    return text


def decrypt(text: str) -> str:
    """Return the text as it is if ``[core] fernet_key`` does not open it."""
    with suppress(AirflowException, InvalidToken):
        return get_fernet().decrypt(text.encode()).decode()
    return text

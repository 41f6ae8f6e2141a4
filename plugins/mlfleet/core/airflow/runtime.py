"""What a goal asks of the Airflow that it runs in, without stalling the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from pydantic import ValidationError

from mlfleet.core.airflow import internals
from mlfleet.core.airflow.internals import in_task as in_task
from mlfleet.core.airflow.internals import is_tasks_test as is_tasks_test
from mlfleet.core.airflow.internals import runs_inline as runs_inline
from mlfleet.core.airflow.settings import PLAIN_COPY
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TryAgain, Unavailable, WrongRequest
from mlfleet.core.identity import Holding, Owner
from mlfleet.core.reconcile import withdrawal
from mlfleet.core.reconcile.goal import Terms, task_log

T = TypeVar("T")

#: XCom keys. ``status`` is the latest line for people; ``outcome`` is how the try ended, for programs; ``work``
#: is the task's ``Holding``, for the janitor; ``memory`` is that of a goal that publishes it.
STATUS_KEY = "status"
OUTCOME_KEY = "outcome"
WORK_KEY = "work"
MEMORY_KEY = "memory"
ENDED_STATES = frozenset({"failed", "skipped", "success", "upstream_failed", "removed"})
_STATE_READ_TRIES = 3


@functools.cache
def _airflow_thread(pid: int) -> ThreadPoolExecutor:
    # One thread, because the test commands' channel to Airflow is not thread-safe. A fork needs its own.
    return ThreadPoolExecutor(1, thread_name_prefix=f"mlfleet-airflow-{pid}")


async def ask_airflow(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Run a blocking call to Airflow (a connection, a Variable, a state) in a thread."""
    call = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_airflow_thread(os.getpid()), call)


async def request(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """As ``ask_airflow``, but a failure raises ``TryAgain``, so that an outage is waited out."""
    try:
        return await ask_airflow(function, *args, **kwargs)
    except Exception as error:
        raise TryAgain(f"Airflow is not answering: {type(error).__name__}") from error


async def connection(conn_id: str) -> Connection:
    for _ in range(2):
        with suppress(AirflowNotFoundException):
            return await ask_airflow(BaseHook.get_connection, conn_id)
        if not in_task():
            break
        exists = await ask_airflow(internals.has_connection, conn_id)
        if exists is None:
            raise TryAgain(f"Airflow did not answer when asked for the connection {conn_id!r}")
        if not exists:
            break
    raise Unavailable(f"There is no connection {conn_id!r}; add it under Admin > Connections or name another")


async def has_connection(conn_id: str) -> bool:
    with suppress(WrongRequest):
        return bool(await connection(conn_id))
    return False


async def task_states(
    dag_id: str, run_id: str, task_ids: Collection[str], map_index: int | None = None
) -> dict[str, str | None]:
    """Return the state of each task instance that exists, keyed by ``state_key``.

    ``train[0]`` and ``train_0`` share a key, so ask about one task id where it matters whose state it is.
    """
    return await request(internals.task_states, dag_id, run_id, task_ids, map_index)


async def task_state(task: Owner, *, missing: str | None = None) -> str | None:
    """Return None for a task instance that has no state yet, and ``missing`` for one that does not exist."""
    return (await task_states(task.dag_id, task.run_id, [task.task_id], task.map_index)).get(state_key(task), missing)


def state_key(owner: Owner) -> str:
    return owner.task_id if owner.map_index < 0 else f"{owner.task_id}_{owner.map_index}"


async def skip_tasks(tasks: Collection[tuple[str, int]]) -> None:
    """Skip tasks of the caller's own run, unless they are running. Only a worker can."""
    await ask_airflow(internals.skip_tasks, tasks)


async def start_run(dag_id: str, run_id: str, conf: dict[str, Any]) -> bool:
    """Trigger a run of another DAG. Return False if it has a run of this id already."""
    return await request(internals.start_run, dag_id, run_id, conf)


async def queued_runs(dag_id: str) -> int:
    return await request(internals.count_runs, dag_id, ["queued"])


async def run_is_active(dag_id: str, run_id: str) -> bool:
    return await request(internals.count_runs, dag_id, ["queued", "running"], [run_id]) > 0


async def publish(owner: Owner, key: str, value: Any) -> None:
    """Set an XCom of the owner's. Failing to show a status must not fail the work."""
    try:
        if key not in (WORK_KEY, MEMORY_KEY):
            await ask_airflow(copy_for_rest_api, owner, key, value)
        await ask_airflow(internals.XCom.set, key, value, **_ids(owner))
    except Exception as error:
        task_log.warning("Could not publish the XCom %r: %r", key, error)


def copy_for_rest_api(owner: Owner, key: str, value: Any) -> None:
    """Call this before setting an XCom that a command reads. From an XCom backend it would get only an address."""
    if internals.XCom is not internals.BaseXCom:
        set_past_backend(owner, PLAIN_COPY + key, value)


def set_past_backend(owner: Owner, key: str, value: Any) -> None:
    """Set an XCom in Airflow's own database, which is all that the scheduler and the API server read."""
    internals.BaseXCom.set(key, value, **_ids(owner))


async def posted(owner: Owner, key: str) -> Any:
    """Return an XCom that was created through the REST API, which no XCom backend has seen."""
    return await request(internals.BaseXCom.get_one, key=key, **_ids(owner))


async def published(owner: Owner, key: str) -> Any:
    return await request(internals.XCom.get_one, key=key, **_ids(owner))


async def holding(owner: Owner) -> Holding | None:
    """Return what the task says is its work. None if it has not said: it has not started, or is between tries."""
    with suppress(ValidationError):
        return Holding.model_validate(await published(owner, WORK_KEY))
    return None


async def reason_to_withdraw(terms: Terms) -> str | None:
    """Say why a kill should stop the work, or return None to leave it."""
    return withdrawal.after_kill(await marked_ended(terms.owner), terms, utcnow())


async def marked_ended(owner: Owner) -> str | None:
    """Say how the task was ended from outside. None if it was not, or if that cannot be learned."""
    for _ in range(_STATE_READ_TRIES):
        try:
            state = await task_state(owner)
            # A triggerer that was frozen can wake after the task has ended by itself, elsewhere.
            if state == "success" and await published(owner, OUTCOME_KEY) == {"kind": "done"}:
                return None
        except Exception as error:
            task_log.warning("Could not read the task's state: %r", error)
            await asyncio.sleep(0.3)
        else:
            return f"the task is marked {state}" if state in ENDED_STATES else None
    return None


def _ids(owner: Owner) -> dict[str, Any]:
    return owner.model_dump(include={"dag_id", "task_id", "run_id", "map_index"})

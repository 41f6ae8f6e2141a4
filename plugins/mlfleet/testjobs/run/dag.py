"""The DAG of a suite, and of every other matrix that has a ``schedule``. Parsing reaches no service."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from airflow.sdk import DAG, BaseOperator, CronTriggerTimetable, Param, TriggerRule, get_parsing_context, task_group

from mlfleet.core.airflow import settings
from mlfleet.core.airflow.params import param
from mlfleet.core.aws.account import DEFAULT_CONN_ID
from mlfleet.core.identity import fingerprint
from mlfleet.dsort import DsortOperator
from mlfleet.testjobs import s3
from mlfleet.testjobs.cause.forms import QUESTIONS, Question
from mlfleet.testjobs.cause.operators import AnswerOperator, PlanQuestionOperator
from mlfleet.testjobs.matrix.catalogue import Timing, scheduled_matrices, timing_of
from mlfleet.testjobs.publish.notify import NotifyOperator
from mlfleet.testjobs.run.operators import AUTO, PlanTestsOperator, ReportOperator, RunTestOperator
from mlfleet.testjobs.run.params import accepting, variables_param
from mlfleet.testjobs.run.results import PLAN, REPORT, RESHARD, SUPERSEDE, TRAIN
from mlfleet.testjobs.run.supersede import SupersedeOperator

#: The pool limits the instances. A limit on runs would keep the night's run queued behind pull requests, and a new
#: push behind the very run that it is to end.
_MAX_ACTIVE_RUNS = 10_000
_ABOUT = """### Training tests

Runs each test of a matrix within the pool's limit, and writes one report. Open it from the **report** task's links.

- **reshard** runs only if the matrix asks for it.
- **train** runs as many jobs as its test needs, and fails unless the test passed.
- The run fails if a test outside quarantine did not pass, or if any test was cut short.
- **supersede** ends this run when a newer one has the same key, or when its time limit has passed.
- **notify** tells each owner what has changed.
- To run one test again, clear its **train** task with its downstream tasks.
"""


def suite_dag(
    dag_id: str = "training_tests",
    matrix: str = "training_tests.yaml",
    *,
    schedule: str | None = None,
    other_matrices: bool = False,
    aws_conn_id: str | None = DEFAULT_CONN_ID,
    region_name: str | None = None,
    signed_link: bool = False,
    **options: Any,
) -> DAG:
    """Return the DAG that runs a matrix's tests and writes their report.

    It also makes ``<dag_id>_compare`` and ``<dag_id>_bisect``, which run only when they are asked to.

    :param matrix: the file that a run takes unless it names another, from the include folder.
    :param schedule: a cron expression in UTC, for a matrix that has no ``schedule`` key of its own.
    :param other_matrices: also make a DAG for each other matrix in the include folder that has a ``schedule``, with
        the id ``<dag_id>.<the file's name>``. Say this in one call only.
    :param signed_link: have the report's link open with no login, for up to seven days.
    :param options: go to Airflow's ``DAG``, such as ``tags`` or ``default_args``.
    """
    account = {"aws_conn_id": aws_conn_id, "region_name": region_name}
    defaults = {"deferrable": True, "retries": 2, "signed_link": signed_link} | options.get("default_args", {})
    tags = ["mlfleet", "training", *options.get("tags", ())]
    options = {"max_active_runs": _MAX_ACTIVE_RUNS} | options | {"default_args": defaults, "tags": tags}
    # Each task parses this file again, and needs no schedule and no other DAG.
    in_own_task = get_parsing_context().dag_id == dag_id
    if other_matrices and not in_own_task:
        for name, timing in scheduled_matrices(settings.include_folder(), besides=matrix).items():
            _dag(f"{dag_id}.{_id_of(name)}", name, timing, account, options, dag_id)
    for question in () if in_own_task else QUESTIONS:
        _question_dag(question, dag_id, matrix, account, options)
    return _dag(dag_id, matrix, Timing() if in_own_task else timing_of(matrix, schedule), account, options, dag_id)


def _id_of(matrix: str) -> str:
    """Return a plain file's name, and for any other something that no second file has."""
    stem = matrix.removesuffix(".yaml")
    plain = stem.isascii() and stem.replace("_", "").replace("-", "").isalnum() and len(stem) <= 100
    return stem if plain else f"{s3.slug(PurePosixPath(matrix).stem, 60)}.{fingerprint(matrix, 6)}"


def _dag(
    dag_id: str, matrix: str, timing: Timing, account: dict[str, Any], options: dict[str, Any], suite_id: str
) -> DAG:
    params = _params(matrix)
    usual: dict[str, Any] = {
        "schedule": CronTriggerTimetable(timing.schedule, timezone="UTC") if timing.schedule else None,
        "catchup": False,
        "description": f"The tests of {matrix}",
        "doc_md": _ABOUT,
    }
    fields: dict[str, Any] = usual | options | {"params": params}
    if timing.problem:
        # Raising would take every DAG of the file with it.
        quoted = "".join(f"    {line}\n" for line in timing.problem.splitlines())
        fields["doc_md"] = f"### The matrix does not load\n\n{quoted}\nEvery run fails until it is mended.\n\n{_ABOUT}"
        fields |= {"description": timing.problem[:1000], "tags": [*fields["tags"], "broken matrix"]}
    with DAG(dag_id, **fields) as dag:
        asked: dict[str, Any] = {name: dag.param(name) for name in params}
        time_limit = asked.pop("time_limit")
        plan, report = PlanTestsOperator(task_id=PLAN, **asked, **account), ReportOperator(task_id=REPORT, **account)
        _add_tasks(plan, report, partial(NotifyOperator, bisect_dag_id=f"{suite_id}_bisect"), account)
        SupersedeOperator(task_id=SUPERSEDE, key=asked["supersede"], time_limit=time_limit)
    return dag


def _question_dag(
    question: Question, suite_id: str, matrix: str, account: dict[str, Any], options: dict[str, Any]
) -> None:
    suites = _params(matrix)
    params = {name: suites[name] for name in question.shared_params} | question.params()
    params["time_limit"] = suites["time_limit"]
    fields: dict[str, Any] = options | {"params": params}
    # With no schedule there is nothing to pause, and a search that a suite starts must not wait for a person.
    fields |= {"description": question.description, "doc_md": question.about, "is_paused_upon_creation": False}
    fields.pop("dag_display_name", None)
    with DAG(f"{suite_id}_{question.name}", **fields) as dag:
        asked: dict[str, Any] = {name: dag.param(name) for name in params}
        SupersedeOperator(task_id=SUPERSEDE, key=None, time_limit=asked.pop("time_limit"))
        plan = PlanQuestionOperator(
            task_id=PLAN, planner=question.planner, matrix=asked.pop("matrix"), asked=asked, **account
        )
        _add_tasks(plan, AnswerOperator(task_id=REPORT, **account), question.notify, account)


def _add_tasks(
    plan: PlanTestsOperator, report: ReportOperator, notify: Callable[..., BaseOperator] | None, account: dict[str, Any]
) -> None:
    output: Any = plan.output
    reshard = DsortOperator(
        task_id=RESHARD,
        spec=output["spec"],
        output_to=output["shards"],
        timeout=output["reshard_timeout"],
        poll_interval=output["poll_interval"],
    )
    # A teardown, so that it still runs when the run is marked failed. Without it such a run would end green.
    report.as_teardown(on_failure_fail_dagrun=True)
    group_id, task_id = TRAIN.split(".")
    name = f"{{{{ ti.xcom_pull('{PLAN}', key='test_' ~ ti.map_index).test.name }}}}"

    # A mapped group, since each instance of a mapped task would pull the whole plan.
    @task_group(group_id=group_id)
    def one_test(test: Any) -> None:
        rule = TriggerRule.NONE_FAILED
        reshard >> RunTestOperator(task_id=task_id, trigger_rule=rule, map_index_template=name, **account) >> report

    one_test.expand(test=plan.output)
    # A teardown too, so that it follows a failed report, and so that a notifier that is down does not fail the run.
    if notify:
        report >> notify(task_id="notify", retry_delay=timedelta(minutes=1), **account).as_teardown()


def _params(matrix: str) -> dict[str, Param]:
    return {
        "tests": param([], "Tests", "The names of the tests to run, one a line. Leave it empty for all."),
        "tags": param([], "Tags", "Run only the tests that have one of these tags."),
        "matrix": param(matrix, "Matrix", "The file that lists the tests, from the include folder.", minLength=1),
        "variables": variables_param("Variables", "Other values for the matrix's variables"),
        "supersede": param(
            None, "Supersede key", "This run ends older runs that have the same key, such as a pull request's number."
        ),
        # A switch has no third position, so the form would draw the default as off.
        "record": param(
            AUTO,
            "Feed the baselines",
            "Whether later runs are compared with this one. A run that keeps passes does so only on Yes.",
            type=["string", "null"],
            enum=[AUTO, "yes", "no"],
            values_display={
                AUTO: "Yes, unless the run has a supersede key, other variables, an upload or a run to repeat",
                "yes": "Yes",
                "no": "No",
            },
            **accepting(enum=[AUTO, "yes", "no", True, False, None]),
        ),
        "time_limit": param(
            None,
            "Time limit",
            "Seconds after which the run ends itself and stops its jobs.",
            type="number",
            exclusiveMinimum=0,
        ),
        "again": param(
            None,
            "Keep the passes of",
            "An earlier run's id. The tests that passed there, and have not changed, are not run again.",
        ),
        "upload": param(None, "Upload", "Leave this empty. mlfleet test --upload sets it.", type="integer"),
    }

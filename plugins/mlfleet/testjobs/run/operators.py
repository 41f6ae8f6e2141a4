"""The tasks of ``training_tests``: the plan, each test's job and verdict, the reruns' plans, and the report."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from airflow.sdk import BaseOperatorLink, Context, conf

from mlfleet.core.airflow import internals, runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WorkFailed, WrongRequest
from mlfleet.core.inputs.arguments import flag, is_unset
from mlfleet.core.inputs.config import Source
from mlfleet.core.reconcile.goal import Goal, Terms, task_log
from mlfleet.core.reconcile.operator import AWS_FIELDS, AwsTask, ReconcileOperator
from mlfleet.core.reconcile.steps import Done
from mlfleet.core.text import first_few
from mlfleet.pool.inventory import read_pool
from mlfleet.pool.model import PoolRef
from mlfleet.sagemaker.links import JobLink, LogsLink
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.matrix.model import Names
from mlfleet.testjobs.model import Expectation, PlannedTest, Result, RunSettings, Verdict
from mlfleet.testjobs.run.conclusion import Report, plan_reruns, write_report
from mlfleet.testjobs.run.plan import RunPlan, make_plan
from mlfleet.testjobs.run.quick import QuickOperator
from mlfleet.testjobs.run.results import REQUEST_KEY, RESHARD, RESULT_KEY, ROUNDS, SETTINGS_KEY, TICKET_KEY, judge_test

_NAMED_FAILURES = 10


def planned(planner: str, field: str | None = None) -> Any:
    """Return a template field's value: the planned test of the task's own group, or one field of it.

    Airflow's own mapped arguments would each pull the whole plan, which costs the square of the number of tests.
    """

    def planned_test(context: Context, jinja_env: Any) -> Any:
        ti = context["ti"]
        test = ti.xcom_pull(task_ids=planner, key=f"test_{ti.map_index}")
        if test is None:  # The run was planned before an upgrade.
            test = ti.xcom_pull(task_ids=planner)[ti.map_index]
        return test.get(field) if field else test

    return planned_test


def _publish_tests(tests: Sequence[PlannedTest], context: Context) -> list[dict[str, Any]]:
    groups = [test.model_dump(mode="json") for test in tests]
    context["ti"].xcom_push("names", [planned.test.name for planned in tests])
    for index, group in enumerate(groups):
        task_log.info("Map index %d is %s", index, group["test"]["name"])
        context["ti"].xcom_push(f"test_{index}", group)
    return groups


class PlanTestsOperator(QuickOperator):
    """Check the matrix, upload the scripts, and return the arguments of each test's group of tasks.

    It also publishes ``names``, ``folder``, ``artifacts``, ``owners``, ``supersede``, and the reshard's ``spec``,
    ``shards``, ``reshard_timeout`` and ``poll_interval``. With no reshard in the matrix, it skips that task.

    :param matrix: a mapping, or the path of a YAML or JSON file. (templated)
    :param tests: the names of the tests to run; empty for all. (templated)
    :param tags: run only the tests that have one of these. (templated)
    :param variables: other values for the matrix's variables. (templated)
    :param supersede: the key by which a newer run ends this one. (templated)
    :param record: whether the run feeds the baselines. By default it does, unless it has a ``supersede`` key or
        overrides a variable. (templated)
    """

    template_fields: Sequence[str] = ("matrix", "tests", "tags", "variables", "supersede", "record", *AWS_FIELDS)
    reason = "Checking the matrix and uploading its scripts"
    #: Has the scheduler read the XCom that skips a task, also after the skipped task is cleared.
    _can_skip_downstream = True

    def __init__(
        self,
        *,
        matrix: Source,
        tests: Names = None,
        tags: Names = None,
        variables: Mapping[str, Any] | None = None,
        supersede: str | None = None,
        record: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.matrix = matrix
        self.tests = tests
        self.tags = tags
        self.variables = variables
        self.supersede = supersede
        self.record = record

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        # In a copy of the released DAG, a task of its own takes each ticket.
        old_dag = bool((dag := self.get_dag()) and "test.ticket" in dag.task_dict)
        dags_test = old_dag and runtime.runs_inline() and not terms.throwaway
        plan = make_plan(
            self.matrix, self.tests, terms.owner, tags=self.tags, variables=self.variables, in_turn=dags_test
        )
        if old_dag:
            _refuse_what_an_old_dag_cannot_do(plan)
        if dags_test:
            await _refuse_to_queue_inline(aws, plan)
        for runs_on in {planned.test.runs_on for planned in plan.tests}:
            await backend_for(runs_on, aws).check([each for each in plan.tests if each.test.runs_on == runs_on])
        settings = self._settings(plan, terms, context)
        for uri, archive in plan.uploads.items():
            await s3.put(aws, uri, archive, "application/gzip")
        return Done(f"Planned {len(plan.picked)} of {len(plan.matrix.tests)} tests", (plan, settings))

    def deliver(self, result: tuple[RunPlan, RunSettings], context: Context) -> Any:
        plan, settings = result
        published: dict[str, Any] = {
            SETTINGS_KEY: settings.model_dump(mode="json"),
            "folder": plan.folder,
            "artifacts": plan.matrix.artifacts,
            "owners": {name: owner.model_dump() for name, owner in plan.matrix.owners.items()},
            "supersede": settings.supersede,
            "poll_interval": plan.matrix.poll_interval,
        }
        if reshard := plan.matrix.reshard:
            published |= {"spec": plan.spec, "shards": plan.shards, "reshard_timeout": reshard.timeout}
        else:
            published |= internals.skipping_xcom([RESHARD])
        for key, value in published.items():
            if value is not None:
                context["ti"].xcom_push(key, value)
        return _publish_tests(plan.tests, context)

    def _settings(self, plan: RunPlan, terms: Terms, context: Context) -> RunSettings:
        matrix, supersede = plan.matrix, None if is_unset(self.supersede) else str(self.supersede)
        return RunSettings(
            folder=plan.folder,
            artifacts=matrix.artifacts,
            matrix=self.matrix if isinstance(self.matrix, str) and plan.origin != "matrix" else "",
            started_at=context["dag_run"].run_after if "dag_run" in context else terms.started_at,
            variables=matrix.variables,
            prices=matrix.prices,
            supersede=supersede,
            record=not (supersede or matrix.overridden) if is_unset(self.record) else flag("record", self.record),
        )


def _refuse_what_an_old_dag_cannot_do(plan: RunPlan) -> None:
    needs = {
        "no reshard": not plan.matrix.reshard,
        "runs_on": any(planned.test.runs_on != "sagemaker" for planned in plan.tests),
        "retries": any(planned.test.retries for planned in plan.tests),
        "better": any(planned.test.is_compared for planned in plan.tests),
    }
    if any(needs.values()):
        raise WrongRequest(
            f"{plan.origin}: it has {' and '.join(what for what, used in needs.items() if used)}, which this DAG is "
            "too old for; copy training_tests.py again from 'mlfleet init'"
        )


async def _refuse_to_queue_inline(aws: Aws, plan: RunPlan) -> None:
    for instance_type, wanted in plan.demand.items():
        assert plan.matrix.pool_bucket
        pool = await read_pool(PoolRef.at(aws, plan.matrix.pool_bucket, instance_type, "training"), owners=False)
        free = max((pool.limit or 0) - (pool.in_use or 0), 0)
        if wanted > free:
            raise WrongRequest(
                f"'airflow dags test' runs one task at a time, so a test that queued for a ticket would wait on "
                f"a holder that cannot run. These tests need {wanted} {instance_type} at once and the pool has "
                f"""{free} free. Pick fewer with --conf '{{"tests": ["{plan.picked[0].name}"]}}', raise the """
                "pool's limit, or trigger the DAG on a scheduler."
            )


class RunTestOperator(AwsTask, ReconcileOperator):
    """Run one test's job, wherever the matrix says that it runs, under that system's operator's rules.

    A SageMaker job takes and gives back its own ticket, which the task publishes as ``ticket``.

    :param planned: the planned test, as ``planned(...)`` gives it. (templated)
    """

    template_fields: Sequence[str] = ("planned", *AWS_FIELDS)
    template_fields_renderers: ClassVar[dict[str, str]] = {"planned": "json"}
    operator_extra_links = (JobLink(), LogsLink())

    def __init__(self, *, planned: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.planned = planned

    def execute(self, context: Context) -> Any:
        test = PlannedTest.model_validate(self.planned)
        self.timeout, self.poll_interval = test.train_timeout, test.poll_interval
        context["ti"].xcom_push(REQUEST_KEY, test.test.request)
        with self._showing_ticket(context):
            return self._execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        with self._showing_ticket(context):
            return super().resume_execution(next_method, next_kwargs, context)

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        test = PlannedTest.model_validate(self.planned)
        return backend_for(test.test.runs_on, self._aws()).goal(test, terms, context)

    def leftover(self, terms: Terms) -> Goal[Any]:
        return backend_for(PlannedTest.model_validate(self.planned).test.runs_on, self._aws()).leftover(terms)

    @contextmanager
    def _showing_ticket(self, context: Context) -> Iterator[None]:
        """However the task leaves the worker: once it is marked, only its release can wait for the job to end."""
        try:
            yield
        finally:
            if own := self.remembered.get("own_ticket"):
                context["ti"].xcom_push(TICKET_KEY, own["ticket"])


class VerdictOperator(QuickOperator):
    """Judge one job of a test by its ending, its log and its JUnit report. The task fails unless it passed.

    Its result is published either way. The report has the last word, as it also knows the reruns and the history.

    :param test: the ``test`` argument that the plan gave this group. (templated)
    """

    template_fields: Sequence[str] = ("test", *AWS_FIELDS)
    reason = "Judging the test"

    def __init__(self, *, test: Mapping[str, Any] | Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.test = test

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        result = await judge_test(aws, Expectation.model_validate(self.test), terms)
        return Done(result.verdict.capitalize(), result)

    def deliver(self, result: Result, context: Context) -> Any:
        given = result.model_dump(mode="json")
        if result.verdict is Verdict.PASSED:
            return given
        context["ti"].xcom_push(RESULT_KEY, given)
        excuse = " (in quarantine)" if result.test.quarantine else ""
        raise WorkFailed(f"{result.test.name}: {result.verdict}{excuse}: {result.reason}", retryable=False)


class PlanRerunsOperator(QuickOperator):
    """Return the tests that need another job: failures with ``retries`` left, and suspected regressions.

    Its task id says which round it plans: ``plan_rerun`` or ``plan_rerun_2``.
    """

    reason = "Looking for tests to run again"

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        planners = [each.planner for each in ROUNDS]
        if self.task_id not in planners[1:]:
            raise WrongRequest(f"task_id: the report finds this task by its id, so use {' or '.join(planners[1:])}")
        tests = await plan_reruns(aws, terms.owner, planners.index(self.task_id) + 1)
        return Done(f"Tests to run again: {len(tests)}", tests)

    def deliver(self, result: list[PlannedTest], context: Context) -> Any:
        return _publish_tests(result, context)


class ReportLink(BaseOperatorLink):
    """A signed address, which opens with no AWS login until it or its credentials expire."""

    name = "Report"
    key = "signed"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return str(operator.links.get(self.key, ""))


class ReportConsoleLink(ReportLink):
    name = "Report in the S3 console"
    key = "console"


class ReportOperator(QuickOperator):
    """Write the run's report and its record, and fail if a test outside quarantine did not pass or any was cut short.

    Make it a teardown with ``on_failure_fail_dagrun=True``, downstream of every verdict and release. Its result
    is published even when it fails, and so are the files, as ``html`` and ``junit``.
    """

    operator_extra_links = (ReportLink(), ReportConsoleLink())
    reason = "Writing the report"
    links: Mapping[str, str] = {}

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        report = await write_report(aws, terms.owner, conf.get("api", "base_url", fallback="") or "")
        uri = report.html_uri
        self.links = {"signed": await s3.signed_link(aws, uri), "console": await s3.console_link(aws, uri)}
        task_log.info("The report is at %s", uri)
        return Done(report.as_json()["summary"], report)

    def deliver(self, result: Report, context: Context) -> Any:
        context["ti"].xcom_push("html", result.html)
        context["ti"].xcom_push("junit", result.junit)
        given = result.as_json()
        if given["passed"]:
            return given
        context["ti"].xcom_push(RESULT_KEY, given)
        failing = [f"{each.test.name} ({each.verdict})" for each in result.results if each.fails_the_run]
        message = f"The run fails on {first_few(failing, _NAMED_FAILURES)}; see {result.html_uri}"
        raise WorkFailed(message, retryable=False)

"""The tasks of a suite's DAG: the plan, each test's experiment, and the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow.sdk import BaseOperatorLink, Context, conf
from airflow.sdk.exceptions import AirflowRescheduleException

from mlfleet.core import migrations, sealing, secrets
from mlfleet.core.airflow import internals, runtime
from mlfleet.core.airflow.settings import fernet_key
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import Unavailable, WorkFailed, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.inputs.arguments import flag, is_unset
from mlfleet.core.inputs.config import Source, is_inline
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.operator import AWS_FIELDS, AwsTask, ReconcileOperator
from mlfleet.core.reconcile.steps import Done
from mlfleet.core.reconcile.tries import task_of
from mlfleet.sagemaker.links import JobLink, LogsLink
from mlfleet.testjobs import named_secrets, s3
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.cause.planning import plan_controls
from mlfleet.testjobs.cause.variants import Variants
from mlfleet.testjobs.matrix import checkout
from mlfleet.testjobs.matrix.model import Names, as_variables
from mlfleet.testjobs.matrix.source import Sources
from mlfleet.testjobs.model import Result, RunSettings, Verdict
from mlfleet.testjobs.publish.document import Report
from mlfleet.testjobs.publish.notify import report_page
from mlfleet.testjobs.run import again, scratch
from mlfleet.testjobs.run.conclusion import write_report
from mlfleet.testjobs.run.experiment import ExperimentGoal, ExperimentMemory
from mlfleet.testjobs.run.plan import RunPlan, make_plan
from mlfleet.testjobs.run.quick import QuickOperator
from mlfleet.testjobs.run.results import PLAN, RESHARD, RESULT_KEY, SETTINGS_KEY, sibling
from mlfleet.testjobs.run.upload import received

#: The value of ``record`` that leaves the choice to the run.
AUTO = "auto"


class PlanTestsOperator(QuickOperator):
    """Check the matrix, upload the scripts, and return each test's ``PlannedTest``, with its secrets sealed.

    It also publishes ``names``, ``folder``, ``artifacts``, ``owners``, ``supersede``, and the reshard's ``spec``,
    ``shards``, ``reshard_timeout`` and ``poll_interval``. With no reshard in the matrix, it skips that task.

    :param matrix: a mapping, or the path of a YAML or JSON file. (templated)
    :param tests: the names of the tests to run; empty for all. (templated)
    :param tags: run only the tests that have one of these. (templated)
    :param variables: other values for the matrix's variables. (templated)
    :param supersede: the key by which a newer run ends this one. (templated)
    :param record: whether the run feeds the baselines. By default it does, unless it has a ``supersede`` key,
        overrides a variable or is run ``again``. (templated)
    :param again: the id of an earlier run. A test that passed there, and has not changed, keeps its result. (templated)
    :param upload: the number of parts in which ``mlfleet test --upload`` posts a checkout's files. (templated)
    """

    template_fields: Sequence[str] = (
        "matrix",
        "tests",
        "tags",
        "variables",
        "supersede",
        "record",
        "again",
        "upload",
        *AWS_FIELDS,
    )
    reason = "Checking the matrix and uploading its scripts"
    #: Has the scheduler read the XCom that skips a task, also after the skipped task is cleared.
    _can_skip_downstream = True

    def __init__(
        self,
        *,
        matrix: Source,
        tests: Names = None,
        tags: Names = None,
        variables: Mapping[str, Any] | str | None = None,
        supersede: str | None = None,
        record: bool | str | None = None,
        again: str | None = None,
        upload: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.matrix = matrix
        self.tests = tests
        self.tags = tags
        self.variables = variables
        self.supersede = supersede
        self.record = record
        self.again = again
        self.upload = upload

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        started_at = context["dag_run"].run_after if "dag_run" in context else terms.started_at
        if isinstance(self.matrix, str) and is_inline(self.matrix):
            # Whoever may start a run could otherwise choose the role, the buckets and the secrets.
            raise WrongRequest("matrix: give the path of a file in the include folder, or use 'mlfleet test --upload'")
        self.variables = sealing.unseal(self.variables, fernet_key(), sealing.FOR_A_RUN)
        plan, said = await self.plan(aws, terms.owner, started_at)
        await named_secrets.check(plan.tests)
        for runs_on in {planned.test.runs_on for planned in plan.tests}:
            await backend_for(runs_on, aws).check([each for each in plan.tests if each.test.runs_on == runs_on])
        settings = self._settings(plan, started_at)
        settings.planned_again = terms.try_number > 1
        for warning in plan.sources.warnings:
            task_log.warning("%s", warning)
            said += f". {warning}"
        plan.published[again.LIKENESSES_KEY] = alike = again.likenesses(plan.tests, plan.folder)
        if not is_unset(self.again):
            kept = await again.kept_passes(aws, plan.tests, alike, terms.owner.but(run_id=str(self.again).strip()))
            plan.published |= {again.kept_key(index): each.model_dump(mode="json") for index, each in kept.items()}
            said += f". {len(kept)} keep their earlier passes, and {len(alike) - len(kept)} will run"
        for uri, archive in plan.uploads.items():
            await s3.put(aws, uri, archive, "application/gzip")
        await scratch.note(aws, plan, terms.owner)
        return Done(said, (plan, settings))

    async def plan(self, aws: Aws, run: Owner, started_at: datetime) -> tuple[RunPlan, str]:
        """Return the plan, and a line about it."""
        asked: dict[str, Any] = {"tags": self.tags, "variables": as_variables(self.variables)}
        if is_unset(self.upload):
            plan = make_plan(self.matrix, self.tests, run, **asked)
            await plan_controls(Variants(plan, self.matrix, aws), started_at)
            if isinstance(self.matrix, str) and plan.origin != "matrix":
                plan.published[checkout.DIGESTS_KEY] = checkout.digests(self.matrix, plan.picked, plan.sources)
        else:
            async with received(run, self.matrix, self.upload) as upload:
                plan = make_plan(upload.load, self.tests, run, sources=Sources(upload.include, confined=True), **asked)
                main = Variants(replace(plan, sources=Sources()), self.matrix, aws)
                await plan_controls(Variants(plan, upload.load, aws, main), started_at)
        return plan, f"Planned {len(plan.picked)} of {len(plan.matrix.tests)} tests"

    def deliver(self, result: tuple[RunPlan, RunSettings], context: Context) -> Any:
        plan, settings = result
        published: dict[str, Any] = {
            SETTINGS_KEY: settings.model_dump(mode="json"),
            "folder": plan.folder,
            "artifacts": plan.matrix.artifacts,
            "owners": {name: owner.model_dump() for name, owner in plan.matrix.owners.items()},
            "supersede": settings.supersede,
            "poll_interval": plan.matrix.poll_interval,
            **plan.published,
        }
        if reshard := plan.matrix.reshard:
            published |= {"spec": plan.spec, "shards": plan.shards, "reshard_timeout": reshard.timeout}
        else:
            runtime.set_past_backend(task_of(context), *internals.skipping_xcom([RESHARD]))
        key = sealing.public_key(fernet_key())
        tests = [
            sealing.seal(planned.model_dump(mode="json"), key, context["ti"].run_id)
            | planned.model_dump(mode="json", include={"test"})
            for planned in plan.tests
        ]
        published["names"] = [planned.test.name for planned in plan.tests]
        for shown in published.keys() & {"names", checkout.DIGESTS_KEY}:
            runtime.copy_for_rest_api(task_of(context), shown, published[shown])
        for index, name in enumerate(published["names"]):
            task_log.info("Map index %d is %s", index, name)
            published[f"test_{index}"] = tests[index]  # So that a task need not pull the whole plan.
        for name, value in published.items():
            if value is not None:
                context["ti"].xcom_push(name, value)
        return tests

    def _settings(self, plan: RunPlan, started_at: datetime) -> RunSettings:
        matrix, supersede = plan.matrix, None if is_unset(self.supersede) else str(self.supersede)
        uploaded, record = not is_unset(self.upload), not (supersede or matrix.overridden) and is_unset(self.again)
        if is_unset(self.record) or self.record == AUTO:
            record = record and not uploaded
        elif (record := flag("record", self.record)) and uploaded:
            raise WrongRequest("record: a run that tests an upload never feeds the baselines; leave it unset")
        return RunSettings(
            folder=plan.folder,
            artifacts=matrix.artifacts,
            matrix=self.matrix if isinstance(self.matrix, str) and plan.origin != "matrix" else "",
            started_at=started_at,
            variables=matrix.shown_variables,
            prices=matrix.prices,
            supersede=supersede,
            bisects=matrix.bisect is not None,
            record=record,
            uploaded=uploaded,
        )


class RunTestOperator(AwsTask, ReconcileOperator):
    """Run as many jobs as one test needs, and fail unless the test passes. Its result is published either way.

    Each job runs under the rules of its system's operator, with a deadline of its own. One that is lost to
    infrastructure or capacity starts again after ``retry_delay``. A retry of the task repeats no finished job. A clear
    goes on with an unfinished test, and repeats one that had its verdict.
    """

    template_fields: Sequence[str] = AWS_FIELDS
    operator_extra_links = (JobLink(), LogsLink())

    @property
    def remembered(self) -> dict[str, Any]:
        """For the links, which show the latest job."""
        memory = ExperimentMemory.model_validate(super().remembered)
        return memory.running[-1].memory if memory.running else memory.last_job

    def execute(self, context: Context) -> Any:
        task = task_of(context)
        # A later try follows a clear, which asks for a job.
        if context["ti"].try_number <= 1 and (kept := run_sync(_kept_pass(task))):
            return kept
        # `airflow dags test` runs one task at a time, in any order, so a wait for another would never end.
        if runtime.runs_inline() and run_sync(_must_wait(task)):
            raise AirflowRescheduleException(utcnow())
        return self._execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if migrations.is_one_jobs_event((next_kwargs or {}).get("event")):
            return self._execute(context)
        return super().resume_execution(next_method, next_kwargs, context)

    def goal(self, terms: Terms, context: Context) -> ExperimentGoal:
        plan = sibling(terms.owner, PLAN)
        planned, settings = (
            run_sync(runtime.published(plan, key)) for key in (f"test_{terms.owner.map_index}", SETTINGS_KEY)
        )
        if not (planned and settings):
            raise Unavailable("The plan task has published no such test; clear the plan with all downstream")
        planned = sealing.unseal(planned, fernet_key(), terms.owner.run_id)
        secrets.learn(secrets.find(planned["config"]))  # An earlier release's plan sealed nothing.
        pause = self.retry_delay.total_seconds()
        return ExperimentGoal(terms=terms, planned=planned, settings=settings, aws=self._aws(), relaunch_pause=pause)

    def leftover(self, terms: Terms) -> ExperimentGoal:
        return ExperimentGoal(terms=terms, aws=self._aws())

    def deliver(self, result: Result | Mapping[str, Any], context: Context) -> Any:
        result = Result.model_validate(result)
        given = result.model_dump(mode="json")
        if result.verdict is Verdict.PASSED:
            return given
        context["ti"].xcom_push(RESULT_KEY, given)
        excuse = " (in quarantine)" if result.test.quarantine else ""
        raise WorkFailed(f"{result.verdict.capitalize()}{excuse}: {result.reason}", retryable=False)


async def _kept_pass(task: Owner) -> Any:
    if kept := await patiently(lambda: runtime.published(sibling(task, PLAN), again.kept_key(task.map_index)), 300):
        await runtime.publish(task, runtime.STATUS_KEY, f"Passed in {kept['passed_in']}")
    return kept


async def _must_wait(task: Owner) -> bool:
    """Say whether a test needs another whose task has not ended."""
    planned = await runtime.published(sibling(task, PLAN), f"test_{task.map_index}") or {}
    if (index := planned.get("needs")) is None:
        return False
    return await runtime.task_state(task.but(map_index=index), missing="removed") not in runtime.ENDED_STATES


class ReportLink(BaseOperatorLink):
    name = "Report"
    key = "page"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return str(operator.links.get(self.key, ""))


class ReportConsoleLink(ReportLink):
    name = "Report in the S3 console"
    key = "console"


class ReportOperator(QuickOperator):
    """Write the run's report and its record, and fail if a test outside quarantine did not pass or any was cut short.

    Make it a teardown with ``on_failure_fail_dagrun=True``, downstream of every test. Its result
    is published even when it fails, and so are the files, as ``html`` and ``junit``.

    :param signed_link: have the link Report open with no login, for seven days or until its credentials expire.
    """

    operator_extra_links = (ReportLink(), ReportConsoleLink())
    reason = "Writing the report"
    links: Mapping[str, str] = {}

    def __init__(self, *, signed_link: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.signed_link = signed_link

    async def write(self, aws: Aws, run: Owner, base_url: str) -> Report:
        return await write_report(aws, run, base_url)

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        report = await self.write(aws, terms.owner, conf.get("api", "base_url", fallback="") or "")
        uri = report.html_uri
        page = await s3.signed_link(aws, uri) if flag("signed_link", self.signed_link) else report_page(terms.owner)
        self.links = {"page": page, "console": await s3.console_link(aws, uri)}
        task_log.info("The report is at %s", uri)
        await scratch.sweep(aws, report.settings.artifacts, terms.owner)
        return Done(report.as_json()["summary"], report)

    def deliver(self, result: Report, context: Context) -> Any:
        given = result.as_json()
        for key, text in result.files.items():
            runtime.copy_for_rest_api(task_of(context), key, text)
            context["ti"].xcom_push(key, text)
        runtime.copy_for_rest_api(task_of(context), RESULT_KEY, given)
        if given["passed"]:
            return given
        context["ti"].xcom_push(RESULT_KEY, given)
        raise WorkFailed(f"{result.failure}; see {result.html_uri}", retryable=False)

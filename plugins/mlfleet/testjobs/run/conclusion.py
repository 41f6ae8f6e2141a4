"""A run as a whole: which of its tests run again, and what its report says."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, WorkFailed
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import task_log
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.history.store import History, Past
from mlfleet.testjobs.judge import junit
from mlfleet.testjobs.judge.review import Review, review
from mlfleet.testjobs.model import PlannedTest, Result, RunSettings, Verdict
from mlfleet.testjobs.publish import report
from mlfleet.testjobs.run.plan import plan_rerun
from mlfleet.testjobs.run.results import PLAN, ROUNDS, SETTINGS_KEY, planned_tests, results_by_test, sibling
from mlfleet.testjobs.run.supersede import SUPERSEDED_KEY

T = TypeVar("T")

#: Above this, the JUnit in XCom leaves out the scripts' cases that passed.
_MAX_JUNIT_IN_XCOM = 8 << 20
_HISTORY_TRIES = 6


@dataclass
class Report:
    settings: RunSettings
    results: list[Result]
    html_uri: str
    junit_uri: str
    #: What went wrong with the history.
    problems: list[str] = field(default_factory=list)
    html: str = ""
    junit: str = ""

    def as_json(self) -> dict[str, Any]:
        failing = [result for result in self.results if result.fails_the_run]
        judged = any(result.verdict.is_about_the_test for result in failing)
        stopped = any(result.verdict is Verdict.STOPPED for result in failing)
        return {
            "html_uri": self.html_uri,
            "junit_uri": self.junit_uri,
            "passed": not failing,
            "status": "passed" if not failing else "failed" if judged and not stopped else "no verdict",
            "summary": report.summary(self.results),
            "variables": self.settings.variables,
            "cost": report.Spending.of(self.results).cost,
            "recorded": self.settings.record,
            "history_problems": self.problems,
            "tests": [_brief(result) for result in self.results],
        }


async def plan_reruns(aws: Aws, run: Owner, number: int) -> list[PlannedTest]:
    """Return the tests that need a job in this round: failures with retries left, and suspected regressions."""
    first = await planned_tests(run, ROUNDS[0]) or []
    if not any(planned.test.retries or planned.test.is_compared for planned in first):
        return []
    settings = await _settings(run)
    compared = any(planned.test.is_compared for planned in first)
    past = await _read(History(aws, settings.artifacts)) if compared else Past()
    results, reruns = await results_by_test(aws, run, first, number - 1), []
    for planned in first:
        rounds = results[planned.test.name]
        if len(rounds) == number - 1 and (reviewed := review(rounds, past, settings)).rerun:
            task_log.info("%s runs again: %s", planned.test.name, reviewed.rerun)
            reruns.append(plan_rerun(planned, reviewed.series_key.instance_type, number, aws))
    return reruns


async def write_report(aws: Aws, run: Owner, base_url: str) -> Report:
    """Give every test its final verdict, and write the run's record, page and JUnit file."""
    if not (first := await planned_tests(run, ROUNDS[0])):
        plan = sibling(run, PLAN)
        outcome = await runtime.published(plan, runtime.OUTCOME_KEY) or {}
        why = outcome.get("message", f"it is marked {await runtime.task_state(plan)}")
        raise WorkFailed(f"No test was run, as the plan did not succeed: {why}", retryable=False)
    settings = await _settings(run)
    history = History(aws, settings.artifacts)
    past = await _read(history)
    by_test = await results_by_test(aws, run, first, len(ROUNDS))
    reviews = [await _final(review(rounds, past, settings), len(rounds), run) for rounds in by_test.values()]
    results = [await _with_links(aws, each, run, base_url) for each in reviews]
    results = await _with_cause_of_stop(results, run)
    written = Report(settings, results, s3.join(settings.folder, "report.html"), s3.join(settings.folder, "junit.xml"))
    written.problems = [f"The history cannot be read: {past.unreadable}"] if past.unreadable else list(past.skipped)
    try:
        await _insisting(lambda: history.write(RunRecord.of(run, settings, results, written.html_uri)))
        if settings.record and not past.unreadable:
            await _insisting(history.summarise)
    except FleetError as error:
        written.problems.append(f"The history could not be brought up to date with this run: {error}")
    for problem in written.problems:
        task_log.warning("%s", problem)
    series = {each.result.test.name: each.series for each in reviews}
    page = report.render(run, settings, results, series, written.problems, utcnow()).encode(errors="replace")
    await s3.put(aws, written.html_uri, page, "text/html; charset=utf-8")
    written.html, written.junit = page.decode(), await _write_junit(aws, run, results, written.junit_uri)
    return written


async def _settings(run: Owner) -> RunSettings:
    plan = sibling(run, PLAN)
    if settings := await runtime.published(plan, SETTINGS_KEY):
        return RunSettings.model_validate(settings)
    # The run was planned before an upgrade.
    folder = await runtime.published(plan, "folder")
    return RunSettings(folder=folder, artifacts=folder.rstrip("/").rpartition("/")[0], started_at=utcnow())


async def _insisting(call: Callable[[], Awaitable[T]]) -> T:
    """Ride out a short outage here. Left to the loop, a long one would cost the run its report."""
    return await patiently(call, tries=_HISTORY_TRIES, pauses=(0.5, 10))


async def _read(history: History) -> Past:
    try:
        return await _insisting(history.read)
    except FleetError as error:
        return Past(unreadable=str(error))


async def _final(reviewed: Review, rounds: int, run: Owner) -> Review:
    """A suspect that was never run again, because the run was marked or its planner broke, must not pass."""
    if not reviewed.rerun or reviewed.result.verdict is not Verdict.PASSED:
        return reviewed
    if (state := await runtime.task_state(sibling(run, ROUNDS[rounds].planner))) in ("success", None):
        return reviewed
    verdict = Verdict.STOPPED if state == "skipped" else Verdict.INFRASTRUCTURE_FAILED
    reason = f"{reviewed.rerun}, and the task that would have run it again is {state}"
    return reviewed._replace(result=reviewed.result.but(verdict=verdict, reason=reason, interrupted=True))


async def _with_cause_of_stop(results: list[Result], run: Owner) -> list[Result]:
    stopped = any(result.verdict is Verdict.STOPPED for result in results)
    if not (stopped and (newer := await runtime.published(sibling(run, "supersede"), SUPERSEDED_KEY))):
        return results
    reason = f"the newer run {newer} superseded this one"
    return [result.but(reason=reason) if result.verdict is Verdict.STOPPED else result for result in results]


async def _with_links(aws: Aws, reviewed: Review, run: Owner, base_url: str) -> Result:
    result, backend = reviewed.result, backend_for(reviewed.result.test.runs_on, aws)
    run_page = f"{base_url.rstrip('/')}/dags/{quote(run.dag_id, safe='')}/runs/{quote(run.run_id, safe='')}"
    links = {title: f"{run_page}/{path}" for title, path in result.links.items()}
    if result.jobs and (files := await s3.console_link(aws, result.test.folder)):
        links["Files in S3"] = files
    jobs = [job.model_copy(update={"links": await backend.links(job)}) for job in result.jobs]
    return result.but(links=links, jobs=jobs)


async def _write_junit(aws: Aws, run: Owner, results: list[Result], uri: str) -> str:
    """Store the run's JUnit file, and return it at a size that XCom can hold."""
    cases = {each.test.name: junit.read_cases(await s3.get(aws, each.junit_uri)) for each in results if each.junit_uri}
    title = f"{run.dag_id} {run.run_id}"
    xml = junit.write(title, results, cases)
    await s3.put(aws, uri, xml, "application/xml")
    if len(xml) > _MAX_JUNIT_IN_XCOM:
        xml = junit.write(title, results, {each.test.name: each.failed_cases for each in results})
    return xml.decode()


def _brief(result: Result) -> dict[str, Any]:
    said = {"verdict", "reason", "queue_seconds", "cost", "notes", "passed_on_retry"}
    return {
        **result.test.model_dump(include={"name", "owner", "quarantine", "image", "tags"}),
        **result.model_dump(include=said, mode="json"),
        "fails_the_run": result.fails_the_run,
        "metrics": {reading.name: reading.value for reading in result.readings},
        "instance_hours": result.instance_hours,
    }

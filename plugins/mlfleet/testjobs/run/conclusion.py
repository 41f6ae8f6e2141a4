"""A run as a whole: its tests' results, its record in the history, and its report."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, WorkFailed
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import task_log
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.history.records import RunRecord, SeriesKey
from mlfleet.testjobs.history.store import History, Past
from mlfleet.testjobs.judge.baseline import with_history
from mlfleet.testjobs.judge.junit import read_cases
from mlfleet.testjobs.model import JobSummary, PlannedTest, Result, RunSettings, Verdict, total
from mlfleet.testjobs.publish import junit, report
from mlfleet.testjobs.publish.document import Report
from mlfleet.testjobs.run.again import store_passes
from mlfleet.testjobs.run.journal import Journal, with_earlier
from mlfleet.testjobs.run.results import PLAN, SETTINGS_KEY, SUPERSEDE, TRAIN, gather_results, planned_tests, sibling
from mlfleet.testjobs.run.supersede import OVERDUE_KEY, SUPERSEDED_KEY

T = TypeVar("T")

#: Above this, the JUnit in XCom leaves out the scripts' cases that passed.
_MAX_JUNIT_IN_XCOM = 8 << 20
_HISTORY_PATIENCE_SECONDS = 120


async def plan_of(run: Owner) -> tuple[list[PlannedTest], RunSettings]:
    if not (planned := await planned_tests(run)):
        plan = sibling(run, PLAN)
        outcome = await runtime.published(plan, runtime.OUTCOME_KEY) or {}
        why = outcome.get("message", f"it is marked {await runtime.task_state(plan)}")
        raise WorkFailed(f"No test was run, as the plan did not succeed: {why}", retryable=False)
    return planned, RunSettings.model_validate(await runtime.published(sibling(run, PLAN), SETTINGS_KEY))


async def write_report(aws: Aws, run: Owner, base_url: str) -> Report:
    """Gather every test's result, and write the run's record, page and JUnit file."""
    planned, settings = await plan_of(run)
    history = History(aws, settings.artifacts)
    past = await _read(history)
    tests, results, series = [each.test for each in planned], [], {}
    strays = await Journal.strays(aws, tests) if settings.planned_again else {}
    for index, result in enumerate(await gather_results(aws, run, tests, settings, past)):
        series[result.test.name] = earlier = past.series_of(SeriesKey.of(result)).before(settings.started_at)
        noted = result if past.unreadable or result.passed_in else with_history(result, earlier, past, settings)
        explained = with_earlier(await _with_cause(history, noted), strays.pop(result.test.name, ()))
        results.append(await with_bill(aws, explained, settings, sibling(run, TRAIN, index), base_url))
    results = await _with_cause_of_stop(results, run)
    written = Report(settings, results, s3.join(settings.folder, "report.html"), s3.join(settings.folder, "junit.xml"))
    written.problems = [f"The history cannot be read: {past.unreadable}"] if past.unreadable else list(past.skipped)
    await store_passes(aws, run, settings.folder, results)
    own = [result for result in results if not result.passed_in]
    try:
        await _insisting(lambda: history.write(RunRecord.of(run, settings, own, written.html_uri)))
        written.recorded = settings.record
        if settings.record and not past.unreadable:
            await _insisting(history.summarise)
    except FleetError as error:
        written.problems.append(f"The history could not be brought up to date with this run: {error}")
    problems = list(written.problems)
    if unbilled := [job.job_name for outcomes in strays.values() for each in outcomes for job in each.result.jobs]:
        problems.append(f"Jobs of tests that are no longer in the plan, and not in the cost: {', '.join(unbilled)}")
    for problem in problems:
        task_log.warning("%s", problem)
    await store_page(aws, written, report.render(run, settings, results, series, problems, utcnow()))
    written.files |= await _write_junit(aws, run, results, written.junit_uri)
    return written


async def store_page(aws: Aws, written: Report, html: str) -> None:
    page = html.encode(errors="replace")
    await s3.put(aws, written.html_uri, page, "text/html; charset=utf-8")
    written.files["html"] = page.decode()


async def _insisting(call: Callable[[], Awaitable[T]]) -> T:
    """Ride out a short outage here. Left to the loop, a long one would cost the run its report."""
    return await patiently(call, _HISTORY_PATIENCE_SECONDS)


async def _read(history: History) -> Past:
    try:
        return await _insisting(history.read)
    except FleetError as error:
        return Past(unreadable=str(error))


def _cost(jobs: Sequence[JobSummary], prices: Mapping[str, float]) -> float | None:
    """Return what the jobs cost, or None if the hours or the price of one that ran is not known."""

    def of(job: JobSummary) -> float | None:
        price = prices.get(job.instance_type or "")
        if not job.billable_seconds:
            return job.billable_seconds
        return None if price is None else price * job.billable_seconds / 3600

    return total(map(of, jobs)) if prices else None


async def _with_cause_of_stop(results: list[Result], run: Owner) -> list[Result]:
    stopped = any(result.verdict is Verdict.STOPPED for result in results)
    if stopped and (newer := await runtime.published(sibling(run, SUPERSEDE), SUPERSEDED_KEY)):
        reason = f"the newer run {newer} superseded this one"
    elif stopped and (limit := await runtime.published(sibling(run, SUPERSEDE), OVERDUE_KEY)):
        reason = f"the run's time limit of {limit:g} s passed before this test had ended"
    else:
        return results
    return [result.but(reason=reason) if result.verdict is Verdict.STOPPED else result for result in results]


async def _with_cause(history: History, result: Result) -> Result:
    """Put the cause first among the notes, with what a search has found out since a standing regression began."""
    if not (found := result.diagnosis) or not (found.evidence or found.excused):
        return result
    with suppress(FleetError):
        if found.fall and (culprit := await _insisting(partial(history.culprit, found.fall))):
            found = found.model_copy(update={"culprit": culprit.sentence})
    return result.but(diagnosis=found, notes=[*filter(None, [found.sentence, found.culprit]), *result.notes])


async def with_bill(aws: Aws, result: Result, settings: RunSettings, task: Owner, base_url: str) -> Result:
    """Add its cost and its links."""
    backend = backend_for(result.test.runs_on, aws)
    links = {"Task log": base_url.rstrip("/") + task.page}
    if result.jobs and (files := await s3.console_link(aws, result.test.folder)):
        links["Files in S3"] = files
    jobs = [job.model_copy(update={"links": await backend.links(job)}) for job in result.jobs]
    return result.but(links=links, jobs=jobs, cost=_cost(jobs, settings.prices) if result.jobs_known else None)


async def _write_junit(aws: Aws, run: Owner, results: list[Result], uri: str) -> dict[str, str]:
    """Store the run's JUnit file. Return it at a size that an XCom can hold, and if that is not all, all in parts."""
    title = f"{run.dag_id} {run.run_id}"
    with tempfile.TemporaryFile() as scratch, tempfile.TemporaryFile() as file:
        whole = junit.RunFile(title, scratch)
        for each in results:
            cases = await asyncio.to_thread(read_cases, await s3.get(aws, each.junit_uri)) if each.junit_uri else []
            await asyncio.to_thread(whole.add, each, cases)
        await asyncio.to_thread(whole.write, file)
        file.seek(0)
        xml = file.read(_MAX_JUNIT_IN_XCOM + 1)
        file.seek(0)
        parts = await asyncio.to_thread(junit.in_parts, file) if len(xml) > _MAX_JUNIT_IN_XCOM else []
        file.seek(0)
        await s3.put(aws, uri, file, "application/xml")
    if len(xml) > _MAX_JUNIT_IN_XCOM:
        xml = junit.in_memory(title, [(each, each.failed_cases) for each in results])
    return {"junit": xml.decode()} | {f"junit_part_{at}": part for at, part in enumerate(parts)}

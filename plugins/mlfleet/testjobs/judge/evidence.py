"""Read what one job left, and judge it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Protocol

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.secrets import hide
from mlfleet.testjobs.backends.outputs import OutputFile
from mlfleet.testjobs.judge import junit
from mlfleet.testjobs.judge.metrics import MetricReader
from mlfleet.testjobs.judge.ranks import Ranks
from mlfleet.testjobs.judge.verdicts import judge
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, JUnitCase, Result, Verdict
from mlfleet.testjobs.runner.records import JobOutput, Lines

#: How long after its job's end a log is waited for, while a rank's last record is missing from it.
LONGEST_WAIT = timedelta(seconds=120)
#: The same for a job that failed, which has its verdict already. A rank that was killed leaves no last record.
WAIT_AFTER_FAILURE = timedelta(seconds=10)
#: A log with no records has settled when its job ended this long ago, and it has not grown for a third of that.
SETTLING = timedelta(seconds=30)


class Evidence(Protocol):
    """What a job has left. A ``Backend`` is one, and describes each method."""

    def log(self, test: Expectation, job: JobSummary, is_awaited: Callable[[], bool]) -> JobOutput: ...

    async def outputs(self, test: Expectation, job: JobSummary, names: Collection[str]) -> list[OutputFile]: ...

    async def keep_junit(self, uri: str, report: bytes) -> None: ...


async def judge_job(backend: Evidence, test: Expectation, ending: JobEnding, terms: Terms) -> Result:
    job = ending.jobs[-1]
    seconds = (terms.deadline - utcnow()).total_seconds() / 2 if terms.deadline else None
    printed = {name: limits for name, limits in test.thresholds.items() if name not in ending.measured}
    metrics = MetricReader(printed, seconds, hide)
    names = {*metrics.files, *filter(None, [test.junit])}
    files = await backend.outputs(test, job, names) if names else []
    for file in files:
        if file.name in metrics.files:
            await asyncio.to_thread(metrics.read_file, file.name, file.where, file.content, file.problem)
    cases = await _keep_cases(backend, test, [file for file in files if file.name == test.junit]) if test.junit else []

    ranks = Ranks(hide)
    decides = not ending.failure and (test.runner or metrics.reads_log)
    if decides or judge(test, ending, metrics.measurements(), cases).verdict is not Verdict.PASSED:
        try:
            await _read_log(backend, test, ending, ranks, metrics)
        except WrongRequest as refusal:
            if decides:
                raise
            task_log.warning("The report goes without the end of the job's log: %s", refusal)
    if trouble := await asyncio.to_thread(ranks.trouble, test, ending):
        ending = ending.model_copy(update={"failure": trouble.verdict, "message": trouble.reason})
    result, records = judge(test, ending, await asyncio.to_thread(metrics.measurements), cases), ranks.records
    return result.but(
        junit_uri=test.junit_uri if isinstance(cases, list) and cases else None,
        log_tail=trouble.lines if trouble else [] if result.verdict is Verdict.PASSED else ranks.tail,
        host_broke=bool(trouble and trouble.host_broke),
        hosts=list(dict.fromkeys(record.host for record in records)),
        packages=next((record.packages for record in records if record.packages), {}),
        driver=", ".join(sorted({record.driver for record in records if record.driver})),
    )


async def _read_log(
    backend: Evidence, test: Expectation, ending: JobEnding, ranks: Ranks, metrics: MetricReader
) -> None:
    job, grew_at = ending.jobs[-1], utcnow()

    def is_awaited() -> bool:
        if not job.ended_at or (since := utcnow() - job.ended_at) > LONGEST_WAIT:
            return False
        if ending.failure:
            crashed = test.runner and ending.failure is Verdict.TEST_FAILED and job.started_at
            return bool(crashed and since < WAIT_AFTER_FAILURE and ranks.unfinished and not ranks.has_a_culprit)
        if test.runner:
            return bool(ranks.unfinished) and not ranks.has_a_culprit
        return metrics.reads_log and (since < SETTLING or utcnow() < grew_at + SETTLING / 3)

    async for part in backend.log(test, job, is_awaited):
        ranks.take(part)
        grew_at = utcnow()
        if isinstance(part, Lines) and part.rank is not None:
            writer = f"rank {part.rank}" if test.runner else f"instance {part.rank + 1}"
            await asyncio.to_thread(metrics.read, writer, part.lines)


async def _keep_cases(backend: Evidence, test: Expectation, reports: Sequence[OutputFile]) -> list[JUnitCase] | str:
    """Return the script's cases, or why there are none, and store its report."""
    if not reports:
        return f"the script wrote no {test.junit} in SM_OUTPUT_DATA_DIR"
    if problem := next((report.problem for report in reports if report.problem), ""):
        return problem
    try:
        content, cases = await asyncio.to_thread(junit.worst, [report.content for report in reports])
    except junit.Unusable as why:
        return str(why)
    assert test.junit_uri
    await backend.keep_junit(test.junit_uri, content)
    return cases

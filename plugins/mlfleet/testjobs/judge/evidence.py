"""Read what one job left, and judge it."""

from __future__ import annotations

import asyncio
from datetime import timedelta

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import Backend
from mlfleet.testjobs.judge import junit
from mlfleet.testjobs.judge.metrics import LogReading, read_logs
from mlfleet.testjobs.judge.verdicts import judge
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, JUnitCase, Result, Verdict

#: A job's last lines can reach its log after the job has ended.
_LOG_DELAY = timedelta(seconds=10)
_TAIL_LINE_LENGTH = 300


async def judge_job(backend: Backend, test: Expectation, ending: JobEnding, terms: Terms) -> Result:
    job = ending.jobs[-1]
    cases: list[JUnitCase] | str = []
    if test.junit and test.junit_uri:
        try:
            xml = await backend.output(test, job, test.junit)
            cases = junit.read_cases(xml)
            await s3.put(backend.aws, test.junit_uri, xml, "application/xml")
        except junit.Unusable as why:
            cases = str(why)
    needs_log = bool(test.thresholds) and not ending.failure
    log = await _read_log(backend, test, job, terms, needed=True) if needs_log else None
    result = judge(test, ending, log.metrics if log else {}, cases)
    if result.verdict is not Verdict.PASSED:
        try:
            log = log or await _read_log(backend, test, job, terms, needed=False)
            tail = (await backend.without_secrets(job, "\n".join(log.tail))).splitlines()
            result = judge(test, ending, log.metrics, cases).but(log_tail=[line[:_TAIL_LINE_LENGTH] for line in tail])
        except WrongRequest as refusal:
            task_log.warning("The report goes without the end of the job's log: %s", refusal)
    return result.but(junit_uri=test.junit_uri if isinstance(cases, list) and cases else None)


async def _read_log(backend: Backend, test: Expectation, job: JobSummary, terms: Terms, *, needed: bool) -> LogReading:
    for _ in range(5):
        seconds = (terms.deadline - utcnow()).total_seconds() / 2 if terms.deadline else None
        log = await read_logs(await backend.logs(test, job), test.thresholds, seconds)
        just_ended = job.ended_at and utcnow() < job.ended_at + _LOG_DELAY
        if not needed or not just_ended or log.metrics.keys() == test.thresholds.keys():
            break
        await asyncio.sleep(_LOG_DELAY.total_seconds() / 5)
    return log

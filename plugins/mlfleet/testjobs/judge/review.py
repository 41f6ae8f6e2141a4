"""A test's final verdict, from all its jobs in this run and from its earlier runs. Everything here is pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mlfleet.testjobs.history.records import SeriesKey
from mlfleet.testjobs.history.series import Series
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.judge.baseline import with_comparisons, with_history
from mlfleet.testjobs.matrix.fields import MAX_ROUNDS
from mlfleet.testjobs.model import JobSummary, Result, RunSettings, Verdict, total


class Review(NamedTuple):
    result: Result
    series_key: SeriesKey
    #: The earlier runs that it was compared with.
    series: Series
    #: Why the test should run once more, if it should.
    rerun: str | None = None


def review(rounds: Sequence[Result], past: Past, settings: RunSettings) -> Review:
    """Review a test's results so far, one for each round that it was in."""
    decisive = _decisive(rounds)
    series = past.series.get(SeriesKey.of(decisive), Series()).before(settings.started_at)
    result, rerun = decisive.but(notes=list(_retry_notes(rounds, decisive))), None
    if decisive.verdict is Verdict.TEST_FAILED and len(rounds) <= decisive.test.retries:
        rerun = "it failed, and has a retry left"
    elif decisive.verdict is Verdict.PASSED and decisive.test.is_compared:
        result, rerun = with_comparisons(result, rounds[rounds.index(decisive) :], series, past)
    if stopped := next((each for each in rounds[1:] if each.interrupted), None):
        result, rerun = result.but(verdict=stopped.verdict, reason=stopped.reason, interrupted=True), None
    jobs = [job for each in rounds for job in each.jobs]
    known = all(each.jobs_known for each in rounds)
    result = result.but(
        jobs=jobs,
        jobs_known=known,
        cost=cost(jobs, settings.prices) if known else None,
        queued_at=rounds[0].queued_at,
        queue_seconds=rounds[0].queue_seconds,
        links={title: address for each in rounds for title, address in each.links.items()},
        passed_on_retry=result.verdict is Verdict.PASSED and decisive is not rounds[0],
    )
    if not past.unreadable:
        result = with_history(result, series, past, settings)
    return Review(result, SeriesKey.of(decisive), series, rerun if len(rounds) < MAX_ROUNDS else None)


def cost(jobs: Sequence[JobSummary], prices: Mapping[str, float]) -> float | None:
    """Return what the jobs cost, or None if the hours or the price of one that ran is not known."""

    def of(job: JobSummary) -> float | None:
        price = prices.get(job.instance_type or "")
        if not job.billable_seconds:
            return job.billable_seconds
        return None if price is None else price * job.billable_seconds / 3600

    return total(map(of, jobs)) if prices else None


def _decisive(rounds: Sequence[Result]) -> Result:
    """Return the first pass or else the last failure. A retry that got no machine does not undo a failure."""
    passed = [each for each in rounds if each.verdict is Verdict.PASSED]
    failed = [each for each in rounds if each.verdict is Verdict.TEST_FAILED]
    return (passed[:1] or failed[-1:] or rounds)[0]


def _retry_notes(rounds: Sequence[Result], decisive: Result) -> Iterator[str]:
    for number, each in enumerate(rounds, 1):
        if each is not decisive and each.verdict is not Verdict.PASSED:
            yield f"Job {number} of {len(rounds)}: {each.verdict}: {each.reason}"

"""Which jobs a test needs, and its verdict once it needs no more. Everything here is pure."""

from __future__ import annotations

from collections.abc import Sequence

from mlfleet.testjobs.cause.bisect import next_probes
from mlfleet.testjobs.cause.compare import next_pairs
from mlfleet.testjobs.cause.control import explained
from mlfleet.testjobs.cause.model import BASE, Compared, Found, Inquiry, Search, Sides
from mlfleet.testjobs.history.records import SeriesKey
from mlfleet.testjobs.history.series import Series
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.judge.baseline import with_comparisons, with_known_units
from mlfleet.testjobs.model import Expectation, Order, Outcome, Purpose, Result, RunSettings, Verdict

#: How often a job that was lost to infrastructure or capacity is started again.
RELAUNCHES = 2


def next_step(
    test: Expectation,
    outcomes: Sequence[Outcome],
    past: Past,
    settings: RunSettings,
    inquiry: Inquiry | None = None,
    room: int = 1,
) -> list[Order] | Result:
    """Return the jobs to run next, all at once, or else the verdict.

    :param outcomes: of the test's jobs so far, in the order that they were asked for.
    :param inquiry: the planned test's. With none, no cause is looked for.
    :param room: for a comparison or a search, how many of its jobs could start now.
    """
    if isinstance(inquiry, Sides):
        return _answered(test, outcomes, next_pairs(test, inquiry, outcomes, room))
    if isinstance(inquiry, Search):
        return _answered(test, outcomes, next_probes(test, inquiry, outcomes, room))
    step = _for_the_verdict(test, [each for each in outcomes if each.order.is_for_the_verdict], past, settings)
    return explained(step, inquiry, outcomes, past, settings) if inquiry and isinstance(step, Result) else step


def _answered(
    test: Expectation, outcomes: Sequence[Outcome], step: list[Order] | Compared | Found
) -> list[Order] | Result:
    if isinstance(step, list):
        return step
    # A test that needs this one gets the same model on both of its own sides.
    passed = (each.result for each in outcomes if each.order.variant == BASE and each.result.verdict is Verdict.PASSED)
    model_uri = next((each.model_uri for each in passed), None)
    return Result(test=test, verdict=Verdict.PASSED, reason="", answer=step, model_uri=model_uri)


def _for_the_verdict(
    test: Expectation, outcomes: Sequence[Outcome], past: Past, settings: RunSettings
) -> list[Order] | Result:
    if not outcomes:
        return [Order()]
    last = outcomes[-1]
    if last.may_relaunch and last.order.relaunches < RELAUNCHES:
        broken = (tuple(last.result.nodes),) if last.result.host_broke and last.result.nodes else ()
        return [last.order.but(relaunches=last.order.relaunches + 1, avoid=(*broken, *last.order.avoid))]
    # A job that was relaunched says nothing about the test: its successor stands for it.
    results = [each.result for each in outcomes[:-1] if each.result.verdict.is_about_the_test] + [last.result]
    results = [with_known_units(each, _series(each, past, settings)) for each in results]
    decisive = _decisive(results)
    result, wanted = decisive, None
    if decisive.verdict is Verdict.TEST_FAILED and len(results) <= test.retries:
        wanted = Order(purpose=Purpose.RETRY, why="it failed, and has a retry left")
    elif decisive.verdict is Verdict.PASSED and test.is_compared:
        rounds, series = results[results.index(decisive) :], _series(decisive, past, settings)
        result, doubt = with_comparisons(decisive, rounds, series, past, recorded=settings.record)
        wanted = Order(purpose=Purpose.CONFIRM, why=doubt) if doubt else None
    crashes = sum(each.verdict is Verdict.TEST_FAILED and not _is_measured(each) for each in results)
    if wanted and last.result.verdict.is_about_the_test and crashes <= test.retries:
        hosts = (tuple(job.hosts) for each in outcomes for job in each.result.jobs if job.hosts)
        return [wanted.but(instance_type=decisive.instance_type, avoid=tuple(hosts))]
    return result.but(
        notes=_failed_jobs(outcomes, decisive) + result.notes,
        passed_on_retry=result.verdict is Verdict.PASSED and decisive is not results[0],
        queued_at=outcomes[0].result.queued_at,
        queue_seconds=outcomes[0].result.queue_seconds,
    )


def _series(result: Result, past: Past, settings: RunSettings) -> Series:
    return past.series_of(SeriesKey.of(result)).before(settings.started_at)


def _decisive(results: Sequence[Result]) -> Result:
    """Return the first pass or else the last failure. A retry that got no machine does not undo a failure."""
    passed = [each for each in results if each.verdict is Verdict.PASSED]
    failed = [each for each in results if each.verdict is Verdict.TEST_FAILED]
    return (passed[:1] or failed[-1:] or results)[0]


def _is_measured(result: Result) -> bool:
    """A job that is slow enough to break a limit still gives values to compare. One that crashed does not."""
    return result.completed and all(reading.value is not None for reading in result.readings)


def _failed_jobs(outcomes: Sequence[Outcome], decisive: Result) -> list[str]:
    return [
        f"Job {place} of {len(outcomes)}: {each.result.verdict}: {each.result.reason}"
        for place, each in enumerate(outcomes, 1)
        if each.result is not decisive and each.result.verdict is not Verdict.PASSED
    ]

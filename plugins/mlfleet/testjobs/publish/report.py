"""The run's report as one HTML page that loads nothing. Everything here is pure."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from mlfleet.core.grouping import grouped
from mlfleet.core.identity import Owner
from mlfleet.core.text import duration
from mlfleet.testjobs.history.series import Series
from mlfleet.testjobs.model import MetricReading, Result, RunSettings, Verdict
from mlfleet.testjobs.publish import charts

_TICK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_MAX_TICKS = 6
_COUNTED_AS = {
    Verdict.PASSED: "passed",
    Verdict.TEST_FAILED: "failed",
    Verdict.REGRESSED: "regressed",
    Verdict.INFRASTRUCTURE_FAILED: "lost to infrastructure",
    Verdict.NO_CAPACITY: "without capacity",
    Verdict.STOPPED: "stopped",
    Verdict.BLOCKED: "blocked",
}


@dataclass(frozen=True)
class Bar:
    """One stretch of the timeline. ``left`` and ``width`` are percentages."""

    kind: str
    seconds: float
    left: float
    width: float


@dataclass
class Spending:
    """Sums of what is known."""

    money: float = 0.0
    hours: float = 0.0
    #: How many tests each sum is short of, for want of a price or of their hours.
    unpriced: int = 0
    untimed: int = 0

    @classmethod
    def of(cls, results: Sequence[Result]) -> Spending:
        return cls(
            money=sum(result.cost or 0 for result in results),
            hours=sum(job.billable_seconds or 0 for result in results for job in result.jobs) / 3600,
            unpriced=sum(result.cost is None for result in results),
            untimed=sum(result.instance_hours is None for result in results),
        )

    @property
    def cost(self) -> float | None:
        return None if self.unpriced else self.money

    def add(self, other: Spending) -> None:
        self.money += other.money
        self.hours += other.hours
        self.unpriced += other.unpriced
        self.untimed += other.untimed


def summary(results: Sequence[Result]) -> str:
    """Return a line such as "2 passed, 1 failed (1 in quarantine)"."""
    parts = []
    for verdict, words in _COUNTED_AS.items():
        found = [result for result in results if result.verdict is verdict]
        if verdict is Verdict.PASSED:
            some, how = sum(result.passed_on_retry for result in found), "on retry"
        else:
            some, how = sum(not result.fails_the_run for result in found), "in quarantine"
        if found:
            parts.append(f"{len(found)} {words}" + (f" ({some} {how})" if some else ""))
    return ", ".join(parts)


def template(name: str) -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"duration": duration, "amount": amount, "limits": _limits, "number": number}
    environment.loader = PackageLoader(__package__, ".")
    return environment.get_template(name)


def render(
    run: Owner,
    settings: RunSettings,
    results: Sequence[Result],
    series: Mapping[str, Series],
    problems: Sequence[str],
    now: datetime,
) -> str:
    """Return the page. ``series`` has the earlier runs of each test, and ``problems`` go at its top."""
    ordered = sorted(results, key=lambda result: (not result.fails_the_run, result.verdict is Verdict.PASSED))
    started_at, bars, ticks = timeline(ordered)
    failing = {result.verdict for result in results if result.fails_the_run}
    waits = [result.queue_seconds for result in results if result.queue_seconds is not None]
    by_owner = grouped((result.test.owner, result) for result in results)
    by_type: defaultdict[str, float] = defaultdict(float)
    for job in (job for result in results for job in result.jobs):
        by_type[job.instance_type or "unknown"] += (job.billable_seconds or 0) / 3600
    return template("report.html").render(
        run=run,
        settings=settings,
        problems=problems,
        written_at=now.astimezone(UTC),
        results=ordered,
        ending="was stopped" if Verdict.STOPPED in failing else "failed" if failing else "passed",
        summary=summary(results),
        counts=Counter(result.verdict for result in results),
        counted_as=_COUNTED_AS,
        spending=Spending.of(results),
        by_owner={owner: Spending.of(own) for owner, own in sorted(by_owner.items())},
        by_type=sorted(by_type.items()),
        longest_queue=max(waits, default=None),
        queue_is_a_floor=any(result.interrupted and result.queue_seconds is None for result in results),
        started_at=started_at,
        bars=bars,
        ticks=ticks,
        frame=charts,
        charts=[charts.charts_of(result, series.get(result.test.name, Series())) for result in ordered],
    )


def timeline(results: Sequence[Result]) -> tuple[datetime | None, list[list[Bar]], list[tuple[int, float]]]:
    """Return when the first test began, each test's bars, and the axis as seconds and percentages."""
    stretches = [list(_stretches(result)) for result in results]
    moments = [moment for row in stretches for _, start, end in row for moment in (start, end)]
    if not moments:
        return None, [[] for _ in results], []
    origin = min(moments)
    span = max((max(moments) - origin).total_seconds(), 1)
    step = next((step for step in _TICK_STEPS if span / step <= _MAX_TICKS), math.ceil(span / _MAX_TICKS))

    def bar(kind: str, start: datetime, end: datetime) -> Bar:
        seconds = (end - start).total_seconds()
        return Bar(kind, seconds, 100 * (start - origin).total_seconds() / span, 100 * seconds / span)

    ticks = [(second, 100 * second / span) for second in range(0, math.ceil(span * 0.92), step)]
    return origin.astimezone(UTC), [[bar(*stretch) for stretch in row] for row in stretches], ticks


def _stretches(result: Result) -> Iterator[tuple[str, datetime, datetime]]:
    since = result.queued_at and result.queued_at + timedelta(seconds=result.queue_seconds or 0)
    found = [("queued", result.queued_at, since)]
    for job in result.jobs:
        if job.is_endpoint:
            found.append(("starting", job.created_at, job.started_at))
            continue
        found += [
            ("starting", since or job.created_at, job.started_at or job.ended_at),
            ("training", job.started_at, job.ended_at),
        ]
        since = None  # Only the first job's wait in the queue is drawn.
    # The times come from three clocks, so a short stretch can come out backwards.
    return ((kind, start, max(start, end)) for kind, start, end in found if start and end)


def amount(value: float | None, missing: int = 0) -> str:
    """Show hours or money. ``missing`` is how many parts of a sum are not known."""
    if value is None or (missing and not value):
        return "unknown"
    text = f"{value:,.2f}" if value >= 0.1 else f"{value:.4f}" if value else "0"
    return f"at least {text}" if missing else text


def number(value: float | None, digits: int = 6) -> str:
    if value is None:
        return "none"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e7 else f"{value:.{digits}g}"


def _limits(reading: MetricReading) -> str:
    ends = (("≥", reading.min), ("≤", reading.max))
    return ", ".join(f"{sign} {number(limit)}" for sign, limit in ends if limit is not None)

"""The run's report as one HTML page that loads nothing. Everything here is pure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import resources

from jinja2 import Environment, StrictUndefined

from mlfleet.testjobs.verdicts import Reading, Result, Verdict

_TICK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_MAX_TICKS = 6


@dataclass(frozen=True)
class Bar:
    """One stretch of the timeline. ``left`` and ``width`` are percentages."""

    kind: str
    seconds: float
    left: float
    width: float


def summary(results: Sequence[Result]) -> str:
    """Return a line such as "2 passed, 1 test failed (1 in quarantine)"."""
    parts = []
    for verdict in Verdict:
        found = [result for result in results if result.verdict is verdict]
        excused = sum(verdict is not Verdict.PASSED and not result.fails_the_run for result in found)
        if found:
            parts.append(f"{len(found)} {verdict}" + (f" ({excused} in quarantine)" if excused else ""))
    return ", ".join(parts)


def render(dag_id: str, run_id: str, results: Sequence[Result], now: datetime) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"duration": duration, "hours": hours, "limits": _limits, "number": number}
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    ordered = sorted(results, key=lambda result: (not result.fails_the_run, result.verdict is Verdict.PASSED))
    started_at, bars, ticks = timeline(ordered)
    return template.render(
        dag_id=dag_id,
        run_id=run_id,
        written_at=now.astimezone(UTC),
        results=ordered,
        failing=[result for result in results if result.fails_the_run],
        summary=summary(results),
        counts=Counter(result.verdict for result in results),
        verdicts=list(Verdict),
        instance_hours=sum(result.instance_hours for result in results),
        longest_queue=max((result.queue_seconds or 0 for result in results), default=0),
        started_at=started_at,
        bars=bars,
        ticks=ticks,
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
        found += [
            ("starting", since or job.created_at, job.started_at or job.ended_at),
            ("training", job.started_at, job.ended_at),
        ]
        since = job.ended_at
    # The times come from three clocks, so a short stretch can come out backwards.
    return ((kind, start, max(start, end)) for kind, start, end in found if start and end)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 60, "h"), (minutes % 60, "min")] if minutes >= 60 else [(minutes, "min"), (rest, "s")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count) or "0 s"


def hours(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.4f}" if value else "0"


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}"


def _limits(reading: Reading) -> str:
    ends = (("≥", reading.min), ("≤", reading.max))
    return ", ".join(f"{sign} {number(limit)}" for sign, limit in ends if limit is not None)

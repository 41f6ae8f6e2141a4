"""One test's metrics over time, as geometry. Positions are percentages, so that a chart fits any width."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from mlfleet.testjobs.publish.charts import Scale
from mlfleet.ui.suites.reader import MetricKey, Suite, SuiteRun

NIGHTS = 90


@dataclass(frozen=True)
class ChartPoint:
    run: SuiteRun
    value: float
    x: float
    y: float
    #: The top and the bottom of the band in which that run's value would not have been suspect.
    band: tuple[float, float] | None


@dataclass(frozen=True)
class MetricChart:
    key: MetricKey
    points: Sequence[ChartPoint]
    scale: Scale
    first_night: date
    #: Of one night.
    width: float


def trends(suite: Suite, runs: Sequence[SuiteRun], test: str, until: date) -> Iterator[MetricChart]:
    """Yield a chart for each metric of each series, over at most the ``NIGHTS`` nights up to ``until``."""
    runs = [run for run in runs if until - timedelta(days=NIGHTS) < run.night <= until]
    measured = {
        key: found
        for key, place in suite.metrics.items()
        if key.test == test and (found := [(run, numbers) for run in runs if (numbers := run.metric(place))])
    }
    charts: dict[MetricKey, list[tuple[SuiteRun, tuple[float, float, float]]]] = {}
    for key, found in sorted(measured.items(), key=lambda each: each[1][0][0].started_at):
        # As in the baselines, runs with no definition lead into the first that has one.
        charts[key] = charts.pop(key._replace(definition=""), []) + found
    for key, found in charts.items():
        yield _trend(key, found, until)


def _trend(key: MetricKey, found: Sequence[tuple[SuiteRun, tuple[float, float, float]]], until: date) -> MetricChart:
    edges = [edge for _, (value, base, margin) in found for edge in (value, base - margin, base + margin)]
    scale, first_night = Scale(list(filter(math.isfinite, edges)), 0, 100), found[0][0].night
    width = 100 / ((until - first_night).days + 1)
    points = [
        ChartPoint(
            run,
            value,
            round(((run.night - first_night).days + 0.5) * width, 2),
            scale.y(value),
            (scale.y(base + margin), scale.y(base - margin)) if math.isfinite(base + margin) else None,
        )
        for run, (value, base, margin) in found
    ]
    return MetricChart(key, points, scale, first_night, round(width, 3))

"""The geometry of a metric's chart: its earlier values, its baseline band and this run's jobs."""

from __future__ import annotations

from dataclasses import dataclass

from mlfleet.testjobs.history.series import Series
from mlfleet.testjobs.model import MetricReading, Verdict

#: Of the SVG's view box. The values' labels lie to the left of the plot, and the dates below it.
WIDTH, HEIGHT = 320, 104
LEFT, RIGHT, TOP, BOTTOM = 56, 310, 8, 84


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    title: str
    bad: bool


@dataclass(frozen=True)
class Chart:
    name: str
    earlier: list[Dot]
    #: One for each job of this run.
    now: list[Dot]
    lowest: float
    highest: float
    since: str
    simulated: bool
    #: The top and the bottom of the band in which a value is not suspect, and the baseline's height.
    band: tuple[float, float, float] | None


def chart(reading: MetricReading, series: Series) -> Chart | None:
    """Return None if the metric has no earlier value to draw."""
    earlier = [(point, metric) for point in series.runs if (metric := point.metric(reading.name))]
    if not earlier:
        return None
    compared = reading.comparison
    now = compared.values if compared else [] if reading.value is None else [reading.value]
    band = []
    if compared and compared.baseline is not None and compared.margin is not None:
        band = [compared.baseline + compared.margin, compared.baseline - compared.margin, compared.baseline]
    values = [metric.value for _, metric in earlier] + now + band
    lowest, highest = min(values), max(values)

    def y(value: float) -> float:
        share = (highest - value) / (highest - lowest) if highest > lowest else 0.5
        return round(TOP + share * (BOTTOM - TOP), 1)

    dots = [
        Dot(
            round(LEFT + (RIGHT - LEFT) * place / len(earlier), 1),
            y(metric.value),
            f"{point.started_at:%Y-%m-%d}: {metric.value:.6g}",
            bad=metric.status == "regressed" or point.verdict is Verdict.TEST_FAILED,
        )
        for place, (point, metric) in enumerate(earlier)
    ]
    return Chart(
        name=reading.name,
        earlier=dots,
        now=[Dot(RIGHT, y(value), f"This run: {value:.6g}", reading.is_bad) for value in now],
        lowest=lowest,
        highest=highest,
        since=f"{earlier[0][0].started_at:%Y-%m-%d}",
        simulated=any(point.simulated for point, _ in earlier),
        band=(y(band[0]), y(band[1]), y(band[2])) if band else None,
    )

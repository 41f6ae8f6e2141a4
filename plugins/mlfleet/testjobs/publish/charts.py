"""The geometry of a metric's two charts: its values over the runs, and its series within this run's job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlfleet.testjobs.history.series import Series
from mlfleet.testjobs.judge.metrics import units
from mlfleet.testjobs.judge.metrics.sketch import Sketch
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.model import MetricReading, Result, Verdict

#: Of the SVG's view box. The values' labels lie to the left of the plot, and the dates below it.
WIDTH, HEIGHT = 320, 104
LEFT, RIGHT, TOP, BOTTOM = 56, 310, 8, 84


class Scale:
    """Turns values into heights: the highest of these into ``top``, and the lowest into ``bottom``."""

    def __init__(self, values: Sequence[float], top: float = TOP, bottom: float = BOTTOM) -> None:
        self.lowest, self.highest, self._top, self._bottom = min(values), max(values), top, bottom

    def y(self, value: float) -> float:
        """A value outside the scale is drawn just beyond its edge."""
        # Halved, so that the difference of two huge values stays finite.
        below, span = self.highest / 2 - value / 2, self.highest / 2 - self.lowest / 2
        share = below / span if span else 0.5 + (below > 0) - (below < 0)
        return round(self._top + min(max(share, -0.08), 1.08) * (self._bottom - self._top), 1)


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
    scale: Scale
    since: str
    simulated: bool
    #: The top and the bottom of the band in which a value is not suspect, and the baseline's height, or nothing.
    band: list[float]


@dataclass(frozen=True)
class JobChart:
    name: str
    #: What was taken, and from what, in words.
    caption: str
    #: The points of this job's line and of the last good run's, as SVG writes them.
    now: str
    good: str
    scale: Scale
    count: int
    #: Where the skipped values end, if any were.
    skipped_to: float | None
    #: The value that was taken: a line from the first that counts to the dot.
    taken: Dot | None
    taken_from: float


def charts_of(result: Result, series: Series) -> list[Chart | JobChart]:
    """Return each metric's charts, side by side."""
    limits = result.test.thresholds
    drawn = (draw(each, limits[each.name], series) for each in result.readings for draw in (job_chart, chart))
    return [each for each in drawn if each]


def job_chart(reading: MetricReading, limits: Threshold, series: Series) -> JobChart | None:
    """Return None if the job gave the metric fewer than two values."""
    sketch, record = reading.sketch, series.last_good(reading.name, limits.how_read)
    if not sketch or len(sketch.points) < 2:
        return None
    # In another unit, the last good run's line would be off the scale.
    good = record.sketch if record and not units.changed(reading.name, record.unit, reading.unit or None) else None
    sketches = [sketch, good] if good else [sketch]
    # After reruns the reading's value is that of all the jobs, and the sketch that of the first.
    taken = reading.comparison.values[0] if reading.comparison else reading.value
    # A warm-up can be a hundred times slower, and would flatten the values that count.
    values = [value for each in sketches for place, value in each.points if place >= each.skipped]
    values = [*(values or (value for _, value in sketch.points)), *([] if taken is None else [taken])]
    scale, count = Scale(values), max(each.count for each in sketches)

    def x(place: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(place / (count - 1), 1), 1)

    def line(drawn: Sketch) -> str:
        return " ".join(f"{x(place)},{scale.y(value)}" for place, value in drawn.points)

    caption = f"{'none taken' if taken is None else limits.take} of {sketch.count - sketch.skipped:,} values"
    caption += f" in {reading.unit}" * bool(reading.unit) + f" on {reading.rank}" * bool(reading.rank)
    end = x(sketch.count - 1)
    return JobChart(
        name=reading.name,
        caption=caption + f", after {sketch.skipped:,} skipped" * bool(sketch.skipped),
        now=line(sketch),
        good=line(good) if good else "",
        scale=scale,
        count=count,
        skipped_to=x(sketch.skipped - 0.5) if sketch.skipped else None,
        taken=None if taken is None else Dot(end, scale.y(taken), f"{taken:.6g}", reading.is_bad),
        taken_from=end if limits.take == "last" else x(sketch.skipped),
    )


def chart(reading: MetricReading, limits: Threshold, series: Series) -> Chart | None:
    """Return None if the metric has no earlier value to draw."""
    recent = {point.file_name for point in series.runs}
    earlier = [each for each in series.measured(reading.name, limits.how_read) if each[0].file_name in recent]
    if not earlier:
        return None
    compared = reading.comparison
    now = compared.values if compared else [] if reading.value is None else [reading.value]
    band = []
    if compared and compared.baseline is not None and compared.margin is not None:
        band = [compared.baseline + compared.margin, compared.baseline - compared.margin, compared.baseline]
    scale = Scale([metric.value for _, metric in earlier] + now + band)
    dots = [
        Dot(
            round(LEFT + (RIGHT - LEFT) * place / len(earlier), 1),
            scale.y(metric.value),
            f"{point.started_at:%Y-%m-%d}: {metric.value:.6g}",
            bad=metric.status == "regressed" or point.verdict is Verdict.TEST_FAILED,
        )
        for place, (point, metric) in enumerate(earlier)
    ]
    return Chart(
        name=reading.name,
        earlier=dots,
        now=[Dot(RIGHT, scale.y(value), f"This run: {value:.6g}", reading.is_bad) for value in now],
        scale=scale,
        since=f"{earlier[0][0].started_at:%Y-%m-%d}",
        simulated=any(point.simulated for point, _ in earlier),
        band=[scale.y(value) for value in band],
    )

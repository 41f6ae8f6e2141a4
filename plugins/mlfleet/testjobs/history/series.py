"""The runs of one definition of a test on one kind of machine, cut down to what a baseline and a chart need."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from mlfleet.testjobs.history.records import MetricRecord, ResultRecord, RunRecord, SeriesKey
from mlfleet.testjobs.history.rule import MEMORY, ORIGIN, RECENT, WINDOW, MetricStatus, Trend
from mlfleet.testjobs.model import Verdict


class Point(ResultRecord):
    """One test's record, with the run that it is from."""

    file_name: str
    run_id: str
    started_at: datetime
    matrix: str = ""
    simulated: bool = False

    @property
    def passed_at_once(self) -> bool:
        return self.verdict is Verdict.PASSED and not self.passed_on_retry

    def metric(self, name: str) -> MetricRecord | None:
        return next((metric for metric in self.metrics if metric.name == name), None)


class Series(BaseModel):
    #: The oldest first.
    points: list[Point] = []

    @property
    def key(self) -> SeriesKey:
        return self.points[0].series

    @property
    def runs(self) -> list[Point]:
        """The last ``WINDOW`` runs. Earlier points have gaps between them."""
        return [point for point in self.points if point.verdict][-WINDOW:]

    @property
    def judged(self) -> list[Point]:
        """The last ``WINDOW`` runs whose verdict says something of the test."""
        return [point for point in self.points if point.verdict and point.verdict.is_about_the_test][-WINDOW:]

    @property
    def last_passes(self) -> list[Point]:
        """The last two passes. If the last one's report is cleared, its last good run is the pass before it."""
        return [point for point in self.points if point.verdict is Verdict.PASSED][-2:]

    @property
    def pass_rate(self) -> tuple[int, int]:
        """How many of the judged runs passed without a retry, and how many there are."""
        return sum(point.passed_at_once for point in self.judged), len(self.judged)

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(metric.name for point in self.judged for metric in point.metrics))

    def how_read(self, metric: str) -> Mapping[str, Any]:
        """Return how the metric was last read."""
        return next(reversed(self._readings(metric)), {})

    def measured(self, metric: str, how_read: Mapping[str, Any]) -> list[tuple[Point, MetricRecord]]:
        """Return the metric's records that were read in this way, each with its run."""
        # The first release did not record how. It took the last value, perhaps by a regex.
        inherits = how_read.keys() <= {"regex"} and next(iter(self._readings(metric)), how_read) == how_read
        return [
            (point, found)
            for point in self.points
            if (found := point.metric(metric)) and (inherits if found.how_read is None else found.how_read == how_read)
        ]

    def last_good(self, metric: str, how_read: Mapping[str, Any]) -> MetricRecord | None:
        passed = [found for point, found in self.measured(metric, how_read) if point.verdict is Verdict.PASSED]
        return passed[-1] if passed else None

    def trend(self, metric: str, how_read: Mapping[str, Any]) -> Trend:
        return Trend.of(found for _, found in self._findings(metric, how_read))

    def standing(self, metric: str, how_read: Mapping[str, Any]) -> list[Point]:
        """Return the runs of a regression that has been neither mended nor accepted."""
        red = [point for point, found in self._findings(metric, how_read) if found.status is MetricStatus.REGRESSED]
        return red[len(red) - len(self.trend(metric, how_read).regressed) :]

    def before(self, started_at: datetime) -> Series:
        """Return what a run is compared with. A later acceptance counts, so that clearing its report turns it green."""
        return Series(points=[point for point in self.points if point.started_at < started_at or not point.verdict])

    def prune(self) -> None:
        """Drop the points that can no longer change a trend, so that a series does not grow with its age."""
        last_good = self.last_passes
        needed = self.runs + self.judged + last_good
        for metric in {metric.name for point in self.points for metric in point.metrics}:
            readings = self._readings(metric) or [{}]
            needed += [point for point, found in self.measured(metric, readings[0]) if found.how_read is not None][:1]
            for place, how_read in enumerate(readings):
                if how_read not in readings[:place]:
                    needed += self._needed_by(metric, how_read)
        kept, drawn = ({point.file_name for point in points} for points in (needed, last_good))
        self.points = [point for point in self.points if point.file_name in kept]
        for record in (each for point in self.points if point.file_name not in drawn for each in point.metrics):
            record.sketch = None

    def _needed_by(self, metric: str, how_read: Mapping[str, Any]) -> list[Point]:
        findings = self._findings(metric, how_read)
        start = max((at for at, (_, each) in enumerate(findings) if each.status is MetricStatus.ACCEPTED), default=0)
        good = [point for point, found in findings if found.is_good]
        origin = [point for point, found in findings[start:] if found.is_good or not point.verdict][: ORIGIN + 1]
        standing = self.standing(metric, how_read)
        return origin + good[-MEMORY:] + standing[:1] + standing[-RECENT:]

    def _readings(self, metric: str) -> list[Mapping[str, Any]]:
        return [
            found.how_read for point in self.points if (found := point.metric(metric)) and found.how_read is not None
        ]

    def _findings(self, metric: str, how_read: Mapping[str, Any]) -> list[tuple[Point, MetricRecord]]:
        """A metric that had no ``better`` counts too, unless its test failed."""
        return [
            (point, found)
            for point, found in self.measured(metric, how_read)
            if found.status or point.verdict in (Verdict.PASSED, Verdict.REGRESSED)
        ]


def points_of(record: RunRecord, file_name: str) -> list[Point]:
    run: dict[str, Any] = {
        "file_name": file_name,
        "reason": "",
        **record.model_dump(include={"run_id", "started_at", "matrix", "simulated"}),
    }
    return [Point.model_construct(**dict(test) | run) for test in record.tests]

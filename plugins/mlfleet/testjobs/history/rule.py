"""Tell a regression from noise. Everything here is pure, and about one metric of one series.

A value is suspect when it is three deviations worse than the median of the recent good values. It is a regression
when two reruns are each two deviations worse. No change within the metric's ``tolerance`` counts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise
from statistics import median

from pydantic import BaseModel

from mlfleet.testjobs.matrix.fields import MAX_ROUNDS, Threshold

FEWEST_VALUES = 5
#: The baseline is made of the last ``WINDOW`` good values. Drift is from the first ``ORIGIN`` to the last ``RECENT``.
WINDOW, ORIGIN, RECENT = 30, 20, 7
_SUSPECT_DEVIATIONS, _RERUN_DEVIATIONS, _SHIFT_DEVIATIONS = 3.0, 2.0, 4.5


class MetricStatus(StrEnum):
    #: There are too few earlier values to compare it with.
    NEW = "new"
    STEADY = "steady"
    DRIFTING = "drifting"
    #: Worse, and not run again often enough to tell.
    SUSPECT = "suspect"
    REGRESSED = "regressed"
    RECOVERED = "recovered"
    #: Not a measurement: the level that ``mlfleet history accept`` made the baseline.
    ACCEPTED = "accepted"

    @property
    def feeds_the_baseline(self) -> bool:
        return self not in (MetricStatus.SUSPECT, MetricStatus.REGRESSED, MetricStatus.ACCEPTED)


class Comparison(BaseModel):
    status: MetricStatus
    #: The value that stands for this run: a slow first job gives way to its rerun.
    value: float
    #: Those of all its jobs.
    values: list[float]
    baseline: float | None = None
    #: How much worse than the baseline a value must be to be suspect.
    margin: float | None = None
    #: The level from which it has drifted, and the level that it has reached.
    drift: tuple[float, float] | None = None
    #: Whether another job could change the status.
    open: bool = False


@dataclass
class Trend:
    """What a metric's earlier values add up to."""

    #: Since the last acceptance, which stands in for the first few.
    good: list[float] = field(default_factory=list)
    #: Between successive good values. A shift or a slope barely widens these, as it would a spread about the median.
    steps: list[float] = field(default_factory=list)
    #: Those of a regression that has been neither mended nor accepted.
    regressed: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, earlier: Iterable[tuple[float, MetricStatus]]) -> Trend:
        trend = cls()
        for value, status in earlier:
            if status is MetricStatus.REGRESSED:
                trend.regressed.append(value)
            elif status is MetricStatus.ACCEPTED:
                trend.good, trend.regressed = [value] * FEWEST_VALUES, []
            elif status.feeds_the_baseline:
                trend.steps += [abs(value - last) for last in trend.good[-1:]]
                trend.good.append(value)
                trend.regressed = []
        return trend

    @property
    def level(self) -> float | None:
        """Where the metric stands now, for better or worse."""
        values = (self.regressed or self.good)[-FEWEST_VALUES:]
        return median(values) if values else None


def _deviation(steps: Sequence[float]) -> float:
    """Estimate the noise's standard deviation, leaving out the steps to and from a bad night."""
    if not steps:
        return 0.0
    # The lower median, since one bad night makes two of a new series' four steps. With few steps it is often far
    # too small, and so is the estimate: hence both allowances.
    longest = (6 + 40 / len(steps)) * sorted(steps)[(len(steps) - 1) // 2]
    usual = [step for step in steps if step <= longest]
    # A step is the difference of two values, so its variance is twice theirs.
    return math.hypot(*usual) / math.sqrt(2 * len(usual)) * (1 + 2 / len(usual))


def compare(trend: Trend, values: Sequence[float], threshold: Threshold) -> Comparison:
    """Compare the values of one run's jobs, in the order that they ran, with the earlier runs."""
    if len(trend.good) < FEWEST_VALUES:
        return Comparison(status=MetricStatus.NEW, value=values[0], values=list(values))
    sign = 1 if threshold.better == "higher" else -1
    # The last term keeps rounding from counting as a change.
    deviation, tolerated = _deviation(trend.steps[-WINDOW:]), threshold.tolerated_fraction + 1e-9
    window = trend.good[-WINDOW:]
    # An improvement that has held for some nights is the level to keep, long before it would move the median.
    improved = _shift(window[:-RECENT], window[-RECENT:], -sign, deviation, tolerated)
    baseline = improved[1] if improved else median(window)
    least = abs(baseline) * tolerated
    margin = max(_SUSPECT_DEVIATIONS * deviation, least)
    losses = [sign * (baseline - value) for value in values]
    found = Comparison(
        status=MetricStatus.STEADY, value=values[0], values=list(values), baseline=baseline, margin=margin
    )
    if trend.regressed:
        # It takes as much to end a regression as to confirm one, or lucky nights would make it the baseline.
        halfway = sign * (baseline - trend.regressed[0]) / 2
        # A few calm nights can understate the noise, and the red nights since then show more of it.
        noise = _deviation([abs(new - old) for old, new in pairwise(trend.regressed[-RECENT:])])
        mended = max(losses) <= max(min(halfway, margin), min(noise, 2 * halfway), least)
        found.open = mended and len(values) < MAX_ROUNDS
        found.status = MetricStatus.RECOVERED if mended and not found.open else MetricStatus.REGRESSED
        found.value = median(values) if mended else values[losses.index(max(losses))]
    elif losses[0] > margin and min(losses) > max(_RERUN_DEVIATIONS * deviation, least):
        found.open = len(values) < MAX_ROUNDS
        found.status, found.value = MetricStatus.SUSPECT if found.open else MetricStatus.REGRESSED, median(values)
    else:
        if losses[0] > margin:
            found.value = values[losses.index(min(losses))]
        *before, last = [*trend.good, found.value]
        before, after = before[: 1 - RECENT], [*before[1 - RECENT :], last]
        # From where the series began, or from a better level that it had reached a month ago.
        for start in (before[:ORIGIN], before[-WINDOW:][:10]):
            found.drift = found.drift or _shift(start, after, sign, deviation, tolerated)
        found.status = MetricStatus.DRIFTING if found.drift else MetricStatus.STEADY
    return found


def _shift(
    before: Sequence[float], after: Sequence[float], sign: int, deviation: float, tolerated: float
) -> tuple[float, float] | None:
    """Return both medians if the second is lower, times ``sign``, by more than noise and tolerance explain."""
    if len(before) < FEWEST_VALUES:
        return None
    old, new = median(before), median(after)
    # A median's standard error is about 1.25 times a mean's.
    noise = _SHIFT_DEVIATIONS * 1.25 * deviation * math.sqrt(1 / len(before) + 1 / len(after))
    return (old, new) if sign * (old - new) > max(noise, abs(old) * tolerated) else None

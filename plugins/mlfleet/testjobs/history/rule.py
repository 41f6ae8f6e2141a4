"""Tell a regression from noise. Everything here is pure, and about one metric of one series.

A value among the worst that the series has had is suspect, and the test runs again until one job gives an ordinary
value, or until so many have not that chance cannot explain it. That is counted by rank, so the noise need not be a
bell curve. No change within the metric's ``tolerance``, or of one step in its last printed digit, counts.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median

from pydantic import BaseModel, ConfigDict

from mlfleet.testjobs.history import noise
from mlfleet.testjobs.history.noise import FEWEST_VALUES
from mlfleet.testjobs.matrix.fields import Threshold

#: The baseline is made of the last ``WINDOW`` good runs. Drift is from the first ``ORIGIN`` to the last ``RECENT``.
WINDOW, ORIGIN, RECENT = 30, 20, 7
#: A small gain within the last ``MEMORY`` good runs may have been luck, so losing it again is no regression.
MEMORY = 45
#: How many values it takes to confirm or end a regression, and the most that one run asks for.
FEWEST_JOBS, MOST_JOBS = 3, 8
_SUSPECT_DEVIATIONS, _CLEAR_DEVIATIONS = 1.6, 3.0
#: The shares of the earlier values that must be as bad as a value for it not to be suspect, and to clear a suspect.
_USUAL_SHARE, _ORDINARY_SHARE = 0.12, 0.34
_CHANCE = 3e-4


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


class Finding(BaseModel):
    """What one run found of a metric. It is stored in users' buckets: add fields with defaults, and change none."""

    model_config = ConfigDict(allow_inf_nan=False)

    #: The value that stands for this run: a slow first job gives way to its rerun.
    value: float
    #: Those of all its jobs, in order. In an acceptance, the earlier values moved to the accepted level.
    values: list[float] = []
    #: None for a metric with no ``better``, and in a test that failed.
    status: MetricStatus | None = None
    baseline: float | None = None
    #: How much worse than the baseline a value must be to be suspect.
    margin: float | None = None
    #: Of a regression, the level that reruns last confirmed. It moves only if the metric falls further.
    confirmed: float | None = None

    @property
    def is_good(self) -> bool:
        return self.status not in (MetricStatus.SUSPECT, MetricStatus.REGRESSED, MetricStatus.ACCEPTED)


class Comparison(Finding):
    status: MetricStatus
    #: The level from which it has drifted, and the level that it has reached.
    drift: tuple[float, float] | None = None
    #: Whether the rule wants another job's value. It never does once it has ``MOST_JOBS``.
    open: bool = False


@dataclass
class Trend:
    """What a metric's earlier runs add up to."""

    #: Each good run's first value. Keeping the rerun's instead would hide how often a job is slow.
    good: list[float] = field(default_factory=list)
    #: Those of a regression that has been neither mended nor accepted, and the level that was last confirmed.
    regressed: list[float] = field(default_factory=list)
    confirmed: float | None = None

    @classmethod
    def of(cls, earlier: Iterable[Finding]) -> Trend:
        trend = cls()
        for finding in earlier:
            trend.add(finding)
        return trend

    def add(self, finding: Finding) -> None:
        if finding.status is MetricStatus.REGRESSED:
            self.regressed.append(finding.value)
            self.confirmed = self.regressed[0] if finding.confirmed is None else finding.confirmed
        elif finding.status is MetricStatus.ACCEPTED:
            self.good = list(finding.values) or self.moved_to(finding.value)
            self.regressed, self.confirmed = [], None
        elif finding.is_good:
            self.good.append(finding.values[0] if finding.values else finding.value)
            self.regressed, self.confirmed = [], None

    @property
    def level(self) -> float | None:
        """Where the metric stands now, for better or worse."""
        values = (self.regressed or self.good)[-FEWEST_VALUES:]
        return median(values) if values else None

    def moved_to(self, level: float) -> list[float]:
        """Return the last good values about another level, so that what is known of the noise is kept."""
        window = self.good[-WINDOW:] if len(self.good) >= FEWEST_VALUES else [level] * FEWEST_VALUES
        middle = median(window)
        return [level + (value - middle) for value in window]


@dataclass(frozen=True)
class Baseline:
    """What a good job gives. Values are multiplied by ``sign``, so that higher is better."""

    sign: int
    level: float
    deviation: float
    #: The smallest change that counts.
    least: float
    #: The worst first.
    sample: Sequence[float]

    @classmethod
    def of(cls, trend: Trend, threshold: Threshold, resolution: float = 0) -> Baseline | None:
        if len(trend.good) < FEWEST_VALUES:
            return None
        sign = -1 if threshold.better == "lower" else 1
        window = [sign * value for value in trend.good[-WINDOW:]]
        level, sample = noise.after_improvement(window)
        deviation = noise.deviation(window)
        least = max(abs(level) * threshold.tolerated_fraction, noise.printed_step(window, resolution))
        gain = level - sign * median(trend.good[-MEMORY:][:FEWEST_VALUES])
        if gain > 2 * deviation:
            least += min(gain, noise.LUCK * abs(level))
        # The allowance keeps floating point from making a change of exactly that size count.
        return cls(sign, level, deviation, least + 1e-9 * max(abs(level), least), sorted(sample))

    @property
    def margin(self) -> float:
        """How far below the level a value is suspect for that alone."""
        return max(_SUSPECT_DEVIATIONS * self.deviation, self._reach(_USUAL_SHARE))

    def is_suspect(self, value: float) -> bool:
        return self.level - value > self.margin or self.is_unheard_of(value)

    def is_ordinary(self, value: float) -> bool:
        return self.level - value <= self._reach(_ORDINARY_SHARE) and not self.is_suspect(value)

    def is_unheard_of(self, value: float) -> bool:
        """Say whether it is clearly worse than the level, and like no earlier value: not even a slow host's."""
        clear = max(_CLEAR_DEVIATIONS * self.deviation, self.least)
        return self.level - value > clear and all(abs(value - earlier) > clear for earlier in self.sample)

    def _reach(self, share: float) -> float:
        """Return how far below the level the worst ``share`` of the values begins."""
        # One bad night in a short series is not yet a habit.
        place = max(int(share * len(self.sample)), 1)
        # A tenth more, to take in the noise about a second level.
        return max(1.1 * (self.level - self.sample[place]), self.least)


def compare(trend: Trend, values: Sequence[float], threshold: Threshold, resolution: float = 0) -> Comparison:
    """Compare the values of one run's jobs, in the order that they ran, with the earlier runs.

    :param resolution: the step of the last digit that the script prints, or 0 if that is not known.
    """
    found = Comparison(status=MetricStatus.NEW, value=values[0], values=list(values))
    if not (baseline := Baseline.of(trend, threshold, resolution)):
        return found
    sign = baseline.sign
    tonight = [sign * value for value in values]
    found.baseline, found.margin = sign * baseline.level, baseline.margin
    if trend.confirmed is not None:
        return _after_regression(found, baseline, tonight, trend, sign * trend.confirmed)
    if baseline.is_suspect(tonight[0]):
        regressed = _is_regression(baseline, tonight)
        if regressed is None:
            found.status, found.value, found.open = MetricStatus.SUSPECT, median(values), True
            return found
        if regressed:
            found.status, found.value, found.confirmed = MetricStatus.REGRESSED, median(values), median(values)
            return found
        found.value = sign * max(tonight)
    found.drift = _drift([sign * value for value in (*trend.good, values[0])], baseline, threshold)
    found.status = MetricStatus.DRIFTING if found.drift else MetricStatus.STEADY
    return found


def _is_regression(baseline: Baseline, tonight: Sequence[float]) -> bool | None:
    """Judge a suspect first value and its reruns. None asks for another."""
    best, clear = max(tonight), _CLEAR_DEVIATIONS * baseline.deviation
    if baseline.is_ordinary(best):
        return False
    if len(tonight) < FEWEST_JOBS:
        return None
    loss = baseline.level - median(tonight)
    # Where jobs agree far better than nights do, the noise comes with the night, and reruns only repeat it.
    if max(tonight) - min(tonight) < baseline.deviation / 2 and loss <= clear:
        return False
    if baseline.is_unheard_of(best):
        return True
    if loss > baseline.margin and noise.chance(baseline.sample, tonight) <= _CHANCE:
        return True
    # A short series cannot make any rank rare enough.
    return baseline.is_suspect(best) if len(tonight) >= MOST_JOBS else None


def _after_regression(
    found: Comparison, baseline: Baseline, tonight: Sequence[float], trend: Trend, confirmed: float
) -> Comparison:
    """It takes as many jobs to end a regression, or to deepen it, as to confirm one. Staying costs none."""
    sign = baseline.sign
    found.status, found.confirmed = MetricStatus.REGRESSED, sign * confirmed
    # Between the upper quartiles, which are of the faster hosts if there are two kinds.
    bad = noise.quantile((sign * value for value in trend.regressed[-RECENT:]), 0.75)
    halfway = min((noise.quantile(baseline.sample, 0.75) + bad) / 2, baseline.level - baseline.least)
    back = [value for value in tonight if value >= halfway and not baseline.is_suspect(value)]
    still = [value for value in tonight if value not in back]
    if tonight[0] in back:
        if len(back) >= FEWEST_JOBS > len(still):
            found.status, found.value, found.confirmed = MetricStatus.RECOVERED, sign * median(back), None
        elif len(still) >= FEWEST_JOBS:
            found.value = sign * median(still)
        else:
            found.open = True
    elif max(tonight) < confirmed - 2 * baseline.margin:
        found.value, found.open = sign * median(tonight), len(tonight) < FEWEST_JOBS
        found.confirmed = found.confirmed if found.open else found.value
    elif tonight[0] < confirmed - 2 * baseline.margin:
        found.value = sign * max(tonight)
    return found


def _drift(values: Sequence[float], baseline: Baseline, threshold: Threshold) -> tuple[float, float] | None:
    before, after = values[:-RECENT], values[-RECENT:]
    # From where the series began, or from a better level that it had reached a month ago.
    for start in (before[:ORIGIN], before[-WINDOW:][:10]):
        if levels := noise.fall(start, after, baseline.deviation, threshold.tolerated_fraction + 1e-9):
            return baseline.sign * levels[0], baseline.sign * levels[1]
    return None

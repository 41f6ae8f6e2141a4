"""Say whether one side's values are worse than another's, from as few jobs as will do. Everything here is pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import StrEnum
from statistics import fmean, median

from pydantic import BaseModel

from mlfleet.testjobs.matrix.fields import Threshold

#: With three jobs a side, two kinds of host would line up with the two sides once in 64 comparisons.
FEWEST_PAIRS = 4
#: A value this many deviations on the bad side of its fellows met a slow host.
_SLOW_HOST_DEVIATIONS = 4.0
#: The normal distribution's 97.5th percentile.
_Z = 1.96


class Standing(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    WITHIN = "within tolerance"
    #: Either better or within tolerance.
    NO_WORSE = "no worse"
    UNDECIDED = "undecided"

    @property
    def is_settled(self) -> bool:
        return self not in (Standing.NO_WORSE, Standing.UNDECIDED)


class Difference(BaseModel):
    """One metric's new side against its base side."""

    name: str
    standing: Standing = Standing.UNDECIDED
    base: list[float]
    new: list[float]
    #: The base side's mean. The next three are None until each side has two values.
    level: float | None = None
    #: The new side's mean less the base side's, and its 95% interval, in the metric's unit.
    change: float | None = None
    interval: tuple[float, float] | None = None
    #: How many values were left out as those of slow hosts.
    left_out: int = 0
    #: Set if the jobs printed it in more than one, so that their values do not compare.
    units: list[str] = []


def difference(
    name: str,
    base: Sequence[float],
    new: Sequence[float],
    threshold: Threshold,
    resolution: float = 0,
    fewest: int = FEWEST_PAIRS,
) -> Difference:
    """It is worse only if all of the interval is beyond the tolerance, and no worse only if none of it is.

    :param resolution: the step of the last printed digit. No change of one such step counts.
    """
    found = Difference(name=name, base=list(base), new=list(new))
    if min(len(base), len(new)) < 2:
        return found
    sign = -1 if threshold.better == "lower" else 1
    old, young = _without_slow_hosts([sign * value for value in base], [sign * value for value in new])
    gain, freedom = fmean(young) - fmean(old), len(old) + len(young) - 2
    reach = _students_t(freedom) * _deviation(old, young) * math.sqrt(1 / len(old) + 1 / len(young))
    found.level, found.change = sign * fmean(old), sign * gain
    found.interval = (found.change - reach, found.change + reach)
    found.left_out = len(base) + len(new) - len(old) - len(young)
    if min(len(base), len(new)) >= fewest:
        # The allowance keeps floating point from making a change of exactly that size count.
        tolerated = max(abs(found.level) * threshold.tolerated_fraction, resolution) * (1 + 1e-9)
        found.standing = _standing(gain, reach, tolerated)
    return found


def _standing(gain: float, reach: float, tolerated: float) -> Standing:
    if gain + reach < -tolerated:
        return Standing.WORSE
    if gain - reach > tolerated:
        return Standing.BETTER
    if gain - reach < -tolerated:
        return Standing.UNDECIDED
    return Standing.WITHIN if gain <= tolerated else Standing.NO_WORSE


def _without_slow_hosts(old: list[float], young: list[float]) -> tuple[list[float], list[float]]:
    """Leave out a few values that are far worse than the rest of their side. More than a few are a habit, and stay."""
    sides = old, young
    suspects = sorted((value - median(side), at, value) for at, side in enumerate(sides) for value in side)
    for count in range((len(suspects) - 2) // 5, 0, -1):
        kept = [[value for _, at, value in suspects[count:] if at == side] for side in (0, 1)]
        if min(map(len, kept)) > 2 and -suspects[count - 1][0] > _SLOW_HOST_DEVIATIONS * _deviation(*kept):
            return kept[0], kept[1]
    return sides


def _deviation(*sides: Sequence[float]) -> float:
    distances = [value - mean for side in sides for mean in [fmean(side)] for value in side]
    return math.hypot(*distances) / math.sqrt(len(distances) - len(sides))


def _students_t(freedom: int) -> float:
    """Return the 97.5th percentile of Student's t, by Fisher's series. From 3 degrees of freedom it is within 1%."""
    z = _Z
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))

"""What a metric's earlier values say of its noise. Everything here is pure, and takes a higher value to be better."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import accumulate, pairwise
from statistics import median

FEWEST_VALUES = 5
#: The largest gain that is put down to a lucky spell, as a share of the level.
LUCK = 0.05
_SHIFT_DEVIATIONS = 4.5


def deviation(values: Sequence[float]) -> float:
    """Estimate the standard deviation from the steps between successive values, which a shift or a slope barely widens.

    The steps to and from a bad night are left out.
    """
    if not (steps := sorted(abs(new - old) for old, new in pairwise(values))):
        return 0.0
    # The lower median, since one bad night makes two of a new series' four steps. With few steps it is often far
    # too small, and so is the estimate: hence both allowances.
    longest = (4 + 40 / len(steps)) * steps[(len(steps) - 1) // 2]
    usual = [step for step in steps if step <= longest]
    # A step is the difference of two values, so its variance is twice theirs.
    return math.hypot(*usual) / math.sqrt(2 * len(usual)) * (1 + 2 / len(usual))


def quantile(values: Iterable[float], share: float) -> float:
    """Return the value that has ``share`` of the values below it."""
    ordered = sorted(values)
    return ordered[int(share * len(ordered))]


def chance(earlier: Sequence[float], tonight: Sequence[float]) -> float:
    """Return how likely it is, if nothing has changed, that tonight's best value ranks this low among the earlier ones.

    Every order of the values is then equally likely, whatever the shape of the noise.
    """
    best, jobs = max(tonight), len(tonight)
    as_bad = sum(value <= best for value in earlier)
    return math.comb(as_bad + jobs, jobs) / math.comb(len(earlier) + jobs, jobs)


def printed_step(values: Iterable[float], resolution: float) -> float:
    """Return the finest step that the values show. Python prints 0.900 as 0.9, so one value's digits overstate it."""
    for value in values if resolution else ():
        if value:
            resolution = min(resolution, 10.0 ** int(Decimal(f"{value:.12g}").normalize().as_tuple().exponent))
    return resolution


def after_improvement(values: Sequence[float]) -> tuple[float, list[float]]:
    """Return the present level, and the values with those from before a large improvement raised to it."""
    old, new = median(values[:FEWEST_VALUES]), median(values[-FEWEST_VALUES:])
    if new - old > LUCK * abs(new):
        below = [value < (old + new) / 2 for value in values]
        balance = list(accumulate(1 if low else -1 for low in below))
        cut = balance.index(max(balance)) + 1
        # Two kinds of host also give two levels, but those take turns.
        misplaced = below[:cut].count(False) + below[cut:].count(True)
        if len(values) - cut >= FEWEST_VALUES and misplaced <= len(values) / 10:
            level = median(values[cut:])
            lift = level - median(values[:cut])
            return level, [*(value + lift for value in values[:cut]), *values[cut:]]
    return median(values), list(values)


def fall(before: Sequence[float], after: Sequence[float], noise: float, tolerated: float) -> tuple[float, float] | None:
    """Return both medians if the second is lower by more than noise and tolerance explain."""
    if len(before) < FEWEST_VALUES:
        return None
    old, new = median(before), median(after)
    # A median's standard error is about 1.25 times a mean's.
    error = 1.25 * noise * math.sqrt(1 / len(before) + 1 / len(after))
    fallen = old - new > max(_SHIFT_DEVIATIONS * error, abs(old) * tolerated)
    # With two kinds of host, a median jumps from one level to the other.
    return (old, new) if fallen and quantile(before, 0.1) - quantile(after, 0.75) > (old - new) / 10 else None

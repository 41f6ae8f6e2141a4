"""Find the first bad build among noisy jobs. Everything here is pure.

Builds are numbered from 0, which was good, to the last, which was bad. Every explanation of the jobs so far has a
probability, and the next job goes to the build that splits them in half. So one slow host costs a job or two, where it
would send plain bisection down the wrong half for good.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from operator import mul
from statistics import median
from typing import NamedTuple, Protocol

from mlfleet.testjobs.history import noise

#: The search ends when one explanation is this likely.
SURE = 0.99
#: How likely each of the three explanations that blame no build is at first.
_BLAMELESS = 0.05
#: The shares of jobs whose value may be anything, and of a good build's jobs that look exactly like a bad build's.
_WILD, _MIMIC = 0.05, 0.008
#: With fewer good values than this, the noise itself is uncertain.
_ENOUGH_FOR_NOISE = 10


class Sample(NamedTuple):
    build: int
    #: A metric's value. For pass and fail, 1 is a failure.
    value: float


class World(Protocol):
    """One guess at how good and bad builds behave."""

    def likelihoods(self, value: float, along: float = 0) -> tuple[float, float, float]:
        """Return how likely the value is of a good build, of a bad one, and of one this far along an even slope."""


Worlds = Sequence[tuple[World, float]]


@dataclass(frozen=True)
class _Levels:
    good: float
    step: float
    deviation: float
    #: Over how wide a range a wild value may fall. Likelihoods are per this, so that the metric's unit has no say.
    spread: float

    def likelihoods(self, value: float, along: float = 0) -> tuple[float, float, float]:
        off, step = (value - self.good) / self.deviation, self.step / self.deviation
        good, bad, on_slope = _bell(off), _bell(off - step), _bell(off - along * step)
        usual, odd = 1 - _WILD - _MIMIC, _MIMIC * bad + _WILD * self.deviation / self.spread
        per = self.spread / self.deviation
        return (usual * good + odd) * per, (usual * bad + odd) * per, (usual * on_slope + odd) * per


def _bell(deviations: float) -> float:
    return math.exp(-deviations * deviations / 2) / math.sqrt(math.tau)


@dataclass(frozen=True)
class _FailureRates:
    good: float
    bad: float

    def likelihoods(self, value: float, along: float = 0) -> tuple[float, float, float]:
        good, bad = (self.good, self.bad) if value else (1 - self.good, 1 - self.bad)
        return good, bad, good + along * (bad - good)


def metric_worlds(good: Sequence[float], bad: Sequence[float]) -> Worlds:
    """Return the guesses that fit values of good and of bad builds. Their medians must differ."""
    level, step = median(good), median(bad) - median(good)
    known = len(good) >= _ENOUGH_FOR_NOISE
    # Builds differ a little even where jobs do not, so no noise is taken to be below a tenth of the step.
    usual = max(noise.deviation(good), 0 if known else noise.deviation(bad), abs(step) / 10)
    spread = 4 * abs(step) + 8 * usual
    worlds: list[World] = []
    for factor, good_error, bad_error in product((1.0,) if known else (0.6, 1.2, 2.4), (-1.5, 0, 1.5), range(-2, 3)):
        deviation = factor * usual
        good_level = level + good_error * deviation / math.sqrt(len(good))
        its_step = level + step + 1.25 * bad_error * deviation / math.sqrt(len(bad)) - good_level
        # The regression was confirmed, so a world with next to no step is not one of the guesses.
        if its_step / step > 1 / 3:
            worlds.append(_Levels(good_level, its_step, deviation, spread))
    return _weighted([(world, 1.0) for world in worlds], good, bad)


def failure_worlds(good: Sequence[float] = (), bad: Sequence[float] = ()) -> Worlds:
    """Return guesses at how often good and bad builds fail, given their known failures (1) and passes (0)."""
    good_rates = {0.003: 0.6, 0.03: 0.2, 0.1: 0.12, 0.25: 0.08}
    bad_rates = {0.997: 0.25, 0.8: 0.1, 0.55: 0.15, 0.35: 0.25, 0.2: 0.25}
    worlds = [
        (_FailureRates(low, high), good_rates[low] * bad_rates[high])
        for low, high in product(good_rates, bad_rates)
        if high >= 3 * low
    ]
    return _weighted(worlds, good, bad)


def _weighted(worlds: Worlds, good: Sequence[float], bad: Sequence[float]) -> Worlds:
    known = [*((value, 0) for value in good), *((value, 1) for value in bad)]
    logs = [math.log(p) + sum(math.log(each.likelihoods(value)[side]) for value, side in known) for each, p in worlds]
    weights = [math.exp(each - max(logs)) for each in logs]
    return [(world, weight) for (world, _), weight in zip(worlds, weights, strict=True) if weight > 1e-4]


@dataclass(frozen=True)
class Belief:
    """How likely each explanation is. They add up to 1."""

    #: The builds that can be run, in order.
    usable: Sequence[int]
    #: One more than ``usable``. Place n is "usable[n] is the first of them that is bad", so the first is "all are bad
    #: today", and the last is "none is".
    steps: Sequence[float]
    slope: float

    @property
    def likeliest(self) -> int | None:
        """A place in ``steps``, or None for the slope."""
        return None if self.slope > max(self.steps) else self.steps.index(max(self.steps))

    @property
    def confidence(self) -> float:
        return max(self.slope, *self.steps)

    def next_builds(self, count: int) -> list[int]:
        """Return up to ``count`` builds that cut the explanations into equally likely parts."""
        bad_by = list(accumulate(self.steps))
        places = {
            min(range(len(self.usable)), key=lambda place: abs(bad_by[place] / bad_by[-1] - part / (count + 1)))
            for part in range(1, count + 1)
        }
        return [self.usable[place] for place in sorted(places)]


def believe(builds: int, worlds: Worlds, samples: Sequence[Sample], broken: Collection[int] = ()) -> Belief:
    """Weigh every explanation. A broken build says nothing, and its share of the blame goes to the next build."""
    usable, ordered = [build for build in range(builds) if build not in broken], sorted(samples)
    # Between two builds that have been run, every place explains the samples equally well.
    cuts, slope = [0.0] * (len(ordered) + 1), 0.0
    for world, weight in worlds:
        rows = [world.likelihoods(value, build / (builds - 1)) for build, value in ordered]
        good_before = accumulate((row[0] for row in rows), mul, initial=weight)
        bad_after = list(accumulate((row[1] for row in reversed(rows)), mul, initial=1.0))[::-1]
        cuts = [so_far + good * bad for so_far, good, bad in zip(cuts, good_before, bad_after, strict=True)]
        slope += weight * math.prod(row[2] for row in rows)
    each_build, numbers = (1 - 3 * _BLAMELESS) / (builds - 1), [sample.build for sample in ordered]
    edges = [0, *usable, builds - 1]
    priors = [(high - low) * each_build for low, high in pairwise(edges)]
    priors[0] += _BLAMELESS
    priors[-1] += _BLAMELESS
    steps = [prior * cuts[bisect_left(numbers, build)] for prior, build in zip(priors, [*usable, builds], strict=True)]
    # With only two usable builds, a slope cannot be told from a step.
    slope *= _BLAMELESS * (len(usable) > 2)
    total = sum(steps) + slope
    return Belief(usable, [each / total for each in steps], slope / total)

"""The outline of a metric's values within one job, small enough to keep with every result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from mlfleet.core.frozen import Frozen

_STRETCHES = 24


class Sketch(Frozen):
    #: How many values the job printed, and how many of the first were skipped.
    count: int
    skipped: int = 0
    #: At most 50 values, each after its place in the series. The first place is 0.
    points: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(cls, values: Sequence[float], count: int, skipped: int, stride: int = 1) -> Self:
        """Keep the ends, and the lowest and highest value of each stretch, so that a spike shows.

        :param stride: ``values`` has every so many of the ``count`` values, and always the last.
        """
        width = max(math.ceil(len(values) / _STRETCHES), 1)
        kept = {0, len(values) - 1} if values else set()
        for start in range(0, len(values), width):
            stretch = values[start : start + width]
            if finite := list(filter(math.isfinite, stretch)):
                kept |= {start + stretch.index(min(finite)), start + stretch.index(max(finite))}
        points = [(min(at * stride, count - 1), values[at]) for at in sorted(kept) if math.isfinite(values[at])]
        return cls(count=count, skipped=skipped, points=tuple((at, float(f"{value:.5g}")) for at, value in points))

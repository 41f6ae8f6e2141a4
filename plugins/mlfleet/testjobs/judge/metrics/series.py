"""The values that one rank gave for a metric, and the one that is taken from them."""

from __future__ import annotations

import math
import re
from array import array
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from mlfleet.testjobs.judge.metrics import units
from mlfleet.testjobs.judge.metrics.printed import Quote, last_digit, number
from mlfleet.testjobs.judge.metrics.sketch import Sketch
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.matrix.units import convert, same

#: For any ``take`` but the last, of each rank.
MAX_VALUES = 2_000_000
#: With ``take: last``, a sample of at most this many values is kept for the sketch.
_SAMPLE = 4096
_LOG = "the log"
_DIVERGED = re.compile(r"(?i)nan|inf(?!o|er)|∞|#IND|e\+?[0-9]{3}")


@dataclass(frozen=True)
class Measurement:
    """A metric's value in one job, or why there is none that can be trusted."""

    value: float | None = None
    problem: str | None = None
    #: False if the job never named the metric.
    found: bool = True
    #: Whose value it is, if several ranks gave one.
    rank: str = ""
    unit: str = ""
    #: What the last printed digit is worth, or 0 if that is not known.
    resolution: float = 0
    sketch: Sketch | None = None
    #: For a value that breaks a limit, what its owner may have meant to write.
    advice: str = ""


class Printed(NamedTuple):
    """One value, as it was printed. ``place`` is its line's number, and ``column`` where it starts in the line."""

    text: str
    unit: str
    line: str
    place: int
    column: int = 0

    def quoted(self, quote: Quote) -> str:
        return quote(self.line, self.column)


class Series:
    """Takes a metric's values in the order that they were printed."""

    def __init__(self, name: str, limits: Threshold, source: str = _LOG) -> None:
        self._name = name
        self._source = source
        self._limits = limits
        self._unit, self._skip = limits.unit, limits.skip
        self._takes_last = limits.take == "last"
        self.first = self.last = Printed("", "", "", 0)
        self.count = 0
        #: The most lines between two values.
        self.longest_gap = 1
        self._values = array("d")
        self._stride = 1
        self._recent = deque[Printed](maxlen=20)
        self._had_a_number = False
        #: The first value in each unit, and the first value that spoils the series.
        self._units: dict[str, Printed] = {}
        self._spoiled: Printed | None = None
        named = units.in_name(name)
        self._implied_unit = named if limits.unit and convert(1, named, limits.unit) is not None else ""

    def add(self, printed: Printed) -> None:
        value = self.value_of(printed) if self._unit else number(printed.text)
        if not self.count:
            self.first = printed
        elif (gap := printed.place - self.last.place) > self.longest_gap:
            self.longest_gap = gap
        self.last = printed
        self._had_a_number |= value is not None
        if self.count >= self._skip:
            if value is not None:
                self._recent.append(printed)
                if printed.unit not in self._units and len(self._units) < 20:
                    self._units[printed.unit] = printed
            elif not self._spoiled and self._spoils(printed):
                self._spoiled = printed
        if self.count % self._stride == 0 and self.count < MAX_VALUES * self._stride:
            if self._takes_last and len(self._values) == _SAMPLE:
                self._values, self._stride = self._values[::2], self._stride * 2
            self._values.append(math.nan if value is None else value)
        self.count += 1

    def value_of(self, printed: Printed) -> float | None:
        value = number(printed.text)
        if value is None or not (wanted := self._unit):
            return value
        if not (unit := printed.unit or self._implied_unit):
            return value * 100 if wanted == "%" and "/" in printed.text else value
        converted = value if unit == wanted else convert(value, unit, wanted)
        return converted if converted is not None and math.isfinite(converted) else None

    def _spoils(self, printed: Printed) -> bool:
        # Before the first number, a progress bar shows nan and a dump of the settings shows None.
        in_a_log = self._source == _LOG
        if not self._takes_last:
            return self._had_a_number or not (in_a_log and printed.text.lower() in ("none", "null", "n/a"))
        return self._had_a_number and (not in_a_log or bool(_DIVERGED.search(printed.text)))

    def measure(self, quote: Quote) -> Measurement:
        limits, last = self._limits, self.value_of(self.last)
        values = self._values
        if (self.count - 1) % self._stride:
            values = values + array("d", [math.nan if last is None else last])
        sketch = Sketch.of(values, self.count, min(limits.skip, self.count), self._stride)
        if problem := self._problem(quote):
            return Measurement(problem=problem, sketch=sketch)
        assert last is not None
        kept = sorted(filter(math.isfinite, values[math.ceil(limits.skip / self._stride) :]))
        value = last if self._takes_last else _take(limits.take, kept)
        advice = ""
        if (
            self._takes_last
            and len(kept) >= 5
            and not limits.allows(last)
            and limits.allows(usual := _take("p50", kept))
        ):
            advice = (
                f"that is the last of {self.count:,} values, and their median is about {usual:.6g}; "
                "if the last is not typical, write 'take: median'"
            )
        unit = limits.unit or self.last.unit
        return Measurement(value, unit=unit, resolution=self._resolution(), sketch=sketch, advice=advice)

    def _problem(self, quote: Quote) -> str | None:
        name, limits = self._name, self._limits
        if bad := self.last if self.value_of(self.last) is None else self._spoiled:
            return self._unreadable(bad, quote)
        if self.count <= limits.skip:
            return f"{name} has {self.count:,} values, and 'skip: {limits.skip}' leaves none; skip fewer"
        if self.count > MAX_VALUES and not self._takes_last:
            return f"{name} has more than {MAX_VALUES:,} values, too many for 'take: {limits.take}'; print fewer"
        first, *others = self._units.values()
        for other in others:
            # With a unit to convert to, only a number that has none is in doubt.
            pair = [each.unit or self._implied_unit or limits.unit or "" for each in (first, other)]
            if not same(*pair) and not (limits.unit and (self._implied_unit or (first.unit and other.unit))):
                fix = "print every value with its unit" if limits.unit else units.advice(first.unit, other.unit)
                return (
                    f"{name} is printed {units.described(first.unit)} ({first.quoted(quote)}) and "
                    f"{units.described(other.unit)} ({other.quoted(quote)}); {fix}"
                )
        return None

    def _unreadable(self, bad: Printed, quote: Quote) -> str:
        name, where = self._name, bad.quoted(quote)
        if number(bad.text) is not None:
            return f"{name} is printed in {bad.unit} ({where}), which cannot be turned into {self._limits.unit}"
        if bad is self.last:
            can_be_mended = self._source == _LOG and not _DIVERGED.search(bad.text)
            fix = "; print it as one plain number, or give it a regex that picks one" * can_be_mended
            return f"the last {name} in {self._source} is {quote(bad.text, 0)}, not a number ({where}){fix}"
        return f"{name} went to {quote(bad.text, 0)} ({where}); if that is a warm-up, leave it out with skip"

    def _resolution(self) -> float:
        # The finest of several, because 0.250 may be printed as 0.25.
        steps = []
        for printed in self._recent:
            as_printed, converted = number(printed.text), self.value_of(printed)
            one = self.value_of(printed._replace(text="1"))
            scale = converted / as_printed if as_printed and converted else one or 1
            steps.append(float(f"{last_digit(printed.text) * scale:.12g}"))
        return min(steps)


def _take(take: str, ordered: list[float]) -> float:
    if take == "mean":
        mean = math.fsum(value / len(ordered) for value in ordered)
        return min(max(float(f"{mean:.15g}"), ordered[0]), ordered[-1])
    percent = {"min": 0, "median": 50, "max": 100}[take] if take.isalpha() else int(take[1:])
    below, rest = divmod((len(ordered) - 1) * percent, 100)
    if not rest or ordered[below] == ordered[below + 1]:
        return ordered[below]
    return float(f"{ordered[below] * (1 - rest / 100) + ordered[below + 1] * (rest / 100):.15g}")

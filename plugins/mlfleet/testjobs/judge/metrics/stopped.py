"""Notice a metric that the job stopped printing while its steps went on.

Megatron drops a loss from its line once the loss is nan, so the last one printed can look healthy.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from mlfleet.testjobs.judge.metrics.printed import Page
from mlfleet.testjobs.judge.metrics.series import Series

_KEPT_LINES = 500
#: So many lines on each side of a metric's last value are kept too, since a long ending would push them out.
_AROUND = 100
_LINE_LENGTH = 4000
#: So many lines make a pattern.
_SEVERAL = 3
_WORD = re.compile(r"[^\W\d_]{2,}")
_KEY = re.compile(r"(?<![\w/@.])([^\W\d][\w/@.]*+)[\"')]?[\s:=]++[\"']?[-+]?(?:\.?[0-9]|(?i:nan|inf)\b)")
_STEP = re.compile(r"(?i)(?<![^\W\d_])(iteration|iter|step|epoch|batch)[\"']?[\s:=\[#]*+([0-9]{1,12})")
_NAN = re.compile(r"(?i)[:=]\s*+[\"']?[-+]?(?:nan|inf)\b|\s-?(?:nan|inf)\s*+(?:$|[|,])")


class _Outline(NamedTuple):
    first_word: str
    #: The names of the line's numbers.
    keys: frozenset[str]
    #: Its counters, such as ``(("epoch", 3), ("step", 40))``.
    steps: tuple[tuple[str, int], ...]
    has_nan: bool


class RecentLines:
    """The end of what one rank has printed, and the lines around the last value of each series."""

    def __init__(self) -> None:
        self.count = 0
        self._lines: list[str] = []
        #: Each with the place of its first line.
        self._around: dict[Series, tuple[int, list[str]]] = {}

    def add(self, page: Page, every_series: Iterable[Series]) -> None:
        lines = self._lines + [line[:_LINE_LENGTH] for line in page.lines]
        self.count += len(page.lines)
        first = self.count - len(lines)
        for series in every_series:
            if (end := series.last.place + _AROUND) > page.start:
                start = max(series.last.place - _AROUND, first)
                self._around[series] = start, lines[start - first : end - first]
        self._lines = lines[-_KEPT_LINES:]

    @property
    def by_place(self) -> dict[int, str]:
        return dict(enumerate(self._lines, self.count - len(self._lines)))

    def went_on_without(self, name: str, series: Series, *, only_with_nan: bool) -> str | None:
        """Return the last line that should have had the metric, if it stopped being printed."""
        last, words = series.last, set(name.lower().split())
        start, around = self._around.get(series, (0, []))
        kept = dict(enumerate(around, start)) | self.by_place
        earlier = [line for place, line in kept.items() if place < last.place]
        # The lines between the metric's last two values.
        last_round = list(map(_outline, earlier[max(len(earlier) - series.longest_gap + 1, 0) :]))
        later = [(place, line, _outline(line)) for place, line in kept.items() if place > last.place]
        own = _outline(last.line[:_LINE_LENGTH])
        # The line that counts the metric's steps.
        step = own
        if not own.steps and series.count >= _SEVERAL:
            step = next((line for line in reversed(last_round) if line.steps), own)
        alike = [
            (place, line, outline)
            for place, line, outline in later
            if _has_the_other_keys(outline, own, words) or _is_a_later_step(outline, step, series.count)
        ]
        if alike and alike[-1][2].has_nan and not (own.has_nan or step.has_nan):
            return alike[-1][1]
        # A best value is printed only when it improves.
        if only_with_nan or ("best" in last.line.lower() and not (alike and "best" in alike[-1][1].lower())):
            return None
        if len(alike) >= _SEVERAL and alike[-1][0] - last.place > 2 * _usual_gap(series, own, alike[-1][2]):
            return alike[-1][1]
        if not step.steps and (line := _loop_went_on(series, last_round, later)):
            return line
        nans = [line for _, line, outline in later if outline.has_nan]
        if len(nans) < max(_SEVERAL, len(later) / 2):
            return None
        return None if own.has_nan or any(map(_NAN.search, earlier)) else nans[-1]


def _loop_went_on(series: Series, last_round: list[_Outline], later: list[tuple[int, str, _Outline]]) -> str | None:
    """With no counter, return the last of the lines that stood between its values, if they went on without it."""
    usual = {line for line in last_round if line.keys}
    times = Counter(outline for *_, outline in later)
    went_on = []
    for place, line, outline in later:
        if outline in usual:
            went_on.append((place, line))
        elif outline.keys or times[outline] < _SEVERAL:
            break  # Another number or a heading begins another phase.
    if min(series.count, len(went_on)) < _SEVERAL or went_on[-1][0] - series.last.place <= 2 * series.longest_gap:
        return None
    return went_on[-1][1]


def _has_the_other_keys(line: _Outline, own: _Outline, name: set[str]) -> bool:
    others = own.keys - name - {word for word, _ in own.steps}
    starts_alike = line.first_word == own.first_word or (own.first_word in name and line.keys <= own.keys)
    if not starts_alike or (own.steps and line.steps == own.steps):
        return False
    return bool(line.keys & others) and len(line.keys & own.keys) >= len(line.keys | others) / 2


def _is_a_later_step(line: _Outline, own: _Outline, printed: int) -> bool:
    alike = line.first_word == own.first_word and [word for word, _ in line.steps] == [word for word, _ in own.steps]
    # What is printed for the first step alone, such as the time to compile, has not stopped.
    return alike and line.steps > own.steps and (printed >= _SEVERAL or line.has_nan)


def _usual_gap(series: Series, own: _Outline, end: _Outline) -> int:
    """Return how many lines may pass between two values."""
    if series.count > 1:
        return series.longest_gap
    # One value at step 100 of 150 may be one of every hundred steps.
    came_early = any(step > 2 * then for (_, then), (_, step) in zip(own.steps, end.steps, strict=False))
    return 1 if came_early else series.last.place + 1


@lru_cache(maxsize=2 * _KEPT_LINES)
def _outline(line: str) -> _Outline:
    first = _WORD.search(line)
    return _Outline(
        first[0].lower() if first else "",
        frozenset(key.lower() for key in _KEY.findall(line)),
        tuple((word.lower(), int(step)) for word, step in _STEP.findall(line)),
        bool(_NAN.search(line)),
    )

r"""Find a metric by the user's regex.

``loss=(\d\.\d{4})`` passes over ``loss=nan`` and ``loss=1e+09``, and would give an earlier, better value. So a line
that does not match is tried again, with the values of the last match put in its own values' places.
"""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Sequence
from functools import lru_cache

import regex

from mlfleet.testjobs.judge.metrics import units
from mlfleet.testjobs.judge.metrics.printed import INSIDE_AN_OBJECT, VALUE, Page, Quote, has_nan, lead, number
from mlfleet.testjobs.judge.metrics.series import Measurement, Printed, Series
from mlfleet.testjobs.judge.metrics.stopped import RecentLines
from mlfleet.testjobs.matrix.fields import Threshold

_PADDING = r"(?<! ) *+"
_PADDED_VALUE = re.compile(rf"{_PADDING}(?<![A-Za-z])({VALUE})")
_PADDED_FLOAT = re.compile(rf"{_PADDING}[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")
_WRAPPED_NAN = re.compile(rf"(?<=[=:\s]){INSIDE_AN_OBJECT}((?i:nan|inf))\b")
_LABEL = re.compile(r"([^\W\d]+)\W*\Z")
#: In a user's pattern, ``0-9`` within brackets and a repeat such as ``{4}``, which treat all digits alike.
_ANY_DIGIT_OR_A_COUNT = re.compile(r"0-9(?=[^\[\]]*(?<!\\)\])|(?<![\\\[])\{[0-9,]+\}")
#: What else could tell one digit from another: a digit, a backreference, or a character by its name.
_ONE_DIGIT = re.compile(r"[0-9]|\(\?P=|\\N")


class BoundedRegex:
    """A user's regex, which may take ``seconds`` in all, and a second more for each million characters."""

    def __init__(self, pattern: str, seconds: float) -> None:
        # A pattern that was written for SageMaker's own matching spells a control character as # and its octal code.
        self.wants_escapes = bool(re.search(r"#0[0-3][0-7]", pattern))
        self._tells_digits = bool(_ONE_DIGIT.search(_ANY_DIGIT_OR_A_COUNT.sub("", pattern)))
        self._pattern = regex.compile(pattern)
        self._seconds = seconds
        self.too_slow = False
        #: A match on any rank, for judging a rank that never printed a number.
        self.example: regex.Match[str] | None = None

    def likenesses(self, page: Page) -> Sequence[str]:
        """Return a text for each line, which is the same for lines that the pattern cannot tell apart."""
        return page.lines if self._tells_digits else page.shapes

    def matches(self, page: Page) -> list[list[regex.Match[str]]]:
        """Return each line's matches, or those of a line like it, which lie in the same places.

        Once its time is spent, it returns nothing.
        """
        likenesses = self.likenesses(page)
        waiting = dict(zip(likenesses, page.lines, strict=True))
        self._seconds += (sum(map(len, page.lines)) + len(page.lines)) / 1e6
        found: dict[str, list[regex.Match[str]]] = {}
        while waiting and not self.too_slow:
            # The thread's own clock is fair on a busy machine, but too slow to read for each line.
            began, pause = time.thread_time(), time.monotonic() + 0.05
            try:
                while waiting and time.monotonic() < pause:
                    likeness, line = waiting.popitem()
                    matches = self._pattern.finditer(line, timeout=self._seconds)
                    found[likeness] = [each for each in matches if each[1] is not None]
            except TimeoutError:
                self.too_slow = True
            self._seconds -= time.thread_time() - began
            self.too_slow |= self._seconds <= 0
        return [] if self.too_slow else [found[likeness] for likeness in likenesses]


class RegexSearch:
    """Searches one rank's lines."""

    def __init__(self, metric: str, limits: Threshold, pattern: BoundedRegex, recent: RecentLines) -> None:
        self._recent = recent
        self._pattern = pattern
        self._series = Series(metric, limits)
        self._example: regex.Match[str] | None = None
        self._label = ""
        #: The last lines with a nan from before its first match, by their places.
        self._early = deque[tuple[int, str]](maxlen=50)

    @property
    def series(self) -> Sequence[Series]:
        return [self._series] if self._series.count else []

    def read(self, page: Page) -> None:
        if self._pattern.wants_escapes:
            page = page.escaped
        # A line that was tried again and is not the metric's spares those that are like it.
        likenesses, others = self._pattern.likenesses(page), set[str]()
        for index, matches in enumerate(self._pattern.matches(page)):
            line, place = page.lines[index], page.start + index
            if matches:
                self._note(matches, line, place)
            elif self._example is None:
                if page.not_finite[index]:
                    self._early.append((place, line))
            elif likenesses[index] not in others:
                may_be_its_own = page.not_finite[index] or (self._label and self._label in line)
                if may_be_its_own and not self._try_again(self._example, line, place):
                    others.add(likenesses[index])

    def _note(self, matches: list[regex.Match[str]], line: str, place: int) -> None:
        if self._example is None:
            self._try_early_lines(matches[0])
        self._example = self._pattern.example = matches[-1]
        for match in matches:
            text, end = _whole_number(match, line)
            self._add(text, line, place, match.start(1), end)
        rest = line[matches[-1].end() :]
        # Its own label again, on the same line, is rare; so the costly second try is kept for a nan.
        if self._label in rest and has_nan(rest):
            self._try_again(matches[-1], rest, place)

    def _try_early_lines(self, example: regex.Match[str]) -> None:
        self._label = _label(example.string, example.start(1))
        while self._early:
            place, line = self._early.popleft()
            self._try_again(example, line, place)

    def _try_again(self, example: regex.Match[str], line: str, place: int) -> bool:
        label = _label(example.string, example.start(1))
        mended, replaced = _mend(line, label, _stand_ins(example, label))
        for matches in self._pattern.matches(Page([mended], place)) if replaced else ():
            for start, end, value in replaced if matches else ():
                if start < matches[-1].end(1) and matches[-1].start(1) < end:
                    self._add(value[1], line, place, *value.span(1))
                    return True
        wrapped = _WRAPPED_NAN.search(line, 0, 4000) if label else None
        if wrapped and lead(line, wrapped.start()) == lead(example.string, example.start(1)):
            self._add(wrapped[1], line, place, *wrapped.span(1))
            return True
        return False

    def _add(self, text: str, line: str, place: int, start: int, end: int) -> None:
        self._series.add(Printed(*units.with_unit(text, line, end), line, place, start))

    def result(self, quote: Quote) -> tuple[Measurement, Series, str] | None:
        if self._example is None and (example := self._pattern.example):
            # None of this rank's values fitted the regex. Look in lines that start as another rank's match does.
            start = lead(example.string, example.start(1))
            alike = {
                place: line
                for place, line in self._recent.by_place.items()
                if start and lead(line, len(line)).startswith(start)
            }
            self._early, self._example = deque(sorted((alike | dict(self._early)).items())), example
            self._try_early_lines(example)
        return (self._series.measure(quote), self._series, "") if self._series.count else None


def _whole_number(match: regex.Match[str], line: str) -> tuple[str, int]:
    """Return the matched value, and where it ends.

    A group such as ``([0-9.]+)`` stops short in 1.5e+10 and 12,500, and takes the full stop of a sentence.
    """
    start, end = match.span(1)
    if end == match.end() and (line[end : end + 1] not in " " or not line[end - 1 : end].isdigit()):
        whole = _PADDED_VALUE.match(line[start : start + 100])
        if whole and "/" not in whole[1] and number(whole[1]) is not None:
            return whole[1], start + whole.end()
    return line[start:end], end


def _label(line: str, position: int) -> str:
    """Return the word just before a value, or "" if another number lies between."""
    found = _LABEL.search(line, max(position - 60, 0), position)
    return found[1] if found else ""


@lru_cache(maxsize=1)
def _stand_ins(example: regex.Match[str], label: str) -> dict[str, str]:
    """Return the example's values by their labels, each with its padding."""
    line, (start, end) = example.string, example.span(1)
    values = list(_PADDED_FLOAT.finditer(line))
    own = [each for each in values if each.start() < end and start < each.end()]
    text = line[own[0].start() : own[-1].end()] if own else str(example[1])
    return {_label(line, each.start()): each[0] for each in values} | {label: text}


def _mend(line: str, label: str, stand_ins: dict[str, str]) -> tuple[str, list[tuple[int, int, re.Match[str]]]]:
    """Replace the metric's own values and every nan. Return the line, and where each replaced value's stand-in lies."""
    parts: list[str] = []
    places, copied, length = [], 0, 0
    for value in _PADDED_VALUE.finditer(line):
        its_label = _label(line, value.start())
        if (label and its_label == label) or has_nan(value[1]):
            kept, stand_in = line[copied : value.start()], stand_ins.get(its_label, stand_ins[label])
            parts += [kept, stand_in]
            length += len(kept) + len(stand_in)
            places.append((length - len(stand_in), length, value))
            copied = value.end()
    return "".join([*parts, line[copied:]]), places

r"""Find a metric by the user's regex.

``loss=(\d\.\d{4})`` passes over ``loss=nan`` and ``loss=1e+09``, and would give an earlier, better value. So each line
after the last match is tried again with that match's values put in its own values' places.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Sequence

import regex

from mlfleet.testjobs.judge.metrics.printed import NOT_FINITE, VALUE, LastValue, LogEntry, lines_backwards, number

_PADDING = r"(?<! ) *+"
_PADDED_VALUE = re.compile(rf"{_PADDING}(?<![A-Za-z])({VALUE})")
_PADDED_FLOAT = re.compile(rf"{_PADDING}[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(NOT_FINITE)
_LABEL = re.compile(r"([^\W\d]+)\W*\Z")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f]")


class BoundedRegex:
    """A user's regex, which may take ``seconds`` in all, and a second more for each million characters."""

    def __init__(self, pattern: str, seconds: float) -> None:
        self._pattern = regex.compile(pattern)
        self._seconds = seconds
        # A pattern that was written for SageMaker's own matching spells a tab as #011.
        self._wants_escapes = bool(re.search(r"#0[0-3][0-7]", pattern))
        self.too_slow = False
        #: Its last match on any instance, for judging an instance that never printed a number.
        self.example: regex.Match[str] | None = None

    def lines_backwards(self, text: str) -> Iterable[str]:
        if self._wants_escapes:
            return reversed(_CONTROL_CHARACTER.sub(lambda char: f"#{ord(char[0]):03o}", text).split("\n"))
        return lines_backwards(text)

    def last_match(self, line: str) -> regex.Match[str] | None:
        if self.too_slow:
            return None
        began = time.thread_time()
        try:
            matches = [each for each in self._pattern.finditer(line, timeout=self._seconds) if each[1] is not None]
        except TimeoutError:
            self.too_slow = True
            return None
        self._seconds += (len(line) + 1) / 1e6 - (time.thread_time() - began)
        self.too_slow |= self._seconds <= 0
        return matches[-1] if matches else None


class RegexSearch:
    """Searches one instance's log."""

    def __init__(self, metric: str, pattern: BoundedRegex) -> None:
        self._metric = metric
        self._pattern = pattern
        self._match: regex.Match[str] | None = None
        #: What was printed after the match, the last first. It ends with the rest of the matching line.
        self._later: list[LogEntry] = []

    @property
    def done(self) -> bool:
        return self._match is not None or self._pattern.too_slow

    def read(self, page: Sequence[LogEntry]) -> None:
        for entry in reversed(page):
            for line in self._pattern.lines_backwards(entry.text):
                self._match = self._pattern.last_match(line)
                self._pattern.example = self._match or self._pattern.example
                self._later.append(LogEntry(entry.time, line[self._match.end() :] if self._match else line))
                if self.done:
                    return

    def result(self) -> LastValue | None:
        example = self._match or self._pattern.example
        found = self._passed_over(example) if example else None
        if self._pattern.too_slow:
            return LastValue(
                problem=f"the regex of {self._metric} is too slow for this log; avoid a repeat inside a repeat"
            )
        if found or not self._match:
            return found
        return LastValue.of(self._metric, _whole_number(self._match), self._later[-1].time)

    def _passed_over(self, example: regex.Match[str]) -> LastValue | None:
        label = _label(example.string, example.start(1))
        stand_ins = _stand_ins(example, label)
        for entry in self._later:
            if (label and label in entry.text) or _NOT_FINITE.search(entry.text):
                mended, places = _mend(entry.text, label, stand_ins)
                if places and (match := self._pattern.last_match(mended)):
                    for start, end, text in places:
                        if start < match.end(1) and match.start(1) < end:
                            return LastValue.of(self._metric, text, entry.time)
        return None


def _whole_number(match: regex.Match[str]) -> str:
    """A group such as ``([0-9.]+)`` stops short in 1.5e+10 and 12,500, and takes the full stop of a sentence."""
    whole = _PADDED_VALUE.match(match.string[match.start(1) :]) if match.end(1) == match.end() else None
    return whole[1] if whole and "/" not in whole[1] and number(whole[1]) is not None else str(match[1])


def _label(line: str, position: int) -> str:
    """Return the word just before a value, or "" if another number lies between."""
    found = _LABEL.search(line, max(position - 60, 0), position)
    return found[1] if found else ""


def _stand_ins(example: regex.Match[str], label: str) -> dict[str, str]:
    """Return the example's values by their labels, each with its padding."""
    line, (start, end) = example.string, example.span(1)
    values = list(_PADDED_FLOAT.finditer(line))
    own = [each for each in values if each.start() < end and start < each.end()]
    text = line[own[0].start() : own[-1].end()] if own else str(example[1])
    return {_label(line, each.start()): each[0] for each in values} | {label: text}


def _mend(line: str, label: str, stand_ins: dict[str, str]) -> tuple[str, list[tuple[int, int, str]]]:
    """Replace the metric's own values and every nan. Return the line, and where each replaced text now lies."""
    parts: list[str] = []
    places, copied, length = [], 0, 0
    for value in _PADDED_VALUE.finditer(line):
        its_label = _label(line, value.start())
        if (label and its_label == label) or _NOT_FINITE.search(value[1]):
            kept, stand_in = line[copied : value.start()], stand_ins.get(its_label, stand_ins[label])
            parts += [kept, stand_in]
            length += len(kept) + len(stand_in)
            places.append((length - len(stand_in), length, value[1]))
            copied = value.end()
    return "".join([*parts, line[copied:]]), places

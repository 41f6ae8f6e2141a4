"""For a metric that is not found, the names that were."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection

from mlfleet.testjobs.judge.metrics.printed import Page, Quote

_MAX_FORMS = 20_000
_MAX_NAMES = 5_000
_LINE_LENGTH = 2000
_WORD = r"[\w/@.%-]{0,80}+(?:\([^()]{1,20}\))?+"
#: Up to six words, and then a value.
_NAMED_VALUE = re.compile(
    rf"(?<![\w/@.%-])([^\W\d]{_WORD}(?: (?=[^\W\d]|\(){_WORD}){{0,5}})"
    r"(?:[\"']?\s*+(?:[=:\u2502\u2503]|, \"value\":)\s*+(?:tensor\()?[\"'\[]?-?\.?[0-9]|\s++-?[0-9]+\.[0-9])"
)


class SeenNames:
    """The names that a log prints with a number."""

    def __init__(self) -> None:
        self._forms: set[int] = set()
        self._names: dict[str, None] = {}
        #: For a metric, a line that has its name but no number for it.
        self._mentions: dict[str, tuple[str, int]] = {}

    def read(self, page: Page, missing: Collection[str]) -> None:
        for form, line in dict(zip(page.forms, page.lines, strict=True)).items():
            if hash(form) in self._forms:
                continue
            wanted = [name for name in missing if name.lower() in line.lower()]
            for name in wanted:
                self._mentions[name] = line, line.lower().find(name.lower())
            # Once a noisy log has used up the room, only a line that has a missing name is still looked at.
            if len(self._forms) < _MAX_FORMS * (1 + bool(wanted)) and len(self._names) < _MAX_NAMES * (
                1 + bool(wanted)
            ):
                self._forms.add(hash(form))
                self._names |= dict.fromkeys(_NAMED_VALUE.findall(line[:_LINE_LENGTH]))

    def hint(self, name: str, quote: Quote) -> str:
        if name in self._mentions and not any(name.lower() in each.lower() for each in self._names):
            return f"; {quote(*self._mentions[name])} has the name, but no number after it; a column needs a regex"
        return hint(name, [each for each in self._names if each != name], "the log")


def hint(name: str, known: Collection[str], place: str) -> str:
    """Return the end of a reason, which names what comes nearest."""
    by_lower = {each.lower(): each for each in known if len(each) <= 100}
    containing = sorted((each for each in by_lower if name.lower() in each), key=len)
    near = containing[:3] or difflib.get_close_matches(name.lower(), list(by_lower)[:_MAX_NAMES], n=3)
    if near:
        return f"; did you mean {' or '.join(repr(by_lower[each]) for each in near)}?"
    return f"; {place} has {', '.join(map(repr, list(by_lower.values())[-8:]))}" if by_lower else ""

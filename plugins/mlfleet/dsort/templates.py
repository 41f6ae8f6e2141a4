"""AIStore's name templates: ``a-{00..99}``, ``a-@99`` and ``a-%02d``."""

from __future__ import annotations

import math
import re
import string
from dataclasses import dataclass

#: Any of these can turn plain text into a range.
SPECIAL = "{}@%"

_EXAMPLE = "shard-{0000..0099}.tar"
_MAX_RANGES = 8
_ENDLESS = 2**63 - 1
_BRACE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})(?:\.\.([0-9]{1,18}))?\}")
_AT = re.compile(r"@([0-9]{1,18})(?![0-9])")
_PRINTF = re.compile(r"%(0[0-9]{1,2})?d")


@dataclass(frozen=True)
class NameTemplate:
    """Ranges of numbers, each with its padded width, and the text before, between and after them."""

    texts: tuple[str, ...]
    ranges: tuple[tuple[range, int], ...]

    @classmethod
    def parse(cls, text: str) -> NameTemplate:
        """Read a template, trying the notations in the server's order. Raise ValueError with the fix."""
        if "{" in text or "}" in text:
            pattern, marks, ranges = _BRACE, "{}", [_brace(*found) for found in _BRACE.findall(text)]
        elif "@" in text:
            pattern, marks, ranges = _AT, "@", [(range(int(end) + 1), len(end)) for end in _AT.findall(text)]
        elif "%" in text:
            pattern, marks, ranges = _PRINTF, "%", [(range(_ENDLESS), int(pad or 0)) for pad in _PRINTF.findall(text)]
        else:
            raise ValueError(f"it has no range, and dSort cannot work from a prefix; write it like {_EXAMPLE}")
        texts = pattern.split(text)[:: pattern.groups + 1]
        if set(marks) & set("".join(texts)) or (text.count("%") > 1 and pattern is _PRINTF):
            raise ValueError(f"cannot read its range; write it like {_EXAMPLE}, shard-@0099.tar or shard-%04d.tar")
        if len(ranges) > _MAX_RANGES:
            raise ValueError(f"it has more than {_MAX_RANGES} ranges; use fewer")
        return cls(tuple(texts), tuple(ranges))

    @property
    def count(self) -> int:
        return math.prod(len(numbers) for numbers, _ in self.ranges)

    @property
    def bounded(self) -> bool:
        return self.count < 2**31

    @property
    def first(self) -> str:
        numbers = [str(numbers[0]).zfill(width) for numbers, width in self.ranges]
        return "".join(text + number for text, number in zip(self.texts, [*numbers, ""], strict=True))

    def __contains__(self, name: str) -> bool:
        rests = {name.removeprefix(self.texts[0])} if name.startswith(self.texts[0]) else set()
        for (numbers, width), after in zip(self.ranges, self.texts[1:], strict=True):
            # When digits or another range follow a number, its end is ambiguous, so every length is tried.
            rests = {
                rest[length + len(after) :]
                for rest in rests
                for length in range(1, len(rest) - len(rest.lstrip(string.digits)) + 1)
                if (number := int(rest[:length])) in numbers and rest.startswith(str(number).zfill(width) + after)
                if len(str(number).zfill(width)) == length
            }
        return "" in rests


def _brace(start: str, end: str, step: str) -> tuple[range, int]:
    if int(start) > int(end):
        raise ValueError(f"the range {start}..{end} runs backwards; put the smaller number first")
    if step and int(step) == 0:
        raise ValueError("a range's step is 0; make it 1 or more")
    return range(int(start), int(end) + 1, int(step or 1)), min(len(start), len(end))

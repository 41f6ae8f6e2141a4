"""Slurm's hostlists, such as ``lab-cpu-[0-3,7],lab-gpu-0``, read and written as ``scontrol show`` does."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass

from mlfleet.core.errors import WrongRequest

#: Slurm's own limit for one range.
MAX_RANGE = 65536
MAX_NAMES = 4 * MAX_RANGE
MAX_NAME_LENGTH = 255
MAX_TEXT_LENGTH = 4 * 1024 * 1024

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_EXPRESSION = re.compile(r"(?:[^\s,\[\]]++|\[[^\[\]]*+\]?|\])++")
_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_MAX_DIGITS = 18
_TOO_MANY = f"it names more than {MAX_NAMES:,} hosts; send them in parts"


class BadHostlist(WrongRequest, ValueError):
    """The text is not a hostlist, or names too many hosts."""


@dataclass
class _Range:
    first: int
    last: int
    width: int

    def __len__(self) -> int:
        return self.last - self.first + 1

    def __iter__(self) -> Iterator[str]:
        return (str(number).zfill(self.width) for number in range(self.first, self.last + 1))

    def __str__(self) -> str:
        return "-".join(str(number).zfill(self.width) for number in dict.fromkeys((self.first, self.last)))


def expand(hostlist: str | Iterable[str]) -> list[str]:
    """Return the names in a hostlist, or in several, in their order and with their duplicates."""
    text = _joined(hostlist)
    planned: list[tuple[list[str], list[list[_Range]]]] = []
    total = 0
    if text.count(",") > MAX_NAMES:
        raise _bad(text, _TOO_MANY)
    for match in _EXPRESSION.finditer(text):
        literals, brackets = _parse(match.group())
        total += math.prod(sum(map(len, ranges)) for ranges in brackets)
        if total > MAX_NAMES:
            raise _bad(text, _TOO_MANY)
        planned.append((literals, brackets))
    names: list[str] = []
    for literals, brackets in planned:
        pattern = "{}".join(literals)
        names += itertools.starmap(pattern.format, itertools.product(*(itertools.chain(*each) for each in brackets)))
    return names


def compress(names: Iterable[str], *, sort: bool = False) -> str:
    """Return a hostlist that expands to ``names``, which are sorted first if asked, or if they are a set."""
    if isinstance(names, str):
        names = expand(names)
    if sort or isinstance(names, AbstractSet):
        names = sorted(names, key=sort_key)
    parts: list[str] = []
    for (prefix, numbered), group in itertools.groupby(map(_checked, names), lambda pair: (pair[0], bool(pair[1]))):
        numbers = [number for _, number in group]
        if not numbered or len(numbers) == 1:
            parts += [prefix + number for number in numbers]
        else:
            parts.append(f"{prefix}[{','.join(map(str, _ranges(numbers)))}]")
    return ",".join(parts)


def sort_key(name: str) -> tuple[str, int, str]:
    """Order names by their number, so that ``n-2`` comes before ``n-10``."""
    prefix, number = _split(name)
    return prefix, len(number), number


def _joined(hostlist: str | Iterable[str]) -> str:
    try:
        text = hostlist if isinstance(hostlist, str) else ",".join(hostlist)
    except TypeError:
        raise BadHostlist("A hostlist is text, such as 'lab-cpu-[0-3]', or a list of node names") from None
    if len(text) > MAX_TEXT_LENGTH:
        raise _bad(text, f"it is longer than {MAX_TEXT_LENGTH:,} characters; send it in parts")
    return text


def _parse(expression: str) -> tuple[list[str], list[list[_Range]]]:
    pieces = _BRACKET.split(expression, MAX_NAME_LENGTH + 1)
    literals, brackets = pieces[::2], pieces[1::2]
    _check_name("0".join(literals), expression)
    ranges = [[_range(item, expression) for item in bracket.split(",")] for bracket in brackets]
    digits = sum(max(max(each.width, len(str(each.last))) for each in bracket) for bracket in ranges)
    if sum(map(len, literals)) + digits > MAX_NAME_LENGTH:
        raise _bad(expression, f"a name has at most {MAX_NAME_LENGTH} characters")
    return literals, ranges


def _range(item: str, expression: str) -> _Range:
    if not (match := _RANGE.fullmatch(item.strip())):
        raise _bad(expression, f"{item[:40]!r} is not a number or a range; write it like [0-3,7]")
    found = _Range(int(match[1]), int(match[2] or match[1]), len(match[1]))
    if found.last < found.first:
        raise _bad(expression, f"the range {item!r} runs backwards; put the lower number first")
    if len(found) > MAX_RANGE:
        raise _bad(expression, f"the range {item!r} holds more than {MAX_RANGE:,} hosts, which is Slurm's limit")
    return found


def _check_name(name: str, expression: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise _bad(expression, f"a name has at most {MAX_NAME_LENGTH} characters")
    if _NAME.fullmatch(name):
        return
    if "[" in name or "]" in name:
        raise _bad(expression, "its brackets do not pair up; write it like lab-cpu-[0-3]")
    raise _bad(expression, "a name holds only letters, digits, '_', '-' and '.', and starts with neither '-' nor '.'")


def _checked(name: str) -> tuple[str, str]:
    _check_name(name, name)
    return _split(name)


def _split(name: str) -> tuple[str, str]:
    prefix = name.rstrip("0123456789")
    number = name[len(prefix) :]
    return (prefix, number) if len(number) <= _MAX_DIGITS else (name, "")


def _ranges(numbers: Iterable[str]) -> list[_Range]:
    ranges: list[_Range] = []
    for number in numbers:
        if ranges and len(last := ranges[-1]) < MAX_RANGE and number == str(last.last + 1).zfill(last.width):
            last.last += 1
        else:
            ranges.append(_Range(int(number), int(number), len(number)))
    return ranges


def _bad(text: str, cause: str) -> BadHostlist:
    shown = text if len(text) <= 80 else f"{text[:77]}..."
    return BadHostlist(f"Bad hostlist {shown!r}: {cause}")

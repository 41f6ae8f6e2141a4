"""Lines and numbers as programs print them in a log."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property

from mlfleet.testjobs.judge.metrics import labels

MAX_RANKS = 20_000
#: Colours, cursor movements and window titles.
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")

#: Lightning's progress bar pads nan to "nan.0".
NOT_FINITE = r"(?:(?i:(?:nan|inf(?:inity)?)(?:\.0+)?|none|null|n/a)(?=(?:[mu]?s|it)?\b)|∞)"
#: Everything that belongs to one printed value, readable or not, so that no part of it is taken for the whole.
VALUE = (
    rf"[-+\u2212]?(?:{NOT_FINITE}|0[xX][0-9a-fA-F]+|\.?[0-9]+"
    r"(?:[,_\u2009\u202f.:/-][0-9]+|\xa0[0-9]{3}(?![0-9])|\.?[eE][-+]?[0-9]+|\.#[A-Z]+)*"
    r"(?:[kKM](?![A-Za-z]))?)"
)
#: The start of an object as Python prints it, such as ``<tf.Tensor: shape=(), numpy=``, as far as some place in it.
INSIDE_AN_OBJECT = r"(?:<[^>]{0,200}?|[\w.]{0,40}+[(\[](?:[^()]|\([^()]{0,40}+\)){0,200}?)(?<![\w.])"
_NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:[1-9][0-9]{0,2}(?:[,_\xa0\u2009\u202f][0-9]{3})+|[0-9]*)(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)"
    r"(?:(?P<scale>[kKM])|/(?P<total>[0-9]+))?"
)
_NOT_FINITE = re.compile(NOT_FINITE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f]")
_LEADING_NUMBER = re.compile(r" {0,4}([0-9]{1,5}):(?: |\Z)")
_PADDED_DIGITS = re.compile(r"(?<!\s)\s*+[0-9]+")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_ZEROS = str.maketrans("123456789", "0" * 9)

#: Returns a line as a reason may show it: short, around a place in it, and without secrets.
Quote = Callable[[str, int], str]


def without_codes(text: str) -> str:
    return _TERMINAL_CODE.sub("", text) if "\x1b" in text else text


def visible_lines(lines: Sequence[str]) -> list[str]:
    """Return each line and each state of a progress bar, without terminal codes."""
    text = without_codes("\n".join(lines))
    # A progress bar redraws its line after a carriage return, or after backspaces.
    return list(filter(None, text.replace("\r", "\n").replace("\b", "\n").split("\n")))


class Page:
    """Some lines of one rank, with what every metric's search would otherwise work out for itself.

    :param start: how many lines the rank printed before these.
    :param raw: the same lines with their terminal codes.
    """

    def __init__(self, lines: Sequence[str], start: int, raw: Sequence[str] = ()) -> None:
        self.lines = lines
        self.start = start
        self._raw = raw

    @cached_property
    def escaped(self) -> Page:
        """The lines as SageMaker logs them."""
        lines = [_CONTROL_CHARACTER.sub(lambda char: f"#{ord(char[0]):03o}", line) for line in self._raw]
        return Page(lines, self.start + len(self.lines) - len(lines))

    @cached_property
    def not_finite(self) -> list[bool]:
        """Whether each line has a word such as nan."""
        return list(map(cache(has_nan), self.forms))

    @cached_property
    def has_a_phase(self) -> list[bool]:
        return list(map(cache(labels.has_a_phase), self.forms))

    @cached_property
    def leading_numbers(self) -> list[int | None]:
        """The number of each line that starts as in ``3: loss=0.2``."""
        return [int(found[1]) if found else None for found in map(_LEADING_NUMBER.match, self.lines)]

    @cached_property
    def lowered(self) -> list[str]:
        return list(map(lower, self.lines))

    @cached_property
    def forms(self) -> list[str]:
        """The lines without their digits. Most lines of a log share a few forms."""
        return [line.translate(_NO_DIGITS) for line in self.lines]

    @cached_property
    def shapes(self) -> list[str]:
        """The lines with a 0 for each digit. Equal shapes are one object, so that a long one is compared at once."""
        first: dict[str, str] = {}
        return [first.setdefault(shape, shape) for shape in (line.translate(_ZEROS) for line in self.lines)]


def has_nan(text: str) -> bool:
    return bool(_NOT_FINITE.search(text))


def lead(line: str, end: int) -> str:
    """Return the start of a line without its numbers, which is the same each time that one statement prints it."""
    return _PADDED_DIGITS.sub("", line[:end]).rstrip()


def lower(text: str) -> str:
    # The dotted capital I is the one letter that grows in lower case, which would move what follows it.
    return text.replace("\u0130", "I").lower()


def is_plain(text: str) -> bool:
    """Whether a value has only the characters of a number such as -1.5e-3."""
    return not text.strip("0123456789.eE+-")


def number(text: str) -> float | None:
    """Read "12,500", "1e-3", "1.2k" or "98/100". None is for nan, infinity, and anything that is not one number."""
    digits, total = (text, 1) if is_plain(text) else _parts(text)
    try:
        value = float(digits) / total
    except (ValueError, ZeroDivisionError):
        return None
    return value if math.isfinite(value) else None


def last_digit(text: str) -> float:
    """Return what the last digit of a number is worth: 0.01 for "0.25", and 100 for "1.2k"."""
    digits, total = _parts(text)
    mantissa, _, power = digits.lower().partition("e")
    step = float(f"0.{'0' * len(mantissa.partition('.')[2])}1e{power or 0}") * 10 / total
    return float(f"{step:.12g}") if math.isfinite(step) else 0


def _parts(text: str) -> tuple[str, float]:
    """Return a number as ``float`` reads it, or "" if it is none, and the total that it is a share of."""
    found = _NUMBER.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))
    if not found or (found["total"] and "." in found["digits"]):
        return "", 1
    exponent = {None: "", "M": "e6"}.get(found["scale"], "e3")
    return re.sub(r"[,_\s]", "", found["digits"]) + exponent, float(found["total"] or 1)

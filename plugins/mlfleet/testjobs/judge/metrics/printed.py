"""Lines and numbers as programs print them in a log."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

#: Colours, cursor movements and window titles.
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
#: A progress bar redraws its line after a carriage return, or after backspaces.
_NEW_LINE = re.compile(r"[\r\n\x08]+")

#: Lightning's progress bar pads nan to "nan.0".
NOT_FINITE = r"(?:(?i:(?:nan|inf(?:inity)?)(?:\.0+)?|none|null|n/a)(?=(?:[mu]?s|it)?\b)|∞)"
#: Everything that belongs to one printed value, readable or not, so that no part of it is taken for the whole.
VALUE = (
    rf"[-+\u2212]?(?:{NOT_FINITE}|0[xX][0-9a-fA-F]+|\.?[0-9]+"
    r"(?:[,_\u202f.:/-][0-9]+|\.?[eE][-+]?[0-9]+|\.#[A-Z]+)*(?:[kKM](?![A-Za-z]))?)"
)
_NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:[1-9][0-9]{0,2}(?:[,_\u202f][0-9]{3})+|[0-9]*)(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)"
    r"(?:(?P<scale>[kKM])|/(?P<total>[0-9]+))?"
)


class LogEntry(NamedTuple):
    """One or more lines as the script wrote them. ``time`` orders the entries of different instances."""

    time: float
    text: str


@dataclass(frozen=True)
class LastValue:
    """A metric's last value, or why there is none that can be trusted."""

    time: float = 0
    value: float | None = None
    problem: str | None = None
    #: Lower is a closer match for the metric's name.
    rank: int = 0

    @classmethod
    def of(cls, metric: str, text: str, time: float, rank: int = 0) -> Self:
        value = number(text)
        problem = f"the last {metric} in the log is {text.strip()[:40]!r}, not a number" if value is None else None
        return cls(time, value, problem, rank)


def lines_backwards(text: str) -> Iterator[str]:
    """Return each line and each state of a progress bar, the last first, without terminal codes."""
    return reversed(_NEW_LINE.split(_TERMINAL_CODE.sub("", text)))


def number(text: str) -> float | None:
    """Read "12,500", "1e-3", "1.2k" or "98/100". None is for nan, infinity, and anything that is not one number."""
    found = _NUMBER.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))
    if not found or (found["total"] and "." in found["digits"]):
        return None
    digits = re.sub(r"[,_\u202f]", "", found["digits"])
    try:
        value = float(digits + {None: "", "M": "e6"}.get(found["scale"], "e3")) / float(found["total"] or 1)
    except (ValueError, ZeroDivisionError):
        return None
    return value if math.isfinite(value) else None

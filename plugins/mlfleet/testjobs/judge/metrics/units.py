"""Find the unit that a number was printed with."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache

from mlfleet.testjobs.matrix import units

#: The word after a number, unless that word is the next value's name, as in ``min=0.1`` or ``min 0.1``.
_UNIT = re.compile(r" ?%|(?! min +-?[0-9]) ?[^\W\d_]{1,20}+(?:(?:/| per )[^\W\d_]{1,20}+){0,2}+(?![\w/@-]| ?[:=]|\.\w)")
#: A unit in brackets, or in a column of its own at the line's end. "(min)" marks a lowest value.
_SET_OFF_UNIT = re.compile(r" ?[(\[](?!min[)\]])([^\W\d][\w/]{0,20}|%)[)\]]|\s++([^\W\d][\w/]{0,20}|%)[\s|]*+\Z")
#: The rest of a duration such as ``1h 2min 3s``, after its first number.
_DURATION = re.compile(r" ?(h|m|min)((?: ?[0-9]+(?:\.[0-9]+)? ?(?:min|m|sec|s)(?![^\W\d]))+)")
_POWER_OF_TEN = re.compile(r" ?[x*\u00d7\u00b7] ?10(?:(?:\^|\*\*)[({]?([-+\u2212]?[0-9]+)[)}]?|(\u207b?[⁰¹²³⁴-⁹]+))")
#: What most often follows a value and surely ends it, such as the next name. It spares the other patterns.
ENDING = r"\Z| \||, | - |[}\]]|\s++[^\W\d]\w{0,80}+[:=]"
_ENDING = re.compile(ENDING)
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_IN_A_NAME = re.compile(
    r"(?:[(\[]([^()\[\]]+)[)\]]| in (\S+)|(?<!per)_([num]?s|secs?|seconds|[kmgt]i?b|bytes))\Z", re.IGNORECASE
)


def with_unit(text: str, line: str, end: int) -> tuple[str, str]:
    """Return a value that ends at ``end`` in the line, and the unit that follows it, if any."""
    if _ENDING.match(line, end):
        return text, ""
    if power := _POWER_OF_TEN.match(line, end):
        text, end = f"{text}e{power[1] or unicodedata.normalize('NFKC', power[2])}", power.end()
    if text.isdecimal() and (rest := _DURATION.match(line, end)):
        parts = [(text, rest[1][0]), *re.findall(r"([0-9.]+) ?([ms])", rest[2])]
        return f"{sum(float(count) * _SECONDS[unit] for count, unit in parts):.12g}", "s"
    if word := _UNIT.match(line, end):
        return text, _unless_prose(word[0])
    word = _SET_OFF_UNIT.match(line, end)
    return text, _unless_prose(f" {word[1] or word[2]}") if word else ""


@lru_cache(maxsize=1024)
def _unless_prose(word: str) -> str:
    text = word.strip()
    # Letters that touch a number change its meaning even if they are not a known unit, as in 4.5G.
    return text if units.parse(text) or not word.startswith(" ") or text in ("k", "K", "M", "G") else ""


def in_name(name: str) -> str:
    """Return the unit of a name such as ``latency (ms)``, ``timing in s`` or ``p99_ms``."""
    found = _IN_A_NAME.search(name)
    text = next(filter(None, found.groups())) if found else ""
    return text if units.parse(text) else ""


def described(unit: str) -> str:
    return f"in {unit}" if unit else "with no unit"


def advice(*seen: str) -> str:
    """Say what to write for a metric that was printed in these units."""
    named = [unit for unit in seen if unit]
    if all(units.convert(1, unit, named[0]) is not None for unit in named):
        return f"give it the unit that its limits are in, such as 'unit: \"{named[0]}\"'"
    return "print it in one unit, or give it a regex that picks one"


def changed(name: str, before: str | None, now: str | None) -> str | None:
    """Return why a value cannot be trusted after the last good run's. None is a unit that was not recorded."""
    if before is None or now is None or units.same(before, now):
        return None
    return f"{name} is printed {described(now)}, but {described(before)} in the last good run; {advice(before, now)}"

"""The units that a metric may have, and how to convert between them."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

_SECONDS = {
    "ns nsec nanosecond": 1e-9,
    "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec microsecond": 1e-6,
    "ms msec millisecond": 1e-3,
    "s sec second": 1.0,
    "min minute": 60.0,
    "h hr hour": 3600.0,
}
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_BINARY_PREFIXES = {"ki": 2.0**10, "mi": 2.0**20, "gi": 2.0**30, "ti": 2.0**40}
#: What each word measures, and its size. Any other word counts things, as in samples/s, and is kept in lower case.
_MEASURES = (
    {word: ("TIME", size) for words, size in _SECONDS.items() for word in words.split()}
    | {
        f"{prefix}{word}": ("DATA", size)
        for prefix, size in (_PREFIXES | _BINARY_PREFIXES).items()
        for word in ("b", "byte")
    }
    | {f"{prefix}bit": ("DATA", size / 8) for prefix, size in _PREFIXES.items()}
    | {f"{prefix}flop": ("FLOP", size) for prefix, size in _PREFIXES.items()}
    | {"%": ("SHARE", 1.0)}
)
_SAME_THINGS = {"tok": "token", "it": "step", "iter": "step", "iteration": "step", "img": "image", "req": "request"}


class Unit(NamedTuple):
    """``ms/step`` is a thousandth of ``TIME`` for each ``step``."""

    of: str
    per: tuple[str, ...]
    size: float


@lru_cache(maxsize=1024)
def parse(text: str) -> Unit | None:
    """Return None for what is not a time, a size, a percentage, or a rate such as ``tokens/s`` or ``ms/step``."""
    text = re.sub(r"(?i:(?<=flop)s\Z)|(?<=[bB])ps\Z", "/s", text.replace(" per ", "/"))
    words = text.split("/")
    if not all(re.fullmatch(r"[^\W\d]+|%", word) for word in words):
        return None
    (of, size), *divisors = map(_measure, words)
    per = tuple(sorted(what for what, _ in divisors))
    for _, divisor in divisors:
        size /= divisor
    return Unit(of, per, size) if of in ("TIME", "DATA", "FLOP", "SHARE") or "TIME" in per else None


def _measure(word: str) -> tuple[str, float]:
    if re.fullmatch(r"[KMGT]b", word):
        word += "it"
    word = word.lower()
    if word not in _MEASURES and len(word) > 2:
        word = re.sub(r"(?<=ch)es\Z|(?<!s)s\Z", "", word)
    return _MEASURES.get(word) or (_SAME_THINGS.get(word, word), 1.0)


def same(first: str, second: str) -> bool:
    return first == second or (parse(first) is not None and parse(first) == parse(second))


def convert(value: float, printed: str, wanted: str) -> float | None:
    """Return the value in the wanted unit, or None if the two do not measure the same thing."""
    given, goal = parse(printed), parse(wanted)
    if not given or not goal:
        return None
    # The time of a step is a time, whether or not "/step" is spelled out.
    is_a_time = given.of == goal.of == "TIME" and not (given.per and goal.per)
    if is_a_time or (given.of, given.per) == (goal.of, goal.per):
        converted = value * given.size / goal.size
    elif (given.per, goal.per) == ((goal.of,), (given.of,)) and value:
        converted = 1 / (value * given.size * goal.size)  # tqdm turns it/s into s/it below one a second.
    else:
        return None
    # Without rounding, 0.29 s would be 289.99999999999994 ms, and miss a limit of 290.
    return value if given == goal else float(f"{converted:.14g}")

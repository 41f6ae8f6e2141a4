"""The words around a name that make it another metric: "val loss" and "sop loss" are not "loss"."""

from __future__ import annotations

import re
from functools import lru_cache

from mlfleet.testjobs.matrix import units

_REACH = 1000
_QUALIFIER = re.compile(
    r"(?<![A-Za-z])(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|eval(?:uation)?|dev|best|min|max|avg|average"
    r"|mean|median|peak|std|p[0-9]{2}|running|ema|aux|top-?[0-9]+|initial|previous|target|baseline|expected)"
    r"[ .:\]-]{1,3}\Z",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?<![\w=./@-])[^\W\d_][\w/@-]*\Z")
#: Words of a sentence or of a logger's prefix, which say nothing of what is measured.
_PROSE = re.compile(
    r"(?i)the|a|an|and|with|of|at|to|is|was|has|got|its|my|our|nan|inf|none|true|false|info|debug|warning|am|pm|utc"
)
_TIMES = re.compile(r"(?i)final|current|last|latest")
_PHASES = r"(train(?:ing)?|val(?:id(?:at(?:ion|ing|e))?)?|test(?:ing)?|eval(?:uat\w+)?|dev)(?![\w./-])"
_PHASE = re.compile(rf"(?<![\w./-]){_PHASES}")
#: After the value, only as in ``(val)``, ``split=val`` or ``on the test set``: a bare word starts the next name.
_LATER_PHASE = re.compile(rf"(?:[(\[=]|: [\"']|\bon (?:the )?){_PHASES}")


def label(line: str, start: int) -> str:
    """Return the words that qualify the name at ``start``, as they were printed and with what follows them."""
    before = line[max(start - 60, 0) : start]
    end = before.rstrip(" .:]-")[-6:]
    if end == before[-6:] or not (end[-1:].isalpha() or (end[-1:].isdigit() and _has_letters(end))):
        return ""
    words: list[str] = []
    for token in reversed(before.split(" ")[start > 60 : -1][-3:]) if before.endswith(" ") else ():
        if not (word := _word(token)):
            break
        if not _TIMES.fullmatch(word):
            words.insert(0, word)
        if word != token:
            break
    if words:
        return " ".join(words) + " "
    qualifier = _QUALIFIER.search(before, max(len(before) - 20, 0))
    return qualifier[0] if qualifier else ""


def _has_letters(end: str) -> bool:
    return end.rstrip("0123456789").removesuffix("-")[-1:].isalpha()


@lru_cache(maxsize=1024)
def _word(token: str) -> str:
    found = _WORD.search(token)
    if not found or _PROSE.fullmatch(found[0]):
        return ""
    return "" if units.parse(found[0]) and found[0].lower() != "min" else found[0]


def is_known(words: str) -> bool:
    """Whether a label surely names another metric than the name alone does."""
    return bool(_QUALIFIER.search(words))


def has_a_phase(line: str) -> bool:
    return bool(_PHASE.search(line.lower()))


def phase(lowered: str, start: int) -> str:
    """Return the word nearest to the name that says which loop printed the line, such as "eval"."""
    if before := _PHASE.findall(lowered, max(start - _REACH, 0), start):
        return str(before[-1])
    after = _LATER_PHASE.search(lowered, start, start + _REACH)
    return after[1] if after else ""

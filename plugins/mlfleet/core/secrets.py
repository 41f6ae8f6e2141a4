"""Find the secrets among what users give, and keep them out of the text that we store or show.

A task ``learn``s its secrets where it reads its input. From then on its log lines, its status and every ``FleetError``
pass through ``hide``, on a worker and in a triggerer. Airflow's own masker reaches neither XComs nor a triggerer.

Only text for people is hidden. A name can make a harmless value look secret, and an address with stars in it would
be a wrong result.
"""

from __future__ import annotations

import json
import logging
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from functools import lru_cache
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|(api|access|private).?key|token$"
    r"|(^|[_.-])(key|pat|pass|pwd|dsn)$",
    re.IGNORECASE,
)
#: What models and data sets call a token or a key, and AWS's word for a tag's or an object's name.
_HARMLESS_NAME = re.compile(
    r"^Key$|(?i:(^|[_.-])((pad|eos|bos|unk|sep|cls|mask|stop|start|end|max|per)[_-]token"
    r"|(label|text|input|output|target|metric|sort|cache|s3|data|dataset|prompt)[_-]key)$)"
)
_IN_TEXT = (
    re.compile(r"://[^/:@\s]{0,200}:([^/\s]{1,2000})@"),
    re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{16,})"),
    # Tokens that their makers' prefixes give away: Hugging Face, GitHub, GitLab, Slack, and the sk- of several APIs.
    re.compile(r"(?<![\w-])((?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|xox[abp]-|sk-)[\w-]{20,})"),
)
#: As in a query, a command line or sbatch's --export.
_ASSIGNMENT = re.compile(r"(?<![\w.-])(?=([\w.-]{1,100}=|--[\w.-]{1,100} +)[\"']?([^\s,;&\"']{1,2500}))")
#: Hiding a shorter value wherever it occurs would only garble the text.
_SHORTEST_SECRET = 6
#: A JUnit case's outcome may be in these attributes, so nothing in them is starred out.
_VERDICT_ATTRIBUTES = ("status", "result")

_known: ContextVar[set[str] | None] = ContextVar("mlfleet_secrets", default=None)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def find(document: Any) -> list[str]:
    """Return what looks like a secret anywhere in plain JSON, also in the JSON that one of its texts holds."""
    return list(dict.fromkeys(value for value in _find(document, "") if len(value) >= _SHORTEST_SECRET))


def _find(part: Any, name: str) -> Iterator[str]:
    if isinstance(part, Mapping):
        # A matrix's ``secrets`` names Variables, and holds no value.
        for key, each in () if name == "secrets" else part.items():
            yield from _find(each, str(key))
    elif isinstance(part, list | tuple):
        for each in part:
            yield from _find(each, "")
    elif isinstance(part, str | int):
        text = str(part)
        if is_secret_name(name):
            yield text.strip().strip('"')
        for pattern in _IN_TEXT:
            yield from pattern.findall(text)
        yield from (value for key, value in _ASSIGNMENT.findall(text) if is_secret_name(key.strip("-= ")))
        if text.startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):
                yield from _find(json.loads(text), name if text[0] == '"' else "")


@contextmanager
def scope(known: set[str] | None = None) -> Iterator[None]:
    """Keep what one task or command learns apart from the others of its process. Threads and tasks inherit it."""
    token = _known.set(set() if known is None else known)
    try:
        yield
    finally:
        _known.reset(token)


def bare_context() -> Context:
    """Return a context that has nothing of the present one but its secrets."""
    context = Context()
    context.run(_known.set, _known.get())
    return context


def learn(values: Iterable[str]) -> None:
    """Hide these for the rest of the present ``scope``. Outside one, nothing is kept."""
    if (so_far := _known.get()) is not None:
        so_far.update(filter(None, values))


def known() -> frozenset[str]:
    return frozenset(_known.get() or ())


def spellings(value: str) -> set[str]:
    """Return a secret as programs print it: whole or a line at a time, and as it is or escaped."""
    parts = {value, *(line.strip() for line in value.splitlines())}
    return {
        spelling
        for part in parts
        if len(part) >= _SHORTEST_SECRET
        for spelling in (part, json.dumps(part)[1:-1], repr(part)[1:-1], quote(part, safe="", errors="replace"))
    }


def hide(text: str, values: Iterable[str] = ()) -> str:
    """Star out the known secrets, and these values too."""
    for spelling in _longest_first(known().union(values)):
        text = text.replace(spelling, HIDDEN)
    return text


@lru_cache(maxsize=256)
def _longest_first(values: frozenset[str]) -> list[str]:
    return sorted({spelling for value in values for spelling in spellings(value)}, key=len, reverse=True)


def shown(variables: Mapping[str, str]) -> dict[str, str]:
    """Return variables as they may be stored: one that holds a secret is all stars."""
    return {
        name: HIDDEN if _looks_secret(name, value) or hide(value) != value else value
        for name, value in variables.items()
    }


@lru_cache(maxsize=1024)
def _looks_secret(name: str, value: str) -> bool:
    return bool(find({name: value}))


def hide_in_xml(root: Element) -> Element:
    """Change the element in place. Its markup stays, so it says the same about each case."""
    for element in root.iter() if known() else ():
        element.text, element.tail = element.text and hide(element.text), element.tail and hide(element.tail)
        for name in element.attrib.keys() - _VERDICT_ATTRIBUTES:
            element.set(name, hide(element.attrib[name]))
    return root


def with_texts(document: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of plain JSON in which each text, other than a key, has been changed."""
    if isinstance(document, Mapping):
        return {key: with_texts(each, change) for key, each in document.items()}
    if isinstance(document, list | tuple):
        return [with_texts(each, change) for each in document]
    return change(document) if isinstance(document, str) else document


def hide_in_log(record: logging.LogRecord) -> bool:
    """Star the known secrets out of a record and its traceback. It is a logger's filter, and lets every record by."""
    if known():
        record.msg, record.args = hide(record.getMessage()), None
        stack = "".join(traceback.format_exception(*record.exc_info)) if record.exc_info else ""
        if (hidden := hide(stack)) != stack:
            record.msg, record.exc_info = f"{record.msg}\n{hidden}", None
    return True

"""Filters, pages and partial responses of Compute Engine's list calls."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from mlfleet.sandbox.compute.errors import Json, invalid

Test = Callable[[Json], bool]

_PAGE = 500
_VALUE = r""""[^"]*"|'[^']*'|[^\s()]+"""
_TOKEN = re.compile(rf"\s*(?:([()]|AND\b|OR\b)|([\w.-]+)(\s+(?:eq|ne)\s+|\s*(?:!=|<=|>=|[=<>:])\s*)({_VALUE}))")
_LONE_REGEX = re.compile(r"([\w.-]+)\s+(eq|ne)\s+([^\s\"']\S*)")
_ORDER = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}


def parse_filter(text: str) -> Test:
    """Read comparisons joined by AND, OR or nothing. As at Google, OR binds tighter than AND."""
    text = text.strip()
    if lone := _LONE_REGEX.fullmatch(text):
        return _comparison(*lone.groups())
    tokens: list[str | Test] = []
    dialects, position = set(), 0
    while position < len(text):
        if not (match := _TOKEN.match(text, position)):
            raise invalid(f"Invalid value for field 'filter': '{text}'. Invalid list filter expression.")
        position = match.end()
        tokens.append(match[1] or _comparison(match[2], match[3].strip(), match[4].strip("\"'")))
        if not match[1]:
            dialects.add(match[3].strip() in ("eq", "ne"))
    if len(dialects) > 1 or tokens.count("(") != tokens.count(")"):
        raise invalid(f"Invalid value for field 'filter': '{text}'. Invalid list filter expression.")
    return _conjunction(tokens)


def page(resources: Iterable[Json], query: Mapping[str, str]) -> tuple[list[Json], Json]:
    """Return one page of resources, which come in order of their ids, and the fields that lead to the next."""
    size = int(query.get("maxResults", _PAGE)) or _PAGE
    token = query.get("pageToken") or "after-0"
    if size > _PAGE:
        raise invalid(f"Invalid value for field 'maxResults': '{size}'. Must be at most {_PAGE}.")
    if not re.fullmatch(r"after-\d+", token):
        raise invalid(f"Invalid value for field 'pageToken': '{token}'.")
    after, wanted = token.removeprefix("after-"), parse_filter(query.get("filter", ""))
    # Ids all have 19 digits, so they compare as text.
    found = list(islice((each for each in resources if each["id"] > after and wanted(each)), size + 1))
    return found[:size], {"nextPageToken": f"after-{found[size - 1]['id']}"} if len(found) > size else {}


def listed(resources: Iterable[Json], query: Mapping[str, str], key: str = "items") -> Json:
    found, more = page(resources, query)
    return ({key: found} if found else {}) | more


def select_fields(value: Json, fields: str) -> Any:
    """Keep what a ``fields`` parameter asks for. Forgetting ``nextPageToken`` there loses it, as at Google."""
    stack: list[Json] = [{}]
    node = stack[0]
    for token in re.findall(r"[(),]|[^(),\s]+", fields):
        if token == "(":  # noqa: S105
            stack.append(node)
        elif token == ")" and len(stack) > 1:  # noqa: S105
            stack.pop()
        elif token != ",":  # noqa: S105
            node = stack[-1]
            for part in re.split(r"[/.]", token):
                node = node.setdefault(part, {})
    if len(stack) > 1:
        raise invalid(f"Invalid field selection {fields}")
    return _selected(value, stack[0])


def _selected(value: Any, tree: Json) -> Any:
    if tree and isinstance(value, list):
        return [_selected(member, tree) for member in value]
    if tree and isinstance(value, dict):
        keys = value if "*" in tree else [key for key in tree if key in value]
        return {key: _selected(value[key], tree[key if key in tree else "*"]) for key in keys}
    return value


def _conjunction(tokens: list[str | Test]) -> Test:
    clauses: list[list[Test]] = []
    either = False
    while tokens and (token := tokens.pop(0)) != ")":
        if token in ("AND", "OR"):
            either = token == "OR" and bool(clauses)  # noqa: S105
            continue
        if not either:
            clauses.append([])
        clauses[-1].append(_conjunction(tokens) if isinstance(token, str) else token)
        either = False
    return lambda resource: all(any(test(resource) for test in clause) for clause in clauses)


def _comparison(field: str, sign: str, wanted: str) -> Test:
    path = field.split(".")

    def read(value: Any) -> str | None:
        for part in path:
            value = value.get(part) if isinstance(value, dict) else None
        return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    if sign in _ORDER:
        return lambda resource: (text := read(resource)) is not None and _ORDER[sign](text, wanted)
    try:
        pattern = re.compile(wanted if sign in ("eq", "ne") else re.escape(wanted).replace(r"\*", ".*"))
    except re.error:
        raise invalid(f"Invalid value for field 'filter': '{wanted}' is not a regular expression.") from None
    negated = sign in ("ne", "!=")
    return lambda resource: ((text := read(resource)) is not None and bool(pattern.fullmatch(text))) != negated

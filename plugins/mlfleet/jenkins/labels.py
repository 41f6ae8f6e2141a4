"""Jenkins label expressions. Tightest first: ``( )``, ``!``, ``&&``, ``||``, ``->``, ``<->``."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache

MAX_NESTING = 32

_OPERATORS = ("<->", "->", "||", "&&")  # Loosest first.
_BARE = r"""(?:[^&|!<>()"' \t-]|-(?!>))+"""
_TOKEN = re.compile(rf"""[ \t]*(?:(<->|->|\|\||&&|[!()])|({_BARE})|"((?:[^"\\]|\\.)*)")""", re.DOTALL)
_ESCAPES = {"b": "\b", "t": "\t", "n": "\n", "f": "\f", "r": "\r"}


@dataclass(frozen=True)
class Atom:
    name: str

    def matches(self, labels: Container[str]) -> bool:
        return self.name in labels


@dataclass(frozen=True)
class Compound:
    operator: str
    operands: tuple[Expression, ...]

    def matches(self, labels: Container[str]) -> bool:
        values = [operand.matches(labels) for operand in self.operands]
        match self.operator:
            case "!":
                return not values[0]
            case "&&":
                return all(values)
            case "||":
                return any(values)
            case "->":
                return not values[0] or values[1]
            case _:
                return values.count(False) % 2 == 0


Expression = Atom | Compound


@lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    """Read an expression. As in Jenkins, text that does not parse is the name of one label."""
    try:
        tokens = _tokens(text)
        expression = _binary(tokens, 0, 0)
    except _Invalid:
        return Atom(text)
    return Atom(text) if tokens else expression


def quote(label: str) -> str:
    """Write a label so that it stays one label, in an expression or in a node's list."""
    if re.fullmatch(_BARE, label) and not re.search(r"[\s\\]", label):
        return label
    return '"' + label.replace("\\", "\\\\").replace('"', '\\"') + '"'


class _Invalid(Exception):
    pass


def _tokens(text: str) -> list[Atom | str]:
    """Return the tokens last first, so that the next one is popped."""
    tokens: list[Atom | str] = []
    position, end = 0, len(text.rstrip(" \t"))
    while position < end:
        if not (found := _TOKEN.match(text, position)):
            raise _Invalid
        sign, bare, quoted = found.groups()
        tokens.append(sign or Atom(bare or re.sub(r"\\(.)", lambda each: _ESCAPES.get(each[1], each[1]), quoted)))
        position = found.end()
    return tokens[::-1]


def _take(tokens: list[Atom | str], sign: str) -> bool:
    return bool(tokens and tokens[-1] == sign and tokens.pop())


def _binary(tokens: list[Atom | str], level: int, depth: int) -> Expression:
    if level == len(_OPERATORS):
        return Compound("!", (_primary(tokens, depth),)) if _take(tokens, "!") else _primary(tokens, depth)
    operator = _OPERATORS[level]
    operands = [_binary(tokens, level + 1, depth)]
    while _take(tokens, operator):
        operands.append(_binary(tokens, level + 1, depth))
    if operator == "->" and len(operands) > 2:
        raise _Invalid
    return Compound(operator, tuple(operands)) if len(operands) > 1 else operands[0]


def _primary(tokens: list[Atom | str], depth: int) -> Expression:
    token = tokens.pop() if tokens else None
    if isinstance(token, Atom):
        return token
    if token != "(" or depth == MAX_NESTING:  # noqa: S105 - a token of the grammar
        raise _Invalid
    inner = _binary(tokens, 0, depth + 1)
    if not _take(tokens, ")"):
        raise _Invalid
    return inner

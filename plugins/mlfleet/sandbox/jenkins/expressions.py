"""The controller's own reading of label expressions. It shares no code with the client's, so each checks the other."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection
from functools import lru_cache

_ATOM = r"""(?:(?!->)[^&|!<>()"' \t])+"""
_LEXEME = re.compile(rf'<->|->|&&|\|\||[!()]|"(?:\\.|[^"\\])*"|{_ATOM}|[^ \t]', re.DOTALL)
_SIGNS = {"<->": "=", "->": ">", "&&": "&", "||": "|", "!": "!", "(": "(", ")": ")"}
_RULES: list[tuple[str, Callable[..., bool]]] = [
    (r"(?<!!)!([01])", operator.not_),
    (r"([01])&([01])", operator.and_),
    (r"([01])\|([01])", operator.or_),
    (r"(?<!>)([01])>([01])(?!>)", operator.le),
    (r"([01])=([01])", operator.eq),
]


class Label:
    def __init__(self, text: str) -> None:
        lexemes = _LEXEME.findall(text)
        #: Each is a sign with no name, or an atom's name with no sign.
        self._parts = [(_SIGNS.get(each, ""), _name(each)) for each in lexemes]
        stray = any(len(each) == 1 and each in "&|<>\"'" for each in lexemes)
        if stray or self._value(()) is None:
            self._parts = [("", text)]
        #: What the queue prints.
        self.normal_form = self._parts[0][1]
        if len(self._parts) > 1:
            self.normal_form = "".join(name if sign else _quoted(name) for sign, name in self._parts)

    def matches(self, labels: Collection[str]) -> bool:
        return self._value(labels) == "1"

    def _value(self, labels: Collection[str]) -> str | None:
        text = "(" + "".join(sign or str(int(name in labels)) for sign, name in self._parts) + ")"
        depth = 0
        for sign in text[1:-1]:
            if (depth := depth + (sign == "(") - (sign == ")")) < 0:
                return None
        while innermost := re.search(r"\(([^()]*)\)", text):
            if (value := _reduce(innermost[1])) not in ("0", "1"):
                return None
            text = text[: innermost.start()] + value + text[innermost.end() :]
        return text if text in ("0", "1") else None


label = lru_cache(maxsize=1024)(Label)


def _reduce(flat: str) -> str:
    for pattern, apply in _RULES:
        while found := re.search(pattern, flat):
            flat = flat[: found.start()] + str(int(apply(*map(int, found.groups())))) + flat[found.end() :]
    return flat


def _name(lexeme: str) -> str:
    return re.sub(r"\\(.)", r"\1", lexeme[1:-1]) if len(lexeme) > 1 and lexeme[0] == '"' else lexeme


def _quoted(name: str) -> str:
    return name if re.fullmatch(_ATOM, name) else '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'

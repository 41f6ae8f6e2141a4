"""Checks and conversions for the fields of users' files."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from pydantic import AfterValidator, BeforeValidator

ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def matching(pattern: str, fix: str) -> Callable[[object], str]:
    """Return a check that a value is text of this shape. ``{value}`` in the fix quotes what was given."""

    def check(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value.strip()):
            raise ValueError(fix.replace("{value}", repr(str(value)[:100])))
        return value.strip()

    return check


def shaped(pattern: str, fix: str) -> AfterValidator:
    return AfterValidator(matching(pattern, fix))

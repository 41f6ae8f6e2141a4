"""Strict readers for operator arguments, which a template delivers as text."""

from __future__ import annotations

import math
import re
from datetime import timedelta

from mlfleet.core.errors import WrongRequest

Duration = float | timedelta | str
_TEN_YEARS = 10 * 365 * 86400


def is_unset(value: object) -> bool:
    """Say whether a value is None, or what a template makes of None."""
    return value is None or (isinstance(value, str) and value.strip() in ("", "None"))


def seconds(name: str, value: Duration, *, allow_zero: bool = False) -> float:
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number <= _TEN_YEARS or (number == 0 and not allow_zero):
        raise WrongRequest(f"{name}: {value!r} is not a duration; give positive seconds or a timedelta")
    return number


def optional_seconds(name: str, value: Duration | None, *, allow_zero: bool = False) -> float | None:
    return None if value is None or is_unset(value) else seconds(name, value, allow_zero=allow_zero)


def whole_number(name: str, value: object, least: int, most: int = 10**9) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}(\.0+)?", text := str(value).strip()) or not least <= float(text) <= most:
        raise WrongRequest(f"{name}: {text[:100]!r} is not a whole number from {least} to {most}")
    return int(float(text))


def flag(name: str, value: object) -> bool:
    """Read a true or false. ``"False"`` is false, and a mistyped word is an error rather than either."""
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0", "yes", "no"):
        raise WrongRequest(f"{name}: {value!r} is neither true nor false")
    return text in ("true", "1", "yes")


def connection_id(conn_type: str, value: object) -> str:
    if not isinstance(value, str) or is_unset(value):
        raise WrongRequest(f"{conn_type}_conn_id: give the id of a connection of type {conn_type}")
    return value.strip()

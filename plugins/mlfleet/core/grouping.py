"""Sort values into lists by their keys, both in the order of arrival."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

KeyT = TypeVar("KeyT")
ValueT = TypeVar("ValueT")


def grouped(pairs: Iterable[tuple[KeyT, ValueT]]) -> defaultdict[KeyT, list[ValueT]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups

"""One JSON document as its changes to another, so that hundreds of variants of a test fit in its plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

#: Not null, as in a JSON merge patch: a plan has fields whose value is null.
_REMOVED = "mlfleet:removed"


def between(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in new.items() if old.get(key, _REMOVED) != value}
    inner = {key: between(old[key], value) for key, value in changed.items() if _are_objects(old.get(key), value)}
    return changed | inner | {key: _REMOVED for key in old if key not in new}


def apply(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    inner = {key: apply(old[key], value) for key, value in changes.items() if _are_objects(old.get(key), value)}
    return {key: value for key, value in {**old, **changes, **inner}.items() if value != _REMOVED}


def _are_objects(*values: Any) -> bool:
    return all(isinstance(value, Mapping) for value in values)

"""End the jobs and free the tickets that no hook could reach."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlfleet.janitor.operator import JanitorOperator

__all__ = ["JanitorOperator"]


def __getattr__(name: str) -> Any:
    # Late, so that the report and the file of places can be read without Airflow.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.operator"), name)

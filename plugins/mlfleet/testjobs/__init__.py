"""Training tests: a matrix file in, verdicts and a report out."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlfleet.testjobs.operators import PlanTestsOperator, ReportOperator, VerdictOperator

__all__ = ["PlanTestsOperator", "ReportOperator", "VerdictOperator"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can read a matrix without Airflow.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.operators"), name)

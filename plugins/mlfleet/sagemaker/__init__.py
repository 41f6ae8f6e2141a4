"""SageMaker training jobs that never start twice or stay running."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlfleet.sagemaker.operators import StopTrainingJobOperator, TrainingJobOperator, TrainingJobSensor

__all__ = ["StopTrainingJobOperator", "TrainingJobOperator", "TrainingJobSensor"]


def __getattr__(name: str) -> Any:
    # Late, so that the pool can ask about a job from an executor that never loads Airflow.
    if name in __all__:
        return getattr(importlib.import_module("mlfleet.sagemaker.operators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""SageMaker training jobs that never start twice or stay running."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.sagemaker.operators import StopTrainingJobOperator, TrainingJobOperator, TrainingJobSensor

__all__ = ["StopTrainingJobOperator", "TrainingJobOperator", "TrainingJobSensor"]

# So that the pool can ask about a job from an executor that never loads Airflow.
__getattr__ = on_first_use(__name__, **dict.fromkeys(__all__, "operators"))

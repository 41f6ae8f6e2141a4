"""SageMaker jobs, and endpoints for tests, that never start twice or stay running."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.sagemaker.endpoints.operators import DeleteEndpointOperator, EndpointOperator
    from mlfleet.sagemaker.existing_operators import StopTrainingJobOperator, TrainingJobSensor
    from mlfleet.sagemaker.operators import ProcessingJobOperator, TrainingJobOperator, TransformJobOperator

__all__ = [
    "DeleteEndpointOperator",
    "EndpointOperator",
    "ProcessingJobOperator",
    "StopTrainingJobOperator",
    "TrainingJobOperator",
    "TrainingJobSensor",
    "TransformJobOperator",
]

# So that the pool can ask about a job from an executor that never loads Airflow.
__getattr__ = on_first_use(
    __name__,
    "operators",
    StopTrainingJobOperator="existing_operators",
    TrainingJobSensor="existing_operators",
    EndpointOperator="endpoints.operators",
    DeleteEndpointOperator="endpoints.operators",
)

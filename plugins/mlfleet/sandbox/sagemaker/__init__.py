"""A stand-in for SageMaker's jobs and endpoints, which follow a script of states or really run."""

from mlfleet.sandbox.sagemaker.jobs import Job, Phase
from mlfleet.sandbox.sagemaker.service import SageMakerStandIn

__all__ = ["Job", "Phase", "SageMakerStandIn"]

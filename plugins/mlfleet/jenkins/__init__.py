"""Jenkins agents on EC2: scaled up from the queue, and down without killing a build."""

from mlfleet.jenkins.operators import QueueDemandSensor, ScaleAgentsOperator

__all__ = ["QueueDemandSensor", "ScaleAgentsOperator"]

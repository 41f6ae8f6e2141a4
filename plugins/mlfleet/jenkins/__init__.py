"""Jenkins agents on EC2: scaled up from the queue, and down without killing a build."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.jenkins.operators import QueueDemandSensor, ScaleAgentsOperator

__all__ = ["QueueDemandSensor", "ScaleAgentsOperator"]

__getattr__ = on_first_use(__name__, "operators")

"""Remove the machines of nodes that Slurm powers down."""

from mlfleet.slurm.suspend.operator import SuspendNodesOperator

__all__ = ["SuspendNodesOperator"]

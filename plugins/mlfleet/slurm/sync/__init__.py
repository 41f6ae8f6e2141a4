"""Bring Slurm's nodes and Google's machines back into agreement."""

from mlfleet.slurm.sync.operator import SyncNodesOperator

__all__ = ["SyncNodesOperator"]

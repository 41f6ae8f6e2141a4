"""Slurm: batch jobs on any cluster, and nodes on Compute Engine."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use
from mlfleet.slurm import hostlist

if TYPE_CHECKING:
    from mlfleet.slurm.jobs.operators import CancelSlurmJobOperator, SlurmJobOperator, SlurmJobSensor
    from mlfleet.slurm.ready import NodesReadySensor
    from mlfleet.slurm.resume.operator import ResumeNodesOperator
    from mlfleet.slurm.suspend.operator import SuspendNodesOperator
    from mlfleet.slurm.sync.operator import SyncNodesOperator

__all__ = [
    "CancelSlurmJobOperator",
    "NodesReadySensor",
    "ResumeNodesOperator",
    "SlurmJobOperator",
    "SlurmJobSensor",
    "SuspendNodesOperator",
    "SyncNodesOperator",
    "hostlist",
]

# Each DAG file pays for one operator, and ``hostlist`` needs no Airflow.
__getattr__ = on_first_use(
    __name__,
    "jobs.operators",
    NodesReadySensor="ready",
    ResumeNodesOperator="resume.operator",
    SuspendNodesOperator="suspend.operator",
    SyncNodesOperator="sync.operator",
)

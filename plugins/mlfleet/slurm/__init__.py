"""Slurm nodes on Compute Engine: resume, suspend and sync."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlfleet.slurm import hostlist

if TYPE_CHECKING:
    from mlfleet.slurm.ready import NodesReadySensor
    from mlfleet.slurm.resume import ResumeNodesOperator
    from mlfleet.slurm.suspend import SuspendNodesOperator
    from mlfleet.slurm.sync import SyncNodesOperator

__all__ = ["NodesReadySensor", "ResumeNodesOperator", "SuspendNodesOperator", "SyncNodesOperator", "hostlist"]

_MODULES = {
    "NodesReadySensor": "ready",
    "ResumeNodesOperator": "resume",
    "SuspendNodesOperator": "suspend",
    "SyncNodesOperator": "sync",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use: each DAG file pays for one operator, and ``hostlist`` needs no Airflow.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

"""A pool of instances, shared by tasks, DAGs and Airflow installations through one S3 bucket."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlfleet.pool.executor import update_pool
    from mlfleet.pool.operators import (
        AcquireTicketOperator,
        ReleaseTicketOperator,
        SetPoolLimitOperator,
        TicketSensor,
        UpdateTicketOperator,
    )

__all__ = [
    "AcquireTicketOperator",
    "ReleaseTicketOperator",
    "SetPoolLimitOperator",
    "TicketSensor",
    "UpdateTicketOperator",
    "update_pool",
]


def __getattr__(name: str) -> Any:
    # Late, so that an executor that wants only ``update_pool`` does not import Airflow.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'executor' if name == 'update_pool' else 'operators'}"), name)

"""A pool of instances, shared by tasks, DAGs and Airflow installations through one S3 bucket."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.pool.dlc.executor import update_pool
    from mlfleet.pool.operators import (
        AcquireTicketOperator,
        CheckPoolOperator,
        ReleaseTicketOperator,
        SetPoolLimitOperator,
        TicketSensor,
        UpdateTicketOperator,
    )

__all__ = [
    "AcquireTicketOperator",
    "CheckPoolOperator",
    "ReleaseTicketOperator",
    "SetPoolLimitOperator",
    "TicketSensor",
    "UpdateTicketOperator",
    "update_pool",
]

# So that an executor that wants only ``update_pool`` does not import Airflow.
__getattr__ = on_first_use(__name__, "operators", update_pool="dlc.executor")

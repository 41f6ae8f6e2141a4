"""Reshard archives with AIStore's dSort."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.dsort.operators import AbortDsortOperator, DsortOperator, DsortSensor

__all__ = ["AbortDsortOperator", "DsortOperator", "DsortSensor"]

__getattr__ = on_first_use(__name__, "operators")

"""Reshard archives with AIStore's dSort."""

from mlfleet.dsort.operators import AbortDsortOperator, DsortOperator, DsortSensor

__all__ = ["AbortDsortOperator", "DsortOperator", "DsortSensor"]

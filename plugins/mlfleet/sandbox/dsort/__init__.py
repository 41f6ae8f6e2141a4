"""A stand-in for an AIStore cluster's dSort, which really reshards archives."""

from mlfleet.sandbox.dsort.job import Stage
from mlfleet.sandbox.dsort.service import DsortStandIn

__all__ = ["DsortStandIn", "Stage"]

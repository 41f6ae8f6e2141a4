"""Stand-ins for Compute Engine and Cloud TPU, routed and checked by Google's discovery documents."""

from mlfleet.sandbox.compute.stand_in import ComputeStandIn

__all__ = ["ComputeStandIn"]

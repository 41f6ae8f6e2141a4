"""Which resume is starting which nodes."""

from __future__ import annotations

from functools import partial

from mlfleet.core.reconcile.exclusion import Exclusion
from mlfleet.slurm import hostlist


def node_claims(cluster: str) -> Exclusion:
    return Exclusion(f"mlfleet.slurm.resume.{cluster}.", partial(hostlist.compress, sort=True), hostlist.expand)

"""The ticket pool, as the rest of mlfleet sees it."""

from __future__ import annotations

from pydantic import Field

from mlfleet.core.registry.systems import AWS_MODULES, AwsPlace, Extra, LoadedFiles, Panel, System, refuse
from mlfleet.pool.model import BucketName


class PoolBucket(AwsPlace):
    bucket: BucketName
    expire_finished: bool = True
    keep_finished_days: float = Field(default=30, gt=0, le=36500)
    #: Off by default: a pass also frees other deployments' lapsed tickets.
    granting_pass: bool = False

    @property
    def label(self) -> str:
        return f"s3://{self.bucket}"

    async def check(self) -> str:
        from mlfleet.pool.inventory import list_pools

        found = await list_pools(self.aws, self.bucket, owners=False)
        refuse([problem for pool in found for problem in pool.problems])
        return f"Pools: {len(found)}"


def named_buckets(loaded: LoadedFiles) -> list[PoolBucket]:
    """Return the buckets that the janitor's file lists, and then those that a matrix names."""
    listed = [place for _, place in loaded.get("janitor.yaml", ()) if isinstance(place, PoolBucket)]
    named = {getattr(model, "pool_bucket", None) for model in loaded.values()} - {
        None,
        *(each.bucket for each in listed),
    }
    return listed + [PoolBucket(bucket=name) for name in sorted(map(str, named))]


SYSTEM = System(
    extra=Extra("pool", (*AWS_MODULES, "defusedxml")),
    places=("pools", PoolBucket),
    tickets="mlfleet.pool.job_tickets",
    permissions="mlfleet.pool.permissions:grants",
    conformance={"pool": "mlfleet.pool.conformance:PoolSuite"},
    panel=Panel("mlfleet.pool", "Ticket pools", per_place=True),
    task_imports=["mlfleet.pool.operators", "mlfleet.pool.job_tickets"],
)

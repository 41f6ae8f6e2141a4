"""What is in a bucket's pools now. It only reads; ``upkeep`` makes the changes."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.jobs.lease import JobRef
from mlfleet.pool.model import PoolRef, QueueEntry, Unreadable
from mlfleet.pool.store.admission import PoolSnapshot
from mlfleet.pool.store.bucket import Bucket
from mlfleet.pool.store.ledger import LEDGERS
from mlfleet.pool.store.pool import pool_at

_READS_AT_ONCE = 10


class LiveTicket(BaseModel):
    name: str
    status: Literal["queued", "preparing", "running", "closing"]
    instances: int
    priority: int
    requested_at: datetime
    #: An old requester's, which has no owner.
    foreign: bool
    #: The task that acquired it. That task has usually succeeded while the ticket is in use: ask about its run.
    owner: Owner | None = None
    place: int | None = None
    expected_wait_seconds: float | None = None
    granted_at: datetime | None = None
    lease_ends_at: datetime | None = None
    job: JobRef | None = None
    #: How often a job has been about to start on it.
    starts: int = 0
    #: Its job could not be created yet. Only the Fleet page finds this out.
    awaits_quota: bool = Field(default=False, exclude=True)


class PoolState(BaseModel):
    ref: PoolRef
    name: str
    #: None if the pool cannot be read. ``problems`` then says why, and the empty lists mean nothing.
    limit: int | None = None
    in_use: int | None = None
    holders: list[LiveTicket] = Field(default_factory=list)
    waiting: list[LiveTicket] = Field(default_factory=list)
    problems: list[str] = Field(default_factory=list)


async def pool_refs(aws: Aws, bucket: str) -> list[PoolRef]:
    PoolRef.at(aws, bucket, "any", "any")  # Checks the bucket's name.
    refs = []
    for ledger in await Bucket(aws, bucket).list(LEDGERS):
        instance_type, _, job_type = ledger.key.removeprefix(LEDGERS).removesuffix(".json").rpartition("-")
        with suppress(WrongRequest):  # A key that names no pool, such as a backup copy, is skipped.
            refs.append(PoolRef.at(aws, bucket, instance_type, job_type))
    return refs


async def list_pools(
    aws: Aws, bucket: str, *, owners: bool = True, known: Mapping[str, Owner] | None = None
) -> list[PoolState]:
    """Return every pool of a bucket with its live tickets. ``owners`` costs a read for each that is not ``known``."""
    return [await read_pool(ref, owners=owners, known=known) for ref in await pool_refs(aws, bucket)]


async def read_pool(ref: PoolRef, *, owners: bool = True, known: Mapping[str, Owner] | None = None) -> PoolState:
    pool = pool_at(ref)
    try:
        view = await pool.look()
    except Unreadable as error:
        return PoolState(ref=ref, name=ref.pool, problems=[str(error)])
    problems, reads = list(view.problems), asyncio.Semaphore(_READS_AT_ONCE)

    async def describe(entry: QueueEntry) -> LiveTicket:
        if known and entry.name in known:
            return _describe(entry, view, known[entry.name])
        try:
            async with reads:
                ticket = await pool.queue.ticket(entry) if owners else None
        except Unreadable as error:
            ticket = None
            problems.append(str(error))
        return _describe(entry, view, ticket.owner if ticket else None)

    return PoolState(
        ref=ref,
        name=ref.pool,
        limit=view.ledger.limit,
        in_use=view.ledger.in_use,
        holders=await asyncio.gather(*(describe(holder.entry) for holder in view.ledger.holders.values())),
        waiting=await asyncio.gather(*map(describe, view.waiting)),
        problems=problems,
    )


def _describe(entry: QueueEntry, view: PoolSnapshot, owner: Owner | None) -> LiveTicket:
    fields = entry.model_dump(include={"name", "instances", "priority"})
    fields |= {"requested_at": entry.arrived_at, "foreign": entry.foreign, "owner": owner}
    if holder := view.ledger.holders.get(entry.name):
        fields["status"] = "closing" if holder.closing else holder.status.value
        fields["starts"] = holder.starts
        return LiveTicket(**fields, granted_at=holder.granted_at, lease_ends_at=holder.expires_at, job=holder.job)
    wait = view.estimates.get(entry.name)
    return LiveTicket(**fields, status="queued", place=view.positions[entry.name], expected_wait_seconds=wait)

"""Recording a job on a ticket, and keeping that ticket held."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from mlfleet.core.errors import WrongRequest
from mlfleet.core.jobs import lease
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry import systems
from mlfleet.pool.dlc.requests import request_key
from mlfleet.pool.model import Ending, Holder, Ledger, Reason, Status, Ticket
from mlfleet.pool.store import tickets
from mlfleet.pool.store.pool import CREATE_GRACE, over_limit, pool_at
from mlfleet.pool.store.tickets import Location, Look

_RENEWALS_PER_LEASE = 3


async def record_job(handed: Mapping[str, Any], job: JobRef, instance_type: str, instances: int) -> str | None:
    ticket = given = Ticket.parse(handed)
    if instances > given.instances:
        raise WrongRequest(
            f"ticket: it grants {given.instances} instances and the job needs {instances}; acquire at least as many"
        )
    while True:
        location = await _find(ticket)
        ticket = location.ticket
        suits = ticket.instance_type == instance_type
        if location.queued and suits:
            return location.view.standing(ticket.name)
        holder = None if location.queued else tickets.usable(location.view.ledger, ticket.name)
        if holder and holder.job and await _is_taken(location, holder, job, suits):
            return f"Waiting for job {holder.job.name} to end: ticket {ticket.name} carries one job at a time"
        if not suits:
            await _exchange(ticket, holder, ticket.exchanged_for(instance_type, given.instances))
        elif holder and await _record(ticket, holder, job):
            return None


async def renew(handed: Mapping[str, Any]) -> float:
    location = await _find(Ticket.parse(handed))
    if not location.queued:
        try:
            await tickets.extend(location.ticket)
        except lease.LeaseLost:
            # ``record_job`` may have exchanged the ticket between the look and the write.
            if (await _find(location.ticket)).ticket.name == location.ticket.name:
                raise
    return location.ticket.lease / _RENEWALS_PER_LEASE


async def _find(ticket: Ticket) -> Location:
    location = await tickets.locate(ticket)
    if location.queued or (location.holder and not location.holder.accepted):
        location = await tickets.locate(location.ticket, Look.WAIT)
    if not location.live:
        raise tickets.lost(location.ticket.name, await tickets.fate(location))
    return location


async def _is_taken(location: Location, holder: Holder, job: JobRef, suits: bool) -> bool:
    if holder.job != job:
        return await pool_at(location.ticket).job_is_live(holder, location.view.now)
    # The job's own task knows that no Create is on its way, so an absent job needs no grace.
    return not suits and bool(await systems.job_kind(job).is_live(job))


async def _record(ticket: Ticket, seen: Holder, job: JobRef) -> bool:
    pool = pool_at(ticket)
    if ticket.exchanges and seen.job is None:
        # An exchanged ticket has no acquire task to write its status keys, so write them here. Check its fate first: an
        # exchange that stalled can put a ticket that has ended back in the queue.
        if (fate := await pool.mirror.fate(ticket.name)) not in (None, Status.PREPARING, Status.RUNNING):
            raise tickets.lost(ticket.name, fate)
        await pool.mirror.advance(ticket.entry, Status.PREPARING)
        await pool.bucket.delete(request_key(ticket.name))

    def edit(ledger: Ledger, now: datetime) -> bool:
        holder = tickets.usable(ledger, ticket.name)
        if holder.starts != seen.starts:
            return False
        ledger.holders[ticket.name] = holder.renewed(now).but(
            status=Status.RUNNING,
            job=job,
            starts=holder.starts + 1,
            last_start_at=now,
        )
        return True

    clock = asyncio.get_running_loop().time
    began = clock()
    if not await pool.ledger.change(edit):
        return False
    await pool.mirror.show_running(ticket.entry)
    # Others wait only so long for the job to appear, so after a slow write the job is recorded again.
    return clock() - began < CREATE_GRACE.total_seconds() / 2


async def _exchange(ticket: Ticket, seen: Holder | None, successor: Ticket) -> None:
    limit = (await pool_at(successor).ledger.read()).ledger.limit
    if successor.instances > limit:
        raise over_limit(successor.instances, successor.pool, limit)

    async def edit(ledger: Ledger, now: datetime) -> None:
        holder = ledger.holders.get(ticket.name)
        if holder is None:
            unchanged = await pool.queue.ticket(ticket.entry) is not None
        else:
            unchanged = not holder.closing and holder.starts == (seen.starts if seen else 0)
        if unchanged:
            ledger.end(ticket.entry, Ending(reason=Reason.EXCHANGED, successor=successor), now)

    # The next look finds the tombstone, and puts the successor in its queue.
    pool = pool_at(ticket)
    await pool.ledger.transact(edit)

"""Tickets as a job's task uses them. This module is the pool's ``mlfleet.core.jobs.lease.Tickets``."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from math import inf
from typing import Annotated, Any

from pydantic import BeforeValidator

from mlfleet.core.airflow import metrics
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import NoCapacity, WrongRequest
from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import is_unset, optional_seconds
from mlfleet.core.jobs.lease import JobRef, LeaseLost
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.steps import Wait
from mlfleet.core.registry import systems
from mlfleet.pool import logs
from mlfleet.pool.dlc.requests import request_key
from mlfleet.pool.model import (
    DEFAULT_LEASE,
    BucketName,
    Ending,
    Holder,
    JobType,
    Ledger,
    Priority,
    Reason,
    Status,
    Ticket,
    ticket_name,
)
from mlfleet.pool.store import tickets
from mlfleet.pool.store.ledger import NoSuchPool
from mlfleet.pool.store.pool import CREATE_GRACE, over_limit, pool_at
from mlfleet.pool.store.tickets import Location, Look

_RENEWALS_PER_LEASE = 3


class _TicketPoolArgument(config.UserModel):
    bucket: BucketName
    job_type: JobType
    aws_conn_id: str | None = None
    region_name: str | None = None
    priority: Priority = 0
    lease: Annotated[float, BeforeValidator(partial(optional_seconds, "ticket_pool: lease"))] = DEFAULT_LEASE
    #: The longest wait in the queue.
    timeout: Annotated[float | None, BeforeValidator(partial(optional_seconds, "ticket_pool: timeout"))] = None
    duplicate_key: str = ""
    #: Goes into the ticket's name, in place of the DAG and the task.
    label: str = ""


def check_ticket(ticket: object) -> dict[str, Any]:
    return Ticket.parse(ticket).model_dump(mode="json")


def check_wish(wish: object, defaults: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(wish, str) and not is_unset(wish):
        wish = config.read(wish, "ticket_pool")[0] if wish.lstrip().startswith("{") else {"bucket": wish}
    if not isinstance(wish, Mapping):
        raise WrongRequest("ticket_pool: give the bucket that holds the pools, or a mapping with 'bucket'")
    given = {key: value for key, value in wish.items() if not is_unset(value)}
    return config.validate(_TicketPoolArgument, {**defaults, **given}, "ticket_pool").model_dump()


def new_ticket(wish: Mapping[str, Any], terms: Terms, instance_type: str, instances: int) -> dict[str, Any]:
    now = max(utcnow(), terms.started_at)
    fields = {key: value for key, value in wish.items() if key in Ticket.model_fields}
    fields |= {"name": ticket_name(terms.owner, 0, now, wish["label"]), "owner": terms.owner, "requested_at": now}
    return Ticket(**fields, instance_type=instance_type, instances=instances, one_job=True).model_dump(mode="json")


async def wait_for_grant(ticket: Mapping[str, Any], wish: Mapping[str, Any], terms: Terms) -> Wait | None:
    own = Ticket.parse(ticket)
    pool = pool_at(own)
    news = pool.ledger.news
    location = Location(own, await pool.waiters.ask(own.name))
    fate = None if location.live else await tickets.fate(location)
    if location.gone and fate is None:
        await tickets.join(location, terms, wish["timeout"])
        location = Location(own, await pool.waiters.ask(own.name))
    if location.holder and not location.holder.closing:
        if location.holder.job is None:
            await pool.mirror.show_granted(own.entry)
        metrics.timing("pool.queue_time", own.waited(location.holder.granted_at), pool=own.pool)
        return None
    left = (wish["timeout"] or inf) - (utcnow() - max(own.requested_at, terms.started_at)).total_seconds()
    if left <= 0 and (location.queued or fate == Reason.TIMEOUT):
        await tickets.end(own, Ending(reason=Reason.TIMEOUT))
        details = {"cause": "capacity", "ticket": own.but(queue_seconds=own.waited(utcnow())).model_dump(mode="json")}
        raise NoCapacity(f"The time to queue passed before {own.pool} had room for {own.instances}", details=details)
    if not location.queued:
        raise _ended(location, fate or await tickets.fate(location), terms)
    return Wait(location.view.standing(own.name), min(own.longest_pause, left), news)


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
        except LeaseLost:
            # ``record_job`` may have exchanged the ticket between the look and the write.
            if (await _find(location.ticket)).ticket.name == location.ticket.name:
                raise
    return location.ticket.lease / _RENEWALS_PER_LEASE


def demand(ticket: Mapping[str, Any]) -> asyncio.Event:
    return pool_at(Ticket.parse(ticket)).demand


async def give_back(ticket: Mapping[str, Any], *, ended: str = "", succeeded: bool = False) -> dict[str, Any]:
    own = Ticket.parse(ticket)
    pool, granted_at = pool_at(own), own.granted_at
    while location := await _unless_gone(own):
        holder = location.holder
        job, granted_at = (holder.job, max(holder.granted_at, own.requested_at)) if holder else (None, granted_at)
        status = Status.COMPLETED if succeeded else Status.RUNTIME_ERROR
        outcome = await tickets.end_entry(
            pool,
            own.entry,
            location.view,
            Ending(reason=Reason.RELEASED if holder else Reason.WITHDRAWN, status=status),
            job_is_live=False if job and job.name == ended else None,
            logs=partial(logs.of_job, own.aws, job, None) if job else None,
        )
        if outcome.job:
            task_log.info("The pool frees ticket %s once job %s has ended", own.name, outcome.job.name)
        if not outcome.moved:
            await pool.grant_to_old_requesters()
            break
    waited = own.waited(granted_at or utcnow()) if granted_at or not ended else None
    return own.but(granted_at=granted_at, queue_seconds=waited).model_dump(mode="json")


async def _unless_gone(ticket: Ticket) -> Location | None:
    with suppress(NoSuchPool):  # Then it was never queued.
        if not (location := await tickets.locate(ticket)).gone:
            return location
    return None


def _ended(location: Location, fate: Status | str | None, terms: Terms) -> LeaseLost:
    ticket = location.ticket
    if fate == Reason.OVER_LIMIT and ticket.instances > location.view.ledger.limit:
        return LeaseLost(str(over_limit(ticket.instances, ticket.pool, location.view.ledger.limit)), retryable=False)
    # A ticket that has ended is replaced, unless it is this try's own and someone ended it on purpose.
    if ticket.requested_at >= terms.started_at and fate in (Reason.CANCELLED, Reason.RELEASED, Reason.DUPLICATE):
        how = "superseded by a newer one" if fate == Reason.DUPLICATE else "cancelled by someone else"
        return LeaseLost(f"Ticket {ticket.name} was {how}", retryable=False)
    return LeaseLost(f"Ticket {ticket.name} ended before its job started, so another takes its place")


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

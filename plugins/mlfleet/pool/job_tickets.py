"""Tickets as a job's task uses them. This module is the pool's ``mlfleet.core.jobs.lease.Tickets``."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from mlfleet.core.airflow import metrics
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import NoCapacity, WrongRequest
from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import is_unset, optional_seconds
from mlfleet.core.jobs.lease import LeaseLost
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.steps import Wait
from mlfleet.pool import logs
from mlfleet.pool.lease import record_job as record_job
from mlfleet.pool.lease import renew as renew
from mlfleet.pool.model import (
    DEFAULT_LEASE,
    BucketName,
    Ending,
    JobType,
    Priority,
    Reason,
    Status,
    Ticket,
    ticket_name,
)
from mlfleet.pool.store import tickets
from mlfleet.pool.store.ledger import NoSuchPool
from mlfleet.pool.store.pool import over_limit, pool_at
from mlfleet.pool.store.tickets import Location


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
    if not location.queued:
        raise _ended(location, fate or await tickets.fate(location), terms)
    pause = own.longest_pause
    if wish["timeout"]:
        left = wish["timeout"] - (utcnow() - max(own.requested_at, terms.started_at)).total_seconds()
        if left <= 0:
            await tickets.end(own, Ending(reason=Reason.TIMEOUT))
            details = {"ticket": own.but(queue_seconds=own.waited(utcnow())).model_dump(mode="json")}
            raise NoCapacity(
                f"The time to queue passed before {own.pool} had room for {own.instances}", details=details
            )
        pause = min(pause, left)
    return Wait(location.view.standing(own.name), pause, news)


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

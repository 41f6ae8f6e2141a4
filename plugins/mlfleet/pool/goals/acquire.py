"""The goal of holding a ticket."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import Field

from mlfleet.core.airflow import metrics
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, NoCapacity
from mlfleet.core.jobs.lease import LeaseLost
from mlfleet.core.reconcile.goal import Goal, Restart, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Memory, Notes, Remember, Step, Wait
from mlfleet.pool.dlc.requests import request_key
from mlfleet.pool.model import (
    DEFAULT_LEASE,
    Ending,
    PoolRef,
    Reason,
    Status,
    Ticket,
    Unreadable,
    ticket_name,
)
from mlfleet.pool.store import tickets
from mlfleet.pool.store.ledger import NoSuchPool
from mlfleet.pool.store.pool import over_limit, pool_at
from mlfleet.pool.store.tickets import Location, Look


class TicketRequest(PoolRef):
    instances: int = 1
    priority: int = 0
    lease: float = DEFAULT_LEASE
    duplicate_key: str = ""


class AcquireMemory(Memory):
    generation: int = 0
    #: Stored before it joins the queue, so that a later try finds it.
    ticket: Ticket | None = None
    joined: bool = False
    #: It is an earlier try's. If it has ended, it never joins again: a new one takes its place.
    inherited: bool = False
    #: The name of the ticket that has been sent to the queue, whether or not the reply came.
    sent: str = ""
    #: This try has left the queue because of its deadline.
    timed_out: bool = False


class AcquireNotes(Notes):
    #: The skipped keys of the queue that have been logged.
    problems: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class AcquireSnapshot:
    location: Location
    fate: Status | str | None
    #: Set when this process frees instances after the look.
    news: asyncio.Event


class AcquireGoal(Goal[AcquireSnapshot]):
    memory: AcquireMemory = AcquireMemory()
    notes: AcquireNotes = Field(default_factory=AcquireNotes)
    #: None when the arguments were refused, and all that is left to do is ``cancel``.
    request: TicketRequest | None = None
    #: Tasks run one at a time, as under ``airflow dags test``.
    alone: bool = False

    @property
    def ticket(self) -> Ticket:
        assert self.memory.ticket
        return self.memory.ticket

    @property
    def has_work(self) -> bool:
        # A ticket that has never waited has no place to lose, so a refusal still means that the request is wrong.
        return self.memory.joined and self.notes.under_way

    @property
    def work_name(self) -> str:
        return self.memory.ticket.name if self.memory.ticket else ""

    def begin(self, restart: Restart | None) -> AcquireMemory:
        # The ticket is kept even after a success, since a second one would queue behind it.
        if self.memory.ticket:
            return self.memory.but(inherited=True, timed_out=False)
        return self._fresh(0, self.terms.started_at)

    async def observe(self) -> AcquireSnapshot:
        news = pool_at(self.ticket).ledger.news
        if self.memory.inherited:
            location = await tickets.locate(self.ticket, Look.WAIT)
        else:  # No job has seen it yet, so there is no exchange to follow.
            location = Location(self.ticket, await pool_at(self.ticket).waiters.ask(self.ticket.name))
        for problem in location.view.problems[:10]:
            if problem not in self.notes.problems:
                self.notes.problems.append(problem)
                task_log.warning("%s", problem)
        # A join whose reply was lost may have been granted and have lapsed since. It must not be sent again then.
        ended = not location.live and (self.memory.sent == self.ticket.name or not location.gone or self.memory.joined)
        return AcquireSnapshot(location, await tickets.fate(location) if ended else None, news)

    def decide(self, snapshot: AcquireSnapshot, now: datetime) -> Step:
        location, name = snapshot.location, self.ticket.name
        holder = location.holder
        if self.memory.inherited and not (location.live and self._unchanged() and not (holder and holder.closing)):
            if holder and holder.closing and self.terms.overdue(now):
                return Fail(self._timed_out(holder.granted_at))
            why = "it has ended" if self._unchanged() else "the request has changed"
            return Act.calling(f"Replacing ticket {name}: {why}", self._replace)
        if holder and not holder.closing:
            return Act.calling(f"Taking up the grant of ticket {name}", self._take_up, location.ticket)
        if location.queued:
            return self._decide_queued(snapshot, now)
        if snapshot.fate or self.memory.joined or not location.gone:
            return self._decide_ended(snapshot, now)
        if self.ticket.instances > location.view.ledger.limit:
            return Fail(over_limit(self.ticket.instances, self.ticket.pool, location.view.ledger.limit))
        return Act.calling(f"Joining the queue of {self.ticket.pool} as {name}", self._join, location)

    async def cancel(self) -> None:
        if self.memory.ticket:
            try:
                await self._withdraw()
            except NoSuchPool:
                return  # So no ticket was ever queued.
            except Unreadable:
                # The ledger is damaged and must stay as it is. Leave the queue, or a dead waiter would be granted
                # later.
                pool = pool_at(self.ticket)
                await pool.bucket.delete(request_key(self.ticket.name))
                await pool.bucket.delete(pool.queue.key(self.ticket.entry))

    def _decide_queued(self, seen: AcquireSnapshot, now: datetime) -> Step:
        location = seen.location
        if not self.memory.joined:
            return Remember(f"Found ticket {self.ticket.name} in the queue", self.memory.but(joined=True))
        if self.terms.overdue(now):
            return Act.calling(f"Leaving the queue of {self.ticket.pool}: the deadline has passed", self._time_out)
        standing = location.view.standing(location.ticket.name)
        if self.alone and location.view.waits_on_own_run(location.ticket.entry):
            raise NoCapacity(
                "This command runs one task at a time, so the tickets that this run holds cannot be released while "
                f"this one waits. Use a scheduler, run fewer tests or raise the limit. {standing}",
                retryable=False,
            )
        return Wait(standing, self.ticket.longest_pause, seen.news)

    def _decide_ended(self, seen: AcquireSnapshot, now: datetime) -> Step:
        ticket = self.ticket
        if self.memory.timed_out or seen.fate == Reason.TIMEOUT:
            return Fail(self._timed_out(now))
        if seen.fate == Reason.OVER_LIMIT:
            return Fail(over_limit(ticket.instances, ticket.pool, seen.location.view.ledger.limit))
        # A ticket with a status had been granted, and this task stalled for its whole lease without noticing.
        if seen.fate == Reason.LAPSED or isinstance(seen.fate, Status):
            return Act.calling(f"Replacing ticket {ticket.name}: its grant lapsed before it was seen", self._replace)
        how = "superseded by a newer one" if seen.fate == Reason.DUPLICATE else "cancelled by someone else"
        return Fail(NoCapacity(f"Ticket {ticket.name} was {how}", retryable=False, details=self._details(now)))

    async def _join(self, location: Location) -> None:
        self.memory, terms = self.memory.but(sent=self.ticket.name), self.terms
        timeout = (terms.deadline - terms.started_at).total_seconds() if terms.deadline else None
        await tickets.join(location, terms, timeout)
        self.memory = self.memory.but(joined=True)

    async def _time_out(self) -> None:
        self.memory = self.memory.but(timed_out=True)
        await tickets.end(self.ticket, Ending(reason=Reason.TIMEOUT))

    async def _replace(self) -> Wait | None:
        if job := (await self._withdraw()).job:
            return Wait(f"Waiting for job {job.name} on the earlier ticket to stop")
        self.memory = self._fresh(self.memory.generation + 1, utcnow())
        return None

    async def _take_up(self, latest: Ticket) -> Done | None:
        """Write the grant to the established keys. ``latest`` is the ticket after any exchanges."""
        pool, ticket, queued_until = pool_at(latest), self.ticket, utcnow()
        if self.memory.inherited:
            try:
                holder = await tickets.extend(latest)
            except LeaseLost:
                return None
            await pool.mirror.advance(latest.entry, holder.status)
            await pool.bucket.delete(request_key(latest.name))
            queued_until = min(queued_until, holder.granted_at)  # An earlier try's holding it was not queueing.
        else:
            await pool.mirror.show_granted(latest.entry)
        metrics.timing("pool.queue_time", waited := ticket.waited(queued_until), pool=ticket.pool)
        granted = ticket.but(granted_at=utcnow(), queue_seconds=waited).model_dump(mode="json")
        return Done(f"Ticket {ticket.name} holds {ticket.instances} of {ticket.pool}", granted)

    async def _withdraw(self) -> tickets.Ended:
        ended = await tickets.end(self.ticket, Ending(reason=Reason.WITHDRAWN))
        if not self.memory.joined:  # A join that was cut short may have written the request's key.
            await pool_at(self.ticket).bucket.delete(request_key(self.ticket.name))
        return ended

    def _fresh(self, generation: int, now: datetime) -> AcquireMemory:
        assert self.request
        name = ticket_name(self.terms.owner, generation, now)
        whose = {"name": name, "owner": self.terms.owner, "one_job": self.terms.throwaway}
        ticket = Ticket(**self.request.model_dump() | whose, requested_at=now)
        return AcquireMemory(generation=generation, ticket=ticket)

    def _unchanged(self) -> bool:
        return TicketRequest.model_validate(self.ticket.model_dump()) == self.request

    def _timed_out(self, now: datetime) -> FleetError:
        message = f"The deadline passed before {self.ticket.pool} had room for {self.ticket.instances}"
        return NoCapacity(message, details=self._details(now))

    def _details(self, now: datetime) -> dict[str, Any]:
        return self.ticket.model_dump(mode="json", include={"requested_at"}) | {
            "ticket": self.ticket.name,
            "queue_seconds": self.ticket.waited(now),
        }

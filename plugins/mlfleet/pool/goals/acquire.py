"""The goal of holding a ticket."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any

from pydantic import Field, PrivateAttr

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


class AcquireAction(Enum):
    JOIN = auto()
    CONFIRM = auto()
    DISCARD = auto()
    TIME_OUT = auto()


@dataclass(frozen=True)
class AcquireSnapshot:
    location: Location
    fate: Status | str | None = None
    #: The grant has been written to the established keys.
    confirmed: bool = False


class AcquireGoal(Goal[AcquireSnapshot]):
    memory: AcquireMemory = AcquireMemory()
    notes: AcquireNotes = Field(default_factory=AcquireNotes)
    #: None when the arguments were refused, and all that is left to do is ``cancel``.
    request: TicketRequest | None = None
    #: Tasks run one at a time, as under ``airflow dags test``.
    alone: bool = False

    _last: AcquireSnapshot | None = PrivateAttr(default=None)
    _news: asyncio.Event | None = PrivateAttr(default=None)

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
        if self._last and self._last.confirmed:
            return self._last
        self._news = pool_at(self.ticket).ledger.news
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
        self._last = AcquireSnapshot(location, await tickets.fate(location) if ended else None)
        return self._last

    def decide(self, snapshot: AcquireSnapshot, now: datetime) -> Step:
        location, name = snapshot.location, self.ticket.name
        holder = location.holder
        if snapshot.confirmed:
            granted = self.ticket.but(granted_at=now, queue_seconds=self._waited(now))
            return Done(f"Ticket {name} holds {granted.instances} of {granted.pool}", granted.model_dump(mode="json"))
        if self.memory.inherited and not (location.live and self._unchanged() and not (holder and holder.closing)):
            if holder and holder.closing and self.terms.overdue(now):
                return Fail(self._timed_out(now))
            why = "it has ended" if self._unchanged() else "the request has changed"
            return Act(f"Replacing ticket {name}: {why}", AcquireAction.DISCARD)
        if holder and not holder.closing:
            return Act(f"Taking up the grant of ticket {name}", AcquireAction.CONFIRM)
        if location.queued:
            return self._decide_queued(location, now)
        if snapshot.fate or self.memory.joined or not location.gone:
            return self._decide_ended(snapshot, now)
        if self.ticket.instances > location.view.ledger.limit:
            return Fail(over_limit(self.ticket.instances, self.ticket.pool, location.view.ledger.limit))
        return Act(f"Joining the queue of {self.ticket.pool} as {name}", AcquireAction.JOIN)

    async def act(self, action: Any) -> Wait | None:
        ticket = self.ticket
        if action is AcquireAction.JOIN:
            assert self._last
            self.memory, terms = self.memory.but(sent=ticket.name), self.terms
            timeout = (terms.deadline - terms.started_at).total_seconds() if terms.deadline else None
            await tickets.join(self._last.location, terms, timeout)
            self.memory = self.memory.but(joined=True)
        elif action is AcquireAction.CONFIRM:
            await self._confirm()
        elif action is AcquireAction.TIME_OUT:
            self.memory = self.memory.but(timed_out=True)
            await tickets.end(ticket, Ending(reason=Reason.TIMEOUT))
        elif job := (await self._withdraw()).job:
            return Wait(f"Waiting for job {job.name} on the earlier ticket to stop")
        else:
            self.memory = self._fresh(self.memory.generation + 1, utcnow())
        return None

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

    def _decide_queued(self, location: Location, now: datetime) -> Step:
        if not self.memory.joined:
            return Remember(f"Found ticket {self.ticket.name} in the queue", self.memory.but(joined=True))
        if self.terms.overdue(now):
            return Act(f"Leaving the queue of {self.ticket.pool}: the deadline has passed", AcquireAction.TIME_OUT)
        standing = location.view.standing(location.ticket.name)
        if self.alone and location.view.waits_on_own_run(location.ticket.entry):
            raise NoCapacity(
                "This command runs one task at a time, so the tickets that this run holds cannot be released while "
                f"this one waits. Use a scheduler, run fewer tests or raise the limit. {standing}",
                retryable=False,
            )
        return Wait(standing, self.ticket.longest_pause, self._news)

    def _decide_ended(self, seen: AcquireSnapshot, now: datetime) -> Step:
        ticket = self.ticket
        if self.memory.timed_out or seen.fate == Reason.TIMEOUT:
            return Fail(self._timed_out(now))
        if seen.fate == Reason.OVER_LIMIT:
            return Fail(over_limit(ticket.instances, ticket.pool, seen.location.view.ledger.limit))
        # A ticket with a status had been granted, and this task stalled for its whole lease without noticing.
        if seen.fate == Reason.LAPSED or isinstance(seen.fate, Status):
            return Act(
                f"Replacing ticket {ticket.name}: its grant lapsed before this task saw it", AcquireAction.DISCARD
            )
        how = "superseded by a newer one" if seen.fate == Reason.DUPLICATE else "cancelled by someone else"
        return Fail(NoCapacity(f"Ticket {ticket.name} was {how}", retryable=False, details=self._details(now)))

    async def _confirm(self) -> None:
        assert self._last
        location = self._last.location
        pool, entry = pool_at(location.ticket), location.ticket.entry
        if self.memory.inherited:
            try:
                holder = await tickets.extend(location.ticket)
            except LeaseLost:
                return
            await pool.mirror.advance(entry, holder.status)
            await pool.bucket.delete(request_key(entry.name))
        else:
            await pool.mirror.show_granted(entry)
        metrics.timing("pool.queue_time", self._waited(utcnow()), pool=self.ticket.pool)
        self._last = AcquireSnapshot(location, confirmed=True)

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
            "queue_seconds": self._waited(now),
        }

    def _waited(self, now: datetime) -> float:
        holder = self._last.location.holder if self._last else None
        if holder and self.memory.inherited:
            now = min(now, holder.granted_at)  # The time for which an earlier try held it was not queueing.
        return self.ticket.waited(now)

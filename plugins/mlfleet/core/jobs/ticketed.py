"""A job's side of its ticket: taking one, being recorded on it, keeping it held and giving it back."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeGuard

from pydantic import Field, PrivateAttr

from mlfleet.core.identity import fingerprint
from mlfleet.core.jobs.lease import JobRef, LeaseLost, hold
from mlfleet.core.jobs.state import JobMemory, JobNotes, JobState, JobT, OwnTicket, Sighting
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.core.registry.systems import tickets


class TicketedGoal(Goal[Sighting[JobT]], Generic[JobT]):
    """The part of ``JobGoal`` that talks to the pool. A job with neither kind of ticket passes straight through it."""

    noun: ClassVar[str]

    memory: JobMemory = JobMemory()
    notes: JobNotes = Field(default_factory=JobNotes)
    #: The job starts and runs only while this holds. A kind that takes one defines ``size`` and ``job_ref``.
    ticket: dict[str, Any] | None = None
    #: Or the task takes a ticket for each of its jobs here, and gives it back when the job ends.
    ticket_pool: dict[str, Any] | None = None

    #: Whether this process last saw the task's own ticket granted.
    _granted: bool = PrivateAttr(default=False)

    def size(self) -> tuple[str, int]:
        """Return the type and the number of instances that the job would start with now."""
        raise NotImplementedError(f"A {self.noun} cannot run on a ticket")

    async def job_ref(self) -> JobRef:
        """Return what the pool needs in order to ask the job's ``JobKind`` about it."""
        raise NotImplementedError(f"A {self.noun} cannot run on a ticket")

    @abstractmethod
    async def send_start(self) -> Wait | None: ...

    def is_start(self, step: Step) -> TypeGuard[Act]:
        return isinstance(step, Act) and step.action == self.send_start

    @property
    def label(self) -> str:
        return f"{self.noun} {self.memory.name}"

    @property
    def held_ticket(self) -> dict[str, Any] | None:
        """The ticket that the task was handed, or the one that it took and has not given back."""
        return self.ticket or self._own_ticket

    @property
    def _own_ticket(self) -> dict[str, Any] | None:
        own = self.memory.own_ticket
        return own.ticket if own and not own.given_back else None

    async def _record_on_ticket(self) -> Wait | None:
        if not (ticket := self.held_ticket):
            return None
        pool = await asyncio.to_thread(tickets)
        try:
            self.notes.queued = await pool.record_job(ticket, await self.job_ref(), *self.size()) or ""
        except LeaseLost as lost:
            self.notes.ticket_lost = str(lost)
            return Wait(str(lost), seconds=0)
        if self.notes.queued:
            return Wait(self.notes.queued)
        self.memory = self.memory.but(recorded_on=fingerprint(ticket))
        return None

    async def _hold(self) -> None:
        def held() -> dict[str, Any] | None:
            # An earlier try's ticket is not renewed until this try has adopted its job: it may have been given back.
            return self.ticket or (self._own_ticket if self.memory.recorded_on and not self.memory.inherited else None)

        self.notes.ticket_lost = await hold(await asyncio.to_thread(tickets), held, self.terms.poll_interval)

    def _mind_own_ticket(self, step: Step, seen: Sighting[JobT]) -> Step:
        """Put taking the ticket before a start, and giving it back before whatever follows its job."""
        own = self.memory.own_ticket
        needs_one = isinstance(step, Act) and step.action in (self.send_start, self._record_on_ticket)
        if own and not own.given_back:
            ended = seen.state in (JobState.SUCCEEDED, JobState.FAILED)
            left = isinstance(step, Fail) or (isinstance(step, Remember) and not getattr(step.memory, "own_ticket", 1))
            unfit = needs_one and seen.state is JobState.ABSENT and own.wanted != self._wanted()
            if ended or left or unfit:
                return Act.calling(f"Giving back ticket {own.ticket['name']}", self._give_back, own, seen.state)
            if needs_one and self.ticket_pool and not self._granted:
                return Act.calling(f"Queueing as ticket {own.ticket['name']}", self._queue, own)
        elif needs_one and self.ticket_pool:
            return Act.calling(f"Taking a ticket for {self.label}", self._take_ticket)
        if own and isinstance(step, Done):
            return replace(step, result=step.result | {"ticket": own.ticket})
        if own and isinstance(step, Fail):
            return Fail(step.error.with_details(ticket=own.ticket))
        return step

    async def _take_ticket(self) -> None:
        ticket = (await asyncio.to_thread(tickets)).new_ticket(self.ticket_pool or {}, self.terms, *self.size())
        self.memory, self._granted = self.memory.but(own_ticket=OwnTicket(ticket=ticket, wanted=self._wanted())), False

    async def _queue(self, own: OwnTicket) -> Wait | None:
        pool = await asyncio.to_thread(tickets)
        try:
            pause = await pool.wait_for_grant(own.ticket, self.ticket_pool or {}, self.terms)
        except LeaseLost as lost:
            self.memory = self.memory.but(own_ticket=own.but(given_back=True))
            self.notes.ticket_lost = "" if lost.retryable else str(lost)
            return Wait(str(lost), seconds=0)
        self._granted, self.notes.queued = pause is None, pause.reason if pause else ""
        return pause

    async def _give_back(self, own: OwnTicket, state: JobState) -> None:
        pool = await asyncio.to_thread(tickets)
        ended = self.memory.name if state in (JobState.SUCCEEDED, JobState.FAILED) else ""
        # Renewals stop first, or one would report the returned ticket as lost.
        self.memory = self.memory.but(recorded_on="")
        ticket = await pool.give_back(own.ticket, ended=ended, succeeded=state is JobState.SUCCEEDED)
        self.memory, self._granted = self.memory.but(own_ticket=own.but(ticket=ticket, given_back=True)), False

    def _wanted(self) -> str:
        return fingerprint([self.ticket_pool, self.size()])

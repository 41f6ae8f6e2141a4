"""The contract for one remote job: start once, adopt, replace, stop at the deadline, and keep to its ticket.

A task's jobs are numbered by generation. A generation's name is stored before anything is started under
it, and the task moves to the next only once the last has ended.
"""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, ClassVar, Generic

from pydantic import PrivateAttr

from mlfleet.core.clients.retry import patiently
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, Throttled, TimedOut, TryAgain, WorkFailed
from mlfleet.core.identity import OwnerTags, fingerprint
from mlfleet.core.jobs.lease import LeaseLost
from mlfleet.core.jobs.state import JobMemory, JobNotes, JobState, JobT, Sighting
from mlfleet.core.jobs.ticketed import TicketedGoal
from mlfleet.core.reconcile.goal import Restart
from mlfleet.core.reconcile.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.core.registry.systems import tickets

__all__ = ["JobGoal", "JobMemory", "JobNotes", "JobState", "Sighting"]

_RESEND_STOP_AFTER = timedelta(seconds=30)
_CLEAN_UP_SECONDS = 30


class JobGoal(TicketedGoal[JobT], Generic[JobT]):
    """Run one job to its end. A subclass looks, starts, stops and judges; the rules are here."""

    #: Whether the service refuses a second job of the same name. If not, each start is recorded first.
    unique_names: ClassVar[bool]
    #: How long a job may stay out of sight after it was started.
    settle_time: ClassVar[timedelta]

    request_hash: str
    detached: bool = False
    #: The goal is done once its job could start, and keeps its ticket for another goal that starts the job.
    holds_back: bool = False

    _unsure_since: datetime | None = PrivateAttr(default=None)
    _withdrawn: bool = PrivateAttr(default=False)

    @abstractmethod
    def fresh_memory(self, generation: int) -> JobMemory:
        """Return the memory of an unused generation: its name and place under the present request.

        The name must not depend on the rest of the request, or a changed one could not find the old job.
        """

    @abstractmethod
    async def start(self) -> Wait | None:
        """Start the job, or return a ``Wait`` if this call did not. May assign ``self.memory``.

        "The name is taken" is a ``Wait`` too: a cleared try's trigger can outlive the clear by seconds and
        start the old request, so the next look must check the job's owner tags.
        """

    @abstractmethod
    async def stop(self) -> None:
        """Ask the job to stop. That it has ended already is no error."""

    @abstractmethod
    def judge(self, sighting: Sighting[JobT], now: datetime) -> Step:
        """Decide about this try's own job: running within the deadline, stopping, succeeded or failed."""

    def turn_to_start(self) -> AbstractAsyncContextManager[Any]:
        """Return what is held from the last checks until the start has been sent."""
        return nullcontext()

    def side_work(self) -> list[Awaitable[None]]:
        """Return what runs beside the wait, such as following a log."""
        return []

    async def finish_side_work(self) -> None:
        """Do what is left of it once the task has its verdict."""

    async def clean_up(self) -> None:
        """Delete what was made only for the job, which has ended or been withdrawn. It may run twice."""

    def timed_out(self, sighting: Sighting[JobT]) -> FleetError:
        ending = "was never started" if sighting.state is JobState.ABSENT else "was stopped"
        return TimedOut(f"The deadline passed, so {self.label} {ending}")

    @property
    def place_conn_id(self) -> str:
        """The connection that this generation lives on, which a clear may since have changed."""
        return str(self.memory.place["conn_id"])

    @property
    def owner_tags(self) -> OwnerTags:
        return OwnerTags(
            owner=self.terms.owner,
            request_hash=self.request_hash,
            detached=self.detached or self.terms.throwaway,
            deadline=self.terms.deadline,
        )

    @property
    def has_work(self) -> bool:
        memory = self.memory
        known = not memory.inherited and (memory.started_at or memory.requested_at)
        return bool(known or memory.stop_asked or self._unsure_since or (memory.own_ticket and self.notes.queued))

    @property
    def work_name(self) -> str:
        return self.memory.name

    def begin(self, restart: Restart | None) -> JobMemory:
        if restart is None or not self.memory.name:
            return self.fresh_memory(0)
        # If a clear's try died before it dealt with the old job, the retry must still treat that job as cleared.
        strength = [None, Restart.RETRY, Restart.CLEAR, Restart.CLEAR_AFTER_SUCCESS].index
        inherited = max(restart, self.memory.inherited, key=strength)
        return self.memory.but(inherited=inherited, found_free=False, ticket_lost="")

    def decide(self, snapshot: Sighting[JobT], now: datetime) -> Step:
        step = self.next_step(snapshot, now)
        if isinstance(step, Wait) and step.seconds is None and step.news is None:
            step = replace(step, seconds=snapshot.sooner, news=snapshot.news)
        step = self._mind_own_ticket(step, snapshot) if self.ticket_pool or self.memory.own_ticket else step
        if self.holds_back and self.is_start(step):
            return Done(f"The instances of {self.label} are granted", {})
        return step

    def must_store(self, stored: JobMemory) -> bool:
        """Skip the trip to a worker while the task holds its own ticket, whose instances would idle meanwhile.

        What is left unstored can be learned again, since the job's name and the ticket are stored.
        """

        def essence(memory: JobMemory) -> tuple[Any, ...]:
            ticket = memory.own_ticket and memory.own_ticket.ticket["name"]
            return memory.name, memory.place, memory.reserved, memory.stop_asked, ticket

        return not (self.unique_names and stored.own_ticket and essence(stored) == essence(self.memory))

    def next_step(self, sighting: Sighting[JobT], now: datetime) -> Step:
        memory = self.memory
        if sighting.state is JobState.ABSENT:
            return self._decide_absent(sighting, now)
        if sighting.state is JobState.FOREIGN:
            return self._gone("its name belongs to someone else")
        if memory.inherited or not memory.reserved:
            return self._decide_inherited(sighting, now)
        if memory.started_at is None:
            return Remember(f"Found {self.label}", memory.but(started_at=now))
        if self.terms.overdue(now):
            if sighting.state is JobState.RUNNING:
                return self._stop("the deadline has passed", now)
            if sighting.state is JobState.FAILED and memory.stop_asked:
                return Fail(self.timed_out(sighting))
        return self._keep_to_ticket(sighting.state, now) or self.judge(sighting, now)

    def next_generation(self, reason: str) -> Remember:
        return Remember(reason, self.fresh_memory(self.memory.generation + 1))

    async def send_start(self) -> Wait | None:
        unsure_before, first = self._unsure_since, self.notes.start_sent != self.memory.name
        self.notes.start_refused = ""
        try:
            pause = await self._start()
        except FleetError as error:
            if isinstance(error, Throttled) or not isinstance(error, TryAgain) or self._unsure_since is unsure_before:
                self._unsure_since = unsure_before
                self._forget_request()
                if first and not self.memory.inherited:
                    self.notes.start_refused = self.memory.name
            raise
        self._unsure_since = unsure_before
        if pause:
            self._forget_request()
        else:
            self.memory = self.memory.but(started_at=utcnow(), inherited=None)
        return pause

    async def cancel(self) -> None:
        """Stop the job if it may exist. A subclass must make sure that ``stop`` spares a foreign one."""
        self._withdrawn = True
        try:
            if self.memory.reserved:
                await self.stop()
            if self._own_ticket:
                await tickets().give_back(self._own_ticket, ended=self.notes.start_refused)
        finally:
            await self.clean_up()

    async def wrap_up(self) -> None:
        try:
            await patiently(self.clean_up, _CLEAN_UP_SECONDS)
        finally:
            await self.finish_side_work()

    async def accompany(self) -> None:
        await asyncio.gather(*self.side_work(), *([self._hold()] if self.ticket or self.ticket_pool else []))

    async def send_stop(self) -> None:
        self.memory = self.memory.but(stop_asked=True, ticket_lost=self.notes.ticket_lost)
        await self.stop()
        self.memory = self.memory.but(stop_accepted_at=utcnow())

    async def _start(self) -> Wait | None:
        async with self.turn_to_start():
            if self._withdrawn:
                return Wait(f"It is too late to start {self.label}", seconds=0)
            if pause := await self._record_on_ticket():
                return pause
            self.notes.start_sent, self._unsure_since = self.memory.name, utcnow()
            return await self.start()

    def _keep_to_ticket(self, state: JobState, now: datetime) -> Step | None:
        lost = self.memory.ticket_lost or self.notes.ticket_lost
        if state is JobState.RUNNING:
            if lost:
                return self._stop(f"the pool no longer counts its instances. {lost}", now)
            if (self.ticket or self.ticket_pool) and self.memory.recorded_on != fingerprint(self.held_ticket):
                return Act.calling(f"Recording {self.label} on its ticket", self._record_on_ticket)
        elif lost and self.memory.stop_asked and state is not JobState.STOPPING:
            # Even a job that succeeded fails the task: it ran on instances that the pool may have given to another.
            return Fail(LeaseLost(f"The ticket was lost while {self.label} ran. {lost}", retryable=False))
        return None

    def _decide_absent(self, sighting: Sighting[JobT], now: datetime) -> Step:
        memory, overdue = self.memory, self.terms.overdue(now)
        lost = self.notes.ticket_lost
        # A start with no reply may yet land. With unique names it can be sent again, but not be given up on.
        sent_at = memory.started_at or memory.requested_at or (self._unsure_since if overdue or lost else None)
        if sent_at and now < sent_at + self.settle_time:
            return Wait(f"Waiting for {self.label} to become visible", seconds=2)
        if memory.started_at:
            return self._gone("it has vanished")
        if overdue:
            return Fail(self.timed_out(sighting))
        if lost:
            return Fail(LeaseLost(f"No job can be started on this ticket. {lost}", retryable=False))
        if not memory.reserved or (memory.inherited and self._has_moved()):
            return self._reserve()
        if memory.inherited and not memory.found_free:
            return Remember(f"No earlier try started {self.label}", memory.but(found_free=True))
        intent = None if self.unique_names else memory.but(requested_at=now)
        return Act.calling(f"Starting {self.label}", self.send_start, intent=intent)

    def _has_moved(self) -> bool:
        fresh = self.fresh_memory(self.memory.generation)
        return (fresh.name, fresh.place) != (self.memory.name, self.memory.place)

    def _reserve(self) -> Step:
        fresh = self.fresh_memory(self.memory.generation)
        if self._has_moved():
            return Remember(f"Nothing was started as {self.label}", fresh)
        return Remember(f"Reserved the name of {self.label}", self.memory.but(reserved=True, inherited=None))

    def _decide_inherited(self, sighting: Sighting[JobT], now: datetime) -> Step:
        """Decide about a job that this try did not start."""
        memory, state = self.memory, sighting.state
        cleared = memory.inherited is not Restart.RETRY
        outdated = cleared and sighting.request_hash != self.request_hash
        # A success that was already reported, or that predates the task's stored state, is not this run's.
        spent = memory.inherited is Restart.CLEAR_AFTER_SUCCESS or not memory.reserved
        # This try's start lost its reply. The job's failure is this try's to report, not a reason for another job.
        own = memory.found_free and sighting.request_hash == self.request_hash
        if state is JobState.STOPPING and not own:
            return Wait(f"Waiting for the earlier {self.label} to stop")
        if state is JobState.RUNNING and outdated:
            return self._stop("the request has changed", now)
        if not own and (state is JobState.FAILED or (state is JobState.SUCCEEDED and (outdated or spent))):
            return self.next_generation(f"The earlier {self.label} has ended; a new one takes its place")
        adopted = memory.but(reserved=True, inherited=None, started_at=memory.started_at or now, stop_asked=False)
        if state is JobState.SUCCEEDED and cleared and not own:
            when = f" on {memory.started_at:%Y-%m-%d}" if memory.started_at else ""
            why = f"an earlier try started it{when} and did not see it succeed. To run it anew, clear the task again"
            return Remember(f"Adopted {self.label}: {why}", adopted)
        return Remember(f"Adopted {self.label}", adopted)

    def _gone(self, why: str) -> Step:
        if self.memory.started_at and not self.memory.inherited:
            return Fail(WorkFailed(f"Lost {self.label} before its outcome was known: {why}"))
        return self.next_generation(f"Passing over {self.label}: {why}")

    def _stop(self, why: str, now: datetime) -> Step:
        if (accepted_at := self.memory.stop_accepted_at) and now < accepted_at + _RESEND_STOP_AFTER:
            return Wait(f"Waiting for {self.label} to stop")
        return Act.calling(f"Stopping {self.label}: {why}", self.send_stop)

    def _forget_request(self) -> None:
        self.memory = self.memory.but(requested_at=None)

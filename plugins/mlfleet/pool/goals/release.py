"""The goal of giving a ticket back."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import Field, PrivateAttr

from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Memory, Notes, Step, Wait
from mlfleet.core.registry import systems
from mlfleet.pool import logs
from mlfleet.pool.model import Ending, Reason, Status, Ticket
from mlfleet.pool.store import tickets
from mlfleet.pool.store.pool import pool_at
from mlfleet.pool.store.tickets import Ended, Location

_NOT_SUCCESS = ("failed", "upstream_failed", "skipped")


class ReleaseMemory(Memory):
    #: The ticket's job, for its log: a pass may end the ticket while this task waits.
    job: JobRef | None = None
    stopped: bool = False


class ReleaseNotes(Notes):
    #: The holder's count of starts when its job was told to stop.
    stopped: int | None = None


@dataclass(frozen=True)
class ReleaseSnapshot:
    location: Location | None = None
    job_is_live: bool = False
    ended: Ended | None = None
    #: How the ticket was taken away before work that is to be called completed had ended.
    cut_short: str | None = None


class ReleaseGoal(Goal[ReleaseSnapshot]):
    memory: ReleaseMemory = ReleaseMemory()
    notes: ReleaseNotes = Field(default_factory=ReleaseNotes)
    ticket: Ticket | None = None
    #: None leaves it to how the ``upstream`` tasks and the job ended.
    status: Status | None = None
    upstream: list[str] = Field(default_factory=list)
    report: str | None = None

    _seen: ReleaseSnapshot = PrivateAttr(default=ReleaseSnapshot())

    async def observe(self) -> ReleaseSnapshot:
        if self.ticket and not self._seen.ended:
            location = await tickets.locate(self.ticket)
            live = location.holder is not None and await pool_at(location.ticket).job_is_live(
                location.holder, location.view.now
            )
            self._seen = ReleaseSnapshot(location, live)
        return self._seen

    def decide(self, snapshot: ReleaseSnapshot, now: datetime) -> Step:
        if self.ticket is None or snapshot.location is None:
            return Done("There is no ticket to release", {"ticket": None, "status": None, "released": False})
        name, holder = self.ticket.name, snapshot.location.holder
        if snapshot.cut_short:
            message = (
                f"Ticket {name} was taken away ({snapshot.cut_short}) before this release, so its work may have run "
                "over the pool's limit. To keep a ticket, move it to running before the work or give a longer lease"
            )
            return Fail(WorkFailed(message, retryable=False))
        if snapshot.ended:
            result = {"ticket": name, "status": snapshot.ended.status, "released": True}
            return Done(f"Ticket {name} holds nothing now ({snapshot.ended.status or 'never granted'})", result)
        memory = self.memory.but(job=holder.job) if holder else self.memory
        if not (snapshot.job_is_live and holder and holder.job):
            # An intent keeps this on a worker, where the report's file is.
            return Act(f"Releasing ticket {name}", snapshot, memory)
        if self.notes.stopped != holder.starts:
            return Act(f"Stopping job {holder.job.name}, which is on ticket {name}", snapshot, memory.but(stopped=True))
        if self.terms.overdue(now):
            return Fail(TimedOut(f"Job {holder.job.name} has not ended; the pool frees ticket {name} once it has"))
        return Wait(f"Waiting for job {holder.job.name} to end before its instances are freed")

    async def act(self, action: Any) -> Wait | None:
        seen: ReleaseSnapshot = action
        assert seen.location
        ticket, view = seen.location.ticket, seen.location.view
        pool, status = pool_at(ticket), await self._status()
        attached = partial(logs.of_job, ticket.aws, self.memory.job, self.report)
        if seen.location.gone:
            keys = await pool.mirror.keys(ticket.name)
            ended = Ended(
                status=await pool.mirror.advance(ticket.entry, status, keys=keys, logs=await attached())
                if keys
                else None
            )
        else:
            ending = Ending(reason=Reason.RELEASED, status=status)
            ended = await tickets.end_entry(
                pool, ticket.entry, view, ending, job_is_live=seen.job_is_live, logs=attached
            )
        if ended.done:
            overruled = status is Status.COMPLETED and ended.status is Status.RUNTIME_ERROR
            cut_short = await pool.mirror.why_cut_short(ticket.entry) if overruled else None
            self._seen = ReleaseSnapshot(seen.location, ended=ended, cut_short=cut_short)
        elif ended.job and seen.location.holder and not await self._may_yet_appear(ended.job):
            self.notes.stopped = seen.location.holder.starts
        elif ended.job:
            return Wait(f"Waiting in case job {ended.job.name} is still being created")
        return None

    async def cancel(self) -> None:
        if self.ticket:
            await tickets.end(self.ticket, Ending(reason=Reason.RELEASED, status=self.status or Status.RUNTIME_ERROR))

    async def wrap_up(self) -> None:
        if self._seen.ended and self._seen.location:
            await pool_at(self._seen.location.ticket).grant_to_old_requesters()

    async def _may_yet_appear(self, job: JobRef) -> bool:
        return await systems.job_kind(job).is_live(job) is None

    async def _status(self) -> Status:
        if self.status:
            return self.status
        failed = self.memory.stopped or (self.upstream and await self._upstream_failed())
        return Status.RUNTIME_ERROR if failed else Status.COMPLETED

    async def _upstream_failed(self) -> bool:
        from mlfleet.core.airflow import runtime  # Late: the rest of this goal runs without Airflow.

        owner = self.terms.owner
        try:
            states = await runtime.task_states(owner.dag_id, owner.run_id, self.upstream)
        except Exception as error:
            task_log.warning(
                "Cannot tell how the upstream tasks ended, so the ticket is not called completed: %r", error
            )
            return True
        if owner.map_index >= 0:
            own = {key for task in self.upstream for key in (task, f"{task}_{owner.map_index}")}
            states = {key: state for key, state in states.items() if key in own}
        return any(state in _NOT_SUCCESS for state in states.values())

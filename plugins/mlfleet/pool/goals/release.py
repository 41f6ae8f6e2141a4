"""The goal of giving a ticket back."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from functools import partial

from pydantic import Field, PrivateAttr

from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.steps import Act, Acted, Done, Fail, Memory, Notes, Step, Wait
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
    location: Location
    job_is_live: bool


class ReleaseGoal(Goal[ReleaseSnapshot | None]):
    memory: ReleaseMemory = ReleaseMemory()
    notes: ReleaseNotes = Field(default_factory=ReleaseNotes)
    ticket: Ticket | None = None
    #: None leaves it to how the ``upstream`` tasks and the job ended.
    status: Status | None = None
    upstream: list[str] = Field(default_factory=list)
    report: str | None = None

    #: The ticket as it was released, after any exchanges.
    _released: Ticket | None = PrivateAttr(default=None)

    async def observe(self) -> ReleaseSnapshot | None:
        if self.ticket is None:
            return None
        location = await tickets.locate(self.ticket)
        pool, holder = pool_at(location.ticket), location.holder
        return ReleaseSnapshot(location, holder is not None and await pool.job_is_live(holder, location.view.now))

    def decide(self, snapshot: ReleaseSnapshot | None, now: datetime) -> Step:
        if self.ticket is None or snapshot is None:
            return Done("There is no ticket to release", {"ticket": None, "status": None, "released": False})
        name, holder = self.ticket.name, snapshot.location.holder
        memory = self.memory.but(job=holder.job) if holder else self.memory
        if not (snapshot.job_is_live and holder and holder.job):
            # An intent keeps this on a worker, where the report's file is.
            return Act.calling(f"Releasing ticket {name}", self._release, name, snapshot, intent=memory)
        if self.notes.stopped != holder.starts:
            reason = f"Stopping job {holder.job.name}, which is on ticket {name}"
            return Act.calling(reason, self._release, name, snapshot, intent=memory.but(stopped=True))
        if self.terms.overdue(now):
            return Fail(TimedOut(f"Job {holder.job.name} has not ended; the pool frees ticket {name} once it has"))
        return Wait(f"Waiting for job {holder.job.name} to end before its instances are freed")

    async def _release(self, name: str, seen: ReleaseSnapshot) -> Acted:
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
        if ended.job and await systems.job_kind(ended.job).is_live(ended.job) is None:
            return Wait(f"Waiting in case job {ended.job.name} is still being created")
        if ended.job and seen.location.holder:
            self.notes.stopped = seen.location.holder.starts
        if not ended.done:
            return None
        self._released, overruled = ticket, status is Status.COMPLETED and ended.status is Status.RUNTIME_ERROR
        if overruled and (how := await pool.mirror.why_cut_short(ticket.entry)):
            message = (
                f"Ticket {name} was taken away ({how}) before this release, so its work may have run "
                "over the pool's limit. To keep a ticket, move it to running before the work or give a longer lease"
            )
            return Fail(WorkFailed(message, retryable=False))
        result = {"ticket": name, "status": ended.status, "released": True}
        return Done(f"Ticket {name} holds nothing now ({ended.status or 'never granted'})", result)

    async def cancel(self) -> None:
        if self.ticket:
            await tickets.end(self.ticket, Ending(reason=Reason.RELEASED, status=self.status or Status.RUNTIME_ERROR))

    async def wrap_up(self) -> None:
        if self._released:
            await pool_at(self._released).grant_to_old_requesters()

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

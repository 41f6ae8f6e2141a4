"""Goals about a job that is known by its id, whoever submitted it."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import Field

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TimedOut, WrongRequest
from mlfleet.core.jobs.goal import JobState
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Act, Done, Fail, Notes, Step, Wait
from mlfleet.slurm.controller import DEFAULT_CONN_ID
from mlfleet.slurm.jobs.following import Following
from mlfleet.slurm.jobs.hook import Sought, connect_queue, watch
from mlfleet.slurm.jobs.model import UNKNOWN, JobRecord
from mlfleet.slurm.jobs.output import OutputTail
from mlfleet.slurm.jobs.status import Cause, JobStatus

_CANCEL = "cancel"


class AwaitNotes(Notes):
    following: Following = Field(default_factory=Following)
    first_seen: JobRecord | None = None
    cancelling: bool = False


class AwaitSlurmJob(Goal[JobStatus]):
    notes: AwaitNotes = Field(default_factory=AwaitNotes)
    job_id: int
    conn_id: str = DEFAULT_CONN_ID
    cancel_on_timeout: bool = False
    print_log: bool = True

    async def observe(self) -> JobStatus:
        notes, records = self.notes, await _records(self.conn_id, self.job_id)
        known = notes.first_seen = notes.first_seen or next(iter(records), None)
        known = known or JobRecord(job_id=self.job_id, state=UNKNOWN)
        same = [record for record in records if record.is_same_job(known)]
        return await notes.following.status(await connect_queue(self.conn_id), known, same)

    def decide(self, snapshot: JobStatus, now: datetime) -> Step:
        if snapshot.state is JobState.SUCCEEDED:
            return Done(f"{snapshot.label} has completed", snapshot.result())
        if snapshot.state is JobState.FAILED and self.notes.cancelling:
            message = f"The deadline passed, so {snapshot.label} was cancelled"
            return Fail(TimedOut(message, details=snapshot.details(Cause.TIMEOUT)))
        if problem := snapshot.problem if snapshot.state is JobState.FAILED else snapshot.obstacle:
            return Fail(snapshot.error(problem, retryable=False))
        if snapshot.state is JobState.RUNNING and self.terms.overdue(now):
            if self.cancel_on_timeout:
                return Act(f"Cancelling {snapshot.label}: the deadline has passed", _CANCEL)
            return Fail(TimedOut(f"The deadline passed; {snapshot.label} is left {snapshot.progress}"))
        return Wait(f"{snapshot.label} is {snapshot.progress}")

    async def act(self, action: Any) -> None:
        self.notes.cancelling = True  # Noted first: the call may take effect and lose its reply.
        await (await connect_queue(self.conn_id)).cancel([self.job_id])

    async def cancel(self) -> None:
        if self.cancel_on_timeout and self.terms.overdue(utcnow()):
            await self.act(_CANCEL)

    async def accompany(self) -> None:
        if self.print_log:
            await OutputTail(self.conn_id, self.notes.following.cursors).follow(self.terms.poll_interval)

    async def wrap_up(self) -> None:
        if self.print_log:
            await OutputTail(self.conn_id, self.notes.following.cursors).drain()


class CancelSlurmJob(Goal[list[JobRecord]]):
    job_id: int
    conn_id: str = DEFAULT_CONN_ID

    async def observe(self) -> list[JobRecord]:
        return await _records(self.conn_id, self.job_id)

    def decide(self, snapshot: list[JobRecord], now: datetime) -> Step:
        label, live = f"Slurm job {self.job_id}", [record for record in snapshot if record.live]
        if not live:
            states = {record.state for record in snapshot}
            state = min(states, key=lambda each: (each != "CANCELLED", each == "COMPLETED", each), default=UNKNOWN)
            reason = f"{label} has ended: {state}" if states else f"{label} is not in Slurm's queue"
            return Done(reason, {"job_id": self.job_id, "state": state})
        if self.terms.overdue(now):
            return Fail(TimedOut(f"The deadline passed and {label} has still not ended"))
        if all(record.state == "COMPLETING" for record in live):
            return Wait(f"Waiting for {label} to end")
        return Act(f"Cancelling {label}", _CANCEL)

    async def act(self, action: Any) -> None:
        await (await connect_queue(self.conn_id)).cancel([self.job_id])


async def _records(conn_id: str, job_id: int) -> list[JobRecord]:
    records = await watch(conn_id, Sought(job_id))
    if records and (array_id := records[0].job_id) != job_id:
        raise WrongRequest(f"job_id: {job_id} is one element of the array {array_id}; give the array's id")
    return records

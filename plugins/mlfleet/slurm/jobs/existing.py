"""Goals about a job that is known by its id, whoever submitted it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from pydantic import Field

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.jobs.existing import AwaitJob, ExistingJob, ExistingMemory, StopJob
from mlfleet.core.jobs.state import JobState, Sighting
from mlfleet.core.reconcile.steps import Done, Fail, Notes, Step, Wait
from mlfleet.slurm.controller import DEFAULT_CONN_ID
from mlfleet.slurm.jobs.following import Following
from mlfleet.slurm.jobs.hook import Sought, connect_queue, watch
from mlfleet.slurm.jobs.model import UNKNOWN, JobRecord, index_ranges
from mlfleet.slurm.jobs.output import OutputTail
from mlfleet.slurm.jobs.status import Cause, JobStatus, Problem

#: Slurm's default MinJobAge. No element of an array that is younger can have been forgotten.
_REMEMBERED = timedelta(minutes=5)
_MAY_HAVE_LOST = Problem(
    cause=Cause.UNKNOWN,
    text="may have had elements that Slurm has forgotten, and no accounting says how they ended. It may have "
    "succeeded. Start the sensor within five minutes of the submission, and do not give it mode='reschedule'",
)


class _ExistingSlurmJob(ExistingJob[Any]):
    job_id: int
    conn_id: str = DEFAULT_CONN_ID

    @property
    def label(self) -> str:
        return f"Slurm job {self.job_id}"

    async def stop(self) -> None:
        await (await connect_queue(self.conn_id)).cancel([self.job_id])

    async def _records(self) -> list[JobRecord]:
        records = await watch(self.conn_id, Sought(self.job_id))
        if records and (array_id := records[0].job_id) != self.job_id:
            raise WrongRequest(f"job_id: {self.job_id} is one part of the job {array_id}; give that id")
        return records


class AwaitMemory(ExistingMemory):
    #: Slurm reuses ids, so only records of the job that was first seen count.
    first_seen: JobRecord | None = None
    #: How many elements its array had then, and whether Slurm may already have forgotten others.
    elements: int = 0
    came_late: bool = False


class AwaitNotes(Notes):
    following: Following = Field(default_factory=Following)


class AwaitSlurmJob(_ExistingSlurmJob, AwaitJob[JobStatus]):
    memory: AwaitMemory = AwaitMemory()
    notes: AwaitNotes = Field(default_factory=AwaitNotes)
    print_log: bool = True

    async def observe(self) -> Sighting[JobStatus]:
        records, known = await self._records(), self.memory.first_seen
        if known is None or known.job_id != self.job_id:  # In reschedule mode a template may name another by now.
            known, elements = next(iter(records), None), sum(record.count for record in records if record.index)
            self.memory = self.memory.but(first_seen=known, elements=elements, came_late=_came_late(records))
        known = known or JobRecord(job_id=self.job_id, state=UNKNOWN)
        same = [record for record in records if record.is_same_job(known)]
        status = await self.notes.following.status(await connect_queue(self.conn_id), known, same)
        return Sighting(status.state, job=status)

    def judge(self, sighting: Sighting[JobStatus], now: datetime) -> Step:
        job = sighting.job
        assert job
        if job.state is JobState.SUCCEEDED:
            if sum(job.elements.values()) < self.memory.elements or (self.memory.came_late and not job.recovered_from):
                return Fail(job.error(_MAY_HAVE_LOST, retryable=False))
            return Done(f"{job.label} has completed", job.result())
        if problem := job.problem if job.state is JobState.FAILED else job.obstacle:
            return Fail(job.error(problem, retryable=False))
        return Wait(f"{job.label} is {job.progress}")

    async def accompany(self) -> None:
        if self.print_log:
            await OutputTail(self.conn_id, self.notes.following.cursors).follow(self.terms.poll_interval)

    async def wrap_up(self) -> None:
        if self.print_log:
            await OutputTail(self.conn_id, self.notes.following.cursors).drain()


def _came_late(records: Sequence[JobRecord]) -> bool:
    """Say whether Slurm may have forgotten some of an array's elements, as a missing index below the highest shows."""
    indices = [part for record in records for part in index_ranges(record.index) or ()]
    if not indices or records[0].array_size or sum(map(len, indices)) >= max(part.stop for part in indices):
        return False
    return any(not record.submitted_at or utcnow() - record.submitted_at > _REMEMBERED for record in records)


class CancelSlurmJob(_ExistingSlurmJob, StopJob[str]):
    """A sighting's ``job`` is the state in which the job ended."""

    async def observe(self) -> Sighting[str]:
        records = await self._records()
        if live := {record.state for record in records if record.live}:
            state = JobState.STOPPING if live == {"COMPLETING"} else JobState.RUNNING
            return Sighting(state, f"Waiting for {self.label} to end")
        if not records:
            return Sighting(JobState.ABSENT, f"{self.label} is not in Slurm's queue", UNKNOWN)
        ending = min((record.state for record in records), key=lambda s: (s != "CANCELLED", s == "COMPLETED", s))
        state = JobState.SUCCEEDED if ending == "COMPLETED" else JobState.FAILED
        return Sighting(state, f"{self.label} has ended: {ending}", ending)

    def judge(self, sighting: Sighting[str], now: datetime) -> Step:
        return Done(sighting.status, {"job_id": self.job_id, "state": sighting.job})

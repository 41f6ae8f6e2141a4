"""Run one Slurm job exactly once.

sbatch can time out and create the job anyway, and Slurm has no idempotency key. So a job is submitted held, with a
token in its comment. Its id is stored, only that id is released, and any twin with the same token is cancelled.
"""

from __future__ import annotations

from collections.abc import Awaitable, Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import ClassVar

from pydantic import Field

from mlfleet.core import secrets
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TimedOut, TryAgain
from mlfleet.core.jobs.goal import JobGoal, JobMemory, JobNotes, JobState, Sighting
from mlfleet.core.reconcile.goal import Restart, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.slurm.controller import DEFAULT_CONN_ID, Refused
from mlfleet.slurm.jobs.expiry import expire_later
from mlfleet.slurm.jobs.following import Following
from mlfleet.slurm.jobs.hook import QueueReader, Sought, connect_queue, watch
from mlfleet.slurm.jobs.model import REVOKED, UNKNOWN, JobRecord, token
from mlfleet.slurm.jobs.output import OutputTail
from mlfleet.slurm.jobs.queue import JobQueue
from mlfleet.slurm.jobs.refusals import UNSPECIFIED, NotNow, TurnedAway, refused_job
from mlfleet.slurm.jobs.request import JobRequest
from mlfleet.slurm.jobs.status import OWN_CAUSES, Cause, JobStatus, Problem
from mlfleet.slurm.jobs.submission import prepare


class SlurmJobMemory(JobMemory):
    #: The one job that may be released, as it was first seen.
    job: JobRecord | None = None
    #: How many submissions may have made a job with this token.
    submissions: int = 0
    #: Slurm's latest "not now" in this try.
    turned_away: TurnedAway | None = None
    #: From now on a hold is a person's doing, and is left alone.
    released: bool = False
    #: It has been seen running, so neither ``queue_timeout`` nor an earlier stockout counts any more.
    began: bool = False
    #: Why the task cancelled it.
    given_up: Problem | None = None
    #: Kept, since Slurm forgets a job within minutes and a retry must know whether it failed.
    ending: JobStatus | None = None


class SlurmJobNotes(JobNotes):
    following: Following = Field(default_factory=Following)
    #: The id that this try has found to be the only job with its token.
    alone: int = 0


@dataclass(frozen=True)
class FoundJob:
    status: JobStatus
    #: The other live jobs with the token.
    twins: tuple[int, ...] = ()
    #: The controller's own record, unless it has forgotten the job.
    seen: JobRecord | None = None


class SlurmJobGoal(JobGoal[FoundJob]):
    unique_names: ClassVar = False
    #: Short, since a second submission only makes a twin that never runs.
    settle_time: ClassVar = timedelta(seconds=5)
    noun: ClassVar = "Slurm job"

    memory: SlurmJobMemory = SlurmJobMemory()
    notes: SlurmJobNotes = Field(default_factory=SlurmJobNotes)
    conn_id: str = DEFAULT_CONN_ID
    request: JobRequest = JobRequest()
    queue_timeout: float | None = None
    print_log: bool = True
    retry_failed_workload: bool = True

    @property
    def label(self) -> str:
        return f"{self.noun} {self.memory.job.job_id if self.memory.job else self.memory.name}"

    def fresh_memory(self, generation: int) -> SlurmJobMemory:
        name = token(self.terms.owner, generation)
        return SlurmJobMemory(generation=generation, name=name, place={"conn_id": self.conn_id})

    def begin(self, restart: Restart | None) -> JobMemory:
        return super().begin(restart).but(turned_away=None)

    async def observe(self) -> Sighting[FoundJob]:
        memory = self.memory
        if memory.ending:
            self.notes.following.note(memory.ending, [])
            return self._sighting(FoundJob(memory.ending), memory.job)
        sought = self._sought()
        records = self._ours(await watch(self.place_conn_id, sought))
        if not (known := memory.job or self._choose(records)):
            return Sighting(JobState.ABSENT)
        own = [record for record in records if record.job_id == known.job_id]
        twins = tuple(sorted({record.job_id for record in records if record.live} - {known.job_id}))
        if memory.submissions <= 1 and not twins:
            self.notes.alone = known.job_id
        status = await self.notes.following.status(await connect_queue(self.place_conn_id), known, own)
        return self._sighting(FoundJob(status, twins, own[0] if own else None), known)

    def next_step(self, sighting: Sighting[FoundJob], now: datetime) -> Step:
        if sighting.job and (step := self._keep_track(sighting.job, now)):
            return step
        step = super().next_step(sighting, now)
        if self.is_start(step) and step.intent:
            counted = step.intent.but(submissions=self.memory.submissions + 1)
            return self._hold_back(now) or replace(step, intent=counted)
        return step

    def judge(self, sighting: Sighting[FoundJob], now: datetime) -> Step:
        assert sighting.job
        memory, status = self.memory, sighting.job.status
        if sighting.state is JobState.SUCCEEDED:
            source = f", as {status.recovered_from} shows" if status.recovered_from else ""
            return Done(f"{self.label} has completed{source}", status.result())
        if sighting.state is JobState.FAILED:
            return Fail(self.failure(status))
        if memory.given_up:
            if status.record.state == REVOKED and memory.stop_accepted_at:  # This record will never show the end.
                return Fail(status.error(memory.given_up, retryable=False))
            return self._stop(f"it {memory.given_up.text}", now)
        if not memory.released:
            if status.record.held:
                return Act.calling(f"Releasing {self.label}", self._release, status.record.job_id)
            return Remember(f"{self.label} is in the queue", memory.but(released=True))
        return self._judge_live(status, now)

    def failure(self, status: JobStatus) -> FleetError:
        problem = status.problem
        if self.memory.given_up and problem.cause in (Cause.CANCELLED, Cause.UNKNOWN):
            problem = self.memory.given_up
        elif status.record.state == UNKNOWN:
            text = f"{problem.text}, so it is not run again. Check {status.record.output_path}, and clear the task"
            return status.error(Problem(cause=problem.cause, text=text), retryable=False)
        # What a person has cancelled is not started again behind their back.
        hopeless = problem.cause in (Cause.REQUEST, Cause.CANCELLED)
        return status.error(
            problem, retryable=not hopeless and (self.retry_failed_workload or problem.cause not in OWN_CAUSES)
        )

    def timed_out(self, sighting: Sighting[FoundJob]) -> FleetError:
        if not sighting.job:
            error, away = super().timed_out(sighting), self.memory.turned_away
            return TimedOut(f"{error}: {away.text}", details={"cause": away.cause.value}) if away else error
        status = sighting.job.status
        cause = Cause.CAPACITY if status.stocked_out and not self.memory.began else Cause.TIMEOUT
        return TimedOut(f"{super().timed_out(sighting)}{status.remark}", details=status.details(cause))

    async def start(self) -> Wait | None:
        queue = await connect_queue(self.place_conn_id)
        jobs_dir = await queue.jobs_dir()
        await self._tidy(queue, jobs_dir)
        submission = prepare(await self.stage(queue, jobs_dir), self.memory.name, self.owner_tags, jobs_dir)
        try:
            job_id = await queue.submit_held(submission)
        except NotNow as error:
            before, pause = self.memory.turned_away, self.terms.poll_interval
            away = TurnedAway.after(error, before, utcnow(), pause=pause, limit=self.queue_timeout)
            self.memory = self.memory.but(turned_away=away)
            return Wait(f"Slurm takes no job just now: {error}", seconds=0)
        except Refused as error:
            raise refused_job(str(error)) from None
        self.memory = self.memory.but(job=submission.as_record(job_id, utcnow()))
        return None

    async def stage(self, queue: JobQueue, jobs_dir: str) -> JobRequest:
        """Put on the cluster whatever the job needs, and return what to submit. It may run more than once."""
        return self.request

    async def stop(self) -> None:
        memory = self.memory
        if memory.ending or not (memory.job or memory.submissions):
            return
        records = self._ours(await QueueReader(self.place_conn_id).read(self._sought()))
        if live := {record.job_id for record in records if record.live}:
            await self._cancel(sorted(live))
        if not records and not memory.job and memory.requested_at and utcnow() < memory.requested_at + self.settle_time:
            raise TryAgain(f"{self.label} may have been submitted, but is not visible yet")

    def side_work(self) -> list[Awaitable[None]]:
        return [self._tail().follow(self.terms.poll_interval)] if self.print_log else []

    async def finish_side_work(self) -> None:
        if self.print_log and self.memory.ending:
            await self._tail().drain()

    def _keep_track(self, found: FoundJob, now: datetime) -> Step | None:
        """Store what must outlast Slurm's short memory, before the rules for any job apply."""
        memory, status = self.memory, found.status
        if memory.job is None:
            started_at = memory.started_at or (now if memory.reserved else None)
            return Remember(f"Found {status.label} by its token", memory.but(job=found.seen, started_at=started_at))
        if found.twins:
            reason = f"Cancelling Slurm job {', '.join(map(str, found.twins))}: {self.label} does the same work"
            return Act.calling(reason, self._cancel, found.twins)
        if not status.record.live and memory.ending is None:
            return Remember(f"{self.label} has ended: {status.record.state}", memory.but(ending=status))
        # A retry replaces only work that failed. Running this again takes a person's clear.
        unknown = status.record.state == UNKNOWN and not memory.stop_asked
        return Fail(self.failure(status)) if unknown and memory.inherited is Restart.RETRY else None

    async def _tidy(self, queue: JobQueue, jobs_dir: str) -> None:
        # A job's files expire only if the task's log gets all of its output. Otherwise they are the only copy.
        if self.print_log and not self.detached and not self.request.array_size:
            try:
                await expire_later(queue, jobs_dir, self.terms.owner.installation, self.memory.name)
            except FleetError as error:
                task_log.warning("Old jobs' files stay until a later job removes them: %s", error)

    def _hold_back(self, now: datetime) -> Step | None:
        """Wait between submissions. Each one needs a worker, and the wait does not."""
        if not (away := self.memory.turned_away):
            return None
        if away.give_up_at and now >= away.give_up_at:
            return Fail(away.error(now))
        left = (min(away.resend_at, away.give_up_at or away.resend_at) - now).total_seconds()
        return Wait(f"Slurm takes no job just now: {away.text}", seconds=left) if left > 0 else None

    def _judge_live(self, status: JobStatus, now: datetime) -> Step:
        memory = self.memory
        problem = status.obstacle
        # Storing costs a deferred task a trip through a worker, so it is done only where it will matter.
        if not memory.began and status.has_begun and (self.queue_timeout or status.stocked_out):
            return Remember(f"{self.label} has begun", memory.but(began=True))
        waited = (now - (memory.turned_away.since if memory.turned_away else memory.started_at or now)).total_seconds()
        if self.queue_timeout and not memory.began and waited >= self.queue_timeout:
            text = f"did not begin within {self.queue_timeout:g} s: it was {status.progress}"
            problem = problem or Problem(cause=Cause.CAPACITY, text=text)
        if problem:
            return Remember(f"{self.label} {problem.text}", memory.but(given_up=problem))
        if self.detached and not status.fits_no_nodes:
            return Done(f"{self.label} is {status.progress}; not waiting for it", status.result())
        return Wait(f"{self.label} is {status.progress}")

    async def _cancel(self, job_ids: Collection[int]) -> None:
        await (await connect_queue(self.place_conn_id)).cancel(job_ids)

    async def _release(self, job_id: int) -> None:
        queue = await connect_queue(self.place_conn_id)
        try:
            await queue.release(job_id)
        except (Refused, TryAgain) as error:
            if isinstance(error, TryAgain) and UNSPECIFIED not in str(error):  # A submit plugin sees updates too.
                raise
            if any(record.held for record in await queue.read(job_id)):
                self.memory = self.memory.but(
                    given_up=Problem(cause=Cause.REQUEST, text=f"cannot be released: {error}")
                )
                return
        self.memory = self.memory.but(released=True)

    def _sought(self) -> Sought:
        job_id = self.memory.job.job_id if self.memory.job else 0
        return Sought(job_id, self.memory.name, alone=bool(job_id) and self.notes.alone == job_id)

    def _ours(self, records: list[JobRecord]) -> list[JobRecord]:
        known, name = self.memory.job, self.memory.name
        return [record for record in records if record.token == name or (known and record.is_same_job(known))]

    def _choose(self, records: list[JobRecord]) -> JobRecord | None:
        """Pick among jobs whose ids were never stored: one that has run, else a live one, and then the first."""

        def rank(record: JobRecord) -> tuple[bool, bool, bool, int]:
            tags = record.owner_tags
            outdated = not tags or tags.request_hash != self.request_hash
            return record.held or not (record.live or record.nodes), not record.live, outdated, record.job_id

        return min(records, key=rank, default=None)

    def _sighting(self, found: FoundJob, known: JobRecord | None) -> Sighting[FoundJob]:
        tags = known.owner_tags if known else None
        return Sighting(found.status.state, found.status.record.state, found, tags.request_hash if tags else None)

    def _tail(self) -> OutputTail:
        found = secrets.find([self.request.environment, self.request.options])
        return OutputTail(self.place_conn_id, self.notes.following.cursors, found)

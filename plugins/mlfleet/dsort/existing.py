"""Goals about a job that is known by its id, whoever started it."""

from __future__ import annotations

from datetime import datetime

from pydantic import Field

from mlfleet.core.errors import WorkFailed
from mlfleet.core.jobs.existing import AwaitJob, ExistingJob, StopJob
from mlfleet.core.jobs.state import JobState, Sighting
from mlfleet.core.reconcile.steps import Done, Fail, Step
from mlfleet.dsort.hook import DEFAULT_CONN_ID, AIStoreHook
from mlfleet.dsort.model import DsortJob
from mlfleet.dsort.progress import ProgressNotes, log_progress, verdict
from mlfleet.dsort.watch import watch


class _ExistingDsortJob(ExistingJob[DsortJob]):
    notes: ProgressNotes = Field(default_factory=ProgressNotes)
    job_id: str
    conn_id: str = DEFAULT_CONN_ID

    @property
    def label(self) -> str:
        return f"dSort job {self.job_id}"

    async def stop(self) -> None:
        await AIStoreHook(self.conn_id).abort_job(self.job_id)

    def _sighting(self, job: DsortJob | None) -> Sighting[DsortJob]:
        if job is None:
            return Sighting(JobState.ABSENT)
        state = JobState.RUNNING if job.running else JobState.FAILED if job.aborted else JobState.SUCCEEDED
        return Sighting(state, f"{self.label} is {job.status}", job)

    def _unknown(self, now: datetime) -> Step:
        return self.may_yet_appear(now) or Fail(
            WorkFailed(
                f"Connection {self.conn_id!r} knows no {self.label}. Check the id; AIStore forgets "
                "a job a day or two after it ends, and a running one when its targets restart"
            )
        )


class AwaitDsortJob(_ExistingDsortJob, AwaitJob[DsortJob]):
    verbose: bool = True

    async def observe(self) -> Sighting[DsortJob]:
        job = await watch(self.conn_id, self.job_id)
        if self.verbose:
            log_progress(job, self.notes)
        return self._sighting(job)

    def judge(self, sighting: Sighting[DsortJob], now: datetime) -> Step:
        return verdict(sighting.job, verbose=self.verbose) if sighting.job else self._unknown(now)


class StopDsortJob(_ExistingDsortJob, StopJob[DsortJob]):
    async def observe(self) -> Sighting[DsortJob]:
        if not self.memory.stop_answered:
            # A read fails while any target is away, which is just when a job hangs. So the abort goes first.
            return Sighting(JobState.RUNNING)
        return self._sighting(await AIStoreHook(self.conn_id).get_job(self.job_id))

    def judge(self, sighting: Sighting[DsortJob], now: datetime) -> Step:
        if (job := sighting.job) is None:
            return self._unknown(now)
        return Done(f"{self.label} has ended: {job.status}", {"job_id": self.job_id, "status": job.status})

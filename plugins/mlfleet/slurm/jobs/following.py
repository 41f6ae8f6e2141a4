"""What a task has seen of the job that it is following."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from mlfleet.core.clock import utcnow
from mlfleet.core.reconcile.goal import task_log
from mlfleet.slurm.jobs.model import JobRecord
from mlfleet.slurm.jobs.output import Cursor, note_files
from mlfleet.slurm.jobs.queue import JobQueue
from mlfleet.slurm.jobs.status import JobStatus
from mlfleet.slurm.jobs.tracking import Tally, track

#: How long dynamic nodes have to join a partition that is too small for a job.
NODES_GRACE = timedelta(minutes=10)


class Following(BaseModel):
    """It is part of a goal's notes, and starts afresh with each job."""

    job_id: int = 0
    tally: Tally = Field(default_factory=Tally)
    cursors: dict[str, Cursor] = {}
    restarts: int = 0
    #: Since when it has fitted no nodes. If this is lost, the grace only starts again.
    unfit_since: datetime | None = None

    async def status(self, queue: JobQueue, known: JobRecord, records: Sequence[JobRecord]) -> JobStatus:
        if self.job_id != known.job_id:
            self.job_id, self.tally, self.restarts, self.unfit_since = known.job_id, Tally(), 0, None
            self.cursors.clear()  # In place, since the running ``OutputTail`` holds this dict.
        status = await track(queue, known, records, self.tally)
        self.note(status, records)
        self.unfit_since = (self.unfit_since or utcnow()) if status.fits_no_nodes else None
        status.out_of_grace = self.unfit_since is not None and utcnow() - self.unfit_since >= NODES_GRACE
        return status

    def note(self, status: JobStatus, records: Sequence[JobRecord]) -> None:
        note_files(self.cursors, [status.record, *records])
        if status.record.live and status.record.restarts > self.restarts:
            self.restarts = status.record.restarts
            task_log.warning("%s was requeued, so its script starts over%s", status.label, status.remark)

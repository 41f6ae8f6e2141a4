"""Goals about a job that is known by its id, whoever started it."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import Field

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Act, Done, Fail, Step, Wait
from mlfleet.dsort.hook import DEFAULT_CONN_ID, AIStoreHook
from mlfleet.dsort.model import DsortJob
from mlfleet.dsort.progress import ProgressNotes, log_progress, verdict
from mlfleet.dsort.reshard import ReshardGoal
from mlfleet.dsort.watch import watch


class ExistingJobNotes(ProgressNotes):
    #: This task has sent an abort, and whether the cluster answered it.
    aborting: bool = False
    answered: bool = False


class _ExistingJob(Goal[DsortJob | None]):
    notes: ExistingJobNotes = Field(default_factory=ExistingJobNotes)
    job_id: str
    conn_id: str = DEFAULT_CONN_ID

    async def act(self, action: Any) -> None:
        self.notes.aborting = True  # Noted first: the abort may take effect and lose its reply.
        await AIStoreHook(self.conn_id).abort_job(self.job_id)

    def _abort(self, why: str) -> Act:
        return Act(f"Aborting dSort job {self.job_id}: {why}", "abort")

    def _unknown(self, now: datetime) -> Step:
        if now < self.terms.started_at + ReshardGoal.settle_time and not self.terms.overdue(now):
            return Wait(f"Waiting for dSort job {self.job_id} to become visible", seconds=2)
        return Fail(
            WorkFailed(
                f"Connection {self.conn_id!r} knows no dSort job {self.job_id}. Check the id; AIStore forgets "
                "a job a day or two after it ends, and a running one when its targets restart"
            )
        )


class AwaitGoal(_ExistingJob):
    abort_on_timeout: bool = False
    verbose: bool = True

    async def observe(self) -> DsortJob | None:
        job = await watch(self.conn_id, self.job_id)
        if self.verbose:
            log_progress(job, self.notes)
        return job

    def decide(self, snapshot: DsortJob | None, now: datetime) -> Step:
        if snapshot is None:
            return self._unknown(now)
        if snapshot.running and self.terms.overdue(now):
            if self.abort_on_timeout:
                return self._abort("the deadline has passed")
            return Fail(TimedOut(f"The deadline passed; dSort job {self.job_id} is left running"))
        if snapshot.aborted and self.notes.aborting:
            return Fail(TimedOut(f"The deadline passed, so dSort job {self.job_id} was aborted"))
        return verdict(snapshot, verbose=self.verbose)

    async def cancel(self) -> None:
        if self.abort_on_timeout and self.terms.overdue(utcnow()):
            await self.act("abort")


class AbortGoal(_ExistingJob):
    async def observe(self) -> DsortJob | None:
        # A read fails while any target is away, which is just when a job hangs. So the abort goes first.
        return await AIStoreHook(self.conn_id).get_job(self.job_id) if self.notes.answered else None

    def decide(self, snapshot: DsortJob | None, now: datetime) -> Step:
        if not self.notes.answered:
            return self._abort("this task asks for it")
        if snapshot is None:
            return self._unknown(now)
        if not snapshot.running:
            result = {"job_id": self.job_id, "status": snapshot.status}
            return Done(f"dSort job {self.job_id} has ended: {snapshot.status}", result)
        if self.terms.overdue(now):
            return Fail(TimedOut(f"The deadline passed and dSort job {self.job_id} has still not stopped"))
        return self._abort("this task asks for it")

    async def act(self, action: Any) -> None:
        await super().act(action)
        self.notes.answered = True

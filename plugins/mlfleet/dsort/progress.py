"""What the operator and the sensor say about a job, and what they make of its ending."""

from __future__ import annotations

from typing import Any

from mlfleet.core.errors import WorkFailed
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.reconcile.steps import Done, Fail, Notes, Wait
from mlfleet.dsort.model import DsortJob, Phase


class ProgressNotes(Notes):
    #: The counts that were last logged.
    progress: str = ""


def log_progress(job: DsortJob | None, notes: ProgressNotes) -> None:
    """Log the counts when they change. They stay out of the status, which costs a call to Airflow."""
    if job and job.running and job.phase > Phase.STARTING and notes.progress != job.progress:
        notes.progress = job.progress
        task_log.info("dSort job %s %s", job.id, job.progress)


def verdict(job: DsortJob, *, verbose: bool, output: dict[str, Any] | None = None) -> Wait | Done | Fail:
    if job.running:
        return Wait(f"dSort job {job.id} is {job.status if verbose else 'running'}")
    if job.failure:
        return Fail(WorkFailed(f"dSort job {job.id} {job.failure}", details=job.to_result()))
    summary = f"dSort job {job.id} read {job.shards_read} shards and wrote {job.shards_written}"
    warnings = f", with warnings: {'; '.join(job.warnings)}" if job.warnings else ""
    return Done(summary + warnings, job.to_result() | (output or {}))

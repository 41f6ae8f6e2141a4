"""How the goals and task state that a release stored map to today's. Nothing is ever written in an old form.

A field that is merely new needs no entry, only a default. ``tests/compatibility`` has a sample of each stored goal.

Four old forms can be read only with a system's own settings or request, which ``core`` does not know:
``Health.failed_starts`` in ``jenkins/logbook.py``, ``exact_hash`` in ``sagemaker/goal.py``, ``report_only`` in
``janitor/goal.py``, and machines with no stamp in ``slurm/ownership.py``.
"""

from __future__ import annotations

import json
from typing import Any

from mlfleet.core.clock import utcnow

#: Each stored import path that has moved, with the present one.
MOVED_GOALS = {
    "mlfleet.dsort.existing.AwaitGoal": "mlfleet.dsort.existing.AwaitDsortJob",
    "mlfleet.dsort.existing.AbortGoal": "mlfleet.dsort.existing.StopDsortJob",
    "mlfleet.sagemaker.existing.WatchGoal": "mlfleet.sagemaker.existing.AwaitTrainingJob",
    "mlfleet.sagemaker.existing.StopGoal": "mlfleet.sagemaker.existing.StopTrainingJob",
    "mlfleet.pool.acquire.AcquireGoal": "mlfleet.pool.goals.acquire.AcquireGoal",
    "mlfleet.pool.release.ReleaseGoal": "mlfleet.pool.goals.release.ReleaseGoal",
    "mlfleet.pool.goals.SetLimitGoal": "mlfleet.pool.goals.update.SetLimitGoal",
    "mlfleet.pool.goals.UpdateGoal": "mlfleet.pool.goals.update.UpdateGoal",
    "mlfleet.pool.goals.WatchGoal": "mlfleet.pool.goals.watch.WatchGoal",
    "mlfleet.slurm.suspend.SuspendGoal": "mlfleet.slurm.suspend.goal.SuspendGoal",
    "mlfleet.slurm.sync.SyncGoal": "mlfleet.slurm.sync.goal.SyncGoal",
    "mlfleet.testjobs.supersede.SupersedeGoal": "mlfleet.testjobs.run.supersede.SupersedeGoal",
}

#: For a goal's present path, each stored field that has moved, with its present place.
MOVED_FIELDS: dict[str, dict[str, str]] = {
    "mlfleet.dsort.existing.AwaitDsortJob": {
        "abort_on_timeout": "stop_on_timeout",
        "notes.aborting": "memory.stop_asked",
        "notes.answered": "memory.stop_answered",
    },
    "mlfleet.dsort.existing.StopDsortJob": {
        "notes.aborting": "memory.stop_asked",
        "notes.answered": "memory.stop_answered",
    },
    "mlfleet.pool.goals.acquire.AcquireGoal": {"notes.sent": "memory.sent", "notes.timed_out": "memory.timed_out"},
    "mlfleet.sagemaker.existing.StopTrainingJob": {"notes.sent": "memory.stop_answered"},
    "mlfleet.slurm.jobs.existing.AwaitSlurmJob": {
        "cancel_on_timeout": "stop_on_timeout",
        "notes.cancelling": "memory.stop_asked",
        "notes.first_seen": "memory.first_seen",
    },
}


def migrate_goal(path: str, fields: dict[str, Any]) -> str:
    """Move a stored goal's fields to where they belong today, and return the goal's present path."""
    path = MOVED_GOALS.get(path, path)
    for stored, present in MOVED_FIELDS.get(path, {}).items():
        source, name = _locate(fields, stored)
        if name in source:
            target, new_name = _locate(fields, present)
            target[new_name] = source.pop(name)
    return path


def _locate(fields: dict[str, Any], place: str) -> tuple[dict[str, Any], str]:
    section, _, name = place.rpartition(".")
    return fields.setdefault(section, {}) if section else fields, name


def experiment_memory(stored: Any) -> Any:
    """A test's task used to run one job, and stored that job's memory. It becomes an experiment's first job."""
    if not (isinstance(stored, dict) and "generation" in stored):
        return stored
    runs_on = "slurm" if "submissions" in stored else "sagemaker"
    return {"running": [{"runs_on": runs_on, "asked_at": stored.get("started_at") or utcnow(), "memory": stored}]}


def is_one_jobs_event(event: str | None) -> bool:
    """Say whether a test's task was deferred with one job's goal. It then starts over, and adopts that job."""
    return "generation" in json.loads(event or "{}").get("memory", {})

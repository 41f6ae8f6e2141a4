"""Goals about a job that something else started: watching it, and stopping it."""

from __future__ import annotations

import math
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.clock import monotonic
from mlfleet.core.errors import TimedOut, WorkFailed, WrongRequest
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.core.jobs.goal import JobAction, JobState
from mlfleet.core.reconcile.goal import Goal, Restart
from mlfleet.core.reconcile.steps import Act, Done, Fail, Memory, Notes, Step, Wait
from mlfleet.sagemaker import hook, watcher
from mlfleet.sagemaker.model import ENDED_STATUSES, Cause, SageMakerJob, secrets_in
from mlfleet.sagemaker.progress import LogTail, ProgressNotes, repeat, report_changes
from mlfleet.sagemaker.request import job_name

_POLLS_PER_SEARCH = 4


class SeenMemory(Memory):
    """The job that was first seen under the name. With ``created_at``, the shared listing can serve the wait."""

    name: str = ""
    #: The task's ``job_name``, which may be only the prefix of the name.
    asked_for: str = ""
    created_at: datetime | None = None
    arn: str = ""


class _ExistingJobGoal(Goal[SageMakerJob | None]):
    memory: SeenMemory = SeenMemory()
    aws: Aws = Aws()
    job_name: str

    _search_at: float = PrivateAttr(default=-math.inf)
    _hint: str = PrivateAttr(default="")
    _hopeless: bool = PrivateAttr(default=False)

    def begin(self, restart: Restart | None) -> SeenMemory:
        return SeenMemory()

    @property
    def name(self) -> str:
        return self.memory.name or self.job_name

    async def observe(self) -> SageMakerJob | None:
        seen = self.memory
        if (seen.asked_for or seen.name) != self.job_name:  # A template may name another by now.
            seen = SeenMemory()
        job = await watcher.look(self.aws, seen.name or self.job_name, seen.created_at)
        if seen.created_at is None and (job := job or await self._find_by_prefix()):
            seen = SeenMemory(name=job.name, asked_for=self.job_name, created_at=job.created_at, arn=job.arn)
        self.memory = seen
        return job if job and seen.created_at and job.is_from(seen.created_at) else None

    async def _find_by_prefix(self) -> SageMakerJob | None:
        """Find the job that a task of this run made from a config with this name."""
        if monotonic() < self._search_at:
            return None
        try:
            found = await _named_after(self.aws, self.job_name, self.terms.owner.deployment)
        except AwsRefusal:
            found = []
        self._search_at, me = monotonic() + _POLLS_PER_SEARCH * self.terms.poll_interval, self.terms.owner
        ours = [(job, owner) for job, owner in found if (owner.dag_id, owner.run_id) == (me.dag_id, me.run_id)]
        ours = [each for each in ours if each[1].map_index == me.map_index] or ours
        if len({owner for _, owner in ours}) == 1:
            return await hook.describe(self.aws, max(ours, key=lambda each: each[0].created_at)[0].name)
        if found:
            self._hint = (
                f". A TrainingJobOperator's TrainingJobName is only a prefix, as in {(ours or found)[0][0].name}; "
                "give the job_name from its result"
            )
            # Only where this DAG has started such jobs before may this run's be yet to come.
            self._hopeless = bool(ours) or all(owner.dag_id != me.dag_id for _, owner in found)
        return None


async def _named_after(aws: Aws, prefix: str, deployment: str) -> list[tuple[SageMakerJob, Owner]]:
    """Return the deployment's latest jobs whose config had this name."""
    found, looked_at = [], 0
    async with aclosing(
        hook.search(aws, {"Name": "TrainingJobName", "Operator": "Contains", "Value": prefix[:40].rstrip("-")})
    ) as jobs:
        async for job, tags in jobs:
            owned = OwnerTags.from_tags(tags)
            generation = job.name.rpartition("-")[2]
            if owned and owned.owner.deployment == deployment and job.name == job_name(prefix, owned.owner, generation):
                found.append((job, owned.owner))
            if (looked_at := looked_at + 1) >= hook.PAGE_SIZE:
                break
    return found


class WatchGoal(_ExistingJobGoal):
    notes: ProgressNotes = Field(default_factory=ProgressNotes)
    print_log: bool = False

    _secrets: list[str] | None = PrivateAttr(default=None)

    async def observe(self) -> SageMakerJob | None:
        if (job := await super().observe()) and job.description:
            self._secrets = secrets_in(job.description)
            report_changes(job, self.notes)
        return job

    def decide(self, snapshot: SageMakerJob | None, now: datetime) -> Step:
        job = snapshot
        if job is None and self.memory.created_at:
            details = {"cause": Cause.LOST.value, "job_name": self.name}
            message = f"Training job {self.name} was deleted before its outcome was known"
            return Fail(WorkFailed(message, retryable=False, details=details))
        if job and job.state is JobState.SUCCEEDED:
            return Done(job.progress, job.result())
        if job and job.state is JobState.FAILED:
            return Fail(WorkFailed(job.ending, retryable=False, details=job.report()))
        if job is None and self._hopeless:
            return Fail(WrongRequest(f"job_name: There is no training job {self.job_name}{self._hint}"))
        status = job.progress if job else f"There is no training job {self.job_name} yet{self._hint}"
        return Fail(TimedOut(f"The deadline passed. {status}")) if self.terms.overdue(now) else Wait(status)

    async def accompany(self) -> None:
        if self.print_log:
            await repeat("the job's log", self.terms.poll_interval, self._follow_log)

    async def wrap_up(self) -> None:
        if self.print_log and self._secrets is not None:
            await LogTail(self.aws, self.notes.about(self.name), self._secrets).drain()

    async def _follow_log(self) -> None:
        # Secrets are never stored, so a trigger has to read them again before it can hide them.
        if self.memory.created_at and self._secrets is None:
            job = await hook.describe_aside(self.aws, self.name)
            self._secrets = secrets_in(job.description) if job else None
        if self._secrets is not None:
            await LogTail(self.aws, self.notes.about(self.name), self._secrets).follow()


class StopNotes(Notes):
    sent: bool = False


class StopGoal(_ExistingJobGoal):
    #: How long a job that was only just made may stay out of sight.
    settle_time: ClassVar[timedelta] = timedelta(seconds=10)

    notes: StopNotes = Field(default_factory=StopNotes)
    wait: bool = True
    missing_ok: bool = False

    def decide(self, snapshot: SageMakerJob | None, now: datetime) -> Step:
        job = snapshot
        if job is None:
            return self._decide_absent(now)
        if job.status not in (*ENDED_STATUSES, "Stopping") and not self.notes.sent:
            return Act(f"Stopping training job {job.name}", JobAction.STOP)
        if job.state in (JobState.SUCCEEDED, JobState.FAILED) or not self.wait:
            return Done(job.progress, {"job_name": job.name, "status": job.status})
        if self.terms.overdue(now):
            return Fail(TimedOut(f"The deadline passed. {job.progress}"))
        return Wait(job.progress)

    async def act(self, action: Any) -> Wait | None:
        if await hook.stop(self.aws, self.name) is not hook.StopReply.NO_SUCH_JOB:
            self.notes.sent = True
        return None

    def _decide_absent(self, now: datetime) -> Step:
        absent = f"There is no training job {self.job_name}"
        if (
            not self.memory.created_at
            and now < self.terms.started_at + self.settle_time
            and not self.terms.overdue(now)
        ):
            return Wait(f"{absent} yet", seconds=2)
        if self.memory.created_at or (self.missing_ok and not self._hopeless):
            return Done(absent, {"job_name": self.job_name, "status": None})
        return Fail(
            WrongRequest(f"job_name: {absent}{self._hint or '; check the name and the region, or set missing_ok'}")
        )

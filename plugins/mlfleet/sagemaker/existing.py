"""Goals about a job that something else started: watching it, and stopping it."""

from __future__ import annotations

import math
from contextlib import aclosing
from datetime import datetime

from pydantic import Field, PrivateAttr

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.clock import monotonic
from mlfleet.core.errors import TryAgain, WorkFailed, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.jobs.existing import AwaitJob, ExistingJob, ExistingMemory, StopJob
from mlfleet.core.jobs.state import JobState, Sighting
from mlfleet.core.reconcile.steps import Done, Fail, Step, Wait
from mlfleet.sagemaker import hook, watcher
from mlfleet.sagemaker.api import TRAINING
from mlfleet.sagemaker.model import ENDED_STATUSES, Cause, SageMakerJob, secrets_in
from mlfleet.sagemaker.progress import LogTail, ProgressNotes, repeat, report_changes
from mlfleet.sagemaker.request import job_name
from mlfleet.sagemaker.resource import Resource

_POLLS_PER_SEARCH = 4


class SeenMemory(ExistingMemory):
    """The job that was first seen under the name. With ``created_at``, the shared listing can serve the wait."""

    name: str = ""
    #: The task's ``job_name``, which may be only the prefix of the name.
    asked_for: str = ""
    created_at: datetime | None = None
    arn: str = ""


class _ExistingTrainingJob(ExistingJob[SageMakerJob]):
    memory: SeenMemory = SeenMemory()
    aws: Aws = Aws()
    job_name: str

    _search_at: float = PrivateAttr(default=-math.inf)
    _hint: str = PrivateAttr(default="")
    _hopeless: bool = PrivateAttr(default=False)

    @property
    def name(self) -> str:
        return self.memory.name or self.job_name

    @property
    def label(self) -> str:
        return f"training job {self.name}"

    async def stop(self) -> None:
        if await hook.stop(self.aws, self.name) is hook.StopReply.NO_SUCH_JOB:
            raise TryAgain(f"Cannot stop {self.label} until it is visible")

    async def _look(self) -> SageMakerJob | None:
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
            # This run's job may be yet to start only if the run has none, and its DAG has used the prefix before.
            self._hopeless = bool(ours) or all(owner.dag_id != me.dag_id for _, owner in found)
        return None


async def _named_after(aws: Aws, prefix: str, deployment: str) -> list[tuple[Resource, Owner]]:
    """Return the deployment's latest jobs whose config had this name."""
    found, looked_at = [], 0
    named = {"Name": "TrainingJobName", "Operator": "Contains", "Value": prefix[:40].rstrip("-")}
    async with aclosing(hook.search(aws, TRAINING.kind, named)) as jobs:
        async for job, owned in jobs:
            generation = job.name.rpartition("-")[2]
            if owned.owner.deployment == deployment and job.name == job_name(prefix, owned.owner, generation):
                found.append((job, owned.owner))
            if (looked_at := looked_at + 1) >= hook.PAGE_SIZE:
                break
    return found


class AwaitTrainingJob(_ExistingTrainingJob, AwaitJob[SageMakerJob]):
    notes: ProgressNotes = Field(default_factory=ProgressNotes)
    print_log: bool = False

    _secrets: list[str] | None = PrivateAttr(default=None)

    async def observe(self) -> Sighting[SageMakerJob]:
        if (job := await self._look()) and job.description:
            self._secrets = secrets_in(job.description)
            report_changes(job, self.notes)
        return Sighting(job.state, job.progress, job) if job else Sighting(JobState.ABSENT)

    def judge(self, sighting: Sighting[SageMakerJob], now: datetime) -> Step:
        job = sighting.job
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
        return Wait(sighting.status or f"There is no training job {self.job_name} yet{self._hint}")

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


class StopTrainingJob(_ExistingTrainingJob, StopJob[SageMakerJob]):
    missing_ok: bool = False

    async def observe(self) -> Sighting[SageMakerJob]:
        if (job := await self._look()) is None:
            return Sighting(JobState.ABSENT)
        # A status that this release does not know is no reason to leave the job running.
        ending = job.status in (*ENDED_STATUSES, "Stopping")
        return Sighting(job.state if ending else JobState.RUNNING, job.progress, job)

    def judge(self, sighting: Sighting[SageMakerJob], now: datetime) -> Step:
        if job := sighting.job:
            return Done(job.progress, {"job_name": job.name, "status": job.status})
        absent = f"There is no training job {self.job_name}"
        if not self.memory.created_at and (wait := self.may_yet_appear(now)):
            return wait
        if self.memory.created_at or (self.missing_ok and not self._hopeless):
            return Done(absent, {"job_name": self.job_name, "status": None})
        return Fail(
            WrongRequest(f"job_name: {absent}{self._hint or '; check the name and the region, or set missing_ok'}")
        )

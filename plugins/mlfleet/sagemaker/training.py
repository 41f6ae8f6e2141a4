"""What only a training job has: debug and profiler rules, a visible wait for instances, and training plans."""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import replace
from datetime import datetime, timedelta
from typing import ClassVar

from pydantic import PrivateAttr

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TimedOut
from mlfleet.core.jobs.goal import JobState
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.reconcile.steps import Fail, Step, Wait
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.api import TRAINING, first
from mlfleet.sagemaker.goal import SageMakerGoal, Seen
from mlfleet.sagemaker.model import STARTING_STATUSES, Cause, SageMakerJob
from mlfleet.sagemaker.progress import repeat, report_changes
from mlfleet.sagemaker.resource import LIVE_STATUSES

_PENDING_SECONDS = 1800.0
_LONGEST_PLAN = timedelta(days=365)


class TrainingGoal(SageMakerGoal):
    api: ClassVar = TRAINING
    noun: ClassVar = TRAINING.noun

    has_rules: bool = False
    wait_for_rules: bool = False
    fail_on_rules: bool = False
    pending_timeout: float | None = None

    _last_seen: SageMakerJob | None = PrivateAttr(default=None)

    async def observe(self) -> Seen:
        seen = await super().observe()
        self._last_seen = seen.job
        if seen.state is JobState.SUCCEEDED and self.wait_for_rules:
            self.notes.about(self.memory.name).completed = True
            if self.fail_on_rules and self._findings():
                return replace(seen, state=JobState.FAILED)
        return seen

    def judge(self, sighting: Seen, now: datetime) -> Step:
        job = sighting.job
        assert job
        if sighting.state is JobState.RUNNING and not self.detached:
            if job.lacks_instances and self._has_waited_too_long(now):
                return self._stop(f"it has had no instances for {self._pending_limit():.0f} s", now)
            if (found := self._findings()) and self.fail_on_rules:
                return self._stop(f"rule {', '.join(found)}", now)
            return Wait("; rule ".join([sighting.status, *found]))
        pending = ", ".join(sorted(name for name, status in job.rules.items() if status in LIVE_STATUSES))
        if sighting.state is JobState.SUCCEEDED and self.wait_for_rules and pending:
            if not self.terms.overdue(now):
                return Wait(f"{job.progress}; waiting for its rules: {pending}")
            if self.fail_on_rules:
                message = f"The deadline passed before these rules ended: {pending}"
                return Fail(self.failure(Cause.INFRASTRUCTURE, message, job, TimedOut))
        return super().judge(sighting, now)

    def side_work(self) -> list[Awaitable[None]]:
        return [*super().side_work(), repeat("the job's details", self.terms.poll_interval, self._follow_details)]

    async def _prepare(self) -> None:
        if self.owner_tags.detached and not self.due_at and (plan := self._plan()):
            if (ends_at := await hook.plan_end(self.place, plan)) is None:
                task_log.warning("Cannot read when the training plan ends, so the job is given a year")
            self.memory = self.memory.but(plan_ends_at=ends_at or utcnow() + _LONGEST_PLAN)

    def _plan(self) -> str | None:
        plan: str | None = first(self._request(), "ResourceConfig.TrainingPlanArn")
        return plan

    def _pending_limit(self) -> float | None:
        """By default a job gives way only to another type, and leaves each type its share of the task's time."""
        if self.pending_timeout is not None or not self.untried_types or self._plan():
            return self.pending_timeout
        if self.terms.deadline is None:
            return _PENDING_SECONDS
        share = (self.terms.deadline - self.terms.started_at) / (1 + len(self.fallback_types))
        return min(_PENDING_SECONDS, share.total_seconds())

    def _has_waited_too_long(self, until: datetime, since: datetime | None = None) -> bool:
        since, limit = since or self.memory.started_at, self._pending_limit()
        return since is not None and limit is not None and (until - since).total_seconds() >= limit

    async def _look(self) -> SageMakerJob | None:
        if self.notes.about(self.memory.name).completed and not self.terms.overdue(utcnow()):
            return await hook.describe_aside(self.place, self.memory.name)  # Only its rules are still awaited.
        job = await super()._look()
        if job and not job.description and job.secondary in STARTING_STATUSES and self._has_waited_too_long(utcnow()):
            # Only Describe shows whether a starting job has had instances before.
            return await hook.describe(self.place, job.name)
        return job

    def _ending(self, job: SageMakerJob) -> tuple[Cause, str]:
        if job.cause in (None, Cause.STOPPED) and self.fail_on_rules and (found := self._findings()):
            return Cause.RULE, f"{job.title} did not pass its rules: {', '.join(found)}"
        cause, message = super()._ending(job)
        if cause is Cause.STOPPED and self._pending_limit() and not self.terms.overdue(job.ended_at):
            # The job's times tell the same, in case the record of our stop was lost.
            waited = not job.started_at and self._has_waited_too_long(job.ended_at, job.created_at)
            if waited or (self.memory.stop_asked and not self.memory.inherited):
                return Cause.CAPACITY, f"{job.title} got no instances in {self._pending_limit():.0f} s and was stopped"
        return cause, message

    def _findings(self) -> list[str]:
        """Return the rules that did not pass. One that could not be evaluated has not passed."""
        rules = self.notes.about(self.memory.name).rules
        return sorted(f"{name} is {status}" for name, status in rules.items() if status in ("IssuesFound", "Error"))

    async def _follow_details(self) -> bool:
        """A listing shows neither rules nor status messages. Say whether there are no more of those to expect."""
        seen = self._last_seen
        if seen and not self.has_rules and seen.secondary not in STARTING_STATUSES:
            return True
        if seen and not seen.description:
            job = await hook.describe_aside(self.place, seen.name)
            if job and job.name == self.memory.name:
                report_changes(job, self.notes)
        return False

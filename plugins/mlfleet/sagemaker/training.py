"""The goal of a ``TrainingJobOperator``: one job, run to its end and judged."""

from __future__ import annotations

import asyncio
import json
from datetime import datetime
from enum import Enum, auto
from typing import Any

from mlfleet.core.errors import FleetError, NoCapacity, TimedOut, WorkFailed
from mlfleet.core.goal import Restart
from mlfleet.core.identity import fingerprint
from mlfleet.core.jobs import JobAction, JobMemory, JobState, Sighting
from mlfleet.core.lease import open_lease
from mlfleet.core.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.sagemaker import companions, hook
from mlfleet.sagemaker.model import Cause, TrainingJob, findings, instances_of, secrets_in, unsettled
from mlfleet.sagemaker.progress import LogTail, report_changes
from mlfleet.sagemaker.request import S3Operations
from mlfleet.sagemaker.staging import stage
from mlfleet.sagemaker.submission import Submission

Seen = Sighting[TrainingJob]

_KEPT_ATTEMPTS = 30
_ALWAYS_RETRIED = (Cause.INFRASTRUCTURE, Cause.LOST, Cause.CAPACITY)
_NEVER_RETRIED = (Cause.QUOTA, Cause.TICKET)
#: A job with no cause has completed, and fails only by a rule.
_OWN_FAULT = (Cause.WORKLOAD, Cause.REQUEST, Cause.MAX_RUNTIME, None)


class TrainingAction(Enum):
    STAGE = auto()
    CLAIM = auto()


class TrainingGoal(Submission):
    origin: str = "config"
    s3_operations: S3Operations | None = None
    print_log: bool = False
    has_rules: bool = False
    wait_for_rules: bool = False
    fail_on_rules: bool = False
    retry_failed_workload: bool = True

    async def observe(self) -> Seen:
        if (job := await self.look()) is None:
            return Sighting(JobState.ABSENT)
        if not await self.is_ours(job):
            return Sighting(JobState.FOREIGN)
        report_changes(job, self.notes)
        if self.wait_for_rules and job.state is JobState.SUCCEEDED:
            self.job_notes["completed"] = True
        state = JobState.FAILED if job.state is JobState.SUCCEEDED and self._fatal_findings() else job.state
        return Sighting(state, job.progress, job, self.memory.request_hash)

    def decide(self, snapshot: Seen, now: datetime) -> Step:
        if snapshot.job and self._failed_for_good_unseen(snapshot.job, snapshot.state):
            return self._judge_failure(snapshot, snapshot.job)
        step = super().decide(snapshot, now)
        if isinstance(step, Act) and step.action is JobAction.START and not self.memory.role_arn:
            # The files to upload are on a worker, and an intent keeps an action there.
            needs_worker = self.memory if self.s3_operations else None
            return Act(f"Checking the inputs of {self.label}", TrainingAction.STAGE, needs_worker)
        if isinstance(step, Fail) and not step.error.details:
            return Fail(self.failure(Cause.LOST, str(step.error)))
        if isinstance(step, Remember) and self.memory.created_at and self._leaves_job(step):
            earlier = (*self.memory.earlier, self._attempt(snapshot.job))[-_KEPT_ATTEMPTS:]
            return Remember(step.reason, step.memory.but(earlier=earlier))
        return step

    def judge(self, sighting: Seen, now: datetime) -> Step:
        job = sighting.job
        assert job
        if sighting.state is JobState.FAILED:
            return self._judge_failure(sighting, job)
        if sighting.state is JobState.SUCCEEDED:
            return self._judge_success(job, now)
        if sighting.state is JobState.STOPPING:
            return Wait(sighting.status)
        if lost := self.notes.get("ticket_lost"):
            return self._stop(f"the pool no longer counts its instances. {lost}", now)
        if found := self._fatal_findings():
            return self._stop(f"rule {found}", now)
        if self.ticket and self.memory.claimed != fingerprint(self.ticket):
            return Act(f"Recording {self.label} on its ticket", TrainingAction.CLAIM)
        if self.detached:
            return Done(f"Leaving {self.label} to run", self._result(job))
        return Wait(sighting.status + "".join(f"; rule {each}" for each in findings(self.job_notes.get("rules", {}))))

    def timed_out(self, sighting: Seen) -> FleetError:
        job, message = sighting.job, str(super().timed_out(sighting))
        if job and job.cause and job.cause is not Cause.STOPPED:
            return self.failure(job.cause, job.ending, job)  # It ended by itself, just ahead of our stop.
        if job:
            cause = Cause.TIMEOUT if job.description.get("TrainingStartTime") else Cause.CAPACITY
        elif blocked := self.job_notes.get("blocked"):
            cause, message = Cause.CAPACITY, f"{message}. {blocked}"
        else:
            cause = Cause.INFRASTRUCTURE
        return self._out_of_time(cause, message, job)

    def failure(self, cause: Cause, message: str, job: TrainingJob | None = None) -> FleetError:
        retryable = cause in _ALWAYS_RETRIED or (self.retry_failed_workload and cause not in _NEVER_RETRIED)
        details = job.report() if job else {"job_name": self.memory.name}
        details |= {"cause": cause.value, "earlier_attempts": list(self.memory.earlier)}
        error = NoCapacity if cause in (Cause.CAPACITY, *_NEVER_RETRIED) else WorkFailed
        return error(message, retryable=retryable, details=details)

    async def act(self, action: Any) -> Wait | None:
        if action is TrainingAction.STAGE:
            role = await stage(self.place, json.loads(self.request), self.s3_operations or S3Operations(), self.origin)
            self.memory = self.memory.but(role_arn=role)
            return None
        if action is TrainingAction.CLAIM:
            return await self.claim()
        return await super().act(action)

    async def accompany(self) -> None:
        work = []
        if self.ticket:
            work.append(self._hold_ticket(self.ticket))
        if self.print_log:
            work.append(companions.repeat("the job's log", self.terms.poll_interval, self._follow_log))
        if self.has_rules:
            work.append(companions.repeat("the job's rules", self.terms.poll_interval, self._follow_rules))
        await asyncio.gather(*work)

    async def wrap_up(self) -> None:
        if self.print_log and self.memory.created_at and not self.detached:
            await self._log_tail().drain()

    def _judge_success(self, job: TrainingJob, now: datetime) -> Step:
        if self.wait_for_rules and (pending := ", ".join(unsettled(job.rules))):
            if not self.terms.overdue(now):
                return Wait(f"{job.progress}; waiting for its rules: {pending}")
            if self.fail_on_rules:
                message = f"The deadline passed before these rules ended: {pending}"
                return Fail(self._out_of_time(Cause.INFRASTRUCTURE, message, job))
        result = self._result(job)
        return Done(f"{job.progress}. Billable seconds: {result['billable_seconds']}", result)

    def _judge_failure(self, sighting: Seen, job: TrainingJob) -> Step:
        cause = job.cause
        if cause in (None, Cause.STOPPED) and (found := self._fatal_findings()):
            return Fail(self.failure(Cause.RULE, f"Training job {job.name} did not pass its rules: {found}", job))
        if cause is Cause.STOPPED and (lost := self.notes.get("ticket_lost")):
            return Fail(self.failure(Cause.TICKET, f"Training job {job.name} lost its ticket. {lost}", job))
        if cause is Cause.STOPPED and self.terms.overdue(job.description.get("TrainingEndTime", job.created_at)):
            return Fail(self.timed_out(sighting))  # A kill hook cannot record that the stop was ours.
        if cause is Cause.CAPACITY and self.untried_types:
            memory = self.fresh_memory(self.memory.generation + 1)
            return Remember(
                f"There is no capacity of {instances_of(job.description)[0]}; trying {self.untried_types[0]}",
                memory.but(choice=self.memory.choice + 1, role_arn=self.memory.role_arn),
            )
        return Fail(self.failure(cause or Cause.INFRASTRUCTURE, job.ending, job))

    def _failed_for_good_unseen(self, job: TrainingJob, state: JobState) -> bool:
        """Had the last try lived to see this failure, there would be no retry. A second job could hide it."""
        retrying = self.memory.inherited is Restart.RETRY and self.memory.reserved
        return retrying and state is JobState.FAILED and job.cause in _OWN_FAULT and not self.retry_failed_workload

    def _fatal_findings(self) -> str:
        return ", ".join(findings(self.job_notes.get("rules", {}))) if self.fail_on_rules else ""

    def _out_of_time(self, cause: Cause, message: str, job: TrainingJob | None) -> TimedOut:
        failure = self.failure(cause, message, job)
        return TimedOut(message, retryable=failure.retryable, details=failure.details)

    def _result(self, job: TrainingJob) -> dict[str, Any]:
        return job.result() | {"earlier_attempts": list(self.memory.earlier)}

    def _leaves_job(self, step: Remember) -> bool:
        return isinstance(step.memory, JobMemory) and step.memory.generation != self.memory.generation

    def _attempt(self, job: TrainingJob | None) -> dict[str, Any]:
        if job is None:
            assert self.memory.created_at
            job = TrainingJob(self.memory.name, self.memory.arn, self.memory.created_at, "Deleting")
        # Cut short, because the task state store holds only 64 kB.
        return job.attempt() | {"failure_reason": job.failure_reason and job.failure_reason[:200]}

    async def _hold_ticket(self, ticket: dict[str, Any]) -> None:
        # In a thread, because the first use imports the pool.
        self.notes["ticket_lost"] = await companions.hold(await asyncio.to_thread(open_lease, ticket))

    async def _follow_log(self) -> None:
        if self.memory.created_at:
            await self._log_tail().follow()

    async def _follow_rules(self) -> None:
        name = self.memory.name
        if self.memory.created_at and not self.job_notes.get("completed"):
            job = await hook.describe_aside(self.place, name)
            if job and name == self.memory.name:
                report_changes(job, self.notes)

    def _log_tail(self) -> LogTail:
        return LogTail(self.place, self.memory.name, self.notes, secrets_in(json.loads(self.request)))

"""The goal of a ``TrainingJobOperator``: one job, run to its end."""

from __future__ import annotations

import asyncio
import json
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any, ClassVar

from pydantic import Field

from mlfleet.core.aws import Aws
from mlfleet.core.errors import FleetError, NoCapacity, TimedOut, TryAgain, WorkFailed
from mlfleet.core.goal import Restart, task_log, utcnow
from mlfleet.core.identity import Mark, fingerprint
from mlfleet.core.jobs import JobAction, JobGoal, JobMemory, JobState, Sighting
from mlfleet.core.lease import LeaseLost, open_lease
from mlfleet.core.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.sagemaker import companions, hook, remote, watcher
from mlfleet.sagemaker.model import Cause, TrainingJob, findings, instances_of, secrets_in, unsettled
from mlfleet.sagemaker.progress import LogTail, notes_on, report_changes
from mlfleet.sagemaker.request import S3Operations, job_name, longest_life
from mlfleet.sagemaker.staging import stage

Seen = Sighting[TrainingJob]

_KEPT_ATTEMPTS = 30
_ALWAYS_RETRIED = (Cause.INFRASTRUCTURE, Cause.LOST, Cause.CAPACITY)
_NEVER_RETRIED = (Cause.QUOTA, Cause.TICKET)


class TrainingAction(Enum):
    STAGE = auto()
    CLAIM = auto()


class TrainingMemory(JobMemory):
    #: Set once the job is known to be ours. With these, a wait needs neither Describe nor ListTags.
    created_at: datetime | None = None
    arn: str = ""
    request_hash: str = ""
    #: Which instance type is being tried: 0 is the config's own, 1 the first fallback.
    choice: int = 0
    #: Set once this try has checked the inputs and made its uploads.
    role_arn: str = ""
    #: A fingerprint of the ticket on which the job is recorded.
    claimed: str = ""
    earlier: tuple[dict[str, Any], ...] = ()


class TrainingGoal(JobGoal[TrainingJob]):
    unique_names: ClassVar[bool] = True
    settle_time: ClassVar[timedelta] = timedelta(seconds=60)
    noun: ClassVar[str] = "training job"

    memory: TrainingMemory = TrainingMemory()
    aws: Aws = Aws()
    #: As JSON text, which costs a waiting trigger nothing to load.
    request: str = Field(default="{}", repr=False)
    prefix: str = ""
    origin: str = "config"
    s3_operations: S3Operations | None = None
    fallback_types: tuple[str, ...] = ()
    ticket: dict[str, Any] | None = None
    print_log: bool = False
    has_rules: bool = False
    wait_for_rules: bool = False
    fail_on_rules: bool = False
    retry_failed_workload: bool = True
    #: When a detached job is due. Without it, the job's own stopping condition decides.
    due_at: datetime | None = None

    def fresh_memory(self, generation: int) -> TrainingMemory:
        return TrainingMemory(
            generation=generation,
            name=job_name(self.prefix, self.terms.owner, generation),
            place=self.aws.model_dump(exclude={"botocore_config"}),
            earlier=self.memory.earlier,
        )

    def begin(self, restart: Restart | None) -> JobMemory:
        memory = super().begin(restart).but(role_arn="")
        return memory if memory.started_at else memory.but(choice=0)

    @property
    def mark(self) -> Mark:
        mark = super().mark
        # A task's own deadline says nothing about a job that is meant to outlive the task.
        deadline = self.due_at if self.detached else mark.deadline
        if mark.detached and deadline is None:
            deadline = utcnow() + longest_life(json.loads(self.request))
        return mark.model_copy(update={"deadline": deadline})

    async def observe(self) -> Seen:
        memory = self.memory
        if self._about.get("awaiting_rules"):
            job = await hook.describe_aside(self._aws, memory.name)
        else:
            job = await watcher.look(self._aws, memory.name, None if self.detached else memory.created_at)
        if job is None:
            return Sighting(JobState.ABSENT)
        if not (job.is_from(memory.created_at) if memory.created_at else await self._identify(job)):
            return Sighting(JobState.FOREIGN)
        report_changes(job, self.notes)
        state = JobState.FAILED if job.state is JobState.SUCCEEDED and self._fatal_findings() else job.state
        return Sighting(state, job.progress, job, self.memory.request_hash)

    def decide(self, snapshot: Seen, now: datetime) -> Step:
        step = super().decide(snapshot, now)
        if isinstance(step, Act) and step.action is JobAction.START and not self.memory.role_arn:
            # The files to upload are on a worker, and an intent keeps an action there.
            needs_worker = self.memory if self.s3_operations else None
            return Act(f"Checking the inputs of {self.label}", TrainingAction.STAGE, needs_worker)
        if isinstance(step, Fail) and not step.error.details:
            return Fail(self._failure(Cause.LOST, str(step.error)))
        if isinstance(step, Remember) and self.memory.created_at and self._leaves_job(step):
            earlier = (*self.memory.earlier, self._attempt(snapshot.job))[-_KEPT_ATTEMPTS:]
            return Remember(step.reason, step.memory.but(earlier=earlier))
        return step

    def judge(self, sighting: Seen, now: datetime) -> Step:
        job = sighting.job
        assert job
        if sighting.state is JobState.FAILED:
            return self._judge_failure(job)
        if sighting.state is JobState.SUCCEEDED:
            return self._judge_success(job, now)
        if sighting.state is JobState.STOPPING:
            return Wait(sighting.status)
        if lost := self.notes.get("ticket_lost"):
            return self._stop(f"its instances are no longer counted by the pool. {lost}", now)
        if found := self._fatal_findings():
            return self._stop(f"rule {found}", now)
        if self.ticket and self.memory.claimed != fingerprint(self.ticket):
            return Act(f"Recording {self.label} on its ticket", TrainingAction.CLAIM)
        if self.detached:
            return Done(f"Leaving {self.label} to run", job.result() | self._history())
        return Wait(sighting.status + "".join(f"; rule {each}" for each in findings(self._about.get("rules", {}))))

    def timed_out(self, sighting: Seen) -> FleetError:
        job, message = sighting.job, str(super().timed_out(sighting))
        if job and job.cause not in (Cause.STOPPED, None):
            return self._failure(job.cause or Cause.STOPPED, job.ending, job)
        if job is None and (blocked := self._about.get("blocked")):
            cause, message = Cause.CAPACITY, f"{message}. {blocked}"
        elif job is None:
            cause = Cause.INFRASTRUCTURE
        else:
            cause = Cause.TIMEOUT if job.description.get("TrainingStartTime") else Cause.CAPACITY
        failure = self._failure(cause, message, job)
        return TimedOut(message, retryable=failure.retryable, details=failure.details)

    async def act(self, action: Any) -> Wait | None:
        if action is TrainingAction.STAGE:
            role = await stage(self._aws, json.loads(self.request), self.s3_operations or S3Operations(), self.origin)
            self.memory = self.memory.but(role_arn=role)
            return None
        if action is TrainingAction.CLAIM:
            return await self._claim(self._request())
        return await super().act(action)

    async def start(self) -> Wait | None:
        request = self._request()
        if queued := await self._claim(request):
            return queued
        if lost := self.notes.get("ticket_lost"):
            raise self._failure(Cause.TICKET, f"No job can be started on this ticket. {lost}")
        self._about.pop("blocked", None)
        try:
            await hook.create(self._aws, request)
        except hook.NameTaken:
            return Wait(f"Waiting for {self.label} to become visible", seconds=2)
        except hook.QuotaFull as full:
            return self._meet_quota(full, instances_of(request)[0])
        self.memory = self.memory.but(request_hash=self.request_hash)
        return None

    async def stop(self) -> None:
        memory = self.memory
        unidentified = None if memory.request_hash else await hook.describe(self._aws, memory.name)
        if unidentified and not await self._identify(unidentified):
            return
        sent_at = None if memory.created_at else memory.started_at or self._unsure_since
        reply = await hook.stop(self._aws, memory.name)
        if reply is hook.StopReply.NO_SUCH_JOB and sent_at and utcnow() < sent_at + self.settle_time:
            raise TryAgain(f"Cannot stop {self.label} until it is visible")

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

    @property
    def _aws(self) -> Aws:
        """The connection and region of the present generation, which a clear may have left behind."""
        place = self.memory.place
        moved = any(getattr(self.aws, key) != value for key, value in place.items())
        return self.aws.model_copy(update=place) if moved else self.aws

    @property
    def _about(self) -> dict[str, Any]:
        return notes_on(self.notes, self.memory.name)

    async def _identify(self, job: TrainingJob) -> bool:
        """Say whether a job seen for the first time is this task's, and remember it if so."""
        memory = self.memory
        request_hash = memory.request_hash
        if not request_hash or memory.inherited:  # Otherwise SageMaker has just accepted it from us.
            tags = await hook.tags(self._aws, job.arn)
            if not tags and memory.reserved and utcnow() < job.created_at + self.settle_time:
                raise TryAgain(f"The tags of {self.label} are not visible yet")
            mark = Mark.from_tags(tags)
            if mark is None or mark.owner != self.terms.owner:
                return False
            request_hash = mark.request_hash
        self.memory = memory.but(created_at=job.created_at, arn=job.arn, request_hash=request_hash)
        return True

    def _request(self) -> dict[str, Any]:
        request: dict[str, Any] = json.loads(self.request)
        if tried := self.fallback_types[: self.memory.choice]:
            request["ResourceConfig"]["InstanceType"] = tried[-1]
        tags = request.get("Tags", []) + [{"Key": key, "Value": value} for key, value in self.mark.to_tags().items()]
        return request | {"TrainingJobName": self.memory.name, "RoleArn": self.memory.role_arn, "Tags": tags}

    async def _claim(self, request: dict[str, Any]) -> Wait | None:
        if not self.ticket:
            return None
        instance_type, instances = instances_of(request)
        job = await remote.reference(self._aws, self.memory.name)
        try:
            standing = await open_lease(self.ticket).claim(job, instance_type or "", instances)
        except LeaseLost as lost:
            self.notes["ticket_lost"] = str(lost)
            return None
        if standing:
            self._about["blocked"] = standing
            return Wait(standing)
        self.memory = self.memory.but(claimed=fingerprint(self.ticket))
        return None

    def _meet_quota(self, full: hook.QuotaFull, instance_type: str | None) -> Wait:
        if not full.for_ever:
            if not self.notes.get("quota_explained"):
                task_log.info("%s", full)
            self.notes["quota_explained"] = True
            self._about["blocked"] = blocked = (
                f"Waiting for room in the account's quota of {instance_type or 'instances'}"
            )
            return Wait(blocked)
        if not (remaining := self.fallback_types[self.memory.choice :]):
            raise self._failure(Cause.QUOTA, f"The job can never fit the account's quota. {full}")
        self.memory = self.memory.but(choice=self.memory.choice + 1)
        return Wait(f"The account's quota of {instance_type} is too small; trying {remaining[0]}", seconds=0)

    def _judge_success(self, job: TrainingJob, now: datetime) -> Step:
        if self.wait_for_rules and (pending := ", ".join(unsettled(job.rules))):
            if not self.terms.overdue(now):
                self._about["awaiting_rules"] = True
                return Wait(f"{job.progress}; waiting for its rules: {pending}")
            if self.fail_on_rules:
                failure = self._failure(Cause.INFRASTRUCTURE, "", job)
                return Fail(
                    TimedOut(f"The deadline passed before these rules ended: {pending}", details=failure.details)
                )
        result = job.result() | self._history()
        return Done(f"{job.progress}. Billable seconds: {result['billable_seconds']}", result)

    def _judge_failure(self, job: TrainingJob) -> Step:
        cause = job.cause
        if cause in (None, Cause.STOPPED) and (found := self._fatal_findings()):
            return Fail(self._failure(Cause.RULE, f"Training job {job.name} did not pass its rules: {found}", job))
        if cause is Cause.STOPPED and (lost := self.notes.get("ticket_lost")):
            return Fail(self._failure(Cause.TICKET, f"Training job {job.name} lost its ticket. {lost}", job))
        if cause is Cause.CAPACITY and (remaining := self.fallback_types[self.memory.choice :]):
            memory = self.fresh_memory(self.memory.generation + 1)
            return Remember(
                f"There is no capacity of {instances_of(job.description)[0]}; trying {remaining[0]}",
                memory.but(choice=self.memory.choice + 1, role_arn=self.memory.role_arn),
            )
        return Fail(self._failure(cause or Cause.INFRASTRUCTURE, job.ending, job))

    def _fatal_findings(self) -> str:
        return ", ".join(findings(self._about.get("rules", {}))) if self.fail_on_rules else ""

    def _failure(self, cause: Cause, message: str, job: TrainingJob | None = None) -> FleetError:
        retryable = cause in _ALWAYS_RETRIED or (self.retry_failed_workload and cause not in _NEVER_RETRIED)
        details = job.report() if job else {"job_name": self.memory.name}
        error = NoCapacity if cause in (Cause.CAPACITY, *_NEVER_RETRIED) else WorkFailed
        return error(message, retryable=retryable, details=details | self._history() | {"cause": cause.value})

    def _attempt(self, job: TrainingJob | None) -> dict[str, Any]:
        if job is None:
            assert self.memory.created_at
            job = TrainingJob(self.memory.name, self.memory.arn, self.memory.created_at, "Deleting")
        # Cut short, because the task state store holds only 64 kB.
        return job.attempt() | {"failure_reason": job.failure_reason and job.failure_reason[:200]}

    def _history(self) -> dict[str, Any]:
        return {"earlier_attempts": list(self.memory.earlier)}

    def _leaves_job(self, step: Remember) -> bool:
        return isinstance(step.memory, JobMemory) and step.memory.generation != self.memory.generation

    async def _hold_ticket(self, ticket: dict[str, Any]) -> None:
        self.notes["ticket_lost"] = await companions.hold(open_lease(ticket))

    async def _follow_log(self) -> None:
        if self.memory.created_at:
            await self._log_tail().follow()

    async def _follow_rules(self) -> None:
        name = self.memory.name
        if self.memory.created_at and not self._about.get("awaiting_rules"):
            job = await hook.describe_aside(self._aws, name)
            if job and name == self.memory.name:
                report_changes(job, self.notes)

    def _log_tail(self) -> LogTail:
        return LogTail(self._aws, self.memory.name, self.notes, secrets_in(json.loads(self.request)))

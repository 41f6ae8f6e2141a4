"""One SageMaker job, run to its end and judged."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable
from dataclasses import replace
from datetime import datetime
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import spawn
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TimedOut, TryAgain
from mlfleet.core.identity import OwnerTags, fingerprint
from mlfleet.core.jobs.goal import JobMemory, JobState, Sighting
from mlfleet.core.jobs.lease import JobRef, LeaseLost
from mlfleet.core.reconcile.goal import Restart, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.core.registry import systems
from mlfleet.sagemaker import hook, inventory, watcher
from mlfleet.sagemaker.api import Api
from mlfleet.sagemaker.creating import CreatingGoal
from mlfleet.sagemaker.model import OWN_CAUSES, Cause, SageMakerJob, instances_of, secrets_in
from mlfleet.sagemaker.progress import LogTail, repeat, report_changes
from mlfleet.sagemaker.request import S3Operations, job_name, longest_life, set_instance_type
from mlfleet.sagemaker.staging import stage
from mlfleet.sagemaker.state import SageMakerMemory, SageMakerNotes

Seen = Sighting[SageMakerJob]

_LAST_CHECK_SECONDS = 1.0
_KEEP_STOPPING_SECONDS = 1800


class SageMakerGoal(CreatingGoal[SageMakerJob]):
    api: ClassVar[Api]

    memory: SageMakerMemory = SageMakerMemory()
    notes: SageMakerNotes = Field(default_factory=SageMakerNotes)
    #: As JSON text, which costs a waiting trigger nothing to load.
    request: str = Field(default="{}", repr=False)
    #: The hash of the request with the time of the parse left in, which jobs of the first release carry.
    exact_hash: str = ""
    prefix: str = ""
    origin: str = "config"
    s3_operations: S3Operations | None = None
    #: When a detached job is due. Without it, the job's own stopping condition decides.
    due_at: datetime | None = None
    print_log: bool = False

    #: A sighting that need not be repeated, with the name and place that it was for.
    _settled: tuple[tuple[str, dict[str, Any]], Seen] | None = PrivateAttr(default=None)

    def fresh_memory(self, generation: int) -> SageMakerMemory:
        return SageMakerMemory(
            generation=generation,
            name=job_name(self.prefix, self.terms.owner, generation),
            place=self.aws.model_dump(exclude={"botocore_config"}),
            earlier=self.memory.earlier,
            # The same generation may get a new name, as when the prefix holds the time. It keeps its instance type.
            choice=self.memory.choice if generation == self.memory.generation else 0,
        )

    def begin(self, restart: Restart | None) -> JobMemory:
        memory = super().begin(restart).but(staged="")
        return memory if memory.started_at else memory.but(choice=0)

    @property
    def owner_tags(self) -> OwnerTags:
        owner_tags = super().owner_tags
        # A task's own deadline says nothing about a job that is meant to outlive the task.
        deadline = self.due_at if self.detached else owner_tags.deadline
        if owner_tags.detached and deadline is None:
            deadline = max(utcnow(), self.memory.plan_ends_at or utcnow()) + longest_life(
                json.loads(self.request), self.api
            )
        return owner_tags.but(deadline=deadline)

    @property
    def work_deadline(self) -> datetime | None:
        if (began := self.memory.started_at) is None:
            return None
        life = longest_life(json.loads(self.request), self.api)
        return max(began, self.memory.plan_ends_at or began) + life + self.stop_grace

    def size(self) -> tuple[str, int]:
        instance_type, instances = instances_of(self._request())
        return instance_type or "", instances

    async def job_ref(self) -> JobRef:
        return await inventory.reference(self.place, self.memory.name, self.api.system)

    async def observe(self) -> Seen:
        """Reuse the last sighting where it cannot matter, since Describe is allowed only five times a second.

        A free name is not read again on the way to its start, since Create checks it. Nor is an ended job, just after
        its ticket was given back.
        """
        memory, settled, self._settled = self.memory, self._settled, None
        # A ticket that has gone from the queue may have carried a job that another triggerer started.
        left_queue = settled and settled[1].state is JobState.ABSENT and memory.own_ticket and not self._own_ticket
        where, doubt = (memory.name, memory.place), left_queue or self.notes.ticket_lost or self.terms.overdue(utcnow())
        seen = settled[1] if settled and settled[0] == where and not doubt else await self._sight()
        unstarted = seen.state is JobState.ABSENT and not memory.started_at and self.notes.start_sent != memory.name
        if unstarted or (seen.state in (JobState.SUCCEEDED, JobState.FAILED) and self._own_ticket):
            self._settled = where, seen
        return seen

    async def _sight(self) -> Seen:
        if (job := await self._look()) is None:
            return Sighting(JobState.ABSENT)
        if not await self._is_ours(job):
            return Sighting(JobState.FOREIGN)
        if (instance_type := instances_of(job.description)[0]) in self.fallback_types:
            # A retry begins at the first type, but a worker that died just after a Create may have got further.
            self.memory = self.memory.but(choice=self.fallback_types.index(instance_type) + 1)
        report_changes(job, self.notes)
        found = self.memory.request_hash
        seen = Sighting(job.state, job.progress, job, self.request_hash if found == self.exact_hash else found)
        if job.state not in (JobState.RUNNING, JobState.STOPPING) or not (ticket := self.held_ticket):
            return seen
        # The instances idle from the job's end until that end is seen, so look sooner while someone queues for them.
        demand = (await asyncio.to_thread(systems.tickets)).demand(ticket)
        if demand.is_set():
            return replace(seen, sooner=watcher.budget(self.place, self.api.system).next_look())
        return replace(seen, news=demand)

    def next_step(self, sighting: Seen, now: datetime) -> Step:
        job, memory = sighting.job, self.memory
        if job and sighting.state is JobState.FAILED and memory.inherited is Restart.RETRY and memory.reserved:
            # The last try died before it saw this failure, which allows no retry. Report it, and start no second job.
            cause, message = self._ending(job)
            if cause in OWN_CAUSES and not (failure := self.failure(cause, message, job)).retryable:
                return Fail(failure)
        step = super().next_step(sighting, now)
        if self.is_start(step) and memory.staged != self._to_stage():
            # The files to upload are on a worker, and an intent keeps an action there.
            intent = memory if self.s3_operations else None
            return Act.calling(f"Checking the inputs of {self.label}", self._stage, intent=intent)
        if isinstance(step, Fail) and not step.error.details:
            cause = Cause.TICKET if isinstance(step.error, LeaseLost) else Cause.LOST
            return Fail(self.failure(cause, str(step.error), job))
        if isinstance(step, Remember) and memory.created_at and not getattr(step.memory, "created_at", None):
            return Remember(step.reason, step.memory.but(earlier=memory.after(self._attempt(job)).earlier))
        return step

    def judge(self, sighting: Seen, now: datetime) -> Step:
        job = sighting.job
        assert job
        if sighting.state is JobState.SUCCEEDED:
            result = self._result(job)
            return Done(f"{job.progress}. Billable seconds: {result['billable_seconds']}", result)
        if sighting.state is JobState.RUNNING and self.detached:
            return Done(f"Leaving {self.label} to run", self._result(job))
        if sighting.state is not JobState.FAILED:
            return Wait(sighting.status)
        cause, message = self._ending(job)
        if cause is Cause.STOPPED and self.terms.overdue(job.ended_at):
            return Fail(self.timed_out(sighting))  # A kill hook cannot record that the stop was ours.
        if cause is Cause.CAPACITY and self.untried_types and not self.terms.overdue(now):
            memory = self.fresh_memory(self.memory.generation + 1)
            return Remember(
                f"There is no capacity of {instances_of(job.description)[0]}; trying {self.untried_types[0]}",
                memory.but(
                    choice=self.memory.choice + 1, **self.memory.model_dump(include={"staged", "role_arn", "region"})
                ),
            )
        return Fail(self.failure(cause, message, job))

    def timed_out(self, sighting: Seen) -> FleetError:
        job, message = sighting.job, str(super().timed_out(sighting))
        if job and job.cause and job.cause is not Cause.STOPPED:
            return self.failure(job.cause, job.ending, job)  # It ended by itself, just ahead of our stop.
        if job:
            cause = Cause.TIMEOUT if job.started_at else Cause.CAPACITY
        elif blocked := self._blocked:
            cause, message = Cause.CAPACITY, f"{message}. {blocked}"
        else:
            cause = Cause.INFRASTRUCTURE
        return self.failure(cause, message, job, TimedOut)

    def failure(
        self, cause: Cause, message: str, job: SageMakerJob | None = None, error: type[FleetError] | None = None
    ) -> FleetError:
        retryable = cause.is_retried(self.retry_failed_workload and not (job and job.would_overrun_again))
        details = job.report() if job else {"job_name": self.memory.name}
        details |= {"cause": cause.value, "earlier_attempts": list(self.memory.earlier)}
        return (error or cause.error)(message, retryable=retryable, details=details)

    async def send_start(self) -> Wait | None:
        self._settled = None
        return await super().send_start()

    async def stop(self) -> None:
        if await self._name_is_anothers():
            return
        reply = await hook.stop(self.place, self.memory.name, self.api)
        if reply is hook.StopReply.NO_SUCH_JOB and self._may_yet_appear():
            raise TryAgain(f"Cannot stop {self.label} until it is visible")

    async def cancel(self) -> None:
        # Stops go out at one a second, and a kill is given only seconds. When a run of hundreds is marked
        # failed, the triggerer goes on sending them after the hooks have been cut off.
        await asyncio.shield(spawn(patiently(super().cancel, _KEEP_STOPPING_SECONDS, pauses=(0.2, 5))))

    def side_work(self) -> list[Awaitable[None]]:
        return [repeat("the job's log", self.terms.poll_interval, self._follow_log)] if self.print_log else []

    async def finish_side_work(self) -> None:
        if self.print_log and self.memory.created_at and not self.detached:
            await self._log_tail().drain()

    @property
    def _blocked(self) -> str:
        """What the job waits for before it can be created: room in its pool, or in the account's quota."""
        return self.notes.queued or self.notes.about(self.memory.name).blocked

    async def _look(self) -> SageMakerJob | None:
        """Read whatever has the job's name. A wait that no listing can serve keeps out of the others' way."""
        memory = self.memory
        asks_at_each_poll = self.notes.about(memory.name).blocked or (self.ticket and self.notes.queued)
        if asks_at_each_poll and not memory.started_at and not self.terms.overdue(utcnow()):
            return await hook.describe_aside(self.place, memory.name, self.api, budget="queued")
        return await watcher.look(self.place, memory.name, None if self.detached else memory.created_at, self.api)

    async def _name_is_anothers(self) -> bool:
        known = bool(self.memory.request_hash)
        try:
            async with asyncio.timeout(_LAST_CHECK_SECONDS if known else None):
                job = await hook.describe(self.place, self.memory.name, self.api)
                return job is not None and not await self._is_ours(job)
        except (FleetError, TimeoutError):
            if not known:
                raise
            return False  # It was ours, and only a delete could have changed that.

    def _request(self) -> dict[str, Any]:
        request: dict[str, Any] = json.loads(self.request)
        if self.fallback_type:
            set_instance_type(request, self.fallback_type)
        role = {"RoleArn": self.memory.role_arn} if "RoleArn" in request else {}
        return request | role | {self.api.name_key: self.memory.name}

    def _to_stage(self) -> str:
        return fingerprint([self.request, self.s3_operations])

    async def _stage(self) -> None:
        operations, inputs = self.s3_operations or S3Operations(), (self.api.inputs, self.api.code)
        request, owner = json.loads(self.request), self.terms.owner
        role_arn = await stage(self.place, request, self.api.role, inputs, operations, self.origin, owner)
        self.memory = self.memory.but(role_arn=role_arn, region=await hook.region(self.place))
        await self._prepare()
        self.memory = self.memory.but(staged=self._to_stage())

    async def _prepare(self) -> None:
        """Do what only this kind of job needs before its Create."""

    async def _create(self) -> None:
        await hook.create(self.place, self.api.kind, self._request(), self.owner_tags.to_tags())
        self.memory = self.memory.but(request_hash=self.request_hash)

    def _refused(self, refusal: hook.QuotaFull | hook.Invalid) -> Wait:
        if isinstance(refusal, hook.QuotaFull) and not refusal.for_ever:
            return self._wait_for_quota(refusal)
        if isinstance(refusal, hook.Invalid) and not self._is_about_the_type(refusal):
            raise refusal
        return self._pass_over_type(refusal)

    def _wait_for_quota(self, full: hook.QuotaFull) -> Wait:
        blocked = f"Waiting for room in the account's quota of {self.size()[0] or 'instances'}"
        if self._blocked != blocked:
            task_log.info("%s", full)
        self.notes.about(self.memory.name).blocked = blocked
        return Wait(blocked)

    def _pass_over_type(self, refusal: FleetError) -> Wait:
        memory, refused = self.memory, self.size()[0] or "these instances"
        if remaining := self.untried_types:
            task_log.warning("%s", refusal)
            self.memory = memory.but(choice=memory.choice + 1)
            return Wait(f"SageMaker refuses {refused}; trying {remaining[0]}", seconds=0)
        if memory.choice and memory.earlier and memory.earlier[-1]["cause"] == Cause.CAPACITY:
            raise self.failure(
                Cause.CAPACITY, f"SageMaker refuses {refused}, and the others had no capacity. {refusal}"
            )
        if isinstance(refusal, hook.QuotaFull):
            raise self.failure(Cause.QUOTA, f"The job can never fit the account's quota in this region. {refusal}")
        raise refusal

    def _ending(self, job: SageMakerJob) -> tuple[Cause, str]:
        """Say why a job failed, from what it shows and what this task knows."""
        if job.cause is Cause.STOPPED and (lost := self.memory.ticket_lost or self.notes.ticket_lost):
            return Cause.TICKET, f"{job.title} lost its ticket. {lost}"
        return job.cause or Cause.INFRASTRUCTURE, job.ending

    def _result(self, job: SageMakerJob) -> dict[str, Any]:
        return job.result() | {"earlier_attempts": list(self.memory.earlier)}

    def _attempt(self, job: SageMakerJob | None) -> dict[str, Any]:
        memory = self.memory
        assert memory.created_at
        job = job or SageMakerJob(memory.name, memory.arn, memory.created_at, "Deleting", kind=self.api.kind)
        return job.attempt() | ({"cause": self._ending(job)[0].value} if job.cause else {})

    async def _follow_log(self) -> None:
        if self.memory.created_at:
            await self._log_tail().follow()

    def _log_tail(self) -> LogTail:
        secrets = secrets_in(json.loads(self.request))
        return LogTail(self.place, self.notes.about(self.memory.name), secrets, self.api)

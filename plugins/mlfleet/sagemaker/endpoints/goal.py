"""One endpoint, brought into service. One that will not serve is deleted before its task ends or tries another."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from mlfleet.core.clients.shared import spawn
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TimedOut, TryAgain
from mlfleet.core.identity import OwnerTags, fingerprint
from mlfleet.core.jobs.goal import JobMemory, JobState, Sighting
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.reconcile.goal import Restart, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.sagemaker import hook, inventory, watcher
from mlfleet.sagemaker.creating import CreatingGoal
from mlfleet.sagemaker.endpoints import removal, staging
from mlfleet.sagemaker.endpoints.inventory import log_tail
from mlfleet.sagemaker.endpoints.model import SYSTEM, cause_of, progress_of, serves, size_of
from mlfleet.sagemaker.endpoints.request import EndpointRequest
from mlfleet.sagemaker.endpoints.state import Doom, EndpointMemory, EndpointNotes
from mlfleet.sagemaker.model import Cause, plain, without_variables
from mlfleet.sagemaker.request import job_name
from mlfleet.sagemaker.resource import Kind, Resource

DEFAULT_LIFETIME = 4 * 3600


@dataclass(frozen=True)
class Found:
    endpoint: Resource
    #: The description of its config, once the task can end, and its container's last lines, if it has failed.
    config: dict[str, Any] = field(default_factory=dict)
    log: str = ""


Seen = Sighting[Found]


class EndpointGoal(CreatingGoal[Found]):
    """The goal is reached while the endpoint runs. A ``DeleteEndpointGoal`` deletes it and returns its ticket."""

    noun: ClassVar[str] = "endpoint"
    #: A task that was marked has no output, so its teardown finds the endpoint in the published memory.
    publishes_memory: ClassVar[bool] = True

    memory: EndpointMemory = EndpointMemory()
    notes: EndpointNotes = Field(default_factory=EndpointNotes)
    request: EndpointRequest = EndpointRequest()
    #: Seconds from its Create after which the janitor deletes it.
    lifetime: float = DEFAULT_LIFETIME
    awaits_service: bool = True

    #: The name that this process has seen free. It is not read again while the task queues, since Create checks it.
    _free: str = PrivateAttr(default="")

    def fresh_memory(self, generation: int) -> EndpointMemory:
        return EndpointMemory(
            generation=generation,
            name=job_name(self.request.prefix, self.terms.owner, generation),
            place=self.aws.model_dump(exclude={"botocore_config"}),
            earlier=self.memory.earlier,
        )

    def begin(self, restart: Restart | None) -> JobMemory:
        return super().begin(restart).but(staged="")

    @property
    def owner_tags(self) -> OwnerTags:
        return super().owner_tags.but(deadline=utcnow() + timedelta(seconds=self.lifetime))

    @property
    def stop_grace(self) -> timedelta:
        return removal.LONGEST_CREATION

    @property
    def work_deadline(self) -> datetime | None:
        began = self.memory.started_at
        return began + timedelta(seconds=self.lifetime) + self.stop_grace if began else None

    def size(self) -> tuple[str, int]:
        instance_type, instances = self.request.size
        return self.fallback_type or instance_type or "", instances

    async def job_ref(self) -> JobRef:
        return await inventory.reference(self.place, self.memory.name, SYSTEM)

    async def observe(self) -> Seen:
        memory = self.memory
        if memory.doom and self.notes.removed == memory.name:
            return Sighting(JobState.FAILED)
        if (endpoint := await self._look()) is None:
            return Sighting(JobState.ABSENT)
        if not await self._is_ours(endpoint):
            return Sighting(JobState.FOREIGN)
        found = Found(endpoint)
        if not memory.doom and cause_of(endpoint):
            found = Found(endpoint, log=await self._log())
        elif not memory.doom and (serves(endpoint) or not self.awaits_service):
            config = await hook.read(self.place, Kind.CONFIG, endpoint.description["EndpointConfigName"])
            found = Found(endpoint, dict(config.description) if config else {})
        return Sighting(JobState.RUNNING, progress_of(endpoint), found, self.memory.request_hash)

    def next_step(self, sighting: Seen, now: datetime) -> Step:
        """Follow the job rules, but delete where they would stop, fail or move on: an endpoint never ends by itself."""
        memory, found = self.memory, sighting.job
        if memory.doom:
            return self._decide_doomed(memory.doom, sighting, now)
        if found and (doom := self._fault_in(found, now)):
            return self._condemn(doom)
        if sighting.state is JobState.ABSENT and memory.created_at:
            earlier = Doom(reason=f"The earlier {self.label} has been deleted")
            return self._condemn(earlier if self._is_earlier else self._deletion(now))
        step = super().next_step(sighting, now)
        if self.is_start(step) and memory.staged != fingerprint(self.request):
            # The files to upload are on a worker, and an intent keeps an action there.
            intent = memory if self.request.s3_operations.uploads else None
            return Act.calling(f"Making the model and config of {self.label}", self._stage, intent=intent)
        stops = isinstance(step, Act) and step.action == self.send_stop
        if stops or (isinstance(step, Fail) and memory.reserved):
            doom = self._interruption(step, found, now)
            return self._condemn(doom) if doom else self.judge(sighting, now)
        if isinstance(step, Remember) and memory.reserved and not getattr(step.memory, "reserved", True):
            return self._condemn(Doom(reason=step.reason))
        return step

    def judge(self, sighting: Seen, now: datetime) -> Step:
        assert sighting.job
        endpoint, config = sighting.job.endpoint, sighting.job.config
        if self.awaits_service and not serves(endpoint):
            return Wait(sighting.status)
        changed_at = endpoint.description["LastModifiedTime"]
        ready_at = changed_at if changed_at > endpoint.created_at else now
        result = self._attempt() | dict(zip(("instance_type", "instances"), size_of(config), strict=True))
        result |= {
            "endpoint_arn": endpoint.arn,
            "place": {key: value for key, value in self.memory.place.items() if value is not None},
            "startup_seconds": (ready_at - endpoint.created_at).total_seconds() if serves(endpoint) else None,
            "due_at": self.memory.due_at,
            "earlier_attempts": self.memory.earlier,
            "Endpoint": endpoint.description,
            "EndpointConfig": config,
        }
        return Done(sighting.status, plain(result))

    async def stop(self) -> None:
        """Raise ``TryAgain`` until nothing is left."""
        if self._may_yet_appear():
            if (endpoint := await hook.read(self.place, Kind.ENDPOINT, self.memory.name)) is None:
                raise TryAgain(f"Cannot delete {self.label} until it is visible")
            await self._is_ours(endpoint)
        if waiting := await removal.remove(self.place, self.memory.name, self.terms.owner):
            raise TryAgain(waiting.reason)
        # As after a refused start, nothing has the name now, so the pool may free the ticket at once.
        self.notes.start_refused = self.memory.name

    async def cancel(self) -> None:
        # A kill is given only seconds. A triggerer goes on after its hook has been cut off; a worker cannot.
        await asyncio.shield(spawn(removal.persist(super().cancel, self._watch, self.terms)))

    @property
    def _is_earlier(self) -> bool:
        """Whether the generation is an earlier try's, which this one has neither adopted nor started."""
        return self.memory.inherited is not None and not self.memory.found_free

    def _endpoint_request(self) -> dict[str, Any]:
        return self.request.named(self.memory.name)[Kind.ENDPOINT]

    async def _create(self) -> None:
        await hook.create(self.place, Kind.ENDPOINT, self._endpoint_request(), self.owner_tags.to_tags())

    async def _watch(self) -> Resource | None:
        # A task that does not wait ends with a description, which no listing has.
        created_at = self.memory.created_at if self.awaits_service else None
        return await watcher.read(self.place, SYSTEM, Kind.ENDPOINT, self.memory.name, created_at)

    async def _look(self) -> Resource | None:
        memory = self.memory
        untouched = not (memory.started_at or memory.doom or self.notes.start_sent == memory.name)
        if untouched and self._free == fingerprint([memory.name, memory.place]):
            return None
        if self.notes.blocked and not (memory.started_at or memory.doom):
            async with hook.side_turn(self.place, "queued"):
                pass  # Those who wait for quota take turns, as each look is followed by a Create.
        endpoint = await self._watch()
        self._free = "" if endpoint else fingerprint([memory.name, memory.place])
        return endpoint

    async def _log(self) -> str:
        try:
            return without_variables(await log_tail(self.place, self.memory.name), self.request.parts)[-4000:]
        except TryAgain:
            raise
        except FleetError as error:
            return f"(It cannot be read: {error})"

    async def _stage(self) -> Wait | None:
        try:
            await staging.stage(self.place, self.request.on_type(self.fallback_type), self.memory.name, self.owner_tags)
        except hook.NameTaken as taken:
            self.memory = self.memory.condemned(Doom(reason=f"Passing over {self.label}: {taken}"))
            return None
        except hook.Invalid as refusal:
            return self._refused(refusal)
        self.memory = self.memory.but(staged=fingerprint(self.request), size=self.size())
        return None

    async def _remove(self) -> Wait | None:
        waiting = await removal.remove(self.place, self.memory.name, self.terms.owner)
        self.notes.removed = "" if waiting else self.memory.name
        return waiting

    def _refused(self, refusal: hook.QuotaFull | hook.Invalid) -> Wait:
        if isinstance(refusal, hook.ConfigNotFound):
            if Kind.CONFIG not in self.request.parts:
                raise refusal
            self.memory = self.memory.but(staged="")
            return Wait(f"Waiting for the config of {self.label} to become visible", seconds=2)
        instance_type = self.size()[0] or "instances"
        if isinstance(refusal, hook.QuotaFull) and not refusal.for_ever:
            if not self.notes.blocked:
                task_log.info("%s", refusal)
            self.notes.blocked = f"Waiting for room in the account's quota of {instance_type}"
            return Wait(self.notes.blocked)
        if isinstance(refusal, hook.Invalid) and not self._is_about_the_type(refusal):
            raise refusal
        lacked = any(each["cause"] == Cause.CAPACITY for each in self.memory.earlier[-self.memory.choice :])
        cause = Cause.CAPACITY if self.memory.choice and lacked else Cause.QUOTA
        doom = Doom(reason=f"SageMaker refuses {instance_type} for an endpoint. {refusal}", cause=cause)
        self.memory = self.memory.condemned(doom)
        return Wait(doom.reason, seconds=0)

    def _fault_in(self, found: Found, now: datetime) -> Doom | None:
        memory, endpoint = self.memory, found.endpoint
        title, due = f"Endpoint {memory.name}", memory.due_at is not None and now >= memory.due_at
        spent = due or memory.inherited is Restart.CLEAR_AFTER_SUCCESS or cause_of(endpoint) is Cause.STOPPED
        if not memory.reserved or (self._is_earlier and spent):
            return Doom(reason=f"A new endpoint takes the place of the earlier {memory.name}")
        if cause_of(endpoint) is Cause.STOPPED:
            return self._deletion(now)
        if cause_of(endpoint):
            said = without_variables(endpoint.description.get("FailureReason", "no reason given"), self.request.parts)
            return Doom(reason=f"{title} is {endpoint.status}: {said}", cause=cause_of(endpoint), log=found.log)
        if due:
            return Doom(reason=f"{title} did not serve within its lifetime", cause=Cause.TIMEOUT, timed_out=True)
        live = found.config.get(Kind.CONFIG.name_key)
        same_request = live and not self._is_earlier and memory.request_hash == self.request_hash
        if same_request and live != self._endpoint_request()[Kind.CONFIG.name_key]:
            return Doom(reason=f"{title} was updated to the config {live} by someone else", cause=Cause.STOPPED)
        return None

    def _interruption(self, step: Step, found: Found | None, now: datetime) -> Doom | None:
        """Say why the job rules stop or fail. None if the endpoint came to serve at the last moment."""
        if found and self.memory.inherited:
            return Doom(reason=f"The request has changed, so a new endpoint takes the place of {self.memory.name}")
        if lost := self.notes.ticket_lost:
            return Doom(reason=f"Endpoint {self.memory.name} lost its ticket. {lost}", cause=Cause.TICKET)
        if isinstance(step, Fail) and not isinstance(step.error, TimedOut):
            return Doom(reason=str(step.error), cause=Cause.LOST)
        return None if found and serves(found.endpoint) else self._lateness()

    def _deletion(self, now: datetime) -> Doom:
        if self.terms.overdue(now):
            return self._lateness()  # A kill hook cannot record that the deletion was ours.
        return Doom(reason=f"Endpoint {self.memory.name} was deleted by someone else", cause=Cause.STOPPED)

    def _lateness(self) -> Doom:
        if self.memory.started_at:
            return Doom(reason=f"The deadline passed before {self.label} served", cause=Cause.TIMEOUT, timed_out=True)
        blocked = self.notes.queued or self.notes.blocked
        reason = f"The deadline passed, so {self.label} was never started. {blocked}".strip()
        return Doom(reason=reason, cause=Cause.CAPACITY if blocked else Cause.INFRASTRUCTURE, timed_out=True)

    def _condemn(self, doom: Doom) -> Remember:
        return Remember(doom.reason, self.memory.condemned(doom))

    def _decide_doomed(self, doom: Doom, sighting: Seen, now: datetime) -> Step:
        memory = self.memory
        if sighting.job and sighting.job.endpoint.in_progress:
            return removal.waiting_for(sighting.job.endpoint)
        if sighting.state is not JobState.FAILED:
            what = self.label if sighting.job else f"the config and model of {self.label}"
            return Act.calling(f"Deleting {what}", self._remove)
        attempt = self._attempt() | doom.record(memory.created_at, now, memory.size[1])
        fresh = self.fresh_memory(memory.generation + 1)
        fresh = fresh.after(attempt) if doom.cause else fresh
        error = doom.error(retry_failed_workload=self.retry_failed_workload)
        # The last try died before it saw its container fail, which allows no retry. Report that, and make no other.
        final = memory.inherited is Restart.RETRY and doom.cause is Cause.WORKLOAD and not error.retryable
        if doom.cause is None or (self._is_earlier and not final):
            return Remember(f"Nothing is left of {self.label}", fresh)
        if (
            (untried := self.untried_types)
            and doom.cause in (Cause.CAPACITY, Cause.QUOTA)
            and not self.terms.overdue(now)
        ):
            return Remember(f"Trying {untried[0]} in place of {self.size()[0]}", fresh.but(choice=memory.choice + 1))
        return Fail(error.with_details(**attempt, earlier_attempts=list(memory.earlier)))

    def _attempt(self) -> dict[str, Any]:
        instance_type, instances = self.memory.size if self.memory.size[1] else self.size()
        shown = {"instance_type": instance_type or None, "instances": instances, "created_at": self.memory.created_at}
        return {"endpoint_name": self.memory.name, **plain(shown)}

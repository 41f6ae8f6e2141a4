"""A test's job with an endpoint that is up for it, and gone afterwards however the job ends.

The job's instances are granted first and the endpoint's second, and nothing is created before both are. No test
waits for a job's instances while it holds an endpoint's, so two tests cannot wait for each other.
"""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from enum import IntEnum
from typing import Any

from pydantic import Field, PrivateAttr

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError
from mlfleet.core.jobs.lease import hold
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Done, Fail, Memory, Notes, Part, Remember, RunParts, Step
from mlfleet.core.registry import systems
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.endpoints.goal import EndpointGoal
from mlfleet.sagemaker.endpoints.model import cause_of
from mlfleet.sagemaker.endpoints.state import EndpointMemory
from mlfleet.sagemaker.endpoints.teardown import DeleteEndpointGoal
from mlfleet.sagemaker.model import OWN_CAUSES
from mlfleet.sagemaker.resource import Kind
from mlfleet.sagemaker.state import SageMakerMemory
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.testjobs.backends import note_failure
from mlfleet.testjobs.matrix.endpoint import ENDPOINT_VARIABLE, STARTUP_METRIC
from mlfleet.testjobs.model import JobEnding, JobSummary, Verdict

#: The results of the parts hold whole descriptions, and the task state store only 64 kB.
_BULKY = ("Training", "Endpoint", "EndpointConfig")


class Stage(IntEnum):
    RESERVE = 0
    SERVE = 1
    RUN = 2
    CHECK = 3
    DELETE = 4
    ENDED = 5


class PartEnding(Memory):
    at: datetime
    result: dict[str, Any] = Field(default_factory=dict)
    error: dict[str, Any] | None = None

    @classmethod
    def of(cls, step: Done | Fail) -> PartEnding:
        if isinstance(step, Fail):
            return cls(at=utcnow(), result=step.error.details, error=step.error.to_json() | {"details": {}})
        return cls(at=utcnow(), result={key: value for key, value in step.result.items() if key not in _BULKY})

    @property
    def step(self) -> Done | Fail:
        return (
            Fail(FleetError.from_json(self.error | {"details": self.result})) if self.error else Done("", self.result)
        )


class ServedMemory(SageMakerMemory):
    """The job's own memory, with the endpoint's beside it."""

    endpoint: EndpointMemory = EndpointMemory()
    stage: Stage = Stage.RESERVE
    endings: dict[Stage, PartEnding] = Field(default_factory=dict)
    #: The endpoint no longer served when the job was to start, or had ended.
    cut_off: bool = False


class ServedNotes(Notes):
    #: The notes of the present stage's goal.
    part: dict[str, Any] = Field(default_factory=dict)


class ServedJobGoal(Goal[bool | None]):
    """Run each ``Stage`` in turn. Before and after the job, the snapshot says whether the endpoint serves."""

    memory: ServedMemory = ServedMemory()
    notes: ServedNotes = Field(default_factory=ServedNotes)
    job: TrainingGoal
    endpoint: EndpointGoal

    _parts: dict[Stage, Goal[Any]] = PrivateAttr(default_factory=dict)

    def fresh_memory(self, generation: int) -> ServedMemory:
        return ServedMemory(**dict(self.job.fresh_memory(generation)), endpoint=self.endpoint.fresh_memory(generation))

    @property
    def has_work(self) -> bool:
        return self.memory.stage > Stage.RESERVE

    @property
    def stop_grace(self) -> timedelta:
        return 2 * self.endpoint.stop_grace

    def must_store(self, stored: ServedMemory) -> bool:
        """A stage that was forgotten would be done again, after its endpoint has been deleted."""
        return stored.stage != self.memory.stage

    async def observe(self) -> bool | None:
        memory = self.memory
        # A mark deletes the endpoint, and a clear then goes on from the same stage.
        about_to_start = memory.stage is Stage.RUN and not (memory.started_at or self._has_no_endpoint)
        if not (about_to_start or memory.stage is Stage.CHECK):
            return None
        found = await hook.read(self._part(Stage.SERVE).place, Kind.ENDPOINT, self.memory.endpoint.name)
        return found is not None and cause_of(found) is None

    def decide(self, snapshot: bool | None, now: datetime) -> Step:
        memory = self.memory
        if memory.stage is Stage.CHECK:
            checked = memory.but(stage=Stage.DELETE, cut_off=not snapshot)
            return Remember(f"Endpoint {memory.endpoint.name} is no longer needed", checked)
        if snapshot is False:
            return Remember(f"Endpoint {memory.endpoint.name} no longer serves", memory.but(cut_off=True))
        if memory.stage is Stage.ENDED:
            return Done(self.notes.status, {})
        return RunParts({memory.stage: Part(self._part(memory.stage))})

    def keep_part(self, key: int, ending: Done | Fail | None = None) -> None:
        stage, memory = Stage(key), self.memory
        part = self._parts[stage]
        if stage is Stage.SERVE:
            memory = memory.but(endpoint=part.memory)
        elif stage is not Stage.DELETE:
            memory = memory.but(**dict(part.memory))
        self.notes.part = {} if ending else part.notes.model_dump(mode="json")
        if ending:
            memory = memory.but(endings=memory.endings | {stage: PartEnding.of(ending)})
            stops_here = stage is Stage.RESERVE and isinstance(ending, Fail)
            is_done = stops_here or (stage is Stage.RUN and memory.endings[Stage.SERVE].error)
            memory = memory.but(stage=Stage.ENDED if is_done else Stage(stage + 1))
        self.memory = memory

    async def accompany(self) -> None:
        """Renew the job's ticket while the endpoint starts, and the endpoint's while the job runs."""

        def idle_ticket() -> Mapping[str, Any] | None:
            memory = self.memory
            own = {Stage.SERVE: memory.own_ticket, Stage.RUN: memory.endpoint.own_ticket}.get(memory.stage)
            return own.ticket if own and not own.given_back else None

        await hold(await asyncio.to_thread(systems.tickets), idle_ticket, self.terms.poll_interval)

    async def cancel(self) -> None:
        stage = self.memory.stage
        stages = [Stage.RESERVE if stage is Stage.RESERVE else Stage.RUN] if stage <= Stage.RUN else []
        stages += [Stage.SERVE] if Stage.SERVE <= stage < Stage.ENDED else []
        # The job's trouble must not keep the endpoint from being deleted.
        for error in await asyncio.gather(*(self._part(each).cancel() for each in stages), return_exceptions=True):
            if error:
                raise error

    @property
    def _has_no_endpoint(self) -> bool:
        served = self.memory.endings.get(Stage.SERVE)
        return self.memory.cut_off or bool(served and served.error)

    def _part(self, stage: Stage) -> Any:
        if stage not in self._parts:
            part = self._new_part(stage)
            part.notes = type(part.notes).model_validate(self.notes.part if stage is self.memory.stage else {})
            part.notes.under_way |= self.notes.under_way
            self._parts[stage] = part
        return self._parts[stage]

    def _new_part(self, stage: Stage) -> Goal[Any]:
        memory, served = self.memory, self.memory.endings.get(Stage.SERVE)
        if stage is Stage.SERVE:
            return self.endpoint.model_copy(update={"memory": memory.endpoint})
        if stage is Stage.DELETE:
            assert served
            return DeleteEndpointGoal(
                terms=self.terms.but(deadline=memory.endings[Stage.RUN].at + self.endpoint.stop_grace),
                aws=self._part(Stage.SERVE).place,
                name=memory.endpoint.name,
                arn=memory.endpoint.arn,
                ticket=served.result.get("ticket"),
            )
        request = json.loads(self.job.request)
        request["Environment"] = request.get("Environment", {}) | {ENDPOINT_VARIABLE: memory.endpoint.name}
        own = SageMakerMemory(**{name: getattr(memory, name) for name in SageMakerMemory.model_fields})
        changes = {"memory": own, "request": json.dumps(request), "holds_back": stage is Stage.RESERVE}
        if self._has_no_endpoint:  # With its deadline past, the job only gives back its ticket.
            changes["terms"] = self.terms.but(deadline=utcnow())
        return self.job.model_copy(update=changes)

    @property
    def job_step(self) -> Done | Fail:
        """How the job ended, or else its wait for instances."""
        endings = self.memory.endings
        ending = endings.get(Stage.RUN) or endings.get(Stage.RESERVE)
        return ending.step if ending else Done("It was never started", {})

    def add_endpoint(self, ending: JobEnding) -> None:
        """Write the endpoint's part into the job's ending."""
        memory = self.memory
        served, deleted = memory.endings.get(Stage.SERVE), memory.endings.get(Stage.DELETE)
        last = served.result if served else {}
        if served and isinstance(step := served.step, Fail):
            note_failure(ending, step.error, OWN_CAUSES)
            ending.log_tail = log = last.get("log", "").splitlines()
            ending.message = ending.message.partition("\n")[0] + (f" Its log ends: {log[-1][:300]}" if log else "")
        elif served:
            gone_at = deleted.at if deleted and not deleted.error else None
            last = last | {"status": "Deleted" if gone_at else "Not seen to end", "ended_at": gone_at}
            ending.measured = {STARTUP_METRIC: last["startup_seconds"]}
            trouble = f"endpoint {memory.endpoint.name} stopped serving before the job ended" if memory.cut_off else ""
            if deleted and deleted.error:
                trouble = f"its endpoint could not be deleted: {deleted.error['message']}"
            if trouble:
                ending.failure, ending.message = Verdict.INFRASTRUCTURE_FAILED, trouble
                ending.may_relaunch = memory.cut_off
        elif memory.endpoint.started_at:
            last = {"endpoint_name": memory.endpoint.name, "status": "Not seen to end"}
        attempts = (*memory.endpoint.earlier, last)
        ending.jobs[:0] = [_summary(each) for each in attempts if each.get("created_at") or each.get("status")]
        if waited := (last.get("ticket") or {}).get("queue_seconds"):
            ending.queue_seconds = (ending.queue_seconds or 0) + waited


def _summary(attempt: Mapping[str, Any]) -> JobSummary:
    known = {"status": "Failed", "billable_seconds": None} | dict(attempt)
    summary = JobSummary.model_validate(known | {"job_name": attempt["endpoint_name"], "is_endpoint": True})
    if summary.created_at and attempt.get("startup_seconds") is not None:
        summary.started_at = summary.created_at + timedelta(seconds=attempt["startup_seconds"])
        if summary.ended_at:
            life = math.ceil((summary.ended_at - summary.created_at).total_seconds())
            summary.billable_seconds = max(life, 0) * (summary.instances or 0)
    return summary

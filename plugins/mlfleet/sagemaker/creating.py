"""What a job's goal and an endpoint's share: the Create, the types to fall back to, and telling whose a name is."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from datetime import timedelta
from typing import ClassVar, Generic

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import shared
from mlfleet.core.clock import utcnow
from mlfleet.core.jobs.goal import JobGoal
from mlfleet.core.jobs.state import JobT
from mlfleet.core.reconcile.steps import Wait
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.resource import Resource
from mlfleet.sagemaker.state import CreatedMemory


class CreatingGoal(JobGoal[JobT], Generic[JobT]):
    unique_names: ClassVar[bool] = True
    settle_time: ClassVar[timedelta] = hook.SETTLE_TIME

    memory: CreatedMemory
    aws: Aws = Aws()
    fallback_types: tuple[str, ...] = ()
    retry_failed_workload: bool = True

    @abstractmethod
    async def _create(self) -> None:
        """Send the Create of the present generation."""

    @abstractmethod
    def _refused(self, refusal: hook.QuotaFull | hook.Invalid) -> Wait:
        """Wait for room, go on to the next instance type, or raise."""

    @property
    def place(self) -> Aws:
        """The connection and region of the present generation, which a clear may have left behind."""
        place = self.memory.place
        moved = any(getattr(self.aws, key) != value for key, value in place.items())
        return self.aws.but(**place) if moved else self.aws

    @property
    def fallback_type(self) -> str:
        """The type that is being tried, or "" for the config's own."""
        return ("", *self.fallback_types[: self.memory.choice])[-1]

    @property
    def untried_types(self) -> tuple[str, ...]:
        return self.fallback_types[self.memory.choice :]

    def turn_to_start(self) -> asyncio.Lock:
        # A burst queues here, not at the pacer, so that a Create goes out just after its job is put on the ticket.
        return shared(("sagemaker creates", self.noun, self.place.key), asyncio.Lock)

    async def start(self) -> Wait | None:
        if self.terms.overdue(utcnow()):
            return Wait(f"The deadline passed while {self.label} waited for its turn", seconds=0)
        try:
            await self._create()
        except hook.NameTaken:
            return Wait(f"Waiting for {self.label} to become visible", seconds=2)
        except (hook.QuotaFull, hook.Invalid) as refusal:
            return self._refused(refusal)
        return None

    def _is_about_the_type(self, refusal: hook.Invalid) -> bool:
        # On a fallback only the instance type has changed, so it is the type that SageMaker refuses.
        return bool(self.fallback_types and (self.memory.choice or self.size()[0] in str(refusal)))

    def _may_yet_appear(self) -> bool:
        """Say whether a Create that was sent may still be out of sight."""
        sent_at = None if self.memory.created_at else self.memory.started_at or self._unsure_since
        return sent_at is not None and utcnow() < sent_at + self.settle_time

    async def _is_ours(self, found: Resource) -> bool:
        """Say whether what has the name is this task's. The first time that it is, remember it."""
        memory = self.memory
        if memory.created_at:
            return found.is_from(memory.created_at)
        if not memory.request_hash or memory.inherited:  # Otherwise SageMaker has just accepted it from us.
            tags = await hook.owner_tags(self.place, found, self.settle_time if memory.reserved else None)
            if tags is None or tags.owner != self.terms.owner:
                return False
            memory = memory.but(request_hash=tags.request_hash, due_at=tags.deadline)
        self.memory = memory.but(started_at=memory.started_at or utcnow(), created_at=found.created_at, arn=found.arn)
        return True

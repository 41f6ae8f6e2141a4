"""What an endpoint's task remembers."""

from __future__ import annotations

import math
from datetime import datetime, timedelta
from typing import Any, Self

from mlfleet.core.errors import FleetError, TimedOut
from mlfleet.core.jobs.goal import JobNotes
from mlfleet.core.reconcile.steps import Memory
from mlfleet.sagemaker.model import Cause
from mlfleet.sagemaker.state import CreatedMemory


class Doom(Memory):
    """Why a generation is being deleted. It is stored first, since a deleted endpoint cannot be asked."""

    reason: str
    #: None if the task does not fail for it, and another endpoint takes its place.
    cause: Cause | None = None
    timed_out: bool = False
    log: str = ""

    def error(self, *, retry_failed_workload: bool) -> FleetError:
        cause = self.cause or Cause.LOST
        kind = TimedOut if self.timed_out else cause.error
        quoted = f"\nThe end of its container's log:\n{self.log}" if self.log else ""
        return kind(self.reason + quoted, retryable=cause.is_retried(retry_failed_workload), details={"log": self.log})

    def record(self, created_at: datetime | None, gone_at: datetime, instances: int) -> dict[str, Any]:
        """AWS does not say which part of an endpoint's life is billed, so all counts unless it had no instance."""
        life = gone_at - created_at if created_at and self.cause is not Cause.CAPACITY else timedelta()
        return {
            "cause": self.cause and self.cause.value,
            "failure_reason": self.reason,
            "billable_seconds": max(math.ceil(life.total_seconds()), 0) * instances,
        }


class EndpointMemory(CreatedMemory):
    #: The type and the number of its instances, for a goal that has only this memory.
    size: tuple[str, int] = ("", 0)
    doom: Doom | None = None

    def condemned(self, doom: Doom) -> Self:
        return self.but(doom=doom, stop_asked=True)


class EndpointNotes(JobNotes):
    #: Why the endpoint could not be created yet.
    blocked: str = ""
    #: The name under which nothing is left.
    removed: str = ""

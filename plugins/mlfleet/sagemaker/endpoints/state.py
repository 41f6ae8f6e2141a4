"""What an endpoint's task remembers."""

from __future__ import annotations

import math
from datetime import datetime, timedelta
from typing import Any, Self

from mlfleet.core.errors import FleetError, NoCapacity, TimedOut, WorkFailed
from mlfleet.core.jobs.goal import JobMemory, JobNotes
from mlfleet.core.reconcile.steps import Memory
from mlfleet.sagemaker.model import Cause


class Doom(Memory):
    """Why a generation is being deleted. It is stored first, since a deleted endpoint cannot be asked."""

    reason: str
    #: None if the task does not fail for it, and another endpoint takes its place.
    cause: Cause | None = None
    timed_out: bool = False
    log: str = ""

    def error(self, *, retry_failed_workload: bool) -> FleetError:
        starved = self.cause in (Cause.CAPACITY, Cause.QUOTA, Cause.TICKET)
        kind = TimedOut if self.timed_out else NoCapacity if starved else WorkFailed
        quoted = f"\nThe end of its container's log:\n{self.log}" if self.log else ""
        retryable = (self.cause or Cause.LOST).is_retried(retry_failed_workload)
        return kind(self.reason + quoted, retryable=retryable, details={"log": self.log})

    def record(self, created_at: datetime | None, gone_at: datetime, instances: int) -> dict[str, Any]:
        """AWS does not say which part of an endpoint's life is billed, so all counts unless it had no instance."""
        life = gone_at - created_at if created_at and self.cause is not Cause.CAPACITY else timedelta()
        return {
            "cause": self.cause and self.cause.value,
            "failure_reason": self.reason[:200],  # The task state store holds only 64 kB.
            "billable_seconds": max(math.ceil(life.total_seconds()), 0) * instances,
        }


class EndpointMemory(JobMemory):
    #: Set once the endpoint is known to be ours.
    created_at: datetime | None = None
    arn: str = ""
    request_hash: str = ""
    due_at: datetime | None = None
    #: Which instance type is being tried: 0 is the config's own, 1 the first fallback.
    choice: int = 0
    #: A fingerprint of the request whose model and config this try has made or found.
    staged: str = ""
    #: The type and the number of its instances, for a goal that has only this memory.
    size: tuple[str, int] = ("", 0)
    doom: Doom | None = None
    earlier: tuple[dict[str, Any], ...] = ()

    def condemned(self, doom: Doom) -> Self:
        return self.but(doom=doom, stop_asked=True)


class EndpointNotes(JobNotes):
    #: Why the endpoint could not be created yet.
    blocked: str = ""
    #: The name under which nothing is left.
    removed: str = ""

"""What the task of a job or an endpoint remembers."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Self

from mlfleet.core.jobs.goal import JobMemory, JobNotes
from mlfleet.sagemaker.progress import ProgressNotes

#: The task state store holds only 64 kB.
_KEPT_ATTEMPTS, _KEPT_CHARACTERS = 30, 200


class CreatedMemory(JobMemory):
    #: Set once the work is known to be ours. With these, a wait needs neither Describe nor ListTags.
    created_at: datetime | None = None
    arn: str = ""
    request_hash: str = ""
    #: The deadline in its tags, if those were read.
    due_at: datetime | None = None
    #: Which instance type is being tried: 0 is the config's own, 1 the first fallback.
    choice: int = 0
    #: A fingerprint of the request for which this try has done all that comes before the Create.
    staged: str = ""
    earlier: tuple[dict[str, Any], ...] = ()

    def after(self, attempt: dict[str, Any]) -> Self:
        """Return this memory with one more earlier attempt."""
        reason = attempt["failure_reason"] and attempt["failure_reason"][:_KEPT_CHARACTERS]
        return self.but(earlier=(*self.earlier, attempt | {"failure_reason": reason})[-_KEPT_ATTEMPTS:])


class SageMakerMemory(CreatedMemory):
    role_arn: str = ""
    region: str = ""
    #: For a detached job on a training plan.
    plan_ends_at: datetime | None = None
    #: For a test's job, the folder in S3 that brings it its secrets.
    carrier: str = ""


class SageMakerNotes(JobNotes, ProgressNotes):
    """The notes of the job rules, and what has been logged of the job."""

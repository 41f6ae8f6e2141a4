"""What a job's task remembers."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from mlfleet.core.jobs.goal import JobMemory, JobNotes
from mlfleet.sagemaker.progress import ProgressNotes


class SageMakerMemory(JobMemory):
    #: Set once the job is known to be ours. With these, a wait needs neither Describe nor ListTags.
    created_at: datetime | None = None
    arn: str = ""
    request_hash: str = ""
    #: Which instance type is being tried: 0 is the config's own, 1 the first fallback.
    choice: int = 0
    #: A fingerprint of the request whose inputs this try has checked and whose uploads it has made.
    staged: str = ""
    role_arn: str = ""
    region: str = ""
    #: For a detached job on a training plan.
    plan_ends_at: datetime | None = None
    #: For a test's job, the folder in S3 that brings it its secrets.
    carrier: str = ""
    earlier: tuple[dict[str, Any], ...] = ()


class SageMakerNotes(JobNotes, ProgressNotes):
    """The notes of the job rules, and what has been logged of the job."""

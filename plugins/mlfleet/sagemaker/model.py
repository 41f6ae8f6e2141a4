"""A job as SageMaker reports it, and what its statuses mean."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from enum import StrEnum, auto
from itertools import pairwise
from typing import Any

from mlfleet.core import secrets
from mlfleet.core.errors import FleetError, NoCapacity, WorkFailed
from mlfleet.core.jobs.goal import JobState
from mlfleet.core.secrets import HIDDEN, hide
from mlfleet.sagemaker.api import APIS, PROCESSING, TRAINING, Api, find, first
from mlfleet.sagemaker.resource import Resource

STARTING_STATUSES = ("Starting", "Pending")
ENDED_STATUSES = ("Completed", "Failed", "Stopped", "Deleting")

_STATES = {
    "InProgress": JobState.RUNNING,
    "Stopping": JobState.STOPPING,
    "Completed": JobState.SUCCEEDED,
    "Failed": JobState.FAILED,
    "Stopped": JobState.FAILED,
    "Deleting": JobState.FAILED,
}
_EXPLAINED = {"Pending": "Pending, waiting for capacity", "Interrupted": "Interrupted, waiting for spot capacity"}


class Cause(StrEnum):
    """Why a try failed, as ``cause`` in the ``outcome`` XCom's details."""

    WORKLOAD = auto()
    MAX_RUNTIME = auto()
    TIMEOUT = auto()
    RULE = auto()
    REQUEST = auto()
    STOPPED = auto()
    INFRASTRUCTURE = auto()
    LOST = auto()
    CAPACITY = auto()
    QUOTA = auto()
    TICKET = auto()

    @property
    def error(self) -> type[FleetError]:
        return NoCapacity if self in (Cause.CAPACITY, Cause.QUOTA, Cause.TICKET) else WorkFailed

    def is_retried(self, retry_failed_workload: bool) -> bool:
        if self in (Cause.QUOTA, Cause.TICKET):
            return False
        return retry_failed_workload or self in (Cause.INFRASTRUCTURE, Cause.LOST, Cause.CAPACITY)


#: The endings that the job brought on itself.
OWN_CAUSES = (Cause.WORKLOAD, Cause.REQUEST, Cause.MAX_RUNTIME, Cause.RULE)
_BY_REASON = {"AlgorithmError": Cause.WORKLOAD, "ClientError": Cause.REQUEST, "CapacityError": Cause.CAPACITY}


class SageMakerJob(Resource):
    @classmethod
    def of(cls, found: Resource | None) -> SageMakerJob | None:
        return cls(**vars(found)) if found else None

    @property
    def api(self) -> Api:
        return next(api for api in APIS if api.kind == self.kind)

    @property
    def title(self) -> str:
        return f"{self.api.name} job {self.name}"

    @property
    def started_at(self) -> datetime | None:
        return self.description.get(f"{self.api.name}StartTime")

    @property
    def ended_at(self) -> datetime:
        """When a job that has ended did so."""
        ended: datetime = self.description.get(f"{self.api.name}EndTime") or self.description.get(
            "LastModifiedTime", self.created_at
        )
        return ended

    @property
    def state(self) -> JobState:
        if self.status not in _STATES:
            raise WorkFailed(
                f"{self.title} has the status {self.status!r}, which this release of mlfleet does "
                "not know; check the job in the console, and upgrade",
                details={"cause": Cause.INFRASTRUCTURE.value, "job_name": self.name},
            )
        return _STATES[self.status]

    @property
    def progress(self) -> str:
        # While a job stops, the service goes on showing the secondary status that it had before.
        if self.status == "Stopping" or self.secondary in ("", self.status):
            return f"{self.title} is {self.status}"
        return f"{self.title} is {self.status}: {_EXPLAINED.get(self.secondary, self.secondary)}"

    @property
    def cause(self) -> Cause | None:
        if self.status == "Failed":
            kind = self.description.get("FailureReason", "").partition(":")[0].strip()
            return _BY_REASON.get(kind, Cause.INFRASTRUCTURE)
        if self.status == "Stopped":
            return self._why_stopped()
        return Cause.LOST if self.status == "Deleting" else None

    @property
    def ending(self) -> str:
        """Say how the job failed."""
        if self.status == "Failed":
            return f"{self.title} failed: {self.failure_reason or 'SageMaker gave no reason'}"
        spot = "MaxWaitTimeInSeconds" if self.secondary == "MaxWaitTimeExceeded" else ""
        how = {
            Cause.MAX_RUNTIME: f"ran past its {spot or 'MaxRuntimeInSeconds'} and was stopped",
            Cause.CAPACITY: f"waited past its {spot or 'MaxPendingTimeInSeconds'} for capacity and was stopped",
            Cause.LOST: "is being deleted, so its outcome is not known",
        }
        return f"{self.title} {how.get(self.cause or Cause.STOPPED, 'was stopped before it finished')}"

    @property
    def would_overrun_again(self) -> bool:
        """A spot job trained until its time was up, and kept no checkpoint from which another could go on."""
        overran = self.secondary == "MaxWaitTimeExceeded" and self.cause is Cause.MAX_RUNTIME
        return overran and "CheckpointConfig" not in self.description

    @property
    def lacks_instances(self) -> bool:
        """It has never had instances and is waiting for them, not merely starting. It must have been described."""
        if self.started_at or not self.description or self.secondary not in STARTING_STATUSES:
            return False
        message = "".join(list(find(self.description, "SecondaryStatusTransitions[].StatusMessage").values())[-1:])
        return (
            self.secondary == "Pending"
            or "capacity" in message.lower()
            or bool(self.description.get("EnableManagedSpotTraining"))
        )

    @property
    def failure_reason(self) -> str | None:
        reason = self.description.get("FailureReason")
        return without_variables(reason, self.description) if reason else None

    @property
    def rules(self) -> dict[str, str]:
        # With profiling turned off, a profiler rule can stay InProgress for ever.
        kinds = ["Debug"] if self.description.get("ProfilingStatus") == "Disabled" else ["Debug", "Profiler"]
        return {
            rule.get("RuleConfigurationName", ""): rule.get("RuleEvaluationStatus", "InProgress")
            for kind in kinds
            for rule in self.description.get(f"{kind}RuleEvaluationStatuses", [])
        }

    def attempt(self) -> dict[str, Any]:
        """Return how the job went and what it cost."""
        started, ended = self.started_at, self.description.get(f"{self.api.name}EndTime")
        ran = math.ceil((ended - started).total_seconds()) if started and ended else 0
        instance_type, instances = instances_of(self.description)
        return {
            "job_name": self.name,
            "status": self.status,
            "secondary_status": None if self.status == "Stopping" else self.secondary or None,
            "cause": self.cause and self.cause.value,
            "failure_reason": self.failure_reason,
            "instance_type": instance_type,
            "instances": instances,
            "created_at": _iso(self.created_at),
            "started_at": started and _iso(started),
            "ended_at": ended and _iso(ended),
            "billable_seconds": self.description.get("BillableTimeInSeconds", ran) * instances,
        }

    def report(self) -> dict[str, Any]:
        """Return the attempt with what it produced."""
        # The service names an output for every job, also one that wrote none or only part of one.
        output = first(self.description, self.api.outputs) if self.status == "Completed" else None
        if self.api is PROCESSING:
            named = find(self.description, "ProcessingOutputConfig.Outputs[]").values() if output else ()
            outputs = {each["OutputName"]: each["S3Output"]["S3Uri"] for each in named if "S3Output" in each}
            return self.attempt() | {"output_uri": output, "outputs": outputs}
        if self.api is not TRAINING:
            return self.attempt() | {"output_uri": output}
        metrics = {each["MetricName"]: each.get("Value") for each in self.description.get("FinalMetricDataList", [])}
        return self.attempt() | {
            "model_uri": output,
            "output_uri": self._output_uri(),
            "metrics": plain(metrics),
            "rules": self.rules,
        }

    def result(self) -> dict[str, Any]:
        """Return the report and, as the Amazon provider does, the description under its kind's name."""
        return self.report() | {self.api.name: redacted(self.description)}

    def _why_stopped(self) -> Cause:
        """Only some limits have a status of their own. The others show in the job's times."""
        limits, life = self.description.get("StoppingCondition", {}), (self.ended_at - self.created_at).total_seconds()
        ran = (self.ended_at - self.started_at).total_seconds() if self.started_at else 0
        if self.secondary == "MaxWaitTimeExceeded":  # That limit counts waiting and running together.
            mostly_trained = self.started_at and self.description.get("TrainingTimeInSeconds", ran) >= life / 2
            return Cause.MAX_RUNTIME if mostly_trained else Cause.CAPACITY
        overran = self.api is PROCESSING and ran >= limits.get("MaxRuntimeInSeconds", self.api.default_runtime)
        if overran or self.secondary == "MaxRuntimeExceeded":
            return Cause.MAX_RUNTIME
        starved = not self.started_at and life >= limits.get("MaxPendingTimeInSeconds", math.inf)
        return Cause.CAPACITY if starved else Cause.STOPPED

    def _output_uri(self) -> str | None:
        output = self.description.get("OutputDataConfig", {})
        if not output.get("S3OutputPath"):
            return None
        name = "output/" if output.get("CompressionType") == "NONE" else "output.tar.gz"
        return f"{output['S3OutputPath'].rstrip('/')}/{self.name}/output/{name}"


def resources_of(job: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a request or description that asks for instances."""
    return next((found for api in APIS if (found := first(job, api.resources))), {})


def instances_of(job: Mapping[str, Any]) -> tuple[str | None, int]:
    """Return the instance type and count of a request or description. The type is None unless there is just one."""
    resources = resources_of(job)
    if groups := resources.get("InstanceGroups"):
        kinds = {group["InstanceType"] for group in groups}
        return kinds.pop() if len(kinds) == 1 else None, sum(group["InstanceCount"] for group in groups)
    count = resources.get("SelectedInstanceCount") or resources.get("InstanceCount") or 1
    return resources.get("SelectedInstanceType") or resources.get("InstanceType"), count


def secrets_in(job: Mapping[str, Any]) -> list[str]:
    """Return what looks like a secret among a request's or a description's variables and arguments."""
    words = first(job, "AppSpecification.ContainerArguments", [])
    return secrets.find([*_environments(job), job.get("HyperParameters", {}), words, dict(pairwise(words))])


def without_variables(text: str, job: Mapping[str, Any]) -> str:
    """Hide every environment value in a text that goes into an XCom: a name need not show that its value is secret."""
    return hide(text, [*secrets_in(job), *(value for variables in _environments(job) for value in variables.values())])


def redacted(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return a job's or a model's description as plain JSON that may go into an XCom."""
    shown: dict[str, Any] = plain(description)
    for variables in _environments(shown):
        variables.update(dict.fromkeys(variables, HIDDEN))
    found = secrets_in(description)
    for name, value in shown.get("HyperParameters", {}).items():
        if secrets.is_secret_name(name) or hide(value, found) != value:
            shown["HyperParameters"][name] = HIDDEN
    if words := first(shown, "AppSpecification.ContainerArguments"):
        words[:] = [hide(word, found) for word in words]
    for key in shown.keys() & {"FailureReason", "ExitMessage"}:
        shown[key] = without_variables(shown[key], description)
    return shown


def _environments(job: Mapping[str, Any]) -> list[dict[str, str]]:
    paths = ("Environment", "PrimaryContainer.Environment", "Containers[].Environment")
    return [found for part in (job, job.get("Model", {})) for path in paths for found in find(part, path).values()]


def _iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat()


def plain(value: Any) -> Any:
    # A diverged loss is NaN, which PostgreSQL refuses in an XCom.
    return json.loads(json.dumps(value, default=_iso), parse_constant=lambda _: None)

"""A model, an endpoint config or an endpoint as SageMaker reports it, and what an endpoint's statuses mean."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from mlfleet.sagemaker.api import console_page
from mlfleet.sagemaker.model import Cause

#: The ``JobRef.system`` of endpoints, and the ``job_type`` of the pool in which they queue by default.
SYSTEM, JOB_TYPE = "sagemaker_endpoint", "inference"
LOG_GROUPS = "/aws/sagemaker/Endpoints/"

#: SageMaker refuses to delete an endpoint in these.
_IN_PROGRESS = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_CAUSES = {
    Cause.CAPACITY: re.compile(r"InsufficientInstanceCapacity|Unable to provision", re.I),
    Cause.WORKLOAD: re.compile(r"health check|model process exited|CannotStartContainer", re.I),
    Cause.REQUEST: re.compile(r"model data|\bimage\b|\brole\b", re.I),
}


class Kind(StrEnum):
    """As in ``Create<kind>``, and in the order in which they are deleted."""

    ENDPOINT = "Endpoint"
    CONFIG = "EndpointConfig"
    MODEL = "Model"

    @property
    def name_key(self) -> str:
        return f"{self}Name"


@dataclass(frozen=True, slots=True)
class Resource:
    """One look at a model, a config or an endpoint. From a listing, ``description`` is only a summary."""

    kind: Kind
    description: Mapping[str, Any] = field(repr=False)

    @property
    def name(self) -> str:
        return str(self.description[self.kind.name_key])

    @property
    def arn(self) -> str:
        return str(self.description[f"{self.kind}Arn"])

    @property
    def created_at(self) -> datetime:
        created: datetime = self.description["CreationTime"]
        return created.astimezone(UTC)

    def is_from(self, created_at: datetime) -> bool:
        """Tell it from a later one of the same name. List and Describe may round the time differently."""
        return abs((self.created_at - created_at).total_seconds()) < 1

    @property
    def status(self) -> str:
        return str(self.description.get("EndpointStatus", ""))

    @property
    def in_progress(self) -> bool:
        return self.status in _IN_PROGRESS

    @property
    def serves(self) -> bool:
        """An endpoint can be InService with no instance."""
        variants = self.description.get("ProductionVariants", ())
        starved = any(each.get("DesiredInstanceCount") and each.get("CurrentInstanceCount") == 0 for each in variants)
        return self.status == "InService" and not starved

    @property
    def cause(self) -> Cause | None:
        """Why the endpoint will never serve, if it will not."""
        if self.status == "Deleting":
            return Cause.STOPPED
        if self.in_progress or self.status == "InService":
            return None
        reason = self.description.get("FailureReason", "")
        return next((cause for cause, words in _CAUSES.items() if words.search(reason)), Cause.INFRASTRUCTURE)

    @property
    def progress(self) -> str:
        lacking = ", with no instance yet" if self.status == "InService" and not self.serves else ""
        return f"Endpoint {self.name} is {self.status}{lacking}"


def pages_of(region: str, name: str) -> dict[str, str]:
    """Return an endpoint's pages in the console, by their titles."""
    group = (LOG_GROUPS + name).replace("/", "$252F")
    return {
        "SageMaker": console_page(region, "sagemaker", f"/endpoints/{name}"),
        "CloudWatch": console_page(region, "cloudwatch", f"logsV2:log-groups/log-group/{group}"),
    }


def variants_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [*config.get("ProductionVariants", ()), *config.get("ShadowProductionVariants", ())]


def size_of(config: Mapping[str, Any]) -> tuple[str | None, int]:
    """Return a config's instance type and count. The type is None unless every variant has the same."""
    variants = variants_of(config)
    types = {None if each.get("InstancePools") else each.get("InstanceType") for each in variants}
    return types.pop() if len(types) == 1 else None, sum(each.get("InitialInstanceCount", 0) for each in variants)

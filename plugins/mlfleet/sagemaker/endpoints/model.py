"""What an endpoint's description and its config mean."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from mlfleet.sagemaker.api import console_page
from mlfleet.sagemaker.model import Cause
from mlfleet.sagemaker.resource import Resource

#: The ``JobRef.system`` of endpoints, and the ``job_type`` of the pool in which they queue by default.
SYSTEM, JOB_TYPE = "sagemaker_endpoint", "inference"
LOG_GROUPS = "/aws/sagemaker/Endpoints/"

_CAUSES = {
    Cause.CAPACITY: re.compile(r"InsufficientInstanceCapacity|Unable to provision", re.I),
    Cause.WORKLOAD: re.compile(r"health check|model process exited|CannotStartContainer", re.I),
    Cause.REQUEST: re.compile(r"model data|\bimage\b|\brole\b", re.I),
}


def serves(endpoint: Resource) -> bool:
    """An endpoint can be InService with no instance."""
    variants = endpoint.description.get("ProductionVariants", ())
    starved = any(each.get("DesiredInstanceCount") and each.get("CurrentInstanceCount") == 0 for each in variants)
    return endpoint.status == "InService" and not starved


def cause_of(endpoint: Resource) -> Cause | None:
    """Say why the endpoint will never serve, if it will not."""
    if endpoint.status == "Deleting":
        return Cause.STOPPED
    if endpoint.in_progress or endpoint.status == "InService":
        return None
    reason = endpoint.description.get("FailureReason", "")
    return next((cause for cause, words in _CAUSES.items() if words.search(reason)), Cause.INFRASTRUCTURE)


def progress_of(endpoint: Resource) -> str:
    lacking = ", with no instance yet" if endpoint.status == "InService" and not serves(endpoint) else ""
    return f"Endpoint {endpoint.name} is {endpoint.status}{lacking}"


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

"""What endpoints need of Airflow's own identity."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mlfleet.core.identity import TAG_PREFIX
from mlfleet.core.registry.permissions import Grant, bucket_arn, pass_role, use_key
from mlfleet.sagemaker.api import find, s3_addresses
from mlfleet.sagemaker.endpoints.model import LOG_GROUPS, Kind
from mlfleet.sagemaker.endpoints.request import MODEL_DATA, ROLE

_ALL = tuple(f"arn:aws:sagemaker:*:*:{kind}/*" for kind in ("endpoint", "endpoint-config", "model"))


def endpoint_grants(parts: Mapping[str, Any]) -> Iterator[Grant]:
    """``parts`` are the Create requests, by kind."""
    making, tagged = "Make endpoints, only with our tags", {"Null": {f"aws:RequestTag/{TAG_PREFIX}format": "false"}}
    yield Grant(making, tuple(f"sagemaker:Create{kind}" for kind in parts), _ALL, tagged)
    yield Grant(making, ("sagemaker:AddTags",), _ALL, {"Null": {"sagemaker:TaggingAction": "false"}})
    yield from _watch_and_delete()
    groups = f"arn:aws:logs:*:*:log-group:{LOG_GROUPS}*"
    yield Grant("Read endpoints' logs", ("logs:DescribeLogStreams", "logs:GetLogEvents"), (groups,))
    for role in (find(parts, ROLE) | find(parts, "EndpointConfig.ExecutionRoleArn")).values():
        yield from pass_role(role, "sagemaker.amazonaws.com")
    models = tuple(map(bucket_arn, s3_addresses(parts, *MODEL_DATA).values()))
    yield Grant("Check that a job's input exists", ("s3:ListBucket",), models)
    for key in find(parts, "EndpointConfig.KmsKeyId").values():
        yield use_key("Encrypt a job's volume", ("kms:CreateGrant", "kms:DescribeKey"), key)


def sweep_grants() -> Iterator[Grant]:
    yield Grant("Find abandoned endpoints", ("sagemaker:ListEndpointConfigs", "sagemaker:ListModels"))
    yield from _watch_and_delete()


def _watch_and_delete() -> Iterator[Grant]:
    yield Grant("Watch endpoints", (*(f"sagemaker:Describe{kind}" for kind in Kind), "sagemaker:ListTags"), _ALL)
    yield Grant("Watch endpoints", ("sagemaker:ListEndpoints",))
    ours = {"Null": {f"aws:ResourceTag/{TAG_PREFIX}format": "false"}}
    deleting = tuple(f"sagemaker:Delete{kind}" for kind in Kind)
    yield Grant("Delete endpoints, only those with our tags", deleting, _ALL, ours)

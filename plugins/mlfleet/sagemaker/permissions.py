"""What jobs and endpoints need of Airflow's own identity. What they read and write is their role's business."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlfleet.core.identity import TAG_PREFIX
from mlfleet.core.registry.permissions import Grant, bucket_arn, objects_arn, pass_role, use_key
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.sagemaker.api import APIS, TRANSFORM, Api, first, s3_addresses
from mlfleet.sagemaker.endpoints.model import LOG_GROUPS
from mlfleet.sagemaker.endpoints.request import MODEL_DATA, ROLE, EndpointRequest
from mlfleet.sagemaker.request import JobConfig, S3Operations
from mlfleet.sagemaker.resource import Kind
from mlfleet.sagemaker.system import Region
from mlfleet.sagemaker.transform_models import MODEL_TAG

_WITH_OUR_TAGS = {"Null": {f"aws:RequestTag/{TAG_PREFIX}format": "false"}}
_HAS_OUR_TAGS = {"Null": {f"aws:ResourceTag/{TAG_PREFIX}format": "false"}}
#: It lets tags be written only by a Create, so that nobody's job can be made to look like ours.
_ON_CREATE = {"Null": {"sagemaker:TaggingAction": "false"}}
_HOSTED = tuple(f"arn:aws:sagemaker:*:*:{kind}/*" for kind in ("endpoint", "endpoint-config", "model"))
_READ_LOGS = ("logs:DescribeLogStreams", "logs:GetLogEvents")


def grants(loaded: LoadedFiles) -> Iterator[Grant]:
    for api, job in job_files(loaded):
        yield from job_grants(api, job.request)
        yield from _s3_grants(job.s3_operations)
    for endpoint in (each for each in loaded.values() if isinstance(each, EndpointRequest)):
        yield from endpoint_grants(endpoint.parts)
        yield from _s3_grants(endpoint.s3_operations)
    if any(isinstance(place, Region) for _, place in loaded.get("janitor.yaml", ())):
        yield Grant("Find abandoned jobs", ("sagemaker:Search",))
        for api in APIS:
            yield from _watch_and_stop(api)
        yield Grant("Find abandoned endpoints", ("sagemaker:ListEndpointConfigs", "sagemaker:ListModels"))
        yield from _watch_and_delete()


def job_files(loaded: LoadedFiles) -> Iterator[tuple[Api, JobConfig]]:
    for name, model in loaded.items():
        if isinstance(model, JobConfig):
            yield next(api for api in APIS if name.startswith(f"{api.name.lower()}/")), model


def job_grants(api: Api, request: Mapping[str, Any]) -> Iterator[Grant]:
    yield Grant("Start jobs, only with our tags", (f"sagemaker:Create{api.kind}",), (_jobs(api),), _WITH_OUR_TAGS)
    yield Grant("Start jobs, only with our tags", ("sagemaker:AddTags",), (_jobs(api),), _ON_CREATE)
    yield from _watch_and_stop(api)
    yield Grant("Read jobs' logs", _READ_LOGS, (f"arn:aws:logs:*:*:log-group:{api.log_group}:*",))
    yield from _what_it_names(request, [api.role], [api.inputs, api.code], f"{api.resources}.VolumeKmsKeyId")
    if plan := first(request, "ResourceConfig.TrainingPlanArn"):
        reserved = tuple(f"arn:aws:sagemaker:*:*:{kind}/*" for kind in ("training-plan", "reserved-capacity"))
        yield Grant("Start jobs on a training plan", (f"sagemaker:Create{api.kind}",), reserved)
        yield Grant("Read when a training plan ends", ("sagemaker:DescribeTrainingPlan",), (plan,))
    if api is TRANSFORM:
        models = ("arn:aws:sagemaker:*:*:model/*",)
        making = ("sagemaker:CreateModel",) if "Model" in request else ()
        yield Grant("Make and read a transform job's model", (*making, "sagemaker:DescribeModel"), models)
        if making:
            yield Grant("Make and read a transform job's model", ("sagemaker:AddTags",), models, _ON_CREATE)
            deleting, ours = "Delete a transform job's model", {"Null": {f"aws:ResourceTag/{MODEL_TAG}": "false"}}
            yield Grant(deleting, ("sagemaker:ListModels",))
            yield Grant(deleting, ("sagemaker:ListTags",), models)
            yield Grant(deleting, ("sagemaker:DeleteModel",), models, ours)


def endpoint_grants(parts: Mapping[str, Any]) -> Iterator[Grant]:
    """``parts`` are the Create requests, by kind."""
    making = "Make endpoints, only with our tags"
    yield Grant(making, tuple(f"sagemaker:Create{kind}" for kind in parts), _HOSTED, _WITH_OUR_TAGS)
    yield Grant(making, ("sagemaker:AddTags",), _HOSTED, _ON_CREATE)
    yield from _watch_and_delete()
    yield Grant("Read endpoints' logs", _READ_LOGS, (f"arn:aws:logs:*:*:log-group:{LOG_GROUPS}*",))
    yield from _what_it_names(parts, [ROLE, "EndpointConfig.ExecutionRoleArn"], MODEL_DATA, "EndpointConfig.KmsKeyId")


def _what_it_names(
    request: Mapping[str, Any], roles: Sequence[str], inputs: Sequence[str], key: str
) -> Iterator[Grant]:
    """Allow the use of the roles, the inputs and the volume's key that are at these paths of a request."""
    for role in filter(None, (first(request, path) for path in roles)):
        yield from pass_role(role, "sagemaker.amazonaws.com")
    buckets = tuple(map(bucket_arn, s3_addresses(request, *inputs).values()))
    yield Grant("Check that a job's input exists", ("s3:ListBucket",), buckets)
    if key_id := first(request, key):
        yield use_key("Encrypt a job's volume", ("kms:CreateGrant", "kms:DescribeKey"), key_id)


def _s3_grants(operations: S3Operations) -> Iterator[Grant]:
    for upload in operations.uploads:
        target = objects_arn(f"s3://{upload.bucket}/{upload.key}", exact=True)
        yield Grant("Carry out `S3Operations`", ("s3:PutObject",), (target,))
        if not upload.tar:
            yield Grant("Carry out `S3Operations`", ("s3:GetObject",), (target,))
            yield Grant("Carry out `S3Operations`", ("s3:ListBucket",), (bucket_arn(upload.bucket),))
    for new in operations.buckets:
        yield Grant("Carry out `S3Operations`", ("s3:CreateBucket",), (bucket_arn(new.bucket),))


def _watch_and_stop(api: Api) -> Iterator[Grant]:
    # With a condition on its tags, a job that is absent would read as one that may not be seen.
    yield Grant("Watch jobs", (f"sagemaker:Describe{api.kind}", "sagemaker:ListTags"), (_jobs(api),))
    yield Grant("Watch jobs", (f"sagemaker:List{api.kind}s",))
    yield Grant("Stop jobs, only those with our tags", (f"sagemaker:Stop{api.kind}",), (_jobs(api),), _HAS_OUR_TAGS)


def _watch_and_delete() -> Iterator[Grant]:
    yield Grant("Watch endpoints", (*(f"sagemaker:Describe{kind}" for kind in Kind), "sagemaker:ListTags"), _HOSTED)
    yield Grant("Watch endpoints", ("sagemaker:ListEndpoints",))
    deleting = tuple(f"sagemaker:Delete{kind}" for kind in Kind)
    yield Grant("Delete endpoints, only those with our tags", deleting, _HOSTED, _HAS_OUR_TAGS)


def _jobs(api: Api) -> str:
    return f"arn:aws:sagemaker:*:*:{api.name.lower()}-job/*"

"""What SageMaker's jobs need of Airflow's own identity. What a job itself reads and writes is its role's business."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mlfleet.core.identity import TAG_PREFIX
from mlfleet.core.registry.permissions import Grant, bucket_arn, objects_arn, pass_role, use_key
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.sagemaker.api import APIS, TRANSFORM, Api, find, first, s3_addresses
from mlfleet.sagemaker.endpoints.permissions import endpoint_grants, sweep_grants
from mlfleet.sagemaker.endpoints.request import EndpointRequest
from mlfleet.sagemaker.request import JobConfig, S3Operations
from mlfleet.sagemaker.system import Region
from mlfleet.sagemaker.transform_models import MODEL_TAG

_OUR_TAG = f"{TAG_PREFIX}format"
#: It lets tags be written only by a Create, so that nobody's job can be made to look like ours.
_ON_CREATE = {"Null": {"sagemaker:TaggingAction": "false"}}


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
        yield from sweep_grants()


def job_files(loaded: LoadedFiles) -> Iterator[tuple[Api, JobConfig]]:
    for name, model in loaded.items():
        if isinstance(model, JobConfig):
            yield next(api for api in APIS if name.startswith(f"{api.name.lower()}/")), model


def job_grants(api: Api, request: Mapping[str, Any]) -> Iterator[Grant]:
    tagged = {"Null": {f"aws:RequestTag/{_OUR_TAG}": "false"}}
    yield Grant("Start jobs, only with our tags", (f"sagemaker:Create{api.name}Job",), (_jobs(api),), tagged)
    yield Grant("Start jobs, only with our tags", ("sagemaker:AddTags",), (_jobs(api),), _ON_CREATE)
    yield from _watch_and_stop(api)
    group = f"arn:aws:logs:*:*:log-group:{api.log_group}:*"
    yield Grant("Read jobs' logs", ("logs:DescribeLogStreams", "logs:GetLogEvents"), (group,))
    if role := first(request, api.role):
        yield from pass_role(role, "sagemaker.amazonaws.com")
    inputs = tuple(map(bucket_arn, s3_addresses(request, api.inputs, api.code).values()))
    yield Grant("Check that a job's input exists", ("s3:ListBucket",), inputs)
    for key in find(request, f"{api.resources}.VolumeKmsKeyId").values():
        yield use_key("Encrypt a job's volume", ("kms:CreateGrant", "kms:DescribeKey"), key)
    if plan := first(request, "ResourceConfig.TrainingPlanArn"):
        reserved = tuple(f"arn:aws:sagemaker:*:*:{kind}/*" for kind in ("training-plan", "reserved-capacity"))
        yield Grant("Start jobs on a training plan", (f"sagemaker:Create{api.name}Job",), reserved)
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
    yield Grant("Watch jobs", (f"sagemaker:Describe{api.name}Job", "sagemaker:ListTags"), (_jobs(api),))
    yield Grant("Watch jobs", (f"sagemaker:List{api.name}Jobs",))
    ours = {"Null": {f"aws:ResourceTag/{_OUR_TAG}": "false"}}
    yield Grant("Stop jobs, only those with our tags", (f"sagemaker:Stop{api.name}Job",), (_jobs(api),), ours)


def _jobs(api: Api) -> str:
    return f"arn:aws:sagemaker:*:*:{api.name.lower()}-job/*"

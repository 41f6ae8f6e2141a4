"""The operator's ``config``: a Create call's request, plus the Amazon provider's ``S3Operations``."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import Field

from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import TAG_PREFIX, Owner, OwnerTags
from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import is_unset
from mlfleet.sagemaker.api import DAY, TRAINING, TRANSFORM, Api
from mlfleet.sagemaker.model import instances_of, resources_of
from mlfleet.sagemaker.schema import fit_request, is_instance_type

MAX_TAGS = 50
MAX_FALLBACKS = 10
MAX_UPLOAD_BYTES = 5 << 30
LEGAL_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
#: What ``job_name`` makes.
OUR_NAME = re.compile(r".+-[0-9a-f]{16}-\d+")

_NAME_LIMIT = 63
#: A date with a time of day, or seconds since 1970, and the fraction or the few random digits that may follow.
_FRESH = re.compile(r"(?<![0-9a-f])(?:20\d\d(?:[-_:T]?\d\d){4}|1\d{9})\d*(?:[-_:.][0-9a-f]{1,6}(?![0-9a-z]))*")
_NAMED_AFTER_THE_JOB = ("sagemaker_job_name", "S3OutputPath", "S3Output", "CheckpointConfig")
_ROLES = ("RoleArn", "ExecutionRoleArn")


class NewBucket(config.UserModel):
    bucket: str = Field(alias="Bucket")


class Upload(config.UserModel):
    path: str = Field(alias="Path")
    bucket: str = Field(alias="Bucket")
    key: str = Field(alias="Key")
    tar: bool = Field(default=False, alias="Tar")


class S3Operations(config.UserModel):
    buckets: tuple[NewBucket, ...] = Field(default=(), alias="S3CreateBucket")
    uploads: tuple[Upload, ...] = Field(default=(), alias="S3Upload")

    def sources(self) -> list[Path]:
        """Return the file or folder of each upload, once it is sure that all can be uploaded."""
        paths = [config.resolve(upload.path) for upload in self.uploads]
        for number, (upload, path) in enumerate(zip(self.uploads, paths, strict=True)):
            field = f"S3Operations.S3Upload[{number}].Path"
            if not path.exists():
                raise WrongRequest(f"{field}: there is no {path} on this machine")
            if path.is_dir() and not upload.tar:
                raise WrongRequest(f"{field}: {path} is a folder; set Tar to true, or name a file")
            if path.stat().st_size > MAX_UPLOAD_BYTES:
                raise WrongRequest(f"{field}: {path} is over the limit of 5 GiB; upload it in a task of its own")
        return paths


@dataclass(frozen=True)
class JobConfig:
    """``request`` has no name: the config's is only the ``prefix``. ``origin`` is what errors call the config.

    A transform job's request holds the model that is to be made for it, if any, under ``Model``.
    """

    origin: str
    prefix: str
    request: dict[str, Any]
    s3_operations: S3Operations


def load_config(source: config.Source, api: Api = TRAINING) -> JobConfig:
    document, origin = config.read(source, "config")
    given = dict(document)
    operations = config.validate(S3Operations, given.pop("S3Operations", None) or {}, f"{origin}: S3Operations")
    if api is TRANSFORM and given.keys() & {"Transform", "Model"}:
        request, problems = _fit_with_model(given)
    else:
        request, problems = fit_named(given, f"Create{api.name}Job", api.name_key)
    prefix = request.pop(api.name_key, "")
    if problems := problems or _conflicts(request):
        raise config.refusal(problems, origin)
    return JobConfig(origin, prefix, request, operations)


def fallback_types(value: Sequence[str] | str | None, first: str | None) -> tuple[str, ...]:
    """Read ``fallback_instance_types``: a list, or what a template makes of one. ``first`` is the config's."""
    if is_unset(value):
        return ()
    names = re.findall(r"[^\s,'\"\[\]()]+", value) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or len(names) > MAX_FALLBACKS or not all(map(is_instance_type, names)):
        raise WrongRequest(
            f"fallback_instance_types: give a list of at most {MAX_FALLBACKS} instance types, such as ['ml.g5.xlarge']"
        )
    if names and not first:
        raise WrongRequest("fallback_instance_types: these replace the config's InstanceType, so set that")
    return tuple(name for name in dict.fromkeys(names) if name != first)


def s3_channel(name: str, uri: str) -> dict[str, Any]:
    data = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": data}}


def set_instance_type(request: Mapping[str, Any], instance_type: str) -> None:
    resources = resources_of(request)
    if instance_type != resources.get("InstanceType"):
        resources["InstanceType"] = instance_type
        resources.pop("TrainingPlanArn", None)  # A plan holds instances of one type.


def without_parse_time(job: JobConfig) -> list[Any]:
    """Return the request and its uploads, without what was made anew when the DAG was parsed.

    The SageMaker SDK puts the time in the job's name, and that name wherever the job writes or is uploaded for.
    Anywhere else, such as in an image's tag or an input's address, a time means something.
    """
    uploads = job.s3_operations.uploads
    names = [job.prefix, job.request.get("Model", {}).get("ModelName", "")]
    fresh = {found for text in (*names, *(each.key for each in uploads)) for found in _FRESH.findall(text)}
    folders = tuple(f"s3://{each.bucket}/{posixpath.dirname(each.key) or each.key}" for each in uploads)

    def mask(value: Any, chosen: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: mask(each, chosen or key in _NAMED_AFTER_THE_JOB) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [mask(each, chosen) for each in value]
        if isinstance(value, str) and (chosen or value.strip('"').startswith(folders)):
            return _FRESH.sub(lambda found: "*" if found[0] in fresh else found[0], value)
        return value

    request = mask(job.request, False)
    if "Model" in request:
        request["Model"]["ModelName"] = mask(names[1], True)
    operations = job.s3_operations.model_dump()
    return [
        request,
        operations | {"uploads": [each | {"key": mask(each["key"], True)} for each in operations["uploads"]]},
    ]


def check_sized_for_ticket(job: JobConfig, api: Api) -> None:
    if instances_of(job.request)[0] is None:
        raise WrongRequest(
            f"{job.origin}: {api.resources}: a ticket is for one instance type; give InstanceType and "
            "InstanceCount, or InstanceGroups of a single type"
        )


def check_room_for_tags(request: Mapping[str, Any], owner_tags: OwnerTags, origin: str) -> None:
    if (room := MAX_TAGS - len(owner_tags.to_tags())) < len(request.get("Tags", [])):
        raise WrongRequest(f"{origin}: Tags: give at most {room}, since mlfleet needs the rest")


def job_name(prefix: str, owner: Owner, generation: int | str) -> str:
    """Return ``<prefix>-<task's key>-<generation>``, with the prefix cut and cleaned to make a legal name."""
    suffix = f"{owner.key}-{generation}"
    plain = unicodedata.normalize("NFKD", prefix or owner.task_id).encode("ascii", "ignore").decode()
    cleaned = re.sub(r"[^A-Za-z0-9]+", "-", plain).strip("-")[: _NAME_LIMIT - len(suffix) - 1].rstrip("-")
    return f"{cleaned or 'job'}-{suffix}"


def longest_life(request: Mapping[str, Any], api: Api) -> timedelta:
    """Return how long a job may rightly be live: its wait for instances, and its run."""
    limits = request.get("StoppingCondition", {})
    running = max(limits.get("MaxRuntimeInSeconds", api.default_runtime), limits.get("MaxWaitTimeInSeconds", 0))
    return timedelta(seconds=running + limits.get("MaxPendingTimeInSeconds", DAY))


def fit_named(given: object, operation: str, name_key: str, path: str = "") -> tuple[dict[str, Any], list[str]]:
    """Check a request whose name is only a prefix, and whose role may be given by name."""
    if not isinstance(given, Mapping):
        return {}, [f"{path}: write the request of {operation} here, as 'key: value' pairs"]
    name = given.get(name_key)
    role_names = {key: role for key in _ROLES if isinstance(role := given.get(key), str) and role and "/" not in role}
    # Stand-ins for the values that are settled later, and would be too short or too long as they are.
    request, problems = fit_request({**given, name_key: "x", **dict.fromkeys(role_names, "x" * 20)}, operation, path)
    if not isinstance(name, str | int | float | None):
        problems.append(f"{name_key}: give a single value")
    return request | role_names | {name_key: "" if name is None else str(name)}, problems


def _fit_with_model(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Check the Amazon provider's form, with the job under ``Transform`` and a model to make under ``Model``."""
    job, keys = given.get("Transform"), ("Model", "Transform", "S3Operations")
    model, problems = fit_named(given["Model"], "CreateModel", "ModelName", "Model") if given.get("Model") else ({}, [])
    if model and isinstance(job, Mapping):
        job = {**job, "ModelName": "x"}
    request, more = fit_named(job, "CreateTransformJob", TRANSFORM.name_key, "Transform")
    strange = [config.unknown_keys(unknown, keys)] if (unknown := [key for key in given if key not in keys]) else []
    return request | ({"Model": model} if model else {}), strange + problems + more


def tag_conflicts(request: Mapping[str, Any]) -> list[str]:
    keys = [tag["Key"] for tag in request.get("Tags", [])]
    problems = [f"Tags: {key!r} is mlfleet's own; choose another key" for key in keys if key.startswith(TAG_PREFIX)]
    problems += [f"Tags: {key!r} appears twice; keep one" for key in _repeated(keys)]
    return problems


def _conflicts(request: Mapping[str, Any]) -> list[str]:
    problems = tag_conflicts(request)
    channels = [channel["ChannelName"] for channel in request.get("InputDataConfig", [])]
    problems += [f"InputDataConfig: the channel {name!r} appears twice; rename one" for name in _repeated(channels)]
    resources = request.get("ResourceConfig", {})
    if resources.get("InstanceType") and resources.get("InstanceCount") == 0:
        problems.append("ResourceConfig.InstanceCount: must be at least 1")
    limits = request.get("StoppingCondition", {})
    running = limits.get("MaxRuntimeInSeconds", DAY)
    if request.get("EnableManagedSpotTraining") and limits.get("MaxWaitTimeInSeconds", 0) < running:
        problems.append(f"StoppingCondition.MaxWaitTimeInSeconds: a spot job needs it; give at least {running}")
    return problems


def _repeated(names: Sequence[str]) -> list[str]:
    return sorted({name for name in names if names.count(name) > 1})

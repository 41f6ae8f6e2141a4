"""The requests that SageMaker refuses, in its words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_NAME = r"[a-zA-Z0-9](-*[a-zA-Z0-9]){0,62}"
_S3_URI = r"(https|s3)://([^/]+)/?(.*)"
_ROLE = r"arn:aws[a-z\-]*:iam::\d{12}:role/?[a-zA-Z_0-9+=,.@\-_/]+"
_TAG = r"[\w\s.:/=+\-@]*"
_BUILT_IN_IMAGE = (
    r"\.amazonaws\.com(\.cn)?/(sagemaker-xgboost|xgboost|blazingtext|factorization-machines|forecasting-deepar|"
    r"image-classification|ipinsights|kmeans|knn|lda|linear-learner|ntm|object-detection|object2vec|pca|"
    r"randomcutforest|semantic-segmentation|seq2seq)([:@]|$)"
)


class Refusal(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> Refusal:
    return Refusal("ValidationException", message)


def check_create(kind: str, request: Mapping[str, Any]) -> None:
    _match(f"{kind.lower()}JobName", request.get(f"{kind}JobName"), _NAME, 63)
    if kind != "Transform":
        _match("roleArn", request.get("RoleArn"), _ROLE, 2048)
    if kind == "Training":
        _match("outputDataConfig.s3OutputPath", request.get("OutputDataConfig", {}).get("S3OutputPath"), _S3_URI, 1024)
    for number, channel in enumerate(request.get("InputDataConfig", []), 1):
        _match(f"inputDataConfig.{number}.member.channelName", channel.get("ChannelName"), r"[A-Za-z0-9.\-_]+", 64)
        if source := channel["DataSource"].get("S3DataSource"):
            _match(f"inputDataConfig.{number}.member.dataSource.s3DataSource.s3Uri", source["S3Uri"], _S3_URI, 1024)
    _check_metrics(request.get("AlgorithmSpecification", {}))
    _check_texts(request)


def _check_texts(request: Mapping[str, Any]) -> None:
    for field, most in (("Tags", 50), ("HyperParameters", 100), ("Environment", 100)):
        if len(request.get(field, ())) > most:
            raise _violation(field, request[field], f"have length less than or equal to {most}")
    for tag in request.get("Tags", []):
        _match("tags.member.key", tag["Key"], _TAG, 128)
        _match("tags.member.value", tag["Value"], _TAG, 256)
    for value in request.get("HyperParameters", {}).values():
        _match("hyperParameters", value, r"[\S\s]*", 2500)
    for name, value in request.get("Environment", {}).items():
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name) or len(value) > 512:
            raise _violation("environment", request["Environment"], "have valid keys and values")


def check_model(request: Mapping[str, Any]) -> None:
    _match("modelName", request.get("ModelName"), _NAME, 63)
    _match("executionRoleArn", request.get("ExecutionRoleArn"), _ROLE, 2048)
    _check_texts({"Tags": request.get("Tags", [])})


def check_hosting(kind: str, request: Mapping[str, Any]) -> None:
    """Check an ``Endpoint`` or an ``EndpointConfig``."""
    _match(f"e{kind[1:]}Name", request.get(f"{kind}Name"), _NAME, 63)
    _check_texts(request)


def over_quota(usage: str, limit: int, used: int, wanted: int) -> Refusal:
    return Refusal(
        "ResourceLimitExceeded",
        f"The account-level service limit '{usage} usage' is {limit} Instances, with current utilization of {used} "
        f"Instances and a request delta of {wanted} Instances. Please use AWS Service Quotas to request an increase "
        "for this quota.",
    )


def _check_metrics(algorithm: Mapping[str, Any]) -> None:
    if algorithm.get("MetricDefinitions") and re.search(_BUILT_IN_IMAGE, algorithm.get("TrainingImage", "")):
        raise invalid(
            "You can't override the metric definitions for Amazon SageMaker algorithms. Please retry the request "
            "without specifying metric definitions"
        )


def _match(field: str, value: str | None, pattern: str, longest: int) -> None:
    if value is None:
        raise _violation(field, value, "not be null")
    if len(value) > longest:
        raise _violation(field, value, f"have length less than or equal to {longest}")
    if not re.fullmatch(pattern, value):
        raise _violation(field, value, f"satisfy regular expression pattern: {pattern}")


def _violation(field: str, value: object, rule: str) -> Refusal:
    # The service echoes the value, secret or not.
    return invalid(
        f"1 validation error detected: Value '{value}' at '{field}' failed to satisfy constraint: Member must {rule}"
    )

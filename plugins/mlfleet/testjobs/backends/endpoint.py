"""The request for a test's endpoint, in the form that ``EndpointOperator`` takes."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.inputs.config import unknown_keys
from mlfleet.sagemaker.endpoints.request import load_config
from mlfleet.sagemaker.request import fallback_types
from mlfleet.testjobs.backends import JobFiles, extended
from mlfleet.testjobs.matrix.endpoint import handler_of
from mlfleet.testjobs.matrix.model import Cell
from mlfleet.testjobs.matrix.needs import MODEL_CHANNEL


def endpoint_request(test: Cell, job: Mapping[str, Any], files: JobFiles) -> dict[str, Any]:
    """The endpoint has the name, the role, the tags and the VPC of the job's request."""
    endpoint = test.endpoint
    assert endpoint
    variables = {name: text for name, text in endpoint.environment.items() if text is not None}
    if files.code and (handler := handler_of(test)):
        # The inference toolkit drops ".py" and imports the rest. With a slash it would find no handler.
        variables |= {"SAGEMAKER_PROGRAM": handler.replace("/", "."), "SAGEMAKER_SUBMIT_DIRECTORY": files.code.uri}
    tags = {"Tags": job["Tags"]} if "Tags" in job else {}
    container = {"Image": endpoint.image} | ({"Environment": variables} if variables else {})
    parts: dict[str, Any] = {
        "Model": {"ExecutionRoleArn": job["RoleArn"], "PrimaryContainer": container, **tags},
        "ProductionVariant": {
            "VariantName": "AllTraffic",
            "InstanceType": endpoint.instance_type,
            "InitialInstanceCount": endpoint.instances,
            "ContainerStartupHealthCheckTimeoutInSeconds": endpoint.startup_timeout,
        },
        "EndpointConfig": tags,
    }
    for key in sorted(endpoint.config.keys() - parts.keys()):
        raise WrongRequest(f"endpoint.config: {unknown_keys([key], parts)}")
    parts = extended(parts, endpoint.config, "endpoint.config")
    if not all(isinstance(part, Mapping) for part in parts.values()):
        raise WrongRequest("endpoint.config: write 'key: value' pairs under each part")
    request = {
        "Model": {key: job[key] for key in job.keys() & {"VpcConfig"}} | parts["Model"],
        "EndpointConfig": parts["EndpointConfig"] | {"ProductionVariants": [parts["ProductionVariant"]]},
        "Endpoint": {"EndpointName": job["TrainingJobName"], **tags},
    }
    if model := files.channels.get(MODEL_CHANNEL):
        request = serving(request, model)
    with prefixed("endpoint: "):
        load_config(request)
        fallback_types(endpoint.fallback_instance_types, endpoint.instance_type)
    return request


def serving(request: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Return the request with a model, which is a .tar.gz or a folder."""
    folder = {"S3Uri": f"{model.rstrip('/')}/", "S3DataType": "S3Prefix", "CompressionType": "None"}
    source = {"ModelDataUrl": model} if model.endswith(".gz") else {"ModelDataSource": {"S3DataSource": folder}}
    changed = deepcopy(dict(request))
    changed["Model"]["PrimaryContainer"] |= source
    return changed

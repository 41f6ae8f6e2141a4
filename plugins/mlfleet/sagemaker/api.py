"""SageMaker has one API for each kind of job. They differ in little but their names, which are listed here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from mlfleet.core.aws.console import console_in

DAY = 86400


@dataclass(frozen=True)
class Api:
    """A path such as ``Inputs[].S3Uri`` leads to every such value in a request or a description."""

    #: As in ``Create<name>Job`` and ``<name>JobStatus``.
    name: str
    #: The ``JobRef.system`` of its jobs, and the ``job_type`` of the pool in which they queue by default.
    system: str
    job_type: str
    console: str
    resources: str
    role: str
    inputs: str
    outputs: str
    #: Where the job's code or model is. Like the inputs it must exist, but it is not reported as lineage.
    code: str = ""
    default_runtime: int = DAY

    @property
    def noun(self) -> str:
        return f"{self.name.lower()} job"

    @property
    def kind(self) -> str:
        return f"{self.name}Job"

    @property
    def name_key(self) -> str:
        return f"{self.kind}Name"

    @property
    def log_group(self) -> str:
        return f"/aws/sagemaker/{self.name}Jobs"

    def job_page(self, region: str, job: str) -> str:
        return console_page(region, "sagemaker", f"/{self.console}/{quote(job, safe='')}")

    def logs_page(self, region: str, job: str) -> str:
        # The console escapes its fragment twice, and then writes "$" for "%".
        streams = f"{self.log_group}$3FlogStreamNameFilter$3D{quote(job, safe='')}/".replace("/", "$252F")
        return console_page(region, "cloudwatch", f"logsV2:log-groups/log-group/{streams}")


def console_page(region: str, service: str, fragment: str) -> str:
    console = region and console_in(region)
    return console and f"{console}/{service}/home?region={quote(region)}#{fragment}"


TRAINING = Api(
    "Training",
    system="sagemaker",
    job_type="training",
    console="jobs",
    resources="ResourceConfig",
    role="RoleArn",
    inputs="InputDataConfig[].DataSource.S3DataSource.S3Uri",
    outputs="ModelArtifacts.S3ModelArtifacts",
    code="HyperParameters.sagemaker_submit_directory",
)
PROCESSING = Api(
    "Processing",
    system="sagemaker_processing",
    job_type="processing",
    console="processing-jobs",
    resources="ProcessingResources.ClusterConfig",
    role="RoleArn",
    inputs="ProcessingInputs[].S3Input.S3Uri",
    outputs="ProcessingOutputConfig.Outputs[].S3Output.S3Uri",
)
TRANSFORM = Api(
    "Transform",
    system="sagemaker_transform",
    job_type="inference",
    console="transform-jobs",
    resources="TransformResources",
    role="Model.ExecutionRoleArn",
    inputs="TransformInput.DataSource.S3DataSource.S3Uri",
    outputs="TransformOutput.S3OutputPath",
    code="Model.PrimaryContainer.ModelDataUrl",
    # It has no stopping condition, so it is given the longest that any job may have.
    default_runtime=28 * DAY,
)
APIS = (TRAINING, PROCESSING, TRANSFORM)


def find(document: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return the values at a path, by the names that errors give their fields."""
    found: dict[str, Any] = {"": document}
    for step in path.split("."):
        key = step.removesuffix("[]")
        found = {f"{field}.{key}".lstrip("."): value[key] for field, value in found.items() if key in value}
        if key != step:
            found = {f"{field}[{n}]": each for field, items in found.items() for n, each in enumerate(items)}
    return found


def first(document: Mapping[str, Any], path: str, default: Any = None) -> Any:
    return next(iter(find(document, path).values()), default)


def s3_addresses(document: Mapping[str, Any], *paths: str) -> dict[str, str]:
    # A hyperparameter may be in quotes.
    found = {field: uri.strip('"') for path in paths for field, uri in find(document, path).items()}
    return {field: uri for field, uri in found.items() if uri.startswith("s3://")}

"""The keys of a matrix file. Their descriptions are what an editor shows, through the JSON Schema."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mlfleet.core.inputs.config import UserModel
from mlfleet.core.inputs.fields import ANY_CASE
from mlfleet.testjobs.matrix.values import (
    AxisValues,
    BucketName,
    Channel,
    EnvironmentName,
    Filled,
    Hyperparameter,
    Identifier,
    InstanceType,
    Name,
    ResultsFile,
    S3Uri,
    Seconds,
    Tags,
    Take,
    Text,
    Value,
    cron_expression,
    filled_in,
    known_unit,
    one_name,
    percent,
)

_MAX_RETRIES = 2
#: The most that a test may have of each, with those of the defaults.
MAX_ENTRIES = {"metrics": 40, "hyperparameters": 90, "environment": 100, "secrets": 50}
#: The budget of a search or a comparison, unless one is given, and the largest that may be.
USUAL_MAX_JOBS, MAX_JOBS = 30, 100
_MAX_UNROLLED = 10_000
_MERGED = ("hyperparameters", "metrics", "channels", "environment", "secrets", "config")


def _unrolled_size(pattern: str) -> int:
    """Compiling writes each counted repeat out, and has no time limit. Assume that repeated groups are nested."""
    counts = [(bool(group), int(count) or 1) for group, count in re.findall(r"(\)?)\s*\{([0-9]+)", pattern)]
    single = max((count for group, count in counts if not group), default=1)
    return single * math.prod(count for group, count in counts if group)


class _Described(UserModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Threshold(_Described):
    """How a metric is read, and what it must be on every rank. With no key it only has to be printed."""

    min: float | None = None
    """The lowest value that passes."""
    max: float | None = None
    """The highest value that passes."""
    regex: str | None = Field(default=None, max_length=500)
    """Finds the value in a line of the log, as its first group."""
    file: ResultsFile | None = None
    """A JSON, JSON Lines or CSV file under SM_OUTPUT_DATA_DIR, in which the name is a key or a dotted path."""
    take: Take = "last"
    """Which of the job's values counts: last, median, mean, min, max, or p50 to p99."""
    skip: int = Field(default=0, ge=0)
    """How many of each rank's first values are left out, as a warm-up."""
    unit: Annotated[Text, AfterValidator(known_unit)] | None = None
    """The unit of min and max, such as ms, GiB or tokens/s. Values that are printed in another are converted."""
    better: Annotated[Literal["higher", "lower"], ANY_CASE] | None = None
    """Turns on the comparison with earlier runs."""
    tolerance: Annotated[str, BeforeValidator(percent)] = "1%"
    """The smallest change from earlier runs that matters."""

    @model_validator(mode="before")
    @classmethod
    def _not_a_bare_number(cls, value: Any) -> Any:
        if isinstance(value, int | float | str):
            raise ValueError(f"say which end this is: {{min: {value!s:.20}}} or {{max: {value!s:.20}}}")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}), so nothing could pass")
        if self.tolerance != "1%" and not self.better:
            raise ValueError("tolerance is for the comparison with earlier runs; add better: higher, or lower")
        if self.regex and self.file:
            raise ValueError("a regex searches the log, and file is read in its place; keep one of them")
        if self.regex and _unrolled_size(self.regex) > _MAX_UNROLLED:
            raise ValueError("regex: its counted repeats are too large; write + or * in their place")
        try:
            if self.regex and not re.compile(self.regex).groups:
                raise ValueError("regex: put the number in parentheses, as in 'loss=([0-9.]+)'")
        except (re.error, OverflowError) as error:
            raise ValueError(f"regex: {error}") from None
        return self

    def allows(self, value: float) -> bool:
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)

    @property
    def how_read(self) -> dict[str, Any]:
        """The keys that decide which number the metric is, where they are not the defaults."""
        return self.model_dump(include={"regex", "file", "take", "skip", "unit"}, exclude_defaults=True)

    @property
    def tolerated_fraction(self) -> float:
        return float(self.tolerance.removesuffix("%")) / 100


class SlurmSettings(_Described):
    """Where a test with runs_on: slurm is submitted."""

    conn_id: Text = "slurm_default"
    """The Airflow connection to the cluster."""
    options: dict[str, Any] = Field(default_factory=dict)
    """sbatch's long option names, and their values."""
    pyxis: bool = True
    """false runs the script on the nodes themselves, even if the test has an image."""


class Endpoint(_Described):
    """A SageMaker endpoint that is up while the test's job runs. It serves the test's channel model."""

    image: Filled
    """The inference image, which is the image under test."""
    instance_type: InstanceType
    """Such as ml.g5.xlarge. The endpoint queues in this type's inference pool."""
    fallback_instance_types: tuple[InstanceType, ...] = ()
    """Tried in order when there is no capacity."""
    instances: int = Field(default=1, ge=1, le=1000)
    """How many instances serve."""
    script: Text | None = None
    """The handler with model_fn, from the include folder. It must lie in the folder that the test uploads."""
    environment: dict[EnvironmentName, Value | None] = Field(default_factory=dict, max_length=90)
    """The container's environment variables."""
    startup_timeout: int = Field(default=600, ge=60, le=3600)
    """Seconds that the container may take to answer /ping. Passing it fails the test."""
    config: dict[str, Any] = Field(default_factory=dict)
    """More of the requests, under Model, EndpointConfig and ProductionVariant."""


class Axes(_Described):
    """The keys that make several tests of one."""

    axes: dict[Identifier, AxisValues | None] = Field(default_factory=dict, max_length=20)
    """One test runs for each combination of these values. Use a value as ${axis}."""
    exclude: tuple[dict[str, AxisValues], ...] = Field(default=(), max_length=500)
    """Combinations that do not run, each given by some of its axes."""


class Defaults(Axes):
    """What a test may say, or leave to defaults."""

    owner: Name = ""
    """The team that answers for the test."""
    tags: Tags = ()
    """Labels by which a run can pick tests."""
    runs_on: Annotated[Literal["sagemaker", "slurm"], ANY_CASE] = "sagemaker"
    """Where the test's job runs."""
    image: Filled = ""
    """The container image."""
    script: Text | None = None
    """The script to run, from the include folder."""
    source: Text | None = None
    """The folder that is uploaded, and from which the script imports. By default it is the script's own."""
    junit: Text | None = None
    """A JUnit file that the script writes under SM_OUTPUT_DATA_DIR."""
    instance_type: InstanceType = ""
    """Such as ml.g5.xlarge."""
    fallback_instance_types: tuple[InstanceType, ...] = ()
    """Tried in order when there is no capacity."""
    instances: int = Field(default=1, ge=1, le=10_000)
    """How many instances or nodes the job has."""
    distribution: Annotated[Literal["torchrun", "mpi"], ANY_CASE] | None = None
    """The launcher that starts the script on every instance."""
    volume_gb: int = Field(default=30, ge=1)
    """The size of each instance's disk."""
    timeout: Seconds = 3600
    """Seconds that the job may run. Passing it fails the test."""
    silence_timeout: Seconds | None = None
    """Seconds with no output from any rank, after which the job is ended and the test fails."""
    queue_timeout: Seconds = 3600
    """Seconds that each try may wait for instances."""
    priority: int = Field(default=0, ge=-100, le=100)
    """Higher goes first in the pool's queue."""
    quarantine: bool = False
    """The test runs and is reported, but its verdict fails no run."""
    retries: int = Field(default=0, ge=0, le=_MAX_RETRIES)
    """How many times a failed test runs again."""
    hyperparameters: dict[str, Hyperparameter] = Field(default_factory=dict, max_length=MAX_ENTRIES["hyperparameters"])
    """The script's arguments. Text goes as it is, anything else as JSON."""
    environment: dict[EnvironmentName, Value | None] = Field(
        default_factory=dict, max_length=MAX_ENTRIES["environment"]
    )
    """The job's environment variables. null takes one of the defaults away."""
    secrets: dict[EnvironmentName, Filled | None] = Field(default_factory=dict, max_length=MAX_ENTRIES["secrets"])
    """More variables for the script, each with the key of the Airflow Variable that holds its value."""
    metrics: dict[Name, Threshold] = Field(default_factory=dict, max_length=MAX_ENTRIES["metrics"])
    """The numbers that the script must print, by name."""
    channels: dict[Name, Channel | None] = Field(default_factory=dict)
    """The job's inputs, as s3:// addresses or, on Slurm, paths on the cluster. null takes one away."""
    config: dict[str, Any] = Field(default_factory=dict)
    """More of CreateTrainingJob's request, such as VpcConfig."""
    slurm: SlurmSettings = SlurmSettings()

    @field_validator("hyperparameters", "metrics", mode="before")
    @classmethod
    def _empty_values(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, Mapping):
            return value
        if info.field_name == "metrics":
            return {name: {} if limits in (None, "") else limits for name, limits in value.items()}
        return {name: each for name, each in value.items() if each is not None}


class MatrixEntry(Defaults):
    """One test."""

    name: Annotated[Name, AfterValidator(filled_in)]
    """Names must differ. With axes, each test's name gets its values."""
    needs: Annotated[str, Field(max_length=200), BeforeValidator(one_name), AfterValidator(filled_in)] | None = None
    """The test that runs first, and whose model is this one's channel model. The axes that they share must match."""
    endpoint: Endpoint | None = None

    def with_defaults(self, defaults: Defaults) -> dict[str, Any]:
        """Return every field's value. The test's own wins, and mappings are merged key by key."""
        values = dict(defaults) | {field: getattr(self, field) for field in self.model_fields_set}
        values |= {field: getattr(defaults, field) | getattr(self, field) for field in _MERGED}
        for field in ("environment", "secrets"):
            values[field] = {name: text for name, text in values[field].items() if text is not None}
        own = self.slurm.model_dump(exclude_unset=True) | {"options": defaults.slurm.options | self.slurm.options}
        values["slurm"] = defaults.slurm.but(**own)
        return values


class Reshard(_Described):
    """A dSort job that runs first. Its output is each test's train channel."""

    spec: Text | dict[str, Any]
    """A dSort spec, as a path or a mapping."""
    output: S3Uri
    """The s3:// folder that replaces the spec's output bucket."""
    timeout: Seconds = 300
    """Seconds that the reshard may take."""


class OwnerSettings(_Described):
    """How to reach an owner."""

    notify: Text | None = None
    """The id of an Apprise connection."""


class Bisect(_Described):
    """Search for the build that did it, by itself, whenever an image has caused a regression or a failure."""

    tags: Text | None = None
    """Which tags are builds, such as nightly-*. By default, those named like the last good and the first bad one."""
    max_jobs: int = Field(default=USUAL_MAX_JOBS, ge=1, le=MAX_JOBS)
    """The most jobs that one search may run."""


class Variables(_Described):
    variables: dict[Identifier, Value] = Field(default_factory=dict, max_length=100)
    """Used as ${name}. A run may override these, and no others."""


class MatrixSettings(Variables):
    """The keys at the top of a matrix, other than its tests."""

    role: Text | None = None
    """The SageMaker jobs' execution role, as an ARN or a name."""
    pool_bucket: BucketName | None = None
    """The bucket of the ticket pools that limit SageMaker jobs."""
    artifacts: S3Uri
    """The s3:// folder for code, models, reports and history."""
    poll_interval: float = Field(default=30, gt=0, le=3600)
    """Seconds between looks at the reshard, the queue and the jobs."""
    schedule: Annotated[Text, AfterValidator(cron_expression)] | None = None
    """When the suite runs by itself, as a cron expression in UTC. null for never."""
    uploads: bool = False
    """Whether mlfleet test --upload may replace this matrix's tests and their code with a checkout's."""
    reshard: Reshard | None = None
    prices: dict[Name, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """Money for an instance-hour, by instance type or Slurm partition."""
    owners: dict[Name, OwnerSettings] = Field(default_factory=dict)
    """Who is told when a verdict changes."""
    registries: dict[Text, Text] = Field(default_factory=dict)
    """The connection that holds each image registry's login, by the registry's host. ECR needs none."""
    bisect: Bisect | None = None

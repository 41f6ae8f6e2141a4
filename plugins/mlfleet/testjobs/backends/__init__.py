"""Where tests run. The plan, the verdict and the report reach a system only through its ``Backend``.

``runs_on: NAME`` means the class ``BACKEND`` in this package's module ``NAME``.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import FleetError, NoCapacity, WrongRequest
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends.outputs import OutputFile
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, Order, PlannedTest, Verdict
from mlfleet.testjobs.runner.records import JobOutput

#: In a run's folder, for the objects that bring jobs their secrets.
SECRETS_FOLDER = "secrets"


@dataclass(frozen=True)
class Code:
    """A test's script. The plan uploads its source to ``uri``, as a tar.gz with the runner in it."""

    #: From the top of the source.
    path: Path
    uri: str
    digest: str


@dataclass(frozen=True)
class JobFiles:
    """What the plan has settled for one test's job."""

    code: Code | None
    #: The address of each input, the resharded data included.
    channels: Mapping[str, str]
    #: The test's own folder in S3.
    folder: str


@dataclass(frozen=True)
class BackendRequest:
    #: Plain JSON, which comes back as ``PlannedTest.config``.
    config: dict[str, Any]
    #: The name that its price and its history go by.
    instance_type: str
    #: Whether the ticket pool limits it.
    pooled: bool = False
    #: The image that it really runs in, if that is not the test's.
    image: str | None = None
    #: The request for its endpoint, which comes back as ``PlannedTest.endpoint``.
    endpoint: dict[str, Any] | None = None


class Backend(ABC):
    """One kind of job, as a test uses it. ``aws`` is the account that holds the run's artifacts."""

    def __init__(self, aws: Aws) -> None:
        self.aws = aws

    @abstractmethod
    def request(self, test: Cell, matrix: Matrix, files: JobFiles) -> BackendRequest:
        """Return the test's request, or raise ``WrongRequest`` with the field and the fix. It calls nothing."""

    async def check(self, tests: Sequence[PlannedTest]) -> None:  # noqa: B027 - most backends have nothing to ask
        """Raise ``WrongRequest`` for what the system cannot do, before any test has started."""

    @abstractmethod
    def goal(self, planned: PlannedTest, order: Order, terms: Terms) -> Goal[Any]:
        """Return the goal of one job. One that repeats an earlier job gets its type and, if possible, other hosts."""

    @abstractmethod
    def leftover(self, terms: Terms, memory: Mapping[str, Any]) -> Goal[Any]:
        """Return a goal that can stop a job, once it has been given that job's memory."""

    @abstractmethod
    async def find_model(self, uri: str) -> str | None:
        """Return a job's ``model_uri`` as the address of a channel, or None if the job left nothing there."""

    @abstractmethod
    def with_model(self, planned: PlannedTest, address: str) -> PlannedTest:
        """Return the test with a model from ``find_model`` as its channel, and in its endpoint."""

    @abstractmethod
    def ending(self, goal: Any, step: Done | Fail) -> JobEnding:
        """Read how one of this backend's goals ended."""

    @abstractmethod
    def log(self, test: Expectation, job: JobSummary, is_awaited: Callable[[], bool]) -> JobOutput:
        """Yield what each rank printed, from the start, and its records. A failed read raises.

        :param is_awaited: asked when there is nothing more for now. While it says so, late output is waited for.
        """

    @abstractmethod
    async def outputs(self, test: Expectation, job: JobSummary, names: Collection[str]) -> list[OutputFile]:
        """Return those of the named files that the script wrote under ``SM_OUTPUT_DATA_DIR``, on any host."""

    async def room(self, planned: PlannedTest) -> int:
        """Return how many of the test's jobs could start now without keeping another waiting."""
        return 1

    async def keep_junit(self, uri: str, report: bytes) -> None:
        await s3.put(self.aws, uri, report, "application/xml")

    async def attach_junit(self, memory: Mapping[str, Any], uri: str) -> None:  # noqa: B027 - only tickets take one
        """Add a job's JUnit report to whatever else keeps a record of the job. ``memory`` is its goal's."""

    async def links(self, job: JobSummary) -> dict[str, str]:
        """Return the job's pages for a browser, by their titles."""
        return {}


def note_failure(ending: JobEnding, error: FleetError, own_causes: Collection[str]) -> None:
    """Write a goal's error into an ending. ``own_causes`` are those of its system that are the test's own doing."""
    cause = error.details.get("cause")
    # A job meets our own "timeout" before its own time limit only if its machines came late.
    if isinstance(error, NoCapacity) or cause in ("capacity", "quota", "ticket", "timeout"):
        ending.failure = Verdict.NO_CAPACITY
    else:
        ending.failure = Verdict.TEST_FAILED if cause in own_causes else Verdict.INFRASTRUCTURE_FAILED
    ending.message, ending.may_relaunch = str(error), error.retryable or cause == "timeout"


def extended(request: Mapping[str, Any], extra: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return a request with more of it from a test's ``config``, which may not replace what other fields set."""
    merged = dict(request)
    for key, value in extra.items():
        if isinstance(merged.get(key), Mapping) and isinstance(value, Mapping):
            merged[key] = extended(merged[key], value, f"{path}.{key}")
        elif key in merged and key != "TrainingInputMode":
            raise WrongRequest(f"{path}.{key}: the test's other fields set this; remove it and change those")
        else:
            merged[key] = value
    return merged


def backend_for(runs_on: str, aws: Aws) -> Backend:
    try:
        module = importlib.import_module(f"{__name__}.{runs_on}")
    except ModuleNotFoundError as error:
        raise WrongRequest(f"runs_on: {runs_on} needs {error.name}; install mlfleet's [{runs_on}] extra") from None
    return cast("Backend", module.BACKEND(aws))

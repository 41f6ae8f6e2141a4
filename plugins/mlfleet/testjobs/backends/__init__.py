"""Where tests run. The plan, the verdict and the report reach a system only through its ``Backend``.

``runs_on: NAME`` means the class ``BACKEND`` in this package's module ``NAME``.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.jobs.goal import JobGoal
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.testjobs.judge.metrics import Log
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, Order, PlannedTest


@dataclass(frozen=True)
class Code:
    """A test's script. The plan uploads its folder to ``uri``, as a tar.gz."""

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
    def goal(self, planned: PlannedTest, order: Order, terms: Terms) -> JobGoal[Any]:
        """Return the goal of one job. One that repeats an earlier job gets its type and, if possible, other hosts."""

    @abstractmethod
    def leftover(self, terms: Terms) -> JobGoal[Any]:
        """Return a goal that can stop a job from memory alone."""

    @abstractmethod
    def ending(self, goal: Any, step: Done | Fail) -> JobEnding:
        """Read how one of this backend's goals ended."""

    @abstractmethod
    async def logs(self, test: Expectation, job: JobSummary) -> Sequence[Log]:
        """Return the log of each instance, the first instance first. A failed read raises."""

    @abstractmethod
    async def output(self, test: Expectation, job: JobSummary, name: str) -> bytes:
        """Return a file that the script wrote under ``SM_OUTPUT_DATA_DIR``, or raise ``junit.Unusable``."""

    async def attach_junit(self, memory: Mapping[str, Any], uri: str) -> None:  # noqa: B027 - only tickets take one
        """Add a job's JUnit report to whatever else keeps a record of the job. ``memory`` is its goal's."""

    async def without_secrets(self, job: JobSummary, text: str) -> str:
        """Return a part of the job's log as it may be shown."""
        return text

    async def links(self, job: JobSummary) -> dict[str, str]:
        """Return the job's pages for a browser, by their titles."""
        return {}


def backend_for(runs_on: str, aws: Aws) -> Backend:
    try:
        module = importlib.import_module(f"{__name__}.{runs_on}")
    except ModuleNotFoundError as error:
        raise WrongRequest(f"runs_on: {runs_on} needs {error.name}; install mlfleet's [{runs_on}] extra") from None
    return cast("Backend", module.BACKEND(aws))

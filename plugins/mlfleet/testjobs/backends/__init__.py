"""Where tests run. The plan, the verdict and the report reach a system only through its ``Backend``.

``runs_on: NAME`` means the class ``BACKEND`` in this package's module ``NAME``.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.testjobs.judge.metrics import Log
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, PlannedTest

if TYPE_CHECKING:
    from airflow.sdk import Context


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
    #: Plain JSON, which comes back as ``Expectation.place``.
    place: dict[str, Any] = field(default_factory=dict)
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

    def rerun_config(self, planned: PlannedTest) -> dict[str, Any]:
        """Return the request that repeats a job on ``planned.instance_type``, and if possible on other hosts."""
        return planned.config

    @abstractmethod
    def goal(self, planned: PlannedTest, terms: Terms, context: Context) -> Goal[Any]:
        """Return the ``train`` task's goal, which does not retry a failure of the test's own making."""

    @abstractmethod
    def leftover(self, terms: Terms) -> Goal[Any]:
        """Return a goal that can ``cancel`` from memory alone."""

    @abstractmethod
    def ending(self, test: Expectation, outcome: Mapping[str, Any], result: Mapping[str, Any]) -> JobEnding:
        """Read what the task left: its ``outcome`` XCom, and its result or the details of its failure."""

    @abstractmethod
    async def find_jobs(self, test: Expectation, train: Owner) -> list[JobSummary] | None:
        """Look up the jobs of a train task that was marked, and so left nothing. None if they cannot be known."""

    @abstractmethod
    async def logs(self, test: Expectation, job: JobSummary) -> Sequence[Log]:
        """Return the log of each instance, the first instance first. A failed read raises."""

    @abstractmethod
    async def output(self, test: Expectation, job: JobSummary, name: str) -> bytes:
        """Return a file that the script wrote under ``SM_OUTPUT_DATA_DIR``, or raise ``junit.Unusable``."""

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

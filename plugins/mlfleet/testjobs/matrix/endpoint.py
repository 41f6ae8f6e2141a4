"""What a test with an ``endpoint`` may not say, and the names that it is given."""

from __future__ import annotations

import posixpath
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from mlfleet.core.errors import WrongRequest

if TYPE_CHECKING:
    from mlfleet.testjobs.matrix.model import Cell

#: The job finds the endpoint's name in this environment variable.
ENDPOINT_VARIABLE = "MLFLEET_ENDPOINT"
#: The seconds from the endpoint's creation until it served. Every test with an endpoint has this metric.
STARTUP_METRIC = "endpoint_startup"


def handler_of(test: Cell) -> str | None:
    """Return the path of the endpoint's script in the test's uploaded code, so that one digest covers both scripts."""
    if not (test.endpoint and test.endpoint.script):
        return None
    if not test.script:
        raise WrongRequest("endpoint.script: it is uploaded with the test's own script; give the test one")
    handler, script = (posixpath.normpath(each.replace("\\", "/")) for each in (test.endpoint.script, test.script))
    folder = PurePosixPath(test.source.replace("\\", "/")) if test.source else PurePosixPath(script).parent
    if not PurePosixPath(handler).is_relative_to(folder):
        raise WrongRequest(f"endpoint.script: it is uploaded with the test's own script; move it into {folder}")
    return str(PurePosixPath(handler).relative_to(folder))


def check_served(test: Cell) -> None:
    if not test.endpoint:
        return
    handler_of(test)
    if test.runs_on != "sagemaker":
        raise WrongRequest("endpoint: only a SageMaker job can have one; say runs_on: sagemaker")
    if str(test.config.get("EnableNetworkIsolation")).lower() in ("true", "yes"):
        raise WrongRequest("config.EnableNetworkIsolation: the job could not reach its endpoint; remove it")
    if ENDPOINT_VARIABLE in test.environment:
        raise WrongRequest(f"environment.{ENDPOINT_VARIABLE}: this is set to the endpoint's name; remove it")
    if (startup := test.metrics.get(STARTUP_METRIC)) and (keys := startup.how_read):
        raise WrongRequest(f"metrics.{STARTUP_METRIC}.{min(keys)}: mlfleet measures this itself, in seconds; remove it")

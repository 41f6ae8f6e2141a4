"""Turn a matrix into the arguments of one run's tasks. It reads the scripts and changes nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlfleet.core import secrets
from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.core.inputs import config
from mlfleet.core.inputs.archive import pack_source
from mlfleet.dsort.spec import load_spec
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import Code, JobFiles, backend_for
from mlfleet.testjobs.matrix.endpoint import STARTUP_METRIC, handler_of
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.matrix.model import Cell, Matrix, MatrixSource, Names, load_from
from mlfleet.testjobs.matrix.source import Sources
from mlfleet.testjobs.model import Expectation, PlannedTest
from mlfleet.testjobs.runner import with_runner

#: A job's clock for ``timeout`` starts only once the instances are up, and the upload comes after it.
_START_AND_UPLOAD_SECONDS = 1800
#: Before its container starts, an endpoint gets instances and downloads its image and its model.
_ENDPOINT_SECONDS = 3600


@dataclass
class RunPlan:
    matrix: Matrix
    origin: str
    picked: Sequence[Cell]
    #: The run's own folder in S3.
    folder: str
    #: The reshard's spec and its output, if the matrix asks for one.
    spec: Mapping[str, Any] | None = None
    shards: str | None = None
    tests: list[PlannedTest] = field(default_factory=list)
    uploads: dict[str, bytes] = field(default_factory=dict)
    #: The digest of each folder that has been packed.
    packed: dict[Path, str] = field(default_factory=dict)
    sources: Sources = field(default_factory=Sources)
    #: More XComs for the plan task to publish.
    published: dict[str, Any] = field(default_factory=dict)


def make_plan(
    matrix_source: MatrixSource,
    names: Names,
    owner: Owner,
    *,
    tags: Names = None,
    variables: Mapping[str, Any] | None = None,
    sources: Sources | None = None,
) -> RunPlan:
    matrix, origin = load_from(matrix_source, variables)
    secrets.learn(matrix.hidden)
    run = folder_name(owner)
    folder = s3.join(matrix.artifacts, run, "")
    plan = RunPlan(matrix, origin, matrix.pick(names, tags), folder, sources=sources or Sources())
    if matrix.reshard:
        with prefixed(f"{origin}: reshard: "):
            plan.spec = config.read(matrix.reshard.spec, "spec")[0]
            # dSort overwrites and never deletes, so the shards of an edited spec need a folder of their own.
            plan.shards = s3.join(matrix.reshard.output, run, fingerprint(plan.spec, 8), "")
            load_spec(matrix.reshard.spec, plan.shards)
    for test in plan.picked:
        with prefixed(f"{origin}: tests: {test.name!r}: "):
            plan.tests.append(plan_test(plan, test, code_of(plan, test)))
    return plan


def folder_name(run: Owner) -> str:
    return f"{s3.slug(run.run_id, 48)}-{run.run_key}"


def code_of(plan: RunPlan, test: Cell) -> Code | None:
    if test.script is None:
        return None
    source = plan.sources.find(test.script, test.source)
    if (handler := handler_of(test)) and source.folder / handler not in source.listing.members:
        raise WrongRequest(f"endpoint.script: there is no file {source.folder / handler}, or it is in .gitignore")
    archive = None if source.folder in plan.packed else pack_source(source.folder, source.listing.members)
    if archive is not None:
        plan.packed[source.folder] = hashlib.sha256(archive).hexdigest()[:12]
    digest = plan.packed[source.folder]
    code = Code(Path(source.program), s3.join(plan.folder, "code", digest, "sourcedir.tar.gz"), digest)
    if archive is not None:
        plan.uploads[code.uri] = with_runner(archive)
    return code


def plan_test(plan: RunPlan, test: Cell, code: Code | None) -> PlannedTest:
    name = s3.slug(test.name, 40)
    folder = s3.join(plan.folder, "tests", name if name == test.name else f"{name}-{fingerprint(test.name, 6)}", "")
    files, served = JobFiles(code, test.inputs(plan.shards), folder), test.endpoint
    request = backend_for(test.runs_on, Aws()).request(test, plan.matrix, files)
    expected = Expectation(
        **test.model_dump(include={"name", "owner", "tags", "quarantine", "retries", "runs_on", "junit"}),
        family=test.family,
        definition=test.definition,
        image=test.image if request.image is None else request.image,
        instance_type=request.instance_type,
        instances=test.instances,
        script=f"{code.path}@{code.digest}" if code else "",
        code_uri=code.uri if code else "",
        needs=test.needs or "",
        runner=code is not None,
        variables=plan.matrix.shown_variables | test.axis_values,
        request=fingerprint([request.config, request.endpoint] if served else request.config),
        thresholds=({STARTUP_METRIC: Threshold()} if served else {}) | test.metrics,
        folder=folder,
    )
    serving = test.queue_timeout + served.startup_timeout + _ENDPOINT_SECONDS if served else 0
    return PlannedTest(
        test=expected,
        config=request.config,
        bucket=plan.matrix.pool_bucket if request.pooled else None,
        fallbacks=list((served or test).fallback_instance_types),
        priority=test.priority,
        queue_timeout=test.queue_timeout,
        train_timeout=test.queue_timeout + serving + test.timeout + _START_AND_UPLOAD_SECONDS,
        needs=_index_of(plan, test.needs) if test.needs else None,
        endpoint=request.endpoint,
        poll_interval=plan.matrix.poll_interval,
        secrets=test.secrets,
    )


def _index_of(plan: RunPlan, name: str) -> int:
    for index, test in enumerate(plan.picked):
        if test.name == name:
            return index
    raise WrongRequest(f"needs: with other values for its variables it needs {name!r}, which is not in this run")

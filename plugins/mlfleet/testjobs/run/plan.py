"""Turn a matrix into the arguments of one run's tasks. It reads the scripts and changes nothing."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.core.inputs import config
from mlfleet.core.inputs.archive import pack_source
from mlfleet.dsort.spec import load_spec
from mlfleet.pool.model import DEFAULT_LEASE
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import Code, JobFiles, backend_for
from mlfleet.testjobs.matrix.model import Cell, Matrix, Names, load_matrix
from mlfleet.testjobs.model import Expectation, PlannedTest

#: A job's clock for ``timeout`` starts only once the instances are up, and the upload comes after it.
_START_AND_UPLOAD_SECONDS = 1800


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
    lease: float = DEFAULT_LEASE
    tests: list[PlannedTest] = field(default_factory=list)
    uploads: dict[str, bytes] = field(default_factory=dict)

    @property
    def demand(self) -> Counter[str]:
        """Instances of each type that would let every test hold a ticket at once, fallbacks included."""
        wanted: Counter[str] = Counter()
        for test in self.tests:
            if test.bucket:
                wanted.update(dict.fromkeys((test.instance_type, *test.fallbacks), test.instances))
        return wanted


def make_plan(
    matrix_source: config.Source,
    names: Names,
    owner: Owner,
    *,
    tags: Names = None,
    variables: Mapping[str, Any] | None = None,
    in_turn: bool = False,
) -> RunPlan:
    """Plan a run. ``in_turn`` says that its tasks will run one at a time."""
    matrix, origin = load_matrix(matrix_source, variables)
    run = f"{s3.slug(owner.run_id, 48)}-{fingerprint([owner.deployment, owner.dag_id, owner.run_id], 8)}"
    plan = RunPlan(matrix, origin, matrix.pick(names, tags), s3.join(matrix.artifacts, run, ""))
    if matrix.reshard:
        with prefixed(f"{origin}: reshard: "):
            plan.spec = config.read(matrix.reshard.spec, "spec")[0]
            # dSort overwrites and never deletes, so the shards of an edited spec need a folder of their own.
            plan.shards = s3.join(matrix.reshard.output, run, fingerprint(plan.spec, 8), "")
            load_spec(matrix.reshard.spec, plan.shards)
    if in_turn:
        # Every ticket is granted first, and the last is not used until the other tests have trained.
        plan.lease += sum(test.timeout for test in plan.picked)
    digests: dict[Path, str] = {}
    for test in plan.picked:
        with prefixed(f"{origin}: tests: {test.name!r}: "):
            plan.tests.append(_plan_test(plan, test, _code(plan, test, digests)))
    return plan


def plan_rerun(first: PlannedTest, instance_type: str, number: int, aws: Aws) -> PlannedTest:
    """Plan a test's second or third job, on the kind of machine that gave the earlier result."""
    planned = first.model_copy(update={"instance_type": instance_type, "fallbacks": []})
    planned.config = backend_for(first.test.runs_on, aws).rerun_config(planned)
    planned.test = first.test.model_copy(update={"round": number, "request": fingerprint(planned.config)})
    planned.junit_uri = planned.test.junit_uri
    return planned


def _code(plan: RunPlan, test: Cell, digests: dict[Path, str]) -> Code | None:
    if test.script is None:
        return None
    path = config.resolve(test.script.replace("\\", "/"))
    if not path.is_file():
        raise WrongRequest(f"script: there is no file {path}; give a path from the include folder")
    archive = None if path.parent in digests else pack_source(path.parent)
    if archive is not None:
        digests[path.parent] = hashlib.sha256(archive).hexdigest()[:12]
    code = Code(path, s3.join(plan.folder, "code", digests[path.parent], "sourcedir.tar.gz"), digests[path.parent])
    if archive is not None:
        plan.uploads[code.uri] = archive
    return code


def _plan_test(plan: RunPlan, test: Cell, code: Code | None) -> PlannedTest:
    name = s3.slug(test.name, 40)
    folder = s3.join(plan.folder, "tests", name if name == test.name else f"{name}-{fingerprint(test.name, 6)}", "")
    channels = {channel: uri for channel, uri in ({"train": plan.shards} | test.channels).items() if uri}
    request = backend_for(test.runs_on, Aws()).request(test, plan.matrix, JobFiles(code, channels, folder))
    expected = Expectation(
        **test.model_dump(include={"name", "owner", "tags", "quarantine", "retries", "runs_on", "junit"}),
        image=test.image if request.image is None else request.image,
        place=request.place,
        instance_type=request.instance_type,
        instances=test.instances,
        script=f"{code.path.name}@{code.digest}" if code else "",
        variables=plan.matrix.variables | test.axis_values,
        request=fingerprint(request.config),
        thresholds=test.metrics,
        folder=folder,
    )
    return PlannedTest(
        test=expected,
        config=request.config,
        bucket=plan.matrix.pool_bucket if request.pooled else None,
        instance_type=request.instance_type,
        instances=test.instances,
        fallbacks=list(test.fallback_instance_types),
        priority=test.priority,
        lease=plan.lease,
        queue_timeout=test.queue_timeout,
        train_timeout=test.queue_timeout + test.timeout + _START_AND_UPLOAD_SECONDS,
        junit_uri=expected.junit_uri,
        poll_interval=plan.matrix.poll_interval,
    )

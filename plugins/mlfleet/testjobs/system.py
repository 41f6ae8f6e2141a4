"""Training tests, as ``mlfleet doctor`` sees them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws, AwsRefusal
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.registry.systems import AWS_MODULES, Extra, LoadedFiles, Probe, System, UserFile, refuse

if TYPE_CHECKING:
    from mlfleet.testjobs.matrix.model import Matrix

_MATRIX_FILE = "training_tests.yaml"
_PLACES_FILE = "janitor.yaml"
_DAG = "training_tests"


def _matrix(path: Path) -> tuple[Any, str]:
    from mlfleet.testjobs.run.plan import make_plan

    plan = make_plan(path, None, Owner(deployment="doctor", dag_id="doctor", task_id="plan", run_id="check"))
    return plan.matrix, ". ".join([f"Tests: {len(plan.matrix.tests)}", *plan.sources.warnings])


async def _check_room(aws: Aws, matrix: Matrix) -> str:
    from mlfleet.pool.inventory import read_pool
    from mlfleet.pool.model import PoolRef
    from mlfleet.testjobs.s3 import address

    problems = []
    for field, uri in matrix.outputs.items():
        bucket, prefix = address(uri).values()
        try:
            await aws.call("s3", "ListObjectsV2", {"Bucket": bucket, "Prefix": prefix, "MaxKeys": 1})
        except AwsRefusal as refusal:
            # Any other refusal proves nothing: the tasks write there, and need not be allowed to list.
            if refusal.code == "NoSuchBucket":
                problems.append(f"{field}: there is no bucket {bucket!r}; create it, or correct the name")
    sizes = {"training": matrix.largest_jobs, "inference": matrix.largest_endpoints}
    for job_type, instance_type, instances in ((kind, *size) for kind, each in sizes.items() for size in each.items()):
        assert matrix.pool_bucket
        fix = f"mlfleet pool set-limit {instance_type} {instances} --bucket {matrix.pool_bucket}"
        fix += f" --job-type {job_type}" * (job_type != "training")
        try:
            pool = await read_pool(PoolRef.at(aws, matrix.pool_bucket, instance_type, job_type), owners=False)
        except WrongRequest as error:
            problems.append(f"pool_bucket: {error}")
            continue
        problems += pool.problems
        if pool.limit is not None and pool.limit < instances:
            problems.append(f"A test needs {instances} {instance_type}, over the limit of {pool.limit}; run '{fix}'")
    refuse(problems)
    return "Its buckets exist, and each test fits its pool"


async def _check_addresses(conn_id: str) -> str:
    from mlfleet.testjobs.publish.notify import destinations

    return "They go by " + ", ".join(sorted({str(each.service_name) for each in await destinations(conn_id)}))


def _matrices(loaded: LoadedFiles) -> dict[str, Matrix]:
    # Not isinstance, which would import the matrix's models even where there is none.
    return {name: model for name, model in loaded.items() if hasattr(model, "largest_jobs")}


def _probes(loaded: LoadedFiles) -> Iterator[Probe]:
    for name, matrix in _matrices(loaded).items():
        check = partial(_check_room, Aws(), matrix)
        yield Probe(f"S3 for {name}", DEFAULT_CONN_ID, check, (_DAG,), way_out=f"delete {name}")
        for owner, entry in matrix.owners.items():
            if entry.notify:
                yield Probe(f"Messages to {owner}", entry.notify, partial(_check_addresses, entry.notify), (_DAG,))


def _warnings(loaded: LoadedFiles) -> Iterator[tuple[str, str]]:
    for name, matrix in _matrices(loaded).items():
        for owner in sorted(matrix.owners.keys() - {test.owner for test in matrix.tests}):
            yield name, f"owners: no test has the owner {owner!r}, so nothing is sent to it; correct the name"
    buckets = {f"s3://{matrix.pool_bucket}" for matrix in _matrices(loaded).values() if matrix.largest_jobs}
    if places := loaded.get(_PLACES_FILE):
        for bucket in sorted(buckets - {place.label for _, place in places}):
            yield bucket, f"Neither the janitor nor the Fleet page looks at it; list it under pools in {_PLACES_FILE}"


SYSTEM = System(
    extra=Extra("testjobs", (*AWS_MODULES, "defusedxml", "junitparser", "regex")),
    files=[UserFile(_matrix, name=_MATRIX_FILE, read_by=_DAG, has_key="tests")],
    probes=_probes,
    warnings=_warnings,
    permissions="mlfleet.testjobs.backends.permissions:grants",
    task_imports=[
        "airflow.sdk:task_group",
        "mlfleet.testjobs.run.dag",
        "mlfleet.testjobs.backends.sagemaker",
    ],
)

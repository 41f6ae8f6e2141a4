"""Which connections the files and the shipped DAGs use, and whether each leads where it should."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlfleet.core import runtime
from mlfleet.core.aws import DEFAULT_CONN_ID, Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.doctor import probes
from mlfleet.doctor.airflow_setup import Records
from mlfleet.doctor.files import AGENTS, CLUSTER, MATRIX, PLACES
from mlfleet.doctor.findings import Finding, Level, describe, installed, lacks

_AISTORE, _SLURM, _GOOGLE, _JENKINS = "aistore_default", "slurm_default", "google_cloud_default", "jenkins_default"
_SHIPPED = (DEFAULT_CONN_ID, _AISTORE, _SLURM, _GOOGLE, _JENKINS)


@dataclass(frozen=True)
class Use:
    """One thing that a connection is used for.

    :param dags: the scheduled DAGs that would fail without it.
    :param only_with: the connection without which this use does not arise.
    """

    subject: str
    extra: str
    conn_id: str
    dags: tuple[str, ...]
    probe: Callable[[], Awaitable[str]]
    only_with: str | None = None
    #: How to say that the site does not use it.
    way_out: str = ""


def uses(loaded: Mapping[str, Any]) -> Iterator[Use]:
    aws, janitor = Aws(), ("fleet_janitor",)
    if places := loaded.get(PLACES):
        unlist = f"take it out of {PLACES}"
        for each in places.sagemaker:
            probe = partial(probes.sagemaker, each.aws)
            yield Use(each.label, "sagemaker", each.aws_conn_id, janitor, probe, way_out=unlist)
        for each in places.dsort:
            probe = partial(probes.dsort, each.aistore_conn_id)
            yield Use(each.label, "dsort", each.aistore_conn_id, janitor, probe, way_out=unlist)
        for each in places.pools:
            probe = partial(probes.pools, each.aws, each.bucket)
            yield Use(each.label, "pool", each.aws_conn_id, janitor, probe, way_out=unlist)
    tests = ("training_tests",)
    if any(name == MATRIX or name.startswith("training/") for name in loaded):
        yield Use(f"SageMaker ({DEFAULT_CONN_ID})", "sagemaker", DEFAULT_CONN_ID, tests, partial(probes.sagemaker, aws))
    yield Use(f"AIStore ({_AISTORE})", "dsort", _AISTORE, tests, partial(probes.dsort, _AISTORE))
    if matrix := loaded.get(MATRIX):
        probe = partial(probes.room_for_tests, aws, matrix)
        yield Use(f"S3 for {MATRIX}", "testjobs", DEFAULT_CONN_ID, tests, probe, way_out=f"delete {MATRIX}")
    cluster, sync = loaded.get(CLUSTER), ("slurm_sync",)
    yield Use(f"Slurm ({_SLURM})", "slurm", _SLURM, sync, partial(probes.slurm, _SLURM, cluster))
    if cluster:
        probe = partial(probes.compute, _GOOGLE, cluster)
        yield Use(f"Compute Engine ({_GOOGLE})", "slurm", _GOOGLE, sync, probe, only_with=_SLURM)
    autoscale = ("jenkins_autoscale",)
    yield Use(f"Jenkins ({_JENKINS})", "jenkins", _JENKINS, autoscale, partial(probes.jenkins, _JENKINS))
    if agents := loaded.get(AGENTS):
        probe = partial(probes.launch_templates, aws, agents)
        yield Use(f"EC2 ({DEFAULT_CONN_ID})", "jenkins", DEFAULT_CONN_ID, autoscale, probe, only_with=_JENKINS)


class Examination:
    """Try every use at once, each within ``timeout`` seconds."""

    def __init__(self, records: Records, timeout: float) -> None:
        self._records = records
        self._timeout = timeout
        self._present: dict[str, asyncio.Task[bool]] = {}

    async def run(self, loaded: Mapping[str, Any]) -> list[Finding]:
        alike: dict[tuple[str, str], list[Use]] = {}
        for use in uses(loaded):
            alike.setdefault((use.subject, use.conn_id), []).append(use)
        checks = (self._check(same[0], {dag for use in same for dag in use.dags}) for same in alike.values())
        findings = list(await asyncio.gather(*checks))
        if all(each.level is Level.SKIPPED for each in findings):
            findings.append(Finding(Level.WARNING, "Connections", "No system is connected, so none was checked"))
        return findings + list(_unswept(loaded))

    async def _check(self, use: Use, dags: set[str]) -> Finding:
        running = " and ".join(sorted(dags & self._records.unpaused))
        found = partial(Finding, subject=use.subject)
        if not installed(use.extra):
            return found(Level.PROBLEM if running else Level.SKIPPED, message=lacks(use.extra))
        try:
            async with asyncio.timeout(self._timeout):
                if use.only_with and not await self._is_present(use.only_with):
                    return found(Level.SKIPPED, message=f"Not in use: there is no connection {use.only_with!r}")
                if await self._is_present(use.conn_id):
                    return found(Level.OK, message=await use.probe())
        except TimeoutError:
            message = f"No answer within {self._timeout:g} s; check the address in {use.conn_id!r}, or raise --timeout"
            return found(Level.PROBLEM, message=message)
        except Exception as error:
            way_out = f"\nIf you do not use this, {use.way_out}" if use.way_out else ""
            return found(Level.PROBLEM, message=describe(error) + way_out)
        return self._absent(use, running)

    def _absent(self, use: Use, running: str) -> Finding:
        missing = f"here is no connection {use.conn_id!r}"
        if use.conn_id == DEFAULT_CONN_ID:
            missing += ", and this machine has no AWS credentials that work"
        if not (running or use.only_with or use.conn_id not in _SHIPPED):
            return Finding(Level.SKIPPED, use.subject, f"Not in use: t{missing}")
        other_fix = use.way_out or (running and f"pause {running}")
        fix = "Add it under Admin > Connections" + (f", or {other_fix}" if other_fix else "")
        return Finding(Level.PROBLEM, use.subject, f"T{missing}. {fix}")

    async def _is_present(self, conn_id: str) -> bool:
        if conn_id not in self._present:
            self._present[conn_id] = asyncio.create_task(self._look_up(conn_id))
        return await asyncio.shield(self._present[conn_id])

    async def _look_up(self, conn_id: str) -> bool:
        try:
            return bool(await runtime.connection(conn_id))
        except WrongRequest:
            pass
        # Airflow reports a connection that it cannot read as absent.
        if os.environ.get(variable := f"AIRFLOW_CONN_{conn_id.upper()}"):
            raise WrongRequest(f"Airflow cannot read {variable}; write it as valid JSON or as a URI")
        if conn_id in self._records.conn_ids:
            raise WrongRequest(f"Airflow cannot read the connection {conn_id!r}; check [core] fernet_key")
        if conn_id != DEFAULT_CONN_ID:
            return False
        try:
            return bool(await probes.account(Aws()))  # The operators fall back on the machine's own credentials.
        except Exception:
            return False


def _unswept(loaded: Mapping[str, Any]) -> Iterator[Finding]:
    matrix, places = loaded.get(MATRIX), loaded.get(PLACES)
    if matrix and places and matrix.pool_bucket not in {each.bucket for each in places.pools}:
        advice = f"Neither the janitor nor the Fleet page looks at it; list it under pools in {PLACES}"
        yield Finding(Level.WARNING, f"s3://{matrix.pool_bucket}", advice)

"""Which connections the files and the shipped DAGs use, and whether each leads where it should."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry import systems
from mlfleet.core.registry.systems import Extra, LoadedFiles, Probe
from mlfleet.doctor.airflow_setup import Records
from mlfleet.doctor.findings import Finding, Level, describe, lacks


class Examination:
    """Run every system's probes at once, each within ``timeout`` seconds."""

    def __init__(self, records: Records, timeout: float) -> None:
        self._records = records
        self._timeout = timeout
        self._present: dict[str, asyncio.Task[bool]] = {}

    async def run(self, loaded: LoadedFiles) -> list[Finding]:
        alike: dict[tuple[str, str], tuple[Probe, Extra]] = {}
        for system in systems.declared():
            for probe in system.probes(loaded):
                first, extra = alike.get((probe.subject, probe.conn_id), (probe, probe.extra or system.extra))
                merged = replace(first, dags=first.dags + probe.dags, way_out=first.way_out or probe.way_out)
                alike[probe.subject, probe.conn_id] = merged, extra
        findings = list(await asyncio.gather(*(self._check(*pair) for pair in alike.values())))
        if all(each.level is Level.SKIPPED for each in findings):
            findings.append(Finding(Level.WARNING, "Connections", "No system is connected, so none was checked"))
        warnings = (each for system in systems.declared() for each in system.warnings(loaded))
        return findings + [Finding(Level.WARNING, *each) for each in warnings]

    async def _check(self, probe: Probe, extra: Extra) -> Finding:
        running = " and ".join(sorted(self._records.unpaused.intersection(probe.dags)))
        found = partial(Finding, subject=probe.subject)
        if not extra.installed:
            return found(Level.PROBLEM if running else Level.SKIPPED, message=lacks(extra))
        try:
            async with asyncio.timeout(self._timeout):
                if probe.only_with and not await self._is_present(probe.only_with):
                    return found(Level.SKIPPED, message=f"Not in use: there is no connection {probe.only_with!r}")
                if await self._is_present(probe.conn_id):
                    return found(Level.OK, message=await probe.check())
        except TimeoutError:
            fix = f"check the address in {probe.conn_id!r}, or raise --timeout"
            return found(Level.PROBLEM, message=f"No answer within {self._timeout:g} s; {fix}")
        except Exception as error:
            way_out = f"\nIf you do not use this, {probe.way_out}" if probe.way_out else ""
            return found(Level.PROBLEM, message=describe(error) + way_out)
        return self._absent(probe, running)

    def _absent(self, probe: Probe, running: str) -> Finding:
        missing = f"here is no connection {probe.conn_id!r}"
        if probe.conn_id == DEFAULT_CONN_ID:
            missing += ", and this machine has no AWS credentials that work"
        # The shipped files name each system's default connection, so that alone does not show that a site uses it.
        if not (running or probe.only_with) and probe.conn_id.endswith("_default"):
            return Finding(Level.SKIPPED, probe.subject, f"Not in use: t{missing}")
        other_fix = probe.way_out or (running and f"pause {running}")
        fix = "Add it under Admin > Connections" + (f", or {other_fix}" if other_fix else "")
        return Finding(Level.PROBLEM, probe.subject, f"T{missing}. {fix}")

    async def _is_present(self, conn_id: str) -> bool:
        if conn_id not in self._present:
            self._present[conn_id] = asyncio.create_task(is_present(conn_id, self._records.conn_ids))
        return await asyncio.shield(self._present[conn_id])


async def is_present(conn_id: str, stored_ids: Collection[str] = ()) -> bool:
    """Say whether tasks would find the connection. ``stored_ids`` are those in Airflow's database."""
    if await runtime.has_connection(conn_id):
        return True
    # Airflow reports a connection that it cannot read as absent.
    if os.environ.get(variable := f"AIRFLOW_CONN_{conn_id.upper()}"):
        raise WrongRequest(f"Airflow cannot read {variable}; write it as valid JSON or as a URI")
    if conn_id in stored_ids:
        raise WrongRequest(f"Airflow cannot read the connection {conn_id!r}; check [core] fernet_key")
    if conn_id != DEFAULT_CONN_ID:
        return False
    try:
        # The operators fall back on the machine's own credentials.
        return bool(await Aws().call("sts", "GetCallerIdentity", {}))
    except Exception:
        return False

"""dSort, as the rest of mlfleet sees it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry.systems import Extra, LoadedFiles, Place, Probe, System, UserFile, form_field


class Cluster(Place):
    aistore_conn_id: str = "aistore_default"

    @property
    def label(self) -> str:
        return f"AIStore ({self.aistore_conn_id})"

    async def check(self) -> str:
        return f"dSort answers. Running jobs of mlfleet: {len(await SYSTEM.live_jobs(self))}"


def _spec(path: Path) -> tuple[Any, str]:
    from mlfleet.dsort.spec import load_spec

    try:
        spec = load_spec(path)
    except WrongRequest as error:
        try:
            return load_spec(path, "s3://elsewhere/"), "A dSort spec, for tasks that give output_to"
        except WrongRequest:
            raise error from None
    return spec, f"A dSort spec that writes to {spec.output_uri}"


def _probes(loaded: LoadedFiles) -> Iterator[Probe]:
    cluster = Cluster()
    reshards = getattr(loaded.get("training_tests.yaml"), "reshard", True)
    yield Probe(cluster.label, cluster.conn_id, cluster.check, ("training_tests",) if reshards else ())


_CONNECTION_TYPE = {
    "connection-type": "aistore",
    "hook-class-name": "mlfleet.dsort.hook.AIStoreHook",
    "hook-name": "AIStore",
    "ui-field-behaviour": {
        "hidden-fields": ["login"],
        "relabeling": {"host": "Proxy (name or URL)", "schema": "Scheme (http or https)", "password": "Token"},
    },
    "conn-fields": {
        "ca_cert": form_field("CA certificate (path)"),
        "client_cert": form_field("Client certificate (path)"),
        "client_key": form_field("Client key (path)"),
        "skip_verify": form_field("Skip TLS verification", "boolean"),
    },
}

SYSTEM = System(
    extra=Extra("dsort"),
    connection_types=[_CONNECTION_TYPE],
    files=[UserFile(_spec, folder="dsort")],
    probes=_probes,
    places=("dsort", Cluster),
    conformance={"dsort": "mlfleet.dsort.conformance:DsortSuite"},
    job_kinds={"dsort": "mlfleet.dsort.inventory:DSORT_JOBS"},
    task_imports=["mlfleet.dsort.operators"],
)

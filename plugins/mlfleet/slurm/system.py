"""Slurm, as the rest of mlfleet sees it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry.systems import Extra, LoadedFiles, Panel, Place, Probe, System, UserFile, form_field, refuse

if TYPE_CHECKING:
    from mlfleet.slurm.cluster import Cluster

CLUSTER_FILE = "slurm/config.yaml"
CONN_ID = "slurm_default"
_GOOGLE_CONN_ID = "google_cloud_default"
_SYNC_DAG = "slurm_sync"


class JobQueuePlace(Place):
    slurm_conn_id: str = CONN_ID

    @property
    def label(self) -> str:
        return f"Slurm jobs ({self.slurm_conn_id})"

    @property
    def optional(self) -> bool:
        return self.slurm_conn_id == CONN_ID  # The shipped janitor.yaml names it, also at a site that has no Slurm.

    async def check(self) -> str:
        return f"The queue answers. Live jobs of mlfleet: {len(await SYSTEM.live_jobs(self))}"


def _cluster(path: Path) -> tuple[Any, str]:
    from mlfleet.slurm.cluster import Cluster

    cluster = Cluster.load(path)
    line = f"Nodes of the cluster {cluster.name}: {sum(each.size for each in cluster.nodesets.values())}"
    return cluster, "\n".join([line, *cluster.warnings])


async def _check_controller(conn_id: str, cluster: Cluster | None) -> str:
    from mlfleet.slurm import controller, hostlist, power_program

    slurmctld = await controller.connect(conn_id)
    version, listed = await slurmctld.version(), await slurmctld.nodes()
    configured = [node for each in cluster.nodesets.values() for node in cluster.nodes(each)] if cluster else []
    line, problems = f"Slurm {version}. Nodes: {len(listed)}", []
    if unknown := [node for node in configured if node not in listed]:
        problems.append(f"Slurm does not know {hostlist.compress(unknown)}; make the cluster file and slurm.conf agree")
    if cluster and (effective := await slurmctld.configuration()):
        # Only Cluster Toolkit's configuration names a bucket. It leaves cloud_dns out for some clusters.
        problems += power_program.wrong_settings(effective, ["enable_configless"] if cluster.bucket_path else [])
    elif cluster:
        line += ". slurmrestd does not show its settings: run 'mlfleet-resume --check' on the controller"
    refuse(problems)
    return line


async def _check_compute(conn_id: str, cluster: Cluster) -> str:
    from mlfleet.slurm.cluster import Nodeset
    from mlfleet.slurm.google import GoogleHook
    from mlfleet.slurm.machines import read_machines

    hook = GoogleHook(conn_id, cluster.project, cluster.name)
    machines, problems = await read_machines(hook, cluster), []
    for unread in machines.unread.values():
        raise unread
    for name, nodeset in cluster.nodesets.items():
        if isinstance(nodeset, Nodeset):
            try:
                template = await hook.template(nodeset.instance_template)
            except WrongRequest as error:
                problems.append(f"nodeset.{name}.instance_template: {error}")
                continue
            if conflict := nodeset.unsupported or nodeset.forbidden_mix(template.machine_type, spot=template.spot):
                problems.append(f"nodeset.{name}: {conflict}")
    refuse(problems)
    return f"Every template of {cluster.name} exists. Machines: {len(machines.nodes())}"


def _probes(loaded: LoadedFiles) -> Iterator[Probe]:
    cluster = loaded.get(CLUSTER_FILE)
    yield Probe(f"Slurm ({CONN_ID})", CONN_ID, partial(_check_controller, CONN_ID, cluster), (_SYNC_DAG,))
    if cluster:
        subject, check = f"Compute Engine ({_GOOGLE_CONN_ID})", partial(_check_compute, _GOOGLE_CONN_ID, cluster)
        google = Extra("slurm", ("airflow.providers.google",))
        yield Probe(subject, _GOOGLE_CONN_ID, check, (_SYNC_DAG,), only_with=CONN_ID, extra=google)


_CONNECTION_TYPE = {
    "connection-type": "slurm",
    "hook-class-name": "mlfleet.slurm.controller.hook.SlurmHook",
    "hook-name": "Slurm",
    "ui-field-behaviour": {
        "hidden-fields": [],
        "relabeling": {
            "host": "slurmrestd host or URL",
            "schema": "Scheme",
            "login": "Slurm user",
            "password": "JWT",
        },
        "placeholders": {"schema": "http", "port": "6820", "login": "slurm"},
    },
    "conn-fields": {
        "transport": {
            "label": "Transport",
            "schema": {"type": ["string", "null"], "enum": ["local", "ssh", "rest"]},
            "description": "If empty: ssh with an SSH connection, rest with a host, and otherwise local.",
        },
        "ssh_conn_id": form_field("SSH connection (ssh)"),
        "bin_dir": form_field("Folder of scontrol (local, ssh)"),
        "slurm_conf": form_field("Path of slurm.conf (local, ssh)"),
        "sudo_user": form_field("Run through sudo as (local, ssh)"),
        "jobs_dir": form_field("Folder for jobs on the cluster"),
        "api_version": form_field("API version (rest)"),
        "ca_file": form_field("CA file (rest)"),
    },
}

SYSTEM = System(
    extra=Extra("slurm-jobs"),
    connection_types=[_CONNECTION_TYPE],
    files=[UserFile(_cluster, name=CLUSTER_FILE, read_by=_SYNC_DAG, folder="slurm")],
    probes=_probes,
    places=("slurm", JobQueuePlace),
    job_kinds={"slurm": "mlfleet.slurm.jobs.inventory:SLURM_JOBS"},
    conformance={
        "slurm": "mlfleet.slurm.jobs.conformance:SlurmSuite",
        "compute": "mlfleet.slurm.conformance:ComputeSuite",
    },
    permissions="mlfleet.slurm.permissions:grants",
    panel=Panel("mlfleet.slurm", "Slurm", dag_id=_SYNC_DAG),
    task_imports=[f"mlfleet.slurm.{name}" for name in ("jobs.operators", "resume.operator", "suspend.operator")],
)

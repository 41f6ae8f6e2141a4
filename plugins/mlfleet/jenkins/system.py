"""Jenkins, as the rest of mlfleet sees it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws, AwsRefusal
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config
from mlfleet.core.registry.systems import AWS_MODULES, Extra, LoadedFiles, Panel, Probe, System, UserFile, refuse

if TYPE_CHECKING:
    from mlfleet.jenkins.pools import Pools

POOLS_FILE = "jenkins/pools.yaml"
CONN_ID = "jenkins_default"
_DAG = "jenkins_autoscale"


def _agents(path: Path) -> tuple[Any, str]:
    from mlfleet.jenkins.pools import Pools

    pools = config.load(Pools, path, "pools")
    return pools, f"Agent pools: {len(pools.pools)}"


async def _check_controller(conn_id: str) -> str:
    from mlfleet.jenkins.controller import Controller

    controller = Controller(conn_id)
    nodes, queue = (await controller.nodes())[1], await controller.queue()
    if not queue and await controller.sees_no_jobs():
        raise WrongRequest("This user sees no jobs, so the queue will always look empty; grant it Job/Read")
    return f"Nodes: {len(nodes)}. Queued builds: {len(queue)}"


async def _check_launch_templates(aws: Aws, agents: Pools) -> str:
    await aws.call("ec2", "DescribeInstances", {"MaxResults": 5})
    problems = []
    for name, pool in agents.pools.items():
        by = "LaunchTemplateIds" if pool.launch_template.startswith("lt-") else "LaunchTemplateNames"
        try:
            found = (await aws.call("ec2", "DescribeLaunchTemplates", {by: [pool.launch_template]}))["LaunchTemplates"]
        except AwsRefusal as refusal:
            if not refusal.code.startswith("InvalidLaunchTemplate"):
                return "EC2 answers. Its launch templates can be checked only with ec2:DescribeLaunchTemplates"
            found = []
        if not found:
            problems.append(f"pools.{name}.launch_template: this region has no {pool.launch_template!r}; correct it")
    refuse(problems)
    return "Every launch template exists"


def _probes(loaded: LoadedFiles) -> Iterator[Probe]:
    yield Probe(f"Jenkins ({CONN_ID})", CONN_ID, partial(_check_controller, CONN_ID), (_DAG,))
    if agents := loaded.get(POOLS_FILE):
        check = partial(_check_launch_templates, Aws(), agents)
        yield Probe(f"EC2 ({DEFAULT_CONN_ID})", DEFAULT_CONN_ID, check, (_DAG,), only_with=CONN_ID)


SYSTEM = System(
    extra=Extra("jenkins", (*AWS_MODULES, "defusedxml")),
    files=[UserFile(_agents, name=POOLS_FILE, read_by=_DAG, folder="jenkins")],
    probes=_probes,
    permissions="mlfleet.jenkins.permissions:grants",
    conformance={"jenkins": "mlfleet.jenkins.conformance:JenkinsSuite"},
    panel=Panel("mlfleet.jenkins", "Jenkins", dag_id=_DAG),
    task_imports=["mlfleet.jenkins.operators"],
)

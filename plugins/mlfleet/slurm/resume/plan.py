"""Group nodes into requests: by nodeset, exclusive job, placement and size. Pure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from mlfleet.core.frozen import Frozen
from mlfleet.core.grouping import grouped
from mlfleet.slurm import hostlist
from mlfleet.slurm.cluster import Cluster, Nodeset, TpuNodeset, index_of
from mlfleet.slurm.controller import ResumeData, SlurmJob
from mlfleet.slurm.cooldown import CoolDown
from mlfleet.slurm.google import GoogleCause, InstanceTemplate, Reservation

MAX_BULK = 5000
MAX_FLEX = 1000
RESTING = "NODESET_RESTING"

_UNPLACEABLE_FAMILIES = frozenset({"e2", "t2d", "n1", "t2a", "m1", "m2", "m3"})


class Kind(StrEnum):
    BULK = auto()
    FLEX = auto()
    TPU = auto()


class ExclusiveJob(BaseModel):
    """A job whose nodes are its own, and of no use unless it gets them all."""

    job_id: int
    nodes: str
    time_limit: float | None = None


class NodesetFacts(BaseModel):
    """What is read about a nodeset, once, before its nodes are planned."""

    template: InstanceTemplate = InstanceTemplate()
    reservation: Reservation | None = None
    rest: CoolDown | None = None


class Wave(Frozen):
    """Nodes that are asked for together. Planning it again gives the same requests, under the same ids."""

    number: int = 0
    nodes: str = ""
    #: The only zone to ask: that of a placement policy's VMs, or the next one after a stockout.
    zone: str = ""
    #: The zones that have had a stockout, and its cause.
    avoid: tuple[str, ...] = ()
    after: GoogleCause | None = None


@dataclass(frozen=True)
class Request:
    kind: Kind
    nodeset: str
    nodes: tuple[str, ...]
    wave: Wave
    job: ExclusiveJob | None = None
    placement: str | None = None

    @cached_property
    def key(self) -> str:
        return f"{self.wave.number}/{self.nodes[0]}"

    def describe(self) -> dict[str, Any]:
        job_id = self.job.job_id if self.job else None
        nodes = hostlist.compress(self.nodes)
        return {"kind": self.kind.value, "nodes": nodes, "job_id": job_id, "placement": self.placement}


def exclusive_jobs(cluster: Cluster, data: ResumeData, known: Mapping[int, SlurmJob]) -> list[ExclusiveJob]:
    """Pick out the jobs of exclusive partitions. ``known`` is Slurm's own list, as far as it was read."""
    named = [(job.job_id, job.nodes_alloc, job.partition) for job in data.jobs]
    booting = (job for job in known.values() if job.state == "CONFIGURING")
    exclusive = []
    for job_id, nodes, partition in named or [(job.job_id, hostlist.compress(job.nodes), None) for job in booting]:
        job = known.get(job_id)
        if _is_exclusive(cluster, partition or (job.partition if job else None), nodes):
            limit = job.time_limit.total_seconds() if job and job.time_limit else None
            exclusive.append(ExclusiveJob(job_id=job_id, nodes=nodes, time_limit=limit))
    return exclusive


def _is_exclusive(cluster: Cluster, partition: str | None, nodes: str) -> bool:
    if partition:
        candidates = [each for each in cluster.partitions.values() if each.partition_name == partition]
    else:  # Slurm 22.05 names no partition, but the nodes may leave no doubt.
        nodesets = cluster.by_nodeset(hostlist.expand(nodes))
        candidates = [each for each in cluster.partitions.values() if all(map(each.holds, nodesets))]
    return bool(candidates) and all(each.enable_job_exclusive for each in candidates)


def refusal(nodeset: Nodeset | TpuNodeset, facts: NodesetFacts, now: datetime) -> GoogleCause | None:
    """Say why no machine of this nodeset should be asked for now."""
    if facts.rest and facts.rest.paused(now):
        return GoogleCause(code=RESTING, message=facts.rest.reason.removeprefix("mlfleet: "))
    template = facts.template
    if isinstance(nodeset, Nodeset) and (
        problem := nodeset.unsupported or nodeset.forbidden_mix(template.machine_type, spot=template.spot)
    ):
        return GoogleCause(code="INVALID_NODESET", message=f"nodeset.{nodeset.nodeset_name}: {problem}")
    if facts.reservation and facts.reservation.dormant(now):
        return GoogleCause(
            code="RESERVATION_DORMANT", message=f"the reservation of {nodeset.nodeset_name} is not active"
        )
    return None


class Planner:
    def __init__(self, cluster: Cluster, jobs: Iterable[ExclusiveJob], facts: Mapping[str, NodesetFacts]) -> None:
        self.cluster = cluster
        self.facts = facts
        self.job_of = {node: job for job in jobs for node in hostlist.expand(job.nodes)}

    def plan(self, nodes: Iterable[str], wave: Wave) -> list[Request]:
        requests: list[Request] = []
        for name, members in self.cluster.by_nodeset(nodes).items():
            by_job = grouped((job.job_id if (job := self.job_of.get(node)) else 0, node) for node in members)
            for group in by_job.values():
                requests += self._requests(self.cluster.nodesets[name], group, wave)
        return requests

    def misfit(self, request: Request) -> GoogleCause | None:
        """Say why a request cannot be sent as it is."""
        nodeset = self.cluster.nodesets[request.nodeset]
        if isinstance(nodeset, TpuNodeset) and len(request.nodes) < nodeset.vm_count:
            message = f"a TPU of {request.nodeset} backs {nodeset.vm_count} nodes; ask for a multiple of that"
            return GoogleCause(code="PARTIAL_TPU", message=message)
        return None

    def _requests(self, nodeset: Nodeset | TpuNodeset, nodes: list[str], wave: Wave) -> Iterator[Request]:
        job = self.job_of.get(nodes[0])
        placed: Mapping[str | None, list[str]]
        if isinstance(nodeset, TpuNodeset):
            kind, size, placed = Kind.TPU, nodeset.vm_count, {None: nodes}
        else:
            kind, size = (Kind.FLEX, MAX_FLEX) if nodeset.uses_groups else (Kind.BULK, MAX_BULK)
            placed = self._place(nodeset, nodes, job)
        for placement, group in placed.items():
            for start in range(0, len(group), size):
                yield Request(kind, nodeset.nodeset_name, tuple(group[start : start + size]), wave, job, placement)

    def _place(self, nodeset: Nodeset, nodes: list[str], job: ExclusiveJob | None) -> dict[str | None, list[str]]:
        name = nodeset.nodeset_name
        facts = self.facts[name]
        if (reservation := facts.reservation) and (reservation.policies or not reservation.dense):
            return {next(iter(reservation.policies), None): nodes}
        if not nodeset.enable_placement or facts.template.machine_type.partition("-")[0] in _UNPLACEABLE_FAMILIES:
            return {None: nodes}
        job_id, positions = 0, map(index_of, nodes)
        if job and not nodeset.accelerator_topology:
            # Plan over all the job's nodes, so that a node that is resumed later joins the same placement policy.
            allocated = self.cluster.by_nodeset(hostlist.expand(job.nodes))[name]
            if len(allocated) == 1:
                return {None: nodes}
            job_id, positions = job.job_id, map({node: at for at, node in enumerate(allocated)}.__getitem__, nodes)
        limit = _placement_size(nodeset, facts.template)
        slices = grouped((position // limit, node) for node, position in zip(nodes, positions, strict=True))
        return {self.cluster.policy_name(name, job_id, number): group for number, group in slices.items()}


def _placement_size(nodeset: Nodeset, template: InstanceTemplate) -> int:
    if nodeset.accelerator_topology:
        gpus = math.prod(int(side) for side in nodeset.accelerator_topology.split("x"))
        return max(gpus // (template.gpus or 1), 1)
    if nodeset.placement_max_distance == 2:
        return 256 if template.machine_type.startswith("a3-") else 150
    return 22 if nodeset.placement_max_distance == 1 else 1500


def result(requests: Iterable[Request], started: Sequence[str], failed: Mapping[str, list[str]]) -> dict[str, Any]:
    return {
        "requests": [request.describe() for request in requests],
        "started": hostlist.compress(started, sort=True),
        "failed": {reason: hostlist.compress(nodes, sort=True) for reason, nodes in failed.items()},
    }

"""Read what a resume decides on. One nodeset that cannot be read does not keep the others from being read."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import NoCapacity, TryAgain, WrongRequest
from mlfleet.core.reconcile.goal import Terms
from mlfleet.slurm import hostlist
from mlfleet.slurm.claims import node_claims
from mlfleet.slurm.cluster import Cluster, Nodeset, TpuNodeset, is_flex
from mlfleet.slurm.controller import ResumeData, connect, shared_nodes
from mlfleet.slurm.cooldown import read_cool_down
from mlfleet.slurm.google import GoogleHook
from mlfleet.slurm.machines import Machines, read_for
from mlfleet.slurm.ownership import our_stamps
from mlfleet.slurm.resume.calls import Sender
from mlfleet.slurm.resume.plan import Kind, NodesetFacts, Planner, Request, Wave, exclusive_jobs, refusal
from mlfleet.slurm.resume.state import Knowledge, ResumeMemory, ResumeSnapshot

#: For this long TPUs are not looked at while VMs are still to be asked for, in case their API is slow.
_VM_HEAD_START = timedelta(seconds=10)


async def read_facts(google: GoogleHook, nodeset: Nodeset | TpuNodeset) -> NodesetFacts:
    facts = NodesetFacts()
    with suppress(TryAgain):  # Nodes are never held up by a Variable that cannot be read.
        facts.rest = (await read_cool_down(google.cluster, nodeset.nodeset_name)).under(nodeset)
    try:
        if isinstance(nodeset, Nodeset):
            facts.template = await google.template(nodeset.instance_template)
            if nodeset.future_reservation:
                facts.reservation = await google.future_reservation(nodeset.future_reservation, *nodeset.zones)
            elif nodeset.reservation_name:
                facts.reservation = await google.reservation(nodeset.reservation_name, *nodeset.zones)
    except WrongRequest:
        # This may be the very failure that the nodeset is resting after.
        if cause := refusal(nodeset, facts, utcnow()):
            raise NoCapacity(cause.message, details={"code": cause.code}) from None
        raise
    return facts


def needs_slurms_jobs(cluster: Cluster, nodes: Collection[str], data: ResumeData) -> bool:
    partitions = [each for each in cluster.partitions.values() if each.enable_job_exclusive]
    names = [name for name in cluster.by_nodeset(nodes) if any(each.holds(name) for each in partitions)]
    vague = not data.jobs or any(job.partition is None for job in data.jobs)
    return any(vague or is_flex(cluster.nodesets[name]) for name in names)


async def read_stamps(snapshot: ResumeSnapshot, cluster: str, terms: Terms, *, dry_run: bool) -> None:
    if {vm.resume for vm in snapshot.vms}.union(tpu.resume for tpu in snapshot.tpus) - {terms.owner.key}:
        found = Machines(snapshot.vms, snapshot.groups, snapshot.tpus)
        snapshot.stamps = await our_stamps(cluster, found, snapshot.slurm, dry_run=dry_run)


class ResumeReader:
    def __init__(self, sender: Sender, terms: Terms, nodes: list[str], data: ResumeData, known: Knowledge) -> None:
        self.sender, self.nodes, self.known = sender, nodes, known
        self._terms, self._data = terms, data
        self._google, self._cluster = sender.google, sender.bodies.cluster
        self._planner: Planner | None = None
        self._plans: dict[tuple[Wave, int], list[Request]] = {}
        self._claimed: list[str] | None = None

    async def look(self, memory: ResumeMemory, pending: list[str]) -> ResumeSnapshot:
        """Read other resumes' claims and our operations before the machines that they make, and Slurm's nodes last."""
        planned, by_nodeset = memory.planned(), self._cluster.by_nodeset(pending)
        unplanned = set(pending) - planned
        taken = await self._claim(pending, again=bool(unplanned))
        planner, begun = await self._get_planner(memory.scope.slurm_conn_id), self._cluster.by_nodeset(planned).keys()
        snapshot = ResumeSnapshot(planner, pending, self.known.findings, taken=taken, begun=begun)
        unknown = {*by_nodeset, *begun}.difference(self.known.facts)
        await asyncio.gather(*(read_for(snapshot.unreadable, [name], self._learn(name)) for name in unknown))
        snapshot.requests = [request for wave in memory.waves for request in self._requests(wave, snapshot.planner)]
        await asyncio.gather(*(self._follow(each) for each in snapshot.requests if snapshot.progress(each).operation))

        in_groups = set(hostlist.expand(memory.scope.group_nodes))
        if in_groups:
            whose = None if in_groups & unplanned else self._terms.owner.key
            nodesets = self._cluster.by_nodeset(in_groups)
            snapshot.groups = await read_for(snapshot.unreadable, nodesets, self._google.groups(resume=whose)) or []
        await self._read_machines(snapshot, by_nodeset, memory.unfinished_scope().pending_nodes)
        if pending:
            snapshot.slurm = await shared_nodes(memory.scope.slurm_conn_id)
        await read_stamps(snapshot, self._cluster.name, self._terms, dry_run=False)
        self._raise_if_blind(snapshot, by_nodeset if pending else self._cluster.by_nodeset(in_groups))
        return snapshot

    async def _claim(self, pending: list[str], *, again: bool) -> Collection[str]:
        """Shrink this task's claim to ``pending``, and return the nodes that another resume is ahead for."""
        if not again and pending == self._claimed:
            return ()
        taken = await node_claims(self._cluster.name).claim(self._terms, pending)
        self._claimed = None if taken else pending
        return taken

    def _raise_if_blind(self, snapshot: ResumeSnapshot, nodesets: Collection[str]) -> None:
        """Leave it to the loop to wait, if nothing can be read and no node can be settled without reading."""
        errors = [snapshot.outage(name) for name in nodesets]
        if snapshot.pending:
            can_go_on = self._terms.overdue(utcnow()) or any(map(snapshot.given_up, snapshot.pending))
        else:
            can_go_on = not all(isinstance(error, TryAgain) for error in errors)
        if errors and all(errors) and not can_go_on:
            raise next(filter(None, errors))

    async def _read_machines(self, snapshot: ResumeSnapshot, by_nodeset: dict[str, list[str]], queued: str) -> None:
        nodesets = {name: self._cluster.nodesets[name] for name in by_nodeset}
        tpus = {name: each for name, each in nodesets.items() if isinstance(each, TpuNodeset)}
        vm_nodes = {node for name, nodes in by_nodeset.items() if name not in tpus for node in nodes}
        names = vm_nodes.union(n for n in hostlist.expand(queued) if isinstance(self._cluster.nodeset_of(n), Nodeset))
        for each in nodesets.values():
            if isinstance(each, Nodeset) and each.enable_placement and len(each.zones) != 1:
                names.update(self._cluster.nodes(each))  # The other nodes show where each policy is.
        reads = []
        if utcnow() < self._terms.started_at + _VM_HEAD_START and _any_unsent(snapshot, vm_nodes):
            snapshot.unreadable |= dict.fromkeys(tpus, TryAgain("the VMs to be asked for first"))
        else:
            for zone in {each.zone for each in tpus.values()}:
                here = [name for name, each in tpus.items() if each.zone == zone]
                reads.append(read_for(snapshot.unreadable, here, self._google.tpus(zone)))
        read_vms = read_for(snapshot.unreadable, nodesets.keys() - tpus, self._google.vms_named(names))
        vms, zones = await asyncio.gather(read_vms, asyncio.gather(*reads))
        snapshot.vms, snapshot.tpus = vms or [], [tpu for zone in zones for tpu in zone or ()]

    async def _get_planner(self, slurm_conn_id: str) -> Planner:
        if self.known.jobs is None:
            needed = needs_slurms_jobs(self._cluster, self.nodes, self._data)
            in_slurm = await (await connect(slurm_conn_id)).jobs() if needed else {}
            ours = set(self.nodes)
            jobs = exclusive_jobs(self._cluster, self._data, in_slurm)
            self.known.jobs = [job for job in jobs if not ours.isdisjoint(hostlist.expand(job.nodes))]
        self._planner = self._planner or Planner(self._cluster, self.known.jobs, self.known.facts)
        return self._planner

    def _requests(self, wave: Wave, planner: Planner) -> list[Request]:
        if (key := (wave, len(planner.facts))) not in self._plans:
            by_nodeset = self._cluster.by_nodeset(hostlist.expand(wave.nodes))
            nodes = [node for name, nodes in by_nodeset.items() if name in planner.facts for node in nodes]
            self._plans[key] = planner.plan(nodes, wave)
        return self._plans[key]

    async def _learn(self, name: str) -> None:
        self.known.facts[name] = await read_facts(self._google, self._cluster.nodesets[name])

    async def _follow(self, request: Request) -> None:
        progress = self.known.findings.progress
        progress[request.key] = await self.sender.follow(request, progress[request.key])


def _any_unsent(snapshot: ResumeSnapshot, nodes: Collection[str]) -> bool:
    sent = (each for each in snapshot.requests if each.kind is not Kind.TPU and snapshot.progress(each).is_sent)
    return not {node for request in sent for node in request.nodes}.issuperset(nodes)

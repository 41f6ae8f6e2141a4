"""The plan for one pass of sync over the whole cluster. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from mlfleet.slurm.changes import Change, Update, Verb
from mlfleet.slurm.cluster import Cluster, Nodeset, is_flex
from mlfleet.slurm.controller import Node, NodeChange
from mlfleet.slurm.cooldown import CoolDown, FailedStart
from mlfleet.slurm.google import Group, Tpu, Vm
from mlfleet.slurm.suspend.removal import is_released, plan_removal
from mlfleet.slurm.sync import boots
from mlfleet.slurm.sync.census import POLICIES, Census
from mlfleet.slurm.sync.lifetimes import EndOfLife, limited_by_job, plan_ends
from mlfleet.slurm.sync.table import NodeFacts, remedy
from mlfleet.slurm.sync.twins import cancel_twin_requests, delete_twin, twin_in_use, twins_in

#: A VM, a group or a policy that is younger than this is nobody's leftover yet.
ORPHAN_AGE = timedelta(seconds=90)


@dataclass
class SyncPlan:
    updates: list[Update] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    #: Addresses of TPU workers that Slurm was never told.
    addresses: dict[str, str] = field(default_factory=dict)
    #: Nodes whose resume never arrived.
    resume: set[str] = field(default_factory=set)
    reserve: list[EndOfLife] = field(default_factory=list)
    unreserve: list[str] = field(default_factory=list)
    #: What to tell jobs whose nodes do not join, by job id.
    messages: dict[int, str] = field(default_factory=dict)
    #: What to count against each nodeset.
    failed_starts: list[tuple[str, FailedStart]] = field(default_factory=list)
    #: Nodesets whose record has something to forget, with the time at which a node last joined.
    recovered: dict[str, datetime | None] = field(default_factory=dict)
    #: Nodes that keep several VMs for now, since nothing shows which one Slurm is using.
    twins: set[str] = field(default_factory=set)


def plan_sync(cluster: Cluster, census: Census, parts: Collection[str], now: datetime) -> SyncPlan:
    """Plan for some of the nodesets, and for the policies if ``POLICIES`` is among ``parts``."""
    plan, machines = SyncPlan(), census.machines
    skipped = census.unsettled | census.foreign
    nodesets = {
        name: nodeset
        for name, nodeset in cluster.nodesets.items()
        if name in parts and not (isinstance(nodeset, Nodeset) and nodeset.unsupported)
    }
    judged = {
        node: name for name, nodeset in nodesets.items() for node in cluster.nodes(nodeset) if node not in skipped
    }
    released = {name for name in judged if is_released(census.nodes[name])}
    behind = _plan_twins(plan, census, judged.keys() - released)
    _plan_nodes(plan, cluster, census, judged, behind, now)
    for name in nodesets:
        _plan_record(plan, cluster, census, name, now)
    # A node that is still POWERING_DOWN has its suspend on the way.
    orphans = {name for name in released if census.nodes[name].has("POWERED_DOWN")}
    old = now - ORPHAN_AGE
    reason = "its node is powered down"
    plan.changes += plan_removal(cluster, machines, orphans, released=released, made_before=old, reason=reason).changes
    if any(isinstance(nodeset, Nodeset) and nodeset.uses_groups for nodeset in nodesets.values()):
        planned = {change.target.name for change in plan.changes}
        empty = [group for group in _abandoned_groups(cluster, census, old) if group.name not in planned]
        plan.changes += [Change(Verb.DELETE, group, (), "it holds no nodes") for group in empty]
    if census.slurm_reservations is not None and limited_by_job(cluster) <= nodesets.keys():
        plan.reserve, plan.unreserve = plan_ends(cluster, machines, census.slurm_reservations, now)
    if POLICIES in parts:
        live = {job.job_id for job in census.jobs.values() if job.live}
        plan.changes += [
            Change(Verb.DELETE, policy, (), "its job has ended")
            for policy in census.policies
            if (job := cluster.job_of_policy(policy.name)) and job not in live and _older(policy.created_at, old)
        ]
    return plan


def _plan_twins(plan: SyncPlan, census: Census, nodes: Collection[str]) -> dict[str, Vm | Tpu]:
    """Plan to remove the spare twins of ``nodes``, and return the machine that counts for each node."""
    machines, idle = census.machines, []
    behind: dict[str, Vm | Tpu] = {vm.name: vm for vm in sorted(machines.vms, key=lambda vm: vm.status == "RUNNING")}
    for name, twins in twins_in(machines).items():
        if name not in nodes:
            continue
        node = census.nodes[name]
        if not node.wanted and (used := twin_in_use(node, twins)):
            behind[name] = used
            plan.changes += [delete_twin(vm, machines) for vm in twins if vm is not used]
        elif node.ready and not node.busy and not node.has("COMPLETING"):
            idle.append(name)
        else:
            plan.twins.add(name)
    if idle:
        plan.updates.append(Update(NodeChange.POWER_DOWN, tuple(idle), "it is idle, and has twin VMs"))
    plan.changes += cancel_twin_requests(machines, nodes)
    return behind | {node: tpu for tpu in machines.tpus for node in tpu.nodes}


def _plan_record(plan: SyncPlan, cluster: Cluster, census: Census, nodeset: str, now: datetime) -> None:
    """Count a nodeset's nodes that never joined, and stop counting once one has."""
    record = census.cool_downs.get(nodeset) or CoolDown()
    nodes = [census.nodes[name] for name in cluster.nodes(cluster.nodesets[nodeset])]
    if record.settled(joined_at := boots.last_joined(nodes), now) != record:
        plan.recovered[nodeset] = joined_at
    if lost := boots.timed_out(nodes, record, now):
        plan.failed_starts.append((nodeset, boots.failed_start(lost, boots.TIMED_OUT, max(lost.values()))))
        plan.messages.update(boots.requeued_jobs(cluster, nodeset, lost, census.jobs.values()))
    forced = (node for update in plan.updates if update.reason == boots.STUCK for node in update.nodes)
    if stuck := cluster.by_nodeset(forced).get(nodeset):
        plan.failed_starts.append((nodeset, boots.failed_start(stuck, boots.STUCK, now)))


def _plan_nodes(
    plan: SyncPlan, cluster: Cluster, census: Census, judged: dict[str, str], behind: dict[str, Vm | Tpu], now: datetime
) -> None:
    machines = census.machines
    in_groups = {node for group in machines.groups for node in group.nodes}
    flex = {name for name, each in cluster.nodesets.items() if is_flex(each)}
    resting = {name for name, record in census.cool_downs.items() if record.until}
    startup, slow = timedelta(seconds=cluster.compute_startup_scripts_timeout), set[str]()
    updates: dict[tuple[NodeChange, str], list[str]] = {}
    changes: dict[str, Change] = {}
    for name, nodeset in judged.items():
        node, machine = census.nodes[name], behind.get(name)
        facts = NodeFacts(
            node,
            machine,
            static=cluster.is_static(name),
            in_group=name in in_groups,
            preserved=isinstance(machine, Tpu) and cluster.preserves(machine.nodes),
            reservation=census.reservations.get(nodeset),
            boot_limit=2 * startup if nodeset in flex else None,
            rest_ended=nodeset not in resting,
            repair=census.repairs.get(name),
            repair_sought=name in census.repairs,
        )
        if address := _missing_address(node, machine):
            plan.addresses[name] = address
        if (found := remedy(facts, now)) is None:
            if node.wanted and startup and facts.running_for(now) > startup:
                slow.add(name)
            continue
        if found.in_slurm:
            updates.setdefault((found.in_slurm, found.reason), []).append(name)
        if found.at_google and machine:
            changes.setdefault(machine.name, Change(found.at_google, machine, (name,), found.reason))
        if found.resume:
            plan.resume.add(name)
    plan.updates += [Update(change, tuple(nodes), reason) for (change, reason), nodes in updates.items()]
    plan.changes += changes.values()
    plan.messages.update(boots.waiting_jobs(slow, census.jobs.values()))


def _abandoned_groups(cluster: Cluster, census: Census, made_before: datetime) -> Iterator[Group]:
    resuming = tuple(f"{cluster.name}-{nodeset}-" for nodeset in cluster.by_nodeset(census.unsettled))
    for group in census.machines.groups:
        # A live resume may still have to send its request, or to read why that failed.
        awaited = not group.requests and group.name.startswith(resuming)
        awaited |= any(request.open or census.unsettled.intersection(request.nodes) for request in group.requests)
        if not group.nodes and not awaited and _older(group.created_at, made_before):
            yield group


def _missing_address(node: Node, machine: Vm | Tpu | None) -> str:
    if not isinstance(machine, Tpu) or machine.state != "READY" or node.ready or is_released(node):
        return ""
    address = dict(zip(machine.nodes, machine.addresses, strict=False)).get(node.name, "")
    return "" if address == node.address else address


def _older(created_at: datetime | None, moment: datetime) -> bool:
    return created_at is not None and created_at <= moment

"""What one pass of sync reads of the whole cluster."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from mlfleet.core.errors import FleetError
from mlfleet.core.reconcile.goal import task_log
from mlfleet.slurm.claims import node_claims
from mlfleet.slurm.cluster import Cluster, Nodeset
from mlfleet.slurm.controller import POWER_FLAGS, Controller, Node, SlurmJob
from mlfleet.slurm.cooldown import CoolDown, read_cool_downs
from mlfleet.slurm.google import GoogleHook, Operation, Policy, Reservation
from mlfleet.slurm.machines import Machines, read_for, read_machines
from mlfleet.slurm.ownership import only_ours, our_stamps
from mlfleet.slurm.suspend.removal import is_released
from mlfleet.slurm.sync.lifetimes import limited_by_job
from mlfleet.slurm.sync.table import is_in_repair

#: Stands among the nodesets for the cluster's placement policies, which are read and planned apart too.
POLICIES = "placement_policies"

_DECISIVE = POWER_FLAGS | {"DOWN", "DRAIN", "POWER_UP"}


@dataclass
class Census:
    machines: Machines
    nodes: dict[str, Node]
    jobs: dict[int, SlurmJob] = field(default_factory=dict)
    policies: list[Policy] = field(default_factory=list)
    reservations: dict[str, Reservation] = field(default_factory=dict)
    #: The records of the nodesets that have failed lately.
    cool_downs: dict[str, CoolDown] = field(default_factory=dict)
    #: For each node whose host was reported, the repair's operation, or None if Google has no such operation.
    repairs: dict[str, Operation | None] = field(default_factory=dict)
    #: Nodes that have a live resume, or that changed while the machines were being listed.
    unsettled: set[str] = field(default_factory=set)
    #: Nodes that run on a VM without the cluster's label, on another Airflow's, or on one in someone else's group.
    foreign: set[str] = field(default_factory=set)
    #: The names of Slurm's own reservations. None if the cluster needs none, or we cannot make any.
    slurm_reservations: set[str] | None = None


async def take_census(google: GoogleHook, slurm: Controller, cluster: Cluster, *, dry_run: bool) -> Census:
    """Read Slurm before and after Google.

    "A node is up and has no VM" needs the node read first, and "a VM runs for a powered-down node" needs it read
    last. A node that was the same both times is safe to judge either way.
    """
    claims = node_claims(cluster.name)
    before, claimed = await slurm.nodes(), await claims.claimed()
    machines = await read_machines(google, cluster)
    stamps = await our_stamps(cluster.name, machines, before, dry_run=dry_run)
    machines = only_ours(machines, stamps)
    census = Census(machines, {}, foreign={*machines.managed, *machines.anothers})
    for nodeset in (each for each in cluster.nodeset.values() if each.future_reservation):
        read = google.future_reservation(nodeset.future_reservation, *nodeset.zones)
        if reservation := await read_for(machines.unread, [nodeset.nodeset_name], read):
            census.reservations[nodeset.nodeset_name] = reservation
    policies = await read_for(machines.unread, [POLICIES], google.policies()) or []
    census.policies = [policy for policy in policies if policy.stamp in stamps]
    await _read_repairs(census, google, before)
    backed = {vm.name for vm in machines.vms} | machines.anothers
    up = [name for name, node in before.items() if name not in backed and not is_released(node)]
    # A second look before any node is taken down. It also finds VMs whose template lacks the label.
    for vm in await google.vms_named([name for name in up if isinstance(cluster.nodeset_of(name), Nodeset)]):
        (census.unsettled if vm.cluster == cluster.name else census.foreign).add(vm.name)
    if limited_by_job(cluster):
        census.slurm_reservations = await slurm.reservations()
    claimed |= await claims.claimed()
    census.jobs, census.nodes = await slurm.jobs(), await slurm.nodes()
    # After the nodes, since a rest is stored before its nodes are drained.
    census.cool_downs = await read_cool_downs(cluster)
    census.unsettled |= claimed | await asyncio.to_thread(_changed, before, census.nodes)
    return census


async def _read_repairs(census: Census, google: GoogleHook, nodes: dict[str, Node]) -> None:
    for vm in census.machines.vms:
        if vm.name in nodes and is_in_repair(nodes[vm.name]):
            try:
                census.repairs[vm.name] = await google.repair(vm)
            except FleetError as error:
                task_log.warning("%s stays drained, as its repair cannot be read: %s", vm.name, error)


def _changed(before: dict[str, Node], after: dict[str, Node]) -> set[str]:
    def essence(node: Node | None) -> object:
        return node and (node.state & _DECISIVE, node.wanted, node.boot_time)

    return {name for name, node in after.items() if essence(before.get(name)) != essence(node)}

"""The cluster's machines as Google lists them, for suspend, sync and ``mlfleet doctor``."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from mlfleet.core.errors import FleetError
from mlfleet.core.grouping import grouped
from mlfleet.slurm.cluster import Cluster, Nodeset, TpuNodeset
from mlfleet.slurm.google import GoogleHook, Group, Tpu, Vm
from mlfleet.slurm.google.model import last_part

T = TypeVar("T")

#: Allows for the difference between Google's clock and that of the controller or a node.
CLOCK_SLACK = timedelta(seconds=60)


@dataclass
class Machines:
    """What has the name of a configured node, and the cluster's label or a place in its group."""

    vms: list[Vm] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    tpus: list[Tpu] = field(default_factory=list)
    #: Names of machines that have the cluster's label but are outside the cluster file.
    strays: set[str] = field(default_factory=set)
    #: Those of ``vms`` that someone else's group holds, with its name. They must be left to that group.
    managed: dict[str, str] = field(default_factory=dict)
    #: Nodes whose only machines are not this Airflow's. ``ownership.only_ours`` takes those out of the lists.
    anothers: set[str] = field(default_factory=set)
    #: Nodesets whose groups, TPUs or reservation could not be read. Nothing is decided about their nodes.
    unread: dict[str, FleetError] = field(default_factory=dict)

    def nodes(self) -> set[str]:
        """Return the nodes that have a machine, or are queued for one."""
        return {vm.name for vm in self.vms}.union(*(g.nodes for g in self.groups), *(t.nodes for t in self.tpus))


async def read_for(unread: dict[str, FleetError], nodesets: Iterable[str], read: Awaitable[T]) -> T | None:
    """Read something that only some nodesets need, so that its failure does not hold up the others."""
    try:
        return await read
    except FleetError as error:
        unread.update(dict.fromkeys(nodesets, error))
        return None


async def read_machines(google: GoogleHook, cluster: Cluster, nodes: Collection[str] | None = None) -> Machines:
    """List the machines of some nodes' nodesets, or of the whole cluster. A partial list of VMs raises."""
    by_nodeset = cluster.by_nodeset(nodes or ())
    nodesets = [each for name, each in cluster.nodesets.items() if nodes is None or name in by_nodeset]
    machines = Machines()
    if plain := [each for each in nodesets if isinstance(each, Nodeset)]:
        names = [node for each in plain for node in by_nodeset.get(each.nodeset_name, ())]
        vms = await (google.vms() if nodes is None else google.vms_named(names))
        machines.strays = {
            vm.name
            for vm in vms
            if vm.cluster == cluster.name and not _is_node(cluster, vm.name, Nodeset)
            # Cluster Toolkit gives the controller and the login nodes the same label.
            if vm.labels.get("slurm_instance_role", "compute") == "compute"
        }
        await _read_groups(machines, google, cluster, plain, [vm for vm in vms if _is_node(cluster, vm.name, Nodeset)])
    pods = [each for each in nodesets if isinstance(each, TpuNodeset)]
    for zone in sorted({each.zone for each in pods}):
        here = [each.nodeset_name for each in pods if each.zone == zone]
        for tpu in await read_for(machines.unread, here, google.tpus(zone)) or []:
            if tpu.cluster == cluster.name and all(_is_node(cluster, node, TpuNodeset) for node in tpu.nodes):
                machines.tpus.append(tpu)
            elif tpu.cluster == cluster.name:
                machines.strays.add(tpu.name)
    return machines


async def _read_groups(
    machines: Machines, google: GoogleHook, cluster: Cluster, nodesets: list[Nodeset], vms: list[Vm]
) -> None:
    """Read the groups after the VMs, so that every listed VM that a group made shows among that group's members."""
    flex = [each for each in nodesets if each.uses_groups]
    in_groups = {*(each.nodeset_name for each in flex), *cluster.by_nodeset(vm.name for vm in vms if vm.from_group)}
    groups = (await read_for(machines.unread, in_groups, google.groups()) if in_groups else None) or []
    machines.groups = [group for group in groups if _is_ours(cluster, group, flex)]
    ours = {group.path for group in machines.groups}
    for vm, holder in with_holders(vms, groups):
        if vm.cluster == cluster.name or (not vm.cluster and holder and holder.path in ours):
            machines.vms.append(vm)
            if holder and holder.path not in ours:
                machines.managed[vm.name] = holder.name


def with_holders(vms: Iterable[Vm], groups: Iterable[Group]) -> Iterator[tuple[Vm, Group | None]]:
    holders = grouped((name, group) for group in groups for name in group.members)
    return ((vm, next((group for group in holders.get(vm.name, ()) if group.holds(vm)), None)) for vm in vms)


def _is_node(cluster: Cluster, name: str, kind: type[Nodeset | TpuNodeset]) -> bool:
    return isinstance(cluster.nodeset_of(name), kind)


def _is_ours(cluster: Cluster, group: Group, flex: Iterable[Nodeset]) -> bool:
    if group.cluster:
        return group.cluster == cluster.name
    # Cluster Toolkit gives its groups no description, and a reconfigure replaces their template.
    return all(map(cluster.nodeset_of, group.nodes)) and any(
        group.name.startswith(f"{cluster.name}-{each.nodeset_name}-")
        and (group.requests or last_part(group.template) == last_part(each.instance_template))
        for each in flex
    )

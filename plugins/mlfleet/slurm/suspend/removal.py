"""How the machines of nodes that Slurm has given up are removed. Pure, and shared by suspend and sync."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from mlfleet.core.grouping import grouped
from mlfleet.slurm.changes import Change, Verb
from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.controller import Node
from mlfleet.slurm.google import Group, Tpu, Vm
from mlfleet.slurm.machines import Machines

NEWER = "a newer resume made its machine"
IN_USE = "Slurm is using it or waiting for it"
SHARES_QUEUE = "it is queued together with nodes that Slurm still wants; sync deletes its VM when that arrives"
SHARES_TPU = "other workers of its TPU are still in use; the TPU goes with the last of them"

_TPU_CHANGING = ("CREATING", "STARTING", "STOPPING", "DELETING")


@dataclass
class Removal:
    changes: list[Change] = field(default_factory=list)
    #: Nodes whose machine is changing by itself. There may be more to do once it has settled.
    changing: set[str] = field(default_factory=set)
    #: Nodes whose machine stays, by reason.
    kept: dict[str, set[str]] = field(default_factory=dict)

    def keep(self, reason: str, nodes: Iterable[str]) -> None:
        self.kept.setdefault(reason, set()).update(nodes)


def is_released(node: Node) -> bool:
    """Say whether Slurm is done with a node's machine. One that a job has just been given is still POWERED_DOWN."""
    return node.has("POWERING_DOWN", "POWERED_DOWN") and not node.wanted


def plan_removal(
    cluster: Cluster,
    machines: Machines,
    going: set[str],
    *,
    released: set[str],
    made_before: datetime,
    reason: str,
    unstoppable: Collection[str] = (),
) -> Removal:
    """Plan the next step in removing the machines of ``going``, which must be among ``released``.

    :param released: every node that Slurm is done with. A queue entry or a TPU goes once all its nodes are.
    :param unstoppable: preserved TPUs that failed to stop, and so are deleted.
    """
    removal = Removal()

    def is_old(machine: Vm | Group | Tpu, nodes: Iterable[str]) -> bool:
        if newer := machine.created_at is not None and machine.created_at > made_before:
            removal.keep(NEWER, going.intersection(nodes))
        return not newer

    by_name = grouped((vm.name, vm) for vm in machines.vms if vm.name in going)
    in_groups: set[tuple[str, str]] = set()
    for group in machines.groups:
        members = {vm.name: vm for name in group.members for vm in by_name.get(name, ()) if group.holds(vm)}
        in_groups.update((vm.name, vm.zone) for vm in members.values())
        # A flex VM counts as old as its group, and a request that has ended still says whose the group was.
        named = group.members.union(*(request.nodes for request in group.requests))
        if not going.isdisjoint(named) and is_old(group, named):
            _remove_from_group(removal, group, going & named, members, released, reason)
    vms = [vm for vms in by_name.values() for vm in vms if (vm.name, vm.zone) in in_groups or is_old(vm, [vm.name])]
    removal.changing.update(vm.name for vm in vms if vm.leaving)
    loose = (vm for vm in vms if not vm.leaving and (vm.name, vm.zone) not in in_groups)
    removal.changes += [Change(Verb.DELETE, vm, (vm.name,), reason) for vm in loose]
    for tpu in machines.tpus:
        if not going.isdisjoint(tpu.nodes) and is_old(tpu, tpu.nodes):
            _remove_tpu(removal, cluster, tpu, going, released, reason, unstoppable=tpu.name in unstoppable)
    return removal


def _remove_from_group(
    removal: Removal, group: Group, going: set[str], vms: Mapping[str, Vm], released: set[str], reason: str
) -> None:
    queued = group.queued & going
    members = tuple(vms[name] for name in sorted(group.members) if name in vms)
    staying = {name for name in group.members if name not in vms}
    if queued and not group.queued <= released:
        removal.keep(SHARES_QUEUE, queued)
    elif queued and any(request.state == "ACCEPTED" for request in group.requests):
        removal.changes.append(Change(Verb.CANCEL, group, tuple(sorted(queued)), reason))
    else:
        removal.changing |= queued
    if not staying and not group.queued:
        removal.changes.append(Change(Verb.DELETE, group, tuple(vm.name for vm in members), reason))
    elif alive := tuple(vm for vm in members if not vm.leaving):
        removal.changes.append(Change(Verb.DELETE, group, tuple(vm.name for vm in alive), reason, alive))
    # Members whose VM does not show yet, or any more.
    removal.changing |= (staying & going) - group.queued


def _remove_tpu(
    removal: Removal, cluster: Cluster, tpu: Tpu, going: set[str], released: set[str], reason: str, *, unstoppable: bool
) -> None:
    preserved = cluster.preserves(tpu.nodes)
    if not released.issuperset(tpu.nodes):
        removal.keep(SHARES_TPU, going.intersection(tpu.nodes))
    elif tpu.state in _TPU_CHANGING:
        removal.changing |= going.intersection(tpu.nodes)
    elif preserved and tpu.state == "READY" and not unstoppable:
        removal.changes.append(Change(Verb.STOP, tpu, tpu.nodes, reason))
    elif preserved and tpu.state in ("REPAIRING", "RESTARTING", "REIMAGING"):
        removal.changing.add(tpu.nodes[0])
    elif not (preserved and tpu.state == "STOPPED"):
        removal.changes.append(Change(Verb.DELETE, tpu, tpu.nodes, reason))

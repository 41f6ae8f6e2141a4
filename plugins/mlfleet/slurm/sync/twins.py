"""Nodes with more than one VM or flex request. A name is unique only in its zone, so two requests can both succeed."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from datetime import UTC, datetime

from mlfleet.core.grouping import grouped
from mlfleet.slurm.changes import Change, Verb
from mlfleet.slurm.controller import Node
from mlfleet.slurm.google import Vm
from mlfleet.slurm.machines import CLOCK_SLACK, Machines


def twins_in(machines: Machines) -> dict[str, list[Vm]]:
    by_name = grouped((vm.name, vm) for vm in machines.vms if not vm.leaving)
    return {name: vms for name, vms in by_name.items() if len(vms) > 1}


def twin_in_use(node: Node, twins: list[Vm]) -> Vm | None:
    """Return the VM that a node which has joined runs on, or None if that cannot be told."""
    if addressed := [vm for vm in twins if node.address in vm.addresses]:
        return addressed[0] if len(addressed) == 1 else None
    # With cloud_dns, Slurm knows the node only by name. A VM that began after the node booted is not the one.
    able = [vm for vm in twins if vm.status in ("RUNNING", "REPAIRING")]
    if len(able) > 1 and node.boot_time:
        able = [vm for vm in able if not vm.started_at or vm.started_at <= node.boot_time + CLOCK_SLACK]
    return able[0] if len(able) == 1 else None


def delete_twin(vm: Vm, machines: Machines) -> Change:
    reason = "it is the twin of the VM that Slurm is using"
    if group := next((group for group in machines.groups if group.holds(vm)), None):
        return Change(Verb.DELETE, group, (vm.name,), reason, (vm,))
    return Change(Verb.DELETE, vm, (vm.name,), reason)


def cancel_twin_requests(machines: Machines, nodes: Collection[str]) -> Iterator[Change]:
    """Cancel each flex request whose every node is among ``nodes``, and has a VM or an older request."""
    served = {vm.name for vm in machines.vms if vm.status == "RUNNING"}
    for group in sorted(machines.groups, key=lambda group: group.created_at or datetime.max.replace(tzinfo=UTC)):
        queued = group.queued
        spare = queued and queued <= served and queued.isdisjoint(group.members) and all(n in nodes for n in queued)
        if spare and any(request.state == "ACCEPTED" for request in group.requests):
            yield Change(Verb.CANCEL, group, tuple(sorted(queued)), "its nodes have another VM or request")
        served |= queued

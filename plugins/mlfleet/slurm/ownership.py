"""Which of a cluster's machines are this Airflow's.

The cluster's label is not enough, since a copy of the cluster file copies it. So each machine that we make also
gets a stamp, which names the installation. Cluster Toolkit's machines have none, nor have an earlier release's.
They become ours once our Slurm controller is seen to have run one of them, which another cluster's never has.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mlfleet.core.airflow import installation
from mlfleet.core.identity import fingerprint
from mlfleet.slurm.controller import Node
from mlfleet.slurm.google import Group, Tpu, Vm
from mlfleet.slurm.machines import CLOCK_SLACK, Machines, with_holders

ANOTHERS = (
    "nothing shows that its machine is this Airflow's. If Cluster Toolkit or an earlier mlfleet made it for this "
    "controller, create the Variable mlfleet.installation.cluster.{}.none"
)
_ABOUT = "This Airflow's Slurm controller has run machines with the stamp that ends this key, so they are its own."


def stamp_of(deployment: str, identity: str) -> str:
    """Return the value of ``STAMP_LABEL``. A task from before there were identities leaves none."""
    return identity and f"{identity}-{fingerprint(deployment, 6)}"


def stamp_on(vm: Vm, holder: Group | None) -> str:
    """A group cannot label its VMs, so they count as stamped like their group."""
    return vm.stamp or (holder.stamp if holder else "")


async def our_stamps(cluster: str, machines: Machines, nodes: Mapping[str, Node], *, dry_run: bool) -> frozenset[str]:
    """Return the stamps that make a machine ours, with "" if those that have none are. What is learned is kept."""
    here = await installation.current()
    ours = {stamp_of(here.deployment, each) for each in here.ids} | ({""} if here.owns_unmarked else set())
    scope = f"cluster.{cluster}."
    ours |= {each.removeprefix(scope).removesuffix("none") for each in here.inherited if each.startswith(scope)}
    for stamp in set(_stamps_in_use(cluster, machines, nodes)) - ours:
        # Our identity under another name is that of a renamed deployment.
        if not stamp or stamp.partition("-")[0] in here.ids:
            ours.add(stamp)
            if not dry_run:
                await installation.inherit(scope + (stamp or "none"), _ABOUT)
    return frozenset(ours)


def only_ours(machines: Machines, stamps: frozenset[str]) -> Machines:
    """Leave out the machines with any other stamp, and name the nodes that have no other."""
    ours = replace(
        machines,
        vms=[vm for vm, holder in with_holders(machines.vms, machines.groups) if stamp_on(vm, holder) in stamps],
        groups=[group for group in machines.groups if group.stamp in stamps],
        tpus=[tpu for tpu in machines.tpus if tpu.stamp in stamps],
    )
    # A VM can be listed, as leaving, after its group has gone and taken the stamp with it.
    ours.anothers = machines.nodes() - ours.nodes() - {vm.name for vm in machines.vms if vm.leaving and vm.from_group}
    return ours


def _stamps_in_use(cluster: str, machines: Machines, nodes: Mapping[str, Node]) -> Iterator[str]:
    """Return the stamp of each machine that the controller has had a node on."""
    found: list[tuple[str, Vm | Tpu, str]] = []
    for vm, holder in with_holders(machines.vms, machines.groups):
        if holder if vm.from_group else vm.cluster == cluster:
            found.append((vm.name, vm, stamp_on(vm, holder)))
    found += [(name, tpu, tpu.stamp) for tpu in machines.tpus if tpu.cluster == cluster for name in tpu.nodes]
    # A node that has twins may have run on either.
    count = Counter([*(vm.name for vm in machines.vms), *(name for tpu in machines.tpus for name in tpu.nodes)])
    return (
        stamp for name, machine, stamp in found if count[name] == 1 and name in nodes and _ran(nodes[name], machine)
    )


def _ran(node: Node, machine: Vm | Tpu) -> bool:
    # Slurm keeps a node's boot time after it has powered the node down.
    booted = node.boot_time and machine.created_at and node.boot_time >= machine.created_at - CLOCK_SLACK
    return node.ready or bool(booted)

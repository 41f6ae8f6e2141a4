"""What already stands behind each node. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.google import GoogleCause, Group, Tpu, Vm
from mlfleet.slurm.machines import CLOCK_SLACK
from mlfleet.slurm.ownership import stamp_on


class Standing(Enum):
    """Where a node has several machines, the one that is first here counts."""

    UP = auto()
    QUEUED = auto()
    COMING = auto()
    #: In a group that another request made.
    HELD = auto()
    FOREIGN = auto()
    LEAVING = auto()
    #: It must be deleted before the node can have a new one.
    STALE = auto()
    #: A preserved TPU, which is started rather than created.
    PARKED = auto()


_VM_STANDINGS = {"RUNNING": Standing.UP, "PENDING": Standing.QUEUED}
_TPU_STANDINGS = {
    "READY": Standing.UP,
    **dict.fromkeys(("STOPPING", "DELETING"), Standing.LEAVING),
    **dict.fromkeys(("STOPPED", "PREEMPTED", "TERMINATED"), Standing.STALE),
}


@dataclass(frozen=True, slots=True)
class Machine:
    standing: Standing
    thing: Vm | Tpu | Group

    @property
    def works(self) -> bool:
        """It is this cluster's and it runs, whoever asked for it and whenever."""
        running = isinstance(self.thing, Vm) and self.thing.status == "RUNNING"
        return self.standing is Standing.UP or (running and self.standing is not Standing.FOREIGN)

    @property
    def obstacle(self) -> GoogleCause | None:
        """Why the node cannot be ours to start, if it cannot."""
        if self.standing is Standing.HELD:
            return GoogleCause(code="HELD_BY_GROUP", message="a managed instance group already holds the node")
        if self.standing is Standing.FOREIGN:
            return GoogleCause(
                code="NAME_TAKEN", message="another cluster's or another Airflow's machine has the node's name"
            )
        return None


@dataclass(frozen=True)
class Inspection:
    """:param requested_at: when Slurm asked, if that is known; ``begun_at`` is when this resume began."""

    cluster: Cluster
    #: Those that make a machine this Airflow's.
    stamps: frozenset[str]
    resume: str
    begun_at: datetime
    requested_at: datetime | None = None

    def machines(self, vms: Iterable[Vm], tpus: Iterable[Tpu], groups: Iterable[Group]) -> dict[str, Machine]:
        holders = {node: group for group in groups for node in group.nodes}
        found = [(vm.name, Machine(self._of_vm(vm, holders.get(vm.name)), vm)) for vm in vms]
        with_vm = {name for name, _ in found}
        found += [(node, Machine(self._of_group(node, g), g)) for node, g in holders.items() if node not in with_vm]
        found += [(node, Machine(self._of_tpu(tpu), tpu)) for tpu in tpus for node in tpu.nodes]
        return dict(sorted(found, key=lambda entry: -entry[1].standing.value))

    def _of_vm(self, vm: Vm, holder: Group | None) -> Standing:
        # A group cannot label its VMs, so they have only their template's labels.
        if (vm.cluster or (holder and vm.from_group and holder.cluster)) != self.cluster.name:
            return Standing.FOREIGN
        if not self._is_ours(stamp_on(vm, holder), vm.resume or (holder.resume if holder else "")):
            return Standing.FOREIGN
        standing = _VM_STANDINGS.get(vm.status, Standing.COMING)
        if vm.leaving or vm.stopped:
            standing = Standing.LEAVING if vm.leaving else Standing.STALE
        if holder and holder.resume != self.resume:
            # A VM that came after Slurm asked is the answer to a duplicate of this very request.
            fresh = vm.created_at and vm.created_at >= (self.requested_at or self.begun_at)
            return standing if fresh and standing in (Standing.UP, Standing.COMING) else Standing.HELD
        earlier_life = self.requested_at and vm.started_at and vm.started_at < self.requested_at - CLOCK_SLACK
        if standing is Standing.UP and earlier_life and vm.resume != self.resume and not holder:
            standing = Standing.STALE  # Slurm only accepts a node that booted after it asked.
        return Standing.HELD if standing is Standing.STALE and vm.from_group and not holder else standing

    def _is_ours(self, stamp: str, resume: str) -> bool:
        # A resume that began before there were stamps knows its own machines.
        return stamp in self.stamps or resume == self.resume

    def _of_group(self, node: str, group: Group) -> Standing:
        if group.resume != self.resume:
            return Standing.HELD
        return Standing.QUEUED if node in group.queued else Standing.COMING

    def _of_tpu(self, tpu: Tpu) -> Standing:
        if tpu.cluster != self.cluster.name or not self._is_ours(tpu.stamp, tpu.resume):
            return Standing.FOREIGN
        if tpu.state == "STOPPED" and self.cluster.preserves(tpu.nodes):
            return Standing.PARKED
        return _TPU_STANDINGS.get(tpu.state, Standing.COMING)

"""What sync does about one node: a table in which the first matching row wins. Pure."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta

from mlfleet.slurm.changes import HOST_FAULTS, Verb
from mlfleet.slurm.controller import POWER_FLAGS, Node, NodeChange
from mlfleet.slurm.cooldown import resting_until
from mlfleet.slurm.google import Operation, Reservation, Tpu, Vm
from mlfleet.slurm.google.errors import real_cause
from mlfleet.slurm.sync.boots import STUCK

#: Begins the reason of a node whose host Google is repairing.
REPORTED = "host reported as faulty after"

#: How long an operation may take to show in a listing.
_LISTING_LAG = timedelta(seconds=90)
_STOPPED = ("TERMINATED", "STOPPED", "SUSPENDED")


@dataclass(frozen=True, slots=True)
class NodeFacts:
    node: Node
    machine: Vm | Tpu | None = None
    static: bool = False
    #: A flex request or a group holds the name, whether or not its VM exists.
    in_group: bool = False
    #: Its TPU is stopped rather than deleted.
    preserved: bool = False
    #: Its future reservation.
    reservation: Reservation | None = None
    #: How long a flex VM may take to register. None for other nodes, which have Slurm's ResumeTimeout.
    boot_limit: timedelta | None = None
    #: Its nodeset's record has no rest in it: someone has deleted the record, or changed the nodeset.
    rest_ended: bool = False
    #: The operation of its host's repair, once that has been looked for.
    repair: Operation | None = None
    repair_sought: bool = False

    def running_for(self, now: datetime) -> timedelta:
        """How long its machine has run. Time in a queue does not count."""
        machine = self.machine
        began = machine.started_at if isinstance(machine, Vm) else machine.created_at if machine else None
        return now - began if began and self.status in ("RUNNING", "READY") else timedelta()

    @property
    def status(self) -> str:
        return self.machine.state if isinstance(self.machine, Tpu) else self.machine.status if self.machine else ""


@dataclass(frozen=True, slots=True)
class Remedy:
    reason: str
    in_slurm: NodeChange | None = None
    at_google: Verb | None = None
    #: The node needs the resume that Slurm asked for.
    resume: bool = False


def remedy(facts: NodeFacts, now: datetime) -> Remedy | None:
    """Judge a node that has no live resume. The machines of powered-down nodes are ``plan_removal``'s."""
    node = facts.node
    if node.has("DYNAMIC", "DYNAMIC_NORM", "DYNAMIC_FUTURE", "FUTURE"):
        return None
    if facts.reservation and facts.reservation.outside_window(now):
        closed = Remedy("its future reservation is outside its window", NodeChange.DOWN)
        return None if node.has("DOWN") else closed
    if node.has("DRAIN") and (until := resting_until(node.reason)):
        return Remedy("its nodeset has rested", NodeChange.RESUME) if now >= until or facts.rest_ended else None
    if is_in_repair(node):
        return _in_repair(facts, now)
    if node.has("DOWN") and node.has("POWERING_UP") and not node.has("POWER_DOWN"):
        # Left alone it would stay so for the whole ResumeTimeout, which for flex nodes is 18 hours.
        return Remedy("it failed while powering up", NodeChange.POWER_DOWN)
    if node.wanted:
        return _while_wanted(facts, now)
    parked = facts.preserved and facts.status == "STOPPED" and node.has("POWERING_DOWN", "POWERED_DOWN")
    if facts.machine is None or parked:
        return _without_machine(facts, now)
    return None if node.has("POWERING_DOWN", "POWERED_DOWN") else _with_machine(facts)


def is_in_repair(node: Node) -> bool:
    return node.has("DRAIN") and node.reason.startswith(f"mlfleet: {REPORTED}")


def _in_repair(facts: NodeFacts, now: datetime) -> Remedy | None:
    """The VM is stopped for the repair, and deleting it would fail the repair. Powering down ends the drain."""
    node, repair = facts.node, facts.repair
    if node.has("POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN"):
        gone = facts.machine is None and not node.has("POWER_DOWN")
        return Remedy("the VM on its faulty host is gone", NodeChange.RESUME) if gone else None
    if facts.machine is None:
        return Remedy("the VM on its faulty host is gone", NodeChange.POWER_DOWN)
    if repair and (cause := real_cause(repair.causes)):
        return Remedy(f"the repair of its host failed: {cause}", NodeChange.DRAIN)
    # Google forgets an operation some time after it has ended.
    forgotten = facts.repair_sought and not repair and now - (node.reason_changed_at or now) > _LISTING_LAG
    return (
        Remedy("its host has been repaired", NodeChange.POWER_DOWN) if forgotten or (repair and repair.done) else None
    )


def _while_wanted(facts: NodeFacts, now: datetime) -> Remedy | None:
    machine = facts.machine
    if machine is None and facts.in_group:
        return None
    if machine is None or facts.status in (*_STOPPED, "PREEMPTED"):
        # Until it shows POWERING_UP, Slurm has not called its resume program.
        return Remedy("its resume never arrived", resume=True) if facts.node.has("POWERING_UP") else None
    if facts.boot_limit and facts.running_for(now) > facts.boot_limit and facts.node.has("POWERING_UP"):
        return Remedy(STUCK, NodeChange.POWER_DOWN_FORCE)
    return None


def _without_machine(facts: NodeFacts, now: datetime) -> Remedy | None:
    node = facts.node
    powered = not node.has(*POWER_FLAGS)
    if not node.has("DOWN") and (node.has("COMPLETING") or powered):
        return Remedy("there is no machine behind it", NodeChange.DOWN)
    if node.has("DRAIN") or facts.in_group:
        # Resuming or powering down the node would undo an administrator's drain.
        return None
    if node.has("POWERING_DOWN") or (node.has("DOWN") and node.has("POWERED_DOWN")):
        return Remedy("its machine is gone", NodeChange.RESUME)
    if (powered or node.has("NOT_RESPONDING")) and not node.has("POWER_DOWN"):
        return Remedy("it is down or silent, with no machine", NodeChange.POWER_DOWN)
    if facts.static and node.has("POWERED_DOWN") and not (facts.reservation and facts.reservation.dormant(now)):
        return Remedy("it is a static node", NodeChange.POWER_UP)
    return None


def _with_machine(facts: NodeFacts) -> Remedy | None:
    node, machine = facts.node, facts.machine
    # Slurm may have taken the node down first, and it keeps the reason of an earlier failure when it does.
    down = None if node.has("DOWN") and node.present_reason == node.reason else NodeChange.DOWN
    # The whole reason must be the word, as for Cluster Toolkit. Slurm's own text adds "[user@time]".
    if (
        facts.status == "RUNNING"
        and node.has("DRAIN")
        and (fault := node.reason.partition("[")[0].strip()) in HOST_FAULTS
    ):
        # The report stops the VM, so it waits for the drain to finish.
        return None if node.busy else Remedy(fault, at_google=Verb.REPORT)
    if isinstance(machine, Tpu) and machine.state in ("PREEMPTED", "TERMINATED"):
        return Remedy(f"its TPU was {machine.state.lower()}", down, Verb.DELETE)
    if facts.status not in _STOPPED:
        return None
    if isinstance(machine, Vm) and machine.spot and machine.status == "TERMINATED":
        return Remedy("its VM was preempted", down, Verb.START)
    if facts.preserved:
        return Remedy("its TPU has stopped", down, Verb.START)
    return Remedy("its machine has stopped", down) if down else None

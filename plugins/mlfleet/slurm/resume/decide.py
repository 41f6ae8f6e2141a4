"""Turn the nodes' verdicts into the next step. Pure."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlfleet.core.errors import FleetError, NoCapacity, TimedOut, WorkFailed, WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.steps import Act, Done, Fail, Remember, Step, Wait
from mlfleet.slurm import hostlist
from mlfleet.slurm.cluster import Nodeset, is_flex
from mlfleet.slurm.google import Group, Tpu, Vm
from mlfleet.slurm.resume.bodies import Bodies
from mlfleet.slurm.resume.plan import RESTING, Kind, Request, Wave, result
from mlfleet.slurm.resume.standing import Machine, Standing
from mlfleet.slurm.resume.state import Failure, ResumeMemory, ResumeSnapshot
from mlfleet.slurm.resume.verdicts import (
    NOT_IN_CLUSTER,
    NOT_IN_SLURM,
    POWERED_DOWN,
    PREPARING,
    RELEASED,
    TIMED_OUT,
    Failed,
    Obstructed,
    Ready,
    Unsent,
    Up,
    Verdict,
    Waiting,
)

MAX_IN_CREATION = 8000

_WRONG_REQUEST_CODES = frozenset(
    {"INVALID_NODESET", "INVALID_ARGUMENT", "PARTIAL_TPU", "PERMISSION_DENIED", "NOT_FOUND", "WRONG_REQUEST"}
)
_MAX_SHOWN = 200


@dataclass(frozen=True)
class Send:
    request: Request
    step: int
    #: Only find out whether it arrived before: some of its nodes should no longer be made.
    look_only: bool = False
    parked: Tpu | None = None


@dataclass(frozen=True)
class Work:
    """Calls to Google that do not depend on each other."""

    send: list[Send] = field(default_factory=list)
    delete: list[Vm | Tpu] = field(default_factory=list)
    withdraw: list[Group] = field(default_factory=list)

    def __str__(self) -> str:
        asked = [node for each in self.send if not each.look_only for node in each.request.nodes]
        looked_up = [node for each in self.send if each.look_only for node in each.request.nodes]
        parts = {
            "asking for": asked,
            "checking for an earlier request for": looked_up,
            "deleting the leftover or queued machines": [each.name for each in self.delete],
            "withdrawing": [group.name for group in self.withdraw],
        }
        return "; ".join(f"{verb} {brief(names)}" for verb, names in parts.items() if names).capitalize()


@dataclass(frozen=True)
class Decision:
    memory: ResumeMemory
    snapshot: ResumeSnapshot
    machines: Mapping[str, Machine]
    verdicts: Mapping[str, Verdict]
    bodies: Bodies
    overdue: bool
    #: The goal's methods that count nodes as started, and that make calls to Google.
    accept: Callable[[tuple[str, ...], Mapping[str, str]], Awaitable[None]]
    carry_out: Callable[[Work], Awaitable[None]]

    def step(self) -> Step:
        return self._fail() or self._ask() or self._accept() or self._work() or self._wait() or self._conclude()

    def _fail(self) -> Step | None:
        failed = {node: verdict for node, verdict in self.verdicts.items() if isinstance(verdict, Failed)}
        if not failed:
            return None
        new = failures_of(failed)
        reason = "; ".join(f"Failed {brief(hostlist.expand(each.nodes))}: {each.cause}" for each in new)
        # Stored first: once Slurm has taken a node down, why it did so could not be worked out again.
        return Remember(reason, self.memory.but(failures=(*self.memory.failures, *new)))

    def _ask(self) -> Step | None:
        creating = (each for each in self.snapshot.requests if self._counts(each) and self._under_way(each))
        room = MAX_IN_CREATION - sum(len(request.nodes) for request in creating)
        chosen: dict[Wave, list[str]] = {}
        for request in self._candidates():
            size = len(request.nodes) if self._counts(request) else 0
            if size <= room:
                room -= size
                chosen.setdefault(self._wave_for(request), []).extend(request.nodes)
        if not chosen:
            return None
        waves = [
            wave.but(number=number, nodes=hostlist.compress(nodes))
            for number, (wave, nodes) in enumerate(chosen.items(), self.memory.next_wave)
        ]
        memory = self.memory.but(waves=(*self.memory.waves, *waves), next_wave=self.memory.next_wave + len(waves))
        return Remember("; ".join(f"Planned {brief(nodes)}{_where(wave)}" for wave, nodes in chosen.items()), memory)

    def _accept(self) -> Step | None:
        if not (nodes := tuple(node for node, verdict in self.verdicts.items() if isinstance(verdict, Up))):
            return None
        tpus = {thing.name: thing for node in nodes if isinstance(thing := self.machines[node].thing, Tpu)}
        addresses = {node: ip for tpu in tpus.values() for node, ip in zip(tpu.nodes, tpu.addresses, strict=False)}
        known = {node: addresses[node] for node in nodes if addresses.get(node)}
        return Act.calling(f"Started {brief(nodes)}", self.accept, nodes, known)

    def _work(self) -> Step | None:
        obstacles = {v.machine.thing.name: v.machine.thing for v in self.verdicts.values() if isinstance(v, Obstructed)}
        queued = [vm for vm in self.snapshot.vms if vm.status == "PENDING" and vm.resume == self.bodies.resume]
        work = Work(
            send=[send for request in self._latest_requests() if (send := self._send(request))],
            delete=[
                *(thing for thing in obstacles.values() if not isinstance(thing, Group)),
                *(vm for vm in queued if self.overdue or vm.name not in self.verdicts),
            ],
            withdraw=[group for group in self.snapshot.groups if self._is_spare(group)],
        )
        return Act.calling(str(work), self.carry_out, work) if work != Work() else None

    def _wait(self) -> Step | None:
        if not self.verdicts:
            return None
        waits = grouped((v.what if isinstance(v, Waiting) else "their turn", node) for node, v in self.verdicts.items())
        reason = "Waiting for " + "; ".join(f"{what}: {brief(nodes)}" for what, nodes in waits.items())
        # A policy or a group takes a second or two, and the machines are still to be asked for.
        return Wait(reason, seconds=1 if PREPARING.what in waits else None)

    def _conclude(self) -> Step:
        memory = self.memory
        failed = grouped((str(each.cause), node) for each in memory.failures for node in hostlist.expand(each.nodes))
        sent = [request for request in self.snapshot.requests if not self.snapshot.progress(request).void]
        outcome = result(sent, started := hostlist.expand(memory.started), failed)
        if error := error_of(memory, failed, outcome):
            return Fail(error)
        return Done(f"Started {len(started)} of {len(started) + sum(map(len, failed.values()))} nodes", outcome)

    def _candidates(self) -> list[Request]:
        ready = grouped((verdict.wave, node) for node, verdict in self.verdicts.items() if isinstance(verdict, Ready))
        return [each for wave, nodes in ready.items() for each in self.snapshot.planner.plan(nodes, wave)]

    def _wave_for(self, request: Request) -> Wave:
        """Send a later node of a placement policy to the zone of the policy's VMs."""
        nodeset = self.snapshot.planner.cluster.nodesets[request.nodeset]
        zone = self.snapshot.policy_zones.get(request.placement or "")
        return Wave(zone=zone) if zone and isinstance(nodeset, Nodeset) and len(nodeset.zones) != 1 else request.wave

    def _counts(self, request: Request) -> bool:
        return request.kind is Kind.BULK and not is_flex(self.snapshot.planner.cluster.nodesets[request.nodeset])

    def _under_way(self, request: Request) -> bool:
        progress = self.snapshot.progress(request)
        return not progress.void and progress.ended_at is None and any(map(self.verdicts.__contains__, request.nodes))

    def _latest_requests(self) -> Iterable[Request]:
        latest = {node: request.key for request in self.snapshot.requests for node in request.nodes}
        return (each for each in self.snapshot.requests if all(latest[node] == each.key for node in each.nodes))

    def _send(self, request: Request) -> Send | None:
        due = [isinstance(self.verdicts.get(node), Unsent) for node in request.nodes]
        if not any(due):
            return None
        machine = self.machines.get(request.nodes[0])
        parked = machine.thing if machine and machine.standing is Standing.PARKED else None
        step, look_only = self.snapshot.progress(request).sent, self.overdue or not all(due)
        return Send(request, step, look_only, parked if isinstance(parked, Tpu) else None)

    def _is_spare(self, group: Group) -> bool:
        """Say whether a group of ours is queued for nobody, or has ended without a VM."""
        if group.resume != self.bodies.resume or group.name in self.snapshot.findings.withdrawn:
            return False
        if any(each.state == "SUCCEEDED" for each in group.requests):
            return False
        if self.overdue and group.queued:
            return True
        flex = (each for each in self.snapshot.requests if each.kind is Kind.FLEX)
        nodes = {node for each in flex if self.bodies.group_name(each) == group.name for node in each.nodes}
        return nodes.union(*(each.nodes for each in group.requests)).isdisjoint(self.verdicts)


def brief(nodes: Iterable[str]) -> str:
    text = hostlist.compress(nodes, sort=True)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def _where(wave: Wave) -> str:
    if wave.avoid:
        return (
            f" in {wave.zone}, after a stockout" if wave.zone else f" outside {', '.join(wave.avoid)}, after a stockout"
        )
    return f" in {wave.zone}, beside their placement policy's VMs" if wave.zone else ""


def failures_of(failed: Mapping[str, Failed]) -> list[Failure]:
    """Make one failure for each code and nodeset. Google's messages differ from VM to VM; the first stands for all."""
    alike = grouped(((v.cause.code, None if v.quiet else node.rpartition("-")[0]), node) for node, v in failed.items())
    firsts = ((failed[nodes[0]], hostlist.compress(nodes, sort=True)) for nodes in alike.values())
    failures = [Failure(cause=first.cause, nodes=nodes, quiet=first.quiet) for first, nodes in firsts]
    return sorted(failures, key=lambda failure: failure.cause.code == RELEASED)


def error_of(memory: ResumeMemory, failed: Mapping[str, list[str]], outcome: dict[str, Any]) -> FleetError | None:
    causes = [failure.cause for failure in memory.failures]
    kind: type[FleetError] = WorkFailed
    if TIMED_OUT in causes:
        kind = TimedOut
    elif NOT_IN_CLUSTER in causes or NOT_IN_SLURM in causes:
        kind = WrongRequest
    elif memory.started and not memory.untold:
        return None
    elif any(cause.is_exhaustion or cause.code in (RESTING, "RESERVATION_DORMANT") for cause in causes):
        kind = NoCapacity
    elif any(cause.code in _WRONG_REQUEST_CODES or cause == POWERED_DOWN for cause in causes):
        kind = WrongRequest
    lines = [f"Could not start {brief(nodes)}: {reason}" for reason, nodes in failed.items()]
    if memory.untold:
        lines.append(f"Slurm could not be told, so the nodes will wait out ResumeTimeout: {memory.untold}")
    # The nodes are Slurm's again. It asks anew if it still needs them.
    return kind("; ".join(lines), retryable=False, details=outcome)

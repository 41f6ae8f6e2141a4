"""What each pending node needs next. Pure."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.goal import Terms
from mlfleet.slurm import hostlist
from mlfleet.slurm.cluster import Nodeset, TpuNodeset, is_flex
from mlfleet.slurm.google import GoogleCause
from mlfleet.slurm.google.errors import real_cause
from mlfleet.slurm.resume.bodies import Bodies, zones_of
from mlfleet.slurm.resume.plan import Kind, Request, Wave, refusal
from mlfleet.slurm.resume.standing import Machine, Standing
from mlfleet.slurm.resume.state import RequestProgress, ResumeSnapshot

TIMED_OUT = GoogleCause(code="TIMED_OUT", message="the resume task's deadline passed")
NOT_IN_CLUSTER = GoogleCause(code="NOT_IN_CLUSTER", message="the cluster file has no such node")
NOT_IN_SLURM = GoogleCause(code="NOT_IN_SLURM", message="Slurm does not list the node; on 22.05, set PrivateData=cloud")
NOT_WANTED = GoogleCause(code="NOT_WANTED", message="Slurm is not powering the node up")
POWERED_DOWN = GoogleCause(code="NOT_WANTED", message="Slurm is not powering the node up; tick power_up to ask it to")
RELEASED = "RELEASED"

#: How long a machine may stay out of listings after its operation has finished.
SETTLE_TIME = timedelta(seconds=30)
#: How long past the deadline a machine that is on its way may still arrive.
LAST_MOMENT = timedelta(seconds=30)
_LEFTOVER_PATIENCE = timedelta(minutes=10)
_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Up:
    pass


@dataclass(frozen=True)
class Failed:
    cause: GoogleCause
    quiet: bool = False


@dataclass(frozen=True)
class Waiting:
    #: Completes "Waiting for ...".
    what: str
    #: It has not been asked for yet, so the rest of its job should not be either.
    blocked: bool = False


@dataclass(frozen=True)
class Ready:
    """To be asked for, in a wave like this one."""

    wave: Wave


@dataclass(frozen=True)
class Unsent:
    """The next call of its request is due."""


@dataclass(frozen=True)
class Obstructed:
    machine: Machine


Verdict = Up | Failed | Waiting | Ready | Unsent | Obstructed

PREPARING = Waiting("a placement policy or group")
_IN_FLIGHT = Waiting("machines to be created")
_FIRST_WAVE = Ready(Wave())


class Judge:
    def __init__(
        self,
        snapshot: ResumeSnapshot,
        machines: dict[str, Machine],
        bodies: Bodies,
        terms: Terms,
        now: datetime,
        *,
        by_hand: bool,
    ) -> None:
        self._snapshot, self._machines, self._bodies = snapshot, machines, bodies
        self._terms, self._now, self._overdue = terms, now, terms.overdue(now)
        self._cluster, self._by_hand = snapshot.planner.cluster, by_hand
        self._attempts = Counter(node for request in snapshot.requests for node in request.nodes)
        self._facts_refusals = {
            name: refusal(self._cluster.nodesets[name], facts, now) for name, facts in snapshot.planner.facts.items()
        }
        self._endings: dict[str, _Ending] = {}
        self.request_of = {node: request for request in snapshot.requests for node in request.nodes}

    def verdicts(self) -> dict[str, Verdict]:
        verdicts = {node: self._verdict(node) for node in self._snapshot.pending}
        verdicts |= self._partial_tpus(verdicts)
        if self._terms.overdue(self._now - LAST_MOMENT):
            verdicts |= {node: Failed(TIMED_OUT) for node, v in verdicts.items() if not isinstance(v, Up | Failed)}
        ours = (node for node, verdict in verdicts.items() if not (isinstance(verdict, Failed) and verdict.quiet))
        by_job = grouped((job.job_id, node) for node in ours if (job := self._snapshot.planner.job_of.get(node)))
        for nodes in by_job.values():
            verdicts |= _all_or_nothing({node: verdicts[node] for node in nodes})
        return verdicts

    def _partial_tpus(self, verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
        planner, revised = self._snapshot.planner, dict[str, Verdict]()
        workers = (node for node in verdicts if isinstance(self._cluster.nodeset_of(node), TpuNodeset))
        for nodes in self._cluster.by_nodeset(workers).values():
            more_to_come = any(_is_blocked(verdicts[node]) for node in nodes)
            for request in planner.plan((node for node in nodes if isinstance(verdicts[node], Ready)), Wave()):
                if cause := planner.misfit(request):
                    verdict = Waiting("the rest of their TPU", blocked=True) if more_to_come else Failed(cause)
                    revised |= dict.fromkeys(request.nodes, verdict)
        return revised

    def _verdict(self, node: str) -> Verdict:
        snapshot = self._snapshot
        if (nodeset := self._cluster.nodeset_of(node)) is None:
            return Failed(NOT_IN_CLUSTER, quiet=True)
        if node in snapshot.going_down:
            waiting = Waiting("Slurm's SuspendTimeout to pass", blocked=True)
            return Failed(TIMED_OUT, quiet=True) if self._overdue else waiting
        if snapshot.given_up(node):
            return Failed(self._why_unwanted(node), quiet=True)
        if node in snapshot.taken:
            return Failed(TIMED_OUT, quiet=True) if self._overdue else Waiting("an earlier resume", blocked=True)
        wanted, machine, request = snapshot.slurm[node].wanted, self._machines.get(node), self.request_of.get(node)
        if error := snapshot.outage(nodeset.nodeset_name):
            return Waiting(str(error), blocked=True)
        if error := snapshot.unreadable.get(nodeset.nodeset_name):
            return Failed(GoogleCause.of(error), quiet=not wanted)
        if not wanted:  # Slurm is not waiting for this node: it has booted, or was never powered down.
            return Up() if machine and machine.works else Failed(NOT_WANTED, quiet=True)
        if request and not is_flex(nodeset) and self._in_creation(node, request):
            return _IN_FLIGHT  # Even a running VM may yet be rolled back.
        return self._by_machine(node, machine) or self._by_request(node, request) or self._afresh(node, machine)

    def _why_unwanted(self, node: str) -> GoogleCause:
        if (state := self._snapshot.slurm.get(node)) is None:
            return NOT_IN_SLURM
        never_asked = state.has("POWERED_DOWN") and not state.has("DOWN") and node not in self.request_of
        return POWERED_DOWN if never_asked and self._by_hand else NOT_WANTED

    def _in_creation(self, node: str, request: Request) -> bool:
        progress, machine = self._snapshot.progress(request), self._machines.get(node)
        queued = (machine and machine.standing is Standing.QUEUED) or node in self._snapshot.findings.stuck
        return bool(progress.operation) and progress.final and not queued

    def _by_machine(self, node: str, machine: Machine | None) -> Verdict | None:
        if cause := self._snapshot.findings.stuck.get(node) or (machine and machine.obstacle):
            return Failed(cause)
        standing = machine and machine.standing
        if standing is Standing.UP:
            return Up()
        if standing is Standing.QUEUED:
            return Waiting("flex capacity")  # At the deadline the queue is withdrawn first, in case it delivers.
        if standing is Standing.COMING:
            return Waiting("machines to boot")
        return None

    def _by_request(self, node: str, request: Request | None) -> Verdict | None:
        if request is None or (progress := self._snapshot.progress(request)).void:
            return None
        if progress.operation:
            return Waiting("flex capacity") if progress.final else PREPARING
        if progress.ended_at is None:
            return Unsent()
        if request.key not in self._endings:
            self._endings[request.key] = self._ending(request, progress)
        ending = self._endings[request.key]
        cause = ending.vm_causes.get(node)
        if cause is None and ending.settling and node not in self._machines:
            return Failed(TIMED_OUT) if self._overdue else Waiting("machines to show")
        cause = real_cause(filter(None, (cause, ending.cause)))
        # One taken name can sink a whole request, and the next request leaves it out.
        if cause and (cause.is_name_taken or cause.is_passing) and self._attempts[node] < _MAX_ATTEMPTS:
            return None
        if cause and cause.is_stockout and ending.fallback:
            return ending.fallback
        return Failed(
            cause or GoogleCause(code="NO_MACHINE", message="its request has ended, and it has no running machine")
        )

    def _afresh(self, node: str, machine: Machine | None) -> Verdict:
        nodeset = self._cluster.nodeset_of(node)
        assert nodeset
        if cause := TIMED_OUT if self._overdue else self._facts_refusals[nodeset.nodeset_name]:
            return Failed(cause)
        if machine is None or machine.standing is Standing.PARKED:
            return _FIRST_WAVE
        if self._now > self._terms.started_at + _LEFTOVER_PATIENCE:
            return Failed(GoogleCause(code="LEFTOVER_MACHINE", message="the node's earlier machine has not gone away"))
        if machine.standing is Standing.STALE:
            return Obstructed(machine)
        return Waiting("earlier machines to go", blocked=True)

    def _ending(self, request: Request, progress: RequestProgress) -> _Ending:
        assert progress.ended_at
        shown = [machine for node in request.nodes if (machine := self._machines.get(node))]
        cause, expected = progress.cause, progress.expected
        if request.kind is Kind.FLEX and (closed := self._why_queue_closed(request)):
            cause, expected = closed, 0
        if self._overdue and is_flex(self._cluster.nodesets[request.nodeset]):
            cause = TIMED_OUT
        if cause and cause.code == "INVALID_ARGUMENT" and request.wave.after:
            return _Ending(request.wave.after, {}, settling=False, fallback=None)  # No zone was left to try.
        # A placement policy ties the rest to the zone of its first VM.
        anchored = request.placement in self._snapshot.policy_zones
        return _Ending(
            cause=cause,
            vm_causes={node: each.cause for each in progress.vm_failures for node in hostlist.expand(each.nodes)},
            settling=len(shown) < expected and self._now < progress.ended_at + SETTLE_TIME,
            fallback=None if anchored or self._overdue else self._fallback(request, progress),
        )

    def _why_queue_closed(self, request: Request) -> GoogleCause | None:
        name = self._bodies.group_name(request)
        for resize in (each for group in self._snapshot.groups if group.name == name for each in group.requests):
            if resize.state in ("FAILED", "CANCELLED"):
                message = f"the resize request was {resize.state.lower()}"
                return real_cause(resize.causes) or GoogleCause(code=f"FLEX_{resize.state}", message=message)
        return None

    def _fallback(self, request: Request, progress: RequestProgress) -> Ready | None:
        nodeset = self._cluster.nodesets[request.nodeset]
        if request.kind is not Kind.BULK or not isinstance(nodeset, Nodeset):
            return None
        asked = zones_of(request, nodeset)
        avoid = tuple(sorted({*request.wave.avoid, *progress.short_zones, *(asked if len(asked) == 1 else ())}))
        if nodeset.zones:
            zone = next((zone for zone in nodeset.zones if zone not in avoid), None)
            return Ready(Wave(zone=zone, avoid=avoid)) if zone else None
        return Ready(Wave(avoid=avoid, after=progress.cause)) if avoid != request.wave.avoid else None


@dataclass(frozen=True)
class _Ending:
    """What a request that has ended means for those of its nodes that have no machine."""

    cause: GoogleCause | None
    vm_causes: dict[str, GoogleCause]
    settling: bool
    fallback: Ready | None


def _is_blocked(verdict: Verdict) -> bool:
    return isinstance(verdict, Obstructed) or (isinstance(verdict, Waiting) and verdict.blocked)


def _all_or_nothing(verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
    """Revise the verdicts of one exclusive job's nodes, which start or fail together."""
    failed = next((verdict for verdict in verdicts.values() if isinstance(verdict, Failed)), None)
    if failed and _IN_FLIGHT in verdicts.values():
        # A node that is powered down before its VM exists would leave that VM behind.
        return dict.fromkeys(verdicts, _IN_FLIGHT)
    if failed:
        released = Failed(GoogleCause(code=RELEASED, message=f"its job's other nodes failed with {failed.cause.code}"))
        return {node: verdict if isinstance(verdict, Failed) else released for node, verdict in verdicts.items()}
    if all(isinstance(verdict, Up) for verdict in verdicts.values()):
        return verdicts
    held = (Up, Ready) if any(map(_is_blocked, verdicts.values())) else Up
    return {
        node: Waiting("the rest of their job") if isinstance(each, held) else each for node, each in verdicts.items()
    }

"""What a resume stores, and what it sees on each pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from pydantic import BaseModel, ConfigDict, Field

from mlfleet.core.errors import FleetError, TryAgain
from mlfleet.core.frozen import Frozen
from mlfleet.core.reconcile.steps import Memory, Notes
from mlfleet.slurm import hostlist
from mlfleet.slurm.controller import Node
from mlfleet.slurm.google import GoogleCause, GoogleHook, Group, Tpu, Vm
from mlfleet.slurm.resume.plan import ExclusiveJob, NodesetFacts, Planner, Request, Wave


class ResumeScope(Frozen):
    """Where a resume works: enough to withdraw it after its arguments have changed."""

    gcp_conn_id: str = ""
    slurm_conn_id: str = ""
    project: str = ""
    cluster: str = ""
    regions: tuple[str, ...] = ()
    #: The nodes that may be waiting in a queue: in a group, or as VMs that a bulkInsert left pending.
    group_nodes: str = ""
    pending_nodes: str = ""

    @property
    def google(self) -> GoogleHook:
        return GoogleHook(self.gcp_conn_id, self.project, self.cluster, self.regions)


class Failure(Frozen):
    cause: GoogleCause
    nodes: str
    #: The nodes are not ours to change, so Slurm is not told.
    quiet: bool = False


class ResumeMemory(Memory):
    """Operations are not stored: sending a wave again under its ids brings them back."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    scope: ResumeScope = Field(default=ResumeScope(), alias="site")
    request_hash: str = ""
    begun_at: datetime | None = None
    #: Where an earlier, different request of this task may still be queued.
    outdated: ResumeScope | None = None
    #: Slurm has been asked for every node that was off. Until then, ``asked_up`` has those that it was asked for.
    powered_up: bool = False
    asked_up: str = ""
    waves: tuple[Wave, ...] = ()
    next_wave: int = 0
    started: str = ""
    failures: tuple[Failure, ...] = ()
    #: How many of ``failures`` Slurm has been told, and what went wrong in telling it.
    told: int = 0
    untold: str = ""

    def settled(self) -> set[str]:
        return set(hostlist.expand([self.started, *(failure.nodes for failure in self.failures)]))

    def planned(self) -> set[str]:
        return {node for wave in self.waves for node in hostlist.expand(wave.nodes)}

    def unfinished_scope(self) -> ResumeScope:
        """Widen the scope to every VM that was asked for and has not started, since a template can make one queue."""
        unfinished = self.planned().difference(hostlist.expand([self.started, self.scope.group_nodes]))
        nodes = unfinished.union(hostlist.expand(self.scope.pending_nodes))
        return self.scope.but(pending_nodes=hostlist.compress(nodes, sort=True))


class RequestProgress(BaseModel):
    """How far one request has come."""

    #: Calls sent so far, the operation of the latest while it runs, and whether that call is the last.
    sent: int = 0
    operation: str = ""
    final: bool = False
    #: It was never sent, and will not be.
    void: bool = False
    ended_at: datetime | None = None
    #: How many machines should show now that it has ended.
    expected: int = 0
    cause: GoogleCause | None = None
    vm_failures: list[Failure] = Field(default_factory=list)
    short_zones: tuple[str, ...] = ()

    @property
    def is_sent(self) -> bool:
        return self.final or self.ended_at is not None


class Findings(BaseModel):
    """What has been learnt along the way. All of it can be learnt again."""

    # The first release stored one more key.
    model_config = ConfigDict(extra="allow")

    progress: dict[str, RequestProgress] = Field(default_factory=dict)
    #: Nodes whose old machine could not be deleted, or whose address Slurm would not take.
    stuck: dict[str, GoogleCause] = Field(default_factory=dict)
    withdrawn: list[str] = Field(default_factory=list)


class Knowledge(BaseModel):
    jobs: list[ExclusiveJob] | None = None
    facts: dict[str, NodesetFacts] = Field(default_factory=dict)
    findings: Findings = Field(default_factory=Findings)


class ResumeNotes(Notes):
    known: Knowledge = Field(default_factory=Knowledge)


@dataclass
class ResumeSnapshot:
    planner: Planner
    #: The nodes that have neither started nor failed.
    pending: list[str]
    findings: Findings = field(default_factory=Findings)
    requests: list[Request] = field(default_factory=list)
    slurm: Mapping[str, Node] = field(default_factory=dict)
    #: Nodes that an earlier resume is still working on.
    taken: Collection[str] = ()
    #: Nodes that are to be powered up, once Slurm has finished powering them down.
    going_down: Collection[str] = ()
    #: Nodesets that could not be read, and so of which nothing may be concluded.
    unreadable: dict[str, FleetError] = field(default_factory=dict)
    #: Nodesets for which machines have been asked.
    begun: Collection[str] = ()
    vms: list[Vm] = field(default_factory=list)
    tpus: list[Tpu] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    #: The stamps that make a machine this Airflow's. Read only where another resume's machine is in the way.
    stamps: frozenset[str] = frozenset()

    def progress(self, request: Request) -> RequestProgress:
        return self.findings.progress.get(request.key) or _UNSENT

    def outage(self, nodeset: str) -> FleetError | None:
        """Return a read error that must be waited out. Failing a node would end a machine that may be healthy."""
        error = self.unreadable.get(nodeset)
        return error if isinstance(error, TryAgain) or nodeset in self.begun else None

    def given_up(self, node: str) -> bool:
        state = self.slurm.get(node)
        return state is None or (not state.wanted and state.has("DOWN", "POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN"))

    @cached_property
    def policy_zones(self) -> dict[str, str]:
        """The zone of each placement policy that has VMs. Any more must join them there."""
        return {policy: vm.zone for vm in self.vms if not (vm.leaving or vm.stopped) for policy in vm.policies}


_UNSENT = RequestProgress()

"""The resume's place in the loop: what it reads on each pass, and how it carries out each step."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Collection, Mapping
from dataclasses import replace
from datetime import datetime

from pydantic import Field, PrivateAttr

from mlfleet.core.errors import FleetError, TryAgain, WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.core.reconcile.goal import Restart, SnapshotT, task_log
from mlfleet.core.reconcile.steps import Act, Step
from mlfleet.slurm import hostlist
from mlfleet.slurm.arguments import ClusterGoal
from mlfleet.slurm.changes import with_names
from mlfleet.slurm.claims import node_claims
from mlfleet.slurm.cluster import Nodeset, is_flex
from mlfleet.slurm.controller import NodeChange, Refused, ResumeData, connect
from mlfleet.slurm.google import GoogleCause, Group, InUse, Tpu, Vm
from mlfleet.slurm.ownership import stamp_of
from mlfleet.slurm.resume.bodies import Bodies
from mlfleet.slurm.resume.calls import Sender, raise_first, withdraw_all, withdraw_group
from mlfleet.slurm.resume.decide import Decision, Send, Work, brief
from mlfleet.slurm.resume.handback import fail_nodes, hand_back
from mlfleet.slurm.resume.reader import ResumeReader
from mlfleet.slurm.resume.standing import Inspection
from mlfleet.slurm.resume.state import Failure, ResumeMemory, ResumeNotes, ResumeScope, ResumeSnapshot
from mlfleet.slurm.resume.verdicts import TIMED_OUT, Judge

_CANCELLED = GoogleCause(code="CANCELLED", message="the resume task was stopped while the node was queued")


class ResumeRequest(ClusterGoal[SnapshotT]):
    #: A dry run carries the memory along unchanged, so a real try after it still finds the earlier one's requests.
    memory: ResumeMemory = ResumeMemory()
    nodes: str
    resume_data: ResumeData = ResumeData()
    requested_at: datetime | None = None
    power_up: bool = False


class ResumeGoal(ResumeRequest[ResumeSnapshot | None]):
    notes: ResumeNotes = Field(default_factory=ResumeNotes)
    cool_down: float = 600
    tpu_startup_script: str = ""

    _reader: ResumeReader | None = PrivateAttr(default=None)

    @property
    def has_work(self) -> bool:
        return bool(self.memory.waves)

    def begin(self, restart: Restart | None) -> ResumeMemory:
        old, scope = self.memory, self._scope()
        request_hash = fingerprint([self.nodes, self.resume_data.model_dump(), scope.model_dump()])
        if restart is Restart.RETRY and old.request_hash == request_hash:
            return old
        fresh = ResumeMemory(
            scope=scope, request_hash=request_hash, begun_at=self.terms.started_at, outdated=old.outdated
        )
        if old.request_hash != request_hash:
            return fresh.but(outdated=old.outdated or (old.unfinished_scope() if old.request_hash else None))
        # After a clear, a wave that may be running keeps its request ids. Flex nodes are left out and found through
        # their group instead, since a resize request that was withdrawn must be sent anew.
        queued, settled = set(hostlist.expand(scope.group_nodes)), old.settled()
        waves = [(wave, [node for node in hostlist.expand(wave.nodes) if node not in queued]) for wave in old.waves]
        running = (w.but(nodes=hostlist.compress(n)) for w, n in waves if not settled.issuperset(n))
        return fresh.but(begun_at=old.begun_at, waves=tuple(running), next_wave=old.next_wave)

    async def observe(self) -> ResumeSnapshot | None:
        if self._chore():
            return None
        settled = self.memory.settled()
        return await self.reader.look(self.memory, [node for node in self.reader.nodes if node not in settled])

    def decide(self, snapshot: ResumeSnapshot | None, now: datetime) -> Step:
        memory = self.memory
        if snapshot is None:
            chore = self._chore()
            assert chore
            return chore
        if self.power_up and not memory.powered_up:
            # Each node is asked for once. If Slurm gives it up after that, it has failed.
            asked = memory.planned().union(hostlist.expand(memory.asked_up))
            ours = (node for node in snapshot.pending if node not in asked and self.cluster.nodeset_of(node))
            states = [state for node in ours if (state := snapshot.slurm.get(node)) and not state.wanted]
            going = {each.name for each in states if each.going_down}
            if off := tuple(each.name for each in states if each.has("POWERED_DOWN") and not each.going_down):
                return Act.calling(f"Asking Slurm to power up {brief(off)}", self._power_up, off, going)
            snapshot = replace(snapshot, going_down=going)
        bodies, overdue = self.reader.sender.bodies, self.terms.overdue(now)
        inspection = Inspection(self.cluster, snapshot.stamps, bodies.resume, memory.begun_at or now, self.requested_at)
        machines = inspection.machines(snapshot.vms, snapshot.tpus, snapshot.groups)
        judge = Judge(snapshot, machines, bodies, self.terms, now, by_hand=not (self.requested_at or self.power_up))
        verdicts = judge.verdicts()
        return Decision(memory, snapshot, machines, verdicts, bodies, overdue, self._accept, self._carry_out).step()

    async def cancel(self) -> None:
        """Withdraw what is queued. Machines that exist, or are being created, stay: they are Slurm's."""
        scope, owner = self.memory.unfinished_scope(), self.terms.owner
        if not scope.cluster:
            return
        if self.memory.outdated:
            await withdraw_all(self.memory.outdated, owner.key)
        if nodes := await withdraw_all(scope, owner.key):
            # Unless the nodes are handed back, their jobs wait out a flex nodeset's ResumeTimeout of 18 hours.
            await hand_back(
                await connect(scope.slurm_conn_id), [Failure(cause=_CANCELLED, nodes=hostlist.compress(nodes))]
            )
        await node_claims(scope.cluster).release(self.terms)

    @property
    def reader(self) -> ResumeReader:
        if self._reader is None:
            owner = self.terms.owner
            stamp = stamp_of(owner.deployment, owner.installation)
            bodies = Bodies(self.cluster, owner.key, str(self.memory.begun_at), self.tpu_startup_script, stamp)
            known = self.notes.known
            sender = Sender(self.memory.scope.google, bodies)
            self._reader = ResumeReader(sender, self.terms, hostlist.expand(self.nodes), self.resume_data, known)
        return self._reader

    def _scope(self) -> ResumeScope:
        by_nodeset = self.cluster.by_nodeset(hostlist.expand(self.nodes))
        nodesets = [each for name in by_nodeset if isinstance(each := self.cluster.nodesets[name], Nodeset)]
        flex = {node: each.uses_groups for each in nodesets if is_flex(each) for node in by_nodeset[each.nodeset_name]}
        return ResumeScope(
            gcp_conn_id=self.gcp_conn_id,
            slurm_conn_id=self.slurm_conn_id,
            project=self.cluster.project,
            cluster=self.cluster.name,
            regions=tuple(sorted({each.region for each in nodesets})),
            group_nodes=hostlist.compress(node for node, in_group in flex.items() if in_group),
            pending_nodes=hostlist.compress(node for node, in_group in flex.items() if not in_group),
        )

    def _chore(self) -> Act | None:
        """Return a step that is due whatever the world looks like."""
        if scope := self.memory.outdated:
            return Act.calling("The request has changed; withdrawing the earlier one", self._withdraw_outdated, scope)
        if not all(failure.quiet for failure in self.memory.failures[self.memory.told :]):
            return Act.calling("Handing the failed nodes back to Slurm", self._tell_slurm, self.memory)
        return None

    async def _withdraw_outdated(self, scope: ResumeScope) -> None:
        await withdraw_all(scope, self.terms.owner.key)
        await node_claims(scope.cluster).release(self.terms)
        self.memory = self.memory.but(outdated=None)

    async def _power_up(self, nodes: tuple[str, ...], going_down: set[str]) -> None:
        await (await connect(self.slurm_conn_id)).update_nodes(nodes, NodeChange.POWER_UP)
        self.memory = self.memory.but(powered_up=not going_down, asked_up=with_names(self.memory.asked_up, nodes))

    async def _carry_out(self, work: Work) -> None:
        calls = (*map(self._send, work.send), *map(self._delete, work.delete), *map(self._withdraw, work.withdraw))
        raise_first(await asyncio.gather(*calls, return_exceptions=True))

    async def _send(self, send: Send) -> None:
        known = self.notes.known
        known.findings.progress[send.request.key] = await self.reader.sender.send(
            send, known.facts[send.request.nodeset]
        )

    async def _delete(self, machine: Vm | Tpu) -> None:
        google = self.memory.scope.google
        if isinstance(machine, Vm):
            await self._for_nodes([machine.name], google.delete_vm(machine))
            if machine.status == "PENDING":  # Its operation may stay open, with nothing left to wait for.
                self.notes.known.findings.stuck[machine.name] = TIMED_OUT
        else:
            await self._for_nodes(machine.nodes, google.delete_tpu(machine))

    async def _withdraw(self, group: Group) -> None:
        await self._for_nodes(group.queued, withdraw_group(self.memory.scope.google, group))
        self.notes.known.findings.withdrawn.append(group.name)

    async def _accept(self, nodes: tuple[str, ...], addresses: Mapping[str, str]) -> None:
        """Count nodes as started, once Slurm has the addresses of those that are TPU workers."""
        if addresses:
            try:
                await (await connect(self.slurm_conn_id)).set_addresses(addresses)
            except Refused as error:
                self._give_up(addresses, error)
        started = [node for node in nodes if node not in self.notes.known.findings.stuck]
        self.memory = self.memory.but(started=hostlist.compress([*hostlist.expand(self.memory.started), *started]))

    async def _for_nodes(self, nodes: Collection[str], call: Awaitable[object]) -> None:
        """Make a call whose refusal fails these nodes and no others."""
        try:
            await call
        except InUse as error:
            raise TryAgain(str(error)) from None
        except WrongRequest as error:
            self._give_up(nodes, error)

    def _give_up(self, nodes: Collection[str], error: FleetError) -> None:
        task_log.warning("%s", error)
        self.notes.known.findings.stuck |= dict.fromkeys(nodes, GoogleCause.of(error))

    async def _tell_slurm(self, memory: ResumeMemory) -> None:
        # ``next_wave`` tells a cleared task's failures from its earlier ones.
        event = fingerprint([self.terms.owner.key, str(memory.begun_at), memory.next_wave])
        numbered = enumerate(memory.failures[memory.told :], memory.told)
        failures = {f"{event}-{number}": failure for number, failure in numbered if not failure.quiet}
        try:
            await fail_nodes(await connect(self.slurm_conn_id), self.cluster, failures, self.cool_down)
        except TryAgain:
            raise
        except FleetError as error:
            task_log.error("Slurm could not be told: %s", error)
            memory = memory.but(untold=str(error))
        self.memory = memory.but(told=len(memory.failures))

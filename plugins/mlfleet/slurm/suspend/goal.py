"""What a suspend reads, decides and sends on each pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field

from mlfleet.core.errors import TimedOut, TryAgain, WorkFailed, WrongRequest
from mlfleet.core.reconcile.goal import Restart
from mlfleet.core.reconcile.steps import Act, Done, Fail, Memory, Notes, Step, Wait
from mlfleet.slurm import controller, hostlist
from mlfleet.slurm.arguments import ClusterGoal, unknown_nodes
from mlfleet.slurm.changes import (
    DRY_RUN,
    Change,
    Sent,
    Update,
    Verb,
    blame,
    entries_of,
    in_words,
    log_plan,
    send_changes,
    send_update,
    summary,
    with_names,
)
from mlfleet.slurm.cluster import Nodeset
from mlfleet.slurm.controller import Node, NodeChange
from mlfleet.slurm.google import Operation, Tpu
from mlfleet.slurm.google.errors import real_cause
from mlfleet.slurm.machines import Machines, read_machines
from mlfleet.slurm.ownership import ANOTHERS, only_ours, our_stamps
from mlfleet.slurm.suspend.removal import IN_USE, NEWER, Removal, is_released, plan_removal

_REASON = "its node is powered down"
_UNLISTED = "Slurm does not list the node; on 22.05, set PrivateData=cloud in slurm.conf"
#: The controller may give its time in whole seconds.
_ROUNDING = timedelta(seconds=1)


class SuspendMemory(Memory):
    #: When the first try began. A retry must not take a machine that was made since.
    asked_at: datetime | None = None


class SuspendProgress(BaseModel):
    #: Hostlists, by verb.
    done: dict[str, str] = Field(default_factory=dict)
    #: Hostlists, by cause.
    failed: dict[str, str] = Field(default_factory=dict)
    #: The operation that is under way on each TPU. TPU calls have no request id to find it by.
    tpu_operations: dict[str, str] = Field(default_factory=dict)
    unstoppable: list[str] = Field(default_factory=list)


class SuspendNotes(Notes):
    progress: SuspendProgress = Field(default_factory=SuspendProgress)


@dataclass(frozen=True)
class SuspendSnapshot:
    machines: Machines
    nodes: dict[str, Node]


@dataclass
class SuspendPlan(Removal):
    #: Idle nodes that Slurm must power down before their machines can go.
    power_down: list[str] = field(default_factory=list)
    problems: dict[str, set[str]] = field(default_factory=dict)

    @property
    def updates(self) -> list[Update]:
        return [Update(NodeChange.POWER_DOWN, tuple(self.power_down), "it is idle")] if self.power_down else []

    def entries(self) -> list[dict[str, Any]]:
        """Describe what is to be done to each node, and what is not."""
        left = (("keep", self.kept), ("fail", self.problems))
        rows = ((action, "node", nodes, reason) for action, by_reason in left for reason, nodes in by_reason.items())
        return summary(self.changes, self.updates) + entries_of(rows)


class SuspendGoal(ClusterGoal[SuspendSnapshot]):
    nodes: str = ""
    requested_at: datetime | None = None
    memory: SuspendMemory = SuspendMemory()
    notes: SuspendNotes = Field(default_factory=SuspendNotes)

    def begin(self, restart: Restart | None) -> SuspendMemory:
        return self.memory if restart is Restart.RETRY else SuspendMemory(asked_at=self.terms.started_at)

    async def observe(self) -> SuspendSnapshot:
        # Machines first. One that was listed before Slurm said "powered down" cannot be a newer resume's.
        machines = await read_machines(self._google, self.cluster, hostlist.expand(self.nodes))
        nodes = await controller.shared_nodes(self.slurm_conn_id)
        stamps = await our_stamps(self.cluster.name, machines, nodes, dry_run=self.dry_run)
        return SuspendSnapshot(only_ours(machines, stamps), nodes)

    def decide(self, snapshot: SuspendSnapshot, now: datetime) -> Step:
        progress = self.notes.progress
        plan = self._plan(snapshot, progress)
        if self.dry_run:
            return self._dry_run(snapshot, plan, now)
        left = plan.changing.union(plan.power_down, *(change.nodes or change.names for change in plan.changes))
        if left and self.terms.overdue(now):
            message = f"The deadline passed, and the machines of {hostlist.compress(left)} may still be there"
            return Fail(TimedOut(message, details=self._result(plan, progress)))
        if plan.changes or plan.power_down:
            return Act.calling(in_words(summary(plan.changes, plan.updates)), self._apply, plan, snapshot.nodes)
        return Wait("Waiting for the machines to go") if left else self._verdict(plan, progress)

    async def _show(self, plan: SuspendPlan) -> Done | Fail:
        """End as a real run would, if Google took every change."""
        log_plan(plan.entries())
        _note(progress := SuspendProgress(), [Sent(change, Operation("", done=False)) for change in plan.changes])
        return self._verdict(plan, progress)

    async def _apply(self, plan: SuspendPlan, seen: dict[str, Node]) -> Wait:
        progress = self.notes.progress
        for update in plan.updates:
            await send_update(await controller.connect(self.slurm_conn_id), update, seen)
        changes = [change for change in plan.changes if await self._is_due(change, progress)]
        sent: list[Sent] = []
        try:
            await send_changes(self._google, changes, f"{self.terms.owner.key}/{self.terms.try_number}", sent)
        finally:
            _note(progress, sent)
        return Wait("Waiting for the machines to go")

    def _plan(self, snapshot: SuspendSnapshot, progress: SuspendProgress) -> SuspendPlan:
        plan, machines = SuspendPlan(), snapshot.machines
        given_up = set(hostlist.expand(progress.failed.values()))
        asked = self._readable_nodes(machines, plan) - given_up
        released = {name for name, node in snapshot.nodes.items() if is_released(node)}
        up = asked - released
        idle = set() if self.requested_at else {name for name in up if _is_idle(snapshot.nodes.get(name))}

        def removal(going: set[str]) -> Removal:
            return plan_removal(
                self.cluster,
                machines,
                going,
                released=released | going,
                made_before=(self.requested_at or self.memory.asked_at or self.terms.started_at) + _ROUNDING,
                reason=_REASON,
                unstoppable=progress.unstoppable,
            )

        now = removal(asked & released | (idle if self.dry_run else set()))
        plan.changes = [change for change in now.changes if change.target.name not in given_up]
        plan.changing, plan.kept = plan.changing | now.changing, now.kept
        plan.keep(NEWER, newer := removal(idle).kept.get(NEWER, set()))
        plan.power_down = sorted(name for name in idle - newer if not snapshot.nodes[name].has("POWER_DOWN"))
        plan.changing |= idle - newer
        plan.keep(IN_USE, (up - idle) & snapshot.nodes.keys())
        if unlisted := up - snapshot.nodes.keys():
            plan.problems[_UNLISTED] = unlisted
        return plan

    def _readable_nodes(self, machines: Machines, plan: SuspendPlan) -> set[str]:
        readable: set[str] = set()
        for name, nodes in self.cluster.by_nodeset(hostlist.expand(self.nodes)).items():
            if isinstance(nodeset := self.cluster.nodesets[name], Nodeset) and nodeset.unsupported:
                plan.problems[f"nodeset.{name}: {nodeset.unsupported}"] = set(nodes)
            elif (error := machines.unread.get(name)) is None:
                readable.update(nodes)
            elif isinstance(error, TryAgain):
                plan.changing.update(nodes)
            else:
                plan.problems.setdefault(str(error), set()).update(nodes)
        for node in readable & machines.managed.keys():
            problem = (
                f"the managed instance group {machines.managed[node]} holds its VM, and is not mlfleet's to change"
            )
            plan.problems.setdefault(problem, set()).add(node)
        if anothers := readable & machines.anothers:
            plan.problems[ANOTHERS.format(self.cluster.name)] = anothers
        return readable - machines.managed.keys() - anothers

    def _dry_run(self, snapshot: SuspendSnapshot, plan: SuspendPlan, now: datetime) -> Step:
        if passing := [error for error in snapshot.machines.unread.values() if isinstance(error, TryAgain)]:
            return Fail(TimedOut(str(passing[0]))) if self.terms.overdue(now) else Wait(str(passing[0]))
        return Act.calling(DRY_RUN, self._show, plan)

    def _verdict(self, plan: SuspendPlan, progress: SuspendProgress) -> Done | Fail:
        result = self._result(plan, progress)
        causes = "; ".join(f"{nodes}: {cause}" for cause, nodes in result["failed"].items())
        problems = [f"{'Would' if self.dry_run else 'Could'} not suspend {causes}"] * bool(causes)
        if unknown := unknown_nodes(self.cluster, hostlist.expand(self.nodes)):
            return Fail(WrongRequest("; ".join([unknown, *problems]), details=result))
        if problems:
            return Fail(WorkFailed(problems[0], details=result))
        verbs = {"deleted": "delete", "stopped": "stop", "withdrawn": "withdraw", "kept": "keep"}
        said = {key: f"would {verb}" if self.dry_run else key for key, verb in verbs.items()}
        parts = [f"{said[key]} {result[key]}" for key in ("deleted", "stopped", "withdrawn") if result[key]]
        parts += [f"{said['kept']} {nodes}, as {reason}" for reason, nodes in result["kept"].items()]
        text = "; ".join(parts) or "there is no machine to remove"
        return Done(f"Dry run: {text}" if self.dry_run else text[0].upper() + text[1:], result)

    def _result(self, plan: SuspendPlan, progress: SuspendProgress) -> dict[str, Any]:
        failed = progress.failed | {cause: hostlist.compress(nodes) for cause, nodes in plan.problems.items()}
        lost = set(hostlist.expand(failed.values()))
        done = {verb: set(hostlist.expand(progress.done.get(verb, ""))) - lost for verb in Verb}
        return {
            "deleted": hostlist.compress(done[Verb.DELETE]),
            "stopped": hostlist.compress(done[Verb.STOP] - done[Verb.DELETE]),
            "withdrawn": hostlist.compress(done[Verb.CANCEL] - done[Verb.DELETE]),
            "kept": {reason: hostlist.compress(nodes) for reason, nodes in plan.kept.items() if nodes},
            "failed": failed,
            "unknown": hostlist.compress({n for n in hostlist.expand(self.nodes) if not self.cluster.nodeset_of(n)}),
            "dry_run": self.dry_run,
        }

    async def _is_due(self, change: Change, progress: SuspendProgress) -> bool:
        """Say whether to send a change. Compute Engine's are sent again, since a repeat tells how the first went."""
        if not (path := progress.tpu_operations.get(change.target.name)):
            return True
        if not (operation := await self._google.operation(path)).done:
            return False
        del progress.tpu_operations[change.target.name]
        if cause := real_cause(operation.causes):
            _note(progress, [Sent(change, cause=cause)])
        return False


def _is_idle(node: Node | None) -> bool:
    return node is not None and not node.busy and not node.wanted and not node.has("COMPLETING")


def _note(progress: SuspendProgress, outcomes: Sequence[Sent]) -> None:
    done: dict[str, set[str]] = {}
    failures = []
    for sent in outcomes:
        change = sent.change
        if sent.cause and change.verb is Verb.STOP and not sent.shut_out:
            progress.unstoppable.append(change.target.name)
        elif sent.cause:
            failures.append((sent.cause, change.nodes or change.names))
        elif sent.operation:
            done.setdefault(change.verb.value, set()).update(change.nodes)
            if isinstance(change.target, Tpu):
                progress.tpu_operations[change.target.name] = sent.operation.path
    progress.done |= {verb: with_names(progress.done.get(verb, ""), nodes) for verb, nodes in done.items()}
    blame(progress.failed, failures)

"""What a sync reads, decides and sends on each pass."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TimedOut, TryAgain, WorkFailed, WrongRequest
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Notes, Step, Wait
from mlfleet.slurm import controller, hostlist
from mlfleet.slurm.arguments import ClusterGoal
from mlfleet.slurm.changes import (
    DRY_RUN,
    Sent,
    Update,
    Verb,
    blame,
    entries_of,
    in_words,
    is_busy,
    log_plan,
    send_changes,
    send_update,
    summary,
    tell_job,
    with_names,
)
from mlfleet.slurm.claims import node_claims
from mlfleet.slurm.controller import Controller, NodeChange, SlurmJob
from mlfleet.slurm.cooldown import CoolDown, change_cool_down
from mlfleet.slurm.google import GoogleCause
from mlfleet.slurm.google.errors import real_cause
from mlfleet.slurm.sync.census import POLICIES, Census, take_census
from mlfleet.slurm.sync.lifetimes import MAINTENANCE
from mlfleet.slurm.sync.plan import SyncPlan, plan_sync
from mlfleet.slurm.sync.table import REPORTED

_LOST_RESUME = "its resume has not arrived"


class SyncProgress(BaseModel):
    #: The nodesets that have had their turn.
    parts: list[str] = Field(default_factory=list)
    applied_at: datetime | None = None
    changes: list[dict[str, Any]] = Field(default_factory=list)
    #: What each unfinished operation acts on, by its path.
    operations: dict[str, str] = Field(default_factory=dict)
    #: Nodes that had neither a machine nor a resume when the plan was made.
    suspects: str = ""
    #: Hostlists, by cause.
    failed: dict[str, str] = Field(default_factory=dict)
    no_capacity: dict[str, str] = Field(default_factory=dict)
    unknown: str = ""
    twins: str = ""

    def note_plan(self, plan: SyncPlan) -> None:
        self.changes += [entry for entry in _summary(plan) if entry not in self.changes]

    def note_sent(self, outcomes: list[Sent]) -> None:
        self.note_plan(SyncPlan(changes=[sent.change for sent in outcomes if sent.operation and not sent.cause]))
        self.note_failures([(sent.cause, sent.change.names) for sent in outcomes if sent.cause])
        for sent in outcomes:
            if sent.operation and not sent.operation.done:
                self.operations[sent.operation.path] = hostlist.compress(sent.change.names)

    def note_failures(self, failures: list[tuple[GoogleCause, Iterable[str]]]) -> None:
        # A preempted VM that cannot start yet is ordinary. The next pass tries again.
        blame(self.no_capacity, [each for each in failures if each[0].is_exhaustion])
        blame(self.failed, [each for each in failures if not each[0].is_exhaustion])


class SyncNotes(Notes):
    progress: SyncProgress = Field(default_factory=SyncProgress)


@dataclass(frozen=True)
class SyncSnapshot:
    #: None once there is nothing left to plan or to watch in the cluster.
    census: Census | None
    #: Operations that have ended since the last look, with the cause if they failed.
    ended: dict[str, GoogleCause | None] = field(default_factory=dict)


class SyncGoal(ClusterGoal[SyncSnapshot]):
    notes: SyncNotes = Field(default_factory=SyncNotes)
    grace: float = 60
    cool_down: float = 600

    async def observe(self) -> SyncSnapshot:
        progress, ended = self.notes.progress, {}
        for path in progress.operations:
            # They end in about the order they began, so one read a poll is enough while any is running.
            if not (operation := await self._google.operation(path)).done:
                break
            ended[path] = real_cause(operation.causes)
        if ended or not (self._parts_left(progress) or progress.suspects):
            return SyncSnapshot(None, ended)
        slurm = await controller.connect(self.slurm_conn_id)
        return SyncSnapshot(await take_census(self._google, slurm, self.cluster, dry_run=self.dry_run))

    def decide(self, snapshot: SyncSnapshot, now: datetime) -> Step:
        census, progress = snapshot.census, self.notes.progress
        if snapshot.ended:
            return Act.calling("Reading how the changes ended", self._note_endings, snapshot.ended)
        stranded: set[str] = set()
        if census and (step := self._next_plan(census, progress, now)):
            return step
        if census and progress.suspects:
            suspects = hostlist.expand(progress.suspects)
            readable = self.cluster.by_nodeset(suspects).keys() - census.machines.unread.keys()
            stranded = plan_sync(self.cluster, census, readable, now).resume.intersection(suspects)
        left = ((progress.applied_at or now) + timedelta(seconds=self.grace) - now).total_seconds()
        if left > 0 and (stranded or progress.operations) and not self.dry_run:
            if not self.terms.overdue(now):
                return Wait("Waiting for a late resume" if stranded else "Waiting for the changes to end", left)
            stranded = set()
        return self._verdict(progress, stranded, census.jobs.values() if census else ())

    async def _note_endings(self, causes: dict[str, GoogleCause | None]) -> None:
        progress = self.notes.progress
        ended = [(cause, hostlist.expand(progress.operations.pop(path))) for path, cause in causes.items()]
        progress.note_failures([(cause, names) for cause, names in ended if cause and not is_busy(cause)])

    def _parts_left(self, progress: SyncProgress) -> list[str]:
        return [part for part in (*self.cluster.nodesets, POLICIES) if part not in progress.parts]

    def _next_plan(self, census: Census, progress: SyncProgress, now: datetime) -> Step | None:
        """Plan for each nodeset once. One that met a passing error has its turn later."""
        configured = {node for nodeset in self.cluster.nodesets.values() for node in self.cluster.nodes(nodeset)}
        if unlisted := configured - census.nodes.keys():
            return Fail(_unlisted(unlisted))
        left, unread = self._parts_left(progress), census.machines.unread
        if parts := [part for part in left if not isinstance(unread.get(part), TryAgain)]:
            plan = plan_sync(self.cluster, census, [part for part in parts if part not in unread], now)
            words = f"Plan: {in_words(_summary(plan)) or 'no changes'}"
            return Act.calling(DRY_RUN if self.dry_run else words, self._apply, plan, parts, census)
        if not left:
            return None
        return Fail(TimedOut(str(unread[left[0]]))) if self.terms.overdue(now) else Wait(str(unread[left[0]]))

    async def _apply(self, plan: SyncPlan, parts: list[str], census: Census) -> None:
        progress = self.notes.progress
        if self.dry_run:
            log_plan(_summary(plan) + entries_of([("return_for_resume", "node", plan.resume, _LOST_RESUME)]))
            progress.note_plan(plan)
        else:
            slurm = await controller.connect(self.slurm_conn_id)
            # Tell the jobs and count the failed starts before changing any node, which erases its reason in Slurm.
            for job_id, text in plan.messages.items():
                await _told(
                    progress, SyncPlan(messages={job_id: text}), [f"job-{job_id}"], tell_job(slurm, job_id, text)
                )
            await self._keep_records(plan)
            # Slurm first, while what we read of it is fresh, and so that a job is requeued before its VM restarts.
            await self._tell_slurm(slurm, plan, census, progress)
            sent: list[Sent] = []
            try:
                await send_changes(self._google, plan.changes, f"{self.terms.owner.key}/{self.terms.try_number}", sent)
            finally:
                progress.note_sent(sent)
            await self._tell_slurm(slurm, SyncPlan(_reported(sent)), census, progress)
            await node_claims(self.cluster.name).sweep()
        progress.suspects = with_names(progress.suspects, plan.resume)
        progress.twins = with_names(progress.twins, plan.twins)
        if plan.twins:
            task_log.warning(
                "%s have twin VMs, which stay until Slurm shows which it uses or the node is idle", progress.twins
            )
        machines = census.machines
        progress.unknown = hostlist.compress(machines.strays | census.foreign)
        unread = [(GoogleCause.of(error), [part]) for part, error in machines.unread.items() if part in parts]
        blame(progress.failed, unread)
        progress.parts += parts
        progress.applied_at = utcnow()

    async def _keep_records(self, plan: SyncPlan) -> None:
        name, nodesets = self.cluster.name, self.cluster.nodesets
        for nodeset, joined_at in plan.recovered.items():
            await change_cool_down(name, nodeset, partial(CoolDown.settled, joined_at=joined_at, now=utcnow()))
        for nodeset, failure in plan.failed_starts:
            task_log.warning("%s: %s", failure.nodes, failure.cause)
            count = partial(
                CoolDown.after, failure=failure, nodeset=nodesets[nodeset], pause=self.cool_down, lasting=False
            )
            await change_cool_down(name, nodeset, count)

    async def _tell_slurm(self, slurm: Controller, plan: SyncPlan, census: Census, progress: SyncProgress) -> None:
        tell = partial(_told, progress)
        for update in plan.updates:
            await tell(SyncPlan([update]), update.nodes, send_update(slurm, update, census.nodes, census.jobs.values()))
        if plan.addresses:
            await tell(SyncPlan(addresses=plan.addresses), plan.addresses, slurm.set_addresses(plan.addresses))
        for name in plan.unreserve:
            await tell(SyncPlan(unreserve=[name]), [name], slurm.unreserve(name))
        for end in plan.reserve:
            await tell(SyncPlan(reserve=[end]), end.nodes, slurm.reserve(end.name, end.nodes, end.at, MAINTENANCE))

    def _verdict(self, progress: SyncProgress, stranded: set[str], jobs: Iterable[SlurmJob]) -> Step:
        result = {
            "changes": progress.changes,
            "resume": hostlist.compress(stranded),
            "resume_data": _resume_data(jobs, stranded),
            "unfinished": with_names("", hostlist.expand(progress.operations.values())),
            "no_capacity": progress.no_capacity,
            "failed": progress.failed,
            "unknown": progress.unknown,
            "twins": progress.twins,
            "dry_run": self.dry_run,
        }
        if progress.failed:
            causes = "; ".join(f"{names}: {cause}" for cause, names in progress.failed.items())
            return Fail(WorkFailed(f"Could not sync {causes}", details=result))
        remarks = {"resume": "needs a resume", "unfinished": "still under way", "unknown": "not ours, so left alone"}
        remarks["twins"] = "twin VMs that cannot be told apart yet"
        words = "".join(f"; {remark}: {result[key]}" for key, remark in remarks.items() if result[key])
        changes = in_words(progress.changes, "would " * self.dry_run) or "nothing to change"
        return Done(f"{'Dry run' if self.dry_run else 'Synced'}: {changes}{words}", result)


def _summary(plan: SyncPlan) -> list[dict[str, Any]]:
    others = [
        ("set_address", "node", set(plan.addresses), "its TPU is ready"),
        ("delete", "reservation", set(plan.unreserve), "its flex VMs have changed or gone"),
        *(("reserve", "node", set(end.nodes), f"its flex VM ends at {end.at.isoformat()}") for end in plan.reserve),
        *(("tell", "job", {str(job)}, text.removeprefix("mlfleet: ")) for job, text in plan.messages.items()),
    ]
    return summary(plan.changes, plan.updates) + entries_of(others)


async def _told(progress: SyncProgress, part: SyncPlan, names: Iterable[str], call: Awaitable[None]) -> None:
    """Make one call to Slurm, and note it as done or as refused."""
    try:
        await call
        progress.note_plan(part)
    except TryAgain:
        raise
    except FleetError as error:
        progress.note_failures([(GoogleCause.of(error), names)])


def _reported(outcomes: list[Sent]) -> list[Update]:
    """Rewrite the reasons that asked for a report, so that each is sent once, whatever Google answered."""
    updates = []
    for sent in (each for each in outcomes if each.change.verb is Verb.REPORT and (each.operation or each.cause)):
        fault = sent.change.reason
        reason = (
            f"Google refused to repair its host after {fault}: {sent.cause}" if sent.cause else f"{REPORTED} {fault}"
        )
        updates.append(Update(NodeChange.DRAIN, sent.change.nodes, reason))
    return updates


def _resume_data(jobs: Iterable[SlurmJob], nodes: set[str]) -> dict[str, Any]:
    """Rebuild the file that Slurm gave its resume program, so that exclusive jobs keep their placement."""
    entries = [
        {
            "job_id": job.job_id,
            "partition": job.partition,
            "nodes_alloc": hostlist.compress(job.nodes),
            "nodes_resume": hostlist.compress(waiting),
        }
        for job in jobs
        if job.live and (waiting := nodes.intersection(job.nodes))
    ]
    return {"all_nodes_resume": hostlist.compress(nodes), "jobs": entries}


def _unlisted(nodes: set[str]) -> WrongRequest:
    return WrongRequest(
        f"Nothing was changed: the cluster file has nodes that Slurm does not list ({hostlist.compress(nodes)[:500]}). "
        "Check that the file and the connection are of the same cluster. On 22.05, set PrivateData=cloud in slurm.conf"
    )

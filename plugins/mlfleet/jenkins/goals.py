"""One round of scaling, and the wait for a reason to run one."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from pydantic import Field

from mlfleet.core.airflow import metrics, runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import FleetError, TimedOut, TryAgain, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.exclusion import Exclusion
from mlfleet.core.reconcile.goal import Goal, Restart, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Memory, Notes, Step, Wait
from mlfleet.jenkins.health import moment
from mlfleet.jenkins.logbook import LastRound, Logbook, RoundResult
from mlfleet.jenkins.model import FleetSnapshot
from mlfleet.jenkins.plan import RoundPlan, plan_round
from mlfleet.jenkins.pools import DEFAULT_CONN_ID, Pools
from mlfleet.jenkins.scaler import RoundChanges, Scaler, name_nodes
from mlfleet.jenkins.table import log_plan

SnapshotT = TypeVar("SnapshotT")

_ROUND = "round"
_NO_JOBS = "This Jenkins user sees no jobs. Without the Job/Read permission the queue always looks empty"


class _FleetGoal(Goal[SnapshotT]):
    config: Pools
    jenkins_conn_id: str = DEFAULT_CONN_ID
    aws: Aws = Aws()

    async def _scaler(self) -> Scaler:
        return await Scaler.connect(self.config, self.jenkins_conn_id, self.aws)


def _turns(scaler: Scaler) -> Exclusion:
    """Return the claims by which a fleet's rounds take turns. They are in one database, and need no identity."""
    return Exclusion(f"mlfleet.jenkins.round.{scaler.fleet.unmarked.id}.")


class RoundMemory(Memory):
    #: The nodes that this try may have made, for ``cancel``.
    nodes: tuple[str, ...] = ()
    launched: dict[str, int] = Field(default_factory=dict)
    retired: tuple[str, ...] = ()


class RoundNotes(Notes):
    sees_no_jobs: bool = False
    #: The permissions have been tried.
    permitted: bool = False
    reasons: list[str] = Field(default_factory=list)
    #: Set once the round is over.
    result: RoundResult | None = None
    errors: list[dict[str, Any]] = Field(default_factory=list)


class RoundGoal(_FleetGoal[FleetSnapshot | Owner | None]):
    """Plan once and carry it out. After a passing error, what is left is planned again from a fresh look."""

    memory: RoundMemory = RoundMemory()
    notes: RoundNotes = Field(default_factory=RoundNotes)
    dry_run: bool = False

    def begin(self, restart: Restart | None) -> RoundMemory:
        return RoundMemory()

    async def observe(self) -> FleetSnapshot | Owner | None:
        """Return the fleet, or the task whose round goes first, or None once this round is over."""
        scaler = await self._scaler()
        if self.notes.result:
            await _turns(scaler).release(self.terms)
            return None
        if not self.dry_run and (ahead := await _turns(scaler).claim(self.terms, [_ROUND])):
            return ahead[_ROUND]
        snapshot = await scaler.look()
        self.notes.sees_no_jobs = not snapshot.queue and await scaler.controller.sees_no_jobs()
        return snapshot

    def decide(self, snapshot: FleetSnapshot | Owner | None, now: datetime) -> Step:
        if snapshot is None:
            return self._verdict()
        if isinstance(snapshot, Owner):
            other = f"the round of task {snapshot.task_id} in run {snapshot.run_id} of {snapshot.dag_id}"
            if self.terms.overdue(now):
                raise TimedOut(f"The timeout passed while waiting for {other}")
            return Wait(f"Waiting for {other}")
        if self.terms.overdue(now):
            raise TimedOut("The round did not finish within its timeout; the next one takes up what is left")
        plan = plan_round(self.config, snapshot, now.timestamp(), self.memory.launched)
        if plan.refusal:
            raise WrongRequest(plan.refusal)
        if self.notes.sees_no_jobs:
            plan.warnings.append(_NO_JOBS)
        if self.dry_run:
            return Act.calling("Planning a round, as a dry run", self._show, plan)
        names = list(plan.new_placeholders) or name_nodes(plan, [self.terms.owner.key, now])
        # The intent keeps the round on a worker: two triggerers could each launch for the same builds.
        trial = [snapshot.fleet.trial_node] if plan.changes_something else []
        intent = self.memory.but(nodes=tuple(dict.fromkeys([*self.memory.nodes, *trial, *names]))[-600:])
        reason = "Adding placeholder nodes, as Jenkins hides a label" if plan.new_placeholders else "Running a round"
        return Act.calling(reason, self._run, plan, names, intent=intent)

    async def _show(self, plan: RoundPlan) -> None:
        log_plan(plan, dry_run=True)
        self.notes.result = RoundResult(**plan.result())

    async def _run(self, plan: RoundPlan, names: list[str]) -> None:
        scaler = await self._scaler()
        if plan.changes_something and not self.notes.permitted:
            await scaler.try_permissions()
            self.notes.permitted = True
        if plan.new_placeholders:
            await scaler.add_placeholders(plan)
            return
        log_plan(plan, dry_run=False)
        for pool in plan.pools:
            metrics.gauge("jenkins.waiting", pool.waiting, pool=pool.name)
            metrics.gauge("jenkins.agents", len(pool.agents), pool=pool.name)
        scaler.check_turn = partial(self._check_turn, _turns(scaler))
        outcome = RoundChanges(Counter(self.memory.launched), list(self.memory.retired))
        deadline = self.terms.deadline.timestamp() if self.terms.deadline else None
        try:
            finished = await scaler.carry_out(plan, names, outcome, deadline)
        except FleetError as error:
            outcome.errors.append(error)
            raise
        finally:
            self.memory = self.memory.but(launched=dict(outcome.launched), retired=tuple(outcome.retired))
            result = self._result(plan, outcome)
            plan.logbook.last_round = LastRound(at=scaler.clock(), **result.model_dump())
            if result.launch or result.retire:
                plan.logbook.last_change = plan.logbook.last_round
            await scaler.save(plan.logbook)
        if finished or outcome.errors:
            self.notes.result, self.notes.errors = result, [error.to_json() for error in outcome.errors]

    async def cancel(self) -> None:
        try:
            scaler = await self._scaler()
        except WrongRequest:
            if self.memory.nodes:
                raise
            return
        # Another round may have taken over the claim, and be starting machines for these nodes.
        if self.memory.nodes and not await _turns(scaler).claim(self.terms, [_ROUND]):
            await scaler.withdraw(self.memory.nodes)
        await _turns(scaler).release(self.terms)

    async def _check_turn(self, turns: Exclusion) -> None:
        if not await turns.holds(self.terms):
            raise TryAgain("Another round has taken over, as this task was marked or cleared")

    def _result(self, plan: RoundPlan, outcome: RoundChanges) -> RoundResult:
        for note in outcome.notes:
            task_log.info("%s", note)
        reasons = list(dict.fromkeys([*self.notes.reasons, *plan.result()["reasons"], *outcome.notes]))
        self.notes.reasons = reasons
        return RoundResult(
            launch=outcome.launched, retire=outcome.retired, reasons=[*map(str, outcome.errors), *reasons]
        )

    def _verdict(self) -> Step:
        assert self.notes.result
        result = self.notes.result.model_dump()
        if errors := self.notes.errors:
            worst = min(errors, key=lambda error: error["retryable"])
            message = "\n".join(error["message"] for error in errors)
            return Fail(FleetError.from_json(worst | {"message": message, "details": result}))
        launched, retired = sum(result["launch"].values()), len(result["retire"])
        told = "Dry run: would launch {} and retire {}" if self.dry_run else "Launched {} and retired {}"
        return Done(told.format(launched, retired), result)


def work_in(plan: RoundPlan, now: float) -> list[str]:
    """Return what in a plan is worth a round."""
    resting = {name for name, health in plan.logbook.health.items() if health.refusals.paused(moment(now))}
    work = [f"{pool.name}: launch {pool.launch}" for pool in plan.pools if pool.launch and pool.name not in resting]
    work += map(str, [*plan.restorations, *plan.retirements])
    if plan.new_placeholders or plan.stale_placeholders:
        work.append("Placeholder nodes must be added or removed")
    return work


@dataclass(frozen=True)
class _Look:
    snapshot: FleetSnapshot
    run_is_queued: bool


class DemandGoal(_FleetGoal[_Look]):
    """Watch until a round would do something. It keeps the agents' clocks, and changes nothing else."""

    succeed_after: float | None = None

    async def observe(self) -> _Look:
        snapshot = await (await self._scaler()).look()
        return _Look(snapshot, bool(self.succeed_after) and await self._run_is_queued())

    def decide(self, look: _Look, now: datetime) -> Step:
        plan = plan_round(self.config, look.snapshot, now.timestamp())
        if plan.refusal:
            return Fail(WrongRequest(plan.refusal))
        if work := work_in(plan, now.timestamp()):
            return Done(f"There is work for a round: {'; '.join(work[:5])}", {"work": work})
        if look.run_is_queued:
            return Done("Making way for a queued run of this DAG", {"work": []})
        if self.succeed_after is not None and (now - self.terms.started_at).total_seconds() >= self.succeed_after:
            return Done(f"Nothing to do within {self.succeed_after:g} s", {"work": []})
        if self.terms.overdue(now):
            return Fail(TimedOut("There was nothing to launch, retire or clear up within the timeout"))
        wait = Wait(". ".join(["Nothing to launch, retire or clear up", *plan.warnings[:10]]))
        if plan.logbook == look.snapshot.logbook:
            return wait
        reason = "Noting which agents are idle, busy or offline"
        return Act.calling(reason, self._save_clocks, look.snapshot.logbook, plan.logbook, wait)

    async def _save_clocks(self, read: Logbook, logbook: Logbook, then: Wait) -> Wait:
        scaler = await self._scaler()
        # A round elsewhere may be recording launches. It does not wait for a sensor, so the sensor gives way.
        if not await _turns(scaler).claimed() and await scaler.store.load() == read:
            await scaler.store.save(logbook)
        return then

    async def _run_is_queued(self) -> bool:
        with suppress(TryAgain):
            return await runtime.queued_runs(self.terms.owner.dag_id) > 0
        return False

"""End a run once a newer one has the same key, as a new push to a pull request makes the last one's tests pointless.

A task cannot change another run, but it can skip the tasks of its own. So each run announces itself in a Variable,
watches for a newer one, and ends itself. A skipped task that was deferred stops its job or leaves its queue. A run
whose time limit has passed ends itself in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException
from pydantic import BaseModel

from mlfleet.core.airflow import runtime, variables
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.core.inputs.arguments import Duration, is_unset, optional_seconds
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.core.reconcile.operator import ReconcileOperator
from mlfleet.core.reconcile.steps import Act, Done, Memory, Remember, Step, Wait

SUPERSEDED_KEY = "superseded_by"
#: Holds the time limit in seconds, once that has ended the run.
OVERDUE_KEY = "overdue_after"
_ABOUT = "A run that a newer one with the same key will end. It is void once that run has ended."
_FIRST_IN_LINE = 1000

TaskInstance = tuple[str, int]


class Announcement(BaseModel):
    """A run's Variable. The names of one key's Variables sort from the oldest run to the newest."""

    key: str
    run_id: str


class SupersedeMemory(Memory):
    superseded_by: str | None = None
    overdue: bool = False


@dataclass(frozen=True)
class Rivals:
    announced: bool
    #: Whether any task has yet to end, and those among them that can be skipped now.
    unfinished: bool
    skippable: tuple[TaskInstance, ...] = ()
    older: str | None = None
    newer: str | None = None


class SupersedeGoal(Goal[Rivals]):
    memory: SupersedeMemory = SupersedeMemory()
    #: Empty for a run that has only a time limit.
    key: str
    triggered_at: datetime
    time_limit: float | None = None
    ends_at: datetime | None = None
    #: The tasks to end, downstream first.
    task_ids: list[str]

    async def observe(self) -> Rivals:
        names = await variables.keys(self._prefix) if self.key else []
        if self.memory.superseded_by or self.memory.overdue:
            unfinished = [each for task_id in self.task_ids for each in (await self._unfinished(task_id)).items()]
            skippable = [task for task, state in unfinished if await self._can_skip(task, state)]
            return Rivals(self._name in names, bool(unfinished), tuple(skippable))
        rivals = {name: run for name in sorted(names) if name != self._name and (run := await self._live_run(name))}
        older = next((run for name, run in rivals.items() if name < self._name), None)
        newer = next((run for name, run in reversed(rivals.items()) if name > self._name), None)
        return Rivals(self._name in names, await self._any_unfinished(), older=older, newer=newer)

    def decide(self, snapshot: Rivals, now: datetime) -> Step:
        newer = self.memory.superseded_by
        ending = bool(newer) or self.memory.overdue
        if ending and snapshot.skippable:
            # The intent keeps this on a worker: a triggerer cannot skip tasks.
            reason = f"Skipping {len(snapshot.skippable)} unfinished tasks"
            return Act.calling(reason, self._skip, snapshot.skippable, intent=self.memory)
        if not ending and snapshot.newer and snapshot.unfinished:
            return Remember(f"Superseded by {snapshot.newer}", SupersedeMemory(superseded_by=snapshot.newer))
        if not ending and snapshot.unfinished and self.ends_at and now >= self.ends_at:
            return Remember(f"The time limit of {self.time_limit:g} s has passed", SupersedeMemory(overdue=True))
        # A short run stays announced until the older one has seen it.
        needed = bool(self.key) and not ending and (snapshot.unfinished or snapshot.older is not None)
        if needed != snapshot.announced:
            verb, action = ("Taking", self._announce) if needed else ("Giving up", self.cancel)
            return Act.calling(f"{verb} the key {self.key!r}", action)
        if ending:
            status = f"Superseded by {newer}" if newer else f"The time limit of {self.time_limit:g} s has passed"
            return Wait(status, 1) if snapshot.unfinished else Done(status, {SUPERSEDED_KEY: newer})
        if self.ends_at and snapshot.unfinished and not needed:
            return Wait(f"The run has until {self.ends_at:%H:%M:%S} UTC")
        if not needed:
            return Done("No newer run took over" if self.key else "The run ended in time", {SUPERSEDED_KEY: None})
        return Wait(f"Ending the older run {snapshot.older}" if snapshot.older else f"Holding the key {self.key!r}")

    async def _announce(self) -> None:
        announcement = Announcement(key=self.key, run_id=self.terms.owner.run_id)
        await variables.write(self._name, announcement.model_dump_json(), _ABOUT)

    async def _skip(self, tasks: tuple[TaskInstance, ...]) -> None:
        memory = self.memory
        why = (OVERDUE_KEY, self.time_limit) if memory.overdue else (SUPERSEDED_KEY, memory.superseded_by)
        await runtime.publish(self.terms.owner, *why)  # First, because the skip lets the report start.
        await runtime.skip_tasks(tasks)

    async def cancel(self) -> None:
        if self.key:
            await variables.delete(self._name)

    @property
    def _prefix(self) -> str:
        return f"mlfleet.supersede.{fingerprint([self.terms.owner.dag_id, self.key])}."

    @property
    def _name(self) -> str:
        return f"{self._prefix}{self.triggered_at.astimezone(UTC):%Y%m%dT%H%M%S%f}.{self.terms.owner.key}"

    async def _live_run(self, name: str) -> str | None:
        """Return the run that a Variable announces. Delete one whose task ended with no hook run."""
        try:
            run_id = Announcement.model_validate_json(await variables.read(name) or "").run_id
        except ValueError:
            return None
        if await runtime.task_state(self.terms.owner.but(run_id=run_id), missing="removed") not in runtime.ENDED_STATES:
            return run_id
        await variables.delete(name)
        return None

    async def _any_unfinished(self) -> bool:
        for task_id in self.task_ids:
            if await self._unfinished(task_id):
                return True
        return False

    async def _unfinished(self, task_id: str) -> dict[TaskInstance, str | None]:
        states = await runtime.task_states(self.terms.owner.dag_id, self.terms.owner.run_id, [task_id])
        return {
            (task_id, int(key[len(task_id) + 1 :] or -1)): state
            for key, state in states.items()
            if state not in runtime.ENDED_STATES
        }

    async def _can_skip(self, task: TaskInstance, state: str | None) -> bool:
        if state not in ("scheduled", "queued"):
            return state != "running"
        # On its way back from the triggerer a task has no hook to give up its ticket or job, so it is left to arrive.
        owner = self.terms.owner.but(task_id=task[0], map_index=task[1])
        return await runtime.published(owner, runtime.STATUS_KEY) is None


class SupersedeOperator(ReconcileOperator):
    """Skip this run's unfinished tasks, teardowns apart, once a run that was triggered later has the same key.

    Give it no upstream or downstream task. It waits in the triggerer, and publishes ``superseded_by``. A task that
    waits on a worker cannot be skipped, so make the others deferrable.

    :param key: any text, such as a pull request's number. (templated)
    :param time_limit: also skip them this long after the run was triggered or cleared, and publish ``overdue_after``.
        With neither argument, the task is skipped. (templated)
    """

    template_fields: Sequence[str] = ("key", "time_limit")
    usual_poll_interval = 5.0

    def __init__(
        self, *, key: str | None, time_limit: Duration | None = None, deferrable: bool = True, **kwargs: Any
    ) -> None:
        # With nothing downstream it would be the last to get a worker, behind the very tasks that it is to end.
        kwargs.setdefault("priority_weight", _FIRST_IN_LINE)
        super().__init__(deferrable=deferrable, **kwargs)
        self.key = key
        self.time_limit = time_limit

    def goal(self, terms: Terms, context: Context) -> SupersedeGoal:
        limit = optional_seconds("time_limit", self.time_limit)
        if is_unset(self.key) and limit is None:
            raise AirflowSkipException("The run has no supersede key and no time limit")
        if runtime.runs_inline():
            raise AirflowSkipException("The test commands run one task at a time, so nothing can end the run")
        if self.upstream_task_ids or self.downstream_task_ids:
            raise WrongRequest(
                f"{self.task_id} must run beside the other tasks; give it no upstream or downstream task"
            )
        tasks, run = reversed(self.dag.tasks), context["dag_run"]
        return SupersedeGoal(
            terms=terms,
            key="" if is_unset(self.key) else str(self.key).strip(),
            triggered_at=run.run_after,
            time_limit=limit,
            ends_at=None if limit is None else _began(run) + timedelta(seconds=limit),
            task_ids=[task.task_id for task in tasks if not task.is_teardown and task.task_id != self.task_id],
        )


def _began(run: Any) -> datetime:
    """A run that is cleared gets its whole time again."""
    began: datetime = (run.clear_number and run.start_date) or run.run_after
    return began

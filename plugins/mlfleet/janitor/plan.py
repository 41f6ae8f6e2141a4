"""What is abandoned, and what this sweep ends. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto

from pydantic import BaseModel, ConfigDict

from mlfleet.core.airflow.runtime import ENDED_STATES, state_key
from mlfleet.core.frozen import Frozen
from mlfleet.core.identity import Holding, Owner
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import JobKind, LiveJob
from mlfleet.janitor.report import TICKET, Outcome, SweepFinding
from mlfleet.pool.model import PoolRef
from mlfleet.pool.store.runs import AT_WORK, work_lives

_OF_A_DELETED_RUN = "its run was deleted, and a new one has the same id"
#: How long a job that has no deadline is left when Airflow does not know its task.
_FORGOTTEN_GRACE = timedelta(days=1)


class Item(Frozen):
    """A live job or ticket."""

    model_config = ConfigDict(extra="allow")

    kind: str
    noun: str = ""
    #: The same through whichever connection it was found.
    key: str
    name: str
    where: str
    owner: Owner
    job: JobRef | None = None
    pool: PoolRef | None = None
    detached: bool = False
    serves_run: bool = False
    #: A job's deadline, or the end of a ticket's lease.
    due_at: datetime | None = None
    #: The key of the live job that is on a ticket.
    carries: str | None = None
    #: The name under which its task would know it, and when it was made.
    work_name: str | None = None
    created_at: datetime | None = None
    #: Of a ticket: see ``work_lives``.
    by_hand: bool = False
    waiters: int = 0

    @classmethod
    def of_job(cls, job: LiveJob, kind: JobKind, where: str) -> Item:
        return cls(
            kind=kind.noun.lower().replace(" ", "_"),
            noun=kind.noun,
            key=job.key,
            name=job.ref.name,
            where=where,
            owner=job.owner_tags.owner,
            job=job.ref,
            detached=job.owner_tags.detached,
            serves_run=kind.serves_run,
            due_at=job.owner_tags.deadline,
            work_name=job.work_name,
            created_at=job.started_at,
        )

    @property
    def is_ticket(self) -> bool:
        return self.kind == TICKET


@dataclass(frozen=True)
class RunState:
    """What Airflow says of an item's DAG run. One that was deleted has no tasks; a cleared task's state is None."""

    #: For a job, only those with its task's id: ``train[0]`` and ``train_0`` have the same key.
    tasks: Mapping[str, str | None]
    active: bool = False
    #: What the item's task calls its own.
    holding: Holding | None = None

    def disowns(self, item: Item) -> bool:
        """Say whether the item is from a deleted run that had the same id."""
        if self.holding is None or item.work_name is None or item.created_at is None:
            return False
        return self.holding.disowns(item.work_name, item.created_at)

    def works_on(self, ticket: Item) -> bool:
        lives = work_lives(ticket.owner, self.tasks, active=self.active, by_hand=ticket.by_hand, waiters=ticket.waiters)
        return lives and not self.disowns(ticket)


class Use(Enum):
    IN_USE = auto()
    UNKNOWN = auto()
    #: Its task or run is over, which starts the grace period.
    ORPHANED = auto()
    #: Airflow does not know its task. `airflow db clean` and a restored database do that to healthy jobs too.
    FORGOTTEN = auto()
    #: Its own time is up.
    OVERDUE = auto()


class Case(BaseModel):
    """An item that is not in use, and how far dealing with it has got."""

    item: Item
    outcome: Outcome
    reason: str
    #: Why the latest attempt at it failed.
    trouble: str = ""

    @property
    def finding(self) -> SweepFinding:
        fields = self.item.model_dump(include={"kind", "noun", "name", "where", "owner"})
        return SweepFinding(**fields, outcome=self.outcome, reason=self.reason)


class FirstSeen(BaseModel):
    """When an item was first seen orphaned. Airflow does not tell a task when another one ended."""

    where: str
    at: datetime


def judge(item: Item, run: RunState | None, now: datetime) -> tuple[Use, str]:
    """Say where an item stands, and why. ``run`` is None if Airflow could not be asked."""
    if run is None:
        return Use.UNKNOWN, "the state of its task could not be read"
    if item.is_ticket:
        return _judge_ticket(item, run, now)
    standing, reason = _judge_job(item, run, now)
    if not item.serves_run or item.detached:
        return standing, reason
    if item.due_at and now >= item.due_at:
        return Use.OVERDUE, f"its deadline passed at {_clock(item.due_at)}"
    if run.tasks.get(state_key(item.owner)) == "success" and not run.disowns(item):
        return (Use.IN_USE, "its run is under way") if run.active else (Use.ORPHANED, "its run has ended")
    # Once Airflow does not know its run, no task is left to use it.
    return Use.ORPHANED if standing is Use.FORGOTTEN else standing, reason


def _judge_job(job: Item, run: RunState, now: datetime) -> tuple[Use, str]:
    exists, state = state_key(job.owner) in run.tasks, run.tasks.get(state_key(job.owner))
    if exists and state not in ENDED_STATES and not run.disowns(job):
        return Use.IN_USE, f"its task is {state or 'cleared'}"
    if not job.detached and run.disowns(job):
        return Use.ORPHANED, _OF_A_DELETED_RUN
    if not job.detached:
        return (
            (Use.ORPHANED, f"its task has ended ({state})") if exists else (Use.FORGOTTEN, "its task no longer exists")
        )
    if job.due_at and now >= job.due_at:
        return Use.OVERDUE, f"it is detached, and its deadline passed at {_clock(job.due_at)}"
    return Use.IN_USE, "it is detached, and within its deadline"


def _judge_ticket(ticket: Item, run: RunState, now: datetime) -> tuple[Use, str]:
    if ticket.due_at and now > ticket.due_at and not run.works_on(ticket):
        return Use.OVERDUE, f"its lease lapsed at {_clock(ticket.due_at)}"
    if run.disowns(ticket):
        return Use.ORPHANED, _OF_A_DELETED_RUN
    # The acquiring task succeeds long before the ticket is done with, and a teardown can outlast a failed run.
    if run.active or not AT_WORK.isdisjoint(run.tasks.values()):
        return Use.IN_USE, "its run is under way"
    return Use.ORPHANED, "its run has ended" if run.tasks else "its run no longer exists"


def plan(
    items: Iterable[tuple[Item, RunState | None]],
    sightings: Mapping[str, FirstSeen],
    *,
    now: datetime,
    grace: timedelta,
    cap: int,
    unread: Collection[str] = (),
) -> tuple[list[Case], dict[str, FirstSeen]]:
    """Return the cases, jobs before tickets, and the sightings to keep for the next sweep.

    :param unread: the places that could not be listed, whose grace periods must not start over.
    """
    kept = {key: sighting for key, sighting in sightings.items() if sighting.where in unread}
    cases, ending = [], set[str]()

    def order(pair: tuple[Item, RunState | None]) -> tuple[bool, datetime, str]:
        item = pair[0]
        return item.is_ticket, sightings[item.key].at if item.key in sightings else now, item.key

    for item, run in sorted(items, key=order):
        standing, reason = judge(item, run, now)
        kept.pop(item.key, None)
        if standing is Use.IN_USE:
            continue
        waits = standing in (Use.ORPHANED, Use.FORGOTTEN)
        if waits or item.key in sightings:
            kept[item.key] = sightings.get(item.key) or FirstSeen(where=item.where, at=now)
        outcome = Outcome.DUE
        if standing is Use.UNKNOWN:
            outcome = Outcome.UNKNOWN
        elif waits and now < (until := _left_until(item, standing, min(kept[item.key].at, now), grace)):
            outcome, reason = Outcome.IN_GRACE, f"{reason}; it is left until {_clock(until)}"
        elif item.carries and item.carries not in ending:
            outcome, reason = Outcome.HELD, f"{reason}, but its job is still live"
        elif len(ending) >= cap:
            outcome, reason = Outcome.OVER_CAP, f"{reason}; this sweep has reached its cap of {cap}"
        else:
            ending.add(item.key)
        cases.append(Case(item=item, outcome=outcome, reason=reason))
    return cases, kept


def not_ours(item: Item) -> Case:
    """Say why an item that resembles ours is left alone."""
    owner = item.owner
    reason = "it carries no identity, and no task of this Airflow names it"
    if owner.installation:
        reason = f"the installation {owner.installation} made it, under the name {owner.deployment!r}"
    return Case(item=item, outcome=Outcome.NOT_OURS, reason=reason)


def _left_until(item: Item, standing: Use, first_seen: datetime, grace: timedelta) -> datetime:
    if standing is Use.FORGOTTEN and grace:
        return max(first_seen + grace, item.due_at or first_seen + _FORGOTTEN_GRACE)
    return first_seen + grace


def _clock(time: datetime) -> str:
    return time.isoformat(sep=" ", timespec="seconds")

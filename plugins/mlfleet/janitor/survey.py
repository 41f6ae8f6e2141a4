"""One look at every place. What cannot be read becomes a problem, and the rest goes on."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from mlfleet.core.airflow import installation
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError
from mlfleet.core.identity import Installation, Whose
from mlfleet.core.registry.systems import JobKind, Place
from mlfleet.janitor import records, tickets
from mlfleet.janitor.places import Places
from mlfleet.janitor.plan import Item, RunState, Use, judge
from mlfleet.pool.system import PoolBucket

T = TypeVar("T")

#: Few and short: while one system is waited for, the orphans of the others keep running.
_ATTEMPTS = 5
_BACKOFF_SECONDS = 1.0
_PATIENCE_SECONDS = 180.0


async def attempt(work: Callable[[], Awaitable[T]], what: str, problems: list[str]) -> T | None:
    """Return the work's result. If it keeps failing, add to ``problems`` and return None."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await patiently(work, tries=_ATTEMPTS, pauses=(_BACKOFF_SECONDS, 10))
    except TimeoutError:
        problem = f"Could not {what}: no answer within {_PATIENCE_SECONDS:.0f} s"
    except Exception as error:
        problem = f"Could not {what}: {describe(error)}"
    if problem not in problems:
        problems.append(problem)
    return None


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, FleetError) else repr(error)


async def _jobs(kind: JobKind, place: Place) -> list[Item]:
    return [Item.of_job(job, kind, place.label) for job in await kind.live_jobs(place)]


@dataclass
class Survey:
    installation: Installation
    items: dict[str, Item] = field(default_factory=dict)
    #: What has this Airflow's name or identity, and is not shown to be its work.
    namesakes: dict[str, Item] = field(default_factory=dict)
    #: By the item's key. None where Airflow could not be asked.
    runs: dict[str, RunState | None] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)

    async def take(self, places: Places) -> None:
        await asyncio.gather(
            *(self._list(at.label, partial(_jobs, kind, at)) for system, at in places for kind in system.kinds()),
            *(self._list(at.label, partial(self._tickets, at)) for at in tickets.buckets(places)),
        )
        # States come after the listings. The other way round, a task that began in between would look gone.
        await self._read_runs()
        await asyncio.gather(*(self._follow(item) for item in list(self.items.values()) if item.is_ticket))
        await self._read_runs()

    async def _list(self, where: str, read: Callable[[], Awaitable[list[Item]]]) -> None:
        if (found := await attempt(read, f"sweep {where}", self.problems)) is None:
            self.unread.add(where)
        await self._add(found or ())

    async def _tickets(self, place: PoolBucket) -> list[Item]:
        found, problems = await tickets.live_tickets(place)
        self.problems += problems
        return found

    async def _follow(self, ticket: Item) -> None:
        if judge(ticket, self.runs[ticket.key], utcnow())[0] in (Use.ORPHANED, Use.OVERDUE):
            what = f"ask about the job on ticket {ticket.name}"
            found = await attempt(partial(tickets.with_its_job, ticket), what, self.problems)
            del self.items[ticket.key]
            await self._add(found or ())
            if found is None:
                self.unread.add(ticket.where)

    async def _read_runs(self) -> None:
        reader = records.RunReader()

        async def read(item: Item) -> None:
            what = f"read the state of run {item.owner.run_id} of {item.owner.dag_id}"
            self.runs[item.key] = await attempt(partial(reader.read, item), what, self.problems)

        await asyncio.gather(*(read(item) for key, item in self.items.items() if key not in self.runs))

    async def _add(self, found: Iterable[Item]) -> None:
        await asyncio.gather(*map(self._sort, found))

    async def _sort(self, item: Item) -> None:
        here, owner = self.installation, item.owner
        owns = partial(installation.owns, here, owner, item.work_name)
        ours = await attempt(owns, f"read the state of run {owner.run_id} of {owner.dag_id}", self.problems)
        if ours:
            self.items.setdefault(item.key, item)
        elif ours is None:
            self.unread.add(item.where)
        elif owner.deployment == here.deployment or here.whose(owner) is Whose.UNPROVEN:
            self.namesakes.setdefault(item.key, item)

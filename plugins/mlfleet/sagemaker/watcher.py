"""One listing for every job or endpoint that a process waits on, where that is cheaper than describing each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from datetime import datetime, timedelta

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import shared
from mlfleet.core.clients.watch import shared_read
from mlfleet.core.clock import monotonic
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.api import TRAINING, Api
from mlfleet.sagemaker.model import SageMakerJob
from mlfleet.sagemaker.resource import Resource

#: A job's name and its ``CreationTime``, which says where in the listing it lies.
Key = tuple[str, datetime]

#: What a page costs in direct reads: List is allowed less than half the rate of Describe.
_PAGE_COST = 2
_REMEASURE_SECONDS = 900.0
_MARGIN = timedelta(seconds=2)
#: The rest that each call earns before an early look. Ten pages, which are 1,000 jobs, take a whole default poll.
_REST_PER_PAGE, _REST_PER_DESCRIBE = 3.0, 1.0
_LEAST_REST, _MOST_REST = 2.0, 300.0


class Budget:
    """Say when a waiter may look ahead of its poll. Every read puts that off, so the rate of calls is bounded."""

    def __init__(self) -> None:
        self._rested_at = 0.0

    def spend(self, rest: float) -> None:
        now = monotonic()
        self._rested_at = min(max(self._rested_at, now) + rest, now + _MOST_REST)

    def next_look(self) -> float:
        """Return the seconds to wait. Waiters that one listing served wake together, and so share the next."""
        return max(self._rested_at - monotonic(), _LEAST_REST)


def budget(aws: Aws, system: str) -> Budget:
    return shared(("sagemaker budget", system, aws.key), Budget)


async def look(aws: Aws, name: str, created_at: datetime | None, api: Api = TRAINING) -> SageMakerJob | None:
    return SageMakerJob.of(await read(aws, api.system, api.kind, name, created_at))


async def read(aws: Aws, system: str, kind: str, name: str, created_at: datetime | None) -> Resource | None:
    """Return its present state. An ending or an absence always comes from Describe."""
    if created_at is None:
        return await hook.read(aws, kind, name)
    return await shared_read(system, aws.key, lambda: SageMakerReader(aws, system, kind), (name, created_at))


class SageMakerReader:
    """The listing has no filter by name, so it costs a page for every 100 jobs that anyone made in between.

    That number is not known beforehand. Paging goes on while the jobs still to be found could repay it, and
    jobs that proved too far down are left out of later listings.
    """

    def __init__(self, aws: Aws, system: str, kind: str) -> None:
        self._aws = aws
        self._kind = kind
        self._budget = budget(aws, system)
        self._too_far: set[Key] = set()
        #: The most jobs that have failed together to repay the pages down to them.
        self._too_few = 0
        self._remeasure_at = 0.0

    async def read(self, key: Key) -> Resource | None:
        self._budget.spend(_REST_PER_DESCRIBE)
        return await hook.read(self._aws, self._kind, key[0])

    async def listing(self, keys: Sequence[Key]) -> Mapping[Key, Resource | None]:
        # A triggerer takes on its waits in small batches, each too small to be worth paging down to. Once twice as
        # many jobs are read directly as the largest such batch had, a listing may save calls, so try it again.
        outgrown = sum(key in self._too_far for key in keys) >= 2 * self._too_few > 0
        if outgrown or monotonic() >= self._remeasure_at:
            self._too_far, self._too_few, self._remeasure_at = set(), 0, monotonic() + _REMEASURE_SECONDS
        wanted = {key[0]: key for key in keys if key not in self._too_far}
        if len(wanted) < _PAGE_COST:
            return {}
        found, worth_listing = await self._page_through(wanted)
        reach = min((key[1] for key in list(found)[:worth_listing]), default=None)
        # A newer job that is merely missing from the listing stays in: it will show.
        too_far = [key for key in wanted.values() if reach is None or key[1] < reach]
        self._too_far.update(too_far)
        self._too_few = max(self._too_few, len(too_far))
        return {key: job for key, job in found.items() if job.in_progress}

    async def _page_through(self, wanted: Mapping[str, Key]) -> tuple[dict[Key, Resource], int]:
        """Return the jobs found, newest first, and how many of them came on pages that paid for themselves."""
        found: dict[Key, Resource] = {}
        spent = best_saving = worth_listing = 0
        times = [created_at for _, created_at in wanted.values()]
        between = {"CreationTimeAfter": min(times) - _MARGIN, "CreationTimeBefore": max(times) + _MARGIN}
        async with aclosing(hook.pages(self._aws, self._kind, **between)) as pages:
            async for page in pages:
                spent += _PAGE_COST
                self._budget.spend(_REST_PER_PAGE)
                found |= {key: job for job in page if (key := wanted.get(job.name)) and job.is_from(key[1])}
                if len(found) - spent >= best_saving:
                    best_saving, worth_listing = len(found) - spent, len(found)
                if len(wanted) - spent - _PAGE_COST < best_saving:
                    break  # Even a next page with all the rest on it would not pay.
        return found, worth_listing

"""What the pool assumes of its store, checked on a pool of the run's own."""

from __future__ import annotations

import asyncio
from typing import ClassVar

from mlfleet.core.aws.account import DEFAULT_CONN_ID
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry.conformance import ConformanceSuite, Verification
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.pool.model import Ending, PoolRef, Reason, Ticket, ticket_name
from mlfleet.pool.permissions import PREFIXES
from mlfleet.pool.store import tickets
from mlfleet.pool.store.bucket import Bucket, Conflict
from mlfleet.pool.store.mirror import POOLS
from mlfleet.pool.store.pool import pool_at
from mlfleet.pool.system import named_buckets
from mlfleet.pool.upkeep import set_limit

_RACERS = 8


class PoolSuite(ConformanceSuite):
    conn_id: ClassVar = DEFAULT_CONN_ID

    async def prepare(self, loaded: LoadedFiles) -> str:
        if not (places := named_buckets(loaded)):
            raise WrongRequest("No file names a pool's bucket; list one under pools in janitor.yaml")
        self._bucket = Bucket(places[0].aws, places[0].bucket)
        await self._bucket.list("mlfleet/verify/")
        return f"about ten small objects in {places[0].label}, for well under a cent"

    async def run(self, run: Verification) -> None:
        run.undo(f"the keys with {run.token} in their names", lambda: self._remove(run.token))
        await self._check_writes(run, f"mlfleet/verify/{run.token}")
        await self._check_tickets(run)

    async def _check_writes(self, run: Verification, key: str) -> None:
        bucket = self._bucket
        run.expect("A missing key is reported as missing", await bucket.get(key) is None)
        created = [await self._write(key, number, IfNoneMatch="*") for number in range(2)]
        run.expect("If-None-Match lets only the first write through", [bool(each) for each in created] == [True, False])
        stored = await bucket.get(key)
        run.expect("A write shows at once in a read and in a listing", stored and await bucket.list(key))
        assert stored
        raced = await asyncio.gather(*(self._write(key, [number], IfMatch=stored.etag) for number in range(_RACERS)))
        winners = sum(map(bool, raced))
        run.expect("Of writers that race with one If-Match, exactly one wins", winners == 1, f"{winners} of {_RACERS}")

    async def _check_tickets(self, run: Verification) -> None:
        ref = PoolRef.at(self._bucket.aws, self._bucket.name, f"ml.verify.{run.token}", "training")
        await set_limit(ref, 1)
        owner, both = run.owner_tags.owner, []
        for number in range(2):
            name = ticket_name(owner, number, utcnow(), run.token)
            both.append(Ticket(**dict(ref), instances=1, name=name, owner=owner, requested_at=utcnow()))
            await pool_at(ref).queue.join(both[-1], run.patience)
        first, second = [await tickets.locate(each, tickets.Look.WAIT) for each in both]
        run.expect("A pool of one grants the first ticket and queues the second", first.holder and second.queued)
        run.expect("A ticket is found again by its name", (await tickets.locate(both[0])).holder)
        await tickets.end(both[0], Ending(reason=Reason.WITHDRAWN))
        run.expect("Its instance passes to the next", (await tickets.locate(both[1], tickets.Look.WAIT)).holder)
        await tickets.end(both[1], Ending(reason=Reason.WITHDRAWN))

    async def _write(self, key: str, body: object, **condition: str) -> str | None:
        try:
            return await self._bucket.put(key, body, **condition)
        except Conflict:
            return None

    async def _remove(self, token: str) -> None:
        # The finished tickets of other pools can be very many, so only this one's folder is listed.
        folders = [f"{each}ml.verify.{token}" if each == POOLS else each for each in PREFIXES]
        for listed in await asyncio.gather(*map(self._bucket.list, folders)):
            await asyncio.gather(*(self._bucket.delete(each.key) for each in listed if token in each.key))

"""Reading a pool's ledger, and changing it by compare-and-swap."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar, cast

from mlfleet.core.airflow import metrics
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.watch import Merger
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.pool.model import Ledger, PoolRef, parse_record
from mlfleet.pool.store.bucket import Bucket, Conflict

T = TypeVar("T")
#: Edits the ledger in place, given the store's time. It may run again on a newer one, and raises before it edits.
Edit = Callable[[Ledger, datetime], T]

LEDGERS = "mlfleet/pools/"
_ATTEMPTS = 12
#: A version this young is worth a write without another read. If it is stale the write fails, and no harm is done.
_FRESH_SECONDS = 0.5


class NoSuchPool(WrongRequest):
    """The pool has no ledger."""


@dataclass(frozen=True)
class Version:
    ledger: Ledger
    etag: str
    now: datetime


class LedgerStore:
    """Read and change one pool's ledger. Concurrent edits in one process are merged into one write."""

    def __init__(self, bucket: Bucket, ref: PoolRef) -> None:
        self._bucket = bucket
        self._ref = ref
        self._key = f"{LEDGERS}{ref.pool}.json"
        self._writing = asyncio.Lock()
        self._reads: Merger[None, Version] = Merger(lambda _: self._fetch())
        self._edits: Merger[Edit[Any], dict[Edit[Any], Any]] = Merger(self._commit)
        self._latest: tuple[Version, float] | None = None
        #: Set, and replaced, when this process frees or grants instances. Take it before the look that it follows.
        self.news = asyncio.Event()

    async def read(self) -> Version:
        return await self._reads.ask(None)

    async def create(self, ledger: Ledger) -> None:
        """Write the first version, unless there is one."""
        with suppress(Conflict):
            await self._put(ledger, utcnow(), IfNoneMatch="*")

    async def change(self, edit: Edit[T]) -> T:
        """Apply an edit. After ``TryAgain`` it may have been applied, so it must be safe to repeat."""
        outcome = (await self._edits.ask(edit))[edit]
        if isinstance(outcome, FleetError):
            raise outcome
        return cast("T", outcome)

    async def transact(self, edit: Callable[[Ledger, datetime], Awaitable[T]], *, may_skip_read: bool = False) -> T:
        """Apply an edit that may read other keys. It commits only if the ledger stood still during those reads.

        :param may_skip_read: first try the version that this process has just seen.
        """

        async def attempt() -> T:
            async with self._writing:
                known = self._fresh() if may_skip_read else None
                while True:
                    version = known or await self._fetch()
                    draft = version.ledger.draft()
                    result = await edit(draft, version.now)
                    if draft != version.ledger:
                        await self._put(draft, version.now, IfMatch=version.etag)
                    elif known:
                        known = None  # With no write to prove it current, an answer needs a read.
                        continue
                    return result

        return await patiently(attempt, tries=_ATTEMPTS, pauses=(0.1, 2), on=Conflict)

    async def _commit(self, edits: list[Edit[Any]]) -> dict[Edit[Any], Any]:
        async def apply_all(draft: Ledger, now: datetime) -> dict[Edit[Any], Any]:
            return {edit: _outcome(edit, draft, now) for edit in edits}

        return await self.transact(apply_all, may_skip_read=True)

    def _fresh(self) -> Version | None:
        if self._latest and asyncio.get_running_loop().time() - self._latest[1] < _FRESH_SECONDS:
            return self._latest[0]
        return None

    async def _fetch(self) -> Version:
        stored = await self._bucket.get(self._key)
        if stored is None:
            ref = self._ref
            raise NoSuchPool(
                f"There is no pool {ref.pool} in s3://{ref.bucket}; create it with SetPoolLimitOperator or "
                f"`mlfleet pool set-limit {ref.instance_type} LIMIT --job-type {ref.job_type} --bucket {ref.bucket}`"
            )
        ledger = parse_record(Ledger, stored.body, f"The ledger {self._bucket.uri(self._key)}")
        self._latest = Version(ledger, stored.etag, stored.now), asyncio.get_running_loop().time()
        return self._latest[0]

    async def _put(self, ledger: Ledger, now: datetime, **condition: str) -> None:
        ledger.revision, ledger.nonce = ledger.revision + 1, secrets.token_hex(8)
        latest, self._latest = self._latest, None
        etag = await self._bucket.put(self._key, ledger.model_dump_json(exclude_none=True).encode(), **condition)
        metrics.gauge("pool.in_use", ledger.in_use, pool=self._ref.pool)
        if latest and (
            latest[0].ledger.holders.keys() != ledger.holders.keys() or latest[0].ledger.limit < ledger.limit
        ):
            self.news.set()
            self.news = asyncio.Event()
        if latest:
            # Its age is still that of the last read, which is where the store's time came from.
            self._latest = Version(ledger, etag, now), latest[1]


def _outcome(edit: Edit[Any], draft: Ledger, now: datetime) -> Any:
    try:
        return edit(draft, now)
    except FleetError as error:
        return error  # One caller's refusal must not reach the others.

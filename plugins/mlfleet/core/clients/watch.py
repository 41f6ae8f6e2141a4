"""Shared polling: waiters wake together, and one listing answers all that it can.

Nothing is cached. Every answer comes from a call that began after the question was asked.
"""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from mlfleet.core.airflow import metrics
from mlfleet.core.clients.shared import shared, spawn
from mlfleet.core.clock import monotonic
from mlfleet.core.errors import TryAgain

KeyT = TypeVar("KeyT", bound=Hashable)
ValueT = TypeVar("ValueT")
ValueT_co = TypeVar("ValueT_co", covariant=True)

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.01
_MAX_GATHER_ROUNDS = 100
#: Waiters are woken this many at a time, so that thousands do not stall the triggerer's event loop.
_SLICE = 100
_LISTING_FAILURES_BEFORE_REST = 3
_LISTING_REST_SECONDS = 300.0
#: Different in each process, so that triggerers do not all poll in the same instant.
_PHASE = random.uniform(0, 3600)


class ListingFailed(TryAgain):
    """The shared listing failed; its waiters ask again together at the next poll."""


class Merger(Generic[KeyT, ValueT]):
    """Merge concurrent requests into one call of ``send``, which gets all their keys.

    One call runs at a time. Whoever asks meanwhile goes into the next, so no answer is older than its question.

    :param polls: names the thing polled, if the askers are waiters. They are then given a moment to arrive, and
        after a passing failure they ask again together at their next poll.
    """

    def __init__(self, send: Callable[[list[KeyT]], Awaitable[ValueT]], *, polls: str | None = None) -> None:
        self._send = send
        self._polls = polls
        self._asking: list[tuple[KeyT, asyncio.Future[ValueT]]] = []
        self._server: asyncio.Task[None] | None = None

    async def ask(self, key: KeyT) -> ValueT:
        answer: asyncio.Future[ValueT] = asyncio.get_running_loop().create_future()
        self._asking.append((key, answer))
        if self._server is None or self._server.done():
            self._server = spawn(self._serve())
        return await answer

    async def _serve(self) -> None:
        while self._asking:
            if self._polls:
                await self._gather()
            batch, self._asking = self._asking, []
            if keys := list(dict.fromkeys(key for key, answer in batch if not answer.done())):
                await _settle((answer for _, answer in batch), await self._outcome(keys))

    async def _gather(self) -> None:
        for _ in range(_MAX_GATHER_ROUNDS):
            asking = len(self._asking)
            await asyncio.sleep(_GATHER_SECONDS)
            if len(self._asking) == asking:
                return

    async def _outcome(self, keys: list[KeyT]) -> ValueT | Exception:
        if self._polls:
            metrics.gauge("waits", len(keys), system=self._polls)
        try:
            return await self._send(keys)
        except Exception as error:
            return ListingFailed(str(error)) if self._polls and len(keys) > 1 and isinstance(error, TryAgain) else error


async def shared_listing(name: str, scope: Hashable, fetch: Callable[[], Awaitable[ValueT]]) -> ValueT:
    """Return a listing that began after this call. ``scope`` must hold all that ``fetch`` depends on."""
    merger: Merger[object, ValueT] = shared((name, scope), lambda: Merger(lambda _: fetch(), polls=name))
    return await merger.ask(object())


class Reader(Protocol[KeyT, ValueT_co]):
    """How one connection of one system is read."""

    async def read(self, key: KeyT) -> ValueT_co:
        """Read one thing directly. This is the only answer trusted for an ending or an absence."""

    async def listing(self, keys: Sequence[KeyT]) -> Mapping[KeyT, ValueT_co]:
        """Answer for as many keys as a listing can vouch for cheaply. The rest are read directly."""


class Watcher(Generic[KeyT, ValueT]):
    """Answer concurrent reads from one listing where it can. Use it through ``shared_read``."""

    def __init__(self, name: str, reader: Reader[KeyT, ValueT]) -> None:
        self._name = name
        self._reader = reader
        self._listings = Merger(self._list, polls=name)
        self._failures = 0
        self._resting_until = 0.0

    async def read(self, key: KeyT) -> ValueT:
        listed = await self._listings.ask(key)
        # The direct read runs in the waiter's own task, so its failure or cancellation is its own.
        return listed[key] if key in listed else await self._reader.read(key)

    async def _list(self, keys: Sequence[KeyT]) -> Mapping[KeyT, ValueT]:
        if len(keys) < 2 or monotonic() < self._resting_until:
            return {}
        try:
            listed = await self._reader.listing(keys)
        except Exception as error:
            self._failures += 1
            if isinstance(error, TryAgain) and self._failures < _LISTING_FAILURES_BEFORE_REST:
                raise
            log.warning("Listing %s failed, so each is read directly for a while: %r", self._name, error)
            self._resting_until = monotonic() + _LISTING_REST_SECONDS
            listed = {}
        self._failures = 0
        return listed


async def shared_read(name: str, scope: Hashable, reader: Callable[[], Reader[KeyT, ValueT]], key: KeyT) -> ValueT:
    """Read with everyone else who is asking. ``scope`` must hold all that the reader depends on."""
    return await shared((name, scope), lambda: Watcher(name, reader())).read(key)


async def next_poll(interval: float, *, at_most: float | None = None) -> None:
    """Sleep until the next multiple of ``interval``, when every other waiter of that interval wakes too."""
    loop = asyncio.get_running_loop()
    delay = interval - (loop.time() + _PHASE) % interval
    if at_most is not None and at_most < delay:
        await asyncio.sleep(at_most)
        return
    sleepers: dict[float, list[asyncio.Future[None]]] = shared("sleepers", dict)
    if interval not in sleepers:
        sleepers[interval] = []
        spawn(_wake(sleepers, interval, delay))
    sleepers[interval].append(woken := loop.create_future())
    await woken


async def _wake(sleepers: dict[float, list[asyncio.Future[None]]], interval: float, delay: float) -> None:
    # A timer can fire slightly early. The waiters would then wake a second time for the same poll.
    await asyncio.sleep(delay + 0.002)
    await _settle(sleepers.pop(interval), None)


async def _settle(futures: Iterable[asyncio.Future[Any]], outcome: object) -> None:
    for number, future in enumerate(futures, 1):
        if not future.done():
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        if number % _SLICE == 0:
            await asyncio.sleep(0)

"""The latest reading of each system, shared by every viewer. Nothing is read while nobody looks."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, TypeVar

from mlfleet.core.clients.shared import close_shared, spawn
from mlfleet.core.clock import monotonic, utcnow
from mlfleet.core.errors import FleetError

T = TypeVar("T")

log = logging.getLogger(__name__)

FRESH_SECONDS = 10.0
_PATIENCE_SECONDS = 45.0
#: How long a viewer waits for a system that has nothing recent to show.
_FIRST_WAIT_SECONDS = 0.7
_RECENT_SECONDS = 60.0


@dataclass(frozen=True)
class Feed:
    """One place of one system. ``read`` returns None if the site does not use it."""

    section: str
    label: str
    read: Callable[[], Awaitable[Any]]


@dataclass(frozen=True)
class CachedRead:
    """After a failed read ``value`` and ``at`` are still those of the last good one."""

    section: str
    label: str
    value: Any = None
    at: datetime | None = None
    error: str = ""

    @property
    def pending(self) -> bool:
        return self.at is None and not self.error


@dataclass
class _Slot:
    reading: CachedRead
    began_at: float = float("-inf")
    ended_at: float = float("-inf")
    refresh: asyncio.Task[None] | None = field(default=None, repr=False)


class Cache:
    """Reads on a thread of its own: the API server's loop also carries every task's heartbeat.

    :param feeds: lists what there is to read. It is asked again as often as the feeds are.
    """

    def __init__(
        self,
        feeds: Callable[[], Sequence[Feed]],
        *,
        fresh_for: float = FRESH_SECONDS,
        patience: float = _PATIENCE_SECONDS,
    ) -> None:
        self._list_feeds = feeds
        self._fresh_for = fresh_for
        self._patience = patience
        self._feeds: Sequence[Feed] = ()
        self._listed_at = float("-inf")
        self._slots: dict[tuple[str, str], _Slot] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mlfleet-page", daemon=True)
        self._thread.start()

    def readings(self, *, settled: bool = False) -> list[CachedRead]:
        """Start the refreshes that are due, and return what is known. Only with ``settled`` is a first read awaited."""
        return self.run(self._look(settled))

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run one more call with the feeds' clients."""
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, self._patience + 5), self._loop).result()

    def close(self) -> None:
        self.run(self._end())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _end(self) -> None:
        refreshes = [slot.refresh for slot in self._slots.values() if slot.refresh]
        for refresh in refreshes:
            refresh.cancel()
        await asyncio.gather(*refreshes, return_exceptions=True)
        await close_shared()

    async def _look(self, settled: bool) -> list[CachedRead]:
        if (now := monotonic()) - self._listed_at >= self._fresh_for:
            self._feeds, self._listed_at = self._list_feeds(), now
        slots, awaited = {}, []
        for feed in self._feeds:
            key = feed.section, feed.label
            slot = slots[key] = self._slots[key] = self._slots.get(key) or _Slot(CachedRead(*key))
            if slot.refresh is None and now - slot.ended_at >= self._fresh_for:
                slot.began_at, slot.refresh = now, spawn(self._refresh(feed, slot))
            if slot.refresh and now - slot.ended_at > _RECENT_SECONDS and now - slot.began_at < _FIRST_WAIT_SECONDS:
                awaited.append(slot.refresh)
        self._slots = slots
        if awaited:
            await asyncio.wait(awaited, timeout=_FIRST_WAIT_SECONDS)
        if settled and (first := [slot.refresh for slot in slots.values() if slot.refresh and slot.reading.pending]):
            await asyncio.wait(first)
        return [slot.reading for slot in slots.values()]

    async def _refresh(self, feed: Feed, slot: _Slot) -> None:
        try:
            async with asyncio.timeout(self._patience):
                value = await feed.read()
            slot.reading = CachedRead(feed.section, feed.label, value, utcnow())
        except Exception as error:
            slot.reading = replace(slot.reading, error=self._describe(feed, error))
        finally:
            slot.ended_at, slot.refresh = monotonic(), None

    def _describe(self, feed: Feed, error: Exception) -> str:
        if isinstance(error, FleetError):
            return str(error)
        if isinstance(error, TimeoutError):
            return f"No answer within {self._patience:g} s"
        if isinstance(error, ModuleNotFoundError):
            return f"The API server lacks the module {error.name}; install this system's extra there"
        # Named by its type alone: the text of an error that no hook has vetted can quote a secret.
        log.error("The Fleet page could not read %s", feed.label, exc_info=error)
        return f"Unexpected {type(error).__name__}; see the API server's log"

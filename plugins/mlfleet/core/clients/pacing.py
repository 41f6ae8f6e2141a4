"""A rate limiter that learns the service's limit from its throttling, and a limit on calls at once."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from mlfleet.core.airflow import metrics, settings
from mlfleet.core.clock import monotonic
from mlfleet.core.errors import Throttled

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_SLOW_DOWN = 0.7
_SPEED_UP = 1.005
_MIN_RATE = 0.2
#: Calls are spaced a little wider than the limit, since the network bunches them up again.
_HEADROOM = 0.95
_RECOVERY_SECONDS = 300.0


class Pacer:
    """Space out one kind of call, first come first served.

    :param call: ``<service>.<Operation>``, as ``[mlfleet] rate_limits`` and the metrics name it.
    :param rate: the service's documented calls a second; None means no limit until it throttles.
    """

    def __init__(self, call: str, rate: float | None = None) -> None:
        self._call = call
        self._ceiling = settings.rate_limit(call) or rate or math.inf
        self.rate = self._ceiling
        self._queue = asyncio.Lock()
        self._sent: deque[float] = deque(maxlen=50)
        self._slowed_at = -math.inf

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait for a turn, then learn from how the call inside the block went."""
        sent_at = await self._wait()
        metrics.count("calls", call=self._call)
        try:
            yield
        except Throttled:
            metrics.count("throttles", call=self._call)
            # A call that was sent before the last slowdown says nothing about the new rate.
            if sent_at > self._slowed_at:
                self._slow_down()
            raise
        recovered = monotonic() - self._slowed_at > _RECOVERY_SECONDS
        self.rate = self._ceiling if recovered else min(self.rate * _SPEED_UP, self._ceiling)

    async def _wait(self) -> float:
        asked_at = monotonic()
        async with self._queue:
            if self._sent and (early := self._sent[-1] + 1 / (self.rate * _HEADROOM) - monotonic()) > 0:
                await asyncio.sleep(early)
            self._sent.append(now := monotonic())
        if math.isfinite(self.rate):
            metrics.timing("call_queue_time", now - asked_at, call=self._call)
        return now

    def _slow_down(self) -> None:
        self._slowed_at = now = monotonic()
        # With no known limit, start from what we were sending; one stray throttle must not mean a crawl.
        sending = max(sum(now - sent < 1 for sent in self._sent), 10)
        self.rate = max(_SLOW_DOWN * (self.rate if math.isfinite(self.rate) else sending), _MIN_RATE)


async def in_batches(
    call: Callable[[ItemT], Awaitable[ResultT]], items: Sequence[ItemT], size: int
) -> AsyncIterator[tuple[ItemT, ResultT]]:
    """Yield each item with its result, in order. Only one batch is in memory, and none starts after an error."""
    for start in range(0, len(items), size):
        batch = items[start : start + size]
        for pair in zip(batch, await asyncio.gather(*map(call, batch)), strict=True):
            yield pair

"""Serve everyone who asked during one round trip with the next one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from mlfleet.core.shared import spawn

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


class Batch(Generic[ItemT, ResultT]):
    """Run ``serve`` once at a time, on all the items that have gathered. A run begins after its askers asked."""

    def __init__(self, serve: Callable[[list[ItemT]], Awaitable[ResultT]]) -> None:
        self._serve = serve
        self._turn = asyncio.Lock()
        self._gathering: tuple[list[ItemT], asyncio.Task[ResultT]] | None = None

    async def ask(self, *items: ItemT) -> ResultT:
        if self._gathering is None:
            gathered: list[ItemT] = []
            run = spawn(self._run(gathered))
            # Its askers may all be cancelled, and an error that nobody fetches is logged.
            run.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._gathering = gathered, run
        gathered, run = self._gathering
        gathered.extend(items)
        return await asyncio.shield(run)

    async def _run(self, items: list[ItemT]) -> ResultT:
        async with self._turn:
            self._gathering = None
            return await self._serve(items)

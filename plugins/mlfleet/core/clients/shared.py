"""Things that every task in one event loop shares: clients, rate limiters and watchers."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Callable, Coroutine, Hashable
from types import ModuleType
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from mlfleet.core import secrets

T = TypeVar("T")

_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, object]] = WeakKeyDictionary()
_imported: dict[str, ModuleType] = {}
_running: set[asyncio.Task[Any]] = set()


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """Return this event loop's one object for ``key``. Put the connection in the key: none may share data."""
    loop = asyncio.get_running_loop()
    if (things := _by_loop.get(loop)) is None:
        things = _by_loop[loop] = {}
    if key not in things:
        things[key] = make()
    return cast("T", things[key])


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run work on behalf of many tasks: no one's cancellation ends it, and it writes to no one's log."""
    task = asyncio.get_running_loop().create_task(work, context=secrets.bare_context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def import_aside(name: str) -> ModuleType:
    """Import a module in a thread, since an SDK takes long enough to stall every other trigger."""
    if name not in _imported:
        async with shared("importing", asyncio.Lock):
            if name not in _imported:
                _imported[name] = await asyncio.to_thread(importlib.import_module, name)
    return _imported[name]


async def close_shared() -> None:
    """Close this event loop's clients."""
    for thing in _by_loop.pop(asyncio.get_running_loop(), {}).values():
        if close := getattr(thing, "aclose", None):
            await close()


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run hook calls from synchronous code, and close the clients that they opened."""

    async def then_close() -> T:
        try:
            return await work
        finally:
            await close_shared()

    return asyncio.run(then_close())

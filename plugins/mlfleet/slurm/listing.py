"""One listing for all the tasks of an event loop that ask for it together."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from mlfleet.core.shared import shared
from mlfleet.core.watch import Watcher

T = TypeVar("T")


@dataclass(frozen=True)
class _Whole(Generic[T]):
    fetch: Callable[[], Awaitable[T]]

    async def read(self, key: object) -> T:
        return await self.fetch()

    async def survey(self, keys: Sequence[object]) -> Mapping[object, T]:
        return dict.fromkeys(keys, await self.fetch())


async def shared_listing(name: str, scope: Hashable, fetch: Callable[[], Awaitable[T]]) -> T:
    """Return a listing that began after this call. ``scope`` must hold all that ``fetch`` depends on."""
    return await shared((name, scope), lambda: Watcher(name, _Whole(fetch))).read(object())

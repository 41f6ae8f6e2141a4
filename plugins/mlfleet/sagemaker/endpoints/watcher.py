"""One listing for every endpoint that a process waits on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from datetime import datetime

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.watch import shared_read
from mlfleet.sagemaker.endpoints import hook
from mlfleet.sagemaker.endpoints.model import SYSTEM, Kind, Resource

#: An endpoint's name and its ``CreationTime``.
Key = tuple[str, datetime]


async def look(aws: Aws, name: str, created_at: datetime | None) -> Resource | None:
    """Return an endpoint's present state. Only one that is in progress can come from a listing."""
    if created_at is None:
        return await hook.describe(aws, Kind.ENDPOINT, name)
    return await shared_read(SYSTEM, aws.key, lambda: _Reader(aws), (name, created_at))


class _Reader:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws

    async def read(self, key: Key) -> Resource | None:
        return await hook.describe(self._aws, Kind.ENDPOINT, key[0])

    async def listing(self, keys: Sequence[Key]) -> Mapping[Key, Resource | None]:
        """Page down to the oldest that is wanted, for as long as the rest would cost more to describe."""
        wanted, found, spent = {key[0]: key for key in keys}, dict[Key, Resource](), 0
        oldest = min(created_at for _, created_at in keys)
        async with aclosing(hook.pages(self._aws, Kind.ENDPOINT)) as pages:
            async for page in pages:
                spent += 1
                found |= {key: each for each in page if (key := wanted.get(each.name)) and each.is_from(key[1])}
                if len(wanted) - len(found) <= spent or (page and page[-1].created_at < oldest):
                    break
        return {key: each for key, each in found.items() if each.in_progress}

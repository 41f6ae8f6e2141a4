"""One client per connection, reopened when the connection is edited or its credentials are refused."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, Generic, TypeVar

from mlfleet.core.clients.shared import spawn
from mlfleet.core.clock import monotonic
from mlfleet.core.identity import fingerprint

ClientT = TypeVar("ClientT")

log = logging.getLogger(__name__)

_REREAD_SECONDS = 60.0
#: A replaced client stays open this long for the calls that are still using it.
_RETIRE_SECONDS = 600.0


class ClientHolder(Generic[ClientT]):
    """Hold a client. Get it through ``shared``.

    :param look_up: returns the Airflow connection, or None where there is none.
    :param build: makes a client from it. It runs in a thread, since loading models and certificates blocks.
    """

    def __init__(
        self, look_up: Callable[[], Awaitable[Any]], build: Callable[[Any], AbstractAsyncContextManager[ClientT]]
    ) -> None:
        self._look_up = look_up
        self._build = build
        self._client: ClientT | None = None
        self._version = ""
        self._fresh_until = 0.0
        self._opening: asyncio.Task[None] | None = None
        self._open: list[AsyncExitStack] = []

    async def client(self) -> ClientT:
        if self._client is None or monotonic() >= self._fresh_until:
            if self._opening is None or self._opening.done():
                self._opening = spawn(self._refresh())
            # Shielded: a task that is killed meanwhile needs this very client to send its stop.
            await asyncio.shield(self._opening)
        assert self._client is not None
        return self._client

    async def renewed(self, refused: ClientT) -> ClientT:
        """Return a client with credentials fetched anew, unless another call has just done that."""
        if self._client is refused:
            self._version, self._fresh_until = "", 0.0
        return await self.client()

    async def aclose(self) -> None:
        if self._opening:
            await asyncio.wait([self._opening])
        while self._open:
            await self._open.pop().aclose()

    async def _refresh(self) -> None:
        try:
            connection = await self._look_up()
            version = _version_of(connection)
            if version != self._version:
                stack = AsyncExitStack()
                self._client = await stack.enter_async_context(await asyncio.to_thread(self._build, connection))
                self._version = version
                if self._open:
                    spawn(self._retire(self._open[-1]))
                self._open.append(stack)
        except Exception as error:
            # Neither Airflow's outage nor a secrets backend's may end a thousand waits.
            if self._client is None:
                raise
            log.warning("Keeping the present client, as its connection could not be read again: %r", error)
        self._fresh_until = monotonic() + _REREAD_SECONDS

    async def _retire(self, stack: AsyncExitStack) -> None:
        await asyncio.sleep(_RETIRE_SECONDS)
        if stack in self._open:
            self._open.remove(stack)
            await stack.aclose()


def _version_of(connection: Any) -> str:
    fields = ("conn_type", "host", "port", "schema", "login", "password", "extra")
    return fingerprint([getattr(connection, field, None) for field in fields])

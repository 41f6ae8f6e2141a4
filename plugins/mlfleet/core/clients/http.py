"""Calls to an HTTP service: one client per connection, paced, with passing errors sorted out."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
from airflow.sdk import Connection

from mlfleet.core.airflow import runtime
from mlfleet.core.clients.cache import ClientHolder
from mlfleet.core.clients.pacing import Pacer
from mlfleet.core.clients.shared import run_sync, shared
from mlfleet.core.errors import FleetError, Throttled, TryAgain, WrongRequest


class NotSent(TryAgain):
    """No connection could be made, so the request had no effect."""


def json_object(response: httpx.Response) -> dict[str, Any] | None:
    """Return None for any other body, such as a proxy's page."""
    with suppress(ValueError):
        return found if isinstance(found := response.json(), dict) else None
    return None


def _is_outage(response: httpx.Response) -> bool:
    return response.status_code >= 500 and response.status_code != httpx.codes.NOT_IMPLEMENTED


def _is_throttle(response: httpx.Response) -> bool:
    return response.status_code == httpx.codes.TOO_MANY_REQUESTS


@dataclass(frozen=True)
class HttpService:
    """One connection of one service.

    :param build: makes the client, with its base URL, credentials and TLS. It runs in a thread.
    :param is_outage: which replies are worth another try; the others are returned for the hook to read.
    """

    name: str
    conn_id: str
    build: Callable[[Connection], httpx.AsyncClient]
    is_outage: Callable[[httpx.Response], bool] = _is_outage
    is_throttle: Callable[[httpx.Response], bool] = _is_throttle

    async def client(self) -> httpx.AsyncClient:
        return await self._holder().client()

    async def request(self, operation: str, method: str, url: str, **options: Any) -> httpx.Response:
        """Send one request. ``operation`` names it in errors, metrics and ``[mlfleet] rate_limits``."""
        call = f"{self.name}.{operation}"
        async with shared(("pacer", self.conn_id, call), partial(Pacer, call)).turn():
            client = await self.client()
            response = await self._send(call, client, method, url, options)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                response = await self._send(call, await self._holder().renewed(client), method, url, options)
            if self.is_throttle(response):
                raise Throttled(f"Connection {self.conn_id!r} is throttling {call}")
        if self.is_outage(response):
            raise TryAgain(f"Connection {self.conn_id!r} answered {call} with HTTP {response.status_code}")
        return response

    def _holder(self) -> ClientHolder[httpx.AsyncClient]:
        look_up = partial(runtime.connection, self.conn_id)
        return shared(("http", self.name, self.conn_id), lambda: ClientHolder(look_up, self.build))

    async def _send(
        self, call: str, client: httpx.AsyncClient, method: str, url: str, options: dict[str, Any]
    ) -> httpx.Response:
        # Errors are named by their type alone: their text can quote a header, and so a token.
        where = f"{call} on connection {self.conn_id!r}"
        if not 0 <= (port := client.base_url.port or 0) < 2**16:  # httpx takes it, and the socket then overflows.
            raise WrongRequest(f"Cannot send {where}: the port {port} does not exist; correct it in the connection")
        try:
            return await client.request(method, url, **options)
        except (httpx.UnsupportedProtocol, httpx.InvalidURL, httpx.LocalProtocolError) as error:
            raise WrongRequest(
                f"Cannot send {where} ({type(error).__name__}); check its host, port and credentials"
            ) from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout) as error:
            if cause := _certificate_error(error):
                raise WrongRequest(
                    f"{where}: the server's certificate is not trusted ({cause.verify_message}); "
                    "name its CA in the connection"
                ) from None
            raise NotSent(f"Could not connect to {_address(client, url)} for {where}: {type(error).__name__}") from None
        except (httpx.RequestError, ssl.SSLError) as error:
            raise TryAgain(f"No reply from {_address(client, url)} to {where}: {type(error).__name__}") from None


def _address(client: httpx.AsyncClient, url: str) -> str:
    target = client.base_url.join(url)
    return f"{target.host}:{target.port or (443 if target.scheme == 'https' else 80)}"


def connection_test(conn_id: str, check: Coroutine[Any, Any, str]) -> tuple[bool, str]:
    """Answer a connection's Test button. Airflow tests a copy under a random id, which tells the user nothing."""
    try:
        return True, run_sync(check)
    except FleetError as error:
        return False, str(error).replace(f" on connection {conn_id!r}", "").replace(f" {conn_id!r}", "")


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error

"""Authorised calls to one of Google's JSON APIs."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import httpx
from airflow.sdk import Connection

from mlfleet.core.clients.http import HttpService, json_object
from mlfleet.core.errors import TryAgain, Unavailable, WrongRequest
from mlfleet.slurm.google import errors

DEFAULT_CONN_ID = "google_cloud_default"

Json = dict[str, Any]
T = TypeVar("T")

_TIMEOUT = httpx.Timeout(60, connect=10)
_LINK_PREFIX = re.compile(r"^https?://[^/]+/(?:compute/)?[a-z0-9]+/")
_SCOPE = re.compile(r"(?:zones|regions)/([a-z]+-[a-z]+[0-9]+)(?:-[a-z0-9]+)?")


def path_of(link: str) -> str:
    """Cut a self link down to ``projects/...``, so that following it cannot leave the connection's endpoint."""
    return _LINK_PREFIX.sub("", link)


def template_path(link: str, project: str) -> str:
    """Complete an instance template's name, path or self link."""
    path = path_of(link)
    path = path if "/" in path else f"global/instanceTemplates/{path}"
    return path if path.startswith("projects/") else f"projects/{project}/{path}"


async def unless_gone(parse: Callable[[Json], T], call: Awaitable[Json]) -> T | None:
    with suppress(errors.NotFound):
        return parse(await call)
    return None


@dataclass(frozen=True)
class GoogleApi:
    name: Literal["compute", "tpu", "storage"]
    conn_id: str

    async def send(
        self, operation: str, method: str, path: str, body: Json | None = None, **query: Any
    ) -> httpx.Response:
        service = HttpService(
            self.name, self.conn_id, partial(_client, self.name), errors.is_outage, errors.is_throttle
        )
        params = {key: value for key, value in query.items() if value is not None}
        response = await service.request(operation, method, path, json=body, params=params)
        if not response.is_success:
            raise errors.refusal(f"{self.name}.{operation}", self.conn_id, response)
        return response

    async def call(self, operation: str, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        if (reply := json_object(await self.send(operation, method, path, body, **query))) is None:
            raise TryAgain(f"Connection {self.conn_id!r} answered {self.name}.{operation} with no JSON")
        return reply

    async def items(self, operation: str, method: str, path: str, key: str = "items", **query: Any) -> list[Json]:
        return [each async for page in self.pages(operation, method, path, **query) for each in page.get(key, ())]

    async def pages(
        self, operation: str, method: str, path: str, regions: Collection[str] = (), **query: Any
    ) -> AsyncIterator[Json]:
        """Yield every page of a listing. One that leaves out a zone or region raises ``TryAgain``.

        :param regions: the only ones that may not be left out. By default none may.
        """
        token = None
        while True:
            page = await self.call(operation, method, path, pageToken=token, **query)
            unreachable = page.get("unreachables") or page.get("unreachable") or ()
            if missing := [scope for scope in unreachable if not _lies_outside(scope, regions)]:
                raise TryAgain(f"{self.name}.{operation} is incomplete: it could not reach {', '.join(missing)}")
            yield page
            if not (token := page.get("nextPageToken")):
                return


def _lies_outside(scope: str, regions: Collection[str]) -> bool:
    match = _SCOPE.fullmatch(scope)
    return bool(regions and match and match[1] not in regions)


class _Credentials(httpx.Auth):
    def __init__(self, conn_id: str, credentials: Any) -> None:
        self._conn_id = conn_id
        self._credentials = credentials
        self._refreshing = asyncio.Lock()

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        async with self._refreshing:
            if not self._credentials.valid:
                await asyncio.to_thread(self._refresh)
        headers: dict[str, str] = {}
        self._credentials.apply(headers)
        request.headers.update(headers)
        yield request

    def _refresh(self) -> None:
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.auth.transport.requests import Request

        try:
            self._credentials.refresh(Request())
        except GoogleAuthError as error:
            # Named by its type alone: the text can quote the token endpoint's reply.
            problem = f"Connection {self._conn_id!r} got no access token ({type(error).__name__})"
            if isinstance(error, TransportError) or error.retryable:
                raise TryAgain(problem) from None
            raise Unavailable(f"{problem}; check its key") from None


def _client(api: str, connection: Connection) -> httpx.AsyncClient:
    extras = connection.extra_dejson
    endpoint = str(extras.get(f"{api}_endpoint") or f"https://{api}.googleapis.com").strip().rstrip("/")
    # Placement distance, maintenance intervals and calendar reservations exist only in beta.
    version = extras.get("compute_api_version") or "beta"
    if not re.fullmatch(r"https?://[^/\s]+", endpoint) or version not in ("beta", "v1"):
        raise WrongRequest(
            f"Connection {connection.conn_id!r}: write {api}_endpoint like https://{api}.googleapis.com, "
            "and compute_api_version as beta or v1"
        )
    roots = {"compute": f"compute/{version}", "tpu": "v2", "storage": "storage/v1"}
    return httpx.AsyncClient(
        base_url=f"{endpoint}/{roots[api]}/",
        auth=_Credentials(connection.conn_id, _credentials_of(connection)),
        timeout=_TIMEOUT,
        verify=endpoint.startswith("https"),  # Loading the certificates takes a tenth of a second.
    )


def _credentials_of(connection: Connection) -> Any:
    from airflow.providers.google.common.hooks.base_google import GoogleBaseHook

    class Hook(GoogleBaseHook):
        @classmethod
        def get_connection(cls, conn_id: str) -> Connection:
            return connection  # This thread must not talk to Airflow.

    try:
        return Hook(gcp_conn_id=connection.conn_id).get_credentials()
    except Exception as error:
        raise Unavailable(
            f"Connection {connection.conn_id!r} gives no Google credentials ({type(error).__name__}); check its key"
        ) from None

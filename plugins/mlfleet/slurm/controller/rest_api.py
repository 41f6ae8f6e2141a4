"""Calls to slurmrestd, with a JWT, in the newest API version that both sides know."""

from __future__ import annotations

import ssl
from typing import Any

import httpx
from airflow.sdk import Connection

from mlfleet.core.clients.http import HttpService, json_object
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.slurm.controller import replies
from mlfleet.slurm.controller.protocol import Unsupported
from mlfleet.slurm.controller.settings import ConnectionSettings

DEFAULT_PORT = 6820

#: The version that we test comes first. Each release of Slurm serves three or four.
_VERSIONS = tuple(f"v0.0.{number}" for number in (42, 43, 44, 45, 41, 40, 39, 38))
_DENIED = (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN, httpx.codes.NETWORK_AUTHENTICATION_REQUIRED)
_NO_SUCH_CALL = (httpx.codes.NOT_FOUND, httpx.codes.METHOD_NOT_ALLOWED)


def is_slurms(response: httpx.Response) -> bool:
    return "json" in response.headers.get("content-type", "")


def _is_outage(response: httpx.Response) -> bool:
    # slurmrestd answers a refused change with 500 too, so its own errors are read before they are judged.
    return response.is_server_error and response.status_code not in _DENIED and not is_slurms(response)


def _client(connection: Connection) -> httpx.AsyncClient:
    origin = f"Connection {connection.conn_id!r}"
    host, token = (connection.host or "").strip(), (connection.password or "").strip().removeprefix("SLURM_JWT=")
    if not host or not token:
        raise WrongRequest(f"{origin}: give slurmrestd's host, and a token from 'scontrol token' as the password")
    ca_file = ConnectionSettings.of(connection).ca_file
    headers = {"X-SLURM-USER-TOKEN": token, "Accept": "application/json"}
    if connection.login:
        headers["X-SLURM-USER-NAME"] = connection.login.strip()
    try:
        url = httpx.URL(host if "://" in host else f"{connection.schema or 'http'}://{host}")
        url = url.copy_with(port=url.port or connection.port or (None if "://" in host else DEFAULT_PORT))
        verify = ssl.create_default_context(cafile=ca_file) if ca_file else url.scheme == "https"
        return httpx.AsyncClient(base_url=url, headers=headers, verify=verify, timeout=httpx.Timeout(120, connect=10))
    except OSError as error:
        raise WrongRequest(f"{origin}: ca_file: cannot load {ca_file}: {error}") from None
    except (httpx.InvalidURL, UnicodeError) as error:
        raise WrongRequest(f"{origin}: check its host, login and token ({type(error).__name__})") from None


class RestApi:
    def __init__(self, conn_id: str, settings: ConnectionSettings, login: str) -> None:
        self.settings, self.login = settings, login
        self.where = f"slurmrestd on connection {conn_id!r}"
        self._http = HttpService("slurm", conn_id, _client, is_outage=_is_outage)
        self._offered = (settings.api_version,) if settings.api_version else _VERSIONS
        self._version: str | None = None
        #: The cluster's name, once the version is known. Empty before Slurm 23.11.
        self.cluster = ""

    async def call(self, operation: str, method: str, path: str, **options: Any) -> bytes:
        response = await self.exchange(operation, method, path, **options)
        if not response.is_success:
            replies.document(response.content, f"{self.where} answered HTTP {response.status_code}")
            raise TryAgain(f"{self.where} answered HTTP {response.status_code}")
        return response.content

    async def exchange(self, operation: str, method: str, path: str, **options: Any) -> httpx.Response:
        """Make a call, and leave Slurm's own errors for the caller to read."""
        version = await self.version()
        response = await self.send(operation, method, f"/slurm/{version}/{path}", **options)
        if response.status_code in _NO_SUCH_CALL and not is_slurms(response):
            if await self._negotiate() == version:
                raise Unsupported(f"{self.where} has no call {method} {path}; use the transport local or ssh")
            raise TryAgain(f"{self.where} no longer serves the API {version}; Slurm has been upgraded")
        return response

    async def version(self) -> str:
        return self._version or await self._negotiate()

    async def _negotiate(self) -> str:
        for version in self._offered:
            response = await self.send("Ping", "GET", f"/slurm/{version}/ping")
            if is_slurms(response) and response.status_code != httpx.codes.NOT_FOUND:
                meta = (json_object(response) or {}).get("meta") or {}
                self._version, self.cluster = version, (meta.get("slurm") or {}).get("cluster") or ""
                return version
        raise WrongRequest(
            f"{self.where} serves none of the API versions {', '.join(sorted(self._offered))}; "
            "check the connection's host, port and api_version"
        )

    async def send(self, operation: str, method: str, url: str, **options: Any) -> httpx.Response:
        response = await self._http.request(operation, method, url, **options)
        if response.status_code in _DENIED:
            raise WrongRequest(
                f"{self.where} refused the token (HTTP {response.status_code}); it may have expired. "
                "Make another with 'scontrol token' and store it as the password"
            )
        return response

"""From an ``aistore`` connection to an HTTP client."""

from __future__ import annotations

import ssl
from typing import Any

import httpx
from airflow.sdk import Connection

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import flag

_TIMEOUT = httpx.Timeout(30, connect=10)


def build_client(connection: Connection) -> httpx.AsyncClient:
    where = f"Connection {connection.conn_id!r}"
    extra = {key: value for key, value in connection.extra_dejson.items() if value not in (None, "")}
    certificates = bool(extra.keys() & {"ca_cert", "client_cert"})
    url = _base_url(connection, "https" if certificates else "http", where)
    if certificates and url.scheme == "http":
        raise WrongRequest(f"{where}: it names certificates but uses http; make it https, or remove them")
    token = (connection.password or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise WrongRequest(f"{where}: password holds characters that no token has; paste the token again")
    return httpx.AsyncClient(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        # Loading the system's certificates is the slow part of making a client, and plain http needs none.
        verify=_tls(extra, where) if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        timeout=_TIMEOUT,
    )


def _base_url(connection: Connection, default_scheme: str, where: str) -> httpx.URL:
    host = (connection.host or "").strip()
    scheme = (connection.schema or "").strip() or default_scheme
    try:
        url = httpx.URL(host if "://" in host else f"{scheme}://{host}")
        if connection.port and url.port is None:
            url = url.copy_with(port=int(connection.port))
        if url.host and url.scheme in ("http", "https") and not url.userinfo and 0 < (url.port or 1) < 65536:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise WrongRequest(
        f"{where}: set host to a proxy's name or URL, such as https://ais.example.com:51080, "
        "schema to http or https, and password to the token"
    )


def _tls(extra: dict[str, Any], where: str) -> ssl.SSLContext:
    field = "ca_cert"
    try:
        authority = str(extra.get("ca_cert", "")).strip()
        source: dict[str, Any] = {"cadata" if "-----BEGIN" in authority else "cafile": authority or None}
        context = ssl.create_default_context(**source)
        field = "client_cert or client_key"
        if extra.keys() & {"client_cert", "client_key"}:
            # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(extra.get("client_cert", ""), extra.get("client_key"), password="")
    except (OSError, TypeError, ValueError) as error:
        raise WrongRequest(
            f"{where}: cannot load {field} ({type(error).__name__}); give the path of an unencrypted PEM file "
            "that every worker and triggerer can read"
        ) from None
    if flag(f"{where}: skip_verify", extra.get("skip_verify", False)):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context

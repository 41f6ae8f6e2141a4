"""The SDK behind ``Aws.call``."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.credentials import AioRefreshableCredentials
from aiobotocore.session import get_session
from botocore import UNSIGNED, exceptions, xform_name

from mlfleet.core.aws.errors import AwsOutage, AwsRefusal
from mlfleet.core.aws.models import loader_with
from mlfleet.core.clients.cache import ClientHolder
from mlfleet.core.clients.shared import import_aside
from mlfleet.core.clock import monotonic
from mlfleet.core.errors import FleetError, Throttled, TryAgain, Unavailable, WrongRequest

_THROTTLED = {
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "SlowDown",
}
_PASSING = {"RequestTimeout", "RequestTimeoutException", "ServiceUnavailable", "InternalFailure"}
_STALE_CREDENTIALS = {
    "AuthFailure",
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "RequestExpired",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
}
_NO_REPLY = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    aiohttp.ClientError,
    TimeoutError,
)
#: Credentials that stay refused must not cost a new client for every call.
_RENEW_AT_MOST_EVERY = 10.0
_DEFAULTS = {"connect_timeout": 10, "read_timeout": 60, "max_pool_connections": 20}
# The SDK must not resend behind our back: the loop looks first, and the pacer has to see each throttle.
_NO_RETRIES = {"retries": {"total_max_attempts": 1}}

# At the debug level the SDK logs requests and replies whole, with a job's environment or an agent's secret in them.
_sending = ContextVar("sending", default=False)
for _logger in (
    "botocore.endpoint",
    "botocore.parsers",
    "botocore.auth",
    "aiobotocore.endpoint",
    "aiobotocore.parsers",
):
    logging.getLogger(_logger).addFilter(lambda record: record.levelno > logging.DEBUG or not _sending.get())


@dataclass
class AwsClient:
    """One service of one account."""

    service: str
    conn_id: str | None
    region_name: str | None
    verify: bool | str | None
    botocore_config: dict[str, Any] | None
    #: Without the connection, the SDK's own credentials apply.
    may_be_absent: bool

    def __post_init__(self) -> None:
        self._holder: ClientHolder[Any] = ClientHolder(self._look_up, self._build)
        self._renewed_at = -math.inf

    async def opened(self) -> Any:
        try:
            return await self._holder.client()
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            raise _translate(self.service, error) from None

    async def send(self, operation: str, params: Mapping[str, Any]) -> dict[str, Any]:
        sending = _sending.set(True)
        try:
            return await self._send(xform_name(operation), params)
        except (exceptions.ClientError, exceptions.BotoCoreError, *_NO_REPLY) as error:
            raise _translate(f"{self.service}.{operation}", error) from None
        finally:
            _sending.reset(sending)

    async def aclose(self) -> None:
        await self._holder.aclose()

    async def _send(self, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        client = await self._holder.client()
        try:
            reply: dict[str, Any] = await getattr(client, method)(**params)
        except exceptions.ClientError as error:
            stale = error.response.get("Error", {}).get("Code") in _STALE_CREDENTIALS
            if not stale or (renewed := await self._renewed(client)) is client:
                raise
            if hasattr(params.get("Body"), "seek"):
                # The refused call has read the body to its end, so a repeat would upload an empty object.
                params["Body"].seek(0)
            reply = await getattr(renewed, method)(**params)
        if hasattr(reply.get("Body"), "read"):
            async with reply["Body"] as body:
                reply["Body"] = await body.read()
        return reply

    async def _renewed(self, refused: Any) -> Any:
        if monotonic() < self._renewed_at + _RENEW_AT_MOST_EVERY:
            return await self._holder.client()
        self._renewed_at = monotonic()
        return await self._holder.renewed(refused)

    async def _look_up(self) -> Any:
        if self.conn_id is None:
            return None
        runtime = await import_aside("mlfleet.core.airflow.runtime")
        try:
            connection = await runtime.connection(self.conn_id)
        except WrongRequest:
            # As in the Amazon provider, only the default connection may be absent. A mistyped name, or an outage of
            # Airflow, must not fall back on this machine's own account.
            if not self.may_be_absent:
                raise
            return None
        self.may_be_absent = False
        return connection

    def _build(self, connection: Any) -> Any:
        region, verify, options, endpoint = self.region_name, self.verify, self.botocore_config or {}, None
        if connection is None:
            session = get_session()
        else:
            from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
            from airflow.providers.amazon.aws.utils.connection_wrapper import AwsConnectionWrapper

            hook = AwsBaseHook(aws_conn_id=self.conn_id, client_type=self.service)
            hook.conn_config = AwsConnectionWrapper(connection, region_name=region, verify=verify)
            session = hook.get_session(region_name=hook.region_name, deferrable=True)
            endpoint = hook.conn_config.get_service_endpoint_url(self.service)
            region, verify = hook.region_name, hook.verify
            options = options or dict(getattr(hook.conn_config.botocore_config, "_user_provided_options", {}))
        # Read here, in a thread, so that the client which is then made on the event loop has no JSON to parse.
        session.register_component("data_loader", loader_with(self.service))
        config = AioConfig(**_DEFAULTS | options | _NO_RETRIES)
        return _open(session, self.service, config, region_name=region, endpoint_url=endpoint, verify=verify)


@asynccontextmanager
async def _open(session: Any, service: str, config: Any, **options: Any) -> AsyncIterator[Any]:
    if config.signature_version is not UNSIGNED:
        # The SDK looks only once, so a client made without credentials would never have any.
        if (credentials := await session.get_credentials()) is None:
            raise exceptions.NoCredentialsError
        if isinstance(credentials, AioRefreshableCredentials):
            _refresh_gently(credentials)
    async with session.create_client(service, config=config, **options) as client:
        yield client


def _refresh_gently(credentials: Any) -> None:
    """The SDK refreshes in the last 15 minutes, which for a 900 s role is at every call. It has no setting for that.

    And the Amazon provider's refresh is a blocking call, which the SDK would make on the event loop.
    """
    fetch = credentials._refresh_using

    async def fetch_in_thread() -> Any:
        fetched = await asyncio.to_thread(fetch)
        return await fetched if inspect.isawaitable(fetched) else fetched

    credentials._refresh_using = fetch_in_thread
    credentials._advisory_refresh_timeout, credentials._mandatory_refresh_timeout = 300, 120


def preload() -> None:
    """Load what the first call of nearly every task would."""
    import airflow.providers.amazon.aws.hooks.base_aws  # noqa: F401

    loader_with("s3", "sagemaker", "logs")


def _translate(call: str, error: BaseException) -> FleetError:
    if isinstance(error, exceptions.ClientError):
        code = str(error.response.get("Error", {}).get("Code", ""))
        text = str(error.response.get("Error", {}).get("Message", ""))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code in _THROTTLED or status == 429:
            return Throttled(f"AWS is throttling {call}")
        if status >= 500 or code in _PASSING:
            return AwsOutage(call, code, text)
        return AwsRefusal(call, code, text, status)
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return WrongRequest(f"{call}: the endpoint's certificate is not trusted; set the connection's verify")
    if isinstance(error, _NO_REPLY):
        return TryAgain(f"No reply from AWS to {call}: {type(error).__name__}")
    if isinstance(error, exceptions.NoCredentialsError):
        return Unavailable(f"Cannot send {call}: no AWS credentials were found; put them in the connection")
    return WrongRequest(f"Cannot send {call}: {error}")

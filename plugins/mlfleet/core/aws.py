"""Calls to AWS: one client per connection, region and service, paced, with errors sorted by reaction."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore import exceptions, xform_name
from botocore.config import Config
from pydantic import BaseModel, ConfigDict

from mlfleet.core.channel import Channel
from mlfleet.core.errors import FleetError, Throttled, TryAgain, WrongRequest
from mlfleet.core.pacing import Pacer
from mlfleet.core.shared import import_aside, shared

DEFAULT_CONN_ID = "aws_default"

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
    "RequestExpired",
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
_DEFAULTS = {"connect_timeout": 10, "read_timeout": 60, "max_pool_connections": 20}
# The SDK must not resend behind our back: the loop looks first, and the pacer has to see each throttle.
_NO_RETRIES = {"retries": {"total_max_attempts": 1}}


class AwsRefusal(WrongRequest):
    """AWS answered with a 3xx or 4xx. Hooks pick out the codes that mean something else, such as absence."""

    def __init__(self, call: str, code: str, text: str, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"AWS refused {call}: {code}: {text}")
        self.code = code
        self.text = text
        self.status = status
        self.headers = headers


class AwsOutage(TryAgain):
    """AWS answered with a 5xx. EC2 reports a stockout this way, so the code is kept."""

    def __init__(self, call: str, code: str, text: str) -> None:
        super().__init__(f"AWS could not serve {call}: {code}: {text}")
        self.code = code
        self.text = text


class Aws(BaseModel):
    """An account and region. With no ``conn_id`` the SDK's own credentials apply and Airflow is not needed."""

    model_config = ConfigDict(frozen=True)

    conn_id: str | None = DEFAULT_CONN_ID
    region_name: str | None = None
    verify: bool | str | None = None
    botocore_config: dict[str, Any] | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        """What must be equal for two tasks to share a client or a listing."""
        return self.conn_id, self.region_name, self.verify, repr(self.botocore_config)

    async def call(
        self, service: str, operation: str, params: Mapping[str, Any], *, rate: float | None = None
    ) -> dict[str, Any]:
        """Send one request, such as ``("s3", "GetObject", {...})``. A streamed ``Body`` comes back as bytes.

        :param rate: the documented calls a second, if AWS has such a limit.
        """
        call = f"{service}.{operation}"
        pacer = shared(("pacer", self.conn_id, self.region_name, call), partial(Pacer, call, rate))
        async with pacer.turn():
            try:
                return await self._send(self._channel(service), xform_name(operation), params)
            except (exceptions.ClientError, exceptions.BotoCoreError, *_NO_REPLY) as error:
                raise _translate(call, error) from None

    async def client(self, service: str) -> Any:
        """Return the shared client, for its ``meta`` or for presigning. Send requests through ``call``."""
        try:
            return await self._channel(service).client()
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            raise _translate(service, error) from None

    def _channel(self, service: str) -> Channel[Any]:
        return shared(("aws", self.key, service), lambda: Channel(self._look_up, partial(self._build, service)))

    async def _send(self, channel: Channel[Any], method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        client = await channel.client()
        try:
            reply: dict[str, Any] = await getattr(client, method)(**params)
        except exceptions.ClientError as error:
            if error.response.get("Error", {}).get("Code") not in _STALE_CREDENTIALS:
                raise
            reply = await getattr(await channel.renewed(client), method)(**params)
        if hasattr(reply.get("Body"), "read"):
            async with reply["Body"] as body:
                reply["Body"] = await body.read()
        return reply

    async def _look_up(self) -> Any:
        if self.conn_id is None:
            return None
        from mlfleet.core import runtime

        await import_aside("airflow.providers.amazon.aws.hooks.base_aws")
        try:
            return await runtime.connection(self.conn_id)
        except WrongRequest:
            # As in the Amazon provider, the default may be absent. A mistyped name must not mean "whichever
            # account this machine is in".
            if self.conn_id != DEFAULT_CONN_ID or self.conn_id in _found:
                raise
            return None

    def _build(self, service: str, connection: Any) -> Any:
        options = _DEFAULTS | (self.botocore_config or {}) | _NO_RETRIES
        if connection is None:
            session, endpoint, verify = get_session(), None, self.verify
            region = self.region_name
        else:
            from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
            from airflow.providers.amazon.aws.utils.connection_wrapper import AwsConnectionWrapper

            _found.add(connection.conn_id)
            hook = AwsBaseHook(aws_conn_id=self.conn_id, client_type=service)
            hook.conn_config = AwsConnectionWrapper(connection, region_name=self.region_name, verify=self.verify)
            session = hook.get_session(region_name=hook.region_name, deferrable=True)
            endpoint = hook.conn_config.get_service_endpoint_url(service)
            region, verify = hook.region_name, hook.verify
            options = _DEFAULTS | (self.botocore_config or _options_of(hook.conn_config.botocore_config))
            options |= _NO_RETRIES
        _load_models(session, service)
        return session.create_client(
            service, region_name=region, endpoint_url=endpoint, verify=verify, config=AioConfig(**options)
        )


#: Connections that this process has seen. If one goes missing, Airflow is more likely away than edited.
_found: set[str] = set()


def _options_of(config: Config | None) -> dict[str, Any]:
    return dict(getattr(config, "_user_provided_options", {}))


def _load_models(session: Any, service: str) -> None:
    # The loader caches, so the client that is then made on the event loop has no megabytes of JSON to parse.
    loader = session.get_component("data_loader")
    loader.load_data_with_path("endpoints")
    for kind in ("service-2", "endpoint-rule-set-1"):
        loader.load_service_model(service, kind, api_version=None)


def _translate(call: str, error: BaseException) -> FleetError:
    if isinstance(error, exceptions.ClientError):
        code = str(error.response.get("Error", {}).get("Code", ""))
        text = str(error.response.get("Error", {}).get("Message", ""))
        metadata = error.response.get("ResponseMetadata", {})
        status = metadata.get("HTTPStatusCode", 0)
        if code in _THROTTLED or status == 429:
            return Throttled(f"AWS is throttling {call}")
        if status >= 500 or code in _PASSING:
            return AwsOutage(call, code, text)
        return AwsRefusal(call, code, text, status, metadata.get("HTTPHeaders", {}))
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return WrongRequest(f"{call}: the endpoint's certificate is not trusted; set the connection's verify")
    if isinstance(error, _NO_REPLY):
        return TryAgain(f"No reply from AWS to {call}: {type(error).__name__}")
    return WrongRequest(f"Cannot send {call}: {error}")

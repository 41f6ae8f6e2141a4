"""Calls to AWS: one client per connection, region and service, paced, with errors sorted by reaction."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from mlfleet.core.aws.errors import AwsOutage, AwsRefusal
from mlfleet.core.clients.pacing import Pacer
from mlfleet.core.clients.shared import import_aside, shared
from mlfleet.core.frozen import Frozen

if TYPE_CHECKING:
    from mlfleet.core.aws.client import AwsClient

__all__ = ["DEFAULT_CONN_ID", "Aws", "AwsOutage", "AwsRefusal"]

DEFAULT_CONN_ID = "aws_default"

#: A reply's key that leads to the next page, and the parameter that takes it.
_PAGE_TOKENS = {
    "s3": ("NextContinuationToken", "ContinuationToken"),
    **dict.fromkeys(("logs", "ecr"), ("nextToken", "nextToken")),
}


class Aws(Frozen):
    """An account and region. With no ``conn_id`` the SDK's own credentials apply and Airflow is not needed."""

    conn_id: str | None = DEFAULT_CONN_ID
    region_name: str | None = None
    verify: bool | str | None = None
    botocore_config: dict[str, Any] | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        """What must be equal for two tasks to share a client or a listing."""
        return self.conn_id, self.region_name, self.verify, repr(self.botocore_config)

    async def call(
        self, service: str, operation: str, params: Mapping[str, Any], *, rate: float | None = None, excused: str = ""
    ) -> dict[str, Any]:
        """Send one request, such as ``("s3", "GetObject", {...})``. A streamed ``Body`` comes back as bytes.

        :param rate: the documented calls a second, if AWS has such a limit.
        :param excused: the code of a refusal, such as ``NoSuchKey``, that counts as an empty reply.
        """
        client, call = await self._client(service), f"{service}.{operation}"
        async with shared(("pacer", self.conn_id, self.region_name, call), partial(Pacer, call, rate)).turn():
            try:
                return await client.send(operation, params)
            except AwsRefusal as refusal:
                if excused and refusal.code == excused:
                    return {}
                raise

    async def pages(
        self, service: str, operation: str, params: Mapping[str, Any], **options: Any
    ) -> AsyncGenerator[dict[str, Any]]:
        """Yield each reply of a listing. The SDK's paginators would bypass the pacer."""
        token, parameter = _PAGE_TOKENS.get(service, ("NextToken", "NextToken"))
        yield (page := await self.call(service, operation, params, **options))
        while page.get(token) or page.get("IsTruncated"):
            yield (page := await self.call(service, operation, {**params, parameter: page[token]}, **options))

    async def client(self, service: str) -> Any:
        """Return the SDK's shared client, for its ``meta`` or for presigning. Send requests through ``call``."""
        return await (await self._client(service)).opened()

    async def _client(self, service: str) -> AwsClient:
        # Imported late: the SDK would triple the time that a DAG file takes to parse.
        module = await import_aside("mlfleet.core.aws.client")
        make = partial(module.AwsClient, service, **dict(self), may_be_absent=self.conn_id == DEFAULT_CONN_ID)
        return cast("AwsClient", shared(("aws", self.key, service), make))

"""The few S3 calls that a pool is made of."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TryAgain, WrongRequest

MAX_DELETES = 1000
_PROBE_KEY = "mlfleet/probe.json"


class Conflict(TryAgain):
    """A conditional write lost to another writer, and had no effect."""


@dataclass(frozen=True)
class Stored:
    body: bytes
    etag: str
    #: The store's clock when it answered.
    now: datetime


@dataclass(frozen=True)
class Listed:
    key: str
    size: int
    etag: str
    modified_at: datetime


class Bucket:
    def __init__(self, aws: Aws, name: str) -> None:
        self.aws = aws
        self.name = name
        self._conditions_hold = False

    def uri(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    async def get(self, key: str, *, at_most: int | None = None) -> Stored | None:
        part = {"Range": f"bytes=0-{at_most - 1}"} if at_most else {}
        if not (reply := await self._call("GetObject", excused="NoSuchKey", Key=key, **part)):
            return None
        date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        return Stored(reply["Body"], reply["ETag"], parsedate_to_datetime(date).astimezone(UTC) if date else utcnow())

    async def put(self, key: str, body: Any, **condition: str) -> str:
        """Write bytes or a JSON value, and return the new ETag. ``IfMatch`` or ``IfNoneMatch`` may be given."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            reply = await self._call("PutObject", Key=key, Body=data, ContentType="application/json", **condition)
        except AwsRefusal as refusal:
            if refusal.status in (409, 412) or refusal.code == "NoSuchKey":
                raise Conflict(f"Another writer changed {self.uri(key)} first") from None
            raise
        return str(reply["ETag"])

    async def delete(self, key: str) -> None:
        await self._call("DeleteObject", Key=key)

    async def delete_many(self, keys: Sequence[str]) -> dict[str, str]:
        """Delete up to ``MAX_DELETES`` keys in one request. Return the error code of each that was refused."""
        reply = await self._call("DeleteObjects", Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True})
        return {each["Key"]: each["Code"] for each in reply.get("Errors", [])}

    async def list(self, prefix: str) -> list[Listed]:
        with self._naming_absence():
            pages = self.aws.pages("s3", "ListObjectsV2", {"Bucket": self.name, "Prefix": prefix})
            found = [each async for page in pages for each in page.get("Contents", [])]
        return [Listed(each["Key"], each["Size"], each["ETag"], each["LastModified"].astimezone(UTC)) for each in found]

    async def require_conditional_writes(self) -> None:
        """Refuse a store that accepts a write whose condition is false. It would admit without limit."""
        if self._conditions_hold:
            return
        # The first write rightly succeeds if the key is new.
        ignored = await self._accepts(IfNoneMatch="*") and await self._accepts(IfNoneMatch="*")
        if ignored or await self._accepts(IfMatch=f'"{"0" * 32}"'):
            raise WrongRequest(
                f"The store behind s3://{self.name} ignores conditional writes (If-Match, If-None-Match), "
                "so it cannot hold a pool; use S3 or a store that honours them"
            )
        self._conditions_hold = True

    async def _accepts(self, **condition: str) -> bool:
        try:
            await self.put(_PROBE_KEY, {"format": 1}, **condition)
        except Conflict:
            return False
        return True

    async def _call(self, operation: str, excused: str = "", **params: Any) -> dict[str, Any]:
        with self._naming_absence():
            return await self.aws.call("s3", operation, {"Bucket": self.name, **params}, excused=excused)

    @contextmanager
    def _naming_absence(self) -> Iterator[None]:
        try:
            yield
        except AwsRefusal as refusal:
            if refusal.code == "NoSuchBucket":
                raise WrongRequest(f"bucket: there is no bucket {self.name!r}; create it or name another") from None
            raise

"""Read a CloudWatch log group."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from mlfleet.core.aws.account import Aws

MAX_CHARACTERS = 2**20
_MAX_PAGES = 20
#: CloudWatch allows each of the two calls 10 a second in its smaller regions.
_RATE = 10.0
#: A group appears only with its account's first line.
_ABSENT = "ResourceNotFoundException"


@dataclass(frozen=True)
class LogGroup:
    aws: Aws
    name: str

    async def streams(self, prefix: str) -> list[str]:
        query = {"logGroupName": self.name} | ({"logStreamNamePrefix": prefix} if prefix else {})
        pages = self.aws.pages("logs", "DescribeLogStreams", query, rate=_RATE, excused=_ABSENT)
        return [each["logStreamName"] async for page in pages for each in page.get("logStreams", ())]

    async def page(self, stream: str, token: str | None, *, excused: str = _ABSENT, **query: Any) -> dict[str, Any]:
        """An empty page is not the end of a stream. The same token again is."""
        query |= {"logGroupName": self.name, "logStreamName": stream} | ({"nextToken": token} if token else {})
        return await self.aws.call("logs", "GetLogEvents", query, rate=_RATE, excused=excused)

    async def backwards(self, stream: str) -> AsyncIterator[list[dict[str, Any]]]:
        """Yield a stream's events in pages, the last page first."""
        token = None
        while True:
            page = await self.page(stream, token, excused="", startFromHead=False)
            yield page["events"]
            if page.get("nextBackwardToken") in (None, token):
                return
            token = page["nextBackwardToken"]

    async def tail(self, stream: str, separator: str = "\n") -> str:
        """Return the end of a stream, which is where a failure shows."""
        messages, pages = list[str](), 0
        async for events in self.backwards(stream):
            messages[:0] = [event["message"] for event in events]
            if (pages := pages + 1) == _MAX_PAGES or sum(map(len, messages)) >= MAX_CHARACTERS:
                break
        return separator.join(messages)[-MAX_CHARACTERS:]

"""Read a CloudWatch log group."""

from __future__ import annotations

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

    async def tail(self, stream: str, separator: str = "\n") -> str:
        """Return the end of a stream, which is where a failure shows."""
        messages, token = list[str](), None
        for _ in range(_MAX_PAGES):
            page = await self.page(stream, token, excused="", startFromHead=False)
            messages[:0] = [event["message"] for event in page["events"]]
            if page.get("nextBackwardToken") in (None, token) or sum(map(len, messages)) >= MAX_CHARACTERS:
                break
            token = page["nextBackwardToken"]
        return separator.join(messages)[-MAX_CHARACTERS:]

"""The keys of the established format, which old requesters and executors read and write.

Readers take the status and count from the key. A new key is always written before an old one is deleted.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from mlfleet.pool.dlc.requests import request_key
from mlfleet.pool.model import PoolRef, QueueEntry, Reason, Status
from mlfleet.pool.store.bucket import Bucket, Conflict

POOLS = "resource_pool/"
DEAD_LETTERS = "dead_letter_queue/"
DUPLICATES = "duplicate_pr_requests/"

_STATUS_KEY = re.compile(rf"([^#/]+)#([0-9]{{1,6}})-({'|'.join(Status)})\.json")


@dataclass(frozen=True)
class StatusKey:
    key: str
    name: str
    instances: int
    status: Status
    modified_at: datetime


def furthest(keys: Iterable[StatusKey]) -> StatusKey | None:
    """Return the key that tells a ticket's true status, when a crash has left several."""
    return max(keys, key=lambda each: (each.status.rank, each.modified_at), default=None)


class Mirror:
    def __init__(self, bucket: Bucket, ref: PoolRef) -> None:
        self._bucket = bucket
        self._instance_type = ref.instance_type
        self._prefix = f"{POOLS}{ref.pool}/"

    async def keys(self, name: str | None = None) -> list[StatusKey]:
        """Return the status keys of one ticket, or of the whole pool."""
        # The "#" keeps job-1 from matching job-10.
        listing = await self._bucket.list(self._prefix + (f"{name}#" if name else ""))
        return [
            StatusKey(each.key, match[1], int(match[2]), Status(match[3]), each.modified_at)
            for each in listing
            if (match := _STATUS_KEY.fullmatch(each.key.removeprefix(self._prefix)))
        ]

    async def show_granted(self, entry: QueueEntry) -> None:
        """Write ``preparing`` for a ticket that is known to have no status yet, which saves a listing."""
        await self._put(entry, Status.PREPARING)
        await self._bucket.delete(request_key(entry.name))

    async def show_running(self, entry: QueueEntry) -> None:
        """Write ``running`` for a ticket that the ledger has just shown to be held."""
        await self._put(entry, Status.RUNNING)
        await self._bucket.delete(self._key(entry, Status.PREPARING))

    async def advance(
        self,
        entry: QueueEntry,
        status: Status,
        *,
        keys: list[StatusKey] | None = None,
        logs: Mapping[str, str] | None = None,
        executor_arn: str | None = None,
        reason: Reason | None = None,
    ) -> Status:
        """Move a ticket on to ``status``, never back or out of a final one, and return the status that it has.

        :param reason: why it was taken away from its run, for ``why_cut_short``.
        """
        keys = await self.keys(entry.name) if keys is None else keys
        current = furthest(keys)
        moves_on = current is None or (not current.status.final and status.rank > current.status.rank)
        names_executor = current and status is current.status and executor_arn and not status.final
        if current is None or moves_on or names_executor:
            kept = await self._put(entry, status, logs, executor_arn, reason)
        else:
            kept, status = current.key, current.status
            if logs and any(logs.values()):
                await self._add_logs(kept, logs, executor_arn)
        for stale in keys:
            if stale.key != kept:
                await self._bucket.delete(stale.key)
        return status

    async def write_dead_letter(self, name: str, reason: Reason) -> None:
        """Copy a request to the dead letters. If the request has gone, so has the need."""
        if request := await self._bucket.get(request_key(name)):
            folder = DUPLICATES if reason is Reason.DUPLICATE else DEAD_LETTERS
            await self._bucket.put(f"{folder}{name}-{reason}.json", request.body)

    async def fate(self, name: str) -> Status | str | None:
        """Return the reason of a ticket's dead letter or else its status, looking in the order old readers do."""
        for folder in (DEAD_LETTERS, DUPLICATES):
            for letter in await self._bucket.list(f"{folder}{name}-"):
                if match := re.fullmatch(r"([^-/]+)\.json", letter.key.removeprefix(f"{folder}{name}-")):
                    return match[1]
        current = furthest(await self.keys(name))
        return current.status if current else None

    async def why_cut_short(self, entry: QueueEntry) -> str | None:
        """Return how an ended ticket was taken away from its run, if it was."""
        stored = await self._bucket.get(self._key(entry, Status.RUNTIME_ERROR))
        with suppress(ValueError, KeyError, TypeError):  # An old executor may have written anything.
            return str(json.loads(stored.body)["REASON"]) if stored else None
        return None

    async def _add_logs(self, key: str, logs: Mapping[str, str], executor_arn: str | None) -> None:
        """Add to a final record what its first writer did not have."""
        stored = await self._bucket.get(key)
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # An old executor may have written anything.
            body = json.loads(stored.body if stored else "")
            body["LOGS"] = {**logs, **{name: text for name, text in body["LOGS"].items() if text}}
            await self._bucket.put(key, body | {"EXECUTOR_ARN": body.get("EXECUTOR_ARN") or executor_arn})

    def _key(self, entry: QueueEntry, status: Status) -> str:
        return f"{self._prefix}{entry.name}#{entry.instances}-{status}.json"

    async def _put(
        self,
        entry: QueueEntry,
        status: Status,
        logs: Mapping[str, str] | None = None,
        executor_arn: str | None = None,
        reason: Reason | None = None,
    ) -> str:
        body: dict[str, object] = {
            "REQUEST_TICKET_KEY": request_key(entry.name),
            "STATUS": status,
            "INSTANCE_TYPE": self._instance_type,
            "EXECUTOR_ARN": executor_arn,
            "INSTANCES_NUM": entry.instances,
        }
        if status.final:
            body["LOGS"] = {"LOG_STREAM": "", "XML_REPORT": "", **(logs or {})}
        if reason:
            body["REASON"] = reason
        key = self._key(entry, status)
        if entry.foreign and status is Status.PREPARING and not executor_arn:
            await self._put_grant(key, body, entry.name)
        else:
            await self._bucket.put(key, body)
        return key

    async def _put_grant(self, key: str, body: dict[str, object], name: str) -> None:
        """Grant to an old requester. Its request alone names the image, and is deleted next, so the grant holds it."""
        if request := await self._bucket.get(request_key(name)):
            with suppress(ValueError):
                body["REQUEST"] = json.loads(request.body)
        # A second write would start a second executor, or lack the request.
        with suppress(Conflict):
            await self._bucket.put(key, body, IfNoneMatch="*")

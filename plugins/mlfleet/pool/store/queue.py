"""The queue: a key of ours for each of our tickets, and the request tickets of old requesters."""

from __future__ import annotations

import logging
import re
from datetime import UTC, datetime, timedelta

from mlfleet.core.aws.account import AwsRefusal
from mlfleet.pool.dlc.requests import REQUESTS, TIMEOUT_LIMIT, parse_request, request_key, requested_name
from mlfleet.pool.model import FORMAT, TIME_FORMAT, PoolRef, QueueEntry, Ticket, Unreadable, is_ours, parse_record
from mlfleet.pool.store.bucket import Bucket, Listed

QUEUES = "mlfleet/queue/"
EXCHANGES = "mlfleet/exchanges/"

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 64 * 1024
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Queue:
    def __init__(self, bucket: Bucket, ref: PoolRef) -> None:
        self._bucket = bucket
        self._pool = ref.pool
        self._prefix = f"{QUEUES}{ref.pool}/"
        #: What each old request holds: its pool and entry, or what is wrong with it.
        self._requests: dict[Listed, tuple[str, QueueEntry] | str] = {}
        self._reported: set[str] = set()

    def key(self, entry: QueueEntry) -> str:
        """Return the key whose existence keeps a ticket in the queue. One listing then tells all, with no GET."""
        if entry.foreign:
            return request_key(entry.name)
        arrival = (entry.arrived_at - _EPOCH) // _MICROSECOND
        fields = (FORMAT, entry.name, entry.instances, entry.priority, arrival, entry.lease, entry.run, entry.duplicate)
        return self._prefix + "#".join(map(str, fields))

    async def join(self, ticket: Ticket, timeout: float | None = None) -> None:
        request = {
            "CONTEXT": "DEV",
            "TIMESTAMP": f"{ticket.requested_at.astimezone(UTC):{TIME_FORMAT}}",
            "ECR-URI": "",
            "SCHEDULING_TRIES": 0,
            "INSTANCES_NUM": ticket.instances,
            "TIMEOUT_LIMIT": round(timeout or TIMEOUT_LIMIT),
            "COMMIT": "default",
            "INSTANCE_TYPE": ticket.instance_type,
        }
        await self._bucket.put(request_key(ticket.name), request)
        await self._bucket.put(self.key(ticket.entry), ticket.model_dump(mode="json"))

    async def ticket(self, entry: QueueEntry) -> Ticket | None:
        """Return the whole of one of our tickets, while it is live."""
        return None if entry.foreign else await self._read_ticket(self.key(entry))

    async def successor(self, name: str) -> Ticket | None:
        return await self._read_ticket(f"{EXCHANGES}{name}.json")

    async def record_successor(self, name: str, successor: Ticket) -> None:
        await self._bucket.put(f"{EXCHANGES}{name}.json", successor.model_dump(mode="json"))

    async def old_requests(self) -> list[Listed]:
        """Return the keys of old requesters' tickets, whichever pool they are for."""
        listing = await self._bucket.list(REQUESTS)
        return [each for each in listing if each.key != REQUESTS and not is_ours(requested_name(each.key))]

    async def read(self) -> tuple[list[QueueEntry], list[str]]:
        """Return the pool's entries, and a line for each key that had to be skipped."""
        found = [self._parse(listed.key) for listed in await self._bucket.list(self._prefix)]
        requests = {}
        for listed in await self.old_requests():
            if request := self._requests.get(listed) or await self._read_request(listed):
                requests[listed] = self._requests[listed] = request
        self._requests = requests
        for request in requests.values():
            if isinstance(request, str) or request[0] == self._pool:
                found.append(request if isinstance(request, str) else request[1])
        problems = [each for each in found if isinstance(each, str)]
        for problem in set(problems) - self._reported:
            log.warning("%s", problem)
        self._reported = set(problems)
        return [each for each in found if isinstance(each, QueueEntry)], problems

    def _parse(self, key: str) -> QueueEntry | str:
        version, *fields = key.removeprefix(self._prefix).split("#")
        if re.fullmatch(r"[0-9]+", version) and int(version) > FORMAT:
            # Skipping a newer release's ticket would let every later ticket overtake it.
            raise Unreadable(f"{self._bucket.uri(key)} has format {version}; upgrade mlfleet to use this pool")
        try:
            name, instances, priority, arrival, lease, run, duplicate = fields
            entry = QueueEntry(
                name=name,
                instances=int(instances),
                priority=int(priority),
                arrived_at=_EPOCH + int(arrival) * _MICROSECOND,
                lease=float(lease),
                run=run,
                duplicate=duplicate,
            )
        except (ValueError, OverflowError):
            entry = None
        return entry if entry and self.key(entry) == key else self._skipped(key, "it is not a ticket's key")

    async def _read_request(self, listed: Listed) -> tuple[str, QueueEntry] | str | None:
        name = requested_name(listed.key)
        if listed.key != request_key(name) or "#" in name or not name:
            return self._skipped(listed.key, "its name is not a ticket's")
        if not 0 < listed.size <= _MAX_REQUEST_BYTES:
            return self._skipped(listed.key, "it is over 64 KiB" if listed.size else "it is empty")
        try:
            stored = await self._bucket.get(listed.key)
        except AwsRefusal as refusal:
            # A requester in another account grants access only after writing, so the key is read again next time.
            log.warning("%s", self._skipped(listed.key, refusal.code))
            return None
        try:
            return parse_request(name, stored.body, listed.modified_at) if stored else None
        except ValueError as error:
            return self._skipped(listed.key, str(error))

    async def _read_ticket(self, key: str) -> Ticket | None:
        stored = await self._bucket.get(key)
        return parse_record(Ticket, stored.body, self._bucket.uri(key)) if stored else None

    def _skipped(self, key: str, why: str) -> str:
        return f"Skipped {self._bucket.uri(key)!r}: {why}"

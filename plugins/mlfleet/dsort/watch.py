"""Shared polling: one list call tells every waiter of a cluster that its job is still running."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlfleet.core.clients.watch import shared_read
from mlfleet.core.clock import monotonic
from mlfleet.dsort.hook import AIStoreHook
from mlfleet.dsort.model import MARKER, DsortJob

#: More tokens than this would make the URL too long for some gateways.
_MAX_TOKENS = 50
#: A list this many times longer than the waiters are many costs more than their reads.
_MAX_ENTRIES_PER_WAITER = 50
_LENGTH_KNOWN_SECONDS = 600.0


class Watched(NamedTuple):
    job_id: str
    #: Empty if the job's description is not known to hold one.
    token: str = ""


class DsortReader:
    def __init__(self, conn_id: str) -> None:
        self._hook = AIStoreHook(conn_id)
        #: For the two broad filters: how long the list was, and when.
        self._lengths: dict[str, tuple[int, float]] = {}

    async def read(self, key: Watched) -> DsortJob | None:
        return await self._hook.get_job(key.job_id)

    async def listing(self, keys: Sequence[Watched]) -> Mapping[Watched, DsortJob | None]:
        ours = [key for key in keys if key.token]
        if len(ours) < len(keys) and self._worth_listing("", keys):
            jobs = await self._list_broadly("")
        elif len(ours) > _MAX_TOKENS and self._worth_listing(MARKER, ours):
            jobs = await self._list_broadly(MARKER)
        elif 2 <= len(ours) <= _MAX_TOKENS:
            jobs = await self._hook.list_jobs("|".join(key.token for key in ours))
        else:
            return {}
        # The list can be partial, and has one target's counts: all it can vouch for is "still running".
        running = {job.id: job for job in jobs if job.running}
        return {key: running[key.job_id] for key in keys if key.job_id in running}

    def _worth_listing(self, regex: str, keys: Sequence[Watched]) -> bool:
        length, at = self._lengths.get(regex, (0, 0.0))
        return length <= _MAX_ENTRIES_PER_WAITER * len(keys) or monotonic() - at > _LENGTH_KNOWN_SECONDS

    async def _list_broadly(self, regex: str) -> list[DsortJob]:
        # Not ``only_active``: it would hide a target that has aborted while the others run on.
        jobs = await self._hook.list_jobs(regex)
        self._lengths[regex] = len(jobs), monotonic()
        return jobs


async def watch(conn_id: str, job_id: str, token: str = "") -> DsortJob | None:
    """Read a job together with everyone else who is asking. An ending or an absence is always read by id."""
    return await shared_read("dsort", conn_id, lambda: DsortReader(conn_id), Watched(job_id, token))

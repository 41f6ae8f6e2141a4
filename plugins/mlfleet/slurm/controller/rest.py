"""The controller through slurmrestd."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote

from mlfleet.slurm import hostlist
from mlfleet.slurm.controller import replies
from mlfleet.slurm.controller.model import Node, NodeChange, SlurmJob
from mlfleet.slurm.controller.protocol import Refused, Unsupported, checked_reason
from mlfleet.slurm.controller.rest_api import RestApi

_FIRST_WITH_UPDATES = "v0.0.39"
_PARALLEL_UPDATES = 8


class RestController:
    def __init__(self, api: RestApi) -> None:
        self._api, self._call, self._where = api, api.call, api.where
        #: The API version, if any, that has turned down an update of several nodes in one call.
        self._no_bulk_in = ""

    async def version(self) -> str:
        return replies.release(replies.document(await self._call("Ping", "GET", "ping"), self._where))

    async def configuration(self) -> None:
        return None

    async def nodes(self) -> dict[str, Node]:
        return await asyncio.to_thread(replies.nodes, await self._call("GetNodes", "GET", "nodes"), self._where)

    async def jobs(self) -> dict[int, SlurmJob]:
        return await asyncio.to_thread(replies.jobs, await self._call("GetJobs", "GET", "jobs"), self._where)

    async def update_nodes(self, names: Iterable[str], change: NodeChange, reason: str = "") -> None:
        # The API has no word for a forced power-down. These two flags together are what scontrol sends.
        state = ["POWER_DOWN", "POWERED_DOWN"] if change is NodeChange.POWER_DOWN_FORCE else [change.value]
        text = checked_reason(change, replies.one_line(reason))
        await self._update_all(names, {"state": state, "reason": text} if text else {"state": state})

    async def set_addresses(self, addresses: Mapping[str, str]) -> None:
        await self._update_each({name: {"address": [ip], "hostname": [name]} for name, ip in addresses.items()})

    async def comment(self, job_id: int, text: str) -> bool:
        with replies.excusing_a_gone_job():
            await self._update("UpdateJob", f"job/{job_id:d}", {"admin_comment": replies.one_line(text)})
            return True
        return False

    async def notify(self, job_id: int, text: str) -> bool:
        return False

    async def reservations(self) -> None:
        return None

    async def reserve(self, name: str, nodes: Iterable[str], start: datetime, duration: timedelta) -> None:
        raise Unsupported(f"{self._where} cannot make reservations; use the transport local or ssh")

    async def unreserve(self, name: str) -> None:
        raise Unsupported(f"{self._where} cannot delete reservations; use the transport local or ssh")

    async def _update_all(self, names: Iterable[str], body: Mapping[str, Any]) -> None:
        nodes = hostlist.compress(set(names))
        if nodes and self._no_bulk_in != await self._api.version():
            try:
                await self._update("UpdateNodes", "nodes/", {**body, "name": [nodes]})
                return
            except Unsupported:
                self._no_bulk_in = await self._api.version()
        await self._update_each(dict.fromkeys(hostlist.expand(nodes), body))

    async def _update_each(self, bodies: Mapping[str, Mapping[str, Any]]) -> None:
        slots = asyncio.Semaphore(_PARALLEL_UPDATES)

        async def update(name: str) -> None:
            async with slots:
                await self._update("UpdateNodes", f"node/{quote(name, safe='')}", bodies[name])

        outcomes = await asyncio.gather(*map(update, bodies), return_exceptions=True)
        if errors := [outcome for outcome in outcomes if outcome]:
            raise min(errors, key=lambda error: isinstance(error, Refused))

    async def _update(self, operation: str, path: str, body: Mapping[str, Any]) -> None:
        if await self._api.version() < _FIRST_WITH_UPDATES:
            raise Unsupported(f"{self._where} cannot update nodes or jobs before Slurm 23.02; use local or ssh")
        replies.document(await self._call(operation, "POST", path, json=body), self._where)

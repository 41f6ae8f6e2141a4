"""The controller through Slurm's own commands, wherever they run."""

from __future__ import annotations

import asyncio
import ipaddress
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.slurm import hostlist
from mlfleet.slurm.controller import replies
from mlfleet.slurm.controller.commands import Commands
from mlfleet.slurm.controller.model import Node, NodeChange, SlurmJob
from mlfleet.slurm.controller.protocol import Refused, checked_reason

#: Linux allows 128 KiB in one argument, and over SSH the whole command is one.
_MAX_HOSTLIST_LENGTH = 100_000
_ADDRESSES_PER_CALL = 500


class ScontrolController:
    def __init__(self, commands: Commands) -> None:
        self._run = commands.output
        self._where = commands.where
        self._version = ""

    async def version(self) -> str:
        if not self._version:
            output = (await self._run("scontrol", "--version")).decode(errors="replace")
            if not (found := re.search(r"\b\d\d\.\d\d\.\d+", output)):
                raise WrongRequest(f"{self._where('scontrol')}: {output[:200]!r} is not a version of Slurm")
            self._version = found.group()
        return self._version

    async def configuration(self) -> dict[str, str]:
        output = (await self._read("scontrol", "show", "config")).decode(errors="replace")
        return dict(re.findall(r"^(\w+) += (.*)", output, re.MULTILINE))

    async def nodes(self) -> dict[str, Node]:
        # Text output can be fooled by a node's reason. In 23.02 the JSON for each node moved to scontrol.
        old = await self.version() < "23.02"
        command = ("sinfo", "--all", "--json") if old else ("scontrol", "--all", "--json", "show", "nodes")
        return await asyncio.to_thread(replies.nodes, await self._read(*command), self._where(command[0]))

    async def jobs(self) -> dict[int, SlurmJob]:
        output = await self._read("squeue", "--all", "--states=all", "--json")
        return await asyncio.to_thread(replies.jobs, output, self._where("squeue"))

    async def update_nodes(self, names: Iterable[str], change: NodeChange, reason: str = "") -> None:
        text = checked_reason(change, replies.one_line(reason))
        # scontrol strips one pair of double quotes from a reason, so it gets a pair to strip.
        await self._update_all(names, f"state={change}", *([f'reason="{text}"'] if text else []))

    async def set_addresses(self, addresses: Mapping[str, str]) -> None:
        names = list(addresses)
        for start in range(0, len(names), _ADDRESSES_PER_CALL):
            part = names[start : start + _ADDRESSES_PER_CALL]
            nodes, ips = hostlist.compress(part), ",".join(_address(addresses[name]) for name in part)
            await self._run("scontrol", "update", f"nodename={nodes}", f"nodeaddr={ips}", f"nodehostname={nodes}")

    async def comment(self, job_id: int, text: str) -> bool:
        return await self._to_job("update", f"jobid={job_id:d}", f"admincomment={replies.one_line(text)}")

    async def notify(self, job_id: int, text: str) -> bool:
        # Without the dashes, text that starts with one would be read as an option.
        return await self._to_job("--", "notify", f"{job_id:d}", replies.one_line(text))

    async def reservations(self) -> set[str]:
        output = await self._read("scontrol", "--oneliner", "show", "reservations")
        return set(re.findall(r"^ReservationName=(\S+)", output.decode(errors="replace"), re.MULTILINE))

    async def reserve(self, name: str, nodes: Iterable[str], start: datetime, duration: timedelta) -> None:
        # scontrol reads a date in its own time zone, which we do not know.
        lead = max(math.ceil((start - utcnow()).total_seconds()), 0)
        fields = [
            f"reservationname={name}",
            f"nodes={hostlist.compress(set(nodes))}",
            f"starttime=now+{lead}",
            f"duration={math.ceil(duration.total_seconds() / 60)}",
        ]
        # A reservation that has begun cannot be moved.
        await self.unreserve(name)
        await self._run("scontrol", "create", "reservation", *fields, "users=root", "flags=maint,ignore_jobs")

    async def unreserve(self, name: str) -> None:
        if name in await self.reservations():
            await self._run("scontrol", "delete", f"reservationname={name}")

    async def _update_all(self, names: Iterable[str], *fields: str) -> None:
        refusal = None
        for nodes in _hostlists(sorted(set(names), key=hostlist.sort_key)):
            try:
                await self._run("scontrol", "update", f"nodename={nodes}", *fields)
            except Refused as error:
                refusal = error
        if refusal:
            raise refusal

    async def _to_job(self, *arguments: str) -> bool:
        with replies.excusing_a_gone_job():
            await self._run("scontrol", *arguments)
            return True
        return False

    async def _read(self, program: str, *arguments: str) -> bytes:
        with replies.reading():
            return await self._run(program, *arguments)


def _hostlists(names: Sequence[str]) -> Iterator[str]:
    if len(text := hostlist.compress(names)) > _MAX_HOSTLIST_LENGTH:
        yield from _hostlists(names[: len(names) // 2])
        yield from _hostlists(names[len(names) // 2 :])
    elif text:
        yield text


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise WrongRequest(f"{text[:80]!r} is not an IP address") from None

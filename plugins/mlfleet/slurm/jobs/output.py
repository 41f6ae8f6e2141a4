"""Copy a job's output into the task's log."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel

from mlfleet.core.clients.shared import shared
from mlfleet.core.clients.watch import next_poll
from mlfleet.core.errors import TryAgain
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.secrets import hide
from mlfleet.slurm.jobs.files import ClusterFiles
from mlfleet.slurm.jobs.hook import connect_queue
from mlfleet.slurm.jobs.model import JobRecord

#: A piece is logged in one go, so it must not stall the event loop.
_PIECE_BYTES = 64 << 10
_PIECES_PER_POLL = 8
_DRAIN_SECONDS = 20.0
_FOLLOWED_FILES = 8


class Cursor(BaseModel):
    #: Goes before each line, to tell an array's elements apart.
    prefix: str = ""
    offset: int = 0


def note_files(cursors: dict[str, Cursor], records: Sequence[JobRecord]) -> None:
    """Follow the files of the jobs that have begun. Of an array: the first few, and as many again that failed."""
    for record in records:
        room = _FOLLOWED_FILES * (1 if record.live or record.state == "COMPLETED" else 2)
        if record.nodes and not record.waiting and record.index != "*" and len(cursors) < room:
            for path in record.log_paths:
                cursors.setdefault(path, Cursor(prefix=f"[{record.index}] " if record.index else ""))


@dataclass(frozen=True)
class OutputTail:
    """``cursors`` are by path, and live in the goal's notes. When those are lost, lines are repeated, not skipped."""

    conn_id: str
    cursors: dict[str, Cursor]
    secrets: Sequence[str] = ()

    async def follow(self, interval: float) -> None:
        while files := (await connect_queue(self.conn_id)).files:
            if self.cursors:
                # One follower at a time, so that they never take all of an SSH connection's sessions.
                async with shared(("slurm.output", self.conn_id), asyncio.Lock):
                    with suppress(TryAgain):
                        await self._copy(files, _PIECES_PER_POLL)
            await next_poll(interval)

    async def drain(self) -> None:
        if not (files := (await connect_queue(self.conn_id)).files):
            return
        try:
            async with asyncio.timeout(_DRAIN_SECONDS):
                await self._copy(files, None)
        except TimeoutError:
            task_log.warning("The rest of the job's output is in %s", ", ".join(self.cursors))

    async def _copy(self, files: ClusterFiles, most_pieces: int | None) -> None:
        for path, cursor in list(self.cursors.items()):
            pieces = 0
            while pieces != most_pieces and await self._copy_piece(files, path, cursor, ended=most_pieces is None):
                pieces += 1

    async def _copy_piece(self, files: ClusterFiles, path: str, cursor: Cursor, *, ended: bool) -> bool:
        """Say whether more may follow."""
        data, size = await files.read(path, cursor.offset, _PIECE_BYTES)
        if size < cursor.offset:  # A requeued job has begun the file anew.
            cursor.offset = 0
            return True
        full = len(data) == _PIECE_BYTES
        if full or not ended:
            whole_lines = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            data = whole_lines or (data if full else b"")
        for line in hide(data.decode(errors="replace"), self.secrets).splitlines():
            task_log.info("%s%s", cursor.prefix, line)
        cursor.offset += len(data)
        return full

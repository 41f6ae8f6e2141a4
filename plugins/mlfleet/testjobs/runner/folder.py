"""Read the logs and records that runners left in a folder, wherever that is."""

from __future__ import annotations

import asyncio
import codecs
import posixpath
import re
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from mlfleet.core.clients.retry import patiently
from mlfleet.testjobs.runner.console import LONGEST_LINE, part_line
from mlfleet.testjobs.runner.records import JobOutput, Lines, RankRecord, Recorded

PAGE_BYTES = 1 << 20
_PATIENCE_SECONDS = 120


class Files(Protocol):
    async def sizes(self, folder: str, pattern: str) -> dict[str, int]:
        """Return the size of each of the folder's files whose name matches, by path."""

    async def gather(self, folder: str, pattern: str) -> bytes:
        """Return the content of all the folder's files whose names match."""

    async def read(self, path: str, offset: int, limit: int) -> tuple[bytes, int]:
        """Return up to ``limit`` bytes from ``offset``, and the file's size."""


async def read_folder(files: Files, folder: str, is_awaited: Callable[[], bool] = bool) -> JobOutput:
    """Yield each rank's lines and then its record. A shared file system may show a node's last writes late."""
    while True:
        sizes = {
            int(name[1]): size
            for path, size in (await files.sizes(folder, "*.log")).items()
            if (name := re.fullmatch(r"([0-9]+)\.log", posixpath.basename(path)))
        }
        texts = (await files.gather(folder, "*.json")).splitlines() if sizes else []
        records = {record.rank: record for record in map(RankRecord.model_validate_json, texts)}
        ended = [each for each in records.values() if each.status is not None and each.size <= sizes.get(each.rank, 0)]
        if (ended and len(ended) == ended[0].ranks) or not is_awaited():
            break
        await asyncio.sleep(1)
    for rank in sorted(sizes.keys() | records.keys()):
        read = 0
        async for lines, offset in read_lines(files, f"{folder}/{rank}.log", 0, sizes.get(rank, 0)):
            read = offset
            yield Lines(rank, lines)
        if record := records.get(rank):
            yield Recorded(record, whole=record.status is not None and read == record.size)


async def read_lines(files: Files, path: str, offset: int, end: int) -> AsyncIterator[tuple[list[str], int]]:
    """Yield a file's whole lines, a page at a time, each time with the offset that was reached."""
    decoder, held = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
    while offset < end and (page := await _page(files, path, offset, end)):
        offset += len(page)
        *lines, held = (held + decoder.decode(page)).split("\n")
        if len(held) > LONGEST_LINE:
            done, held = part_line(held)
            lines.append(done)
        yield lines, offset
    if held:
        yield [held], offset


async def _page(files: Files, path: str, offset: int, end: int) -> bytes:
    """Ask again here after a passing error: starting over would repeat every page."""
    return (await patiently(lambda: files.read(path, offset, min(PAGE_BYTES, end - offset)), _PATIENCE_SECONDS))[0]

"""Read the logs and records that runners left in a folder, wherever that is."""

from __future__ import annotations

import asyncio
import codecs
import posixpath
import re
from collections.abc import Callable
from functools import partial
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
        decoder, held, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), "", 0
        while (left := sizes.get(rank, 0) - offset) > 0:
            # After a passing error only this page is asked for again. Starting over would repeat every page.
            read = partial(files.read, f"{folder}/{rank}.log", offset, min(PAGE_BYTES, left))
            if not (page := (await patiently(read, _PATIENCE_SECONDS))[0]):
                break
            offset += len(page)
            *lines, held = (held + decoder.decode(page)).split("\n")
            if len(held) > LONGEST_LINE:
                done, held = part_line(held)
                lines.append(done)
            yield Lines(rank, lines)
        if held:
            yield Lines(rank, [held])
        if record := records.get(rank):
            yield Recorded(record, whole=record.status is not None and offset == record.size)

"""Read the logs and records that runners left in a folder, wherever that is."""

from __future__ import annotations

import codecs
import posixpath
import re
from collections.abc import AsyncIterator
from typing import Protocol

from mlfleet.testjobs.runner.console import LONGEST_LINE, part_line
from mlfleet.testjobs.runner.records import JobOutput, Lines, RankRecord, Recorded

PAGE_BYTES = 1 << 20


class Files(Protocol):
    async def sizes(self, folder: str, pattern: str) -> dict[str, int]:
        """Return the size of each of the folder's files whose name matches, by path."""

    async def gather(self, folder: str, pattern: str) -> bytes:
        """Return the content of all the folder's files whose names match."""

    async def read(self, path: str, offset: int, limit: int) -> tuple[bytes, int]:
        """Return up to ``limit`` bytes from ``offset``, and the file's size."""


async def read_records(files: Files, folder: str) -> dict[int, RankRecord]:
    records = map(RankRecord.model_validate_json, (await files.gather(folder, "*.json")).splitlines())
    return {record.rank: record for record in records}


async def read_ranks(files: Files, folder: str, records: dict[int, RankRecord]) -> JobOutput:
    sizes = {
        int(name[1]): size
        for path, size in (await files.sizes(folder, "*.log")).items()
        if (name := re.fullmatch(r"([0-9]+)\.log", posixpath.basename(path)))
    }
    for rank in sorted(sizes.keys() | records.keys()):
        read = 0
        async for lines, read in read_lines(files, f"{folder}/{rank}.log", 0, sizes.get(rank, 0)):  # noqa: B007
            yield Lines(rank, lines)
        if record := records.get(rank):
            yield Recorded(record, whole=record.status is not None and read == record.size)


async def read_lines(files: Files, path: str, offset: int, end: int) -> AsyncIterator[tuple[list[str], int]]:
    """Yield a file's whole lines, a page at a time, each time with the offset that was reached."""
    decoder, held = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
    while offset < end and (page := (await files.read(path, offset, min(PAGE_BYTES, end - offset)))[0]):
        offset += len(page)
        *lines, held = (held + decoder.decode(page)).split("\n")
        if len(held) > LONGEST_LINE:
            done, held = part_line(held)
            lines.append(done)
        yield lines, offset
    if held:
        yield [held], offset

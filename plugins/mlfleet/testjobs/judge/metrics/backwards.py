"""Feed the reader from logs that come in pages, the last page first."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field

from mlfleet.testjobs.judge.metrics.printed import LastValue, LogEntry, visible_lines
from mlfleet.testjobs.judge.metrics.reader import MetricReader
from mlfleet.testjobs.matrix.fields import Threshold

Log = AsyncIterator[Sequence[LogEntry]]


@dataclass
class LogReading:
    metrics: dict[str, LastValue] = field(default_factory=dict)
    tail: list[str] = field(default_factory=list)


async def read_logs(
    logs: Sequence[Log], thresholds: Mapping[str, Threshold], seconds: float | None = None
) -> LogReading:
    reader, tail = MetricReader(thresholds, seconds), list[str]()
    for rank, log in enumerate(logs):
        lines = [
            line for page in reversed([page async for page in log]) for each in page for line in each.text.split("\n")
        ]
        await asyncio.to_thread(reader.read, f"rank {rank}", lines)
        tail = tail or [states[-1] for line in lines[-20:] if (states := visible_lines([line]))]
    found = reader.measurements().items()
    return LogReading({name: LastValue(0, each.value, each.problem) for name, each in found if each.found}, tail)

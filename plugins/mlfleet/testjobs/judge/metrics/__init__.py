"""Find each metric's last value in a job's log. Every backend's verdicts rest on this, and on nothing else.

A log is read from its end, so a metric that is printed last costs one page however long the log is.
"""

from __future__ import annotations

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mlfleet.core.grouping import grouped
from mlfleet.testjobs.judge.metrics.by_name import NameSearch
from mlfleet.testjobs.judge.metrics.by_regex import BoundedRegex, RegexSearch
from mlfleet.testjobs.judge.metrics.printed import LastValue, LogEntry, lines_backwards
from mlfleet.testjobs.matrix.fields import Threshold

#: How far back each instance's log is searched.
MAX_LOG_CHARACTERS = 64 << 20
REGEX_SECONDS = 10.0
_TAIL_LINES = 20
#: How mpirun and PyTorch start the lines of processes that share one log.
_RANK_TAG = re.compile(r"\[(?:\d+,(?:mpirank:)?|rank)(\d+)[],]")
_Searches = dict[str, NameSearch | RegexSearch]

#: One instance's log, in pages from the last to the first. Within a page, entries are in the order written.
Log = AsyncIterator[Sequence[LogEntry]]


@dataclass
class LogReading:
    #: Only those that the log names.
    metrics: dict[str, LastValue] = field(default_factory=dict)
    #: The last lines of the first instance that printed any.
    tail: list[str] = field(default_factory=list)


async def read_logs(
    logs: Sequence[Log], thresholds: Mapping[str, Threshold], seconds: float | None = None
) -> LogReading:
    """Search the log of each instance. The users' regexes together take at most about ``seconds``."""
    patterns = {name: each.regex for name, each in thresholds.items() if each.regex}
    allowed = min(REGEX_SECONDS, max(seconds, 0.1) / len(patterns)) if seconds is not None and patterns else None
    regexes = {name: BoundedRegex(pattern, allowed or REGEX_SECONDS) for name, pattern in patterns.items()}

    def new_searches() -> _Searches:
        return {
            name: RegexSearch(name, regexes[name]) if name in regexes else NameSearch(name, thresholds)
            for name in thresholds
        }

    reading, searched = LogReading(), list[_Searches]()
    for log in logs:
        by_rank = defaultdict[str, _Searches](new_searches)
        tail = await _search(log, by_rank, thresholds)
        reading.tail = reading.tail or tail
        searched += by_rank.values()
        if reading.tail and not thresholds:
            break
    for name in thresholds:
        results = [await asyncio.to_thread(searches[name].result) for searches in searched]
        if found := [each for each in results if each]:
            # An instance or a rank that ends in nan spoils the job's value. Otherwise the latest counts.
            reading.metrics[name] = min(found, key=lambda each: (each.rank, not each.problem, -each.time))
    return reading


async def _search(log: Log, by_rank: defaultdict[str, _Searches], metrics: Collection[str]) -> list[str]:
    """Give each rank's lines to its searches until every metric is found, and return the log's last lines."""
    tail: list[str] = []
    characters = 0
    async for page in log:
        for entry in reversed(page[-_TAIL_LINES:]):
            # Of a progress bar, only its last state.
            states = (next(filter(str.strip, lines_backwards(line)), "") for line in entry.text.split("\n")[::-1])
            tail += [line for line in states if line]
        for rank, entries in _split_by_rank(page).items():
            for search in by_rank[rank].values():
                if not search.done:
                    await asyncio.to_thread(search.read, entries)
        characters += sum(len(entry.text) + 1 for entry in page)
        found = all(any(searches[name].done for searches in by_rank.values()) for name in metrics)
        if (tail and found) or characters >= MAX_LOG_CHARACTERS:
            break
    return tail[:_TAIL_LINES][::-1]


def _split_by_rank(page: Sequence[LogEntry]) -> dict[str, list[LogEntry]]:
    """Return each rank's entries. The rank that wrote last comes first, and so wins a tie in time."""
    ranks = grouped((tag[1] if (tag := _RANK_TAG.match(entry.text)) else "", entry) for entry in reversed(page))
    return {rank: entries[::-1] for rank, entries in ranks.items()}

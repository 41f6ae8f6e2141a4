"""Turn the records of a results file into a metric's series, one for each rank that wrote some."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from mlfleet.testjobs.judge.metrics import units
from mlfleet.testjobs.judge.metrics.printed import MAX_RANKS, VALUE, number
from mlfleet.testjobs.judge.metrics.series import Printed, Series
from mlfleet.testjobs.matrix.fields import Threshold

_VALUE = re.compile(VALUE)
#: The keys that count a job's steps, the finest first.
_COUNTERS = ("global_step", "step", "_step", "iteration", "iter", "epoch")
#: The keys that may say which process wrote a record.
_WRITERS = ("rank", "global_rank", "local_rank", "node_rank", "host", "hostname", "node", "gpu", "gpu_id", "worker")
_MARKS = frozenset(_COUNTERS + _WRITERS)


class Unusable(Exception):
    """Says why a file gives no value that can be trusted."""


class Missing(Unusable):
    """The file does not have the metric. The message, if any, names what it has instead."""


class Entry(NamedTuple):
    #: None if the record lacks the metric.
    text: str | None
    record: Mapping[str, Any]
    #: The counters and writers of the record, and of the objects that hold it.
    marks: Mapping[str, str]


def marks_of(record: Mapping[str, Any]) -> dict[str, str]:
    return {key.lower(): value for key, value in record.items() if key.lower() in _MARKS and _is_short(value)}


def _is_short(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 100


def series_by_rank(
    entries: Callable[[], Iterator[Entry]], file: str, metric: str, limits: Threshold
) -> dict[str, Series]:
    """Return each rank's series. The name is "" for records that name no rank."""
    whole, seen = _Records(file, metric, limits), defaultdict[str, set[str]](set)
    for entry in entries():
        whole.add(entry)
        for key, value in entry.marks.items():
            if key in _WRITERS and key != metric.lower() and len(seen[key]) <= MAX_RANKS:
                seen[key].add(value)
    keys = [key for key, values in seen.items() if _names_processes(key, values)]
    if not keys or not whole.series.count:
        return {"": whole.finish()}
    ranks = defaultdict[str, _Records](lambda: _Records(file, metric, limits))
    for entry in entries():
        ranks[", ".join(f"{key} {entry.marks[key]}" for key in keys if key in entry.marks)].add(entry)
        if len(ranks) > MAX_RANKS:
            raise Unusable(f"it has records of more than {MAX_RANKS:,} ranks")
    found = {rank: ranks[rank].finish() for rank in sorted(ranks) if ranks[rank].series.count}
    silent = [rank for rank in ranks if rank and rank not in found]
    # Often the first rank alone evaluates, time and again.
    is_the_first_ranks = list(found) == [min(filter(None, ranks))] and whole.series.count > 1
    if silent and any(found) and not is_the_first_ranks:
        raise Unusable(f"{silent[0]} has none, which may stand for nan; give every rank's record a number for it")
    return found


def _names_processes(key: str, values: set[str]) -> bool:
    """Tell ranks and hosts from a matrix's rank or a GPU's load."""
    if not 1 < len(values) <= MAX_RANKS:
        return False
    # pandas writes 1 as 1.0 once a column has an empty cell.
    numbers = [found for found in map(number, values) if found is not None and found.is_integer()]
    if len(numbers) < len(values):
        return not all(map(_VALUE.match, values))
    return max(numbers) - min(numbers) < len(numbers) or (0 in numbers and key.endswith("rank"))


class _Gaps:
    """Counts the records that lack the metric."""

    def __init__(self) -> None:
        self.since_last = self.longest = self.between = 0

    def close(self, values_before: int) -> None:
        self.between += self.since_last if values_before else 0
        # The records before the first value stand for its interval only until there is a second.
        self.longest = max(self.longest, self.since_last) if values_before > 1 else self.since_last
        self.since_last = 0


class _Records:
    """Takes one rank's records in order."""

    def __init__(self, file: str, metric: str, limits: Threshold) -> None:
        self._file, self._metric = file, metric
        self.series = Series(metric, limits, file)
        #: The last record that had the metric.
        self._own = Entry(None, {}, {})
        #: Records with nothing in the metric's place: pandas writes nan as an empty cell, and some loggers omit it.
        self._holes = _Gaps()
        #: Records of later steps, whatever keys they have instead.
        self._steps = _Gaps()
        #: The last record of a step, or None once the counter has begun again, as it does for a test after training.
        self._latest: Entry | None = self._own

    def add(self, entry: Entry) -> None:
        if (text := entry.text) is None:
            self._holes.since_last += not self.series.count or entry.record.keys() < self._own.record.keys()
            self._count_step(entry)
            return
        for gaps in (self._holes, self._steps):
            gaps.close(self.series.count)
        self._own = self._latest = entry
        value = _VALUE.match(text)
        digits, unit = units.with_unit(value[0], text, value.end()) if value else (text, "")
        if not value or text[value.end() :].strip() != unit:
            digits, unit = text, ""
        self.series.add(Printed(digits, unit, f"{self._file}: {self._metric} = {text}", 0))

    def _count_step(self, entry: Entry) -> None:
        if not self._latest:
            return
        counter = next((key for key in _COUNTERS if key in entry.marks and key in self._latest.marks), None)
        if counter:
            then, now = (number(each.marks[counter]) or 0 for each in (self._latest, entry))
            is_later = now > then
            if now < then and self.series.count:
                self._latest = None
        else:
            shared = entry.record.keys() & self._own.record.keys()
            is_later = not self.series.count or len(shared) > max(len(entry.record), len(self._own.record)) / 2
        if is_later:
            self._latest = entry
            self._steps.since_last += 1

    def finish(self) -> Series:
        if not self.series.count:
            raise Missing("")
        holes, steps = self._holes, self._steps
        # A value that only some records are meant to have, such as a validation's, is missing from half or more.
        if holes.since_last > holes.longest or 0 < holes.between < self.series.count / 2:
            raise Unusable(
                f"it is missing from {holes.between + holes.since_last:,} of its records, which may stand for nan"
            )
        # One more step may be a closing summary, and a best value is written only when it improves.
        is_overdue = steps.since_last > max(2 * steps.longest, 1) and "best" not in self._metric.lower()
        gained_nan = self._latest and _has_nan(self._latest) and not _has_nan(self._own)
        if is_overdue or (gained_nan and steps.since_last > steps.longest):
            raise Unusable(
                f"the last {steps.since_last:,} of its steps went on without it; if that is as it should be, "
                "write it to a file of its own"
            )
        return self.series


def _has_nan(entry: Entry) -> bool:
    cells = (cell.lower().lstrip("-") for cell in entry.record.values() if isinstance(cell, str))
    return any(cell in ("nan", "inf", "infinity") for cell in cells)

"""One target's part in a job, and how the API writes it: counters as strings, unset times as year 1."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from mlfleet.sandbox.dsort.request import Spec

_UNUSED_STATS = {"total_ms": "0", "count": "0", "min_ms": "9223372036854775807", "max_ms": "0", "avg_ms": "0"}
_COUNTERS = {
    "local_extraction": (
        "total_count",
        "extracted_count",
        "extracted_size",
        "extracted_record_count",
        "extracted_to_disk_count",
        "extracted_to_disk_size",
    ),
    "meta_sorting": (),
    "shard_creation": ("to_create", "created_count", "moved_shard_count"),
}
_DURATIONS = ("started_meta_sorting", "started_shard_creation", "finished_shard_creation")
PHASES = tuple(_COUNTERS)


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    #: Nanoseconds since the epoch, by phase.
    began: dict[str, int] = field(default_factory=dict)
    ended: dict[str, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    aborted: bool = False
    archived: bool = False

    def begin(self, phase: str) -> None:
        self.finish()
        self.began[phase] = time.time_ns()

    def finish(self) -> None:
        """End the phase that is running. An error ends it in just the same way."""
        for phase in self.began:
            self.ended.setdefault(phase, time.time_ns())

    def to_json(self, job_id: str, spec: Spec) -> dict[str, Any]:
        phases = {name: self._phase(name) for name in PHASES}
        phases["meta_sorting"] |= {"sent_stats": _UNUSED_STATS, "recv_stats": _UNUSED_STATS}
        flags = {"aborted": self.aborted, "archived": self.archived}
        optional = {"description": spec.description, "warnings": self.warnings, "errors": self.errors, **flags}
        return {
            "id": job_id,
            "src-bck": spec.source.to_json(),
            "dst-bck": spec.destination.to_json(),
            "started_time": phases["local_extraction"]["started_time"],
            "finish_time": phases["shard_creation"]["end_time"],
            **{key: took for key, name in zip(_DURATIONS, PHASES, strict=True) if (took := phases[name]["elapsed"])},
            "loc-objs": str(self.counts["extracted_count"]),
            "loc-bytes": str(self.counts["extracted_size"]),
            "Metrics": phases | {key: value for key, value in optional.items() if value},
            **flags,
        }

    def _phase(self, name: str) -> dict[str, Any]:
        began, ended = self.began.get(name), self.ended.get(name)
        return {
            "started_time": _time(began),
            "end_time": _time(ended),
            "elapsed": (ended or time.time_ns()) - began if began else 0,
            "running": bool(began and not ended),
            "finished": bool(ended),
            **{counter: str(self.counts[counter]) for counter in _COUNTERS[name]},
        }


def _time(nanoseconds: int | None) -> str:
    if nanoseconds is None:
        return "0001-01-01T00:00:00Z"
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{fraction:09d}Z"

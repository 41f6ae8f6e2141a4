"""What Slurm says of a batch job, the same for every release and transport, and what we write in its comment."""

from __future__ import annotations

import json
import posixpath
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import ValidationError

from mlfleet.core.identity import Owner, OwnerTags

#: The states that a job never leaves by itself. A requeue goes from COMPLETING straight to PENDING.
_ENDED = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED"}
)
#: Two states of our own, for a job that Slurm has forgotten: SIGTERM ended it, or nothing says how it ended.
TERMINATED, UNKNOWN = "TERMINATED", "UNKNOWN"
#: What a federation's origin shows for a job that a sibling has taken, even after it has ended there.
REVOKED = "REVOKED"
#: Slurm's own ceiling on MaxArraySize.
MAX_ARRAY_INDEX = 4_000_000

TOKEN = re.compile(r"mlfleet-[0-9a-f]{16}-[0-9]+")
_LABEL = re.compile(rf"({TOKEN.pattern}) elements=([0-9]{{1,9}}) (?=\{{)")
_INDICES = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]{0,6}))?)?")
_PATTERN_LETTER = re.compile(r"%([0-9]{0,2})(.)")


def token(owner: Owner, generation: int) -> str:
    """Return the word by which one generation of a task's job is found. Slurm's job names are not unique."""
    return f"mlfleet-{owner.key}-{generation}"


def label(job_token: str, elements: int, owner_tags: OwnerTags) -> str:
    """Return what ends our jobs' comments. ``elements`` is an array's size, and 0 for any other job."""
    return f"{job_token} elements={elements} {owner_tags.model_dump_json(exclude_defaults=True)}"


class _Label(NamedTuple):
    token: str = ""
    elements: int = 0
    tags: Any = None


def _read_label(comment: str) -> _Label:
    """Return the last label. The user's own comment comes before it, and a submit plugin may add text after it."""
    label, position = _Label(), 0
    while found := _LABEL.search(comment, position):
        try:
            tags, position = json.JSONDecoder().raw_decode(comment, found.end())
        except (ValueError, RecursionError):
            tags, position = None, found.end()
        label = _Label(found[1], int(found[2]), tags)
    return label


def index_ranges(text: str) -> list[range] | None:
    """Read an array's indices, such as ``0-15:4,20%2``. None if they are not written so."""
    parts = [_INDICES.fullmatch(part) for part in text.strip("[]").partition("%")[0].split(",")]
    if not all(parts):
        return None
    return [range(int(part[1]), int(part[2] or part[1]) + 1, int(part[3] or 1)) for part in parts if part]


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRecord:
    """One job, one element of an array, or the elements that are still waiting together.

    The components of a heterogeneous job count as elements, so that it too succeeds only if all of them do.
    """

    #: For an element, the array's id.
    job_id: int
    #: An element's index, or several, such as ``3-9%2``; a component's offset, such as ``+1``. Otherwise empty.
    index: str = ""
    #: The id that Slurm gives an element of its own.
    element_id: int = 0
    name: str = ""
    user: str = ""
    comment: str = ""
    #: One word, as ``squeue`` shows it.
    state: str
    reason: str = ""
    #: Where a failed resume tells the job its cause.
    admin_comment: str = ""
    partition: str = ""
    #: A hostlist.
    nodes: str = ""
    submitted_at: datetime | None = None
    #: While the job is pending, when Slurm expects it to start.
    started_at: datetime | None = None
    ended_at: datetime | None = None
    exit_code: int = 0
    signal: int = 0
    restarts: int = 0
    work_dir: str = ""
    #: File name patterns, which some releases have expanded already. Empty for the default.
    output: str = ""
    error: str = ""

    @property
    def live(self) -> bool:
        return self.state not in _ENDED and self.state not in (TERMINATED, UNKNOWN)

    @property
    def waiting(self) -> bool:
        """It is in the queue, or its nodes are booting."""
        return self.state in ("PENDING", "CONFIGURING")

    @property
    def held(self) -> bool:
        return self.state == "PENDING" and self.reason == "JobHeldUser"

    @property
    def token(self) -> str:
        return _read_label(self.comment).token

    @property
    def array_size(self) -> int:
        """How many elements our label says that the array has. 0 if it is no array, or is not ours."""
        return _read_label(self.comment).elements

    @property
    def owner_tags(self) -> OwnerTags | None:
        try:
            return OwnerTags.model_validate(_read_label(self.comment).tags)
        except ValidationError:
            return None

    @property
    def count(self) -> int:
        """How many elements this stands for. slurmrestd cuts a long list short, which then counts as one."""
        return sum(map(len, index_ranges(self.index) or [range(1)]))

    @property
    def output_path(self) -> str:
        in_array = self.index and not self.index.startswith("+")
        return self._path(self.output or ("slurm-%A_%a.out" if in_array else "slurm-%j.out"))

    @property
    def log_paths(self) -> list[str]:
        """The output file, and the error file if that is another."""
        return list(dict.fromkeys([self.output_path, self._path(self.error) if self.error else self.output_path]))

    def is_same_job(self, known: JobRecord) -> bool:
        """Slurm reuses ids after it wraps around or loses its state. A script may also rewrite its job's comment."""
        if self.job_id != known.job_id or not known.token:
            return self.job_id == known.job_id
        return self.token == known.token if self.token else self.name == known.name

    def _path(self, pattern: str) -> str:
        values = {
            "%": "%",
            "j": str(self.element_id or self.job_id),
            "A": str(self.job_id),
            "x": self.name,
            "u": self.user,
            "s": "batch",
            "n": "0",
            "t": "0",
            # The first node of a hostlist, which runs the script.
            "N": re.sub(r"\[([0-9]+)[^]]*\]", r"\1", self.nodes).partition(",")[0],
        } | ({"a": self.index} if self.index.isdecimal() else {})

        def fill(found: re.Match[str]) -> str:
            value = values.get(found[2]) or found[0]
            return value.zfill(min(int(found[1] or 0), 10)) if value.isdecimal() else value

        return posixpath.join(self.work_dir, _PATTERN_LETTER.sub(fill, pattern))

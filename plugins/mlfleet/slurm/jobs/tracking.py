"""Work out a job's status, also once the controller has forgotten the job or some of an array's elements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from pydantic import BaseModel

from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.slurm import hostlist
from mlfleet.slurm.jobs.model import UNKNOWN, JobRecord
from mlfleet.slurm.jobs.queue import JobQueue
from mlfleet.slurm.jobs.status import JobStatus
from mlfleet.slurm.jobs.submission import exit_file_pattern, read_exit_files

_LISTED_FAILURES = 20
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class Tally(BaseModel):
    """The elements of an array that have been seen to end. Slurm forgets each on its own, while others still run."""

    #: By index: the state, and how many elements that is.
    ended: dict[str, tuple[str, int]] = {}
    failures: dict[str, JobRecord] = {}
    nodes: set[str] = set()
    began_at: datetime | None = None
    ended_at: datetime | None = None
    restarts: int = 0

    @property
    def count(self) -> int:
        return sum(count for _, count in self.ended.values())

    def add(self, records: Iterable[JobRecord]) -> None:
        for record in records:
            if record.live:  # Someone may have requeued an element that had ended.
                self.ended.pop(record.index, None)
                self.failures.pop(record.index, None)
            elif record.index not in self.ended:
                self._add_ending(record)

    def _add_ending(self, record: JobRecord) -> None:
        self.ended[record.index] = record.state, record.count
        if record.state != "COMPLETED" and len(self.failures) < _LISTED_FAILURES:
            self.failures[record.index] = record
        self.nodes.update(hostlist.expand(record.nodes))
        self.began_at = min(filter(None, (self.began_at, record.started_at)), default=None)
        self.ended_at = max(filter(None, (self.ended_at, record.ended_at)), default=None)
        self.restarts += record.restarts


async def track(queue: JobQueue, known: JobRecord, records: Sequence[JobRecord], tally: Tally) -> JobStatus:
    """Return the status of the job that was first seen as ``known``, given the controller's records of it."""
    if not known.index and not records:
        return await _forgotten(queue, known)
    if not known.index:
        # A requeue sets the time of submission anew.
        submitted_at = known.submitted_at if records[0].restarts else records[0].submitted_at
        return JobStatus(record=replace(records[0], submitted_at=submitted_at))
    tally.add(records)
    size, source = known.array_size, ""
    # Only our own arrays say how large they are. For another's, accounting may know of more elements.
    if not any(record.live for record in records) and (not size or tally.count < size):
        recovered, source, recovered_size = await _recover(queue, known)
        tally.add(recovered)
        size = size or recovered_size
    return array_status(known, records, tally, size).model_copy(update={"recovered_from": source})


def array_status(known: JobRecord, records: Sequence[JobRecord], tally: Tally, size: int) -> JobStatus:
    counts: Counter[str] = Counter()
    live = [record for record in records if record.live]
    for state, count in (*tally.ended.values(), *((record.state, record.count) for record in live)):
        counts[state] += count
    if live:
        # The array shows the state of a running element, else of a waiting one, else of a completing one.
        record = min(live, key=lambda each: (each.state == "COMPLETING", each.waiting, each.state == "PENDING"))
        return JobStatus(record=record, elements=counts)
    if (missing := max(size, 1) - tally.count) > 0:
        counts[UNKNOWN] += missing
    # A known failure comes before an unknown ending, since the array has then failed either way.
    failures = sorted(tally.failures.values(), key=lambda each: (each.state == UNKNOWN, len(each.index), each.index))
    whole = replace(
        records[0] if records else known,
        index="*",
        element_id=0,
        state="COMPLETED" if counts.keys() == {"COMPLETED"} else UNKNOWN,
        nodes=hostlist.compress(tally.nodes),
        started_at=tally.began_at,
        ended_at=tally.ended_at,
        restarts=tally.restarts,
        output=known.output,
    )
    indices = [failure.index for failure in failures]
    return JobStatus(record=failures[0] if failures else whole, elements=counts, failed_elements=indices)


async def _forgotten(queue: JobQueue, known: JobRecord) -> JobStatus:
    recovered, source, size = await _recover(queue, known)
    if not recovered:
        return JobStatus(record=replace(known, state=UNKNOWN, reason="", started_at=None, ended_at=None))
    if not recovered[0].index:
        return JobStatus(record=recovered[0], recovered_from=source)
    tally = Tally()
    tally.add(recovered)
    return array_status(recovered[0], [], tally, size).model_copy(update={"recovered_from": source})


async def _recover(queue: JobQueue, known: JobRecord) -> tuple[list[JobRecord], str, int]:
    """Return the endings that accounting or the exit files hold, where they came from, and the array's size."""
    outage, accounted, size = None, [], 0
    try:
        accounted = last_runs(await queue.accounted(known.job_id), known)
    except (TryAgain, WrongRequest) as error:
        outage = error
    # Accounting can lag behind the controller, and then still has the job running.
    endings = {record.index: record for record in accounted if not record.live}
    source = "accounting" if endings else ""
    # A job that was seen without our token leaves no exit file. One under its id would be an earlier job's.
    may_be_ours = bool(known.token) or not known.name
    if queue.files and may_be_ours and (not endings or len(endings) < max(len(accounted), known.array_size)):
        text = await queue.files.gather(await queue.jobs_dir(), exit_file_pattern(known.token, known.job_id))
        left, size = read_exit_files(text.decode(errors="replace"), known.job_id)
        endings = {record.index: record for record in left} | endings
        source = source or ("its exit file" if left else "")
    size = max(size, sum(record.count for record in accounted))
    if outage and sum(record.state != UNKNOWN for record in endings.values()) < max(size, known.array_size, 1):
        # Accounting may yet answer. The loop waits out this kind of error, but not for ever.
        raise WrongRequest(f"Slurm has forgotten job {known.job_id}, and its accounting cannot be read: {outage}")
    return [_filled(record, known) for record in endings.values()], source, size


def last_runs(rows: Sequence[JobRecord], known: JobRecord) -> list[JobRecord]:
    """Keep the latest of accounting's rows for each element. The others are requeues, or earlier jobs with this id."""
    latest: dict[str, JobRecord] = {}
    for row in sorted(rows, key=lambda row: row.submitted_at or _LONG_AGO):
        if not known.token or row.name == known.name:
            before = latest.get(row.index)
            requeued = before and before.state in ("REQUEUED", "NODE_FAIL", "PREEMPTED")
            latest[row.index] = replace(
                row, restarts=max(row.restarts, before.restarts + 1 if before and requeued else 0)
            )
    return list(latest.values())


def _filled(record: JobRecord, known: JobRecord) -> JobRecord:
    fields = ("name", "user", "comment", "partition", "submitted_at", "work_dir", "output", "error")
    return replace(record, **{name: getattr(record, name) or getattr(known, name) for name in fields})

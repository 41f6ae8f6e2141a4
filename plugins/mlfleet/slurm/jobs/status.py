"""How a job is doing or how it ended, and whose fault that is. Everything here is pure."""

from __future__ import annotations

import re
from enum import StrEnum, auto
from typing import Any

from pydantic import BaseModel

from mlfleet.core.errors import FleetError, NoCapacity, WorkFailed
from mlfleet.core.jobs.goal import JobState
from mlfleet.slurm.jobs.model import REVOKED, TERMINATED, UNKNOWN, JobRecord


class Cause(StrEnum):
    """Why a job failed, as ``cause`` in the ``outcome`` XCom's details."""

    SCRIPT = auto()
    TIME_LIMIT = auto()
    MEMORY = auto()
    NODE = auto()
    CANCELLED = auto()
    CAPACITY = auto()
    REQUEST = auto()
    #: The task's own ``timeout``.
    TIMEOUT = auto()
    UNKNOWN = auto()


#: The endings that the job brought on itself.
OWN_CAUSES = (Cause.SCRIPT, Cause.TIME_LIMIT, Cause.MEMORY)

_ENDINGS = {
    "TIMEOUT": (Cause.TIME_LIMIT, "ran into its time limit"),
    "DEADLINE": (Cause.TIME_LIMIT, "could not finish by its deadline"),
    "OUT_OF_MEMORY": (Cause.MEMORY, "ran out of memory"),
    "NODE_FAIL": (Cause.NODE, "lost a node, and was not requeued"),
    "BOOT_FAIL": (Cause.NODE, "was given a node that did not boot"),
    "PREEMPTED": (Cause.NODE, "was preempted, and was not requeued"),
    "CANCELLED": (Cause.CANCELLED, "was cancelled"),
    TERMINATED: (Cause.UNKNOWN, "was ended by SIGTERM, and Slurm has forgotten why"),
    UNKNOWN: (
        Cause.UNKNOWN,
        "is not known to Slurm any more, and neither accounting nor an exit file says how it ended. "
        "It may have succeeded",
    ),
}
#: Slurm puts its own error numbers where a signal goes. This one is "could not connect IO".
_OUTPUT_NOT_OPENED = 53
_LAST_SIGNAL = 31
#: These judge a job by the nodes that its partition has now. Where dynamic nodes come and go, they can pass.
_FITS_NO_NODES = ("PartitionConfig", "PartitionNodeLimit", "BadConstraints")
_NEVER_FITS = re.compile(
    r"PartitionTimeLimit|MaxMemPerLimit|InvalidQOS|(QOS|Account)NotAllowed"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+"
)
_NEVER_COMES = ("DependencyNeverSatisfied", "ReservationDeleted", "ReservationInvalid")
_HELD_AFTER_FAILURES = ("JobHoldMaxRequeue", "launch failed requeued held", "user env retrieval failed requeued held")
#: Google's codes for a stockout or a full quota, as a failed resume writes them in a job's admin comment.
_STOCKOUT = re.compile(r"RESOURCE_(POOL_)?EXHAUSTED|INSUFFICIENT_CAPACITY|STOCKOUT|QUOTA_EXCEEDED|VM_MIN_COUNT_NOT")


class Problem(BaseModel):
    cause: Cause
    #: It follows the job's name in a sentence.
    text: str


class JobStatus(BaseModel):
    """A whole job. For an array, ``record`` is the element that decides: a live one, or else the first that failed."""

    record: JobRecord
    #: How many of an array's elements are in each state.
    elements: dict[str, int] = {}
    #: The first few elements that did not succeed.
    failed_elements: list[str] = []
    #: Where the ending was read, if the controller had forgotten it.
    recovered_from: str = ""
    #: It has fitted no nodes for so long that none are expected any more.
    out_of_grace: bool = False

    @property
    def label(self) -> str:
        return f"Slurm job {self.record.job_id}"

    @property
    def state(self) -> JobState:
        if self.record.live:
            return JobState.STOPPING if self.record.state == "COMPLETING" else JobState.RUNNING
        return JobState.SUCCEEDED if self.record.state == "COMPLETED" else JobState.FAILED

    @property
    def progress(self) -> str:
        """Say what a live job is doing, in words that follow "is"."""
        record = self.record
        if record.state == "PENDING":
            text = f"pending ({record.reason})" if record.reason else "pending"
            text += f", expected to start at {record.started_at:%Y-%m-%d %H:%M} UTC" if record.started_at else ""
        elif record.state == "CONFIGURING":
            text = f"waiting for {record.nodes} to boot"
        else:
            text = record.state.lower() + (f" on {record.nodes}" if record.nodes and not self.elements else "")
        if record.restarts:
            text += f"; requeued {record.restarts} time{'s' * (record.restarts > 1)}"
        return text + self._tally() + (self.remark if record.waiting else "")

    @property
    def fits_no_nodes(self) -> bool:
        record = self.record
        return record.state == "PENDING" and record.reason in _FITS_NO_NODES and "," not in record.partition

    @property
    def obstacle(self) -> Problem | None:
        """Why waiting for a live job is of no use, if that is certain."""
        reason = self.record.reason
        if self.record.state == REVOKED:
            text = "has moved to another cluster of the federation; use a connection to that cluster"
            return Problem(cause=Cause.REQUEST, text=text)
        if self.record.state != "PENDING":
            return None
        # With several partitions the reason is that of the last one tried, and another may only be busy.
        if self.out_of_grace or (_NEVER_FITS.fullmatch(reason) and "," not in self.record.partition):
            limits = f"the limits of partition {self.record.partition}, its account and its QOS"
            return Problem(cause=Cause.REQUEST, text=f"can never start ({reason}); compare its options with {limits}")
        if reason in _NEVER_COMES:
            return Problem(cause=Cause.REQUEST, text=f"can never start ({reason})")
        if reason in _HELD_AFTER_FAILURES:
            text = f"is held by Slurm after failing to launch ({reason}){self.remark}"
            return Problem(cause=Cause.CAPACITY if self.stocked_out else Cause.NODE, text=text)
        return None

    @property
    def has_begun(self) -> bool:
        # A job whose nodes failed to boot is COMPLETING for a moment too, on its way back into the queue.
        return bool({self.record.state, *self.elements} - {"PENDING", "CONFIGURING", "COMPLETING"})

    @property
    def remark(self) -> str:
        """What a failed resume or an administrator has told the job, to go at the end of a sentence."""
        return f"; {self.record.admin_comment.removeprefix('mlfleet: ')}" if self.record.admin_comment else ""

    @property
    def stocked_out(self) -> bool:
        return bool(_STOCKOUT.search(self.record.admin_comment))

    @property
    def problem(self) -> Problem:
        """What went wrong with a job that has failed."""
        cause, text = _ENDINGS.get(self.record.state) or self._failure()
        if cause is Cause.NODE:
            cause, text = Cause.CAPACITY if self.stocked_out else cause, text + self.remark
        if self.failed_elements:
            text = f"has elements that did not succeed{self._tally()}. Element {self.failed_elements[0]} {text}"
        return Problem(cause=cause, text=text)

    def error(self, problem: Problem, *, retryable: bool) -> FleetError:
        kind = NoCapacity if problem.cause is Cause.CAPACITY else WorkFailed
        return kind(f"{self.label} {problem.text}", retryable=retryable, details=self.details(problem.cause))

    def details(self, cause: Cause) -> dict[str, Any]:
        return self.result() | {"cause": cause.value, "reason": self.record.reason}

    def result(self) -> dict[str, Any]:
        record = self.record
        times = {
            "submitted_at": record.submitted_at,
            "started_at": record.started_at if record.nodes and not record.waiting else None,
            "ended_at": None if record.live else record.ended_at,
        }
        exited = record.state in ("COMPLETED", "FAILED", TERMINATED) and not record.signal
        return {
            "job_id": record.job_id,
            "name": record.name,
            "state": record.state,
            "partition": record.partition,
            "nodes": record.nodes,
            **{name: time and time.isoformat() for name, time in times.items()},
            "exit_code": record.exit_code if exited else None,
            "restarts": record.restarts,
            "work_dir": record.work_dir,
            "output": record.output_path,
        } | ({"elements": self.elements, "failed_elements": self.failed_elements} if self.elements else {})

    def _failure(self) -> tuple[Cause, str]:
        record = self.record
        if not record.nodes:
            return Cause.REQUEST, f"was turned down by Slurm ({record.reason})"
        if record.signal == _OUTPUT_NOT_OPENED:
            fix = "its folder must exist on the nodes, so set the connection's jobs_dir or the option output"
            return Cause.REQUEST, f"could not open its output file {record.output_path} on {record.nodes}; {fix}"
        if record.signal > _LAST_SIGNAL:
            return Cause.NODE, f"could not be launched on {record.nodes} ({record.reason})"
        ending = f"was killed by signal {record.signal}" if record.signal else f"exited with {record.exit_code}"
        return Cause.SCRIPT, f"{ending} on {record.nodes}; its output is in {record.output_path}"

    def _tally(self) -> str:
        counts = ", ".join(f"{count} {state.lower()}" for state, count in sorted(self.elements.items()))
        return f" ({counts})" if counts else ""

"""What Slurm knows of its nodes and jobs, the same for every version and transport."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

POWER_FLAGS = frozenset({"POWER_DOWN", "POWERING_UP", "POWERING_DOWN", "POWERED_DOWN"})
_LIVE_JOB_STATES = frozenset({"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "STOPPED", "SUSPENDED"})


class NodeChange(StrEnum):
    """What ``scontrol update state=`` can ask of a node."""

    DOWN = "DOWN"
    DRAIN = "DRAIN"
    RESUME = "RESUME"
    POWER_UP = "POWER_UP"
    POWER_DOWN = "POWER_DOWN"
    POWER_DOWN_FORCE = "POWER_DOWN_FORCE"


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    #: The base state and the flags together, such as IDLE, CLOUD and POWERED_DOWN. Slurm 22.05 reports
    #: MIXED as ALLOCATED.
    state: frozenset[str]
    reason: str = ""
    reason_changed_at: datetime | None = None
    boot_time: datetime | None = None
    address: str = ""
    hostname: str = ""

    def has(self, *any_of: str) -> bool:
        return not self.state.isdisjoint(any_of)

    @property
    def busy(self) -> bool:
        """A job holds the node."""
        return self.has("ALLOCATED", "MIXED")

    @property
    def wanted(self) -> bool:
        """Slurm is waiting for this node's machine.

        A job's node shows POWERED_DOWN for a second before POWERING_UP, and a node that was taken down keeps
        POWERING_UP until ResumeTimeout.
        """
        if self.has("DOWN", "POWER_DOWN", "POWERING_DOWN"):
            return False
        return self.has("POWERING_UP", "POWER_UP") or (self.busy and self.has("POWERED_DOWN"))

    @property
    def going_down(self) -> bool:
        """Slurm is powering the node down, and ignores a request to power it up until SuspendTimeout has passed."""
        return self.has("POWERING_DOWN") or (self.has("POWER_DOWN") and not self.busy)

    @property
    def present_reason(self) -> str:
        """Slurm keeps a reason until a node is resumed. One of ours says nothing of a node that has booted since."""
        booted_since = self.boot_time and self.reason_changed_at and self.boot_time > self.reason_changed_at
        return "" if booted_since and self.reason.startswith("mlfleet: ") and not self.has("DRAIN") else self.reason

    @property
    def ready(self) -> bool:
        """The node's slurmd has registered, and the node can run work."""
        unfit = self.has("DRAIN", "FAIL", "NOT_RESPONDING", "INVALID_REG", "REBOOT_ISSUED", *POWER_FLAGS)
        return self.has("IDLE", "ALLOCATED", "MIXED") and not unfit

    @property
    def state_text(self) -> str:
        bases = ("DOWN", "IDLE", "ALLOCATED", "MIXED", "ERROR", "FUTURE", "UNKNOWN")
        return "+".join(sorted(self.state, key=lambda word: (word not in bases, word)))


@dataclass(frozen=True, slots=True)
class SlurmJob:
    job_id: int
    #: One word, as ``squeue`` shows it: a job whose nodes are booting is CONFIGURING.
    state: str
    #: Empty while the job is pending.
    nodes: tuple[str, ...] = ()
    partition: str = ""
    #: None if there is no limit.
    time_limit: timedelta | None = None
    #: A requeued job keeps its id and may get the same nodes; this tells its attempts apart.
    restarts: int = 0
    admin_comment: str = ""
    #: When it was submitted or last requeued.
    queued_at: datetime | None = None

    @property
    def live(self) -> bool:
        """The job holds nodes or may yet get some."""
        return self.state in _LIVE_JOB_STATES

"""The interface between the loop and a system."""

from __future__ import annotations

import logging
from abc import abstractmethod
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, Field

from mlfleet.core.frozen import Frozen
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.steps import Done, Fail, Memory, Notes, Step
from mlfleet.core.secrets import hide_in_log

SnapshotT = TypeVar("SnapshotT")

# Airflow routes this logger to the task's log, on a worker and in a triggerer alike.
task_log = logging.getLogger("airflow.task.mlfleet")
task_log.addFilter(hide_in_log)


class Restart(StrEnum):
    """Why a task that has run before is starting again."""

    RETRY = "retry"
    CLEAR = "clear"
    CLEAR_AFTER_SUCCESS = "clear_after_success"


class Terms(Frozen):
    """What one try of a task is bound by. It is fixed when the try starts, so a handover changes nothing."""

    owner: Owner
    started_at: datetime
    #: When the task instance's first try started. None for one that the first release started.
    first_started_at: datetime | None = None
    deadline: datetime | None = None
    poll_interval: float = 30
    try_number: int = 1
    #: Run by ``airflow tasks test``, whose run is deleted afterwards: the janitor cannot ask about it.
    throwaway: bool = False
    #: The executor lets the task resume before the worker that deferred it has exited.
    resumes_safely: bool = False

    def overdue(self, now: datetime) -> bool:
        return self.deadline is not None and now >= self.deadline


class Goal(BaseModel, Generic[SnapshotT]):
    """What a task wants of an outside system. Its fields travel to the triggerer as JSON.

    Any method may run twice, or in two processes at once. Raising ``TryAgain`` backs off and starts the
    pass over. What other errors do, and when ``cancel`` is called, is in ``core/reconcile/withdrawal.py``.
    """

    #: Whether other tasks of the run can read its memory, as an XCom.
    publishes_memory: ClassVar[bool] = False

    terms: Terms
    #: Narrow the type in a subclass. A change is stored before the next step, which from a triggerer
    #: costs a trip through a worker.
    memory: Memory = Memory()
    #: Narrow the type in a subclass.
    notes: Notes = Field(default_factory=Notes)

    @property
    def has_work(self) -> bool:
        """Whether this try has started or adopted something that ``cancel`` would stop."""
        return False

    @property
    def work_name(self) -> str:
        """The name of the task's one job or ticket, if it has such a thing. It may not exist yet."""
        return ""

    @property
    def next_deadline(self) -> datetime | None:
        """When a triggerer should have ended the present wait."""
        return self.terms.deadline

    @property
    def work_deadline(self) -> datetime | None:
        """When the work has certainly ended by its own limit, if it has one."""
        return None

    @property
    def stop_grace(self) -> timedelta:
        """How long the work may take to end once the deadline has passed. SageMaker allows 120 s, then uploads."""
        return timedelta(minutes=15)

    def begin(self, restart: Restart | None) -> Memory:
        """Return the memory that this try starts with; ``self.memory`` is the last try's. Pure."""
        return type(self.memory)() if restart is Restart.CLEAR_AFTER_SUCCESS else self.memory

    def fresh_memory(self, generation: int) -> Memory:
        """Return the memory with which a part begins, whose work is to be named for this number."""
        return type(self.memory)()

    def must_store(self, stored: Any) -> bool:
        """Say whether a changed memory is worth a trip from the triggerer to a worker. If not, it is stored later."""
        return True

    @abstractmethod
    async def observe(self) -> SnapshotT:
        """Read the outside world. A failed or partial read raises; it is never "nothing there"."""

    @abstractmethod
    def decide(self, snapshot: SnapshotT, now: datetime) -> Step:
        """Choose the next step, the deadline included. Pure: no I/O and no clock."""

    def keep_part(self, key: int, ending: Done | Fail | None = None) -> None:
        """Copy a part's memory and notes into this goal's own, with its ending if it has ended."""
        raise NotImplementedError(f"{type(self).__name__} runs parts but has no keep_part()")

    async def cancel(self) -> None:
        """Withdraw what this task started, without waiting for it to end. There may be only seconds."""

    async def accompany(self) -> None:
        """Do side work, such as following a log, beside the loop. It is cancelled when the loop leaves."""

    async def wrap_up(self) -> None:
        """Finish the side work once the task has its verdict. An error here is only logged."""

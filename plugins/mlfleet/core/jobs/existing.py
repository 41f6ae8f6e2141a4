"""The rules for a job that something else started: awaiting it, and stopping it. A system looks, stops and judges."""

from __future__ import annotations

from abc import abstractmethod
from datetime import datetime, timedelta
from typing import ClassVar, Generic

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TimedOut
from mlfleet.core.jobs.state import JobState, JobT, Sighting
from mlfleet.core.reconcile.goal import Goal, Restart
from mlfleet.core.reconcile.steps import Act, Fail, Memory, Step, Wait


class ExistingMemory(Memory):
    #: This try has sent a stop, so an ending from now on may be its doing.
    stop_asked: bool = False
    stop_answered: bool = False


class ExistingJob(Goal[Sighting[JobT]], Generic[JobT]):
    """A sighting's ``status`` is a whole sentence about the job."""

    #: How long a job that was only just made may stay out of sight.
    settle_time: ClassVar[timedelta] = timedelta(seconds=10)

    memory: ExistingMemory = ExistingMemory()

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    async def stop(self) -> None:
        """Ask the job to stop. That it has ended already is no error."""

    @abstractmethod
    def judge(self, sighting: Sighting[JobT], now: datetime) -> Step:
        """Decide what the job's state means for the task, leaving aside stops and the deadline."""

    def begin(self, restart: Restart | None) -> ExistingMemory:
        return type(self.memory)()

    async def _send_stop(self) -> None:
        self.memory = self.memory.but(stop_asked=True)  # Set first: the stop may take effect and lose its reply.
        await self.stop()
        self.memory = self.memory.but(stop_answered=True)

    def may_yet_appear(self, now: datetime) -> Wait | None:
        settling = now < self.terms.started_at + self.settle_time and not self.terms.overdue(now)
        return Wait(f"Waiting for {self.label} to become visible", seconds=2) if settling else None


class AwaitJob(ExistingJob[JobT], Generic[JobT]):
    """Wait for a job's end. It is stopped only at the deadline, and only with ``stop_on_timeout``."""

    stop_on_timeout: bool = False

    def decide(self, snapshot: Sighting[JobT], now: datetime) -> Step:
        step = self.judge(snapshot, now)
        if isinstance(step, Fail) and snapshot.state is JobState.FAILED and self.memory.stop_asked:
            details = step.error.details | ({"cause": "timeout"} if "cause" in step.error.details else {})
            return Fail(TimedOut(f"The deadline passed, so {self.label} was stopped", details=details))
        # A job that is already ending is waited for, since it may yet succeed.
        if not isinstance(step, Wait) or not self.terms.overdue(now) or snapshot.state is JobState.STOPPING:
            return step
        if self.stop_on_timeout and snapshot.state is JobState.RUNNING:
            return Act.calling(f"Stopping {self.label}: the deadline has passed", self._send_stop)
        return Fail(TimedOut(f"The deadline passed, and nothing was stopped. {step.reason}"))

    async def cancel(self) -> None:
        if self.stop_on_timeout and self.terms.overdue(utcnow()):
            await self.stop()


class StopJob(ExistingJob[JobT], Generic[JobT]):
    """Stop a job, and by default wait for its end. ``judge`` is asked only when nothing is left to wait for."""

    wait: bool = True

    def decide(self, snapshot: Sighting[JobT], now: datetime) -> Step:
        stop = Act.calling(f"Stopping {self.label}", self._send_stop)
        if snapshot.state is JobState.RUNNING and not self.memory.stop_answered:
            return stop
        if snapshot.state not in (JobState.RUNNING, JobState.STOPPING) or not self.wait:
            return self.judge(snapshot, now)
        if self.terms.overdue(now):
            return Fail(TimedOut(f"The deadline passed, and {self.label} has still not ended. {snapshot.status}"))
        return stop if snapshot.state is JobState.RUNNING else Wait(snapshot.status)

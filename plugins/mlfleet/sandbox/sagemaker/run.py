"""What every job that really runs has in common: a thread, local processes, their logs, and stopping."""

from __future__ import annotations

import logging
import math
import os
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.environment import offline
from mlfleet.sandbox.processes import Child, end
from mlfleet.sandbox.sagemaker.jobs import Job
from mlfleet.sandbox.sagemaker.output import Lines, LogStream, find_metrics
from mlfleet.sandbox.sagemaker.transfers import JobFailed

MOST_PROCESSES = 16

T = TypeVar("T")
log = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 120.0
_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Program:
    """A process to start in ``folder``. Its output goes to the log stream of ``host``, each line after ``prefix``."""

    command: Sequence[str]
    variables: Mapping[str, str]
    folder: Path
    host: str
    prefix: str = ""


@dataclass
class Process:
    program: Program
    child: Child
    lines: Lines


class Run(ABC):
    """Starts at once, in a thread. ``move`` is the stand-in's, and ``model`` is a transform job's."""

    #: Whether a toolkit stands between the program and its log, and cuts lines.
    cuts_lines = False

    def __init__(
        self, job: Job, aws: AwsStandIn, move: Callable[..., None], model: Mapping[str, Any], log_delay: float = 0
    ) -> None:
        self._log_delay = log_delay
        self._job = job
        self._aws = aws
        self._move = move
        self._model = model
        self._metrics: dict[str, float] = {}
        self._streams: dict[str, LogStream] = {}
        self._stopping = threading.Event()
        self._abandoned = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def abandon(self) -> None:
        """Kill the program, and return once it is gone."""
        self._abandoned.set()
        self._stopping.set()
        self._thread.join()

    @abstractmethod
    def _work(self, folder: Path) -> str:
        """Do the job in an empty folder. Return its last status, or raise ``JobFailed``."""

    def _run(self) -> None:
        reason = None
        try:
            with tempfile.TemporaryDirectory(prefix="mlfleet-job-") as folder:
                ending = self._work(Path(folder).resolve())
        except JobFailed as failure:
            ending, reason = "Failed", str(failure)
        except Exception:
            log.exception("The sandbox could not run %s", self._job.name)
            ending, reason = "Failed", "InternalServerError: We encountered an internal error. Please try again."
        self._move(self._job.name, ending, reason=reason, metrics=self._metrics)
        while any(stream.late for stream in self._streams.values()) and not self._abandoned.wait(_TICK_SECONDS):
            for stream in self._streams.values():
                stream.deliver()

    def _advance(self, secondary: str) -> None:
        self._move(self._job.name, "Stopping" if self._stopping.is_set() else secondary)

    def _execute(self, programs: Sequence[Program], logs: Path) -> tuple[str, Process | None]:
        """Run until all have ended or one has failed. Return the job's ending, and that one."""
        self._advance("Training")
        common = container_environment()
        processes: list[Process] = []
        try:
            for number, each in enumerate(programs):
                child = Child(
                    each.command, env={**common, **each.variables}, log=logs / f"log-{number}", cwd=each.folder
                )
                processes.append(Process(each, child, Lines(child.log, cuts=self.cuts_lines)))
            outcome = self._supervise(processes)
        except (FileNotFoundError, PermissionError) as error:
            raise JobFailed(f"ClientError: The sandbox cannot start {error.filename}: {error.strerror}") from None
        finally:
            end([each.child for each in processes], grace=0)
        self._publish(processes, ended=True)
        return outcome

    def _supervise(self, processes: Sequence[Process]) -> tuple[str, Process | None]:
        ending, kill_at = "Completed", math.inf
        limit_at, at_limit = self._job.limit()
        stop_at = time.monotonic() + limit_at - (self._job.started_at or self._job.created_at)
        while time.monotonic() < kill_at and not self._abandoned.wait(_TICK_SECONDS):
            codes = [each.child.process.poll() for each in processes]
            self._publish(processes, ended=False)
            if ending == "Completed" and any(codes):
                return ending, next(each for each, code in zip(processes, codes, strict=True) if code)
            if None not in codes:
                break
            if ending == "Completed" and (self._stopping.is_set() or time.monotonic() >= stop_at):
                ending = "Stopped" if self._stopping.is_set() else at_limit
                kill_at = time.monotonic() + _STOP_GRACE_SECONDS
                self.stop()
                self._advance("Stopping")
                for each in processes:
                    each.child.family()  # Noted now, so that those it leaves behind can still be ended.
                    each.child.process.terminate()
        return "Stopped" if self._abandoned.is_set() else ending, None

    def _stream(self, host: str) -> LogStream:
        if host not in self._streams:
            name = f"{self._job.name}/{host}-{int(self._job.created_at)}"
            group = f"/aws/sagemaker/{self._job.kind}Jobs"
            self._streams[host] = LogStream(self._aws.client("logs"), group, name, self._log_delay)
        return self._streams[host]

    def _publish(self, processes: Sequence[Process], *, ended: bool) -> None:
        definitions = self._job.request.get("AlgorithmSpecification", {}).get("MetricDefinitions", [])
        for each in processes:
            lines = [each.program.prefix + line for line in each.lines.read(ended=ended)]
            self._metrics |= find_metrics(definitions, self._stream(each.program.host).put(lines))


def container_environment() -> dict[str, str]:
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)))
    return offline(os.environ) | {"PATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}


def within_limit(processes: Sequence[T]) -> Sequence[T]:
    if len(processes) > MOST_PROCESSES:
        raise JobFailed(f"ClientError: The sandbox runs at most {MOST_PROCESSES} processes a job, not {len(processes)}")
    return processes

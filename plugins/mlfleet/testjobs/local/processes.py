"""Run a job's processes, pass on what they print as it comes, and leave none of them behind."""

from __future__ import annotations

import os
import selectors
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from mlfleet.core.clock import monotonic

#: How long a script that was told to end may take, before it is killed.
GRACE_SECONDS = 5.0
#: A shell that outlives this command. Its input closes if the command dies, even of SIGKILL. It then deletes the
#: secrets' file ($0) and ends one runner ($1), after five seconds by force, with the help of Python ($2).
_WATCHDOG = f"""read _; rm -f -- "$0"; kill $1
for _ in 1 2 3 4 5; do sleep 1; kill -0 $1 || exit; done
"$2" -m {__name__} $1; kill -9 $1"""


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str]


class End(Enum):
    COMPLETED = auto()
    FAILED = auto()
    TIMED_OUT = auto()
    INTERRUPTED = auto()


def run_together(
    commands: Sequence[Command],
    folder: Path,
    *,
    timeout: float,
    show: Callable[[list[str]], None],
    is_interrupted: Callable[[], bool],
    secrets_file: Path,
) -> End:
    """Run the commands until all have ended. As on SageMaker, the first to fail ends the others.

    :param show: is given their output, some whole lines at a time.
    :param secrets_file: is deleted if this command is killed while they run.
    """
    give_up_at = monotonic() + timeout
    with ExitStack() as stack:
        group = _Group(stack.enter_context(selectors.DefaultSelector()), show)
        stack.callback(group.end)
        for command in commands:
            group.start(command, folder, secrets_file)
        while True:
            group.copy_output()
            statuses = group.statuses()
            if any(statuses) or None not in statuses:
                return End.FAILED if any(statuses) else End.COMPLETED
            if is_interrupted():
                return End.INTERRUPTED
            if monotonic() > give_up_at:
                return End.TIMED_OUT


class _Group:
    def __init__(self, selector: selectors.BaseSelector, show: Callable[[list[str]], None]) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._selector = selector
        self._show = show
        self._watchdogs: dict[subprocess.Popen[bytes], subprocess.Popen[bytes]] = {}

    def start(self, command: Command, folder: Path, secrets_file: Path) -> None:
        # In a session of its own, so that the terminal's Ctrl-C reaches only this process, which then ends it in order.
        process = subprocess.Popen(
            command.arguments,
            cwd=folder,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._processes.append(process)
        assert process.stdout
        self._selector.register(process.stdout, selectors.EVENT_READ, bytearray())
        self._watchdogs[process] = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, secrets_file, str(process.pid), sys.executable],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def statuses(self) -> list[int | None]:
        for process, watchdog in self._watchdogs.items():
            if process.poll() is not None:
                watchdog.kill()  # The runner's process id is free now, and may go to another program.
        return [process.returncode for process in self._processes]

    def copy_output(self, seconds: float = 0.02) -> bool:
        """Show the whole lines that have come, and say whether there was anything to read."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            data = os.read(key.fd, 1 << 16)
            whole, newline, key.data[:] = (key.data + (data or b"\n" * bool(key.data))).rpartition(b"\n")
            if newline:
                self._show(whole.decode(errors="replace").split("\n"))
            if not data:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def end(self) -> None:
        for process in self._processes:
            process.terminate()
        try:
            self._wait(GRACE_SECONDS)
            for process in self._processes:
                if process.poll() is None:
                    _kill_descendants(process.pid)
            self._wait(2)
            while self.copy_output(0):
                pass
        finally:
            for process in (*self._processes, *self._watchdogs.values()):
                with process:
                    process.kill()

    def _wait(self, seconds: float) -> None:
        give_up_at = monotonic() + seconds
        while monotonic() < give_up_at and None in self.statuses():
            self.copy_output()


def _kill_descendants(pid: int) -> None:
    """Kill all that a runner has started. The runner itself is spared, so that it can still write its record."""
    import psutil  # Late: it is seldom needed, and every run would wait for it.

    with suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


if __name__ == "__main__":  # For the watchdog.
    _kill_descendants(int(sys.argv[1]))

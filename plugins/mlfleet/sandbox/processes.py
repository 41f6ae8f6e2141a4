"""Child processes that end with their owner, descendants included."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")


class Child:
    """A process in a session of its own, so that Ctrl-C reaches only its owner, who then ends it."""

    def __init__(self, command: Sequence[str], *, env: Mapping[str, str], log: Path, cwd: Path | None = None) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._root = psutil.Process(self.process.pid)
        self._known = {self._root}

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def family(self) -> list[psutil.Process]:
        """Return the process and its live descendants, also those seen earlier and orphaned since."""
        for member in list(self._known):
            with suppress(psutil.Error):
                self._known.update(member.children(recursive=True))
        self._known = {member for member in self._known if _alive(member)}
        return list(self._known)

    def send(self, signal_number: int) -> None:
        """Signal the whole family."""
        for member in self.family():
            with suppress(psutil.Error):
                member.send_signal(signal_number)

    def tail(self, lines: int = 30) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-lines:])


def end(children: Iterable[Child], *, grace: float = 5.0) -> None:
    """Ask each process to end, and kill what is left of its family after ``grace`` seconds."""
    children = list(children)
    for child in children:
        child.send(signal.SIGCONT)
        if grace:
            child.process.terminate()
    with suppress(TimeoutError):
        wait_until(lambda: not any(child.family() for child in children), "the processes to end", grace)
    for child in children:
        # Frozen first, so that none can start another between the listing and the kill.
        child.send(signal.SIGSTOP)
        child.send(signal.SIGKILL)
        child.process.wait()
    wait_until(lambda: not any(child.family() for child in children), "the killed processes to go", 30)


def wait_until(check: Callable[[], T | None], what: str, timeout: float = 60, interval: float = 0.02) -> T:
    """Return the first true value of ``check``, or raise TimeoutError."""
    give_up_at = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() >= give_up_at:
            raise TimeoutError(f"Gave up after {timeout:g} s waiting for {what}")
        time.sleep(interval)
    return value


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

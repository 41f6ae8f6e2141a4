"""Send a process's output to CloudWatch Logs, and find its metrics, as SageMaker does."""

from __future__ import annotations

import ctypes
import math
import re
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f]")
_LONGEST_EVENT = 60_000
_EVENTS_PER_BATCH = 500


class LogStream:
    """A stream that exists from its first line on. Each line reaches it ``delay`` seconds after it was printed."""

    def __init__(self, logs: Any, group: str, name: str, delay: float = 0) -> None:
        self._delay = delay
        #: The events that are on their way, each with the time at which it was printed.
        self.late: deque[tuple[float, str]] = deque()
        self._logs = logs
        self._where = {"logGroupName": group, "logStreamName": name}
        self._created = False

    def put(self, lines: Iterable[str]) -> list[str]:
        """Store lines, and return them as stored: a control character becomes its octal code, such as ``#011``."""
        escaped = [_CONTROL.sub(lambda found: f"#{ord(found[0]):03o}", line) for line in lines if line.strip()]
        events = [line[at : at + _LONGEST_EVENT] for line in escaped for at in range(0, len(line), _LONGEST_EVENT)]
        self.late.extend((time.time(), text) for text in events)
        self.deliver()
        return events

    def deliver(self) -> None:
        events = []
        while self.late and self.late[0][0] + self._delay <= time.time():
            printed_at, text = self.late.popleft()
            events.append({"timestamp": int(printed_at * 1000), "message": text})
        if events and not self._created:
            with suppress(self._logs.exceptions.ResourceAlreadyExistsException):
                self._logs.create_log_group(logGroupName=self._where["logGroupName"])
            self._logs.create_log_stream(**self._where)
            self._created = True
        for start in range(0, len(events), _EVENTS_PER_BATCH):
            self._logs.put_log_events(**self._where, logEvents=events[start : start + _EVENTS_PER_BATCH])


class Lines:
    """Reads the lines that a file has gained.

    :param cuts: take a piece of a line for a line, as the training toolkit does with whatever a read of its pipe
        gives. Here a piece must have waited for one read, so that a write is never caught halfway.
    """

    def __init__(self, file: Path, *, cuts: bool = False) -> None:
        self._cuts = cuts
        self._size = 0
        self.last = ""
        self._file = file
        self._offset = 0

    def read(self, *, ended: bool) -> list[str]:
        with self._file.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        waited, self._size = self._size == self._offset + len(data), self._offset + len(data)
        data = data if ended or (self._cuts and waited) else data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        lines = [line for line in data.decode(errors="replace").split("\n") if line.strip()]
        self.last = lines[-1].strip() if lines else self.last
        return lines


def find_metrics(definitions: Sequence[Mapping[str, str]], events: Iterable[str]) -> dict[str, float]:
    """Return each metric's last finite value, from its first match in a line, as a 32-bit float."""
    found = {}
    for event in events:
        for metric in definitions:
            with suppress(ValueError, IndexError, TypeError, re.error):
                match = re.search(metric["Regex"], event)
                if match and math.isfinite(value := ctypes.c_float(float(match[1])).value):
                    found[metric["Name"]] = value
    return found

"""Read a SageMaker job's log from its start, and go on reading while lines may still be on their way."""

from __future__ import annotations

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial

from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.clients.retry import patiently
from mlfleet.testjobs.runner.console import Console
from mlfleet.testjobs.runner.records import JobOutput, Lines

#: How long one call is repeated while CloudWatch throttles or is away. Starting over would repeat every page.
_PATIENCE_SECONDS = 120
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 3.0
#: SageMaker logs a control character as # and its octal code. These are backspace, tab, return and escape.
_ESCAPE = re.compile(r"#(010|011|015|033)")
#: Up to the line after this one, the toolkit repeats the hyperparameters, which may be named like a metric.
_SCRIPT_STARTS = "Invoking script with the following command:"
_LONGEST_PREAMBLE = 20_000


async def runners_output(group: LogGroup, job_name: str, is_awaited: Callable[[], bool]) -> JobOutput:
    console = Console()
    async for stream, lines in _follow(group, job_name, is_awaited):
        for part in await asyncio.to_thread(console.read, stream, lines):
            yield part
    for part in console.finish():
        yield part


async def plain_output(group: LogGroup, job_name: str, is_awaited: Callable[[], bool]) -> JobOutput:
    """Read the log of a job that had no runner. Each instance counts as a rank."""
    preambles = defaultdict[str, _Preamble](_Preamble)
    async for stream, lines in _follow(group, job_name, is_awaited):
        yield Lines(_place(stream)[0], preambles[stream].after(lines))
    for stream, preamble in preambles.items():
        yield Lines(_place(stream)[0], preamble.held or [])


class _Preamble:
    """Holds a stream's first lines back until it is known whether they are the toolkit's."""

    def __init__(self) -> None:
        self.held: list[str] | None = []

    def after(self, lines: list[str]) -> list[str]:
        if self.held is None:
            return lines
        held = self.held = self.held + [line for line in lines if line.strip()]
        start = next((place + 2 for place, line in enumerate(held) if line.startswith(_SCRIPT_STARTS)), 0)
        if start > len(held) or (not start and len(held) < _LONGEST_PREAMBLE):
            return []
        self.held = None
        return held[start:]


async def _follow(
    group: LogGroup, job_name: str, is_awaited: Callable[[], bool]
) -> AsyncIterator[tuple[str, list[str]]]:
    tokens, pause = dict[str, str | None](), _FIRST_PAUSE
    while True:
        for stream in sorted(await patiently(partial(group.streams, f"{job_name}/"), _PATIENCE_SECONDS), key=_place):
            while True:
                token = tokens.get(stream)
                read = partial(group.page, stream, token, excused="", startFromHead=True)
                page = await patiently(read, _PATIENCE_SECONDS)
                if text := "\n".join(event["message"] for event in page["events"]):
                    yield stream, _ESCAPE.sub(lambda code: chr(int(code[1], 8)), text).split("\n")
                tokens[stream] = page.get("nextForwardToken", token)
                if tokens[stream] == token:
                    break
        if not is_awaited():
            return
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _place(stream: str) -> tuple[int, str]:
    """A stream is ``<job>/algo-2-<time>``, and an instance that restarts gets another."""
    host = re.search(r"/algo-([0-9]+)", stream)
    return int(host[1]) - 1 if host else 0, stream

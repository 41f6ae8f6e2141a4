"""Run an argument list on this machine, with no shell."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mlfleet.core.errors import TryAgain

COMMAND_SECONDS = 120.0


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: bytes
    stderr: bytes


Runner = Callable[[Sequence[str]], Awaitable[Finished]]


async def run_here(command: Sequence[str]) -> Finished:
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        return Finished(127, b"", f"{command[0]}: {error.strerror}".encode())
    try:
        async with asyncio.timeout(COMMAND_SECONDS):
            stdout, stderr = await process.communicate()
    except TimeoutError:
        raise TryAgain(f"A Slurm command gave no answer within {COMMAND_SECONDS:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                process.kill()
    return Finished(await process.wait(), stdout, stderr)

"""Run Slurm's commands as argument lists, on this machine or through any other runner."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mlfleet.core.airflow import metrics
from mlfleet.core.errors import FleetError, TryAgain, WrongRequest
from mlfleet.slurm.controller import replies
from mlfleet.slurm.controller.settings import ConnectionSettings

COMMAND_SECONDS = 120.0
CANNOT_RUN = (126, 127)


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def message(self) -> str:
        return (self.stderr + b"\n" + self.stdout[-2000:]).decode(errors="replace").strip()


#: Takes the arguments and the standard input.
Runner = Callable[[Sequence[str], bytes], Awaitable[Finished]]


class Commands:
    """One connection's commands, with its ``bin_dir``, ``slurm_conf`` and ``sudo_user``."""

    def __init__(self, conn_id: str, settings: ConnectionSettings, runner: Runner) -> None:
        self.conn_id = conn_id
        self.settings = settings
        self._runner = runner

    async def output(self, program: str, *arguments: str, env: Sequence[str] = ()) -> bytes:
        """Run one of Slurm's programs, and raise its error if it fails."""
        done = await self.run(program, *arguments, env=env)
        if done.status:
            raise self.error(program, done)
        return done.stdout

    async def run(self, program: str, *arguments: str, env: Sequence[str] = (), stdin: bytes = b"") -> Finished:
        """Run one of Slurm's programs. ``env`` holds arguments for the ``env`` command."""
        metrics.count("calls", call=f"slurm.{program}")
        settings = self.settings
        # sudo empties the environment, so the variables are set after it.
        env = [*env, f"SLURM_CONF={settings.slurm_conf}"] if settings.slurm_conf else env
        path = posixpath.join(settings.bin_dir or "", program)
        return await self._runner([*self._sudo(), *(["env", *env] if env else []), path, *arguments], stdin)

    async def shell(self, script: str, *arguments: str, stdin: bytes = b"") -> Finished:
        """Run a fixed shell script where the commands run. Users' text goes in ``arguments``, never in the script."""
        return await self._runner([*self._sudo(), "sh", "-c", script, "sh", *arguments], stdin)

    def error(self, program: str, done: Finished) -> FleetError:
        if not 0 < done.status <= max(CANNOT_RUN):
            return TryAgain(f"{self.where(program)} was cut short (exit status {done.status})")
        if done.status in CANNOT_RUN or done.message.startswith("sudo:") or "fatal:" in done.message:
            return WrongRequest(
                f"{self.where(program)} cannot run: {replies.one_line(done.message)}; "
                "check the connection's bin_dir, slurm_conf and sudo_user"
            )
        return replies.error_for(done.message or f"exit status {done.status}", self.where(program))

    def where(self, program: str) -> str:
        return f"{program} on connection {self.conn_id!r}"

    def _sudo(self) -> list[str]:
        return ["sudo", "-n", "-u", self.settings.sudo_user, "--"] if self.settings.sudo_user else []


async def run_here(command: Sequence[str], stdin: bytes, *, env: Mapping[str, str] | None = None) -> Finished:
    pipe = asyncio.subprocess.PIPE
    source = pipe if stdin else asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(*command, stdin=source, stdout=pipe, stderr=pipe, env=env)
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        return Finished(127, b"", f"{command[0]}: {error.strerror}".encode())
    try:
        async with asyncio.timeout(COMMAND_SECONDS):
            stdout, stderr = await process.communicate(stdin or None)
    except TimeoutError:
        raise TryAgain(f"A Slurm command gave no answer within {COMMAND_SECONDS:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                process.kill()
    return Finished(await process.wait(), stdout, stderr)

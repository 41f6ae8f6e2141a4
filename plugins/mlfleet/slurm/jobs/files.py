"""Files on the cluster, reached through the shell that runs Slurm's commands."""

from __future__ import annotations

import posixpath
import re

from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.slurm.controller import replies
from mlfleet.slurm.controller.commands import Commands
from mlfleet.slurm.jobs.request import Options, as_arguments

_DEFAULT_JOBS_DIR = "mlfleet-jobs"


class ClusterFiles:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    async def jobs_dir(self) -> str:
        """Make the connection's folder for jobs, and return its absolute path."""
        given = (self._commands.settings.jobs_dir or _DEFAULT_JOBS_DIR).removeprefix("~/")
        script = 'case $1 in /*) ;; *) cd ;; esac && mkdir -p -- "$1" && CDPATH= cd -- "$1" && pwd'
        if not self._commands.settings.jobs_dir:  # A folder that the user names may be shared on purpose.
            script += " && chmod go= ."
        return (await self.shell("make jobs_dir", script, given)).decode(errors="replace").splitlines()[-1]

    async def read(self, path: str, offset: int, limit: int) -> tuple[bytes, int]:
        """Return up to ``limit`` bytes from ``offset``, and the file's size. A file that is not there is empty."""
        script = 'if [ -f "$1" ]; then wc -c <"$1" && tail -c "+$2" <"$1" | head -c "$3"; else echo 0; fi'
        size, _, data = (await self.shell(f"read {path}", script, path, str(offset + 1), str(limit))).partition(b"\n")
        if not size.strip().isdigit():
            raise TryAgain(f"Connection {self._commands.conn_id!r} did not give the size of {path}")
        return data, int(size)

    async def sizes(self, folder: str, pattern: str) -> dict[str, int]:
        """Return the size of each of the folder's files whose name matches, by path."""
        script = r'[ ! -d "$1" ] || find -H "$1" -maxdepth 1 -type f -name "$2" -printf "%s %p\0"'
        listed = (await self.shell(f"list {folder}", script, folder, pattern)).decode(errors="replace")
        return {path: int(size) for size, path in re.findall(r"([0-9]+) ([^\0]+)\0", listed)}

    async def has_pyxis(self) -> bool:
        return b"--container-image" in await self._commands.output("srun", "--help")

    async def could_run(self, options: Options) -> bool:
        """Ask whether Slurm can name a time at which a job with these options would start. Nothing is submitted."""
        done = await self._commands.run("sbatch", "--test-only", *as_arguments(options), "--wrap=true")
        if done.status and isinstance(error := self._commands.error("sbatch", done), TryAgain):
            raise error
        return not done.status

    async def gather(self, folder: str, pattern: str) -> bytes:
        """Return the content of all the folder's files whose names match."""
        script = 'find "$1"/. -maxdepth 1 -type f -name "$2" -exec cat {} +'
        return await self.shell(f"read {folder}", script, folder, pattern)

    async def write(self, path: str, data: bytes, offset: int = 0) -> None:
        """Write one part of a file, and drop whatever followed it. So it is safe to repeat."""
        script = 'mkdir -p -- "$1" && truncate -s "$3" -- "$2" && cat >>"$2" && wc -c <"$2"'
        size = await self.shell(f"write {path}", script, posixpath.dirname(path), path, str(offset), stdin=data)
        if size.split()[-1:] != [str(offset + len(data)).encode()]:
            raise TryAgain(f"Only a part of {path} arrived on connection {self._commands.conn_id!r}")

    async def shell(self, purpose: str, script: str, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run a fixed script. Whatever it makes, only the connection's user can read."""
        done = await self._commands.shell(f"umask 077; {script}", *arguments, stdin=stdin)
        if done.status:
            error = WrongRequest if 0 < done.status < 128 else TryAgain
            cause = replies.one_line(done.stderr.decode(errors="replace")) or f"exit status {done.status}"
            raise error(f"Connection {self._commands.conn_id!r}: cannot {purpose}: {cause}")
        return done.stdout

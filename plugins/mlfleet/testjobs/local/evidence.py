"""What a job on this machine has left, as the judge reads it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from mlfleet.testjobs.backends.outputs import MAX_FILE_BYTES, OutputFile, too_large
from mlfleet.testjobs.local.job import HOSTS, LOGS, LocalJob
from mlfleet.testjobs.model import Expectation, JobSummary
from mlfleet.testjobs.runner.folder import read_folder
from mlfleet.testjobs.runner.records import JobOutput


class LocalEvidence:
    def __init__(self, job: LocalJob) -> None:
        self._job = job

    def log(self, test: Expectation, job: JobSummary, is_awaited: Callable[[], bool]) -> JobOutput:
        """Nothing arrives late here, so nothing is waited for."""
        return read_folder(_Disk(), str(self._job.folder / LOGS))

    async def outputs(self, test: Expectation, job: JobSummary, names: Collection[str]) -> list[OutputFile]:
        found = []
        for host in range(test.instances):
            for name in names:
                path, where = self._job.folder / HOSTS / f"{host}/output/data/{name}", f"instance {host + 1}"
                if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
                    found.append(too_large(name, where))
                elif path.is_file():
                    found.append(OutputFile(name, path.read_bytes(), where=where))
        return found

    async def keep_junit(self, uri: str, report: bytes) -> None:
        Path(uri).write_bytes(report)  # noqa: ASYNC240 - nothing else is waiting for this loop


class _Disk:
    async def sizes(self, folder: str, pattern: str) -> dict[str, int]:
        return {str(path): path.stat().st_size for path in Path(folder).glob(pattern)}  # noqa: ASYNC240

    async def gather(self, folder: str, pattern: str) -> bytes:
        return b"".join(path.read_bytes() for path in Path(folder).glob(pattern))  # noqa: ASYNC240

    async def read(self, path: str, offset: int, limit: int) -> tuple[bytes, int]:
        with Path(path).open("rb") as file:  # noqa: ASYNC230
            file.seek(offset)
            return file.read(limit), file.seek(0, 2)

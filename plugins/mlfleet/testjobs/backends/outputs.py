"""The files that a script wrote under ``SM_OUTPUT_DATA_DIR``: its JUnit report, and results."""

from __future__ import annotations

import io
import posixpath
import tarfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass

MAX_ARCHIVE_BYTES = 256 << 20
MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class OutputFile:
    name: str
    content: bytes = b""
    #: Why it was not read.
    problem: str = ""
    #: The host that wrote it, where the backend keeps hosts apart.
    where: str = ""


def too_large(name: str, where: str = "") -> OutputFile:
    return OutputFile(name, problem=f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", where=where)


def extract(archive: bytes, names: Collection[str]) -> list[OutputFile]:
    """Return those of the files that a job's ``output.tar.gz`` has."""
    found = []
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for member in tar:
                for name in names:
                    if member.isfile() and posixpath.normpath(member.name) == posixpath.normpath(name):
                        file = tar.extractfile(member) if member.size <= MAX_FILE_BYTES else None
                        found.append(OutputFile(name, file.read()) if file else too_large(name))
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        return [OutputFile(name, problem=f"the job's output.tar.gz cannot be read: {error}") for name in names]
    return found

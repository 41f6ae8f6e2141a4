"""A checkout's matrix and code as ``mlfleet test --upload`` sends them, and digests by which two checkouts compare."""

from __future__ import annotations

import gzip
import hashlib
import io
import os
import tarfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import fingerprint
from mlfleet.core.inputs import config
from mlfleet.core.inputs.archive import pack_source
from mlfleet.core.inputs.source import MAX_SOURCE_BYTES, MAX_SOURCE_FILES
from mlfleet.testjobs.matrix.model import Cell, Names, load_matrix
from mlfleet.testjobs.matrix.source import Source, Sources

MAX_UPLOAD_BYTES = 16 << 20
#: Sealed and in base64, a part stays under 1 MiB, the most that nginx lets through by default.
PART_BYTES = 512 << 10
#: The parts are XComs of the run's last task, so Airflow itself deletes them when that task starts.
HOLDING_TASK = "notify"
#: The ``purpose`` for which an upload is sealed.
SEALED_FOR = "upload"
#: The plan's XCom with its ``digests``.
DIGESTS_KEY = "digests"
_TAR_BYTES = MAX_SOURCE_BYTES + MAX_SOURCE_FILES * 2048


@dataclass(frozen=True)
class Packed:
    archive: bytes
    files: int
    warnings: list[str]


def part_key(number: int) -> str:
    return f"upload_{number}"


def matrix_in(include: Path, name: str) -> Path:
    """Return a matrix's file, which must lie in the project: the folder above ``include``."""
    with suppress(OSError, RuntimeError, ValueError):
        path = config.resolve(name, include)
        inside = any(path.resolve().is_relative_to(each.resolve()) for each in (include, include.parent))
        if inside and not os.path.isabs(name) and path.is_file():
            return path
    raise WrongRequest(f"matrix: {include} has no file {name[:200]!r}; an upload needs a path from that folder")


def pack(include: Path, name: str, variables: Mapping[str, Any], names: Names, tags: Names) -> Packed:
    """Pack the matrix, and the code of the tests that are picked."""
    project, file, sources = include.parent, matrix_in(include, name), Sources(include, confined=True)
    matrix, origin = load_matrix(file, variables)
    found: dict[Path, Source] = {}
    for test in matrix.pick(names, tags):
        with prefixed(f"{origin}: tests: {test.name!r}: "):
            if test.script:
                source = sources.find(test.script, test.source)
                found[source.folder] = source
    members = {Path(os.path.normpath(each)) for source in found.values() for each in source.listing.members}
    members.add(Path(os.path.normpath(file)))
    for outside in (each for each in members if not each.is_relative_to(project)):
        raise WrongRequest(f"{origin}: {outside} is not in {project}; give a path inside that folder")
    # Airflow's side lists the folders again, and must come to the same files.
    above = {folder for each in members for folder in each.parents if folder.is_relative_to(project)}
    rules = {path for folder in above if (path := folder / ".gitignore").is_file() and not path.is_symlink()}
    sent = sorted(members | rules)
    if len(sent) > MAX_SOURCE_FILES or len(archive := pack_source(project, sent)) > MAX_UPLOAD_BYTES:
        largest = max(sent, key=lambda path: path.stat().st_size)
        raise WrongRequest(
            f"{origin}: source: the upload is over the limit of {MAX_UPLOAD_BYTES >> 20} MiB packed and "
            f"{MAX_SOURCE_FILES:,} files. Its largest file is {largest}; move data out, or list it in .gitignore"
        )
    return Packed(archive, len(sent), sources.warnings)


def unpack(archive: bytes, project: Path) -> Path:
    """Write an upload into an empty folder, and return its include folder. Only plain files and folders are taken."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(archive)) as zipped:
            whole = zipped.read(_TAR_BYTES + 1)
        if len(whole) > _TAR_BYTES:
            raise WrongRequest(f"upload: unpacked, it is over the limit of {MAX_SOURCE_BYTES >> 20} MiB")
        with tarfile.open(fileobj=io.BytesIO(whole), mode="r:") as tar:
            for number, member in enumerate(tar):
                if number >= MAX_SOURCE_FILES:
                    raise WrongRequest(f"upload: it holds more than {MAX_SOURCE_FILES:,} files")
                _write(member, whole, project)
        # So that no .gitignore above the folder applies.
        (project / ".git").mkdir(exist_ok=True)
        (project / "include").mkdir(exist_ok=True)
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise WrongRequest(f"upload: it cannot be unpacked: {error}") from None
    return project / "include"


def _write(member: tarfile.TarInfo, whole: bytes, project: Path) -> None:
    path = PurePosixPath(member.name)
    if path.is_absolute() or ".." in path.parts:
        raise WrongRequest(f"upload: {member.name[:200]!r} leads out of its folder")
    if member.issparse() or not (member.isfile() or member.isdir()):
        raise WrongRequest(f"upload: {member.name[:200]!r} is a link or a device; send only plain files")
    (project / (path if member.isdir() else path.parent)).mkdir(parents=True, exist_ok=True)
    if member.isfile():
        (project / path).write_bytes(whole[member.offset_data : member.offset_data + member.size])
        (project / path).chmod(0o755 if member.mode & 0o100 else 0o644)


def digests(name: str, picked: Iterable[Cell], sources: Sources) -> dict[str, Any]:
    """Describe the files on Airflow's side that a run uses, for ``differences``."""
    code = [(test.script, test.source) for test in picked if test.script]
    by_folder = {sources.find(*each).folder: each for each in code}
    return {
        "matrix": name,
        "digest": fingerprint(repr(config.read(name, "matrix")[0])),
        "code": [[script, source, _digest(sources.find(script, source))] for script, source in by_folder.values()],
    }


def differences(ran: Mapping[str, Any], include: Path) -> list[str]:
    """Name what a checkout has otherwise than it ran. A folder that does not hold the matrix is no checkout."""
    try:
        file = matrix_in(include, ran["matrix"])
    except WrongRequest:
        return []
    sources, found = Sources(include), {ran["matrix"]: True}
    with suppress(WrongRequest):
        found[ran["matrix"]] = fingerprint(repr(config.read(file, "matrix")[0])) != ran["digest"]
    for script, source, digest in ran["code"]:
        found[folder := f"{source or PurePosixPath(script).parent}/"] = True
        with suppress(WrongRequest, OSError):
            found[folder] = _digest(sources.find(script, source)) != digest
    return [name for name, differs in found.items() if differs]


def _digest(source: Source) -> str:
    """Unlike an archive's digest, it does not depend on the machine's zlib, line endings or file modes."""
    files = (path for path in source.listing.members if path.is_file())
    return fingerprint(
        {
            path.relative_to(source.folder).as_posix(): hashlib.sha256(
                path.read_bytes().replace(b"\r\n", b"\n")
            ).hexdigest()
            for path in files
        }
    )

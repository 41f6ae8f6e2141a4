"""Find every matrix in an include folder, and when each one runs."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config, documents
from mlfleet.testjobs.matrix.model import Matrix, load_matrix
from mlfleet.testjobs.matrix.values import cron_expression

#: When a matrix runs whose schedule cannot be read. Such a run costs nothing, and fails with the cause.
_NIGHTLY = "0 2 * * *"


class Timing(NamedTuple):
    schedule: str | None = None
    #: Why the matrix does not load.
    problem: str = ""


def timing_of(matrix: str, usual: str | None) -> Timing:
    """Say when a matrix runs. ``usual`` is for one that has no ``schedule`` key."""
    try:
        document, loaded = config.read(matrix, "matrix")[0], load_matrix(matrix)[0]
    except WrongRequest as error:
        return Timing(_schedule_of_broken(config.resolve(matrix), usual), str(error))
    return Timing(loaded.schedule if "schedule" in document else usual)


def scheduled_matrices(folder: Path, *, besides: str) -> dict[str, Timing]:
    """Return the matrices that run by themselves. One that links also lead to counts once, under its own path."""
    timings, seen, real = {}, {config.resolve(besides).resolve()}, folder.resolve()
    for name, loaded in sorted(matrices(folder).items(), key=lambda item: (real / item[0]).resolve() != real / item[0]):
        if (file := (folder / name).resolve()) not in seen:
            seen.add(file)
            if isinstance(loaded, WrongRequest):
                timings[name] = Timing(_schedule_of_broken(file, None), str(loaded))
            else:
                timings[name] = Timing(loaded.schedule)
    return {name: timing for name, timing in timings.items() if timing.schedule}


def _schedule_of_broken(path: Path, usual: str | None) -> str | None:
    """A matrix that was meant to run by itself goes on doing so, since a night with no run would go unnoticed."""
    try:
        written = config.read(path, path.name)[0].get("schedule", usual)
        return cron_expression(str(written).strip()) if written not in (None, "") else None
    except ValueError:
        return _NIGHTLY
    except WrongRequest:
        return usual or (_NIGHTLY if _mentions(path, b"schedule") else None)


def matrices(folder: Path) -> dict[str, Matrix | WrongRequest]:
    """Return each document that has a ``tests`` key, by its path in the folder: its matrix, or why it is none."""
    found = {}
    for path in config.walk(folder, config.DOCUMENT_SUFFIXES):
        with suppress(OSError):
            if loaded := _load(path, path.stat().st_mtime_ns):
                found[path.relative_to(folder).as_posix()] = loaded
    return found


@lru_cache(maxsize=256)
def _load(path: Path, modified_at: int) -> Matrix | WrongRequest | None:
    try:
        return load_matrix(path)[0] if "tests" in config.read(path, path.name)[0] else None
    except WrongRequest as error:
        # A file that cannot even be parsed may have been a matrix. Its text is the only clue.
        return error if _mentions(path, b"tests") else None


def _mentions(path: Path, word: bytes) -> bool:
    """Search no more than a matrix may hold: the file may be a large data set, and every DAG parse comes here."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return word in file.read(documents.MAX_BYTES).replace(b"\0", b"")  # UTF-16 pads each letter with a zero.

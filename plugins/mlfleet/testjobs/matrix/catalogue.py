"""Find every matrix in an include folder."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config
from mlfleet.testjobs.matrix.model import Matrix, load_matrix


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
        return error if b"tests" in path.read_bytes() else None

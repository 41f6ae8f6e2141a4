"""Pack a training script with its folder, as script mode wants it."""

from __future__ import annotations

import gzip
import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from mlfleet.core.errors import WrongRequest

MAX_SOURCE_BYTES = 100 << 20


def pack(folder: Path) -> bytes:
    """Return a ``sourcedir.tar.gz``. The same files give the same bytes, so its hash tells a changed script."""
    size = 0
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", mtime=0) as zipped, tarfile.open(fileobj=zipped, mode="w") as tar:
        for path in _files(folder):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            try:
                member.size = path.stat().st_size
                member.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
                if (size := size + member.size) > MAX_SOURCE_BYTES:
                    raise WrongRequest(
                        f"{folder} holds more than {MAX_SOURCE_BYTES >> 20} MiB; give the script a folder without data"
                    )
                with path.open("rb") as file:
                    tar.addfile(member, file)
            except OSError as error:
                raise WrongRequest(f"cannot read {path}: {error.strerror}") from None
    return buffer.getvalue()


def _files(folder: Path) -> Iterator[Path]:
    # Hidden files are left out: they are where credentials and editors' leftovers live.
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)

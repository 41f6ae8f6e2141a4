"""Pack a file or a folder as a ``.tar.gz``. The same files give the same bytes, so a hash of them shows an edit."""

from __future__ import annotations

import gzip
import io
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.source import MAX_SOURCE_BYTES, list_source, walk


def pack_source(folder: Path, members: Iterable[Path] | None = None) -> bytes:
    """Pack a script's folder: the given members, or else all that ``list_source`` sends."""
    buffer = io.BytesIO()
    _write(folder, list_source(folder).members if members is None else members, buffer, MAX_SOURCE_BYTES)
    return buffer.getvalue()


def pack(path: Path, into: IO[bytes], *, limit: int) -> None:
    """Write the archive of a file, or of a whole folder. A folder's contents lie at its top, and links are followed.

    :param limit: the most bytes that the files may hold together.
    """
    _write(path, walk(path) if path.is_dir() else [path], into, limit)


def _write(path: Path, members: Iterable[Path], into: IO[bytes], limit: int) -> None:
    root = path if path.is_dir() else path.parent
    with gzip.GzipFile("", "wb", fileobj=into, mtime=0) as zipped, tarfile.open(fileobj=zipped, mode="w") as tar:
        try:
            size = 0
            for each in members:
                member = tarfile.TarInfo(each.relative_to(root).as_posix())
                member.mode = 0o755 if each.stat().st_mode & 0o100 else 0o644
                if each.is_dir():
                    member.type = tarfile.DIRTYPE
                    tar.addfile(member)
                    continue
                member.size = each.stat().st_size
                if (size := size + member.size) > limit:
                    raise WrongRequest(f"{path} holds more than {limit >> 20} MiB; give a folder without data")
                with each.open("rb") as file:
                    tar.addfile(member, file)
        except OSError as error:
            raise WrongRequest(f"cannot read {error.filename or path}: {error.strerror}") from None

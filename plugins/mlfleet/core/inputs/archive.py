"""Pack a file or a folder as a ``.tar.gz``. The same files give the same bytes, so a hash of them shows an edit."""

from __future__ import annotations

import gzip
import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mlfleet.core.errors import WrongRequest

MAX_SOURCE_BYTES = 100 << 20


def pack_source(folder: Path) -> bytes:
    """Pack a script's folder, without its hidden files: they are where credentials and editors' leftovers live."""
    buffer = io.BytesIO()
    pack(folder, buffer, limit=MAX_SOURCE_BYTES, hidden=False)
    return buffer.getvalue()


def pack(path: Path, into: IO[bytes], *, limit: int, hidden: bool) -> None:
    """Write the archive. A folder's contents lie at its top, and links are followed.

    :param limit: the most bytes that the files may hold together.
    :param hidden: whether to include names that start with a dot, and ``__pycache__``.
    """
    root = path if path.is_dir() else path.parent
    with gzip.GzipFile("", "wb", fileobj=into, mtime=0) as zipped, tarfile.open(fileobj=zipped, mode="w") as tar:
        try:
            size = 0
            for each in _members(path, hidden, ()) if path.is_dir() else [path]:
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


def _members(folder: Path, hidden: bool, above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files under a folder, and its empty folders."""
    if (real := folder.resolve()) in above:
        raise WrongRequest(f"{folder} is a link to a folder that holds it; remove the link")
    inside = sorted(each for each in folder.iterdir() if hidden or not each.name.startswith((".", "__pycache__")))
    if above and not inside:
        yield folder
    yield from filter(Path.is_file, inside)
    for each in filter(Path.is_dir, inside):
        yield from _members(each, hidden, (*above, real))

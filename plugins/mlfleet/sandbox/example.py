"""The example's data: handwritten digits in tar shards, or whatever the user has put in their place.

The images are "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998, UCI Machine
Learning Repository), as scikit-learn ships them.
"""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mlfleet.core.errors import WrongRequest

DIGITS = "digits"


def shards(include: Path) -> Iterator[tuple[str, str, bytes]]:
    """Yield the bucket, name and content of each file under ``shards/<bucket>/``, and of the digits."""
    folder = include / "shards"
    if not (folder / DIGITS).is_dir():
        yield from ((DIGITS, name, content) for name, content in digit_shards().items())
    for path in sorted(folder.rglob("*")):
        bucket, *parts = path.relative_to(folder).parts
        if not path.is_file() or any(part.startswith(".") for part in (bucket, *parts)):
            continue
        if not parts:
            raise WrongRequest(f"{path}: move it into a folder named for its bucket, such as {folder / DIGITS}")
        yield bucket, "/".join(parts), path.read_bytes()


@cache
def digit_shards() -> dict[str, bytes]:
    """Return one shard per digit: the worst order to learn from."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    packed = {}
    for digit in range(10):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as shard:
            for number in (labels == digit).nonzero()[0]:
                _add(shard, f"{number:04}.cls", str(digit).encode())
                _add(shard, f"{number:04}.pixels", images[number].astype("uint8").tobytes())
        packed[f"shard-{digit:02}.tar"] = buffer.getvalue()
    return packed


def _add(shard: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    shard.addfile(member, io.BytesIO(content))

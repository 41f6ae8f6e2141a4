"""The shipped ``dags/`` and ``include/``."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from mlfleet.core.errors import WrongRequest

FOLDERS = ("dags", "include")


def shipped() -> Path:
    """Return the folder that holds them: inside an installed wheel, or the root of a checkout."""
    package = Path(__file__).parent
    for root in (package / "_project", package.parent.parent):
        if (root / "dags" / "training_tests.py").exists():
            return root
    raise WrongRequest("This copy of mlfleet came without its dags/ and include/; install it from a wheel")


def copy_into(target: Path) -> Iterator[tuple[Path, bool]]:
    """Copy each file that is not there yet. Yield its path within the target, and whether it was written."""
    root = shipped()
    for source in sorted(file for folder in FOLDERS for file in (root / folder).rglob("*")):
        name = source.relative_to(root)
        if source.is_file() and "__pycache__" not in name.parts:
            yield name, _copy_if_absent(source, target / name)


def _copy_if_absent(source: Path, target: Path) -> bool:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() or target.is_symlink():
            return False
        with source.open("rb") as original, target.open("xb") as copy:
            shutil.copyfileobj(original, copy)
    except OSError as error:
        raise WrongRequest(f"Cannot write {target}: {error.strerror}: {error.filename}") from None
    return True

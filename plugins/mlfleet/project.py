"""The shipped ``dags/`` and ``include/``, and the folder in which commands keep their state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mlfleet.core.errors import WrongRequest

FOLDERS = ("dags", "include")
SUITE_DAG = "training_tests.py"
MATRIX_FILE = "training_tests.yaml"
STATE_FOLDER = ".sandbox"


def shipped() -> Path:
    """Return the folder that holds them: inside an installed wheel, or the root of a checkout."""
    package = Path(__file__).parent
    for root in (package / "_project", package.parent.parent):
        if (root / "dags" / SUITE_DAG).exists():
            return root
    raise WrongRequest("This copy of mlfleet came without its dags/ and include/; install it from a wheel")


def copy_into(target: Path, *, suite_only: bool = False) -> Iterator[tuple[Path, bool]]:
    """Write each file that is not there yet. Yield its path within the target, and whether it was written."""
    root = shipped()
    if suite_only:
        files = {name: root / name for name in (Path("dags", SUITE_DAG), Path("include/matrix.schema.json"))}
        files |= _files(Path(__file__).with_name("starter"))
    else:
        files = _files(root)
    contents = {name: file.read_bytes() for name, file in sorted(files.items())}
    contents[Path(".gitignore")] = f"{STATE_FOLDER}/\n__pycache__/\n".encode()
    for name, content in contents.items():
        yield name, _write_if_absent(target / name, content)


def state_folder(root: Path) -> Path:
    """Make the folder for reports and the sandbox's passwords. It has git ignore it, whatever the project says."""
    folder = root.absolute() / STATE_FOLDER
    _write_if_absent(folder / ".gitignore", b"*\n")
    return folder


def _files(root: Path) -> dict[Path, Path]:
    found = {file.relative_to(root): file for folder in FOLDERS for file in (root / folder).rglob("*")}
    return {name: file for name, file in found.items() if file.is_file() and "__pycache__" not in name.parts}


def _write_if_absent(target: Path, content: bytes) -> bool:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() or target.is_symlink():
            return False
        with suppress(FileExistsError), target.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise WrongRequest(f"Cannot write {target}: {error.strerror}: {error.filename}") from None
    return True

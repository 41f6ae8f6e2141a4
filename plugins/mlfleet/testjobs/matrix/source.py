"""Find a test's ``script`` and the ``source`` folder that goes with it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from mlfleet.core.airflow import settings
from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.inputs import config
from mlfleet.core.inputs.source import Listing, list_source
from mlfleet.core.text import first_few, printable

_NAMED_KEYS = 20


@dataclass(frozen=True)
class Source:
    folder: Path
    #: The script's path from the folder.
    program: str
    listing: Listing


class Sources:
    """Finds the code of many tests, and lists each folder once.

    :param include: where relative paths start; by default the include folder.
    :param confined: also a test with no ``source`` must keep its script and its links inside the project, which is
        the folder above ``include``.
    """

    def __init__(self, include: Path | None = None, *, confined: bool = False) -> None:
        self._include = include or settings.include_folder()
        self._project = self._include.parent
        self._confined = confined
        self._listings: dict[tuple[Path, Path | None], Listing] = {}
        self._found: dict[tuple[str, str | None], Source] = {}

    def find(self, script: str, source: str | None = None) -> Source:
        if (script, source) not in self._found:
            self._found[script, source] = self._find(script, source)
        return self._found[script, source]

    @property
    def warnings(self) -> list[str]:
        """What to tell the user before the folders that were found are sent."""
        keys = sorted({printable(str(key)) for listing in self._listings.values() for key in listing.keys})
        said = (
            f"Left out, as each looks like a key file: {first_few(keys, _NAMED_KEYS)}. Give a script its keys under "
            "secrets. To send such a file anyway, add the line !NAME to .gitignore"
        )
        return [said] if keys else []

    def _find(self, script: str, source: str | None) -> Source:
        path = self._path("script", script, confined=self._confined)
        folder = self._path("source", source, confined=True) if source else path.parent
        if source and not folder.is_dir():
            raise WrongRequest(f"source: there is no folder {folder}; give a path from the include folder")
        if not path.is_file():
            raise WrongRequest(f"script: there is no file {path}; give a path from the include folder")
        if not (inner := path.parent.resolve()).is_relative_to(folder.resolve()):
            raise WrongRequest(f"script: {path} is not in its source, {folder}; give a source that holds it")
        program = (inner.relative_to(folder.resolve()) / path.name).as_posix()
        within = folder if source else self._project if self._confined else None
        if (folder, within) not in self._listings:
            with prefixed("source: " if source else "script: "):
                self._listings[folder, within] = list_source(folder, within=within)
        if folder / program not in (listing := self._listings[folder, within]).members:
            raise WrongRequest(f"script: {path} would not be sent, as it is hidden or in .gitignore; change that")
        return Source(folder, program, listing)

    def _path(self, field: str, given: str, *, confined: bool) -> Path:
        try:
            path = config.resolve(given.replace("\\", "/"), self._include)
            real = path.resolve()
        except (RuntimeError, ValueError, OSError) as error:
            raise WrongRequest(f"{field}: {given[:200]!r} is not a path that can be opened: {error}") from None
        if confined and not any(real.is_relative_to(each.resolve()) for each in (self._project, self._include)):
            raise WrongRequest(f"{field}: {given!r} leads out of {self._project}; give a path inside that folder")
        return path

"""Which files of a folder of code are sent to a job: not the hidden ones, nor what git ignores, nor keys."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from mlfleet.core.errors import WrongRequest

MAX_SOURCE_BYTES = 100 << 20
MAX_SOURCE_FILES = 20_000

_KEY_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.+\.(pem|key|p8|p12|pfx|jks|keystore|ppk|keytab)|.*_accesskeys\.csv"
    r"|credentials(\.json)?|client_secret.*\.json|service[-_]?account.*\.json|kaggle\.json|kubeconfig|airflow\.cfg",
    re.IGNORECASE,
)
_KEY_TEXT = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----|(?i:aws_secret_access_key) *= *[\w/+]{40}")
_PUBLIC_TEXT = re.compile(rb"-----BEGIN [A-Z ]*(CERTIFICATE|PUBLIC KEY)")
#: Code and prose that quote a key's first line are not key files, so only these kinds are searched.
_SEARCHED_SUFFIXES = ("", ".json", ".txt", ".asc", ".env", ".ini", ".cfg", ".bak")
_SEARCHED_BYTES = 16 << 10

#: Each .gitignore that applies, with its folder. The deepest comes first, since it has the last word.
_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


@dataclass
class Listing:
    #: The files and the empty folders that are sent.
    members: list[Path] = field(default_factory=list)
    #: The files that are left out because they look like keys.
    keys: list[Path] = field(default_factory=list)


def list_source(folder: Path, *, within: Path | None = None) -> Listing:
    """Say what is sent of a folder. With ``within``, a link that leads out of that folder is refused."""
    real = folder.resolve()

    @cache
    def rules(inner: Path) -> _Rules:
        if inner == folder:
            return _rules_from_above(real)
        return _own_rules(inner, real / inner.relative_to(folder)) + rules(inner.parent)

    def is_wanted(path: Path) -> bool:
        # Hidden files are where credentials and editors' leftovers live.
        hidden = path.name.startswith((".", "__pycache__"))
        if hidden or _is_ignored(real / path.relative_to(folder), path.is_dir(), rules(path.parent)):
            return False
        _check_link(path, within)
        return True

    listing, size = Listing(), 0
    try:
        for path in walk(folder, is_wanted):
            if path.is_file() and _looks_like_a_key(path) and not _is_asked_for(path, rules(path.parent)):
                listing.keys.append(path)
                continue
            listing.members.append(path)
            size += path.stat().st_size if path.is_file() else 0
            if size > MAX_SOURCE_BYTES or len(listing.members) > MAX_SOURCE_FILES:
                limit = f"{MAX_SOURCE_BYTES >> 20} MiB" if size > MAX_SOURCE_BYTES else f"{MAX_SOURCE_FILES:,} files"
                raise WrongRequest(f"{folder} holds more than {limit}; move the data out, or list it in .gitignore")
    except OSError as error:
        raise WrongRequest(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return listing


def walk(folder: Path, is_wanted: Callable[[Path], bool] = bool, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under a folder, and its empty folders. Links are followed."""
    if (real := folder.resolve()) in above:
        raise WrongRequest(f"{folder} is a link to a folder that holds it; remove the link")
    inside = list(filter(is_wanted, sorted(folder.iterdir())))
    if above and not inside:
        yield folder
    yield from filter(Path.is_file, inside)
    for each in filter(Path.is_dir, inside):
        yield from walk(each, is_wanted, (*above, real))


def _check_link(path: Path, within: Path | None) -> None:
    if within and path.is_symlink() and not (path.exists() and path.resolve().is_relative_to(within.resolve())):
        raise WrongRequest(
            f"{path} is a link to {path.readlink()}, which is not in {within}; copy it in, or list it in .gitignore"
        )


def _rules_from_above(folder: Path) -> _Rules:
    """Return the rules of the folder and of those above it, as far as the repository's top if there is one."""
    chain = [folder, *folder.parents]
    tops = (place for place, each in enumerate(chain) if (each / ".git").exists())
    rules: _Rules = ()
    for each in reversed(chain[: next(tops, len(chain)) + 1]):
        # A folder that is asked for although git ignores it, such as a build's output, is not the repository's.
        rules = _own_rules(each, each) + (() if _is_ignored(each, True, rules) else rules)
    return rules


def _own_rules(folder: Path, known_as: Path) -> _Rules:
    if not (file := folder / ".gitignore").is_file():
        return ()
    lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return ((known_as, GitIgnoreSpec.from_lines(filter(_is_a_pattern, lines))),)


def _is_a_pattern(line: str) -> bool:
    """Git passes over a line that it cannot read, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in rules:
        if (ignored := spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include) is not None:
            return ignored
    return False


def _is_asked_for(path: Path, rules: _Rules) -> bool:
    """A line ``!name`` in a .gitignore sends a key that a test needs, such as a fixture."""
    lines = (str(getattr(pattern, "pattern", "")).strip() for _, spec in rules for pattern in spec.patterns)
    return f"!{path.name}" in lines


def _looks_like_a_key(path: Path) -> bool:
    named = bool(_KEY_NAME.fullmatch(path.name))
    if not named and path.suffix.lower() not in _SEARCHED_SUFFIXES:
        return False
    with path.open("rb") as file:
        start = file.read(_SEARCHED_BYTES)
    return bool(_KEY_TEXT.search(start)) or (named and not _PUBLIC_TEXT.search(start))

"""Load each file in the include folder as the task that uses it would. A system is imported only for its files."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config, documents
from mlfleet.core.registry import systems
from mlfleet.core.registry.systems import Extra, UserFile
from mlfleet.doctor.airflow_setup import Records
from mlfleet.doctor.findings import Finding, Level, describe, lacks


@dataclass
class Files:
    findings: list[Finding] = field(default_factory=list)
    #: The models of the files that loaded, by name.
    loaded: dict[str, Any] = field(default_factory=dict)


def check_files(folder: Path, records: Records) -> Files:
    files = Files()
    if not folder.is_dir():
        advice = "There is no such folder. Run 'mlfleet init', give --include, or set [mlfleet] include_folder"
        return Files([Finding(Level.PROBLEM, str(folder), advice)])
    for path in config.walk(folder, (*config.DOCUMENT_SUFFIXES, ".py")):
        name = path.relative_to(folder).as_posix()
        files.findings.append(_check(path, name, files.loaded))
    for _, kind in _kinds():
        if kind.name and kind.read_by in records.unpaused and not (folder / kind.name).exists():
            advice = f"There is no such file, and {kind.read_by} reads it. Write it, or pause that DAG"
            files.findings.append(Finding(Level.PROBLEM, kind.name, advice))
    return files


def _check(path: Path, name: str, loaded: dict[str, Any]) -> Finding:
    extra, load = _loader(path, name)
    if extra and not extra.installed:
        return Finding(Level.SKIPPED, name, lacks(extra))
    try:
        loaded[name], line = load(path)
    except Exception as error:
        # We cannot know who reads any other file, nor with which Python a script runs.
        level = Level.WARNING if load in (_script, _document) else Level.PROBLEM
        return Finding(level, name, describe(error).replace(f"{path}: ", "").replace(f"{path}, ", ""))
    return Finding(Level.OK, name, line)


def _kinds() -> list[tuple[Extra, UserFile]]:
    return [(system.extra, kind) for system in systems.declared() for kind in system.files]


def _loader(path: Path, name: str) -> tuple[Extra | None, Callable[[Path], tuple[Any, str]]]:
    if path.suffix.lower() == ".py":
        return None, _script
    try:
        keys = set(config.read(path, name)[0])
    except WrongRequest:
        keys = set()
    folder = name.rpartition("/")[0]
    matches = [
        *(pair for pair in _kinds() if pair[1].name == name),
        *(pair for pair in _kinds() if pair[1].has_key and pair[1].has_key in keys),
        *(pair for pair in _kinds() if pair[1].folder == folder),
    ]
    return (matches[0][0], matches[0][1].load) if matches else (None, _document)


def _script(path: Path) -> tuple[Any, str]:
    try:
        ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise WrongRequest(f"line {error.lineno}: {error.msg}") from None
    return None, "Its syntax is valid"


def _document(path: Path) -> tuple[Any, str]:
    documents.read_file(path)
    return None, "Its syntax is valid; no shipped DAG reads it by this name"

"""Settle what each test gets on this machine, and refuse what is missing before any test has started."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.text import suggestion
from mlfleet.testjobs.local.job import LocalTest
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.matrix.source import Sources

MAX_PROCESSES = 32
_ELSEWHERE = "; 'mlfleet test' runs it"


def obstacle(test: Cell) -> str | None:
    """Say why a test cannot run on this machine, whatever the user gives."""
    if test.endpoint:
        return "it needs a SageMaker endpoint, which this machine cannot host; 'mlfleet demo' or 'mlfleet test' runs it"
    if not test.script:
        return f"it has no script, and its image is not used on this machine{_ELSEWHERE}"
    if test.instances > MAX_PROCESSES:
        return f"it has {test.instances} instances, and at most {MAX_PROCESSES} run on this machine{_ELSEWHERE}"
    return None


def local_tests(
    matrix: Matrix, picked: Sequence[Cell], sources: Sources, folders: Mapping[str, Path], python: str
) -> dict[str, LocalTest]:
    """Return the picked tests that can run here, by name. ``folders`` stand in for the channels that they name."""
    found = {}
    for test in picked:
        if test.script and not obstacle(test):
            with prefixed(f"tests: {test.name!r}: "):
                source = sources.find(test.script, test.source)
                channels = {name: _folder(name, place, folders) for name, place in _channels(matrix, test).items()}
                found[test.name] = LocalTest(test, source, channels, _secrets(test), python)
                if (ranks := test.instances * found[test.name].ranks_per_host) > MAX_PROCESSES:
                    raise WrongRequest(f"hyperparameters: they ask for {ranks} ranks, and {MAX_PROCESSES} can run here")
    return found


def check_folders(matrix: Matrix, folders: Mapping[str, Path]) -> None:
    known = dict.fromkeys(name for test in matrix.tests for name in _channels(matrix, test))
    for name, folder in folders.items():
        if name not in known:
            raise WrongRequest(f"--channel: no test has the channel {name!r}; {suggestion(name, known)}")
        if not folder.is_dir():
            raise WrongRequest(f"--channel {name}: there is no folder {folder}")


def _channels(matrix: Matrix, test: Cell) -> dict[str, str]:
    return test.inputs("the reshard's output" if matrix.reshard else None)


def _folder(name: str, place: str, folders: Mapping[str, Path]) -> Path:
    if name in folders:
        return folders[name]
    if place.startswith("/") and Path(place).exists():
        return Path(place)
    raise WrongRequest(f"channels.{name}: {place} is not on this machine; give --channel {name}=FOLDER")


def _secrets(test: Cell) -> dict[str, str]:
    values = {}
    for name, key in test.secrets.items():
        if not (value := os.environ.get(name) or os.environ.get(f"AIRFLOW_VAR_{str(key).upper()}")):
            raise WrongRequest(f"secrets.{name}: on this machine it comes from your shell, so export {name}")
        values[name] = value
    return values

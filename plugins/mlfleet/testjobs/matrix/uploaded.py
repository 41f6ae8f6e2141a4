"""What an uploaded matrix may say. It brings the tests, and Airflow's own matrix decides what they can reach."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from mlfleet.core.grouping import grouped
from mlfleet.core.inputs import config
from mlfleet.testjobs.matrix.model import Cell, Matrix

_DECIDED = "the matrix on Airflow's side decides this, and {}; change it there first"
_OTHERWISE = _DECIDED.format("says otherwise")
#: The top-level keys whose values the upload decides. None of them gives access to anything.
_OWN_SETTINGS = ("variables", "prices", "schedule", "tests", "overridden")
#: These only pace the run, or act in one that feeds the baselines, so a difference needs no refusal.
_IGNORED_SETTINGS = ("poll_interval", "uploads", "bisect", "owners")
#: sbatch's options that only size or name a job.
_SIZING = ("cpus-per-", "gpus", "gres", "mem", "ntasks", "constraint", "exclusive", "job-name", "tmp")


def confined(uploaded: Matrix, own: Matrix, origin: str) -> Matrix:
    """Return the matrix to run, or refuse one that reaches for anything that Airflow's ``own`` does not have."""
    decided = [name for name in Matrix.model_fields if name not in _OWN_SETTINGS]
    given = [name for name in decided if name not in _IGNORED_SETTINGS and getattr(uploaded, name)]
    problems = [f"{name}: {_OTHERWISE}" for name in given if getattr(uploaded, name) != getattr(own, name)]
    connections = {None, *(owner.notify for owner in own.owners.values())}
    problems += [
        f"owners.{name}.notify: {_DECIDED.format('has no such connection')}"
        for name, owner in uploaded.owners.items()
        if owner.notify not in connections
    ]
    reach = _Reach(own)
    problems += dict.fromkeys(
        f"tests: {test.family!r}: {each}" for test in uploaded.tests for each in reach.check(test)
    )
    if problems:
        raise config.refusal(problems, origin)
    kept = {name: getattr(own, name) for name in decided}
    return uploaded.model_copy(update=kept | {"reshard": uploaded.reshard, "bisect": None})


class _Reach:
    """What the tests on Airflow's side can reach."""

    def __init__(self, own: Matrix) -> None:
        self._by_backend = grouped((test.runs_on, test) for test in own.tests)
        self._by_family = grouped(((test.runs_on, test.family), test) for test in own.tests)
        self._secrets = {key for test in own.tests for key in test.secrets.values()}
        places = {*own.outputs.values(), *(place for test in own.tests for place in test.channels.values() if place)}
        self._buckets = {_bucket(place) for place in places if not place.startswith("/")}
        self._folders = {posixpath.normpath(place) for place in places if place.startswith("/")}

    def check(self, test: Cell) -> Iterator[str]:
        for name, key in test.secrets.items():
            if key not in self._secrets:
                yield f"secrets.{name}: {_DECIDED.format(f'no test there names {key!r}')}"
        for name, place in test.channels.items():
            if place and not self._has(place):
                kind = "folder" if place.startswith("/") else "bucket"
                yield f"channels.{name}: {_DECIDED.format(f'uses no such {kind}')}"
        # A test keeps the settings of its namesake. A new one may copy those of any one test.
        models: Sequence[Cell] = self._by_family.get((test.runs_on, test.family)) or self._by_backend.get(
            test.runs_on, ()
        )
        if not models:
            yield f"runs_on: {_DECIDED.format(f'no test there runs on {test.runs_on}')}"
            return
        for field, read in _SETTINGS[test.runs_on].items():
            wanted = read(test)
            if not (models := [each for each in models if read(each) == wanted]):
                yield f"{field}: {_OTHERWISE}"
                return
        if test.endpoint and not self._may_serve(test):
            yield f"endpoint.config: {_OTHERWISE}"

    def _has(self, place: str) -> bool:
        if not place.startswith("/"):
            return _bucket(place) in self._buckets
        path = PurePosixPath(posixpath.normpath(place))
        return ".." not in place.split("/") and any(str(each) in self._folders for each in (path, *path.parents))

    def _may_serve(self, test: Cell) -> bool:
        assert test.endpoint
        models = self._by_family.get((test.runs_on, test.family), ())
        served = [each.endpoint for each in models if each.endpoint]
        served = served or [each.endpoint for each in self._by_backend[test.runs_on] if each.endpoint]
        # With no endpoint to copy, one may not be put outside a network that the job's config keeps to.
        return test.endpoint.config in ([each.config for each in served] or ([] if test.config else [{}]))


def _bucket(uri: str) -> str:
    return uri.split("/")[2]


def _other_options(test: Cell) -> Mapping[str, Any]:
    named = ((name.lstrip("-").replace("_", "-"), value) for name, value in test.slurm.options.items())
    return {name: str(value) for name, value in named if not name.startswith(_SIZING)}


_SETTINGS: Mapping[str, Mapping[str, Callable[[Cell], object]]] = {
    "sagemaker": {"config": lambda test: test.config},
    "slurm": {
        "slurm.conn_id": lambda test: test.slurm.conn_id,
        "slurm.pyxis": lambda test: bool(test.slurm.pyxis and test.image),
        "slurm.options": _other_options,
    },
}

"""Load each file in the include folder as the task that uses it would. A system is imported only for its files."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlfleet.core import config, documents
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.doctor.airflow_setup import Records
from mlfleet.doctor.findings import Finding, Level, describe, installed, lacks

MATRIX = "training_tests.yaml"
PLACES = "janitor.yaml"
CLUSTER = "slurm/config.yaml"
AGENTS = "jenkins/pools.yaml"

_DOCUMENTS = (".yaml", ".yml", ".json")
_READ_BY = {MATRIX: "training_tests", PLACES: "fleet_janitor", CLUSTER: "slurm_sync", AGENTS: "jenkins_autoscale"}

#: Returns the file's model, and a line about it.
Loader = Callable[[Path], tuple[Any, str]]


@dataclass
class Files:
    findings: list[Finding] = field(default_factory=list)
    #: The models of the files that loaded, by name.
    loaded: dict[str, Any] = field(default_factory=dict)


def check_files(folder: Path, records: Records) -> Files:
    files = Files()
    if not folder.is_dir():
        advice = "There is no such folder. Write one with 'mlfleet init', or set [mlfleet] include_folder"
        return Files([Finding(Level.PROBLEM, str(folder), advice)])
    for path in _walk(folder):
        name = path.relative_to(folder).as_posix()
        files.findings.append(_check(path, name, files.loaded))
    for name, dag_id in _READ_BY.items():
        if dag_id in records.unpaused and not (folder / name).exists():
            advice = f"There is no such file, and {dag_id} reads it. Write it, or pause that DAG"
            files.findings.append(Finding(Level.PROBLEM, name, advice))
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link may lead back up. Hidden names include the copies that Kubernetes keeps of a mounted folder.
        here = Path(parent).resolve()
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and not here.is_relative_to((here / name).resolve())
        )
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in (*_DOCUMENTS, ".py"))


def _check(path: Path, name: str, loaded: dict[str, Any]) -> Finding:
    extra, load = _kind(path, name)
    if extra and not installed(extra):
        return Finding(Level.SKIPPED, name, lacks(extra))
    try:
        loaded[name], line = load(path)
    except Exception as error:
        # We cannot know who reads any other file, nor with which Python a script runs.
        level = Level.WARNING if load in (_script, _document) else Level.PROBLEM
        return Finding(level, name, describe(error).replace(f"{path}: ", "").replace(f"{path}, ", ""))
    return Finding(Level.OK, name, line)


def _kind(path: Path, name: str) -> tuple[str | None, Loader]:
    by_folder: dict[str, tuple[str, Loader]] = {
        "dsort": ("dsort", _spec),
        "training": ("sagemaker", _training),
        "slurm": ("slurm", _cluster),
        "jenkins": ("jenkins", _agents),
    }
    folder = name.rpartition("/")[0]
    if path.suffix.lower() == ".py":
        return None, _script
    if name == PLACES:
        return None, _places
    if name == MATRIX or (not folder and _has_tests(path)):
        return "testjobs", _matrix
    return by_folder.get(folder, (None, _document))


def _has_tests(path: Path) -> bool:
    try:
        return {"tests", "reshard"} <= config.read(path, "matrix")[0].keys()
    except WrongRequest:
        return False


def _matrix(path: Path) -> tuple[Any, str]:
    from mlfleet.testjobs.plan import make_plan

    matrix = make_plan(path, None, Owner(deployment="doctor", dag_id="doctor", task_id="plan", run_id="check")).matrix
    return matrix, f"Tests: {len(matrix.tests)}"


def _places(path: Path) -> tuple[Any, str]:
    from mlfleet.janitor.places import Places

    places = config.load(Places, path, "places")
    return places, f"Places to sweep: {len(places.sagemaker) + len(places.dsort) + len(places.pools)}"


def _spec(path: Path) -> tuple[Any, str]:
    from mlfleet.dsort.spec import load_spec

    try:
        spec = load_spec(path)
    except WrongRequest as error:
        try:
            return load_spec(path, "s3://elsewhere/"), "A dSort spec, for tasks that give output_to"
        except WrongRequest:
            raise error from None
    return spec, f"A dSort spec that writes to {spec.output_uri}"


def _training(path: Path) -> tuple[Any, str]:
    from mlfleet.sagemaker.request import load_config

    training = load_config(path)
    for number, upload in enumerate(training.s3_operations.uploads):
        if not (source := config.resolve(upload.path)).exists():
            raise WrongRequest(f"S3Operations.S3Upload[{number}].Path: there is no {source}; correct the path")
    return training, "A training job"


def _cluster(path: Path) -> tuple[Any, str]:
    from mlfleet.slurm.cluster import Cluster

    cluster = Cluster.load(path)
    return cluster, f"Nodes of the cluster {cluster.name}: {sum(each.size for each in cluster.nodesets.values())}"


def _agents(path: Path) -> tuple[Any, str]:
    from mlfleet.jenkins.pools import Pools

    pools = config.load(Pools, path, "pools")
    return pools, f"Agent pools: {len(pools.pools)}"


def _script(path: Path) -> tuple[Any, str]:
    try:
        ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise WrongRequest(f"line {error.lineno}: {error.msg}") from None
    return None, "Its syntax is valid"


def _document(path: Path) -> tuple[Any, str]:
    documents.read_file(path)
    return None, "Its syntax is valid; no shipped DAG reads it by this name"

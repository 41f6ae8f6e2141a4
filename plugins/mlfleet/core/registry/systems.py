"""How a system declares itself to the janitor, the Fleet page, ``mlfleet doctor``, the provider and the pool.

Each package that has a ``system.py`` puts a ``SYSTEM`` in it. Every Airflow process imports those modules, so they
import no SDK and nothing from Airflow, except inside a function.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, cast

import mlfleet
from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.frozen import Frozen
from mlfleet.core.identity import OwnerTags
from mlfleet.core.inputs.config import UserModel
from mlfleet.core.jobs.lease import JobRef, Tickets

#: The models of the files in the include folder that loaded, by name.
LoadedFiles = Mapping[str, Any]


class Place(UserModel):
    """An entry of ``janitor.yaml``: one account, cluster or bucket that the janitor and the page look at."""

    @property
    def conn_id(self) -> str:
        """The value of its one field that is named ``<something>_conn_id``."""
        return next(str(value) for name, value in self if name.endswith("_conn_id"))

    @property
    @abstractmethod
    def label(self) -> str: ...

    @property
    def optional(self) -> bool:
        """Whether it counts as empty at a site that lacks its connection. Its own system then does the probing."""
        return False

    @abstractmethod
    async def check(self) -> str:
        """Look at the place without changing it. Return a line about it, or raise with the fix."""


class AwsPlace(Place):
    aws_conn_id: str = DEFAULT_CONN_ID
    region_name: str | None = None

    @property
    def aws(self) -> Aws:
        return Aws(conn_id=self.aws_conn_id, region_name=self.region_name)


class LiveJob(Frozen):
    """A job that has our owner tags and has not ended. It may be another deployment's."""

    ref: JobRef
    #: Tells the job from every other, through whichever connection it was found.
    key: str
    owner_tags: OwnerTags
    #: Its ``JobMemory.name``. With it the janitor tells a deleted run's job from that of a new run with the same id.
    work_name: str | None = None
    #: The service's own word, and what that amounts to.
    phase: str
    stage: Literal["starting", "busy", "ending"] = "busy"
    #: Its size or its progress, in a few words.
    detail: str = ""
    started_at: datetime | None = None
    instances: int | None = None


class JobKind(ABC):
    """One kind of remote job, seen from outside its task. A failed or partial read raises."""

    #: The same as its ``JobGoal``'s, such as "training job".
    noun: str
    #: What it runs on, such as "SageMaker".
    service: str
    #: It is made for the later tasks of its DAG run, and has no time limit but the deadline in its owner tags.
    serves_run: bool = False

    @abstractmethod
    async def live_jobs(self, place: Any) -> list[LiveJob]:
        """List the live jobs in one of the system's places. The listing may lag."""

    @abstractmethod
    async def read(self, job: JobRef) -> LiveJob | None:
        """Read one job directly. None if it is absent, has ended or has no owner tags."""

    @abstractmethod
    async def stop(self, job: JobRef) -> None:
        """Ask the job to stop. That it has ended or is absent is no error. To be asked again, raise ``TryAgain``."""

    async def is_live(self, job: JobRef) -> bool | None:
        """Return True while the job holds instances, False once it has ended, and None if it may be yet to appear."""
        return True if await self.read(job) else None

    async def log_tail(self, job: JobRef) -> str:
        """Return the end of the job's log, for its ticket's final record."""
        return ""


@dataclass(frozen=True)
class Extra:
    """An extra of this package, and the modules by which it shows that it is installed."""

    name: str
    modules: tuple[str, ...] = ()

    @property
    def installed(self) -> bool:
        return all(find_spec(module) for module in self.modules)


AWS_MODULES = ("airflow.providers.amazon", "aiobotocore")


@dataclass(frozen=True)
class UserFile:
    """A kind of file in the include folder.

    :param load: returns the file's model and a line about it, or raises with the fix.
    :param name: the path at which the DAG ``read_by`` expects one.
    :param folder: every document in this folder is one.
    :param has_key: any document with this key at its top level is one.
    """

    load: Callable[[Path], tuple[Any, str]]
    name: str | None = None
    read_by: str | None = None
    folder: str | None = None
    has_key: str | None = None


@dataclass(frozen=True)
class Probe:
    """One read-only look at a service, for ``mlfleet doctor``.

    :param check: returns a line, or raises with the fix.
    :param dags: the scheduled DAGs that would fail without the connection.
    :param only_with: the connection without which this one is not needed.
    :param way_out: how to say that the site does not use it.
    :param extra: what it needs, if that is not its system's extra.
    """

    subject: str
    conn_id: str
    check: Callable[[], Awaitable[str]]
    dags: tuple[str, ...] = ()
    only_with: str | None = None
    way_out: str = ""
    extra: Extra | None = None


@dataclass(frozen=True)
class Panel:
    """A section of the Fleet page, read by the package's ``panel.py`` and drawn by its ``panel.html``.

    :param per_place: ``panel.read`` takes each of the system's places, and the section is a wide one.
    :param dag_id: only those who may see this DAG see the section.
    """

    package: str
    title: str
    per_place: bool = False
    dag_id: str | None = None


@dataclass(frozen=True)
class System:
    """What the rest of mlfleet needs to know of one package.

    :param connection_types: as Airflow's provider info has them.
    :param warnings: yields a subject and a piece of advice for files that disagree with each other.
    :param places: its key in ``janitor.yaml``, and the model of an entry.
    :param job_kinds: where each ``JobKind`` is, as ``module:name``, by the ``JobRef.system`` of its jobs.
    :param tickets: where its ``Tickets`` are, if it is the one that grants instances to jobs.
    :param permissions: where the function is that yields its ``Grant``s for the loaded files.
    :param conformance: where each ``ConformanceSuite`` is, by the name that ``mlfleet verify`` takes.
    :param task_imports: what its tasks import, for ``preload``.
    """

    extra: Extra
    connection_types: Sequence[Mapping[str, Any]] = ()
    files: Sequence[UserFile] = ()
    probes: Callable[[LoadedFiles], Iterable[Probe]] = lambda loaded: ()
    warnings: Callable[[LoadedFiles], Iterable[tuple[str, str]]] = lambda loaded: ()
    places: tuple[str, type[Place]] | None = None
    job_kinds: Mapping[str, str] = field(default_factory=dict)
    tickets: str | None = None
    panel: Panel | None = None
    permissions: str | None = None
    conformance: Mapping[str, str] = field(default_factory=dict)
    task_imports: Sequence[str] = ()

    def kinds(self) -> list[JobKind]:
        return [pkgutil.resolve_name(path) for path in self.job_kinds.values()]

    async def live_jobs(self, place: Place) -> list[LiveJob]:
        return [job for kind in self.kinds() for job in await kind.live_jobs(place)]


@cache
def declared() -> tuple[System, ...]:
    """Return every package's system. Entry points would miss a copy of mlfleet that was dropped into plugins/."""
    found = []
    for package in pkgutil.iter_modules(mlfleet.__path__):
        folder = Path(getattr(package.module_finder, "path", ""), package.name)
        if (folder / "system.py").exists():
            found.append(import_module(f"mlfleet.{package.name}.system").SYSTEM)
    return tuple(found)


@cache
def preload() -> None:
    """Import what tasks need, in a process from which each task is forked. Otherwise every one of them would."""
    for system in declared():
        for path in system.task_imports if system.extra.installed else ():
            pkgutil.resolve_name(path)
    if Extra("sagemaker", AWS_MODULES).installed:
        import_module("mlfleet.core.aws.client").preload()


def job_kind(job: JobRef) -> JobKind:
    for system in declared():
        if path := system.job_kinds.get(job.system):
            return cast("JobKind", pkgutil.resolve_name(path))
    raise WrongRequest(f"Job {job.name} runs on {job.system!r}, which this release of mlfleet cannot ask")


@cache
def tickets() -> Tickets:
    """Return the ticket pool. The first call imports it, so an event loop makes that call in a thread."""
    return cast("Tickets", pkgutil.resolve_name(next(system.tickets for system in declared() if system.tickets)))


def form_field(label: str, kind: str = "string") -> dict[str, Any]:
    """Return an optional field of a connection's form."""
    return {"label": label, "schema": {"type": [kind, "null"]}}


def refuse(problems: Sequence[str]) -> None:
    """End a probe with all that it found, if that is anything."""
    if problems:
        raise WrongRequest("\n".join(problems))

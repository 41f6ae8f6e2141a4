"""Airflow's own part: its settings, and what its database says about the site."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from airflow import __version__ as airflow_version
from airflow import settings as airflow_settings
from airflow.sdk import conf
from sqlalchemy import make_url, text
from sqlalchemy.exc import SQLAlchemyError

from mlfleet.core.airflow import settings
from mlfleet.core.errors import WrongRequest
from mlfleet.doctor.findings import Finding, Level

_DATABASE = "Airflow's database"


@dataclass(frozen=True)
class Records:
    """``unpaused`` tells a system that is not used from one that lacks its file or its connection."""

    unpaused: frozenset[str] = frozenset()
    conn_ids: frozenset[str] = frozenset()
    installation: str = ""


def check_airflow() -> Finding:
    subject, fix = f"Airflow {airflow_version}", "Upgrade mlfleet, or go back to the Airflow that it last worked with"
    try:
        from mlfleet.core.airflow.internals import broken_facts
    except ImportError as error:
        return Finding(Level.PROBLEM, subject, f"It lacks what mlfleet's tasks need ({error}). {fix}")
    if broken := broken_facts():
        advice = f"It has changed where mlfleet relies on it. It may no longer hold that {'; '.join(broken)}. {fix}"
        return Finding(Level.WARNING, subject, advice)
    return Finding(Level.OK, subject, "it works as mlfleet expects")


def check_settings() -> Iterator[Finding]:
    yield check_airflow()
    yield Finding(Level.OK, "[mlfleet] deployment", settings.deployment())
    for name, read in {
        "rate_limits": lambda: settings.rate_limit(""),
        "guard_resumes": settings.guards_resumes,
    }.items():
        try:
            read()
        except WrongRequest as error:
            yield Finding(Level.PROBLEM, f"[mlfleet] {name}", str(error).removeprefix(f"[mlfleet] {name}: "))


def open_database() -> tuple[Records, Finding]:
    """Read the database. If that works, connections and Variables are looked up in it from now on."""
    url = make_url(str(conf.get("database", "sql_alchemy_conn")))
    unseen = "so connections that are kept in it are not checked"
    # Connecting would create the file.
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file():
        advice = f"There is no {url.database}, {unseen}. Set AIRFLOW_HOME, or run 'airflow db migrate'"
        return Records(), Finding(Level.WARNING, _DATABASE, advice)
    try:
        with airflow_settings.get_engine().connect() as database:
            unpaused = frozenset(database.scalars(text("SELECT dag_id FROM dag WHERE NOT is_paused AND NOT is_stale")))
            conn_ids = frozenset(database.scalars(text("SELECT conn_id FROM connection")))
    except SQLAlchemyError as error:
        advice = (
            f"It cannot be read ({type(error).__name__}), {unseen}. "
            "Check [database] sql_alchemy_conn, or run 'airflow db migrate'"
        )
        return Records(), Finding(Level.PROBLEM, _DATABASE, advice)
    from mlfleet.core.airflow import installation
    from mlfleet.core.airflow.internals import read_database_directly

    read_database_directly()
    identity = installation.stored().id
    about = f"its identity is {identity}" if identity else "the first task will give it an identity"
    return Records(unpaused, conn_ids, identity), Finding(Level.OK, _DATABASE, f"{url.get_backend_name()}; {about}")

"""A second database for Airflow's test commands, which shares the live one's connections and Variables.

In one database, the live scheduler would take up a test command's run and start it again. In two that shared nothing,
``airflow connections add`` would have no effect on the live Airflow.
"""

from __future__ import annotations

import sqlite3
from contextlib import closing
from pathlib import Path

_SHARED_TABLES = ("connection", "variable")
# Airflow imports this file as it starts. SQLite looks in an attached database for a table that the main one lacks.
_LOCAL_SETTINGS = """from sqlalchemy import Engine, event


@event.listens_for(Engine, "connect")
def _attach(connection, record):
    if "sqlite" in type(connection).__module__:
        connection.cursor().execute("ATTACH DATABASE ? AS live", ({live!r},))
"""


def copy_database(live_home: Path, home: Path) -> None:
    home.mkdir(mode=0o700)
    (home / "config").mkdir()
    live = str(live_home / "airflow.db")
    with closing(sqlite3.connect(live)) as original, closing(sqlite3.connect(home / "airflow.db")) as copy:
        original.backup(copy)
        copy.executescript("".join(f"DROP TABLE {name};" for name in _SHARED_TABLES))
    (home / "config" / "airflow_local_settings.py").write_text(_LOCAL_SETTINGS.format(live=live), encoding="utf-8")

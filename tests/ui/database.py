"""Airflow's tables in this process, without the seconds that a migration takes."""

import json
import sqlite3
import uuid
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from mlfleet.testjobs.run.operators import ReportLink


class Database:
    def __init__(self, path):
        self.path = path

    def insert(self, table, **values):
        """Add a row with no foreign key checked, and with 0 in each required column that is left out."""
        with closing(sqlite3.connect(self.path)) as database, database:
            columns = database.execute(f"PRAGMA table_info({table})").fetchall()
            row = {name: 0 for _, name, _, required, default, _ in columns if required and default is None} | values
            names, marks = ", ".join(f"[{name}]" for name in row), ", ".join("?" * len(row))
            database.execute(f"INSERT INTO {table} ({names}) VALUES ({marks})", [*row.values()])

    def empty(self, *tables):
        with closing(sqlite3.connect(self.path)) as database, database:
            for table in tables:
                database.execute(f"DELETE FROM {table}")

    def publish(self, owner, result, operator="ReportOperator", **rendered):
        ids = owner.model_dump(exclude={"deployment", "installation"})
        now = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
        self.insert("task_instance", id=uuid.uuid4().hex, operator=operator, **ids)
        for key, value in (("return_value", result), (ReportLink().xcom_key, "")):
            self.insert(
                "xcom", dag_run_id=uuid.uuid4().int >> 80, key=key, value=json.dumps(value), timestamp=now, **ids
            )
        self.insert("rendered_task_instance_fields", rendered_fields=json.dumps(rendered), **ids)


@contextmanager
def airflow_tables():
    from airflow import models, settings
    from airflow.models.base import Base

    models.import_all_models()
    engine = settings.get_engine()
    Base.metadata.create_all(engine)
    path = Path(engine.url.database)
    try:
        yield Database(path)
    finally:
        engine.dispose()
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()

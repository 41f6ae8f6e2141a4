"""A private Airflow installation in a folder, and its command line."""

from __future__ import annotations

import base64
import json
import os
import secrets
import sqlite3
import subprocess
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from mlfleet.core.errors import WrongRequest
from mlfleet.sandbox.environment import connection_variables, offline
from mlfleet.sandbox.server import HOST, free_port

USER = "admin"
_TRIGGER_SCHEMA = "SELECT sql FROM sqlite_master WHERE tbl_name = 'trigger' AND sql NOT NULL ORDER BY type DESC"
_PLAIN_KEY = "PRIMARY KEY (id)"


class AirflowHome:
    """LocalExecutor and SQLite, with generated secrets and nothing of the user's own Airflow or cloud.

    :param env: more variables, applied last.
    """

    def __init__(
        self,
        folder: Path,
        dags: Path,
        connections: Mapping[str, Mapping[str, Any]],
        *,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
    ) -> None:
        self.folder = folder.absolute()
        self.port = port or free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.execution_port = free_port()
        self.execution_url = f"http://{HOST}:{self.execution_port}/execution/"
        self.password = secrets.token_urlsafe(12)
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        passwords = self.folder / "passwords.json"
        passwords.write_text(json.dumps({USER: self.password}))
        settings = {
            "CORE__DAGS_FOLDER": str(dags.absolute()),
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__TEST_CONNECTION": "Enabled",
            "CORE__PARALLELISM": "4",
            "CORE__EXECUTION_API_SERVER_URL": self.execution_url,
            "CORE__FERNET_KEY": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USER}:admin",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords),
            "API__HOST": HOST,
            "API__PORT": str(self.port),
            "API__BASE_URL": self.url,
            "API__SECRET_KEY": secrets.token_hex(32),
            "API_AUTH__JWT_SECRET": secrets.token_hex(48),
            "DAG_PROCESSOR__PARSING_PROCESSES": "1",
            "DAG_PROCESSOR__REFRESH_INTERVAL": "30",
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.5",
            "LOGGING__COLORED_CONSOLE_LOG": "false",
            "MLFLEET__DEPLOYMENT": "sandbox",
        }
        self.env = (
            offline(os.environ)
            | {f"AIRFLOW__{name}": value for name, value in settings.items()}
            | {"AIRFLOW_HOME": str(self.folder), "PATH": _path_with_this_python()}
            | connection_variables(connections)
            | dict(env or {})
        )

    def command(self, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "mlfleet.sandbox.airflow_main", *arguments]

    def cli(self, *arguments: str, check: bool = True, timeout: float = 600) -> subprocess.CompletedProcess[str]:
        """Run ``airflow <arguments>``. Its errors are part of ``stdout``."""
        done = subprocess.run(
            self.command(*arguments),
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
            check=False,
        )
        if check and done.returncode:
            raise RuntimeError(f"airflow {' '.join(arguments)} failed:\n{done.stdout[-4000:]}")
        return done

    def migrate(self) -> None:
        self.cli("db", "migrate")
        self._stop_reusing_trigger_ids()

    def _stop_reusing_trigger_ids(self) -> None:
        """SQLite gives a new trigger the id of one that was just deleted, which other databases never do.

        The triggerer then takes the two for one: it neither kills the old trigger nor starts the new.
        """
        with closing(sqlite3.connect(self.folder / "airflow.db")) as database:
            schema = ";".join(sql for (sql,) in database.execute(_TRIGGER_SCHEMA))
            if _PLAIN_KEY in schema and not database.execute("SELECT 1 FROM trigger").fetchone():
                counted = schema.replace(_PLAIN_KEY, "PRIMARY KEY (id AUTOINCREMENT)")
                database.executescript(f"BEGIN; DROP TABLE trigger; {counted}; COMMIT")


def store_connections(connections: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    """Put connections in an Airflow's database, from a process of its own, since this one is cut off from Airflow."""
    command, given = [sys.executable, "-m", "mlfleet.sandbox.register"], json.dumps(connections)
    done = subprocess.run(command, env=environment, input=given, capture_output=True, text=True, check=False)
    if done.returncode:
        raise WrongRequest(done.stderr.strip().rpartition("\n")[2])


def _path_with_this_python() -> str:
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])

"""The services of docker-compose.yaml as native processes, with that file's commands, settings and health checks."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from mlfleet.sandbox.environment import offline
from mlfleet.sandbox.live import LiveAirflow
from mlfleet.sandbox.processes import Child, end, wait_until
from mlfleet.sandbox.server import HOST, free_port
from tests.programs import ROOT, program

# Only so that the loss of a worker or a triggerer is noticed within a test's patience.
IMPATIENT = {
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "45",
    "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT": "90",
    "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "5",
    "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
}


class NativeStack(ExitStack):
    """Like a container, each process has a folder of its own, and shares only the logs, DAGs and include files."""

    def __init__(self, services, folder):
        super().__init__()
        self.services, self.folder = services, folder
        self.ports = {"api-server:8080": free_port(), "postgres:5432": free_port(), "redis:6379": free_port()}
        self.ports["127.0.0.1:8080"] = self.ports["api-server:8080"]
        password = self._environment("api-server")["ADMIN_LOGIN"].split('"')[3]
        url = f"http://{HOST}:{self.ports['api-server:8080']}"
        self.airflow = LiveAirflow(SimpleNamespace(folder=folder, url=url, password=password))
        self.children = self.airflow.children
        self._places = {}
        (folder / "logs").mkdir()
        self.callback(lambda: end(self.children.values(), grace=0))

    def start(self):
        self._start_postgres()
        self._launch("redis", extra=["--bind", HOST, "--port", str(self.ports["redis:6379"]), "--save", ""])
        migrate = self._launch("migrate")
        assert migrate.process.wait(600) == 0, migrate.tail()
        del self.children["migrate"]
        for name in ("api-server", "scheduler", "dag-processor", "triggerer", "sandbox"):
            self._launch(name)
        self._launch("triggerer", "triggerer-2")
        for name in ("worker", "worker-2"):
            self._launch("worker", name, extra=["--celery-hostname", f"celery@{name}"])
        self.airflow.start("api-server")
        for name in ("sandbox", "api-server", "scheduler", "dag-processor", "triggerer", "worker"):
            wait_until(lambda name=name: self._healthy(name), f"the health check of {name}", 300, interval=2)

    def _healthy(self, name):
        self.airflow.check_running()
        kind, *command = (self._localised(word) for word in self.services[name]["healthcheck"]["test"])
        if kind == "CMD-SHELL":
            command = ["sh", "-c", command[0].replace("$(hostname)", name)]
        return subprocess.run(command, capture_output=True, **self._places[name]).returncode == 0

    def _launch(self, service, name=None, extra=()):
        name = name or service
        (home := self.folder / name).mkdir()
        for shared in ("dags", "include"):
            (home / shared).symlink_to(ROOT / shared)
        (home / "logs").symlink_to(self.folder / "logs")
        own = {"AIRFLOW_HOME": str(home), "TMPDIR": str(home), "AIRFLOW__API__HOST": HOST}
        own["AIRFLOW__API__PORT"] = str(self.ports["api-server:8080"])
        own["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._places[name] = {"cwd": home, "env": offline(os.environ) | self._environment(service) | IMPATIENT | own}
        command = [self._localised(word) for word in self.services[service]["command"]]
        if command[:2] == ["sh", "-c"]:
            command[2] = " ".join([command[2], *extra])
        else:
            command = [*command[:-1], HOST] if service == "sandbox" else [*command, *extra]
        self.children[name] = Child(command, log=self.folder / f"{name}.log", **self._places[name])
        return self.children[name]

    def _start_postgres(self):
        data = Path(tempfile.mkdtemp(prefix="mlfleet-postgres-"))
        self.callback(shutil.rmtree, data, ignore_errors=True)
        self.callback(lambda: end([self.children.pop("postgres")], grace=20))
        (data / "password").write_text(self._environment("postgres")["POSTGRES_PASSWORD"])
        as_user = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(data, "nobody")
            as_user = [program("setpriv"), "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        env, port = {"PATH": os.defpath}, str(self.ports["postgres:5432"])
        initdb = [
            program("initdb"),
            "-U",
            "airflow",
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "-N",
            "db",
        ]
        subprocess.run([*as_user, *initdb], cwd=data, env=env, check=True, capture_output=True)
        server = [*as_user, program("postgres"), "-D", "db", "-h", HOST, "-p", port, "-k", "", "-F"]
        self.children["postgres"] = Child(server, env=env, cwd=data, log=self.folder / "postgres.log")
        create = [program("createdb"), "-h", HOST, "-p", port, "-U", "airflow", "airflow"]
        env["PGPASSWORD"] = (data / "password").read_text()
        wait_until(lambda: not subprocess.run(create, env=env, capture_output=True).returncode, "PostgreSQL", 120, 0.5)

    def _environment(self, service):
        return {name: self._localised(value) for name, value in self.services[service]["environment"].items()}

    def _localised(self, text):
        for address, port in self.ports.items():
            text = text.replace(address, f"{HOST}:{port}")
        return text.replace("$$", "$")

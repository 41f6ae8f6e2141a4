"""A live Airflow on loopback, driven through its REST API."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Self
from urllib.parse import quote

import httpx

from mlfleet.sandbox.airflow_home import USER, AirflowHome
from mlfleet.sandbox.processes import Child, end, wait_until

# Without --skip-serve-logs the scheduler and the triggerer each listen on every interface.
COMPONENTS = {
    # Apart, because on SQLite one process deadlocks for seconds whenever a user and a task write at once.
    "api-server": ("api-server", "--apps", "core"),
    "execution-api": ("api-server", "--apps", "execution"),
    "scheduler": ("scheduler", "--skip-serve-logs"),
    "triggerer": ("triggerer", "--skip-serve-logs"),
    "dag-processor": ("dag-processor",),
}
_START_SECONDS = 600


class LiveAirflow:
    """``with`` migrates the database, starts the components, and ends every process afterwards."""

    def __init__(self, home: AirflowHome) -> None:
        self.home = home
        self.children: dict[str, Child] = {}
        self.http = httpx.Client(base_url=home.url, timeout=60, trust_env=False)
        self._writing = threading.Lock()

    def __enter__(self) -> Self:
        try:
            self.home.migrate()
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, *names: str) -> None:
        """Start the named components, or all that are not running, and wait until they are healthy."""
        for name in names or COMPONENTS:
            if name not in self.children:
                self.launch(name, COMPONENTS[name])
        wait_until(self._healthy, "Airflow to start", _START_SECONDS, interval=0.5)
        login = self.http.post("/auth/token", json={"username": USER, "password": self.home.password})
        self.http.headers["Authorization"] = f"Bearer {login.raise_for_status().json()['access_token']}"

    def launch(self, name: str, arguments: Sequence[str]) -> Child:
        log = self.home.folder / "components" / f"{name}.log"
        # A wait for SQLite's lock that runs out ends a scheduler. The API server's is short because two users'
        # writes can deadlock in it until then.
        database = f"sqlite:///{self.home.folder}/airflow.db?timeout={5 if name == 'api-server' else 120}"
        env = self.home.env | {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database}
        if name == "execution-api":
            env["AIRFLOW__API__PORT"] = str(self.home.execution_port)
        self.children[name] = Child(self.home.command(*arguments), env=env, log=log)
        return self.children[name]

    def stop(self, *names: str, grace: float = 5.0) -> None:
        """End the named components, or all. A ``grace`` of 0 is a crash."""
        end([self.children.pop(name) for name in names or list(self.children)], grace=grace)

    def api(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        for _ in range(5):
            with nullcontext() if method == "GET" else self._writing:
                response = self.http.request(method, f"/api/v2{path}", json=body, params=query)
            # On a busy machine SQLite's lock can time out, and then the request has had no effect.
            if not (response.is_server_error and "Database error" in response.text):
                break
        if response.is_error:
            raise RuntimeError(f"{method} {path} answered {response.status_code}: {response.text[:1000]}")
        return response.json() if response.content else None

    def unpause(self, dag_id: str) -> None:
        wait_until(lambda: self._parsed(dag_id), f"the DAG {dag_id} to be parsed", _START_SECONDS, interval=0.5)
        self.api("PATCH", f"/dags/{dag_id}", {"is_paused": False})

    def trigger(self, dag_id: str, conf: dict[str, Any] | None = None, *, run_id: str | None = None) -> Run:
        self.unpause(dag_id)
        body = {"logical_date": None, "conf": conf or {}, "dag_run_id": run_id}
        started = self.api("POST", f"/dags/{dag_id}/dagRuns", body)
        return Run(self, dag_id, started["dag_run_id"])

    def runs(self, dag_id: str) -> list[Run]:
        found = self.api("GET", f"/dags/{dag_id}/dagRuns", order_by="id", limit=100)["dag_runs"]
        return [Run(self, dag_id, run["dag_run_id"]) for run in found]

    def _parsed(self, dag_id: str) -> bool:
        if self.http.get(f"/api/v2/dags/{dag_id}").is_success:
            return True
        for broken in self.api("GET", "/importErrors")["import_errors"]:
            if dag_id in broken["filename"]:
                raise RuntimeError(f"{broken['filename']} cannot be imported:\n{broken['stack_trace']}")
        return False

    def check_running(self) -> None:
        """Raise if a component has exited."""
        for name, child in list(self.children.items()):
            if not child.running:
                raise RuntimeError(f"Airflow's {name} has exited. The end of {child.log}:\n{child.tail()}")

    def wait_until(self, check: Callable[[], object], what: str, seconds: float, *, interval: float) -> None:
        """Wait for something that needs Airflow, and raise at once if a component has exited."""

        def healthy_and_checked() -> object:
            self.check_running()
            return check()

        wait_until(healthy_and_checked, what, seconds, interval=interval)

    def kill_worker(self, run: Run, task_id: str) -> None:
        """Send SIGKILL to the process of a running task."""
        pid = run.task(task_id)["pid"]
        next(each for each in self.children["scheduler"].family() if each.pid == pid).kill()

    def _healthy(self) -> bool:
        self.check_running()
        try:
            if "execution-api" in self.children:
                # Its routes are built on the first request, which can outlast a task's patience.
                self.http.get(f"{self.home.execution_url}health")
            health = self.http.get("/api/v2/monitor/health").json()
        except (httpx.TransportError, ValueError):
            return False
        parts = self.children.keys() & {"scheduler", "triggerer", "dag-processor"}
        return all(health[part.replace("-", "_")]["status"] == "healthy" for part in parts)


class Run:
    """One DAG run, with what a user can see of it and do to it."""

    def __init__(self, airflow: LiveAirflow, dag_id: str, run_id: str) -> None:
        self.airflow = airflow
        self.dag_id = dag_id
        self.run_id = run_id
        self.path = f"/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"

    def state(self) -> str:
        return str(self.airflow.api("GET", self.path)["state"])

    def wait(self, timeout: float = 600) -> str:
        """Wait for the run to end, and return its state."""
        wait_until(lambda: self.state() in ("success", "failed"), f"{self.run_id} to end", timeout, interval=0.5)
        return self.state()

    def tasks(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        while True:
            page = self.airflow.api("GET", f"{self.path}/taskInstances", limit=100, offset=len(found))
            found += page["task_instances"]
            if not page["task_instances"] or len(found) >= page["total_entries"]:
                return found

    def task(self, task_id: str, map_index: int = -1) -> dict[str, Any]:
        """Return the task instance, or an empty one while it has not been expanded."""
        wanted = (task for task in self.tasks() if (task["task_id"], task["map_index"]) == (task_id, map_index))
        return next(wanted, {"state": None, "try_number": 0})

    def wait_for(self, task_id: str, *states: str, map_index: int = -1, timeout: float = 300) -> None:
        what = f"{task_id} to be {' or '.join(states)}"
        wait_until(lambda: self.task(task_id, map_index)["state"] in states, what, timeout, interval=0.5)

    def xcom(self, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        path = f"/api/v2{self.path}/taskInstances/{task_id}/xcomEntries/{key}"
        response = self.airflow.http.get(path, params={"map_index": map_index, "deserialize": True})
        return None if response.status_code == httpx.codes.NOT_FOUND else response.raise_for_status().json()["value"]

    def log(self, task_id: str, map_index: int = -1, *, try_number: int | None = None) -> str:
        """Return what the task's tries and triggers have logged, as JSON lines."""
        folder = self.airflow.home.folder / f"logs/dag_id={self.dag_id}/run_id={self.run_id}/task_id={task_id}"
        folder = folder / f"map_index={map_index}" if map_index >= 0 else folder
        files = sorted(folder.glob(f"attempt={try_number or '*'}.log*"))
        return "".join(file.read_text(errors="replace") for file in files)

    def mark(self, state: str, task_id: str | None = None, map_index: int = -1) -> None:
        """Mark a task, or the whole run, as failed or success."""
        if task_id is None:
            self.airflow.api("PATCH", self.path, {"state": state})
        else:
            index = f"/{map_index}" if map_index >= 0 else ""
            self.airflow.api("PATCH", f"{self.path}/taskInstances/{task_id}{index}", {"new_state": state})

    def clear(self, *task_ids: str) -> None:
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run_id, "task_ids": list(task_ids)}
        self.airflow.api("POST", f"/dags/{self.dag_id}/clearTaskInstances", body)

"""Run tasks in this process with Airflow's part played in memory: retries, clears, marks and crashes.

It is fast enough to kill a task at every call that it makes. The drills check it against a live Airflow.
"""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any, Self, TypeVar

from airflow.sdk.exceptions import (
    ErrorType,
)
from airflow.sdk.execution_time import comms, task_runner

from mlfleet.core.airflow import installation
from mlfleet.core.clients.shared import close_shared
from mlfleet.sandbox.simulated_task import FINISHED, Instance, SimulatedTask, cancel_others

T = TypeVar("T")

IDENTITY = "0123456789ab"


class Simulator:
    """The API server and one triggerer. Connections come from ``AIRFLOW_CONN_*`` variables.

    :param identity: of the installation. With None the database is new, and the first task makes one.
    """

    def __init__(self, identity: str | None = IDENTITY) -> None:
        self.tasks: list[SimulatedTask] = []
        self.variables: dict[str, str] = {}
        #: The Variables that hold the identity. They are apart, so that ``variables`` shows what tasks leave behind.
        self.identity_variables = {installation.PREFIX + identity: ""} if identity else {}
        #: By DAG and run id. A run that is not here is running while one of its tasks has not ended.
        self.run_states: dict[tuple[str, str], str] = {}
        #: The conf of each run that a task has triggered, by DAG and run id.
        self.triggered: dict[tuple[str, str], Any] = {}
        #: More runs of whichever DAG is asked about, with ids of their own.
        self.queued_runs = 0
        #: Set it to make every question about a task's state fail.
        self.unreachable = False
        self.triggerer = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.triggerer.run_forever, daemon=True)
        self._numbers = count(1)

    def __enter__(self) -> Self:
        self._real_comms = getattr(task_runner, "SUPERVISOR_COMMS", None)
        task_runner.SUPERVISOR_COMMS = self  # type: ignore[assignment]
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for task in self.tasks:
            task.crash()
        self.in_triggerer(_shut_down())
        self.triggerer.call_soon_threadsafe(self.triggerer.stop)
        self._thread.join()
        self.triggerer.close()
        if self._real_comms is None:
            del task_runner.SUPERVISOR_COMMS
        else:
            task_runner.SUPERVISOR_COMMS = self._real_comms

    def task(
        self, make: Callable[[], Any], *, dag_id: str = "dag", run_id: str | None = None, map_index: int = -1
    ) -> SimulatedTask:
        """Add a task instance. ``make`` builds its operator, anew for each visit to a worker."""
        operator = make()
        run_id = run_id or f"manual__2026-01-01T00:00:00+00:00_{next(self._numbers)}"
        ti = Instance(dag_id, operator.task_id, run_id, map_index, max_tries=operator.retries or 0)
        self.tasks.append(task := SimulatedTask(self, make, ti))
        return task

    def delete_run(self, dag_id: str, run_id: str) -> None:
        """Delete a run with its tasks, their stored state and their XComs. No hook runs."""
        self.run_states.pop((dag_id, run_id), None)
        for task in [task for task in self.tasks if (task.ti.dag_id, task.ti.run_id) == (dag_id, run_id)]:
            task.crash()
            self.tasks.remove(task)

    def in_triggerer(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.triggerer).result()

    def send(self, msg: Any) -> Any:
        """Answer a message of the task SDK, as the supervisor would."""
        if isinstance(msg, comms.GetTaskStates):
            return comms.TaskStatesResult(task_states=self._states(msg))
        if isinstance(msg, comms.GetDRCount):
            return comms.DRCount(count=self._count_runs(msg))
        if isinstance(msg, comms.SetXCom):
            self._xcom(msg)[msg.key] = json.loads(json.dumps(msg.value))
        elif isinstance(msg, comms.GetXCom):
            return comms.XComResult(key=msg.key, value=self._xcom(msg).get(msg.key))
        elif "Variable" in type(msg).__name__:
            return self._serve_variables(msg)
        elif isinstance(msg, comms.TriggerDagRun):
            if (msg.dag_id, msg.run_id) in self.triggered:
                return comms.ErrorResponse(error=ErrorType.DAGRUN_ALREADY_EXISTS)
            self.triggered[msg.dag_id, msg.run_id] = msg.conf
        elif isinstance(msg, comms.GetConnection):
            return comms.ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND)
        elif not isinstance(msg, comms.MaskSecret):
            raise NotImplementedError(f"The simulator does not answer {type(msg).__name__}")
        return None

    def _serve_variables(self, msg: Any) -> Any:
        if isinstance(msg, comms.GetVariableKeys):
            keys = sorted(key for key in self.variables | self.identity_variables if key.startswith(msg.prefix or ""))
            return comms.VariableKeysResult(keys=keys[msg.offset : msg.offset + msg.limit], total_entries=len(keys))
        stored = self.identity_variables if msg.key.startswith(installation.PREFIX) else self.variables
        if isinstance(msg, comms.PutVariable):
            stored[msg.key] = msg.value or ""
            return None
        if isinstance(msg, comms.DeleteVariable):
            stored.pop(msg.key, None)
            return comms.OKResponse(ok=True)
        if msg.key in stored:
            return comms.VariableResult(key=msg.key, value=stored[msg.key])
        return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND)

    def _xcom(self, msg: Any) -> dict[str, Any]:
        wanted = (msg.dag_id, msg.task_id, msg.run_id, -1 if msg.map_index is None else msg.map_index)
        return next((task.xcom for task in reversed(self.tasks) if task.ti.key == wanted), {})

    def _count_runs(self, msg: comms.GetDRCount) -> int:
        if self.unreachable:
            raise ConnectionError("the API server is away")
        runs: dict[tuple[str, str], str] = {}
        for task in self.tasks:
            run = task.ti.dag_id, task.ti.run_id
            if runs.get(run) != "running":
                runs[run] = "success" if task.state in FINISHED else "running"
        others = self.queued_runs if not msg.run_ids and "queued" in (msg.states or ["queued"]) else 0
        return others + sum(
            dag_id == msg.dag_id and run_id in (msg.run_ids or [run_id]) and state in (msg.states or [state])
            for (dag_id, run_id), state in (runs | self.run_states).items()
        )

    def _states(self, msg: comms.GetTaskStates) -> dict[str, Any]:
        if self.unreachable:
            raise ConnectionError("the API server is away")
        states: dict[str, Any] = {}
        for task in self.tasks:
            dag_id, task_id, run_id, map_index = task.ti.key
            asked = run_id in (msg.run_ids or [run_id]) and task_id in (msg.task_ids or [task_id])
            if asked and dag_id == msg.dag_id and msg.map_index in (None, map_index):
                key = task_id if map_index < 0 else f"{task_id}_{map_index}"
                states.setdefault(run_id, {})[key] = "running" if task.state == "crashed" else task.state
        return states


async def _shut_down() -> None:
    await asyncio.gather(*cancel_others(), return_exceptions=True)
    await close_shared()

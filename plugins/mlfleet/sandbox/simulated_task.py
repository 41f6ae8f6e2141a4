"""One task instance of the simulator: its tries, its deferrals, and what a user or a crash can do to it."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4
from weakref import WeakSet

from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSensorTimeout,
    AirflowSkipException,
    TaskDeferred,
)
from airflow.sdk.execution_time.context import OutletEventAccessors

from mlfleet.core.clock import utcnow
from mlfleet.core.trigger import ReconcileTrigger
from mlfleet.sandbox.processes import wait_until

if TYPE_CHECKING:
    from mlfleet.sandbox.simulator import Simulator

FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_ENDED = (*FINISHED, "crashed")


@dataclass
class Instance:
    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    max_tries: int
    try_number: int = 0
    first_reschedule: datetime | None = None
    context_carrier: dict[str, str] = field(default_factory=lambda: {"traceparent": uuid4().hex})
    xcom: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.dag_id, self.task_id, self.run_id, self.map_index

    def get_first_reschedule_date(self, context: Any) -> datetime | None:
        return self.first_reschedule

    def xcom_push(self, key: str, value: Any) -> None:
        self.xcom[key] = json.loads(json.dumps(value))


class _Store:
    def __init__(self, values: dict[str, str], retentions: dict[str, Any], life: _Life) -> None:
        self._values = values
        self._retentions = retentions
        self._life = life

    def get(self, key: str, default: Any = None) -> Any:
        return json.loads(self._values[key]) if key in self._values else default

    def set(self, key: str, value: Any, *, retention: Any = None) -> None:
        if self._life.crashed:
            raise asyncio.CancelledError
        if len(text := json.dumps(value)) > 65535:
            raise ValueError("the value is over [state_store] max_value_storage_bytes")  # Airflow itself only warns.
        self._values[key], self._retentions[key] = text, retention


@dataclass
class _Life:
    """One try's hold on the task. Once it is ``over``, nothing that the try does changes the task's state."""

    over: bool = False
    crashed: bool = False
    thread: threading.Thread | None = None
    operator: Any = None
    trigger: ReconcileTrigger | None = None
    waiting: Future[Any] | None = None
    deferral_failure: str = ""


class SimulatedTask:
    """A task instance. Retries happen only when asked for, so a test can look between tries."""

    def __init__(self, simulator: Simulator, make: Callable[[], Any], ti: Instance) -> None:
        self.make = make
        self.ti = ti
        self.state: str | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self.deferrals = 0
        #: As last asked for, by key. None is Airflow's own ``default_retention_days``.
        self.retentions: dict[str, Any] = {}
        self.outlet_events = OutletEventAccessors()
        self.store: dict[str, str] = {}
        self._simulator = simulator
        self._life = _Life(over=True)

    @property
    def xcom(self) -> dict[str, Any]:
        return self.ti.xcom

    @property
    def operator(self) -> Any:
        """The operator of the latest visit to a worker."""
        return self._life.operator

    def start(self, *, deferred_to: ReconcileTrigger | None = None, kwargs: dict[str, Any] | None = None) -> Self:
        """Begin the next try, in the background. ``deferred_to`` stands for a deferral from before an upgrade."""
        self.ti.try_number += 1
        self.ti.first_reschedule = None
        self.xcom.clear()
        self.state, self.result, self.error = "running", None, None
        self._life = life = _Life()
        deferral = deferred_to and TaskDeferred(trigger=deferred_to, method_name="execute_complete", kwargs=kwargs)
        life.thread = threading.Thread(target=self._live, args=(life, deferral), daemon=True)
        life.thread.start()
        return self

    def wait(self, *states: str, timeout: float = 60) -> Self:
        """Wait until the try has ended or, if states are given, is in one of them."""
        wait_until(lambda: self.state in (*states, *_ENDED, "up_for_retry"), "the task", timeout, 0.005)
        if states and self.state not in states:
            raise AssertionError(f"The task is {self.state}, not {' or '.join(states)}") from self.error
        return self

    def run(self, timeout: float = 60) -> Any:
        """Run one try to its end. Return its result, or raise its error."""
        self.start().wait(timeout=timeout)
        if self.error:
            raise self.error
        return self.result

    def mark(self, state: str) -> None:
        """Mark it failed or success; ``dagrun_timeout`` marks it skipped. Returns once the hooks have run."""
        self._kill(state)

    def clear(self, make: Callable[[], Any] | None = None) -> Self:
        """Clear it, perhaps with another request, and begin the next try."""
        self._kill("restarting" if self.state == "running" else None)
        self.make = make or self.make
        self.ti.max_tries = self.ti.try_number + (self.make().retries or 0)
        self.ti.context_carrier = {"traceparent": uuid4().hex}
        return self.start()

    def shut_down_worker(self) -> None:
        """Send SIGTERM while the task is still running, as an eviction does."""
        self._life.operator.on_kill()

    def crash(self) -> None:
        """End the try with no hook running. Safe to call from a fault rule, in the middle of a request."""
        life = self._life
        if not life.over:
            self.state = "crashed"
        life.over = life.crashed = True
        if life.waiting:
            life.waiting.cancel()
        if life.trigger:
            self._simulator.in_triggerer(life.trigger.cleanup())
        wait_until(lambda: _cut_off(life), "the crashed try to stop", 30, 0.005)

    def restart_triggerer(self) -> None:
        """Drop the running trigger and start another from its stored arguments."""
        assert self._life.waiting
        self._life.waiting.cancel()

    def take_over(self) -> None:
        """Hand the wait to another triggerer. The first one wakes, and calls ``on_kill``."""
        trigger = self._life.trigger
        assert trigger
        self.restart_triggerer()
        self._simulator.in_triggerer(_kill(trigger))

    def expire_deferral(self, cause: str = "Trigger timeout") -> None:
        """Let the deferral time out or fail, which runs no trigger hook and brings no event."""
        self._life.deferral_failure = cause
        self.restart_triggerer()

    def _kill(self, state: str | None) -> None:
        life, was = self._life, self.state
        life.over, self.state = True, state
        if was == "deferred" and life.waiting and life.trigger:
            life.waiting.cancel()
            self._simulator.in_triggerer(_kill(life.trigger))
        elif was == "running" and life.operator:
            life.operator.on_kill()
        life.crashed = True
        wait_until(lambda: _cut_off(life), "the killed try to stop", 30, 0.005)

    def _live(self, life: _Life, earlier: TaskDeferred | None) -> None:
        resume = self._defer(life, earlier) if earlier else None
        while not life.over:
            try:
                self._end(life, "success", result=json.loads(json.dumps(self._visit(life, resume))))
            except TaskDeferred as deferral:
                resume = self._defer(life, deferral)
            except AirflowRescheduleException as later:
                self._reschedule(life, later.reschedule_date)
            except AirflowSkipException as error:
                self._end(life, "skipped", error=error)
            except BaseException as error:
                self._end(life, "up_for_retry" if self._retries(life, error) else "failed", error=error)

    def _retries(self, life: _Life, error: BaseException) -> bool:
        if isinstance(error, AirflowFailException | AirflowSensorTimeout) or self.ti.try_number > self.ti.max_tries:
            return False
        policy = getattr(life.operator, "retry_policy", None)
        return not policy or policy.evaluate(error, self.ti.try_number, self.ti.max_tries).action.value != "fail"

    def _visit(self, life: _Life, resume: tuple[str, dict[str, Any]] | None) -> Any:
        life.operator = operator = self.make()
        self._set(life, "running")
        self._visit_began = utcnow()
        context = {"ti": self.ti, "task": operator, "task_state_store": _Store(self.store, self.retentions, life)}
        context["outlet_events"] = self.outlet_events
        if resume:
            return operator.resume_execution(*resume, context)
        return type(operator).execute.__wrapped__(operator, context)  # Past the "outside a task" warning.

    def _defer(self, life: _Life, deferral: TaskDeferred) -> tuple[str, dict[str, Any]] | None:
        self.deferrals += 1
        arguments = json.dumps(deferral.trigger.serialize()[1])
        while not life.over and not life.deferral_failure:
            life.trigger = ReconcileTrigger(**json.loads(arguments))
            life.waiting = asyncio.run_coroutine_threadsafe(_first_event(life), self._simulator.triggerer)
            self._set(life, "deferred")
            with suppress(CancelledError):
                return deferral.method_name, {**(deferral.kwargs or {}), "event": life.waiting.result()}
        cause, life.deferral_failure = life.deferral_failure, ""
        return "__fail__", {"error": cause}

    def _reschedule(self, life: _Life, when: datetime) -> None:
        self.ti.first_reschedule = self.ti.first_reschedule or self._visit_began
        self._set(life, "up_for_reschedule")
        wait_until(lambda: life.over or utcnow() >= when, "the next poke", 3600)

    def _set(self, life: _Life, state: str) -> None:
        if not life.over:
            self.state = state

    def _end(self, life: _Life, state: str, result: Any = None, error: BaseException | None = None) -> None:
        if not life.over:
            life.over = True
            if result is not None:  # Airflow stores it before the state, which is what other tasks wait for.
                self.xcom["return_value"] = result
            self.result, self.error, self.state = result, error, state


async def _first_event(life: _Life) -> Any:
    assert life.trigger
    return (await anext(life.trigger.run())).payload


async def _kill(trigger: ReconcileTrigger) -> None:
    """Call ``on_kill`` as the triggerer does, which cancels it anew on each round and does not wait to clean up."""
    hook = asyncio.create_task(trigger.on_kill())
    while not hook.done():
        await asyncio.wait([hook], timeout=0.002)
        hook.cancel()
        await trigger.cleanup()


def _cut_off(life: _Life) -> bool:
    """Cancel whatever the try is doing, as the death of its process would. Say whether it has stopped."""
    if life.waiting:
        life.waiting.cancel()
    worker = getattr(getattr(life.operator, "_try", None), "worker", None)
    if worker and worker.event_loop and worker not in _cancelled:
        _cancelled.add(worker)
        with suppress(RuntimeError):  # The loop has closed already.
            worker.event_loop.call_soon_threadsafe(cancel_others)
    return life.thread in (None, threading.current_thread()) or not (life.thread and life.thread.is_alive())


_cancelled: WeakSet[Any] = WeakSet()


def cancel_others() -> set[asyncio.Task[Any]]:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    return others

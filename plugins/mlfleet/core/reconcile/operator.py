"""The operator and the sensor that every system's tasks derive from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Asset, BaseOperator, BaseSensorOperator, Context, conf
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSensorTimeout,
    AirflowSkipException,
    TaskDeferred,
)

from mlfleet.core import secrets
from mlfleet.core.airflow import internals, runtime
from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TimedOut, WrongRequest
from mlfleet.core.inputs.arguments import Duration, flag, is_unset, optional_seconds, seconds
from mlfleet.core.reconcile.goal import Goal, Terms, task_log
from mlfleet.core.reconcile.loop import Exit
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.core.reconcile.tries import Try, fail_the_test_command
from mlfleet.core.trigger import ReconcileTrigger

AWS_FIELDS = ("aws_conn_id", "region_name")

#: How long after the deadline a worker takes over from a triggerer that has not ended the wait.
_TRIGGER_SLACK = timedelta(seconds=60)
_OVERDUE_POKE = timedelta(seconds=5)

if TYPE_CHECKING:
    _Task = BaseOperator
else:
    _Task = object


class _Reconciling(_Task):
    #: The key of the result that holds the address of a job's output. With it, each key of the result becomes an
    #: XCom, so that ``task.output[key]`` works, and the events of the task's outlets carry the address.
    output_key: ClassVar[str | None] = None

    deferrable: bool
    _try: Try | None = None

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        """Check the arguments and return the goal. Called when a try starts; it changes nothing."""
        raise NotImplementedError

    def leftover(self, terms: Terms) -> Goal[Any] | None:
        """Return a goal that can ``cancel`` from memory alone, for when ``goal`` refuses the arguments."""
        return None

    def deliver(self, result: Any, context: Context) -> Any:
        """Return the task's result. Called on the worker once the goal is done."""
        return result

    @property
    def remembered(self) -> dict[str, Any]:
        """The goal's memory as last stored, for extra links and lineage."""
        return self._try.record.memory if self._try and self._try.record else {}

    def execute_complete(self, context: Context, event: str, packed: str = "") -> Any:
        return self._visit(context, lambda current: current.resume(event, packed) or self._go_on(current))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        given = next_kwargs or {}
        if next_method != internals.DEFERRAL_FAILED:
            return self.execute_complete(context, given["event"], given.get(internals.GOAL_ARGUMENT, ""))
        cause, trace = given.get("error"), "".join(given.get("traceback") or [])
        error = FleetError(f"The triggerer could not carry the wait: {cause}\n{trace}".strip())
        timed_out = cause == internals.DEFERRAL_TIMED_OUT
        return self._visit(context, lambda current: current.recover(error, timed_out=timed_out))

    def on_kill(self) -> None:
        if self._try and self._try.worker:
            self._try.worker.kill()

    def _do_render_template_fields(self, *args: Any, **kwargs: Any) -> None:
        # Airflow stores the rendered fields next, through its own masker, which knows fewer kinds of secret.
        super()._do_render_template_fields(*args, **kwargs)
        for value in self._secrets_in_arguments():
            internals.mask_secret(value)

    def _secrets_in_arguments(self) -> list[str]:
        return secrets.find([getattr(self, field, None) for field in self.template_fields])

    def _execute(self, context: Context) -> Any:
        def start(current: Try) -> Exit:
            self._start(current, context)
            return self._go_on(current)

        return self._visit(context, start)

    def _start(self, current: Try, context: Context) -> None:
        raise NotImplementedError

    def _visit(self, context: Context, work: Callable[[Try], Exit]) -> Any:
        with secrets.scope(set(self._secrets_in_arguments())):
            self._try = current = Try(context, self)
            step = None
            try:
                step = work(current)
                if isinstance(step, Fail):
                    raise step.error
                if isinstance(step, Done):
                    result = self.deliver(step.result, context)
                    self._share(result, context)
                    current.succeed()
                    return result
            except KeyboardInterrupt:
                fail_the_test_command()
                raise
            except AirflowSkipException:
                raise
            except Exception as error:
                current.fail(error, verdict=isinstance(step, Fail))
                final = self._for_airflow(error)
                if not isinstance(final, AirflowSkipException):
                    fail_the_test_command()
                if isinstance(error, FleetError):
                    internals.log_without_stack(final)
                else:
                    for value in secrets.known():  # Airflow is about to log an error that nothing has vetted.
                        internals.mask_secret(value)
                if final is error:
                    raise
                raise final from error
            assert current.goal
            raise self._pause(current.goal)

    def _share(self, result: Any, context: Context) -> None:
        if self.output_key is None or not isinstance(result, Mapping):
            return
        for key, value in result.items() if self.do_xcom_push else ():
            if value is not None and key not in (runtime.STATUS_KEY, runtime.OUTCOME_KEY, runtime.WORK_KEY):
                context["ti"].xcom_push(key, value)
        if address := result.get(self.output_key):
            task_log.info("The output is at %s", address)
            for outlet in self.outlets:
                if isinstance(outlet, Asset):
                    context["outlet_events"][outlet].extra |= {self.output_key: address}

    def _go_on(self, current: Try) -> Exit:
        return current.run(leave_to_wait=self._defers())

    def _defers(self) -> bool:
        # The test commands would run the trigger inline, where neither Ctrl-C nor SIGTERM reaches its hooks.
        return flag("deferrable", self.deferrable) and not runtime.runs_inline()

    def _pause(self, goal: Goal[Any]) -> BaseException:
        deadline = goal.next_deadline
        timeout = None if deadline is None else max(deadline - utcnow(), timedelta()) + _TRIGGER_SLACK
        return TaskDeferred(
            trigger=ReconcileTrigger.of(goal),
            method_name="execute_complete",
            kwargs={internals.GOAL_ARGUMENT: ""},
            timeout=timeout,
        )

    def _for_airflow(self, error: Exception) -> Exception:
        """Return the exception that makes Airflow react as the error asks."""
        return AirflowFailException(str(error)) if isinstance(error, FleetError) and not error.retryable else error

    def _time_allowed(self, timeout: float | None) -> float | None:
        # Airflow does not enforce ``execution_timeout`` on a deferred task, so it joins our own deadline.
        limits = [timeout, self.execution_timeout.total_seconds() if self.execution_timeout else None]
        return min((limit for limit in limits if limit is not None), default=None)


def _default_deferrable(deferrable: bool | None) -> bool:
    if deferrable is None:
        return bool(conf.getboolean("operators", "default_deferrable", fallback=False))
    return deferrable


class ReconcileOperator(_Reconciling, BaseOperator):
    """Reach a goal. A retry adopts the work; a mark or the deadline stops it; a handover changes nothing.

    :param timeout: seconds or a timedelta for each try; None for no limit.
    :param poll_interval: seconds or a timedelta between looks.
    :param deferrable: wait in the triggerer. The default is ``[operators] default_deferrable``.
    """

    usual_poll_interval: ClassVar[float] = 30.0

    def __init__(
        self,
        *,
        timeout: Duration | None = None,
        poll_interval: Duration | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.timeout = timeout
        self.poll_interval = poll_interval
        self.deferrable = _default_deferrable(deferrable)

    def default_poll_interval(self, timeout: float | None) -> float:
        return self.usual_poll_interval

    def execute(self, context: Context) -> Any:
        return self._execute(context)

    def _start(self, current: Try, context: Context) -> None:
        try:
            timeout = self._time_allowed(optional_seconds("timeout", self.timeout))
            interval = optional_seconds("poll_interval", self.poll_interval) or self.default_poll_interval(timeout)
        except WrongRequest as error:
            current.refuse(error)
        current.start(started_at=utcnow(), timeout=timeout, poll_interval=interval)


class ReconcileSensor(_Reconciling, BaseSensorOperator):
    """Wait for a goal, with Airflow's ``timeout``, ``poke_interval``, ``mode`` and ``soft_fail``.

    :param deferrable: wait in the triggerer, whatever the mode. The default is
        ``[operators] default_deferrable``.
    """

    def __init__(self, *, deferrable: bool | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = _default_deferrable(deferrable)

    def execute(self, context: Context) -> Any:
        if self.exponential_backoff or self.silent_fail:
            self.log.warning(
                "exponential_backoff and silent_fail are ignored: polls keep in step with other waits, "
                "and passing errors are always retried"
            )
        return self._execute(context)

    def _start(self, current: Try, context: Context) -> None:
        first_poke: datetime | None = None
        if self._reschedules():
            first_poke = context["ti"].get_first_reschedule_date(context)
        current.start(
            started_at=first_poke or utcnow(),
            timeout=self._time_allowed(seconds("timeout", self.timeout, allow_zero=True)),
            poll_interval=max(seconds("poke_interval", self.poke_interval, allow_zero=True), 0.01),
            same_try=first_poke is not None,
        )

    def _reschedules(self) -> bool:
        return bool(self.reschedule) and not self._defers() and not runtime.runs_inline()

    def _go_on(self, current: Try) -> Exit:
        return current.run(leave_to_wait=self._defers() or self._reschedules())

    def _pause(self, goal: Goal[Any]) -> BaseException:
        if not self._reschedules():
            return super()._pause(goal)
        next_poke = utcnow() + timedelta(seconds=goal.terms.poll_interval)
        if deadline := goal.terms.deadline:
            # The deadline may have passed since the look that decided to wait.
            next_poke = min(next_poke, deadline if deadline > utcnow() else utcnow() + _OVERDUE_POKE)
        return AirflowRescheduleException(next_poke)

    def _for_airflow(self, error: Exception) -> Exception:
        if self.never_fail or (self.soft_fail and isinstance(error, FleetError)):
            return AirflowSkipException(f"Skipped instead of failed: {error}")
        return AirflowSensorTimeout(str(error)) if isinstance(error, TimedOut) else super()._for_airflow(error)


class AwsTask(BaseOperator):
    """The arguments of an operator or a sensor that calls AWS.

    :param aws_conn_id: the account. With None, the SDK's own credentials apply. (templated)
    :param region_name: overrides the connection's region. (templated)
    """

    def __init__(
        self, *, aws_conn_id: str | None = DEFAULT_CONN_ID, region_name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.aws_conn_id = aws_conn_id
        self.region_name = region_name

    def _aws(self) -> Aws:
        return Aws(conn_id=self.aws_conn_id, region_name=None if is_unset(self.region_name) else self.region_name)

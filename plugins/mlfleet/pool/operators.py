"""The pool's operators and sensor."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from mlfleet.core.airflow import runtime
from mlfleet.core.airflow.run_check import CheckedTeardown
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import Duration, is_unset, optional_seconds, whole_number
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.core.reconcile.operator import AwsTask, ReconcileOperator, ReconcileSensor
from mlfleet.pool.goals.acquire import AcquireGoal, TicketRequest
from mlfleet.pool.goals.release import ReleaseGoal
from mlfleet.pool.goals.update import CheckPoolGoal, SetLimitGoal, UpdateGoal
from mlfleet.pool.goals.watch import WatchGoal
from mlfleet.pool.model import DEFAULT_LEASE, MAX_INSTANCES, PoolRef, Status, Ticket

TicketArgument = Mapping[str, Any] | str | None

_POLL_SECONDS = 10.0


class _PoolOperator(AwsTask, ReconcileOperator):
    template_fields: Sequence[str] = (*PoolRef.model_fields, "timeout", "poll_interval")
    usual_poll_interval = _POLL_SECONDS

    def __init__(self, *, bucket: str, instance_type: str, job_type: str = "training", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bucket = bucket
        self.instance_type = instance_type
        self.job_type = job_type

    def _ref(self) -> PoolRef:
        fields = {name: getattr(self, name) for name in PoolRef.model_fields}
        return config.validate(
            PoolRef, {name: None if is_unset(value) else value for name, value in fields.items()}, self.task_id
        )


class SetPoolLimitOperator(_PoolOperator):
    """Create a pool, or change its limit. Lowering it evicts nobody; waiters that no longer fit are refused.

    :param bucket: the bucket that holds the pools.
    :param instance_type: with ``job_type``, names the pool.
    :param limit: how many instances may be held at once.
    :param ageing: the wait that is worth one step of priority; None keeps the pool's, at first 300 s.
    """

    template_fields = (*_PoolOperator.template_fields, "limit", "ageing")

    def __init__(self, *, limit: int | str, ageing: Duration | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.limit = limit
        self.ageing = ageing

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        limit = whole_number("limit", self.limit, 0, MAX_INSTANCES)
        ageing = optional_seconds("ageing", self.ageing, allow_zero=True)
        return SetLimitGoal(terms=terms, ref=self._ref(), limit=limit, ageing=ageing)


class CheckPoolOperator(_PoolOperator):
    """Fail unless a pool exists and its limit allows so many instances. Put it before work that is billed.

    :param bucket: the bucket that holds the pools.
    :param instance_type: with ``job_type``, names the pool.
    :param instances: how many a later task will ask for.
    """

    template_fields = (*_PoolOperator.template_fields, "instances")

    def __init__(self, *, instances: int | str = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.instances = instances

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        instances = whole_number("instances", self.instances, 1, MAX_INSTANCES)
        return CheckPoolGoal(terms=terms, ref=self._ref(), instances=instances)


class AcquireTicketOperator(_PoolOperator):
    """Queue for instances, and return the ticket that holds them.

    A retry or a clear keeps the ticket and its place. A kill leaves the queue; so does ``timeout``, with a
    dead letter.

    :param bucket: the bucket that holds the pools.
    :param instance_type: with ``job_type``, names the pool.
    :param instances: how many to hold.
    :param priority: from -100 to 100; higher goes first.
    :param lease: how long the ticket stays held once no job is on it and its run is not working on it.
    :param duplicate_key: a newer ticket with the same key supersedes this one while both wait.
    """

    template_fields = (*_PoolOperator.template_fields, "instances", "priority", "lease", "duplicate_key")

    def __init__(
        self,
        *,
        instances: int | str = 1,
        priority: int | str = 0,
        lease: Duration | None = DEFAULT_LEASE,
        duplicate_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.instances = instances
        self.priority = priority
        self.lease = lease
        self.duplicate_key = duplicate_key

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        request = TicketRequest(
            **self._ref().model_dump(),
            instances=whole_number("instances", self.instances, 1, MAX_INSTANCES),
            priority=0 if is_unset(self.priority) else whole_number("priority", self.priority, -100, 100),
            lease=optional_seconds("lease", self.lease) or DEFAULT_LEASE,
            duplicate_key="" if is_unset(self.duplicate_key) else str(self.duplicate_key),
        )
        return AcquireGoal(terms=terms, request=request, alone=runtime.runs_inline())

    def leftover(self, terms: Terms) -> Goal[Any]:
        return AcquireGoal(terms=terms)


class ReleaseTicketOperator(CheckedTeardown, ReconcileOperator):
    """Give a ticket back once its job has ended, stopping the job if it still runs. Use it as a teardown.

    :param ticket: the output of ``AcquireTicketOperator``. With none there is nothing to do.
    :param status: ``completed`` or ``runtimeError``. By default it is ``completed``, unless a task directly
        upstream did not succeed or the job had to be stopped.
    :param report: a JUnit report, as a path, an ``s3://`` URI or its text. A bad one is left out.
    """

    template_fields: Sequence[str] = ("ticket", "status", "report", "timeout", "poll_interval")
    usual_poll_interval = _POLL_SECONDS

    def __init__(
        self,
        *,
        ticket: TicketArgument,
        status: str | None = None,
        report: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.ticket = ticket
        self.status = status
        self.report = report

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        status = None if is_unset(self.status) else Status.parse(self.status)
        if status and not status.final:
            raise WrongRequest(f"status: a release ends a ticket, so give completed or runtimeError, not {status}")
        return ReleaseGoal(
            terms=terms,
            ticket=None if is_unset(self.ticket) else Ticket.parse(self.ticket),
            status=status,
            upstream=sorted(self.upstream_task_ids),
            report=None if is_unset(self.report) else str(self.report),
        )


class UpdateTicketOperator(ReleaseTicketOperator):
    """Move a ticket on, never back, and renew its lease. A final status releases it.

    :param ticket: the output of ``AcquireTicketOperator``.
    :param status: ``preparing``, ``running``, ``completed`` or ``runtimeError``.
    :param report: with a final status, as for ``ReleaseTicketOperator``.
    """

    def __init__(self, *, status: str, **kwargs: Any) -> None:
        super().__init__(status=status, **kwargs)

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        status, ticket = Status.parse(self.status), Ticket.parse(self.ticket)
        return super().goal(terms, context) if status.final else UpdateGoal(terms=terms, ticket=ticket, status=status)


class TicketSensor(ReconcileSensor):
    """Wait until a ticket has reached a status, and fail once it never can. It changes nothing.

    :param ticket: the output of ``AcquireTicketOperator``.
    :param status: one status, or a list of which any will do.
    """

    template_fields: Sequence[str] = ("ticket", "status")

    def __init__(self, *, ticket: TicketArgument, status: str | Sequence[str] = "completed", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ticket = ticket
        self.status = status

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        wanted = self.status if isinstance(self.status, list | tuple) and self.status else [self.status]
        return WatchGoal(terms=terms, ticket=Ticket.parse(self.ticket), wanted=[Status.parse(each) for each in wanted])

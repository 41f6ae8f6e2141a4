"""When a task may stop its work. Pure, and the same for every system.

Work is withdrawn for four reasons only: the task was ended from outside, its deadline passed, a clear changed
its request, or its try failed and no other will follow. Not being able to see the work is none of them, so a
try that no other will follow does not fail for that.
"""

from __future__ import annotations

from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any

from mlfleet.core.errors import CannotSee, FleetError, TimedOut, Unavailable, WrongRequest
from mlfleet.core.reconcile.goal import Goal, Restart, Terms

#: How long a try waits for a credential or a permission to come back before it hands over to a retry.
PATIENCE = timedelta(minutes=10)


class Refusal(Enum):
    """What to do about an earlier try's work when the task's arguments are refused."""

    #: The request is wrong, and nothing is under way.
    FAIL = auto()
    #: A clear replaced the request with a wrong one. No try will follow to adopt the work.
    WITHDRAW = auto()
    #: The request cannot be read just now. The work is left for the next try.
    LEAVE = auto()


def after_kill(marked: str | None, terms: Terms, now: datetime) -> str | None:
    """Say why a kill stops the work, or return None if another triggerer or try will take it on.

    A takeover, a clear, a shutdown and a user's mark all arrive as the same kill.

    :param marked: how the task was ended from outside, if it was.
    """
    return marked or ("the deadline has passed" if terms.overdue(now) else None)


def after_error(error: Exception, *, retry_follows: bool) -> str | None:
    """Say why an error that ends the try stops the work, or return None to leave it for the retry."""
    if isinstance(error, TimedOut):
        return "the deadline has passed"
    return None if retry_follows else "the task has failed, and no retry will follow"


def waits_on(error: Exception, goal: Goal[Any], now: datetime) -> bool:
    """Say whether a try that no other will follow goes on after this error, since failing would stop its work."""
    return isinstance(error, CannotSee) and not any(
        limit and now >= limit for limit in (goal.terms.deadline, goal.work_deadline)
    )


def after_refusal(error: WrongRequest, restart: Restart, *, settled: bool) -> Refusal:
    """Decide about a task that has run before. ``settled`` means that its last try left nothing under way."""
    if restart is Restart.RETRY:
        return Refusal.LEAVE
    if not isinstance(error, Unavailable):
        return Refusal.WITHDRAW
    return Refusal.FAIL if settled else Refusal.LEAVE


def is_waited_out(error: Exception, goal: Goal[Any], *, acting: bool) -> bool:
    """Tell "we cannot see just now" from "this request is wrong", for an error from a look or an action.

    The service gives both the same reply. What differs is whether the task has got under way.
    """
    if not isinstance(error, WrongRequest):
        # A reply that makes no sense, such as a proxy's page, says nothing about the work either.
        may_have_work = goal.has_work or (goal.notes.under_way and bool(goal.work_name))
        return may_have_work and not acting and not isinstance(error, FleetError)
    return goal.has_work or (goal.notes.under_way and (not acting or isinstance(error, Unavailable)))

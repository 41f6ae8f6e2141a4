"""Whether a ticket is in use after its lease has run out. Only a job renews one; other work shows in its DAG run."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping

from mlfleet.core.identity import Owner
from mlfleet.pool.model import Ticket, first_name

AT_WORK = frozenset({"queued", "running", "deferred", "restarting"})
#: A task in one of these goes on by itself, if its run is active.
_PAUSED = frozenset({"scheduled", "up_for_retry", "up_for_reschedule", "awaiting_input"})


def work_lives(owner: Owner, states: Mapping[str, str | None], *, active: bool, by_hand: bool, waiters: int) -> bool:
    """Say whether a DAG run may be working on a ticket that carries no live job.

    :param states: of every task in the run.
    :param by_hand: the ticket was moved to ``running`` with no job, so it is held for as long as the run is active.
    :param waiters: how many of the run's tasks queue in the same pool. They wait for this ticket, and do not use it.
    """
    at_work = [key for key, state in states.items() if state in AT_WORK or (active and state in _PAUSED)]
    # An active run counts even with no task at work, since it may be between two tasks.
    if by_hand or (active and not waiters):
        return active or bool(at_work)
    if owner.map_index >= 0:  # The other indexes have tickets of their own.
        return any(key.endswith(f"_{owner.map_index}") or not re.search(r"_\d+$", key) for key in at_work)
    return len(at_work) > waiters


async def is_in_use(ticket: Ticket, *, by_hand: bool, waiters: int) -> bool | None:
    """Ask Airflow about a ticket. Only a task of the ticket's own Airflow can; any other caller gets None."""
    if "airflow" not in sys.modules:
        return None
    from mlfleet.core.airflow import installation, runtime

    owner = ticket.owner
    if not runtime.in_task() or not await installation.owns(
        await installation.current(), owner, first_name(ticket.name)
    ):
        return None
    holding = await runtime.holding(owner)
    if holding and holding.disowns(first_name(ticket.name), ticket.requested_at):
        return False
    states = await runtime.task_states(owner.dag_id, owner.run_id, ())
    active = await runtime.run_is_active(owner.dag_id, owner.run_id)
    return work_lives(owner, states, active=active, by_hand=by_hand, waiters=waiters)

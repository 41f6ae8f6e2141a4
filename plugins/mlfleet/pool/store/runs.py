"""Whether a ticket is in use after its lease has run out. Only a job renews one; other work shows in its DAG run."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping

from mlfleet.core.airflow import settings
from mlfleet.core.identity import Owner
from mlfleet.pool.model import Ticket, first_name

AT_WORK = frozenset({"queued", "running", "deferred", "restarting"})


def askable_deployment() -> str | None:
    """Return the deployment whose runs this process can ask about. A command or an executor can ask about none."""
    if "airflow" not in sys.modules:
        return None
    from mlfleet.core.airflow import runtime

    return settings.deployment() if runtime.in_task() else None


def work_lives(owner: Owner, states: Mapping[str, str | None], *, active: bool, by_hand: bool, waiters: int) -> bool:
    """Say whether a DAG run may be working on a ticket that carries no live job.

    :param states: of every task in the run.
    :param by_hand: the ticket was moved to ``running`` with no job, so it is held for as long as the run is active.
    :param waiters: how many of the run's tasks queue in the same pool. They wait for this ticket, and do not use it.
    """
    at_work = [key for key, state in states.items() if state in AT_WORK]
    if by_hand:
        return active or bool(at_work)
    if owner.map_index >= 0:  # The other indexes have tickets of their own.
        return any(key.endswith(f"_{owner.map_index}") or not re.search(r"_\d+$", key) for key in at_work)
    return len(at_work) > waiters


async def is_in_use(ticket: Ticket, *, by_hand: bool, waiters: int) -> bool:
    """Ask Airflow about a ticket of this deployment. No answer raises."""
    from mlfleet.core.airflow import runtime

    owner = ticket.owner
    holding = await runtime.holding(owner)
    if holding and holding.disowns(first_name(ticket.name), ticket.requested_at):
        return False
    states = await runtime.task_states(owner.dag_id, owner.run_id, ())
    active = by_hand and await runtime.run_is_active(owner.dag_id, owner.run_id)
    return work_lives(owner, states, active=active, by_hand=by_hand, waiters=waiters)

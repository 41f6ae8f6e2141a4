"""A round's plan, for the task's log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.text import log_table
from mlfleet.jenkins.logbook import State
from mlfleet.jenkins.plan import RoundPlan

_SHOWN = (State.STARTING, State.IDLE, State.BUSY, State.DRAINING)


def log_plan(plan: RoundPlan, *, dry_run: bool) -> None:
    leaving = Counter(each.agent.pool for each in plan.retirements)
    rows = []
    for pool in plan.pools:
        shown = [pool.states[state] for state in _SHOWN]
        other = len(pool.agents) - sum(shown)
        rows.append([pool.name, pool.waiting, *shown, other, pool.pool.max_agents, pool.launch, leaving[pool.name]])
    title = "Dry run: a round would" if dry_run else "This round will"
    log_table("Pools", ["pool", "waiting", *_SHOWN, "other", "max", "launch", "retire"], rows)
    changes: list[Sequence[object]] = [
        *([pool.name, "launch", pool.launch, pool.reason] for pool in plan.pools if pool.launch),
        *([each.agent.pool, each.verb, each.agent.name, each.reason] for each in plan.restorations + plan.retirements),
        *([pool, "add", name, "a placeholder node"] for name, pool in plan.new_placeholders.items()),
        *(["-", "delete", name, "a placeholder node that no pool needs"] for name in plan.stale_placeholders),
    ]
    log_table(title, ["pool", "action", "agents", "reason"], changes)
    for line in plan.reasons:
        task_log.info("%s", line)
    for warning in plan.warnings:
        task_log.warning("%s", warning)

"""What the autoscaler sees now, for pages and checks. Nothing here changes anything."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from mlfleet.core import config, settings
from mlfleet.core.aws import Aws
from mlfleet.core.clock import utcnow
from mlfleet.jenkins.health import failed_starts
from mlfleet.jenkins.ledger import Health, LastRound
from mlfleet.jenkins.plan import PoolPlan, RoundPlan, plan_round
from mlfleet.jenkins.pools import DEFAULT_CONN_ID, DEFAULT_FILE, Pools
from mlfleet.jenkins.scaler import Scaler


class PauseView(NamedTuple):
    pool: str
    #: None once the pause is over, while the pool tries one agent at a time.
    until: datetime | None
    cause: str


@dataclass(frozen=True)
class FleetView:
    controller: str
    pools: list[PoolPlan]
    #: Above all, builds that launch nothing. They quote text from Jenkins, so escape them.
    warnings: list[str]
    #: What the latest round that was not a dry run did, and why. ``at`` is in epoch seconds.
    last_round: LastRound | None
    #: The latest round that launched or retired something.
    last_change: LastRound | None = None
    #: How many waiting builds launch nothing.
    unserved: int = 0
    pauses: Sequence[PauseView] = ()
    #: The Variable whose deletion ends every pause.
    variable: str = ""
    wrong_controller: bool = False


async def fleet(
    pools: config.Source = DEFAULT_FILE, jenkins_conn_id: str = DEFAULT_CONN_ID, aws: Aws | None = None
) -> FleetView:
    """Return demand against agents for each pool, from two reads of Jenkins and one listing of EC2."""
    loaded = await asyncio.to_thread(config.load, Pools, pools, "pools")
    scaler = await Scaler.connect(loaded, settings.deployment(), jenkins_conn_id, aws or Aws())
    snapshot, now = await scaler.look(), utcnow()
    plan = plan_round(loaded, snapshot, now.timestamp())
    pause_warnings = {pool.pause for pool in plan.pools}
    return FleetView(
        controller=scaler.fleet.controller,
        pools=plan.pools,
        warnings=[warning for warning in plan.warnings if warning not in pause_warnings],
        last_round=plan.ledger.last_round,
        last_change=plan.ledger.last_change,
        unserved=plan.unserved,
        pauses=list(_pauses(plan, now)),
        variable=scaler.store.key,
        wrong_controller=bool(plan.refusal),
    )


def _pauses(plan: RoundPlan, now: datetime) -> Iterator[PauseView]:
    for pool in plan.pools:
        health = plan.ledger.health.get(pool.name, Health())
        if pool.pause:
            until = health.starts.until if health.starts.paused(now) else None
            yield PauseView(pool.name, until, failed_starts(health.starts))
        if health.refusals.paused(now):
            yield PauseView(pool.name, health.refusals.until, f"EC2 refused it: {health.refusals.cause}")

"""What the autoscaler sees now, for pages and checks. Nothing here changes anything."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import NamedTuple

from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.inputs import config
from mlfleet.jenkins.health import failed_starts
from mlfleet.jenkins.logbook import Health
from mlfleet.jenkins.plan import RoundPlan, plan_round
from mlfleet.jenkins.pools import DEFAULT_CONN_ID, Pools
from mlfleet.jenkins.scaler import Scaler


class PauseView(NamedTuple):
    pool: str
    #: None once the pause is over, while the pool tries one agent at a time.
    until: datetime | None
    cause: str


class FleetView(NamedTuple):
    controller: str
    #: What a round would do now. Its warnings quote text from Jenkins, so escape them.
    plan: RoundPlan
    pauses: Sequence[PauseView]
    #: The Variable whose deletion ends every pause.
    variable: str
    #: By pool, EC2's last answer. Such a pool is not paused: every round tries it again.
    refusals: Mapping[str, str] = MappingProxyType({})


async def fleet(pools: config.Source) -> FleetView:
    """Return demand against agents for each pool, from two reads of Jenkins and one listing of EC2."""
    loaded = await asyncio.to_thread(config.load, Pools, pools, "pools")
    scaler = await Scaler.connect(loaded, DEFAULT_CONN_ID, Aws())
    snapshot, now = await scaler.look(), utcnow()
    plan = plan_round(loaded, snapshot, now.timestamp())
    refusals = {name: each.refusals.cause for name, each in plan.logbook.health.items() if each.refusals.paused(now)}
    return FleetView(scaler.fleet.controller, plan, list(_pauses(plan, now)), scaler.store.key, refusals)


def _pauses(plan: RoundPlan, now: datetime) -> Iterator[PauseView]:
    for pool in plan.pools:
        health = plan.logbook.health.get(pool.name, Health())
        if pool.pause:
            until = health.starts.until if health.starts.paused(now) else None
            yield PauseView(pool.name, until, failed_starts(health.starts))

"""The agents on the Fleet page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mlfleet.core.clients.shared import import_aside
from mlfleet.core.registry.panels import Part, in_use, parts
from mlfleet.jenkins.system import CONN_ID, POOLS_FILE

if TYPE_CHECKING:
    from mlfleet.jenkins.inventory import FleetView
    from mlfleet.jenkins.plan import PoolPlan

AGENT_TONES = {
    "busy": "busy",
    "idle": "good",
    "starting": "starting",
    "unlaunched": "starting",
    "draining": "ending",
    "held": "warn",
    "disconnected": "bad",
    "faulty": "bad",
    "no instance": "bad",
    "no node": "bad",
}


async def read() -> Any:
    if not await in_use(POOLS_FILE, CONN_ID):
        return None
    return await (await import_aside("mlfleet.jenkins.inventory")).fleet(POOLS_FILE)


def headline(fleet: FleetView | None) -> tuple[str, str]:
    """Return the tile's line and its tone. What needs a person comes first."""
    if fleet is None:
        return "", ""
    if fleet.plan.refusal:
        return "Stopped: this may be the wrong controller", "bad"
    paused, waiting = len({pause.pool for pause in fleet.pauses}), sum(pool.queued for pool in fleet.plan.pools)
    facts = [
        (paused, "pool", "paused"),
        (len(fleet.refusals), "pool", "refused by EC2"),
        (fleet.plan.unserved, "build", "that no pool serves"),
        (waiting, "build", "waiting"),
    ]
    line = ", ".join(f"{count:,} {noun}{'s' * (count != 1)} {state}" for count, noun, state in facts if count)
    return (
        line or "No build waiting",
        "bad" if paused or fleet.refusals or fleet.plan.unserved else "warn" if waiting else "",
    )


def agent_bar(pools: Sequence[PoolPlan]) -> list[Part]:
    states = ((agent.state.replace("_", " "), 1) for pool in pools for agent in pool.agents)
    return parts(states, AGENT_TONES, sum(each.pool.max_agents for each in pools))

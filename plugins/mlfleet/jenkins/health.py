"""Count the agents of each pool that fail before they have proved themselves. Pure.

Connecting proves nothing: an agent that a monitor rejects seconds later would be replaced for ever.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime

from mlfleet.core.reconcile.breaker import Breaker
from mlfleet.jenkins.agents import Agent, Census
from mlfleet.jenkins.logbook import Health, Logbook, State
from mlfleet.jenkins.pools import Pool, Pools

#: An agent has proved itself once it is still online this long after it connected, or has finished a build.
PROBATION = 900
_AT_ONCE = {
    State.FAULTY: "a node monitor took it offline",
    State.NO_INSTANCE: "its instance ended",
    State.NO_NODE: "its node was deleted",
}
_AFTER_GRACE = {
    State.STARTING: "it never connected; check the image and its route to Jenkins",
    State.DISCONNECTED: "it lost its connection",
}


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def count_failures(config: Pools, before: Logbook, census: Census, now: float) -> None:
    """Bring the health of each pool in ``census.logbook`` up to date."""
    health = {name: _carried_over(before.health.get(name, Health()), pool) for name, pool in config.pools.items()}
    census.logbook.health = health
    working = []
    for agent in census.agents:
        entry, seen, pool = agent.entry, before.agents.get(agent.name), config.pools.get(agent.pool)
        if pool is None or seen is None or entry.proved or entry.stranger:
            continue
        finished_a_build = (seen.state, entry.state) == (State.BUSY, State.IDLE)
        if finished_a_build or (agent.online and now - (entry.online_at or now) >= PROBATION):
            working.append(agent)
        elif not entry.failed and (cause := _failure(agent, pool, census.settling, now)):
            entry.failed = True
            starts = health[agent.pool].starts
            health[agent.pool].starts = starts.failed(
                moment(now), f"{agent.name}: {cause}", pause=pool.pause_time, limit=pool.max_failed_starts
            )
    prove(working, census.logbook)


def prove(agents: Iterable[Agent], logbook: Logbook) -> None:
    """Record that these agents work, and so that their pools do. Each agent can end one pause."""
    for agent in agents:
        if not agent.entry.proved and agent.pool in logbook.health:
            agent.entry.proved = True
            logbook.health[agent.pool].starts = Breaker()


def failed_starts(starts: Breaker) -> str:
    return f"{starts.failures} agents in a row failed to connect or went bad soon after. The last: {starts.cause}"


def _failure(agent: Agent, pool: Pool, settling: bool, now: float) -> str | None:
    if agent.state in _AFTER_GRACE and not settling and now - agent.entry.since >= pool.startup_timeout:
        return _AFTER_GRACE[agent.state]
    if agent.state is State.FAULTY and agent.node and agent.node.offline_reason:
        return f"{_AT_ONCE[agent.state]}: {agent.node.offline_reason[:200]!r}"
    return _AT_ONCE.get(agent.state)


def _carried_over(health: Health, pool: Pool) -> Health:
    starts = health.starts
    if health.failed_starts:
        starts = Breaker(failures=health.failed_starts, cause="it never connected")
        if health.failed_starts >= pool.max_failed_starts:
            starts = starts.but(pauses=1, until=moment(health.failed_at + pool.pause_time))
    return Health(starts=starts, refusals=health.refusals)

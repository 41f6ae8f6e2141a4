"""Choose the agents of a pool that should go. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mlfleet.jenkins.agents import Agent
from mlfleet.jenkins.demand import listing
from mlfleet.jenkins.logbook import State
from mlfleet.jenkins.pools import REMOVED_POOL, Pool

_AT_ONCE = {State.DRAINING: "it was taken offline to be retired", State.FAULTY: "a node monitor took it offline"}
_AFTER_GRACE = {
    State.UNLAUNCHED: "its node has had no instance",
    State.NO_INSTANCE: "its node has had no instance",
    State.NO_NODE: "its instance has had no node",
    State.STARTING: "it has not connected",
    State.DISCONNECTED: "it has been disconnected",
}
_CHEAPEST_FIRST = (State.IDLE, State.STARTING, State.BUSY)


@dataclass(frozen=True)
class AgentChange:
    """To drain or retire an agent is to take it offline, and to remove it if it is then idle."""

    agent: Agent
    verb: Literal["drain", "retire", "put back online"]
    reason: str

    def __str__(self) -> str:
        return f"{self.agent.pool}: {self.verb} {self.agent.name}: {self.reason}"


def choose_restorations(agents: Sequence[Agent]) -> list[AgentChange]:
    """Bring back agents on their way out, since Jenkins aborts a Pipeline that cannot resume within five minutes."""
    reason = "a Pipeline must resume there after the controller's restart; it drains again afterwards"
    return [AgentChange(each, "put back online", reason) for each in agents if each.awaited and each.state in _AT_ONCE]


def choose_retirements(
    pool: Pool, agents: Sequence[Agent], now: float, *, in_demand: bool
) -> tuple[list[AgentChange], list[str]]:
    """Return the retirements, and notes on the agents that are left alone."""
    reasons = {agent.name: reason for agent in agents if not agent.kept and (reason := _unfit(pool, agent, now))}
    staying = [agent for agent in agents if agent.name not in reasons]
    for agent in _surplus(pool, staying):
        too_many = f"the pool is over its max_agents of {pool.max_agents}"
        reasons[agent.name] = "its pool is no longer in the file" if pool is REMOVED_POOL else too_many
    if not in_demand:
        for agent in _idle_too_long(pool, [agent for agent in staying if agent.name not in reasons], now):
            reasons[agent.name] = f"it has been idle for {pool.idle_timeout:g} s"

    retirements, left = [], dict[str, list[Agent]]()
    for agent in agents:
        # A busy agent is drained if it could still take builds. Any other keeps its state until it is idle.
        if agent.name in reasons and agent.awaited:
            left.setdefault("a Pipeline is waiting to resume there", []).append(agent)
        elif agent.name in reasons and (agent.state is State.BUSY or not agent.busy):
            retirements.append(AgentChange(agent, "drain" if agent.busy else "retire", reasons[agent.name]))
        elif agent.name in reasons:
            left.setdefault("a build is still running there", []).append(agent)
        elif agent.kept or agent.state is State.HELD:
            left.setdefault(agent.kept or "someone has taken it offline", []).append(agent)
    notes = [f"{some[0].pool}: leave {listing(each.name for each in some)}: {cause}" for cause, some in left.items()]
    return retirements, notes


def _unfit(pool: Pool, agent: Agent, now: float) -> str | None:
    if agent.state in _AFTER_GRACE and now - agent.entry.since >= pool.startup_timeout:
        return f"{_AFTER_GRACE[agent.state]} for {pool.startup_timeout:g} s"
    return _AT_ONCE.get(State.DRAINING if agent.entry.drain and agent.online else agent.state)


def _surplus(pool: Pool, agents: list[Agent]) -> list[Agent]:
    # Agents in their grace period are not counted. They will probably go, and a working agent must not go too.
    counted = [agent for agent in agents if agent.state in (*_CHEAPEST_FIRST, State.HELD)]
    able = [agent for agent in counted if agent.state is not State.HELD and not agent.kept]
    able.sort(key=lambda agent: (_CHEAPEST_FIRST.index(agent.state), agent.entry.since))
    return able[: max(len(counted) - pool.max_agents, 0)]


def _idle_too_long(pool: Pool, agents: list[Agent], now: float) -> list[Agent]:
    idle = [agent for agent in agents if agent.state is State.IDLE]
    # Kept agents are the warm ones first, and then the most recently used.
    idle.sort(key=lambda agent: (not agent.kept, -agent.entry.since))
    wanted = frozenset(pool.labels)
    warm = [agent.name for agent in idle if agent.node and wanted <= agent.node.labels][: pool.warm_agents]
    return [
        agent
        for agent in idle
        if not agent.kept and agent.name not in warm and now - agent.entry.since >= pool.idle_timeout
    ]

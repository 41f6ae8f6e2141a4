"""Join our nodes to our instances, and keep each agent's clock. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlfleet.core.grouping import grouped
from mlfleet.jenkins.logbook import AgentEntry, Logbook, State
from mlfleet.jenkins.model import FleetSnapshot, Instance, Node
from mlfleet.jenkins.pools import Pools
from mlfleet.jenkins.strangers import find_strangers

_UNSEEN = AgentEntry()
#: For this long after a restart, a build that is pinned to an agent is taken for a Pipeline that is resuming.
_RESUMING_SECONDS = 1800


@dataclass(frozen=True, slots=True)
class Agent:
    name: str
    pool: str
    node: Node | None
    instances: Sequence[Instance]
    entry: AgentEntry
    #: Why it must not be removed, if it must not.
    kept: str = ""
    #: A Pipeline that ran here before the controller restarted is in the queue, and can go on nowhere else.
    awaited: bool = False

    @property
    def state(self) -> State:
        return self.entry.state

    @property
    def online(self) -> bool:
        return self.state in (State.IDLE, State.BUSY)

    @property
    def busy(self) -> bool:
        return self.node is not None and not self.node.idle

    @property
    def machines(self) -> int:
        """How many it counts for against the maximum. One that EC2 does not list yet may well exist."""
        if not self.instances:
            return int(self.state is not State.NO_INSTANCE)
        return sum(instance.alive for instance in self.instances)


@dataclass(frozen=True)
class Census:
    agents: list[Agent]
    placeholders: set[str]
    #: The logbook, with the agents brought up to date.
    logbook: Logbook
    #: The controller has just restarted, so agents that look lost or idle may be neither.
    settling: bool


def take_census(config: Pools, snapshot: FleetSnapshot, now: float) -> Census:
    before = snapshot.logbook
    restarted = _restarted(snapshot)
    restarted_at = now if restarted else before.restarted_at
    settling = restarted or (restarted_at is not None and now - restarted_at < config.restart_grace)

    instances = grouped((instance.agent, instance) for instance in snapshot.instances)
    agents, placeholders = [], set()
    # Only the logbook knew which launch option was sent. Sending another could start a second machine.
    untraceable = {name for name, pool in config.pools.items() if before.blank and len(pool.options) > 1}
    strangers = find_strangers(snapshot)
    resuming = settling or (restarted_at is not None and now - restarted_at < _RESUMING_SECONDS)
    # A reason in any language names the one node that a build waits for. A list of refusals names others too.
    pins = "\n".join({item.why for item in snapshot.queue if resuming and item.why and "; " not in item.why})

    def add(name: str, pool: str, node: Node | None, kept: str = "") -> None:
        own = instances.pop(name, [])
        if (node and node.kept) or any(instance.kept and instance.alive for instance in own):
            kept = "someone has asked to keep it"
        seen = AgentEntry(launched=True) if pool in untraceable else before.agents.get(name, _UNSEEN)
        entry = _entry(node, own, seen, restarted, now)
        entry.stranger = name in strangers
        kept = "it may be another controller's agent" if entry.stranger else kept
        agents.append(Agent(name, pool, node, own, entry, kept, awaited=name in pins))

    for node in snapshot.nodes:
        kind, pool = snapshot.fleet.owns(node) or ("", "")
        if kind == "placeholder":
            placeholders.add(node.name)
        elif kind:
            add(node.name, pool, node)
        elif any(instance.alive for instance in instances.get(node.name, ())):
            add(node.name, instances[node.name][0].pool, node, "its description no longer says that it is ours")
    for name, own in list(instances.items()):
        if any(instance.alive for instance in own):
            add(name, own[0].pool, None)

    changes = {
        "session": snapshot.session or before.session,
        "address": snapshot.address,
        "restarted_at": restarted_at,
        "agents": {agent.name: agent.entry for agent in agents},
    }
    return Census(agents, placeholders, before.model_copy(update=changes), settling)


def _restarted(snapshot: FleetSnapshot) -> bool:
    """Say whether the controller has restarted since the last look or, with no record of one, may just have."""
    if not snapshot.session:
        return False
    if snapshot.logbook.session:
        return snapshot.logbook.session != snapshot.session
    return any(node.predates(snapshot.session) and snapshot.fleet.owns(node) for node in snapshot.nodes)


def _entry(
    node: Node | None, instances: Sequence[Instance], seen: AgentEntry, restarted: bool, now: float
) -> AgentEntry:
    launched = seen.launched or bool(instances)
    dropped = node is not None and not node.marked_offline and node.offline_cause.endswith("ChannelTermination")
    connected = seen.connected or dropped or (node is not None and node.in_use)
    state = _state(node, instances, launched, connected)
    since = seen.since if seen is not _UNSEEN and state is seen.state and not restarted else now
    if node and state is State.DISCONNECTED and node.offline_at > since + 5:
        since = min(node.offline_at, now)  # It came back and dropped again between two looks.
    changes = {
        "state": state,
        "since": since,
        "launched": launched,
        "connected": connected,
        "online_at": seen.online_at or (now if state in (State.IDLE, State.BUSY) else None),
        "drain": seen.drain and state is not State.DRAINING,
    }
    return seen.model_copy(update=changes)


def _state(node: Node | None, instances: Sequence[Instance], launched: bool, connected: bool) -> State:
    if node is None:
        return State.NO_NODE
    if not node.offline:
        return State.IDLE if node.idle else State.BUSY
    if node.retiring:
        return State.DRAINING
    if node.marked_offline:
        if node.marked_by_program:
            return State.FAULTY
        return State.HELD if any(instance.alive for instance in instances) else State.NO_INSTANCE
    if any(instance.powered for instance in instances):
        return State.DISCONNECTED if connected else State.STARTING
    if instances or connected:
        return State.NO_INSTANCE
    return State.STARTING if launched else State.UNLAUNCHED

"""Decide one round: what to launch, what to retire, and why. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.breaker import Breaker
from mlfleet.jenkins.agents import Agent, Census, take_census
from mlfleet.jenkins.demand import Demand, listing, read_demand
from mlfleet.jenkins.health import count_failures, failed_starts, moment, prove
from mlfleet.jenkins.logbook import Health, Logbook, State
from mlfleet.jenkins.model import FleetSnapshot
from mlfleet.jenkins.pools import Pool, Pools
from mlfleet.jenkins.retirement import AgentChange, choose_restorations, choose_retirements
from mlfleet.jenkins.strangers import wrong_controller

MAX_RETIREMENTS = 200
_MAX_WARNINGS = 50
#: The first pause of a build for which an agent was paid to sit idle, and how many such builds are remembered.
_TURNED_DOWN_SECONDS, _MAX_TURNED_DOWN = 3600, 500
_NO_CLOCKS = (
    "Airflow's database has no record of these agents, so their clocks start now. "
    "No timeout is ever reached unless later rounds use the same database"
)


@dataclass
class PoolPlan:
    """One pool's demand against its agents."""

    name: str
    pool: Pool
    agents: list[Agent]
    #: Builds counted for this pool, and those still younger than ``min_queue_age``.
    waiting: int = 0
    too_young: int = 0
    #: Agents that will soon take builds, and their executors that no waiting build is counted against.
    coming: int = 0
    unassigned: int | Fraction = 0
    #: How many more may be launched, and what sets that bound.
    room: int = 0
    bound: str = ""
    #: For each agent wanted, when its first build began to wait.
    wanted: list[float] = field(default_factory=list)
    warm_wanted: int = 0
    unmet: int = 0
    #: The warning that it is paused, or trying one agent at a time.
    pause: str = ""
    launch: int = 0

    @property
    def states(self) -> Counter[State]:
        return Counter(agent.state for agent in self.agents)

    @property
    def queued(self) -> int:
        """Builds that wait for this pool, however young."""
        return self.waiting + self.too_young

    @property
    def reason(self) -> str:
        later = len(self.wanted) + self.warm_wanted - self.launch
        facts = [
            (self.too_young, f"{self.too_young} more not yet {self.pool.min_queue_age:g} s old"),
            (self.coming, f"{self.coming} starting"),
            (self.warm_wanted, f"{self.warm_wanted} short of {self.pool.warm_agents} warm"),
            (later, f"{later} left for the next round by max_launches_per_round"),
            (self.unmet, f"{self.unmet} must wait because {self.bound}"),
        ]
        return ", ".join([f"{self.waiting} waiting", *(text for count, text in facts if count)])

    def __str__(self) -> str:
        return f"{self.name}: launch {self.launch}: {self.reason}"


@dataclass(frozen=True)
class Launch:
    pool: str
    #: A node that an interrupted round left with no instance. None means a new node.
    node: str | None = None


@dataclass(frozen=True)
class RoundPlan:
    pools: list[PoolPlan]
    logbook: Logbook
    launches: list[Launch] = field(default_factory=list)
    retirements: list[AgentChange] = field(default_factory=list)
    restorations: list[AgentChange] = field(default_factory=list)
    #: Name to pool. They are made first, and then the queue is read again.
    new_placeholders: dict[str, str] = field(default_factory=dict)
    stale_placeholders: list[str] = field(default_factory=list)
    #: Why other agents are not launched or retired. Each change carries its own reason.
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: How many waiting builds launch nothing.
    unserved: int = 0
    #: Why this may be the wrong controller. The plan is then empty, and its logbook must not be saved.
    refusal: str = ""

    @property
    def changes_something(self) -> bool:
        nodes = self.new_placeholders or self.stale_placeholders
        return bool(self.launches or self.retirements or self.restorations or nodes)

    def result(self) -> dict[str, Any]:
        """Return what the round would report if all of it went through, with the changes first."""
        changes = [*(pool for pool in self.pools if pool.launch), *self.restorations, *self.retirements]
        return {
            "launch": dict(Counter(launch.pool for launch in self.launches)),
            "retire": [each.agent.name for each in self.retirements if not each.agent.busy],
            "reasons": [*map(str, changes), *self.reasons, *self.warnings],
        }


def plan_round(
    config: Pools, snapshot: FleetSnapshot, now: float, launched: Mapping[str, int] | None = None
) -> RoundPlan:
    """Plan a round, or the rest of one that has already ``launched`` so many in each pool."""
    census = take_census(config, snapshot, now)
    count_failures(config, snapshot.logbook, census, now)
    members = {name: list[Agent]() for name in config.pools} | grouped((each.pool, each) for each in census.agents)
    plans = [PoolPlan(name, config.pool(name), agents) for name, agents in members.items()]
    strangers = {agent.name for agent in census.agents if agent.entry.stranger}
    if refusal := wrong_controller(snapshot, strangers):
        return RoundPlan(plans, census.logbook, warnings=[refusal], refusal=refusal)

    warnings = [_NO_CLOCKS] if snapshot.logbook.blank and census.agents else []
    if strangers:
        warnings.append(f"{listing(sorted(strangers))} may be another controller's, as nothing ties them to this one")
    for plan in plans:
        _measure(plan, census.settling, now)
        _apply_pause(plan, census.logbook.health.get(plan.name, Health()).starts, now)
    if anothers := [node.name for node in snapshot.nodes if snapshot.fleet.is_anothers_agent(node, config.pools)]:
        warnings.append(f"Another Airflow runs {listing(sorted(anothers))} on this controller, so they are left alone")
    warnings += [plan.pause for plan in plans if plan.pause]
    placeholders = {
        node: name for name, pool in config.pools.items() for node in snapshot.fleet.placeholders(name, pool)
    }
    present = {node.name for node in snapshot.nodes}
    missing = {node: pool for node, pool in placeholders.items() if node not in present}
    demand = _read_demand(config, snapshot, census, now, revealed=not missing)
    _assign(demand, {plan.name: plan for plan in plans}, now)

    retirements, reasons = _retire(plans, census, demand, now)
    launches = _share_round(config, plans, launched or {}, retirements)
    restorations = choose_restorations(census.agents)
    for each in restorations:
        each.agent.entry.drain = True
    wanted = missing if demand.needs_placeholders else {}
    if demand.needs_label_probe and snapshot.fleet.label_probe not in present:
        wanted = wanted | {snapshot.fleet.label_probe: "-"}
    if wanted:
        reasons.append("Adding offline placeholder nodes, so that Jenkins names each build's label")
    warnings += demand.warnings
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"There are {len(warnings) - _MAX_WARNINGS} more warnings"]
    return RoundPlan(
        pools=plans,
        logbook=census.logbook,
        launches=launches,
        retirements=retirements,
        restorations=restorations,
        new_placeholders=wanted,
        stale_placeholders=sorted(census.placeholders - {*placeholders, snapshot.fleet.label_probe}),
        reasons=reasons + [str(plan) for plan in plans if not plan.launch],
        warnings=warnings,
        unserved=demand.unserved,
    )


def _read_demand(config: Pools, snapshot: FleetSnapshot, census: Census, now: float, *, revealed: bool) -> Demand:
    logbook = census.logbook
    logbook.turned_down = {item.id: found for item in snapshot.queue if (found := logbook.turned_down.get(item.id))}
    paused = {number for number, breaker in logbook.turned_down.items() if breaker.paused(moment(now))}
    queue = [item for item in snapshot.queue if item.id not in paused]
    pool_of = {agent.name: agent.pool for agent in census.agents}
    demand = read_demand(config, queue, snapshot.nodes, revealed=revealed, pool_of=pool_of)
    if paused:
        names = listing(item.name for item in snapshot.queue if item.id in paused)
        demand.warnings.append(
            f"Nothing is launched for {names} for now: an idle agent refused it until it was retired"
        )
        demand.unserved += len(paused)
    return demand


def _retire(plans: list[PoolPlan], census: Census, demand: Demand, now: float) -> tuple[list[AgentChange], list[str]]:
    retirements, reasons = [], []
    for plan in plans:
        _keep_warm(plan)
        chosen, notes = choose_retirements(plan.pool, plan.agents, now, in_demand=bool(plan.too_young))
        retirements += chosen
        reasons += notes
    if census.settling:
        return [], [*reasons, "The controller has restarted, so nothing is retired or cleared up yet"]
    del retirements[MAX_RETIREMENTS:]
    idle = {each.agent.name: each.agent for each in retirements if each.agent.state is State.IDLE}
    prove(idle.values(), census.logbook)
    # Pause the builds that these agents refused. Each would otherwise launch one idle agent after another.
    turned_down = census.logbook.turned_down
    for number in (each for by, builds in demand.refusals.items() if idle.keys() & by for each in builds):
        if number in turned_down or len(turned_down) < _MAX_TURNED_DOWN:
            turned_down[number] = turned_down.get(number, Breaker()).failed(moment(now), "", pause=_TURNED_DOWN_SECONDS)
    return retirements, reasons


def _measure(plan: PoolPlan, settling: bool, now: float) -> None:
    machines = 0
    for agent in plan.agents:
        in_time = settling or now - agent.entry.since < plan.pool.startup_timeout
        plan.coming += agent.state in (State.STARTING, State.DISCONNECTED) and in_time and not agent.busy
        # An unlaunched node is the first to be launched, so it takes no room from a launch.
        machines += 0 if agent.state is State.UNLAUNCHED and in_time else agent.machines
    plan.unassigned = plan.coming * plan.pool.executors
    plan.room = max(plan.pool.max_agents - machines, 0)
    plan.bound = f"max_agents is {plan.pool.max_agents}"


def _apply_pause(plan: PoolPlan, starts: Breaker, now: float) -> None:
    untried = [agent for agent in plan.agents if not (agent.entry.proved or agent.entry.failed)]
    if starts.paused(moment(now)):
        plan.room, plan.bound = 0, "the pool is paused"
        plan.pause = f"{plan.name}: paused until {starts.until:%H:%M:%S} UTC, as {failed_starts(starts)}"
    elif starts.on_trial(moment(now)) and not any(agent.online for agent in untried):
        on_the_way = any(agent.state in (State.STARTING, State.DISCONNECTED) for agent in untried)
        plan.room, plan.bound = min(plan.room, int(not on_the_way)), "one agent must connect first"
        plan.pause = f"{plan.name}: trying one agent at a time, as {failed_starts(starts)}"


def _assign(demand: Demand, plans: Mapping[str, PoolPlan], now: float) -> None:
    """Count each build for one pool: one with an executor on the way, or else the first that may grow."""
    # Builds with the fewest pools go first, so that those with a choice do not take their room.
    builds = sorted(
        (len(names), since, names, per_node)
        for names, times in demand.waiting.items()
        for since, per_node in zip(times, demand.per_node[names], strict=True)
    )
    choices = {names: [plans[name] for name in names] for names in demand.waiting}
    for _, since, names, per_node in builds:
        able = choices[names]
        chosen = _choose(able) if len(able) > 1 else able[0]
        if max(now - since, 0) < chosen.pool.min_queue_age:
            chosen.too_young += 1
            continue
        chosen.waiting += 1
        # A throttled build keeps its share of an agent's executors from others of its kind.
        executors = chosen.pool.executors
        share = Fraction(executors, per_node) if 0 < per_node < executors else 1
        if chosen.unassigned >= share:
            chosen.unassigned -= share
        elif len(chosen.wanted) < chosen.room:
            chosen.wanted.append(since)
            chosen.unassigned += executors - share
        else:
            chosen.unmet += 1


def _choose(able: list[PoolPlan]) -> PoolPlan:
    for plan in able:
        if plan.unassigned >= 1:
            return plan
    return next((plan for plan in able if len(plan.wanted) < plan.room), able[0])


def _keep_warm(plan: PoolPlan) -> None:
    spare = plan.states[State.IDLE] + plan.unassigned // plan.pool.executors
    plan.warm_wanted = max(min(plan.pool.warm_agents - spare, plan.room - len(plan.wanted)), 0)


def _share_round(
    config: Pools, plans: list[PoolPlan], launched: Mapping[str, int], retirements: list[AgentChange]
) -> list[Launch]:
    """Give the pools a launch each in turn, the oldest demand first. Warm agents come after every build."""
    leaving = {each.agent.name for each in retirements}
    turns = []
    for plan in plans:
        done = launched.get(plan.name, 0)
        wants = [(False, since) for since in sorted(plan.wanted)] + [(True, 0.0)] * plan.warm_wanted
        unlaunched = [each.name for each in plan.agents if each.state is State.UNLAUNCHED and each.name not in leaving]
        for turn, (warm, since) in enumerate(wants[: max(plan.pool.max_launches_per_round - done, 0)]):
            node = unlaunched[turn] if turn < len(unlaunched) else None
            turns.append(((warm, done + turn, since, -len(wants)), plan, node))
    turns.sort(key=lambda each: each[0])
    del turns[max(config.max_launches_per_round - sum(launched.values()), 0) :]
    for _, plan, _ in turns:
        plan.launch += 1
    return [Launch(plan.name, node) for _, plan, node in turns]

"""Look at Jenkins and EC2, and carry out a plan. Whatever an interruption leaves, the next plan mends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from mlfleet.core.airflow import installation, variables
from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, NoCapacity, WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.core.reconcile.breaker import Breaker
from mlfleet.core.reconcile.goal import task_log
from mlfleet.jenkins.controller import Controller
from mlfleet.jenkins.health import moment
from mlfleet.jenkins.logbook import AgentEntry, Logbook, LogbookStore, State, variable_of
from mlfleet.jenkins.machines import Machines
from mlfleet.jenkins.model import ADDRESS_TAG, RETIRING, SESSION_TAG, Fleet, FleetSnapshot
from mlfleet.jenkins.plan import Launch, RoundPlan
from mlfleet.jenkins.pools import LaunchOption, Pool, Pools
from mlfleet.jenkins.retirement import AgentChange
from mlfleet.jenkins.user_data import user_data

#: For the nodes of no pool, which no build may ask for.
_NO_POOL = Pool(labels=("mlfleet-placeholder",), launch_template="none", max_agents=0)
#: The first pause of a pool that EC2 has turned down. Meanwhile its builds give the sensor no reason for a round.
_REFUSED_SECONDS = 120


@dataclass
class RoundChanges:
    """What has really been done. It is filled in as the round goes, so it outlives an error."""

    launched: Counter[str] = field(default_factory=Counter)
    retired: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Failures of one pool or one agent, which did not stop the rest.
    errors: list[FleetError] = field(default_factory=list)


def name_nodes(plan: RoundPlan, seed: object) -> list[str]:
    """Name the node of each launch. An agent's secret follows from its name, so ``seed`` must never recur."""
    return [each.node or f"{each.pool}-{fingerprint([seed, number], 12)}" for number, each in enumerate(plan.launches)]


async def agent_script(controller: Controller, config: Pools, pool: Pool, name: str) -> str:
    url = config.agent_url or await controller.url()
    return user_data(pool, url=url, name=name, secret=await controller.secret(name), tunnel=config.tunnel)


async def _our_fleet(controller: str) -> Fleet:
    here = await installation.current()
    fleet = Fleet(here.deployment, controller, here.id)
    earlier = [Fleet(here.deployment, controller, each) for each in here.ids if each != here.id]
    # Agents with no identity belong to the Airflow whose database has kept their clocks.
    if here.owns_unmarked or await variables.keys(variable_of(fleet.unmarked.id)):
        earlier.append(fleet.unmarked)
    return replace(fleet, earlier=tuple(earlier))


async def _unrivalled() -> None:
    """Outside a round there is no turn to lose."""


@dataclass
class Scaler:
    config: Pools
    fleet: Fleet
    controller: Controller
    machines: Machines
    store: LogbookStore
    clock: Callable[[], float] = lambda: utcnow().timestamp()
    #: Raises if another round has taken over.
    check_turn: Callable[[], Awaitable[None]] = _unrivalled

    @classmethod
    async def connect(cls, config: Pools, jenkins_conn_id: str, aws: Aws) -> Self:
        controller = Controller(jenkins_conn_id)
        fleet = await _our_fleet(config.controller or (await controller.url()).partition("://")[2].rstrip("/"))
        return cls(config, fleet, controller, Machines(aws), LogbookStore(*fleet.ids))

    async def look(self) -> FleetSnapshot:
        # In this order, an instance is never seen before its node, and a build that an agent takes meanwhile
        # is not counted as waiting beside that agent.
        logbook = await self.store.load()
        instances = await self.machines.instances(self.fleet)
        session, nodes = await self.controller.nodes()
        queue, address = await self.controller.queue(), (await self.controller.url())[:256]
        return FleetSnapshot(self.fleet, session, nodes, queue, instances, logbook, address)

    async def try_permissions(self) -> None:
        """Take a node with no machine through an agent's whole life. Jenkins's API cannot say what a user may do."""
        name = self.fleet.trial_node
        # As a placeholder of no pool, it is cleared up if it is left behind.
        await self._add_placeholder(name, "-", "It tests the autoscaler's permissions.")
        await self.controller.secret(name)
        await self.controller.mark_offline(name, RETIRING)
        await self.controller.delete_node(name)

    async def add_placeholders(self, plan: RoundPlan) -> None:
        for name, pool in plan.new_placeholders.items():
            await self._add_placeholder(name, pool, "It makes the queue name labels.")

    async def carry_out(
        self, plan: RoundPlan, names: Sequence[str], outcome: RoundChanges, deadline: float | None = None
    ) -> bool:
        """Restore, retire, then launch. Say whether all was tried before the ``deadline``.

        ``plan.logbook`` is kept up to date, for the caller to save.
        """
        if plan.restorations:
            await self.save(plan.logbook)  # Once they are online, only the logbook knows that they were draining.
        for each in plan.restorations:
            await self.controller.put_online(each.agent.name, RETIRING)
        await self._retire(plan.retirements, plan.logbook, outcome)
        for name in plan.stale_placeholders:
            await self.controller.delete_node(name)
            outcome.notes.append(f"Deleted the placeholder {name}, which no pool needs")
        if plan.launches:
            # Saved before the launches, so that a round after a crash does not take the stored state for lost.
            await self.save(plan.logbook)
        sold_out: dict[str, dict[LaunchOption, str]] = {launch.pool: {} for launch in plan.launches}
        for launch, name in zip(plan.launches, names, strict=True):
            if deadline is not None and self.clock() >= deadline:
                return False
            if launch.pool in sold_out:
                if launch.node is None:
                    await self._create_node(launch.pool, name, plan.logbook)
                if not await self._launch(launch, name, plan.logbook, sold_out[launch.pool], outcome):
                    del sold_out[launch.pool]
        return True

    async def save(self, logbook: Logbook) -> None:
        await self.check_turn()
        await self.store.save(logbook)

    async def withdraw(self, names: Collection[str]) -> None:
        """Delete those of the named nodes for which no machine was started."""
        logbook = await self.store.load()
        started = {instance.agent for instance in await self.machines.instances(self.fleet)}
        started |= {name for name, entry in logbook.agents.items() if entry.launched}
        for node in (await self.controller.nodes())[1]:
            unfulfilled = node.name in names and node.name not in started and node.offline and node.idle
            if unfulfilled and self.fleet.owns(node):
                await self.controller.delete_node(node.name)
                task_log.info("Deleted the node %s, which has no instance", node.name)

    async def _add_placeholder(self, name: str, pool: str, purpose: str) -> None:
        about = f"{self.fleet.signature('placeholder', pool, name)} Never connects. {purpose}"
        settings = self.config.pools.get(pool, _NO_POOL)
        await self.controller.create_node(name, about, settings, exclusive=True, tunnel=None)

    async def _retire(self, retirements: Sequence[AgentChange], logbook: Logbook, outcome: RoundChanges) -> None:
        if not retirements:
            return
        for each in retirements:
            if each.agent.node and not each.agent.node.retiring:
                await self.controller.mark_offline(each.agent.name, f"{RETIRING} {each.reason}")
        # A build may have landed before the mark. None can land after it.
        session, listed = await self.controller.nodes()
        if session and session != logbook.session:
            outcome.notes.append("The controller restarted during the round, so nothing was removed")
            return
        nodes = {node.name: node for node in listed}
        for each in retirements:
            agent, node = each.agent, nodes.get(each.agent.name)
            if node and not (node.retiring and node.idle and not node.kept and self.fleet.owns(node)):
                cause = (
                    "someone has changed its description or offline reason" if node.idle else "a build is running there"
                )
                outcome.notes.append(f"{agent.pool}: {agent.name} stays for now: {cause}")
            elif node or agent.node is None:
                await self._remove(each, outcome)

    async def _remove(self, retirement: AgentChange, outcome: RoundChanges) -> None:
        agent = retirement.agent
        try:
            for instance in agent.instances:
                if instance.alive:
                    await self.machines.terminate(instance.id)
        except WrongRequest as error:
            outcome.errors.append(WrongRequest(f"{agent.pool}: cannot terminate {agent.name}: {error}"))
            return
        if agent.node:
            await self.controller.delete_node(agent.name)
        agent.entry.failed = True  # EC2 may list it as running a little longer, which must not count as a failure.
        outcome.retired.append(agent.name)
        task_log.info("Removed %s: %s", agent.name, retirement.reason)

    async def _create_node(self, pool_name: str, name: str, logbook: Logbook) -> None:
        pool = self.config.pool(pool_name)
        about = self.fleet.describe_agent(pool_name, name, logbook.session)
        logbook.agents[name] = AgentEntry(since=self.clock())
        await self.controller.create_node(
            name, about, pool, exclusive=not pool.unlabelled_jobs, tunnel=self.config.tunnel
        )

    async def _launch(
        self, launch: Launch, name: str, logbook: Logbook, sold_out: dict[LaunchOption, str], outcome: RoundChanges
    ) -> bool:
        """Start a node's instance, or delete the node. Say whether the pool is worth another launch."""
        pool_name, health = launch.pool, logbook.health[launch.pool]
        script = await agent_script(self.controller, self.config, self.config.pool(pool_name), name)
        try:
            option = await self._start_instance(launch, name, script, logbook, sold_out)
        except (NoCapacity, WrongRequest) as error:
            template = self.config.pool(pool_name).launch_template
            kind = NoCapacity if isinstance(error, NoCapacity) else WrongRequest
            outcome.errors.append(kind(f"{pool_name}: cannot launch from launch_template {template!r}: {error}"))
            health.refusals = health.refusals.failed(moment(self.clock()), str(error)[:300], pause=_REFUSED_SECONDS)
            # An earlier request for this node may have gone through, and a refused repeat does not say.
            if launch.node is None or kind is NoCapacity:
                await self.controller.delete_node(name)
                del logbook.agents[name]
            return False
        health.refusals = Breaker()
        logbook.agents[name] = AgentEntry(state=State.STARTING, since=self.clock(), launched=True)
        outcome.launched[pool_name] += 1
        task_log.info("Launched %s on %s", name, option)
        if sold_out and (note := f"{pool_name}: fell back to {option}: {_stockouts(sold_out)}") not in outcome.notes:
            outcome.notes.append(note)
        return True

    async def _start_instance(
        self, launch: Launch, name: str, script: str, logbook: Logbook, sold_out: dict[LaunchOption, str]
    ) -> LaunchOption:
        pool, entry, resumed = self.config.pool(launch.pool), logbook.agents[name], launch.node is not None
        tags = {**self.fleet.tags(launch.pool, name), ADDRESS_TAG: logbook.address, SESSION_TAG: logbook.session}
        # What an interrupted round sent last may have gone through, so it is repeated even if it is now sold out.
        first = min(entry.option, len(pool.options) - 1)
        for number, option in list(enumerate(pool.options))[first:]:
            if option in sold_out and not (resumed and number == first):
                continue
            if number != entry.option:
                # EC2's idempotency token covers one launch option. Store which was sent, for a later round to repeat.
                entry.option = number
                await self.save(logbook)
            # The node exists by now, so a round that takes over after this check finds it and counts it.
            await self.check_turn()
            try:
                await self.machines.launch(pool, option, f"{name}-{number}", script, tags)
            except NoCapacity as error:
                sold_out[option] = str(error)
            else:
                return option
        raise NoCapacity(_stockouts(sold_out))


def _stockouts(sold_out: dict[LaunchOption, str]) -> str:
    return "no capacity for " + ", ".join(f"{option} ({code})" for option, code in list(sold_out.items())[:10])

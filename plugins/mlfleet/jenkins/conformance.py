"""What the autoscaler assumes of Jenkins and EC2, checked on one agent that no build asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from mlfleet.core.airflow import settings
from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import NoCapacity, TryAgain, WrongRequest
from mlfleet.core.registry.conformance import ConformanceSuite, Verification
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.jenkins import why
from mlfleet.jenkins.controller import Controller
from mlfleet.jenkins.machines import Machines
from mlfleet.jenkins.model import RETIRING, Fleet, Instance, Node
from mlfleet.jenkins.pools import LaunchOption, Pools
from mlfleet.jenkins.scaler import agent_script
from mlfleet.jenkins.system import CONN_ID, POOLS_FILE
from mlfleet.jenkins.user_data import with_lifetime

#: Should this process be killed outright, the instance ends itself after this long.
_LIFETIME_MINUTES = 60


class JenkinsSuite(ConformanceSuite):
    conn_id: ClassVar = CONN_ID

    async def prepare(self, loaded: LoadedFiles) -> str:
        if not isinstance(config := loaded.get(POOLS_FILE), Pools):
            raise WrongRequest(f"There is no {POOLS_FILE}, which names the launch template to try")
        self._config, self._pool_name = config, next(iter(config.pools))
        self._controller, self._machines = Controller(CONN_ID), Machines(Aws())
        await self._controller.nodes()
        await self._machines.instances(Fleet(settings.deployment(), "verify"))
        return f"a node named mlfleet-verify-..., and one instance of the pool {self._pool_name} for a few minutes"

    async def run(self, run: Verification) -> None:
        # A fleet of its own, so that no round takes the agent for one of the pool's.
        self._name = name = f"mlfleet-verify-{run.token}"
        self._fleet, self._may_have_launched = Fleet(settings.deployment(), name), False
        self._pool = self._config.pools[self._pool_name].but(labels=(name,))
        run.undo(f"the node {name}", lambda: self._controller.delete_node(name))
        run.undo(f"the instance named {name}", self._terminate)
        await self._check_queue(run)
        await self._check_node(run)
        await self._check_launch(run)
        await self._check_retirement(run)

    async def _check_queue(self, run: Verification) -> None:
        if queue := await self._controller.queue():
            unread = [item.why for item in queue if why.read(item.why).form is why.Form.UNREADABLE]
            run.expect("The reason of each waiting build can be read", not unread, repr(unread[0]) if unread else "")

    async def _check_node(self, run: Verification) -> None:
        about = self._fleet.signature("agent", self._pool_name, self._name)
        for _ in range(2):
            await self._controller.create_node(
                self._name, about, self._pool, exclusive=True, tunnel=self._config.tunnel
            )
        session, nodes = await self._controller.nodes()
        ours = [node for node in nodes if self._fleet.owns(node)]
        run.expect("The controller gives its session, by which a restart is noticed", session)
        run.expect("A node that is created twice exists once, with its description", len(ours) == 1)
        run.expect("A new node is offline, with no cause", ours and ours[0].offline and not ours[0].offline_cause)

    async def _check_launch(self, run: Verification) -> None:
        script = await agent_script(self._controller, self._config, self._pool, self._name)
        script = with_lifetime(script, self._pool, _LIFETIME_MINUTES)
        for option in self._pool.options:
            try:
                await self._launch(option, script)
                break
            except (NoCapacity, WrongRequest) as error:
                self._may_have_launched = False
                if isinstance(error, WrongRequest) or option == self._pool.options[-1]:
                    raise
        await self._launch(option, script)
        await run.until("the instance to be listed by its tag", self._instances)
        await run.until("the agent to connect; check the image, its Java and its route to Jenkins", self._is_online)
        found = await self._instances()
        run.expect("A launch that is sent twice with one token starts one instance", len(found) == 1, len(found))

    async def _check_retirement(self, run: Verification) -> None:
        for _ in range(2):
            await self._controller.mark_offline(self._name, f"{RETIRING} a check")
        marked = await self._node(lambda node: node.retiring and node.idle and not node.marked_by_program)
        run.expect("A node that is taken offline twice stays so, and our reason can be read back", marked)
        await self._controller.put_online(self._name, RETIRING)
        run.expect("It can be put back online", await self._is_online())

        async def ended() -> bool:
            await self._terminate()
            return not any(each.alive for each in await self._instances())

        await run.until("the instance to end", ended)
        for _ in range(2):
            await self._controller.delete_node(self._name)
        run.expect("The instance ends, and the node can be deleted twice", not await self._node(lambda _: True))

    async def _launch(self, option: LaunchOption, script: str) -> None:
        self._may_have_launched = True
        token = f"{self._name}-{self._pool.options.index(option)}"
        tags = self._fleet.tags(self._pool_name, self._name)
        await self._machines.launch(self._pool, option, token, script, tags, ends_itself=True)

    async def _instances(self) -> list[Instance]:
        return await self._machines.instances(self._fleet)

    async def _is_online(self) -> bool:
        return await self._node(lambda node: not node.offline)

    async def _node(self, is_wanted: Callable[[Node], bool]) -> bool:
        return any(node.name == self._name and is_wanted(node) for node in (await self._controller.nodes())[1])

    async def _terminate(self) -> None:
        if not (found := await self._instances()) and self._may_have_launched:
            raise TryAgain("EC2 does not list it yet")
        for instance in found:
            if instance.alive:
                await self._machines.terminate(instance.id)

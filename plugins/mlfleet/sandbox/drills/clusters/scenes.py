"""The services that one case plays against. They keep its task waiting until the drill lets it go on."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.sandbox.drills.clusters.catalogue import MAX_AGENTS, ClusterCase, Scaling
from mlfleet.sandbox.ec2 import Ec2Layer, Launched
from mlfleet.sandbox.faults import Call, Fault, Rule
from mlfleet.sandbox.jenkins import JenkinsStandIn
from mlfleet.sandbox.server import StandIn
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm import hostlist

_ZONE = "us-central1-a"
_HOUR = 3600


class Damage(NamedTuple):
    twins: int
    orphans: int
    excess: int
    #: Builds that were killed, and machines in use that were stopped.
    harmed: int


class Scene(ABC):
    def __init__(self, case: ClusterCase) -> None:
        self.case = case
        self.stand_ins: list[StandIn] = []
        #: Called when a machine has been asked for or deleted, before the task hears of it.
        self.on_change: Callable[[], object] = lambda: None

    def connections(self) -> dict[str, dict[str, Any]]:
        usual = (pair for each in self.stand_ins for pair in each.connections().items())
        return {conn_id.replace("default", self.case.name): fields for conn_id, fields in usual}

    @abstractmethod
    def is_under_way(self) -> bool:
        """Say whether the task has done all that it can until ``let_go``."""

    @abstractmethod
    def let_go(self, *, marked: bool = False) -> None:
        """Let the work end. After a mark, what should have been withdrawn stays as it is, to be counted."""

    @abstractmethod
    def achieved(self) -> bool: ...

    @abstractmethod
    def damage(self) -> Damage: ...


class SlurmScene(Scene):
    """Node 3 is running a job. What the other nodes need depends on the operator."""

    def __init__(self, case: ClusterCase, stack: ExitStack) -> None:
        super().__init__(case)
        self.google = stack.enter_context(ComputeStandIn(delay=1))
        slurmrestd = stack.enter_context(Slurmrestd(f"{case.name}-cpu-[0-3],{case.name}-flex-[0-3]"))
        self.stand_ins, self.slurm = [self.google, slurmrestd], slurmrestd.cluster
        self.google.seed(case.cluster)
        self._busy = self._add(3, "ALLOCATED+CLOUD")
        #: The VMs that must be running at the end.
        self._wanted = {self._busy}
        if case.scaling is Scaling.RESUME:
            self.slurm.power_up(case.nodes)
            self._wanted.update(hostlist.expand(case.nodes))
            self.google.flex_queued = True
        else:
            down = "IDLE+CLOUD+POWERING_DOWN" if case.scaling is Scaling.SUSPEND else "IDLE+CLOUD+POWERED_DOWN"
            self._add(0, down)
            self._add(1, down)
            self.google.hold = True
        if case.scaling is Scaling.SYNC:
            preempted = {"status": "TERMINATED", "scheduling": {"provisioningModel": "SPOT"}}
            self._wanted.add(self._add(2, "IDLE+CLOUD", **preempted))
        self._before = set(self.google.created)
        self.google.on_start.append(self.slurm.register)
        self.google.faults.add(Rule(None, times=math.inf, after=self._served))

    def is_under_way(self) -> bool:
        if self.case.scaling is Scaling.RESUME:
            return bool(self._queued()) and len(self._running()) >= 3
        return len(self.google.requests("compute.instances.delete")) >= 2

    def let_go(self, *, marked: bool = False) -> None:
        self.google.hold, self.google.flex_queued = False, marked

    def achieved(self) -> bool:
        return self._running() == self.google.vms().keys() == self._wanted

    def damage(self) -> Damage:
        return Damage(
            twins=sum(count - 1 for count in Counter(self.google.created).values()) + len([*self.google.groups()][1:]),
            orphans=len(self.google.vms().keys() - self._wanted) + self._queued(),
            excess=len(set(self.google.created) - self._before - self._wanted),
            harmed=int(self._busy not in self._running() or self.slurm.state(self._busy) != {"ALLOCATED", "CLOUD"}),
        )

    def _add(self, number: int, state: str, **vm: Any) -> str:
        self.slurm.set_state(name := f"{self.case.name}-cpu-{number}", state)
        self.google.add_vm(name, _ZONE, age=_HOUR, **vm)
        # Like Cluster Toolkit's it has no stamp, so only the node's boot shows whose it is.
        self.slurm.nodes[name].boot_time = time.time() - _HOUR
        return name

    def _served(self, call: Call) -> None:
        if call.operation.endswith((".bulkInsert", "instances.delete")):
            self.on_change()

    def _running(self) -> set[str]:
        return {name for name, vm in self.google.vms().items() if vm["status"] == "RUNNING"}

    def _queued(self) -> int:
        return sum(request["state"] in ("CREATING", "ACCEPTED") for request in self.google.resize_requests())


class JenkinsScene(Scene):
    """Twice as many builds wait as the pool may have agents. Jenkins goes away once the first agent is launched."""

    def __init__(self, case: ClusterCase, stack: ExitStack, ec2: Ec2Layer) -> None:
        super().__init__(case)
        self.jenkins = stack.enter_context(JenkinsStandIn(ec2, boot_seconds=0))
        self.stand_ins = [self.jenkins]
        self._launched: list[Launched] = []
        self._away = Rule("ListQueue", Fault.ERROR, times=0, status=503)
        self.jenkins.faults.add(self._away)
        with self.jenkins.model() as model:
            self._builds = [model.submit(f"build {number}", "gpu", _HOUR) for number in range(2 * MAX_AGENTS)]
        ec2.on_launch.append(self._note)

    def is_under_way(self) -> bool:
        return any(call.operation == "ListQueue" and call.fault for call in list(self.jenkins.faults.calls))

    def let_go(self, *, marked: bool = False) -> None:
        if not marked:
            self.jenkins.faults.clear()

    def achieved(self) -> bool:
        with self.jenkins.model():
            return len({build.node for build in self._builds} - {None}) >= MAX_AGENTS

    def damage(self) -> Damage:
        with self.jenkins.model() as model:
            agents = [each.name for each in model.computers.values() if "[mlfleet agent" in each.description]
        running = [each.user_data for each in self._launched if not each.terminated]
        paired = sum(any(name in script for script in running) for name in agents)
        return Damage(
            twins=len(self._launched) - len({each.user_data for each in self._launched}),
            orphans=len(set(running)) + len(agents) - 2 * paired,
            excess=max(len(self._launched) - MAX_AGENTS, 0),
            harmed=sum(build.ending is not None for build in self._builds),
        )

    def _note(self, instance: Launched) -> None:
        if f"{self.jenkins.url}/" not in instance.user_data:
            return
        self._launched.append(instance)
        if len(self._launched) == 1:
            # The next node is made, and then left with no machine.
            self.jenkins.faults.inject(Fault.ERROR, "ReadSecret", status=503)
            self._away.times = math.inf
        self.on_change()


def open_scene(case: ClusterCase, stack: ExitStack, ec2: Ec2Layer) -> Scene:
    return JenkinsScene(case, stack, ec2) if case.scaling is Scaling.JENKINS else SlurmScene(case, stack)

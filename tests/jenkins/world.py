"""The real scaler against the stand-in's controller and a small EC2, in memory and on a clock of their own."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from mlfleet.core.errors import NoCapacity
from mlfleet.core.inputs.config import load
from mlfleet.jenkins.controller import read_node, read_queue
from mlfleet.jenkins.goals import work_in
from mlfleet.jenkins.logbook import Logbook
from mlfleet.jenkins.model import ADDRESS_TAG, AGENT_TAG, FLEET_TAG, POOL_TAG, SESSION_TAG, Fleet, Instance
from mlfleet.jenkins.plan import plan_round
from mlfleet.jenkins.pools import Pools
from mlfleet.jenkins.scaler import RoundChanges, Scaler, name_nodes
from mlfleet.sandbox.jenkins.model import USER_CAUSE, Cause, Computer, ControllerModel

START = 1_800_000_000
FLEET = Fleet("tests", "ci.example")


class Crash(BaseException):
    """The process dies, and saves nothing."""


@dataclass
class Machine:
    instance: Instance
    fleet: str
    option: object
    started_at: float
    ended_at: float | None = None


def gpu_pool(**changes):
    return {"labels": ["gpu", "linux"], "launch_template": "gpu-agent", "max_agents": 100, **changes}


def finish(coroutine):
    """Run a coroutine that never really waits."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it waited")


class World:
    """It plays the scaler's controller, machines and store at once."""

    def __init__(self, pools=None, **settings):
        self.configure(pools or {"gpu": gpu_pool()}, **settings)
        self.jenkins = ControllerModel(START)
        self.address = "https://ci.example/"
        self.machines = {}
        self.stored = "{}"
        self.calls = []
        #: Called before each call, with its name and subject.
        self.before_call = lambda operation, subject: None
        self.boot_seconds = lambda: 60
        self.sold_out = lambda option: False
        self.listing_lag = 0
        self.peak = Counter()
        self.rounds = 0

    def configure(self, pools, **settings):
        self.config = load(Pools, {"pools": pools, **settings}, "pools")

    def wait(self, seconds):
        self.jenkins.advance(self.jenkins.now + seconds)

    def submit(self, count, label="gpu", seconds=600, name="build", **options):
        return [self.jenkins.submit(f"{name} #{number}", label, seconds, **options) for number in range(count)]

    def scaler(self, fleet=FLEET):
        return Scaler(self.config, fleet, self, self, self, lambda: self.jenkins.now)

    def plan(self, fleet=FLEET):
        return plan_round(self.config, finish(self.scaler(fleet).look()), self.jenkins.now)

    def round(self, after=0, fleet=FLEET):
        self.wait(after)
        self.rounds += 1
        scaler, outcome = self.scaler(fleet), RoundChanges()
        if (plan := self.plan(fleet)).new_placeholders:
            finish(scaler.add_placeholders(plan))
            plan = self.plan(fleet)
        if not plan.refusal:
            finish(scaler.carry_out(plan, name_nodes(plan, self.rounds), outcome))
            finish(self.save(plan.logbook))
        self.told = "\n".join([*plan.result()["reasons"], *outcome.notes, *map(str, outcome.errors)])
        return outcome

    def poke(self):
        """Look as the sensor does, and say whether it would wake."""
        plan = self.plan()
        if not (work := work_in(plan, self.jenkins.now)) and not plan.refusal:
            finish(self.save(plan.logbook))
        return bool(work)

    def follow(self, seconds, poll=10):
        """Run a round whenever the sensor would wake."""
        for _ in range(seconds // poll):
            with suppress(Crash):
                if self.poke():
                    self.round()
            self.wait(poll)

    def grow(self, count, label="gpu", seconds=600):
        """Launch agents for so many builds, and return them once the builds run there."""
        self.submit(count, label, seconds)
        self.round(after=30)
        self.round(after=60)
        return self.agents

    @property
    def agents(self):
        return [each for each in self.jenkins.computers.values() if "[mlfleet agent" in each.description]

    @property
    def running(self):
        return [each for each in self.machines.values() if each.ended_at is None]

    @property
    def killed(self):
        return [build.name for build in self.jenkins.builds if build.ending in ("killed", "aborted")]

    def mark(self, computer, reason, kind=USER_CAUSE):
        computer.mark = Cause(kind, reason, self.jenkins.now)

    def end(self, machine_id):
        machine = self.machines[machine_id]
        machine.instance, machine.ended_at = replace(machine.instance, state="terminated"), self.jenkins.now
        self.jenkins.power_off(machine_id)

    def _call(self, operation, subject=None):
        self.before_call(operation, subject)
        self.calls.append((operation, subject))

    async def url(self):
        return self.address

    async def nodes(self):
        self._call("nodes")
        return self.jenkins.session, [read_node(each) for each in self.jenkins.computers_json()["computer"]]

    async def queue(self):
        self._call("queue")
        return read_queue(self.jenkins.queue_json()["items"])

    async def create_node(self, name, description, pool, *, exclusive, tunnel):
        self._call("create_node", name)
        if name not in self.jenkins.computers:
            self.jenkins.add(Computer(name, frozenset(pool.labels), pool.executors, exclusive, description))

    async def secret(self, name):
        self._call("secret", name)
        return self.jenkins.secret(name)

    async def mark_offline(self, name, message):
        self._call("mark_offline", name)
        self.mark(self.jenkins.computers[name], message)

    async def put_online(self, name, message):
        self._call("put_online", name)
        self.jenkins.computers[name].mark = None
        self.jenkins.dispatch()

    async def delete_node(self, name):
        self._call("delete_node", name)
        self.jenkins.delete(name)

    async def instances(self, fleet):
        self._call("instances")
        now = self.jenkins.now
        return [
            each.instance
            for each in self.machines.values()
            if each.fleet == fleet.id
            and now - each.started_at >= self.listing_lag
            and now - (each.ended_at or now) < 3600
        ]

    async def launch(self, pool, option, token, script, tags):
        self._call("launch", token)
        if token in self.machines:
            return
        if self.sold_out(option):
            raise NoCapacity("InsufficientInstanceCapacity")
        instance = Instance(token, tags[AGENT_TAG], tags[POOL_TAG])
        instance = replace(instance, address=tags.get(ADDRESS_TAG, ""), session=tags.get(SESSION_TAG, ""))
        self.machines[token] = Machine(instance, tags[FLEET_TAG], option, self.jenkins.now)
        self.jenkins.boot(token, script, self.boot_seconds())
        self.peak |= Counter(each.instance.pool for each in self.running)

    async def terminate(self, instance_id):
        self._call("terminate", instance_id)
        self.end(instance_id)

    async def load(self):
        return Logbook.model_validate_json(self.stored)

    async def save(self, logbook):
        self._call("save")
        self.stored = logbook.model_dump_json(exclude_defaults=True)

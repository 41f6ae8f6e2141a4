"""What real controllers, plugins and agents do, in memory. The parts that need HTTP are in test_operator.py."""

import json
from dataclasses import replace

import pytest

from mlfleet.jenkins.logbook import State
from mlfleet.sandbox.jenkins.model import DISK_CAUSE, JVM_CAUSE, Computer, ControllerModel
from tests.jenkins.world import START, Crash, World, gpu_pool

HOUR = 3600


def draining(how, executors=1):
    """Return a world whose one agent drains, with a long Pipeline on each executor."""
    world = World({"gpu": gpu_pool(executors=executors)})
    [agent] = world.grow(executors, seconds=2000)
    if how == "by_hand":
        world.mark(agent, "[retire] old image")
    elif how == "monitor":
        world.mark(agent, "Disk space is too low", DISK_CAUSE)
    else:
        world.configure({"cpu": gpu_pool(labels=["cpu"])} if how == "pool_removed" else {"gpu": gpu_pool(max_agents=0)})
    world.round()
    assert agent.mark
    return world


@pytest.mark.parametrize("logbook", ["kept", "lost"])
@pytest.mark.parametrize("grace", [300, 0])
@pytest.mark.parametrize("how", ["by_hand", "monitor", "max_lowered", "pool_removed"])
def test_a_pipeline_on_a_draining_agent_outlives_restarts_and_the_agent_still_goes(how, grace, logbook):
    world = draining(how, executors=2)
    world.config = world.config.model_copy(update={"restart_grace": grace})
    for seconds in (100, 200, 900):
        world.jenkins.at(world.jenkins.now + seconds, lambda: world.jenkins.restart(60))
    if logbook == "lost":
        world.stored = "{}"
    world.follow(2100)
    assert [build.ending for build in world.jenkins.builds] == ["finished"] * 2
    assert (world.agents, world.running, len(world.machines)) == ([], [], 1)


def test_left_offline_that_pipeline_is_aborted():
    world = draining("by_hand")
    world.jenkins.restart(60)
    world.wait(300)
    assert [build.ending for build in world.jenkins.builds] == ["aborted"]


@pytest.mark.parametrize("call", ["put_online", "save"])
def test_a_crash_while_putting_an_agent_online_loses_neither_the_build_nor_the_drain(call):
    world = draining("by_hand")
    world.jenkins.restart(60)

    def crash(operation, _):
        if operation == call and (call == "put_online" or world.agents[0].mark is None):
            world.before_call = lambda *_: None
            raise Crash

    world.before_call = crash
    with pytest.raises(Crash):
        world.round()
    world.follow(2100)
    assert (world.jenkins.builds[0].ending, world.running) == ("finished", [])


@pytest.mark.parametrize("reason", ["debugging", "[retire]"])
def test_an_agent_is_put_online_only_for_a_restart_and_only_if_it_was_draining(reason):
    world = World()
    [agent] = world.grow(1, seconds=2000)
    world.mark(agent, reason)
    world.jenkins.restart(60) if reason == "debugging" else world.submit(1, agent.name)
    world.follow(200)
    assert agent.mark.reason == reason


def second_controller(production, *, copied, address="https://test.example/", shared_database=False):
    world = World()
    world.machines, world.address, world.jenkins = production.machines, address, ControllerModel(production.jenkins.now)
    for each in production.jenkins.computers.values() if copied else ():
        world.jenkins.add(replace(each, connected=False, builds=[], machine=None))
    world.stored = production.stored if shared_database else "{}"
    return world


@pytest.mark.parametrize("tagged", [True, False], ids=["tagged", "from_an_earlier_release"])
@pytest.mark.parametrize("shared_database", [False, True])
@pytest.mark.parametrize(
    ("copied", "address", "lacks"),
    [
        (False, "https://test.example/", "a node"),
        (False, "https://ci.example/", "a node"),
        (True, "https://test.example/", "a connected node"),
    ],
)
def test_another_controller_with_the_same_key_changes_nothing(copied, address, lacks, shared_database, tagged):
    production = World()
    production.grow(2, seconds=9 * HOUR)
    for machine in () if tagged else production.running:
        machine.instance = replace(machine.instance, address="", session="")
    test = second_controller(production, copied=copied, address=address, shared_database=shared_database)
    test.submit(3)
    for _ in range(3):
        test.round(after=HOUR)
        assert f"None of the fleet's 2 instances has {lacks} on {address}" in test.told
    assert {operation for operation, _ in test.calls} == {"instances", "nodes", "queue"}


def test_two_controllers_that_have_both_launched_leave_each_others_agents_alone():
    production = World()
    test = second_controller(production, copied=False)
    test.machines, test.rounds = {}, 1000
    test.grow(1, seconds=9 * HOUR), production.grow(1, seconds=9 * HOUR)
    test.machines = production.machines = test.machines | production.machines
    for world in [test, production] * 3:
        assert not world.round(after=HOUR).retired
        assert "may be another controller's" in world.told


@pytest.mark.parametrize("restarts", [False, True])
def test_a_controller_that_has_moved_keeps_its_fleet(restarts):
    world = World()
    world.grow(2)
    world.address = "https://new.example/"
    if restarts:
        world.jenkins.restart(60)
    world.follow(HOUR)
    assert (world.running, world.killed) == ([], [])


@pytest.mark.parametrize("then", ["restart", "logbook_lost"])
def test_our_only_instance_is_still_cleared_up_after_its_node_is_deleted(then):
    world = World()
    [agent] = world.grow(1, seconds=1)
    world.jenkins.delete(agent.name)
    world.round(after=10)
    world.jenkins.restart(60) if then == "restart" else setattr(world, "stored", "{}")
    world.follow(HOUR)
    assert world.running == []


GOING_BAD = {
    "disk": lambda world, agent: world.mark(agent, "Disk space is too low", DISK_CAUSE),
    "plugin": lambda world, agent: world.mark(agent, "The JVM is too old", JVM_CAUSE),
    "dies": lambda world, agent: world.end(agent.machine),
    "drops": lambda world, agent: world.jenkins.drop(agent.name),
    "deleted": lambda world, agent: world.jenkins.delete(agent.name),
}


@pytest.mark.parametrize("after", [5, 600])
@pytest.mark.parametrize("how", GOING_BAD)
def test_agents_that_connect_and_go_bad_pause_the_pool_until_one_lasts(how, after):
    world = World({"gpu": gpu_pool(warm_agents=2)})
    jenkins, warned = world.jenkins, False
    jenkins.on_connect = lambda agent: jenkins.at(jenkins.now + after, lambda: GOING_BAD[how](world, agent))
    for _ in range(6):
        world.follow(HOUR, poll=30)
        warned |= any("gpu: paused until" in warning for warning in world.plan().warnings)
    assert warned
    assert 4 <= len(world.machines) <= 14
    assert all(machine.ended_at or jenkins.now - machine.started_at < 1100 for machine in world.machines.values())
    jenkins.on_connect = lambda agent: None
    world.follow(3 * HOUR, poll=120)
    plan = world.plan()
    assert (plan.pools[0].states, plan.warnings, plan.logbook.health["gpu"].starts.failures) == ({State.IDLE: 2}, [], 0)


def test_the_pause_quotes_the_monitor():
    world = World({"gpu": gpu_pool(warm_agents=3)})
    world.jenkins.on_connect = lambda agent: GOING_BAD["plugin"](world, agent)
    world.round()
    assert len(world.round(after=60).retired) == 3
    assert "a node monitor took it offline: 'The JVM is too old'" in world.told


def test_losing_agents_that_have_worked_pauses_nothing():
    world = World()
    world.grow(5, seconds=100)
    world.round(after=100)
    for machine in world.running:
        world.end(machine.instance.id)
    world.submit(5)
    assert world.round(after=30).launched == {"gpu": 5}


def test_a_pause_that_an_earlier_release_began_goes_on():
    world = World()
    world.stored = json.dumps({"health": {"gpu": {"failed_starts": 3, "failed_at": START}}})
    world.submit(5)
    assert [world.round(after=seconds).launched for seconds in (30, 800, 70)] == [{}, {}, {"gpu": 1}]


def test_a_pool_that_ec2_keeps_refusing_is_asked_less_and_less():
    world = World()
    world.sold_out = lambda option: True
    world.submit(1)
    world.follow(HOUR)
    assert 4 <= sum(operation == "launch" for operation, _ in world.calls) <= 7


def test_a_build_that_every_agent_refuses_does_not_launch_one_after_another():
    world = World()
    world.jenkins.on_connect = lambda agent: setattr(agent, "only_jobs", "allowed")
    world.submit(1, name="forbidden")
    world.follow(6 * HOUR, poll=60)
    assert len(world.machines) == 3
    assert "'part of forbidden #0' for now: an idle agent refused it" in world.plan().warnings[0]
    world.submit(1, name="allowed")
    assert world.round(after=30).launched == {"gpu": 1}


@pytest.mark.parametrize("others", [0, 8])
@pytest.mark.parametrize(("per_node", "more"), [(1, 5), (2, 3), (3, 2)])
def test_a_throttle_on_builds_a_node_gets_more_agents(per_node, more, others):
    world = World({"cpu": gpu_pool(labels=["cpu"]), "gpu": gpu_pool(executors=4)})
    for number in range(others):
        world.jenkins.add(Computer(f"broken-{number}", frozenset({"gpu"})))
    world.submit(per_node, per_node=per_node)
    world.round(after=30)
    world.round(after=60)
    world.submit(5, per_node=per_node)
    assert [world.round(after=30).launched for _ in range(3)] == [{"gpu": more}, {}, {}]
    assert not world.jenkins.queue


@pytest.mark.parametrize(("label", "launched"), [(None, {"any": 2}), ("linux", {})])
def test_the_reason_that_matters_is_beyond_the_five_that_jenkins_shows(label, launched):
    world = World({"any": gpu_pool(labels=["any"], unlabelled_jobs=True)})
    for number in range(5):
        world.jenkins.add(Computer(f"a-{number}", frozenset({"linux"}), exclusive=False))
    world.jenkins.add(Computer("idle", frozenset({"linux"}), connected=True))
    if label:
        refusal = world.jenkins._refusal
        denied = "‘user’ lacks permission to run on ‘idle’"
        world.jenkins._refusal = lambda node, build: denied if node.name == "idle" else refusal(node, build)
    build, _ = world.submit(2, label)
    assert world.jenkins.why(build).endswith("‘a-4’ is offline; ... and 1 more")
    assert [world.round(after=30).launched for _ in range(2)] == [launched, {}]

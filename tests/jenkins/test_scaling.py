"""Rounds in memory, on a clock that the test advances."""

from dataclasses import replace
from itertools import count

import pytest

from mlfleet.jenkins.logbook import State
from mlfleet.sandbox.jenkins.model import Computer
from tests.jenkins.world import Crash, World, finish, gpu_pool


def world_of(**settings):
    return World({"gpu": gpu_pool(**settings)})


def before(world, wanted, event):
    """Let something happen once, just before a call."""
    pending = [event]
    world.before_call = lambda operation, subject: pending.pop()(subject) if operation == wanted and pending else None


def crash(_):
    raise Crash


@pytest.mark.parametrize(
    ("builds", "settings", "agents"),
    [
        (5, {}, 5),
        (5, {"executors": 2}, 3),
        (5, {"max_agents": 2}, 2),
        (5, {"max_agents": 0}, 0),
        (5, {"min_queue_age": 60}, 0),
        (3, {"executors": 2, "warm_agents": 1}, 3),
        (0, {"warm_agents": 2}, 2),
    ],
)
def test_agents_needed_are_launched_once(builds, settings, agents):
    world = world_of(**settings)
    world.submit(builds)
    assert world.round(after=30).launched["gpu"] == agents
    assert not world.round(after=10).launched


def test_it_scales_up_from_one_agent_although_the_queue_names_the_node():
    world = World()
    world.jenkins.add(Computer("unrelated"))
    [agent] = world.grow(1)
    waiting = world.submit(3)
    assert agent.name in world.jenkins.why(waiting[0])
    assert world.round(after=30).launched == {"gpu": 3}


def test_a_build_counts_for_one_pool_and_spills_to_the_next():
    world = World({"cpu": gpu_pool(labels=["cpu", "linux"], max_agents=3), "gpu": gpu_pool()})
    world.submit(4, "linux")
    world.wait(1)
    world.submit(2, "cpu")
    assert world.round(after=30).launched == {"cpu": 3, "gpu": 3}
    assert not world.round(after=10).launched


def test_a_refused_build_launches_nothing_and_is_named():
    world = World()
    world.jenkins.add(Computer("vault", frozenset({"gpu"}), connected=True, only_jobs="restricted-"))
    world.jenkins.add(Computer("other", connected=True))
    world.submit(1, name="ordinary")
    assert not world.round(after=30).launched
    assert "'part of ordinary #0': it was refused by 'vault'" in world.told


def test_launches_fall_back_in_order_and_remember_what_is_sold_out():
    world = world_of(subnets=["a", "b"], instance_types=["big", "small"], market="spot-then-on-demand")
    asked = []
    world.sold_out = lambda option: asked.append(option) or option != (False, "big", "b")
    world.submit(2)
    assert world.round(after=30).launched == {"gpu": 2}
    spot = [(True, size, subnet) for size in ("big", "small") for subnet in "ab"]
    assert asked == [*spot, (False, "big", "a"), (False, "big", "b"), (False, "big", "b")]
    assert "fell back to big in b" in world.told


def test_a_stockout_leaves_no_node_spares_other_pools_and_rests_the_sensor():
    world = World({"gpu": gpu_pool(instance_types=["rare"]), "cpu": gpu_pool(labels=["cpu"])})
    world.sold_out = lambda option: option.instance_type == "rare"
    world.submit(3), world.submit(2, "cpu")
    outcome = world.round(after=30)
    assert (outcome.launched, [error.kind for error in outcome.errors]) == ({"cpu": 2}, ["no_capacity"])
    assert len(world.agents) == 2
    assert not world.poke()
    world.wait(120)
    assert world.poke()


def test_a_pool_that_keeps_failing_is_paused_then_tried_with_one_agent():
    world = World()
    world.boot_seconds = lambda: 10**9
    world.submit(5)
    world.round(after=30)
    outcome = world.round(after=300)
    assert (len(outcome.retired), outcome.launched, world.running) == (5, {}, [])
    assert "paused until" in world.told
    assert "5 agents in a row failed to connect" in world.told
    assert not world.poke()
    world.boot_seconds = lambda: 60
    assert world.round(after=900).launched == {"gpu": 1}
    assert not world.round(after=30).launched
    assert world.round(after=30).launched == {"gpu": 4}


def test_a_build_that_lands_before_the_mark_is_finished_first():
    world = World()
    [agent] = world.grow(1)
    world.round(after=600)
    before(world, "mark_offline", lambda _: world.submit(1))
    assert not world.round(after=600).retired
    assert not world.poke()
    world.wait(600)
    assert world.poke()
    assert (world.round().retired, world.killed, world.running) == ([agent.name], [], [])


@pytest.mark.parametrize("change", ["back_online", "keep", "restart"])
def test_the_second_look_can_call_off_a_removal(change):
    world = world_of(idle_timeout=0)
    [agent] = world.grow(1)
    changes = {
        "back_online": lambda _: setattr(agent, "mark", None),
        "keep": lambda _: setattr(agent, "description", agent.description + " [keep]"),
        "restart": lambda _: world.jenkins.restart(60),
    }
    before(world, "mark_offline", lambda _: before(world, "nodes", changes[change]))
    assert (world.round(after=600).retired, len(world.running)) == ([], 1)


def test_work_restarts_the_idle_clock():
    world = World()
    world.grow(1)
    world.round(after=600)
    world.wait(500)
    world.submit(1, seconds=20)
    assert not world.poke()
    assert not world.round(after=200).retired
    assert world.round(after=600).retired


def test_a_lowered_maximum_takes_idle_agents_first_and_drains_the_rest():
    world = World()
    builds = [*world.submit(2), *world.submit(1, seconds=10)]
    world.round(after=30)
    world.configure({"gpu": gpu_pool(max_agents=1)})
    assert world.round(after=100).retired == [builds[2].node]
    assert sorted(agent.online for agent in world.agents) == [False, True]
    assert not world.round().retired
    assert (len(world.round(after=600).retired), len(world.running), world.killed) == (1, 1, [])


def test_a_pool_taken_out_of_the_file_is_drained_and_leaves_nothing():
    world = World()
    world.grow(2)
    world.configure({"cpu": gpu_pool(labels=["cpu"])})
    assert not world.round().retired
    assert len(world.round(after=600).retired) == 2
    assert (list(world.jenkins.computers), world.running, world.killed) == (["Built-In Node"], [], [])


@pytest.mark.parametrize("how", ["description", "tag", "taken_offline", "description_erased"])
def test_an_agent_that_someone_wants_is_left_alone(how):
    world = World()
    [agent] = world.grow(1)
    [machine] = world.running
    if how == "tag":
        machine.instance = replace(machine.instance, kept=True)
    elif how == "taken_offline":
        world.mark(agent, "debugging")
    else:
        agent.description = "mine now" if how == "description_erased" else f"[KEEP] {agent.description}"
    world.configure({"gpu": gpu_pool(max_agents=0)})
    assert [world.round(after=3600).retired for _ in range(3)] == [[], [], []]
    assert f"leave '{agent.name}'" in world.told
    assert not world.poke()


@pytest.mark.parametrize("damage", ["instance_lost", "node_deleted", "disconnected"])
def test_what_is_broken_is_cleared_after_its_grace_and_wakes_the_sensor(damage):
    world = World()
    [agent] = world.grow(1, seconds=1)
    world.wait(5)
    {
        "instance_lost": lambda: world.end(agent.machine),
        "node_deleted": lambda: world.jenkins.delete(agent.name),
        "disconnected": lambda: world.jenkins.drop(agent.name),
    }[damage]()
    assert not world.poke()
    assert not world.round(after=299).retired
    world.wait(1)
    assert world.poke()
    assert (world.round().retired, world.agents, world.running) == ([agent.name], [], [])


def test_an_instance_that_is_not_listed_yet_counts():
    world = world_of(max_agents=2)
    world.listing_lag = 200
    world.submit(5)
    assert [world.round(after=30).launched["gpu"] for _ in range(9)] == [2] + [0] * 8


def test_losing_the_logbook_removes_nothing_early():
    world = World()
    [agent] = world.grow(1, seconds=1)
    world.round(after=5)
    world.stored = "{}"
    assert not world.round(after=599).retired
    assert "their clocks start now" in world.told
    assert world.round(after=600).retired == [agent.name]
    assert "their clocks start now" not in world.told


@pytest.mark.parametrize("restarts", [True, False])
def test_without_the_logbook_a_restart_is_still_noticed(restarts):
    world = World()
    [agent] = world.grow(1, seconds=200 if restarts else 1)
    world.mark(agent, "[retire]")
    world.stored = "{}"
    if restarts:
        world.jenkins.restart(100)
        assert not world.round(after=10).retired
    assert (world.round(after=300).retired, world.killed) == ([agent.name], [])


def test_without_the_logbook_a_launch_that_fell_back_is_not_sent_again():
    world = world_of(subnets=["a", "b"])
    world.listing_lag, world.sold_out = 100, lambda option: option.subnet == "a"
    world.submit(1)
    world.round(after=30)
    world.stored, world.sold_out = "{}", lambda option: False
    world.round(after=10), world.round(after=10)
    assert len(world.running) == 1


@pytest.mark.parametrize("listing_lag", [0, 100])
def test_a_crash_before_any_call_of_a_launch_is_mended_by_the_next_round(listing_lag):
    for survived in count():
        world = world_of(subnets=["a", "b"])
        world.listing_lag, world.sold_out = listing_lag, lambda option: option.subnet == "a"
        world.submit(2)
        if not crashes(world, survived, after=30):
            break
        world.sold_out = lambda option: False  # The first choice is back, and must not start a second machine.
        world.round()
        assert (len(world.agents), len(world.running)) == (2, 2), world.calls
        world.round(after=60)
        assert not world.jenkins.queue
    assert survived > 15


def test_a_crash_before_any_call_of_a_retirement_is_mended_by_the_next_round():
    for survived in count():
        world = World()
        world.grow(2)
        world.round(after=600)
        if not crashes(world, survived, after=600):
            break
        world.round()
        assert (world.agents, world.running) == ([], []), world.calls
    assert survived > 8


def crashes(world, survived, after):
    calls = count()
    world.before_call = lambda *_: crash(None) if next(calls) == survived else None
    try:
        world.round(after)
    except Crash:
        return True
    return False


def test_a_node_left_without_an_instance_is_not_launched_once_the_demand_is_gone():
    world = World()
    world.submit(1)
    before(world, "launch", crash)
    with pytest.raises(Crash):
        world.round(after=30)
    world.jenkins.queue.clear()
    assert not world.round().launched
    assert world.plan().pools[0].states == {State.UNLAUNCHED: 1}
    assert (len(world.round(after=300).retired), world.agents, world.machines) == (1, [], {})


def test_withdrawing_deletes_only_nodes_that_have_no_machine():
    world = World()
    [working] = world.grow(1)
    world.submit(2)
    before(world, "launch", lambda _: before(world, "launch", crash))
    with pytest.raises(Crash):
        world.round(after=30)
    finish(world.scaler().withdraw([agent.name for agent in world.agents]))
    assert {agent.name for agent in world.agents} == {each.instance.agent for each in world.running}
    assert (len(world.running), working.online) == (2, True)

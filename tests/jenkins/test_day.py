import random

from mlfleet.sandbox.jenkins.model import Computer
from tests.jenkins.day import bursty_day, run_on_demand
from tests.jenkins.world import Crash


def test_a_bursty_day_with_crashes_and_builds_landing_on_retiring_agents():
    world, chance, landed = bursty_day(7, expressions=True, max_agents=8, idle_timeout=120), random.Random(7), []
    world.listing_lag = 45
    theirs = [
        world.jenkins.add(Computer("cpu-by-hand", frozenset({"cpu", "linux"}), connected=True)),
        world.jenkins.add(Computer("gpu-broken", frozenset({"gpu", "linux"}))),
    ]

    def meddle(operation, subject):
        if operation in ("mark_offline", "terminate", "delete_node") and chance.random() < 0.3:
            # Pinned builds aim at the very agent, for as long as Jenkins would still give it one.
            name = world.machines[subject].instance.agent if operation == "terminate" else subject
            if (agent := world.jenkins.computers.get(name)) and agent.online:
                landed.extend(world.submit(1, name, seconds=300))
        if subject and chance.random() < 0.03:
            raise Crash

    world.before_call = meddle
    for hour in (10, 15):
        world.jenkins.at(world.jenkins.now + hour * 3600, lambda: world.jenkins.restart(100))
    figures = run_on_demand(world, poll=30)

    assert figures.builds > 400
    assert sum(build.node is not None for build in landed) > 20
    assert (figures.killed, figures.unfinished) == (0, 0)
    assert world.peak == {"cpu": 8, "gpu": 8}
    assert not {subject for _, subject in world.calls} & {each.name for each in theirs}
    assert (world.running, world.agents) == ([], [])

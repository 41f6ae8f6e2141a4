import random

import pytest

from mlfleet.sandbox.jenkins.model import JVM_CAUSE, Computer
from tests.jenkins.day import bursty_day, run_on_demand
from tests.jenkins.world import START, Crash


@pytest.mark.long
def test_a_bursty_day_with_crashes_restarts_bad_agents_and_builds_landing_on_retiring_ones():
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
    jenkins, drained, spoilt = world.jenkins, [], []

    def drain_and_restart():
        for agent in [agent for agent in world.agents if agent.builds][::2]:
            world.mark(agent, "[retire]")
            drained.extend(agent.builds)
        jenkins.restart(100)

    def inspect(agent):
        # For two hours the image is bad, and a monitor rejects each new agent.
        if 12 <= (jenkins.now - START) / 3600 < 14:
            spoilt.append(agent)
            jenkins.at(jenkins.now + 5, lambda: world.mark(agent, "The JVM is too old", JVM_CAUSE))

    for hour in range(9, 19):
        jenkins.at(START + hour * 3600, drain_and_restart)
    jenkins.on_connect = inspect
    figures = run_on_demand(world, poll=30)

    assert figures.builds > 400
    assert sum(build.node is not None for build in landed) > 20
    assert (figures.killed, figures.unfinished) == (0, 0)
    assert len(drained) > 10
    assert 3 <= len(spoilt) <= 2 * 8 * 2, "each pool may fill twice, with builds queued all the while"
    assert len(world.machines) < figures.builds / 2
    assert world.peak == {"cpu": 8, "gpu": 8}
    assert not {subject for _, subject in world.calls} & {each.name for each in theirs}
    assert (world.running, world.agents) == ([], [])

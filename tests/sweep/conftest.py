from contextlib import ExitStack
from datetime import timedelta

import pytest

from mlfleet.core.clients import pacing, watch
from mlfleet.dsort.reshard import ReshardGoal
from mlfleet.slurm.resume import verdicts
from tests.janitor.yard import hurry
from tests.sweep.harness import Sweep


@pytest.fixture
def sweep_of(connect, monkeypatch, clock):
    """Prepare a scenario's sweep, with the pauses cut."""
    hurry(monkeypatch)
    monkeypatch.setattr(pacing, "_SLOW_DOWN", 100)
    monkeypatch.setattr(watch, "_GATHER_SECONDS", 0)
    monkeypatch.setattr(ReshardGoal, "settle_time", timedelta(seconds=0.02))
    monkeypatch.setattr(verdicts, "SETTLE_TIME", timedelta(seconds=0.5))
    with ExitStack() as stack:

        def sweep_of(scenario_class, **options):
            scenario = scenario_class(connect, monkeypatch)
            scenario.prepare(stack)
            return Sweep(scenario, clock, **options)

        yield sweep_of

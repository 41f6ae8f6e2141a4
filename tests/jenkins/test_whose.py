"""Two Airflows with the same settings scale one controller."""

import pytest

from mlfleet.jenkins import ScaleAgentsOperator, scaler
from mlfleet.jenkins.model import Fleet
from mlfleet.sandbox.simulator import Simulator
from tests.jenkins.test_operator import agents, pools, skip_ahead, submit, writes


def scale(airflow, most):
    config = pools(max_agents=most)
    return airflow.task(lambda: ScaleAgentsOperator(task_id="scale", pools=config, poll_interval=0.05)).run()


async def as_the_last_release(controller):
    return Fleet("tests", controller)


@pytest.mark.parametrize("upgraded", [False, True], ids=["new agents", "agents with no identity"])
def test_staging_leaves_productions_agents_and_production_retires_them(jenkins, ec2, airflow, monkeypatch, upgraded):
    submit(jenkins, 2)
    with monkeypatch.context() as before:
        if upgraded:
            before.setattr(scaler, "_our_fleet", as_the_last_release)
        assert scale(airflow, 2)["launch"] == {"gpu": 2}
    skip_ahead(jenkins, 120)
    busy, seen = agents(jenkins), len(writes(jenkins, ec2))
    with Simulator(identity=None) as staging:
        result = scale(staging, 0)
    assert (result["retire"], len(writes(jenkins, ec2))) == ([], seen)
    assert any("Another Airflow runs" in reason for reason in result["reasons"])

    submit(jenkins, 1)
    assert (scale(airflow, 2)["launch"], agents(jenkins)) == ({}, busy)  # They still count against the maximum.
    skip_ahead(jenkins, 3000)
    assert (sorted(scale(airflow, 0)["retire"]), agents(jenkins)) == (busy, [])


def test_a_rebuilt_airflow_takes_its_agents_back_by_the_old_variable(jenkins, ec2, airflow):
    submit(jenkins, 1)
    scale(airflow, 1)
    skip_ahead(jenkins, 3000)
    (agent,) = agents(jenkins)
    with Simulator(identity="0" * 12) as rebuilt:
        assert scale(rebuilt, 0)["retire"] == []
        rebuilt.identity_variables |= airflow.identity_variables
        assert scale(rebuilt, 0)["retire"] == [agent]

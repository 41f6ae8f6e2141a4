"""The page's reads, against the sandbox and outside any task, as in the API server."""

import math

import pytest

from mlfleet.core.identity import OwnerTags
from mlfleet.janitor.report import REPORT_VARIABLE
from mlfleet.pool import AcquireTicketOperator
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.simulator import Simulator
from mlfleet.sandbox.world import Sandbox
from mlfleet.ui.feeds import feeds
from tests.programs import ROOT
from tests.ui.samples import owner


@pytest.fixture(scope="module")
def world():
    with Sandbox(ROOT / "include", run_scripts=False) as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(world, database, connect):
    connect(world.connections())
    return world


def settled(cache):
    wait_until(lambda: not any(each.pending for each in cache.readings()), "every source", interval=0.05)
    return {each.label: each for each in cache.readings()}


def test_every_system_is_read_and_an_owner_only_once(sandbox, make_cache):
    with Simulator() as airflow:
        place = {"bucket": sandbox.pool_bucket, "instance_type": "ml.m5.large", "instances": 1}
        airflow.task(lambda: AcquireTicketOperator(task_id="acquire", **place)).run()
    for deployment in ("tests", "elsewhere"):
        sandbox.sagemaker.add_job(deployment, tags=OwnerTags(owner=owner(deployment=deployment)).to_tags())
    sandbox.slurm.cluster.set_state("demo-gpu-[2-3]", "DOWN", "Xid 79")
    sandbox.aws.faults.calls.clear()

    cache = make_cache(feeds, fresh_for=0.2)
    read = settled(cache)
    assert {kind: each.error for kind, each in read.items() if each.error} == {}
    assert [job.ref.name for job in read["SageMaker (aws_default)"].value] == ["tests"]
    assert [(row.nodes, row.reason) for row in read["Slurm"].value.rows if row.phase == "down"] == [
        ("demo-gpu-[2-3]", "Xid 79")
    ]
    assert sum(pool.queued for pool in read["Jenkins"].value.plan.pools) == 10
    wait_until(lambda: settled(cache)["s3://mlfleet-pool"].at > read["s3://mlfleet-pool"].at, "a second read")
    assert settled(cache)["s3://mlfleet-pool"].value[-1].holders[0].owner.task_id == "acquire"
    assert sum("/queue/" in call.target for call in sandbox.aws.faults.calls if call.operation == "s3.GetObject") == 1


def test_a_broken_system_leaves_the_rest_standing(sandbox, make_cache, monkeypatch):
    monkeypatch.setenv(f"AIRFLOW_VAR_{REPORT_VARIABLE.upper()}", "{")
    monkeypatch.delenv("AIRFLOW_CONN_JENKINS_DEFAULT")
    sandbox.dsort.faults.inject(Fault.DROP, times=math.inf)
    read = settled(make_cache(feeds))
    sandbox.dsort.faults.clear()
    assert {kind for kind, each in read.items() if each.error} == {"AIStore (aistore_default)", "The janitor's report"}
    assert read["Jenkins"].value is None
    assert read["s3://mlfleet-pool"].value[0].limit == 2


def test_a_mistake_in_the_list_of_places_is_shown(database, make_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(tmp_path))
    (tmp_path / "janitor.yaml").write_text("pool: []")
    assert "did you mean 'pools'" in settled(make_cache(feeds))["The list of places"].error

"""A run's resharded data goes a week later, and nothing else with it."""

import json

import pytest

from mlfleet.sandbox.faults import Fault, Rule
from tests.testjobs.samples import matrix


@pytest.fixture
def run(suite):
    """Run a suite whose shards lie among its artifacts, and return their key."""

    def run():
        document = matrix(reshard={"spec": "dsort/shuffle.yaml", "output": "s3://artifacts/runs"})
        shard = suite.plan(document).xcom["shards"].removeprefix("s3://artifacts/") + "0.tar"
        suite.s3.put_object(Bucket="artifacts", Key=shard, Body=b"")
        suite.play({"one": ["done"]})
        suite.ended(suite.train().start())
        assert suite.report().state == "success"
        return shard

    return run


def test_shards_go_after_a_week_unless_their_run_is_active(suite, run, clock):
    old, cleared = run(), run()
    suite.airflow.run_states["dag", suite.run_id] = "running"
    clock.advance(days=6)
    run()
    before = set(suite.keys(""))
    assert {old, cleared} <= before
    clock.advance(days=2)
    suite.airflow.run_states["dag", suite.run_id] = "running"  # The bucket's clock has not moved, so it too looks old.
    run()
    gone = before - set(suite.keys(""))
    assert ([key for key in gone if "/scratch/" not in key], len(gone)) == ([old], 2)


@pytest.mark.long
@pytest.mark.parametrize(
    "change", [{"folder": "s3://artifacts/"}, {"folder": "RUN"}, {"run": {"deployment": "copy"}}, {"run": None}]
)
def test_a_list_that_names_anything_else_deletes_nothing(suite, run, clock, change):
    shard = run()
    (key,) = suite.keys("runs/scratch/")
    listed = json.loads(suite.read(key))
    folder = change.get("folder", listed["folder"]).replace("RUN", listed["folder"][:-9])
    owner = change.get("run", listed["run"]) and listed["run"] | change.get("run", {})
    suite.s3.put_object(Bucket="artifacts", Key=key, Body=json.dumps({"folder": folder, "run": owner}))
    before = set(suite.keys(""))
    clock.advance(days=8)
    run()
    assert shard in before <= set(suite.keys(""))


@pytest.mark.long
def test_a_failed_deletion_fails_no_run_and_is_tried_again(suite, aws, run, clock):
    shard = run()
    clock.advance(days=8)
    aws.faults.add(Rule("s3.DeleteObjects", Fault.ERROR))
    run()
    assert shard in suite.keys("")
    run()
    assert shard not in suite.keys("")

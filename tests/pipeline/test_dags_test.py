"""``training_tests`` under ``airflow dags test``, with its scripts really run."""

import json
from xml.etree import ElementTree

import pytest

from mlfleet.cli import site
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.doctor import policy
from mlfleet.pool.model import PoolRef
from mlfleet.pool.upkeep import set_limit
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.sagemaker import Phase
from tests.programs import ROOT

pytestmark = pytest.mark.long


@pytest.fixture
def dags_test(sandbox, airflow_home, dags, settings, monkeypatch):
    """Run the DAG with no more permissions than ``mlfleet policy aws`` prints."""
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(ROOT / "include"))
    enforcer = sandbox.aws.enforce(policy.iam_policy(policy.grants(site.load_files(), "aws"), "aws"))
    home = airflow_home(sandbox.connections(), dags, settings)
    yield lambda conf: home.cli("dags", "test", "training_tests", "--conf", json.dumps(conf), check=False)
    assert enforcer.refused == []


def artifacts(sandbox):
    listing = sandbox.aws.client("s3").list_objects_v2(Bucket="mlfleet-artifacts")
    return [f"s3://mlfleet-artifacts/{each['Key']}" for each in listing.get("Contents", ())]


def test_each_test_gets_its_own_verdict_and_only_capacity_and_infrastructure_are_retried(
    sandbox, dags_test, matrix_with, held
):
    for instance_type, limit in (("ml.m5.large", 2), ("ml.c5.xlarge", 1)):
        run_sync(set_limit(PoolRef.at(Aws(), sandbox.pool_bucket, instance_type, "training"), limit))
    sandbox.sagemaker.no_capacity.add("ml.c5.xlarge")
    sandbox.aws.faults.inject(Fault.ERROR, "s3.PutObject")
    conf = matrix_with(
        {"name": "crashes", "hyperparameters": {"epochs": "many"}},
        {"name": "sold-out", "instance_type": "ml.c5.xlarge"},
        {"name": "réussi"},
    )
    create = sandbox.sagemaker.handle

    def break_the_first_good_job(request):
        if b'"TrainingJobName": "reussi' in request.body and b"RoleArn" in request.body:
            sandbox.sagemaker.planted.append([Phase("Failed", reason="InternalServerError: try again")])
            sandbox.sagemaker.handle = create
        return create(request)

    sandbox.sagemaker.handle = break_the_first_good_job

    done = dags_test(conf)

    assert done.returncode == 1, done.stdout
    assert "The run fails on crashes (test failed), sold-out (no capacity); see s3://" in done.stdout
    (page,) = (uri for uri in artifacts(sandbox) if uri.endswith("/report.html"))
    suites = ElementTree.fromstring(sandbox.read(page.replace("report.html", "junit.xml")))
    assert {
        suite.get("name"): (suite.find(".//*[@name='verdict']").get("value"), suite.get("tests")) for suite in suites
    } == {
        "crashes": ("test failed", "1"),
        "sold-out": ("no capacity", "1"),
        "réussi": ("passed", "11"),
    }
    html = sandbox.read(page).decode()
    assert sorted(name.partition("-")[0] for name in sandbox.sagemaker.jobs if name in html) == [
        "crashes",
        *["reussi"] * 2,
        *["sold"] * 3,
    ]
    assert len(sandbox.sagemaker.jobs) == 6
    assert held() == []

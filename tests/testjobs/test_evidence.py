"""A verdict rests on the log and the output of the test's own job."""

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.testjobs import s3
from mlfleet.testjobs.run import experiment
from mlfleet.testjobs.run.operators import PlanTestsOperator
from tests.testjobs.samples import failure, matrix

LOSS = {"loss": {"max": 0.4}}


@pytest.mark.parametrize(
    ("logs", "reason"),
    [
        (["epoch 3#011loss=0.25"], ""),
        (["loss=0.4"], ""),
        (["loss=nan#015loss=0.2#015"], ""),
        (["#033[1mloss#033[0m: 0.2#010#010#010"], ""),
        (["loss=0.1\nepoch 2#011loss=nan"], "the last loss in the log is 'nan', not a number"),
        (["loss=0.1", "loss=0.2\nloss:     nan"], "the last loss in the log is 'nan', not a number"),
        (['"loss": 0.1\nInvoking script with the following command:\ndone'], "the job reported no number for loss"),
        ([], "the job reported no number for loss"),
    ],
)
def test_the_log_decides_and_sagemakers_own_metric_does_not(suite, logs, reason):
    result = suite.judge({"log": logs, "metrics": {"loss": 9 if not reason else 0.1}}, metrics=LOSS)
    assert (result["verdict"], result["reason"]) == ("test failed" if reason else "passed", reason)
    assert bool(result["log_tail"]) == bool(reason and logs)


def test_a_metric_is_found_pages_before_the_end(suite):
    assert suite.judge("loss=0.2" + "\n." * 12000, metrics=LOSS)["verdict"] == "passed"


def test_a_log_that_cannot_be_read_gives_no_verdict_and_its_job_is_not_repeated(suite, aws, monkeypatch):
    monkeypatch.setattr(experiment, "_PATIENCE_SECONDS", 0.1)
    aws.refuse("AccessDeniedException", "logs.GetLogEvents", times=999)
    report = suite.run(matrix({"name": "one", "metrics": LOSS}, reshard=None), {"one": ["loss=0.2"]})
    (test,) = report.xcom["return_value"]["tests"]
    assert (test["verdict"], test["instance_hours"]) == ("infrastructure failed", 0.05)
    assert "AccessDeniedException" in test["reason"]
    aws.faults.clear()
    monkeypatch.setattr(experiment, "_PATIENCE_SECONDS", 600)
    assert (suite.trains[0].clear().wait().state, suite.jobs) == ("success", ["one"])


def test_an_uncompressed_output_is_read_and_a_failed_runner_names_its_cases(suite):
    ended = failure("work_failed", "AlgorithmError: exit code 1", cause="workload")
    xml = b'<testsuite><testcase name="test_a"><failure/></testcase><testcase><skipped/></testcase></testsuite>'
    job = {"log": "1 failed", "outcome": ended, "status": "Failed", "files": {"reports/junit.xml": xml}}
    result = suite.judge(job, junit="reports/junit.xml")
    assert result["reason"] == "1 of 2 cases failed: test_a; AlgorithmError: exit code 1"
    assert (result["skipped_case_count"], result["log_tail"]) == (1, ["1 failed"])


@pytest.mark.parametrize("edit", [{"name": "b"}, {"image": "b"}, {"metrics": LOSS}])
def test_a_job_that_ran_before_the_plan_changed_is_no_evidence(suite, edit):
    assert suite.judge("fine")["verdict"] == "passed"
    suite.finish(PlanTestsOperator, "plan", matrix=matrix({"name": "one"} | edit))
    assert "judged under an earlier plan" in suite.report().xcom["return_value"]["tests"][0]["reason"]


def test_a_signed_link_names_the_buckets_region(airflow, connect, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Links are made without sending anything.
    connect({"milan": {"conn_type": "aws", "login": "a", "password": "b", "extra": {"region_name": "eu-south-1"}}})
    link = run_sync(s3.signed_link(Aws(conn_id="milan"), "s3://bucket/report.html"))
    assert link.startswith("https://bucket.s3.eu-south-1.amazonaws.com/report.html?")

"""A verdict rests on the log and the output of the test's own job."""

import time

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.clients.shared import run_sync
from mlfleet.sagemaker.api import TRAINING
from mlfleet.testjobs import PlanTestsOperator, VerdictOperator, s3
from mlfleet.testjobs.run.plan import make_plan
from tests.testjobs.samples import OWNER, failure, matrix

LOSS = {"loss": {"max": 0.4}}


def planned(name="one", **fields):
    return make_plan(matrix({"name": name} | fields), None, OWNER).tests[0].model_dump(mode="json")


def verdict(suite, test):
    return suite.finish(VerdictOperator, "test.verdict", 0, test=test["test"]).xcom["return_value"]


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
    test = planned(metrics=LOSS)
    suite.train("test", 0, test, *logs, metrics={"loss": 9 if not reason else 0.1})
    result = verdict(suite, test)
    assert (result["verdict"], result["reason"]) == ("test failed" if reason else "passed", reason)
    assert bool(result["log_tail"]) == bool(reason and logs)


def test_a_metric_is_found_pages_before_the_end(suite, aws):
    test = planned(metrics=LOSS)
    job = suite.train("test", 0, test, "loss=0.2")
    events = [{"timestamp": int(time.time() * 1000), "message": "."}] * 6000
    for _ in range(2):
        stream = f"{job['job_name']}/algo-1-1767225600"
        aws.client("logs").put_log_events(logGroupName=TRAINING.log_group, logStreamName=stream, logEvents=events)
    assert verdict(suite, test)["verdict"] == "passed"


def test_a_log_that_cannot_be_read_gives_no_verdict_on_the_test(suite, aws):
    test = planned(metrics=LOSS)
    suite.train("test", 0, test, "loss=0.2")
    aws.refuse("AccessDeniedException", "logs.GetLogEvents")
    task = suite.finish(VerdictOperator, "test.verdict", 0, test=test["test"])
    assert "AccessDeniedException" in str(task.error)
    assert "return_value" not in task.xcom


def test_an_uncompressed_output_is_read_and_a_failed_runner_names_its_cases(suite):
    test = planned(junit="reports/junit.xml")
    ended = failure("work_failed", "AlgorithmError: exit code 1", cause="workload")
    folder = f"{test['test']['folder']}job/output/output/"
    suite.train("test", 0, test, "1 failed", outcome=ended, status="Failed", output_uri=folder)
    xml = b'<testsuite><testcase name="test_a"><failure/></testcase><testcase><skipped/></testcase></testsuite>'
    suite.s3.put_object(Bucket="artifacts", Key=S3Address.parse(folder).key + "reports/junit.xml", Body=xml)
    result = verdict(suite, test)
    assert result["reason"] == "1 of 2 cases failed: test_a; AlgorithmError: exit code 1"
    assert (result["skipped_case_count"], result["log_tail"]) == (1, ["1 failed"])


@pytest.mark.parametrize(
    ("edit", "released_dag"), [({"name": "b"}, True), ({"name": "b"}, False), ({"image": "b"}, False)]
)
def test_a_job_that_ran_before_the_plan_changed_is_no_evidence(suite, edit, released_dag):
    before = planned()
    suite.train("test", 0, before, "fine")
    if not released_dag:
        suite.airflow.tasks[-1].xcom["request"] = before["test"]["request"]
    assert verdict(suite, before)["verdict"] == "passed"

    suite.finish(PlanTestsOperator, "plan", matrix=matrix({"name": "one"} | edit))
    assert "judged under an earlier plan" in suite.report().xcom["return_value"]["tests"][0]["reason"]
    result = verdict(suite, planned(**edit))
    assert (result["verdict"], result["interrupted"]) == ("infrastructure failed", True)
    assert "ran another request" in result["reason"]


def test_a_signed_link_names_the_buckets_region(airflow, connect, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Links are made without sending anything.
    connect({"milan": {"conn_type": "aws", "login": "a", "password": "b", "extra": {"region_name": "eu-south-1"}}})
    link = run_sync(s3.signed_link(Aws(conn_id="milan"), "s3://bucket/report.html"))
    assert link.startswith("https://bucket.s3.eu-south-1.amazonaws.com/report.html?")

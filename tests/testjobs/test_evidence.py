"""A verdict rests on the log and the output of the test's own job."""

import base64
import gzip

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TryAgain
from mlfleet.testjobs import s3
from mlfleet.testjobs.publish import junit
from mlfleet.testjobs.run import conclusion, experiment
from mlfleet.testjobs.run.operators import PlanTestsOperator
from tests.testjobs.samples import failure, matrix

NAN = "the last loss in the log is 'nan', not a number"
INVOKING = "Invoking script with the following command:"
LOSS = {"loss": {"max": 0.4}}


@pytest.mark.parametrize(
    ("logs", "reason"),
    [
        (["epoch 3#011loss=0.25"], ""),
        (["loss=0.4"], ""),
        (["loss=nan#015loss=0.2#015"], ""),
        (["#033[1mloss#033[0m: 0.2#010#010#010"], ""),
        (["loss=0.1\nepoch 2#011loss=nan"], f"{NAN} ('epoch 2 loss=nan')"),
        (["loss=0.1", "loss=0.2\nloss:     nan"], f"on instance 2, {NAN} ('loss: nan')"),
        ([f'"loss": 0.1\n{INVOKING}\npython t.py --targets loss=0.1\ndone'], "the job reported no number for loss"),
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
    suite.plan(matrix({"name": "one", "metrics": LOSS}, reshard=None))
    suite.play({"one": ["loss=0.2"]})
    train = suite.train(retries=1).start().wait("up_for_retry")
    assert ("AccessDeniedException" in str(train.error), "return_value" in train.xcom) == (True, False)
    aws.faults.clear()
    assert (train.start().wait().state, suite.jobs) == ("success", ["one"])


def test_a_throttle_costs_one_page(suite, aws, monkeypatch):
    asked, page = [], LogGroup.page

    async def throttled_once(group, stream, token, **query):
        asked.append(token)
        if len(asked) == 2:
            raise TryAgain("Rate exceeded")
        return await page(group, stream, token, limit=10, **query)

    monkeypatch.setattr(LogGroup, "page", throttled_once)
    assert suite.judge(".\n" * 25 + "loss=0.2", metrics=LOSS)["verdict"] == "passed"
    assert len(asked) == len(set(asked)) + 1


def test_a_job_whose_gpu_broke_is_started_again(suite):
    ended = failure("work_failed", "AlgorithmError: CUDA error: uncorrectable ECC error encountered", cause="workload")
    broken = {"log": "step 1", "outcome": ended, "status": "Failed"}
    report = suite.run(matrix({"name": "a"}, {"name": "b"}, reshard=None), {"a": [broken, "fine"], "b": [broken] * 3})
    assert [test["verdict"] for test in report.xcom["return_value"]["tests"]] == ["passed", "infrastructure failed"]
    assert suite.jobs == ["a", "a", "b", "b", "b"]


def test_an_image_that_ran_its_own_program_instead_of_the_script_fails(suite):
    result = suite.judge("loss=0.1", script="digits/train.py", metrics=LOSS)
    assert (result["verdict"], "no sign that the script was started" in result["reason"]) == ("test failed", True)


def test_a_junit_file_too_large_for_one_xcom_is_published_whole_in_parts(suite, monkeypatch):
    monkeypatch.setattr(conclusion, "_MAX_JUNIT_IN_XCOM", 2000)
    monkeypatch.setattr(junit, "PART_BYTES", 200)
    xml = "<testsuite>" + "".join(f'<testcase name="t{number}"/>' for number in range(100)) + "</testsuite>"
    job = {"log": "done", "files": {"j.xml": xml}}
    tests = ({"name": name, "junit": "j.xml"} for name in "ab")
    xcom = suite.run(matrix(*tests, reshard=None), {"a": [job], "b": [job]}).xcom
    parts = [base64.b64decode(text) for key, text in xcom.items() if key.startswith("junit_part_")]
    whole = gzip.decompress(b"".join(parts))
    assert whole == suite.read(xcom["return_value"]["junit_uri"].removeprefix("s3://artifacts/"))
    assert (len(parts) > 1, whole.count(b"<testcase"), xcom["junit"].count("<testcase")) == (True, 202, 2)


def test_the_task_hides_a_secret_that_its_job_printed(suite):
    result = suite.judge("token hunter22", metrics=LOSS, environment={"HF_TOKEN": "hunter22"})
    assert result["log_tail"] == ["token ***"]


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

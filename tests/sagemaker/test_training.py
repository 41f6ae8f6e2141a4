"""What the operator does beyond the contract: endings, quota, fallbacks, rules, logs and uploads."""

import io
import json
import logging
import math
import tarfile

import pytest
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.errors import TimedOut
from mlfleet.sagemaker.links import JobLink
from mlfleet.sandbox.aws import error
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from tests.logs import until_logged
from tests.sagemaker.samples import CREATE, DESCRIBE, STOP, channel, config, details, shows, writes

RULES = config(DebugRuleConfigurations=[{"RuleConfigurationName": "overfit", "RuleEvaluatorImage": "image"}])
SECRET = "hunter2-hunter2"


@pytest.fixture
def deferrable():
    return True


def instance_types(sagemaker):
    return [job.request["ResourceConfig"]["InstanceType"] for job in sagemaker.jobs.values()]


def test_each_status_shows_while_deferred_and_an_interruption_is_no_ending(sagemaker, running):
    task, name = running()
    for secondary in ("Interrupted", "Starting", "Pending", "Downloading", "SomethingNew", "Uploading"):
        sagemaker.move(name, secondary)
        shows(task, f"is InProgress: {secondary}")
    sagemaker.move(name, "Stopping")
    shows(task, "Stopping")
    assert task.xcom["status"] == f"Training job {name} is Stopping"
    assert (task.state, task.deferrals) == ("deferred", 1)


def test_an_unknown_status_fails_clearly_and_the_job_is_told_to_stop(sagemaker, running):
    task, name = running()
    sagemaker.move(name, "Training", status="Hibernating")
    assert "status 'Hibernating'" in str(task.wait("failed").error)
    assert writes(sagemaker) == [CREATE, STOP]


@pytest.mark.parametrize(
    ("reason", "state"), [("AlgorithmError: exit 1", "failed"), ("InternalServerError: oops", "up_for_retry")]
)
def test_retries_can_be_kept_for_what_is_not_the_workloads_fault(sagemaker, airflow, make, reason, state):
    sagemaker.script = [Phase("Training", 0), Phase("Failed", reason=reason, metrics={"loss": 9})]
    task = airflow.task(make(retries=1, retry_failed_workload=False)).start().wait(state)
    assert reason in str(task.error)
    assert (details(task)["metrics"], details(task)["model_uri"]) == ({"loss": 9}, None)
    assert next(iter(sagemaker.jobs)) in JobLink().get_link(task.operator, ti_key=None)


def test_a_full_quota_waits_under_the_same_name(sagemaker, airflow, make):
    sagemaker.quotas["ml.m5.large"] = 2
    sagemaker.add_job("busy")
    task = airflow.task(make()).start()
    shows(task, "quota of ml.m5.large")
    wait_until(lambda: sagemaker.faults.count(CREATE) > 2, "more attempts")
    sagemaker.script = [Phase("Completed")]
    sagemaker.move("busy", "Completed")
    task.wait("success")
    names = {json.loads(call.body)["TrainingJobName"] for call in sagemaker.faults.calls if call.operation == CREATE}
    assert names == {task.result["job_name"]}


@pytest.mark.parametrize("waits_in", ["quota", "Pending"])
def test_a_deadline_that_passes_before_any_instance_was_had_is_no_capacity(
    sagemaker, airflow, make, pass_deadline, waits_in
):
    sagemaker.script = [Phase("Pending")]
    sagemaker.quotas["ml.m5.large"] = 2 if waits_in == "quota" else 3
    sagemaker.add_job("busy")
    task = airflow.task(make(timeout=600, retries=1, retry_failed_workload=False)).start()
    shows(task, waits_in)
    pass_deadline()
    assert isinstance(task.wait("up_for_retry").error, TimedOut)
    assert details(task)["cause"] == "capacity"


def test_a_job_that_can_never_fit_fails_at_once(sagemaker, airflow, make):
    sagemaker.quotas["ml.m5.large"] = 1
    task = airflow.task(make(retries=3)).start().wait("failed")
    assert "never fit" in str(task.error)
    assert (task.xcom["outcome"]["kind"], details(task)["cause"]) == ("no_capacity", "quota")
    assert sagemaker.faults.count(CREATE) == 1


def test_fallback_types_are_tried_in_order_within_one_try(sagemaker, airflow, make):
    sagemaker.script = [Phase("Completed")]
    sagemaker.no_capacity.add("ml.m5.large")
    sagemaker.quotas["ml.g5.xlarge"] = 0
    result = airflow.task(make(fallback_instance_types="['ml.g5.xlarge', 'ml.c5.xlarge']")).run()
    assert instance_types(sagemaker) == ["ml.m5.large", "ml.c5.xlarge"]
    assert result["instance_type"] == "ml.c5.xlarge"
    assert [(each["cause"], each["billable_seconds"]) for each in result["earlier_attempts"]] == [("capacity", 0)]


@pytest.mark.parametrize("deferrable", [False])
def test_when_no_type_has_capacity_the_retry_starts_from_the_first(sagemaker, airflow, make):
    sagemaker.no_capacity |= {"ml.m5.large", "ml.c5.xlarge"}
    task = airflow.task(make(fallback_instance_types=["ml.c5.xlarge"], retries=1)).start().wait("up_for_retry")
    assert task.xcom["outcome"]["kind"] == "no_capacity"
    task.start().wait("failed")
    assert instance_types(sagemaker) == ["ml.m5.large", "ml.c5.xlarge"] * 2
    assert len(details(task)["earlier_attempts"]) == 3


def test_a_rules_finding_is_reported_as_it_comes_and_changes_nothing(sagemaker, running, caplog):
    caplog.set_level(logging.INFO)
    task, name = running(config=RULES)
    sagemaker.move(name, "Training", rules={"overfit": "IssuesFound"})
    shows(task, "rule overfit is IssuesFound")
    sagemaker.move(name, "Completed")
    assert task.wait("success").result["rules"] == {"overfit": "IssuesFound"}
    assert caplog.text.count("Rule overfit is IssuesFound") == 1


@pytest.mark.parametrize(
    ("options", "state"), [({"wait_for_rules": True}, "success"), ({"fail_on_rules": True}, "up_for_retry")]
)
def test_rules_that_outlast_the_job_can_be_awaited_or_fatal(sagemaker, running, options, state):
    task, name = running(config=RULES, retries=1, **options)
    sagemaker.move(name, "Completed", rules={"overfit": "InProgress"})
    shows(task, "waiting for its rules: overfit")
    sagemaker.move(name, "Completed", rules={"overfit": "IssuesFound"})
    task.wait(state)
    sagemaker.script = [Phase("Completed")]
    assert (task.run()["job_name"] == name) == (state == "success")


def test_a_fatal_rule_stops_a_running_job(sagemaker, running):
    task, name = running(config=RULES, fail_on_rules=True)
    sagemaker.move(name, "Training", rules={"overfit": "IssuesFound"})
    assert details(task.wait("failed"))["cause"] == "rule"
    assert sagemaker.states() == ["Stopped"]


def test_the_log_streams_while_deferred_each_line_once(sagemaker, running, write_log, caplog):
    caplog.set_level(logging.INFO)
    task, name = running(print_log=True)
    write_log(f"{name}/algo-1-100", "epoch one")
    write_log(f"{name}0/algo-1-100", "of another job")
    until_logged(caplog, "[algo-1] epoch one")
    assert task.state == "deferred"
    write_log(f"{name}/algo-2-200", *(f"step {number}" for number in range(1200)))
    sagemaker.move(name, "Failed")
    task.wait("failed")
    lines = [message for message in caplog.messages if message.startswith("[algo")]
    assert lines == ["[algo-1] epoch one", *(f"[algo-2] step {number}" for number in range(1200))]


def test_a_log_that_cannot_be_read_does_not_fail_the_task(sagemaker, running, caplog):
    sagemaker.faults.inject(Fault.ERROR, "logs.DescribeLogStreams", times=math.inf, status=403)
    task, name = running(print_log=True)
    until_logged(caplog, "Cannot follow the job's log")
    sagemaker.move(name, "Completed")
    task.wait("success")


@pytest.mark.parametrize("ending", ["Completed", "Failed"])
def test_secrets_reach_the_job_and_nothing_else(sagemaker, running, write_log, caplog, ending):
    caplog.set_level(logging.INFO)
    secretive = config(Environment={"HF_TOKEN": SECRET}, HyperParameters={"api_key": f'"{SECRET}-2"', "epochs": 2})
    task, name = running(config=secretive, print_log=True)
    write_log(f"{name}/algo-1-1", f"logging in with {SECRET}")
    sagemaker.move(name, ending, reason=f"AlgorithmError: bad token {SECRET}")
    task.wait()
    assert sagemaker.jobs[name].request["Environment"] == {"HF_TOKEN": SECRET}
    assert "logging in with ***" in caplog.text
    assert SECRET not in json.dumps([task.result, task.xcom, task.store, str(task.error), caplog.text])


def test_a_refusal_by_the_service_is_final_and_does_not_repeat_a_secret(sagemaker, airflow, make):
    wrong = config(Environment={"ANYTHING": f"{SECRET}!"}, Tags=[{"Key": "copy", "Value": f"{SECRET}!"}])
    task = airflow.task(make(config=wrong, retries=2)).start().wait("failed")
    assert "Value '***' at 'tags.member.value'" in str(task.error)


def test_uploads_and_a_role_name_work_as_in_the_amazon_provider(aws, sagemaker, airflow, make, tmp_path):
    (tmp_path / "train.py").write_text("print(1)")
    role = aws.client("iam").create_role(RoleName="trainer", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    operations = {
        "S3CreateBucket": [{"Bucket": "fresh"}],
        "S3Upload": [
            {"Path": str(tmp_path), "Bucket": "fresh", "Key": "code.tar.gz", "Tar": True},
            {"Path": str(tmp_path / "train.py"), "Bucket": "fresh", "Key": "data/a", "Tar": False},
        ],
    }
    sagemaker.script = [Phase("Completed")]
    sagemaker.faults.add(Rule(DESCRIBE, Fault.THROTTLE))  # So the task defers before it has uploaded anything.
    stock = config(RoleArn="trainer", S3Operations=operations, InputDataConfig=[channel("s3://fresh/data")])
    assert airflow.task(make(config=stock)).run()["Training"]["RoleArn"] == role
    packed = aws.client("s3").get_object(Bucket="fresh", Key="code.tar.gz")["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        assert tar.getnames() == ["train.py"]
    assert aws.client("s3").get_object(Bucket="fresh", Key="data/a")["Body"].read() == b"print(1)"


def test_an_upload_replaces_only_this_airflows_own(aws, sagemaker, airflow, make, tmp_path):
    (s3 := aws.client("s3")).create_bucket(Bucket="data")
    s3.put_object(Bucket="data", Key="theirs", Body=b"someone's")
    s3.put_object(Bucket="data", Key="staging", Body=b"staging's", Metadata={"mlfleet-uploader": "another"})
    sagemaker.script = [Phase("Completed")]

    def upload(key, content):
        (file := tmp_path / "file").write_bytes(content)
        operations = {"S3Upload": [{"Path": str(file), "Bucket": "data", "Key": key}]}
        airflow.task(make(config=config(S3Operations=operations))).run()
        return s3.get_object(Bucket="data", Key=key)["Body"].read()

    for key in ("theirs", "staging"):
        with pytest.raises(AirflowFailException, match=rf"S3Upload\[0\].Key: s3://data/{key} exists, and is not"):
            upload(key, b"mine")
    assert sagemaker.jobs == {}
    assert upload("theirs", b"someone's") == b"someone's"
    with pytest.raises(AirflowFailException, match="exists"):
        upload("theirs", b"mine")
    assert [upload("new", content) for content in (b"first", b"second")] == [b"first", b"second"]


def test_tasks_that_create_the_same_bucket_at_once_do_not_fail_each_other(aws, sagemaker, airflow, make, monkeypatch):
    sagemaker.script = [Phase("Completed")]
    monkeypatch.setattr(aws, "broken", lambda request, status: error(request, "OperationAborted", "A conflict"))
    sagemaker.faults.inject(Fault.ERROR, "s3.PutBucket")
    airflow.task(make(config=config(S3Operations={"S3CreateBucket": [{"Bucket": "fresh"}]}))).run()
    assert sagemaker.faults.count("s3.PutBucket") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"InputDataConfig": [channel("s3://data/none")]}, r"InputDataConfig\[0\].*nothing at s3://data/none"),
        ({"InputDataConfig": [channel("s3://nowhere/x")]}, "no bucket 'nowhere'"),
        ({"RoleArn": "nobody"}, "RoleArn: cannot look up 'nobody'"),
        ({"S3Operations": {"S3Upload": [{"Path": "gone", "Bucket": "data", "Key": "k"}]}}, r"S3Upload\[0\].Path"),
    ],
)
def test_a_missing_input_is_refused_before_anything_is_created(aws, sagemaker, airflow, make, changes, message):
    aws.client("s3").create_bucket(Bucket="data")
    wrong = config(**{"S3Operations": {"S3CreateBucket": [{"Bucket": "fresh"}]}} | changes)
    with pytest.raises(AirflowFailException, match=message):
        airflow.task(make(config=wrong)).run()
    assert sagemaker.jobs == {}
    assert sagemaker.faults.count("s3.PutBucket") == 0

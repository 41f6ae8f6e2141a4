"""The stand-in, through boto3."""

import io
import json
import tarfile

import psutil
import pytest
from botocore.exceptions import ClientError
from botocore.validate import ParamValidator

from mlfleet.core.inputs.archive import pack_source
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase, SageMakerStandIn
from tests.sagemaker.samples import channel, config, processing, transform

TRAINS = """
import json, os, pathlib, sys
data = pathlib.Path(os.environ["SM_CHANNEL_TRAIN"])
seen = {"files": sorted(str(file.relative_to(data)) for file in data.rglob("*.txt")), "arguments": sys.argv[1:]}
pathlib.Path(os.environ["SM_MODEL_DIR"], "model.json").write_text(json.dumps(seen))
pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"], "report.txt").write_text(os.environ["SM_HPS"])
print("accuracy=0.5")
print("accuracy=0.75")
sys.exit(os.environ.get("COMPLAINT"))
"""
HANGS = "import os, time; print(os.getpid()); time.sleep(600)"


@pytest.fixture
def client(aws, sagemaker):
    return aws.client("sagemaker")


@pytest.fixture
def runner(aws):
    for bucket in ("data", "artifacts"):
        aws.client("s3").create_bucket(Bucket=bucket)
    for key in ("set/a.txt", "set/deep/b.txt"):
        aws.client("s3").put_object(Bucket="data", Key=key, Body=b"x")
    with SageMakerStandIn(aws, run_scripts=True) as stand_in:
        yield stand_in


def submit(aws, program, **changes):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        member = tarfile.TarInfo("train.py")
        member.size = len(program)
        tar.addfile(member, io.BytesIO(program.encode()))
    aws.client("s3").put_object(Bucket="data", Key="code.tar.gz", Body=packed.getvalue())
    request = config(
        InputDataConfig=[channel("s3://data/set")],
        HyperParameters={
            "sagemaker_program": '"train.py"',
            "sagemaker_submit_directory": "s3://data/code.tar.gz",
            "epochs": "3",
        },
    )
    request["AlgorithmSpecification"]["MetricDefinitions"] = [{"Name": "accuracy", "Regex": "accuracy=([0-9.]+)"}]
    aws.client("sagemaker").create_training_job(**request | changes)


def ending(aws, runner):
    wait_until(lambda: runner.states()[0] not in ("InProgress", "Stopping"), "the job to end")
    return aws.client("sagemaker").describe_training_job(TrainingJobName="resnet")


def unpack(aws, name):
    body = aws.client("s3").get_object(Bucket="artifacts", Key=f"models/resnet/output/{name}")["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(body)) as tar:
        return {member.name: json.load(tar.extractfile(member)) for member in tar}


def log_of(aws):
    logs = aws.client("logs")
    try:
        found = logs.filter_log_events(logGroupName="/aws/sagemaker/TrainingJobs")["events"]
    except logs.exceptions.ResourceNotFoundException:
        return []
    return [event["message"] for event in found]


def test_replies_fit_the_services_model(sagemaker, client):
    sagemaker.script = [Phase("Training", 0), Phase("Completed", metrics={"accuracy": 1})]
    client.create_training_job(**config())
    client.get_waiter("training_job_completed_or_stopped").wait(TrainingJobName="resnet")
    job = sagemaker.jobs["resnet"]
    job.ended_at += 1
    replies = {"DescribeTrainingJob": job.description(), "ListTrainingJobs": {"TrainingJobSummaries": [job.summary()]}}
    for operation, reply in replies.items():
        report = ParamValidator().validate(reply, client.meta.service_model.operation_model(operation).output_shape)
        assert report.generate_report() == ""


def test_it_refuses_as_the_service_does(sagemaker, client):
    sagemaker.quotas["ml.m5.large"] = 3
    client.create_training_job(**config())
    sagemaker.add_job("ended", script=[Phase("Completed")])
    other = {"TrainingJobName": "other"}
    refusals = [
        (client.create_training_job, config(), "ResourceInUse"),
        (client.create_training_job, config(**other), "ResourceLimitExceeded.*is 3 .* of 2 .* delta of 2"),
        (client.create_training_job, config(TrainingJobName="a_b"), "ValidationException.*trainingJobName"),
        (client.create_training_job, config(**other, InputDataConfig=[channel("ais://a/b")]), "s3Uri"),
        (client.describe_training_job, other, "ValidationException.*Requested resource not found"),
        (client.stop_training_job, {"TrainingJobName": "ended"}, "is in status Completed"),
        (client.delete_training_job, {"TrainingJobName": "resnet"}, "cannot be deleted"),
    ]
    for call, arguments, message in refusals:
        with pytest.raises(ClientError, match=message):
            call(**arguments)
    assert list(sagemaker.jobs) == ["resnet", "ended"]


def test_filters_apply_after_the_page_is_cut(sagemaker, client):
    sagemaker.add_job("live", created_at=sagemaker.clock() - 60)
    for number in range(20):
        sagemaker.add_job(f"ended-{number}", script=[Phase("Completed")])
    pages = client.get_paginator("list_training_jobs").paginate(StatusEquals="InProgress", SortOrder="Descending")
    assert [len(page["TrainingJobSummaries"]) for page in pages] == [0, 0, 1]


def test_a_script_follows_the_clock(sagemaker, client):
    began = sagemaker.clock()
    sagemaker.script = [Phase("Starting", 600), Phase("Training")]
    client.create_training_job(**config())
    seen = []
    for later in (500, 700, 4300):
        sagemaker.clock = lambda later=later: began + later
        seen.append(client.describe_training_job(TrainingJobName="resnet")["SecondaryStatus"])
    assert seen == ["Starting", "Training", "MaxRuntimeExceeded"]


def test_a_program_really_runs(aws, runner):
    submit(aws, TRAINS)
    job = ending(aws, runner)
    assert job["TrainingJobStatus"] == "Completed", job.get("FailureReason")
    assert job["FinalMetricDataList"] == [{"MetricName": "accuracy", "Value": 0.75}]
    seen = {"files": ["a.txt", "deep/b.txt"], "arguments": ["--epochs", "3"]}
    assert unpack(aws, "model.tar.gz") == {"model.json": seen}
    assert sorted(log_of(aws)) == 2 * ["accuracy=0.5"] + 2 * ["accuracy=0.75"]  # One stream for each instance.


def test_a_failing_program_leaves_its_output_and_no_model(aws, runner):
    submit(aws, TRAINS, Environment={"COMPLAINT": "bad luck"})
    assert ending(aws, runner)["FailureReason"].startswith("AlgorithmError:")
    assert "bad luck" in runner.jobs["resnet"].failure_reason
    assert unpack(aws, "output.tar.gz") == {"report.txt": {"epochs": 3}}
    assert aws.client("s3").list_objects_v2(Bucket="artifacts")["KeyCount"] == 1


def test_an_empty_channel_fails_the_job(aws, runner):
    submit(aws, TRAINS, InputDataConfig=[channel("s3://data/none")])
    assert ending(aws, runner)["FailureReason"].startswith("ClientError: Data download failed")


@pytest.mark.parametrize("how", ["stop", "leave"])
def test_a_stopped_program_is_gone(aws, runner, how):
    submit(aws, HANGS)
    program = psutil.Process(int(wait_until(lambda: log_of(aws), "the program to start", interval=0.1)[0]))
    if how == "stop":
        aws.client("sagemaker").stop_training_job(TrainingJobName="resnet")
    else:
        runner.stop()
    assert ending(aws, runner)["SecondaryStatus"] == "Stopped"
    assert not program.is_running()


def test_a_program_is_held_to_its_max_runtime(aws, runner):
    submit(aws, HANGS, StoppingCondition={"MaxRuntimeInSeconds": 1})
    job = ending(aws, runner)
    assert (job["TrainingJobStatus"], job["SecondaryStatus"]) == ("Stopped", "MaxRuntimeExceeded")


def test_a_processing_job_that_exits_with_an_error_fails_and_uploads_nothing(aws, runner):
    app = {"ImageUri": "image", "ContainerEntrypoint": ["sh", "-c", "echo x > /opt/ml/processing/out/a; exit $CODE"]}
    for code in "10":
        job = processing(ProcessingJobName=f"exit-{code}", AppSpecification=app, Environment={"CODE": code})
        aws.client("sagemaker").create_processing_job(**job)
        wait_until(lambda: "InProgress" not in runner.states(), "the job to end")
        assert aws.client("s3").list_objects_v2(Bucket="artifacts")["KeyCount"] == (code == "0")
    assert runner.states() == ["Failed", "Completed"]


@pytest.mark.parametrize(("strategy", "reply"), [("SingleRecord", b"1\n1\n"), ("MultiRecord", b"2\n")])
def test_a_transform_job_sends_each_input_through_the_models_script(aws, runner, tmp_path, strategy, reply):
    (tmp_path / "serve.py").write_text(
        "model_fn = str\ndef transform_fn(model, body, content_type, accept): return str(body.count(b'\\n')), accept"
    )
    aws.client("s3").put_object(Bucket="data", Key="code.tar.gz", Body=pack_source(tmp_path))
    aws.client("s3").put_object(Bucket="data", Key="rows/a.csv", Body=b"1,2\n3,4\n")
    script = {"SAGEMAKER_PROGRAM": "serve.py", "SAGEMAKER_SUBMIT_DIRECTORY": "s3://data/code.tar.gz"}
    both = transform({"PrimaryContainer": {"Image": "image", "Environment": script}}, BatchStrategy=strategy)
    both["Transform"]["TransformInput"] = {"DataSource": channel("s3://data/rows")["DataSource"], "SplitType": "Line"}
    both["Transform"]["TransformOutput"]["AssembleWith"] = "Line"
    aws.client("sagemaker").create_model(**both["Model"])
    aws.client("sagemaker").create_transform_job(**both["Transform"])
    wait_until(lambda: "InProgress" not in runner.states(), "the job to end")
    assert aws.client("s3").get_object(Bucket="artifacts", Key="guesses/a.csv.out")["Body"].read() == reply


@pytest.mark.parametrize("kind", ["Processing", "Transform"])
def test_the_other_kinds_replies_fit_the_services_model(sagemaker, client, kind):
    request = processing() if kind == "Processing" else transform()["Transform"]
    job = sagemaker.add_job("job", kind=kind, request=request, script=[Phase("Completed")])
    replies = {f"Describe{kind}Job": job.description(), f"List{kind}Jobs": {f"{kind}JobSummaries": [job.summary()]}}
    for operation, reply in replies.items():
        report = ParamValidator().validate(reply, client.meta.service_model.operation_model(operation).output_shape)
        assert report.generate_report() == ""

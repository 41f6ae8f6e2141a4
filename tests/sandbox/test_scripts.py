"""Scripts in the SageMaker stand-in meet what they would meet on AWS."""

import io
import json
import tarfile

import pytest
from botocore.exceptions import ClientError

from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.sandbox.sagemaker.toolkit import check_requirements
from tests.sagemaker.samples import channel, config

MEETS = """
import json, os, socket, time
hosts, me = json.loads(os.environ["SM_HOSTS"]), os.environ["SM_CURRENT_HOST"]
port = int(os.environ["MASTER_PORT"])
if me == hosts[0]:
    with socket.create_server(("", port)) as server:
        print("heard", server.accept()[0].recv(100).decode())
else:
    while (peer := socket.socket()).connect_ex((hosts[0], port)):
        time.sleep(0.02)
    peer.sendall(f"{socket.gethostname()} rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}".encode())
print(*os.listdir(os.environ["SM_CHANNEL_TRAIN"]))
open(f"{os.environ['SM_OUTPUT_DATA_DIR']}/{me}.txt", "w").close()
"""


class Account:
    def __init__(self, aws):
        self.s3, self.logs, self.client = (aws.client(service) for service in ("s3", "logs", "sagemaker"))
        for bucket in ("data", "artifacts"):
            self.s3.create_bucket(Bucket=bucket)

    def run(self, program, *, count=1, settings=None, requirements="", metrics=(), **changes):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
            for name, text in (("train.py", program), ("requirements.txt", requirements)):
                member = tarfile.TarInfo(name)
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        self.s3.put_object(Bucket="data", Key="code/sourcedir.tar.gz", Body=packed.getvalue())
        script = {"sagemaker_program": "train.py", "sagemaker_submit_directory": "s3://data/code/sourcedir.tar.gz"}
        request = config(HyperParameters=script | (settings or {}), **changes)
        request["ResourceConfig"]["InstanceCount"] = count
        request["AlgorithmSpecification"]["MetricDefinitions"] = list(metrics)
        self.client.create_training_job(**request)

        def ended():
            job = self.client.describe_training_job(TrainingJobName="resnet")
            return job if "TrainingEndTime" in job else None

        return wait_until(ended, "the job to end", interval=0.05)

    def streams(self):
        found = {}
        for event in self.logs.filter_log_events(logGroupName="/aws/sagemaker/TrainingJobs")["events"]:
            found.setdefault(event["logStreamName"].split("/")[1].rpartition("-")[0], []).append(event["message"])
        return found


@pytest.fixture
def account(aws):
    with SageMakerStandIn(aws, run_scripts=True):
        yield Account(aws)


def test_two_instances_reach_each_other_and_share_the_input(account):
    for name in "ab":
        account.s3.put_object(Bucket="data", Key=f"set/{name}", Body=b"x")
    sharded = channel("s3://data/set/")
    sharded["DataSource"]["S3DataSource"]["S3DataDistributionType"] = "ShardedByS3Key"
    job = account.run(
        MEETS,
        count=2,
        settings={"sagemaker_torch_distributed_enabled": "true"},
        InputDataConfig=[sharded],
        OutputDataConfig={"S3OutputPath": "s3://artifacts", "CompressionType": "NONE"},
    )
    assert job["TrainingJobStatus"] == "Completed", job["FailureReason"]
    assert account.streams() == {"algo-1": ["heard algo-2 rank 1 of 2", "a"], "algo-2": ["b"]}
    written = [each["Key"] for each in account.s3.list_objects_v2(Bucket="artifacts")["Contents"]]
    assert written == ["resnet/output/output/algo-1.txt", "resnet/output/output/algo-2.txt"]
    assert job["ModelArtifacts"] == {"S3ModelArtifacts": "s3://artifacts/resnet/output/model"}


def test_one_failed_instance_ends_the_others(account):
    program = "import os, sys, time; time.sleep(600) if os.environ['SM_CURRENT_HOST'] == 'algo-1' else sys.exit('oops')"
    assert account.run(program, count=2)["FailureReason"].endswith('ExitCode 1 ErrorMessage "oops"')


def test_mpi_ranks_write_to_the_leaders_stream(account):
    account.run(
        "import os; print(os.environ['OMPI_COMM_WORLD_RANK'])", count=2, settings={"sagemaker_mpi_enabled": "true"}
    )
    (lines,) = account.streams().values()
    assert sorted(lines[1:]) == ["[1,mpirank:0,algo-1]<stdout>:0", "[1,mpirank:1,algo-2]<stdout>:1"]


def test_hyperparameters_arrive_as_the_toolkit_passes_them(account):
    program = (
        "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['SM_HP_AMP'], os.environ['SM_HP_OPT']]))"
    )
    account.run(program, settings={"k": "3", "opt": '{"lr": 0.1}', "amp": "true", "sizes": "[1, 2]"})
    caution, seen = account.streams()["algo-1"]
    assert json.loads(seen) == [
        ["--amp", "True", "-k", "3", "--opt", "lr=0.1", "--sizes", "[1, 2]"],
        "true",
        '{"lr":0.1}',
    ]
    assert "would change '[1, 2]'" in caution


def test_logs_are_escaped_before_metrics_are_matched(account):
    metrics = [{"Name": name, "Regex": rf"\b{name}=([0-9.]+)"} for name in ("loss", "accuracy")]
    job = account.run(r"print('epoch 3\tloss=0.25 accuracy=0.9\r' + 'x' * 5000)", metrics=metrics)
    assert account.streams() == {"algo-1": ["epoch 3#011loss=0.25 accuracy=0.9#015" + "x" * 5000]}
    assert job["FinalMetricDataList"] == [{"MetricName": "accuracy", "Value": 0.8999999761581421}]


def test_a_line_that_is_printed_slowly_is_cut(account):
    account.run("import time; print('loss:', end=''); time.sleep(1); print('nan')")
    assert account.streams() == {"algo-1": ["loss:", "nan"]}


def test_a_built_in_image_takes_no_metric_definitions(account):
    image = "683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-xgboost:1.7-1"
    algorithm = {"TrainingImage": image, "TrainingInputMode": "File"}
    with pytest.raises(ClientError, match="can't override the metric definitions"):
        account.run("", metrics=[{"Name": "loss", "Regex": "(.)"}], AlgorithmSpecification=algorithm)


def test_an_isolated_job_cannot_fetch_its_code(account):
    assert "pass the code as a channel" in account.run("", EnableNetworkIsolation=True)["FailureReason"]


def test_an_isolated_job_runs_code_from_a_channel_without_credentials(account):
    job = account.run(
        "import os; print(os.environ['AWS_ACCESS_KEY_ID'])",
        settings={"sagemaker_submit_directory": "/opt/ml/input/data/code/sourcedir.tar.gz"},
        InputDataConfig=[channel("s3://data/code/sourcedir.tar.gz", "code")],
        EnableNetworkIsolation=True,
    )
    assert (job["TrainingJobStatus"], account.streams()) == ("Completed", {"algo-1": ["dummy"]})


def test_a_missing_requirement_fails_the_job_with_the_fix(account):
    reason = account.run("", requirements="pytest\nnot-installed-here>=2\n")["FailureReason"]
    assert "asks for not-installed-here>=2, and the sandbox installs nothing" in reason
    assert reason.endswith("-m pip install 'not-installed-here>=2'")


def test_requirements_are_read_as_pip_reads_them(tmp_path):
    lines = ["\ufeff# tools", "pytest>=1  # any", "pytest==0.1 \\", " --hash=sha256:0", "gone; os_name == 'no'", "-e ."]
    (file := tmp_path / "requirements.txt").write_text("\r\n".join(lines))
    missing, (version, editable) = check_requirements(file)
    assert missing == []
    assert f"pytest==0.1, and the script runs with pytest {pytest.__version__}" in version
    assert editable.endswith("not followed: -e .")


@pytest.mark.parametrize(
    ("service", "call", "arguments"),
    [("logs", "list_anomalies", {}), ("braket", "search_devices", {"filters": []})],
)
def test_a_call_that_moto_lacks_is_not_served(aws, service, call, arguments):
    with pytest.raises(ClientError, match="does not serve") as refused:
        getattr(aws.client(service), call)(**arguments)
    assert refused.value.response["ResponseMetadata"]["HTTPStatusCode"] == 400

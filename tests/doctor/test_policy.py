"""``mlfleet policy``: its scope, that the tasks work within it and need all of it, and that the manual follows it."""

import json
import os
import shutil
from unittest.mock import patch

import pytest

from mlfleet.cli import main, site
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.doctor import policy
from mlfleet.janitor import JanitorOperator
from mlfleet.sagemaker import (
    DeleteEndpointOperator,
    EndpointOperator,
    ProcessingJobOperator,
    TrainingJobOperator,
    TransformJobOperator,
    hook,
)
from mlfleet.sagemaker.system import Region
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from mlfleet.sandbox.simulator import IDENTITY
from mlfleet.sandbox.world import Sandbox
from tests.janitor.yard import hurry
from tests.programs import ROOT
from tests.sagemaker import samples
from tests.sagemaker.samples import host

KEY = "arn:aws:kms:us-east-1:123456789012:key/1234abcd"
OPERATORS = {"training": TrainingJobOperator, "processing": ProcessingJobOperator, "transform": TransformJobOperator}


@pytest.fixture
def include(tmp_path, monkeypatch):
    (folder := tmp_path / "include").mkdir()
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(folder))
    return folder


@pytest.fixture
def printed(include, capsys):
    def run(cloud="aws", files=()):
        for name, content in dict(files).items():
            (include / name).parent.mkdir(exist_ok=True)
            (include / name).write_text(json.dumps(content))
        capsys.readouterr()
        with patch.dict(os.environ):
            code = main(["policy", cloud, "--include", str(include)])
        output = capsys.readouterr()
        return output.err if code else json.loads(output.out[output.out.index("{\n") :])

    return run


def resources(document, action):
    return [arn for each in document["Statement"] if action in each["Action"] for arn in each["Resource"]]


@pytest.mark.long
def test_the_tasks_stay_within_the_policy_and_use_all_of_it(include, printed, connect, airflow, monkeypatch):
    hurry(monkeypatch)
    shutil.copytree(ROOT / "include/digits", include / "digits")
    upload = {"Path": "digits", "Tar": True, "Bucket": "fresh", "Key": "code*.tgz"}
    training = samples.config(
        RoleArn="training",
        InputDataConfig=[samples.channel("s3://mlfleet-data/digits/")],
        S3Operations={"S3CreateBucket": [{"Bucket": "fresh"}], "S3Upload": [upload]},
    )
    training["ResourceConfig"]["VolumeKmsKeyId"] = "alias/volumes"
    files = {
        "training/a.json": training,
        "processing/a.json": samples.processing(),
        "transform/a.json": samples.transform(),
        "endpoint/a.json": samples.endpoint(),
    }
    document = printed(files=files | {"janitor.yaml": {"sagemaker": [{}], "pools": [{"bucket": "mlfleet-pool"}]}})
    with Sandbox(include, fleets=False, run_scripts=False) as sandbox:
        connect(sandbox.connections())
        sandbox.aws.client("iam").create_role(RoleName="training", AssumeRolePolicyDocument="{}")
        logs, stream = sandbox.aws.client("logs"), {"logGroupName": "/aws/sagemaker/TrainingJobs"}
        enforcer, jobs = sandbox.aws.enforce(document), sandbox.sagemaker.jobs
        for kind, operator in OPERATORS.items():
            pool = {"ticket_pool": "mlfleet-pool"} if kind == "training" else {}
            sandbox.sagemaker.planted.append([Phase("Training")])
            options = {"task_id": kind, "config": f"{kind}/a.json", "poll_interval": 0.03, **pool}
            task = airflow.task(lambda operator=operator, options=options: operator(**options)).start()
            samples.shows(task, "InProgress")
            if pool:
                logs.create_log_group(**stream)
                logs.create_log_stream(**stream, logStreamName=f"{list(jobs)[-1]}/algo-1-1")
            sandbox.sagemaker.move(list(jobs)[-1], "Completed")
            task.wait("success")
            lost = OwnerTags(
                owner=Owner(deployment="tests", installation=IDENTITY, dag_id="dag", task_id=kind, run_id="deleted")
            )
            name = f"{kind}-0123456789abcdef-0"
            request = jobs[list(jobs)[-1]].request
            sandbox.sagemaker.add_job(
                name, script=[Phase("Training")], tags=lost.to_tags(), request=request, kind=kind.title()
            )
        serving = {
            "task_id": "serve",
            "config": "endpoint/a.json",
            "ticket_pool": "mlfleet-pool",
            "poll_interval": 0.03,
        }
        up = airflow.task(lambda: EndpointOperator(**serving)).run()
        airflow.task(lambda: DeleteEndpointOperator(task_id="delete", endpoint=up, poll_interval=0.03)).run()
        airflow.task(lambda: EndpointOperator(**serving)).run()
        airflow.task(lambda: JanitorOperator(task_id="sweep", grace=0, poll_interval=0.03)).run()
        wait_until(lambda: not any(job.live for job in jobs.values()), "the abandoned jobs to stop")
        run_sync(Region().check())  # As doctor does, and a shared poll.
        assert (enforcer.refused, enforcer.unused, sandbox.sagemaker.hosting.configs) == ([], set(), {})

        assert run_sync(hook.stop(Aws(), "only-reserved")) is hook.StopReply.NO_SUCH_JOB
        sandbox.sagemaker.add_job("theirs", script=[Phase("Training")])
        with pytest.raises(Exception, match="not authorized to perform: sagemaker:StopTrainingJob"):
            run_sync(hook.stop(Aws(), "theirs"))
        host(sandbox.aws, "theirs")
        with pytest.raises(Exception, match="not authorized to perform: sagemaker:DeleteEndpoint"):
            run_sync(hook.call(Aws(), "DeleteEndpoint", EndpointName="theirs"))


def test_it_names_only_the_files_own_buckets_roles_and_keys_in_their_partition(printed):
    role, key = (arn.replace("arn:aws:", "arn:aws-cn:") for arn in (samples.ROLE, KEY))
    test = {"name": "a", "owner": "o", "image": "i", "instance_type": "ml.m5.large"}
    encrypted = {"config": {"OutputDataConfig": {"KmsKeyId": key}}, "channels": {"train": "s3://data/x"}}
    matrix = {"role": role, "pool_bucket": "pool", "artifacts": "s3://out/tests", "tests": [test | encrypted]}
    document = printed(files={"matrix.yaml": matrix})
    assert (resources(document, "iam:PassRole"), resources(document, "kms:Decrypt")) == ([role], [key])
    assert resources(document, "s3:ListBucket") == [f"arn:aws-cn:s3:::{name}" for name in ("data", "out", "pool")]
    assert {arn.removeprefix("arn:aws-cn:s3:::") for arn in resources(document, "s3:PutObject")} >= {"out/tests/*"}
    assert "arn:aws:" not in json.dumps(document)
    assert [each["Action"] for each in document["Statement"] if each["Resource"] == ["*"]] == [
        ["sagemaker:ListTrainingJobs"]
    ]


def test_an_endpoints_image_may_be_looked_up_like_its_jobs(printed):
    client, server = (f"123456789012.dkr.ecr.us-east-1.amazonaws.com/{name}:1" for name in ("client", "server"))
    test = {"name": "a", "owner": "o", "image": client, "instance_type": "ml.m5.large"}
    test["endpoint"] = {"image": server, "instance_type": "ml.m5.large"}
    matrix = {"role": samples.ROLE, "pool_bucket": "pool", "artifacts": "s3://out/tests", "tests": [test]}
    allowed = resources(printed(files={"matrix.yaml": matrix}), "ecr:BatchGetImage")
    assert [arn.rpartition("/")[2] for arn in allowed] == ["client", "server"]


def test_agents_are_passed_only_the_roles_that_their_pools_name(include, capsys):
    pool = {"labels": ["a"], "launch_template": "agent", "max_agents": 1}
    (include / "jenkins").mkdir()
    pools = {"named": pool | {"role": samples.ROLE}, "bare": pool}
    (include / "jenkins/pools.yaml").write_text(json.dumps({"pools": pools}))
    with patch.dict(os.environ):
        assert main(["policy", "aws", "--include", str(include)]) == 0
    output = capsys.readouterr()
    assert resources(json.loads(output.out[output.out.index("{\n") :]), "iam:PassRole") == [samples.ROLE]
    assert ("pools.bare has no role" in output.err, "pools.named" in output.err) == (True, False)


def test_a_pools_role_is_never_a_pattern(printed):
    pools = {"a": {"labels": ["a"], "launch_template": "agent", "max_agents": 1, "role": "*"}}
    assert "give one IAM role's name or ARN" in printed(files={"jenkins/pools.yaml": {"pools": pools}})


def test_a_job_may_start_on_its_training_plan(printed):
    training = samples.config()
    training["ResourceConfig"]["TrainingPlanArn"] = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/p5"
    statements = printed(files={"training/a.json": training})["Statement"]
    open_ones = {"Statement": [each for each in statements if "Condition" not in each]}
    assert resources(open_ones, "sagemaker:CreateTrainingJob") == [
        f"arn:aws:sagemaker:*:*:{kind}/*" for kind in ("reserved-capacity", "training-plan")
    ]


def test_with_no_arn_the_partition_is_the_connections(printed, connect):
    connect(
        {"aws_default": {"conn_type": "aws", "login": "a", "password": "b", "extra": {"region_name": "us-gov-west-1"}}}
    )
    document = printed(files={"janitor.yaml": {"pools": [{"bucket": "pool"}]}})
    assert resources(document, "s3:ListBucket") == ["arn:aws-us-gov:s3:::pool"]


@pytest.mark.parametrize(
    ("cloud", "files", "problem"),
    [
        ("aws", {}, "uses aws, so there is nothing to allow"),
        ("gcp", {"training/a.json": samples.config()}, "uses gcp, so there is nothing to allow"),
        ("aws", {"training/a.json": samples.config(RoleArm="x")}, "training/a.json: unknown key 'RoleArm'"),
        (
            "aws",
            {
                "training/a.json": samples.config(),
                "training/b.json": samples.config(RoleArn=samples.ROLE.replace("aws", "aws-cn")),
            },
            "ARNs of aws and aws-cn",
        ),
    ],
)
def test_what_it_cannot_answer_for_is_named(printed, cloud, files, problem):
    assert problem in printed(cloud, files)


@pytest.mark.parametrize(("cloud", "heading"), [("aws", "AWS"), ("gcp", "Google Cloud")])
def test_the_manual_lists_what_the_shipped_files_need(monkeypatch, cloud, heading):
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(ROOT / "include"))
    section = f"## {heading}\n\n{manuals_table(policy.grants(site.load_files(), cloud))}"
    assert section in (ROOT / "docs/permissions.md").read_text(), f"Put this in the page:\n{section}"


def manuals_table(grants):
    reasons = {}
    for grant in grants:
        reasons.setdefault(grant.why, {}).update(dict.fromkeys(grant.actions))
    rows = (f"| {why} | {', '.join(f'`{action}`' for action in actions)} |\n" for why, actions in reasons.items())
    return "| To | Allow |\n|---|---|\n" + "".join(rows)

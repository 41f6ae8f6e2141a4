"""A test's secrets reach its script, and are in nothing that stays."""

import hashlib
import json
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.pool import SetPoolLimitOperator
from mlfleet.sandbox import iam
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.testjobs.backends.permissions import grants
from mlfleet.testjobs.backends.slurm import goal
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.run.operators import PlanTestsOperator
from mlfleet.testjobs.runner.mlfleet_runner import Stars
from mlfleet.testjobs.s3 import address
from tests.testjobs.samples import matrix
from tests.testjobs.test_on_slurm import lab, on_slurm  # noqa: F401 - a fixture

NAMED = 'by "reference" $x é-9f3k'
#: Parts of a value that survive any escaping.
TRACES = {"named": "9f3k", "variable": "v4r1able-t0k", "literal": "l1teral-t0k"}
BLURTS = """
import hashlib, os, pathlib, sys, time
from xml.sax.saxutils import quoteattr
env = os.environ
print("digest", hashlib.sha256(env["HUB"].encode()).hexdigest())
print("cut", env["HUB"][:-3], end="", flush=True); time.sleep(0.1); print(env["HUB"][-3:])
said = " ".join([env["HUB"], env["WANDB_KEY"], *sys.argv[1:]])
case = f"<testsuite><testcase name='a'><failure message={quoteattr(said)}/></testcase></testsuite>"
pathlib.Path(env["SM_OUTPUT_DATA_DIR"], "junit.xml").write_text(case, "utf-8")
pathlib.Path(env["SM_OUTPUT_DIR"], "failure").write_text(said, "utf-8")
raise ValueError(said)
"""
DIGEST = f"digest {hashlib.sha256(NAMED.encode()).hexdigest()}"


@pytest.fixture
def test(tmp_path, airflow):
    airflow.variables["hub"] = NAMED
    (tmp_path / "train.py").write_text(BLURTS)
    return {
        "name": "one",
        "script": str(tmp_path / "train.py"),
        "junit": "junit.xml",
        "secrets": {"HUB": "hub"},
        "environment": {"WANDB_KEY": TRACES["literal"], "PATH": f"{Path(sys.executable).parent}:{os.defpath}"},
        "hyperparameters": {"login": "${hf_token}"},
    }


def document_of(test, **changes):
    return matrix(test | changes, reshard=None, poll_interval=0.05, variables={"hf_token": TRACES["variable"]})


@pytest.fixture
def sagemaker(aws, suite, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MLFLEET__RATE_LIMITS", "sagemaker.DescribeTrainingJob=100 sagemaker.logs=100")
    suite.s3.create_bucket(Bucket="pools")
    suite.s3.put_bucket_versioning(Bucket="artifacts", VersioningConfiguration={"Status": "Enabled"})
    suite.task(SetPoolLimitOperator, "limit", bucket="pools", instance_type="ml.m5.large", limit=2).run()
    with SageMakerStandIn(aws, run_scripts=True) as sagemaker:
        yield sagemaker


def carriers(suite):
    listed = suite.s3.list_object_versions(Bucket="artifacts")
    return [each["Key"] for each in listed.get("Versions", ()) if "/secrets/" in each["Key"]]


def all_that_stays(suite, caplog):
    objects = [
        suite.s3.get_object(Bucket=bucket["Name"], Key=each["Key"])["Body"].read().decode(errors="replace")
        for bucket in suite.s3.list_buckets()["Buckets"]
        for each in suite.s3.list_objects_v2(Bucket=bucket["Name"]).get("Contents", ())
    ]
    return "\n".join([*objects, caplog.text, *(f"{task.xcom} {task.store}" for task in suite.airflow.tasks)])


@pytest.mark.parametrize(
    ("deferrable", "config"),
    [(True, {}), pytest.param(False, {"EnableNetworkIsolation": True}, marks=pytest.mark.long)],
)
def test_on_sagemaker_they_reach_the_script_and_nothing_else(suite, aws, sagemaker, test, caplog, deferrable, config):
    caplog.set_level(logging.INFO, "airflow.task.mlfleet")
    suite.plan(document_of(test, config=config), variables={"hf_token": TRACES["variable"] + "2"})
    result = suite.ended(suite.train(deferrable=deferrable).start()).xcom["return_value"]
    assert result["log_tail"][:2] == [DIGEST, "cut ***"]
    assert (result["failed_cases"][0]["message"], carriers(suite)) == ("*** *** --login ***", [])
    assert suite.report().xcom["return_value"]["variables"] == {"hf_token": "***"}
    stays = all_that_stays(suite, caplog)
    assert "LOG_STREAM" in stays
    assert [name for name, trace in TRACES.items() if trace in stays] == []
    described = aws.client("sagemaker").describe_training_job(TrainingJobName=result["jobs"][0]["job_name"])
    log = aws.client("logs").filter_log_events(logGroupName="/aws/sagemaker/TrainingJobs")
    assert "*** l1teral" in described["FailureReason"]
    assert TRACES["named"] not in f"{described} {log}"


@pytest.mark.long
@pytest.mark.parametrize("a_hook_runs", [True, False])
def test_what_carries_them_is_encrypted_and_goes_with_a_mark(suite, sagemaker, test, a_hook_runs):
    Path(test["script"]).write_text("import time; time.sleep(600)")
    suite.plan(document_of(test))
    train = suite.train(deferrable=True).start()
    wait_until(lambda: "Training" in train.xcom.get("status", "") and train.state == "deferred", "the job")
    (key,) = carriers(suite)
    assert TRACES["named"].encode() not in suite.read(key)
    if a_hook_runs:
        train.mark("failed")
    else:
        train.crash()
        train.state = "failed"
        suite.report()
    assert carriers(suite) == []


@pytest.mark.long
def test_the_printed_policy_lets_secrets_and_old_shards_be_deleted_and_no_report(suite, sagemaker, test):
    document = document_of(test) | {"reshard": {"spec": "dsort/shuffle.yaml", "output": "s3://artifacts/shards"}}
    deleting = [grant for grant in grants({"a": load_matrix(document)[0]}) if "s3:DeleteObject" in grant.actions]
    statements = [{"Action": each.actions, "Resource": each.resources} for each in deleting]
    plan = suite.plan(document)
    suite.s3.put_object(**address(shard := plan.xcom["shards"] + "0.tar"), Body=b"")
    train = suite.train(deferrable=True).start()
    (carrier,) = wait_until(lambda: carriers(suite), "the secrets")
    report = suite.ended(train) and suite.report().xcom["return_value"]["html_uri"]

    def allowed(action, uri):
        return any(iam._allows(each, iam.Need(action, uri.replace("s3://", "arn:aws:s3:::"))) for each in statements)

    listed = [f"s3://artifacts/{key}" for key in suite.keys("runs/scratch/")]
    assert [allowed("s3:DeleteObject", uri) for uri in (shard, *listed, report)] == [True, True, True, False]
    assert allowed("s3:DeleteObjectVersion", f"s3://artifacts/{carrier}")


def test_the_plan_names_every_missing_secret_and_uploads_nothing(suite, test):
    suite.airflow.variables["empty"] = ""
    document = document_of(test, secrets={"HUB": "hub", "A": "gone", "B": "empty"})
    error = str(suite.finish(PlanTestsOperator, "plan", matrix=document).error)
    assert "tests: 'one': secrets.A: the Airflow Variable 'gone' is missing or empty" in error
    assert ("secrets.B" in error, "HUB" in error, suite.keys("")) == (True, False, [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"secrets": {"A": "a"}}, "secrets reach only a script"),
        ({"secrets": {"A": "a"}, "script": "a.py", "environment": {"A": "b"}}, "A is in both secrets and environment"),
        ({"secrets": {"A-B": "a"}}, "name it with letters, digits and _"),
        ({"secrets": {"A": "{{ var.value.a }}"}}, "Jinja is not rendered"),
    ],
)
def test_a_wrong_reference_is_refused(fields, message):
    with pytest.raises(WrongRequest, match=message):
        load_matrix(matrix({"name": "one"} | fields))


def test_a_refusal_quotes_no_secret():
    test = {"name": "one", "channels": {"a": "ftp://me:l1teral-t0k@host/${hf_token}"}}
    with pytest.raises(WrongRequest, match=r"ftp://me:\*\*\*@host/\*\*\*"):
        load_matrix(document_of(test))


def test_an_earlier_releases_history_gives_up_no_secret(suite):
    suite.seed([1.0], variables={"hf_token": TRACES["variable"], "tag": "nightly"})
    past = run_sync(History(Aws(), "s3://artifacts/runs").read())
    assert "nightly" in repr(past)
    assert TRACES["variable"] not in repr(past)


@given(st.lists(st.integers(0, 60), max_size=8))
def test_the_runner_hides_a_secret_wherever_its_output_is_cut(cuts):
    stars, text = Stars({"A": "abcabd-1", "B": "line-one\nline-two"}), b"abcabcabd-1 x\nline-one\nline-two abcab"
    edges = sorted({0, *cuts, len(text)})
    pieces = filter(None, (text[start:end] for start, end in zip(edges, edges[1:], strict=False)))  # noqa: RUF007
    shown = b"".join(map(stars.feed, [*pieces, b""]))
    assert shown.replace(b"***\n***", b"***") == b"abc*** x\n*** abcab"


@pytest.fixture
def slurm(lab, suite, connect):  # noqa: F811
    connect({"slurm_default": lab.connection()})
    for name in ("a", "b", "c"):
        suite.s3.put_object(Bucket="artifacts", Key=f"data/{name}", Body=b"data")

    def start(test, **changes):
        fields = test | {"channels": {"train": "s3://artifacts/data"}} | changes
        suite.plan(on_slurm(fields) | {"variables": {"hf_token": TRACES["variable"]}})
        return suite.train(deferrable=True).start()

    return start


def staged(lab):  # noqa: F811
    return [path.name for pattern in ("*/secrets.json", "*/input/data/train") for path in lab.jobs_dir.glob(pattern)]


@pytest.mark.long
def test_on_slurm_they_reach_the_script_and_nothing_else(suite, lab, slurm, test, caplog):  # noqa: F811
    caplog.set_level(logging.INFO, "airflow.task.mlfleet")
    train = slurm(test, slurm={"options": {"begin": "now+1hour"}})
    wait_until(lambda: train.state == "deferred" and staged(lab) == ["secrets.json", "train"], "the job")
    job_id = lab.run("squeue", "--noheader", "--format=%i").strip()
    known_to_slurm = lab.run("scontrol", "write", "batch_script", job_id, "-") + lab.run(
        "scontrol", "show", "job", job_id
    )
    assert ("host.sh" in known_to_slurm, TRACES["named"] in known_to_slurm) == (True, False)
    assert [path.stat().st_mode & 0o77 for path in lab.jobs_dir.glob("*/secrets.json")] == [0]
    lab.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    result = suite.ended(train, 120).xcom["return_value"]
    assert (result["log_tail"][:2], staged(lab)) == ([DIGEST, "cut ***"], [])
    suite.report()
    stays = all_that_stays(suite, caplog)
    assert [name for name, trace in TRACES.items() if trace in stays] == []
    ours = (path for path in lab.jobs_dir.rglob("*") if path.is_file() and "hosts" not in path.parts)
    assert [path for path in ours if TRACES["named"].encode() in path.read_bytes()] == []


@pytest.mark.long
@pytest.mark.parametrize("mishap", ["mistyped partition", "marked in the queue", "marked in the copy", "no hook runs"])
def test_on_slurm_they_and_the_copied_data_go_however_a_test_ends(suite, lab, slurm, test, monkeypatch, mishap):  # noqa: F811
    write, written = goal.SlurmTestGoal._write, []

    async def slowly(self, files, path, *more):
        await write(self, files, path, *more)
        written.append(path)
        while mishap == "marked in the copy" and not self._withdrawn:
            await goal.asyncio.sleep(0.02)

    monkeypatch.setattr(goal.SlurmTestGoal, "_write", slowly)
    options = {"partition": "mistyped"} if mishap == "mistyped partition" else {"begin": "now+1hour"}
    train = slurm(test, slurm={"options": options})
    if mishap == "mistyped partition":
        suite.ended(train)
    else:
        wait_until(lambda: staged(lab) and (train.state == "deferred" or "copy" in mishap), "the copy")
        if mishap == "no hook runs":
            train.crash()
            train.state = "failed"
            suite.report()
        else:
            train.mark("failed")
    assert written
    assert staged(lab) == []
    wait_until(lambda: not lab.run("squeue", "--noheader").strip(), "the queue to empty")
    assert json.dumps(train.xcom).count(TRACES["named"]) == 0

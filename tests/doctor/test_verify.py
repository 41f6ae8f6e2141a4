"""``mlfleet verify`` passes against each stand-in, fails when one is made wrong, and leaves nothing behind."""

import os
import signal
from unittest.mock import patch

import pytest

from mlfleet.cli import main
from mlfleet.core.registry import systems
from mlfleet.core.registry.conformance import Check
from mlfleet.doctor import verification
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.server import Response
from mlfleet.sandbox.world import POOL_BUCKET, Sandbox
from tests.pool.minio import MISSING, PROGRAM, minio
from tests.programs import ROOT

pytestmark = pytest.mark.long

SUITES = [name for system in systems.declared() for name in system.conformance]


@pytest.fixture(scope="module")
def world():
    with Sandbox(ROOT / "include") as sandbox:
        sandbox.jenkins.boot_seconds = 0
        sandbox.compute.delay = 0
        yield sandbox


@pytest.fixture
def sandbox(world, connect):
    connect(world.connections())
    yield world
    for each in (world.aws, world.dsort):
        each.faults.clear()


@pytest.fixture
def verify(tmp_path, capsys):
    """Run the command, and return its exit code and all that it printed."""

    def run(*arguments):
        common = ["--include", str(ROOT / "include"), "--report", str(tmp_path / "report.md"), "--timeout", "120"]
        with patch.dict(os.environ):
            return main(["verify", *common, *arguments]), "".join(capsys.readouterr())

    return run


def keys(s3):
    return {each["Key"] for each in s3.list_objects_v2(Bucket=POOL_BUCKET).get("Contents", ())}


def test_every_stand_in_conforms_and_nothing_is_left(sandbox, verify, tmp_path):
    before = keys(sandbox.aws.client("s3"))
    code, output = verify("--yes")
    assert (code, "FAILED" in output, "Left out" in output) == (0, False, False), output
    report = (tmp_path / "report.md").read_text()
    assert [name for name in SUITES if f"## {name}\n" not in report] == []
    assert keys(sandbox.aws.client("s3")) == before
    assert "running" not in sandbox.dsort.states()
    assert not [job for job in sandbox.sagemaker.jobs.values() if job.live]
    assert (len(sandbox.sagemaker.hosting.created), sandbox.sagemaker.hosting.leftovers()) == (1, [])


@pytest.mark.skipif(not PROGRAM, reason=MISSING)
def test_minio_conforms(verify, tmp_path, connect):
    with minio(tmp_path, POOL_BUCKET) as reach:
        keys = {"login": reach["AWS_ACCESS_KEY_ID"], "password": reach["AWS_SECRET_ACCESS_KEY"]}
        connect({"aws_default": {"conn_type": "aws", **keys, "extra": {"endpoint_url": reach["AWS_ENDPOINT_URL"]}}})
        code, output = verify("pool", "--yes")
    assert code == 0, output


def test_its_vm_and_its_instance_would_end_by_themselves(sandbox, verify):
    assert verify("compute", "jenkins", "--yes")[0] == 0
    inserts = ("compute.instances.bulkInsert", "compute.regionInstances.bulkInsert")
    limits = [
        body["instanceProperties"]["scheduling"] for each in inserts for _, body in sandbox.compute.requests(each)
    ]
    assert {(each["maxRunDuration"]["seconds"], each["instanceTerminationAction"]) for each in limits} == {
        ("3600", "DELETE")
    }
    instance = list(sandbox.ec2.launched.values())[-1]
    assert (instance.user_data.splitlines()[1], instance.on_shutdown) == ("shutdown -h +60", "terminate")


def test_a_store_that_ignores_conditions_fails(sandbox, verify, monkeypatch):
    moto = sandbox.aws.moto

    def heedless(request):
        del request.headers["If-Match"]
        return moto(request)

    monkeypatch.setattr(sandbox.aws, "moto", heedless)
    code, output = verify("pool", "--yes")
    assert code == 1
    assert "FAILED pool: Of writers that race with one If-Match, exactly one wins (8 of 8)" in output


def test_a_cluster_that_skips_missing_shards_fails(sandbox, verify, monkeypatch):
    monkeypatch.setattr("mlfleet.sandbox.dsort.job._react", lambda *_: None)
    code, output = verify("dsort", "--yes")
    assert (code, "FAILED dsort: A missing shard aborts the job" in output) == (1, True)


class Forgetful(dict):
    def __contains__(self, key):
        return False


def test_a_compute_engine_that_forgets_request_ids_fails_and_keeps_no_vm(sandbox, verify, monkeypatch):
    monkeypatch.setattr(sandbox.compute, "_by_request_id", Forgetful())
    code, output = verify("compute", "--yes")
    assert (code, "FAILED compute: A repeated requestId returns the first operation" in output) == (1, True)
    assert (sandbox.compute.vms(), sandbox.compute.violations) == ({}, [])


def test_it_asks_first(sandbox, verify, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "")
    calls = sandbox.dsort.faults.calls = []
    code, output = verify("dsort")
    assert (code, {call.method for call in calls}) == (1, {"GET"})
    assert "at no cost" in output
    assert "Nothing was created" in output


def test_ctrl_c_removes_what_was_made(sandbox, verify, monkeypatch):
    monkeypatch.setattr(sandbox.dsort, "hold", True)
    sandbox.dsort.faults.add(Rule("Start", skip=1, after=lambda _: os.kill(os.getpid(), signal.SIGINT)))
    code, _ = verify("dsort", "--yes")
    assert (code, sandbox.dsort.states()[-1], sandbox.dsort.faults.calls[-1].operation) == (
        130,
        "aborted",
        "DestroyBucket",
    )


def test_what_cannot_be_removed_is_named(sandbox, verify):
    sandbox.dsort.faults.inject(Fault.ERROR, "CreateBucket", status=403)
    sandbox.dsort.faults.inject(Fault.ERROR, "DestroyBucket", status=403)
    code, output = verify("dsort", "--yes")
    assert (code, "the bucket ais://mlfleet-verify-" in output) == (1, True)


def test_a_missing_connection_or_permission_is_named_and_nothing_is_created(sandbox, verify, monkeypatch):
    monkeypatch.delenv("AIRFLOW_CONN_AISTORE_DEFAULT")
    monkeypatch.setattr(sandbox.aws, "enforcer", None)
    enforcer = sandbox.aws.enforce({"Statement": []})
    code, output = verify("dsort", "pool", "--yes")
    assert code == 1
    assert "dsort: There is no connection 'aistore_default'" in output
    assert "s3:ListBucket" in output
    assert [need.action for need in enforcer.refused] == ["s3:ListBucket"]


def test_an_unknown_system_is_refused(verify):
    assert "unknown system 'dsrot'; did you mean 'dsort'?" in verify("dsrot")[1]


def test_the_report_names_no_site():
    seen = (
        "arn:aws:iam::111122223333:user/ci in 111122223333 on s3://acme-data/x, bucket 'acme-pool', 10.0.0.7, "
        "ci.acme.example, projects/acme-prod/zones/a, robot@acme.example, hunter2 was refused"
    )
    report = verification.report({"pool": [Check("It works", False, seen)]}, {}, ["hunter2"])
    assert [word for word in ("acme", "1111", "10.0", "hunter2") if word in report] == []
    assert "was refused" in report


def test_a_sagemaker_that_takes_a_name_twice_fails(sandbox, verify, monkeypatch):
    handle = sandbox.sagemaker.handle

    def forgiving(request):
        reply = handle(request)
        return Response.json({"TrainingJobArn": "x"}) if b"ResourceInUse" in reply.body else reply

    monkeypatch.setattr(sandbox.sagemaker, "handle", forgiving)
    code, output = verify("sagemaker", "--yes")
    assert (code, "FAILED sagemaker: A second job of the same name is refused" in output) == (1, True)

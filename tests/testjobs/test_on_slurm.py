"""``runs_on: slurm``, from the matrix to the verdict."""

import json
import os
import sys
from pathlib import Path

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.testjobs.backends.slurm import backend, goal, scripts
from mlfleet.testjobs.backends.slurm.model import SlurmTest
from mlfleet.testjobs.run.operators import PlanTestsOperator, RunTestOperator
from mlfleet.testjobs.run.plan import make_plan
from tests.slurm.controller.lab import Lab, require_slurm
from tests.slurm.controller.ssh_server import SshServer
from tests.testjobs.samples import matrix

OWNER = Owner(deployment="tests", dag_id="dag", task_id="plan", run_id="run")
AWKWARD = 'it\'s $(touch ran) "two" & $HOME'
SCRIPT = """
import json, os, pathlib, sys
from beside import WORD
env, hosts = os.environ, json.loads(os.environ["SM_HOSTS"])
train, rank = pathlib.Path(env["SM_CHANNEL_TRAIN"]), hosts.index(env["SM_CURRENT_HOST"])
data = {str(path.relative_to(train)): path.read_text() for path in train.rglob("*.txt")}
said = {"argv": sys.argv[1:], "word": WORD, "data": data, "hps": json.loads(env["SM_HPS"]), "note": env["NOTE"],
        "summary": json.loads(env["SM_TRAINING_ENV"])["current_host"], "local": env["SM_CHANNEL_LOCAL"]}
pathlib.Path(env["SM_MODEL_DIR"], "said.json").write_text(json.dumps(said))
print("accuracy=0.1", "token", env["API_TOKEN"])
print("filler\\n" * 50 + "accuracy=" + env["LAST"].split()[rank] + "\\ntoken", env["API_TOKEN"])
if env["SM_CURRENT_HOST"] == hosts[-1]:
    pathlib.Path(env["SM_OUTPUT_DATA_DIR"], "junit.xml").write_text('<testsuite><testcase name="a"/></testsuite>')
sys.exit(int(env.get("EXIT", 0)))
"""


def on_slurm(*tests, **defaults):
    usual = {"owner": "platform", "runs_on": "slurm", "script": "digits/train.py"}
    return {
        "artifacts": "s3://artifacts/runs",
        "poll_interval": 0.2,
        "defaults": usual | defaults,
        "tests": list(tests),
    }


def planned(**test):
    return SlurmTest.model_validate(make_plan(on_slurm({"name": "one"} | test), None, OWNER).tests[0].config)


def test_one_matrix_mixes_backends_and_only_sagemaker_takes_a_ticket():
    moved = {"name": "b", "runs_on": "slurm", "script": "digits/train.py", "slurm": {"options": {"partition": "gpu"}}}
    tests = make_plan(matrix({"name": "a"}, moved), None, OWNER).tests
    assert [(each.bucket, each.test.instance_type) for each in tests] == [("pools", "ml.m5.large"), (None, "gpu")]


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"slurm": {"options": {"nodes": 2}}}, "slurm.options: nodes cannot be set here; give the test's instances"),
        ({"slurm": {"options": {"wait": True}}}, "slurm.options: wait cannot be used"),
        ({"channels": {"../up": "/data"}}, "cannot name a folder"),
    ],
)
def test_a_wrong_test_is_refused_with_its_name(test, message):
    with pytest.raises(WrongRequest, match=f"tests: 'one': .*{message}"):
        planned(**test)


def test_an_image_goes_through_pyxis_and_a_distribution_gets_its_launcher():
    test = planned(image="nvcr.io/nvidia/pytorch:24.01", channels={"train": "/data/a"}, distribution="torchrun")
    srun = scripts.batch_script(test, "/jobs/x").splitlines()[-1]
    assert "'--container-image=nvcr.io#nvidia/pytorch:24.01' --container-mounts=/jobs/x:/jobs/x,/data/a:/data/a" in srun
    assert "torchrun --nnodes" in scripts.host_script(test, "/jobs/x")
    assert planned(image="any", slurm={"pyxis": False}).image == ""
    mpi = planned(distribution="mpi", instances=2, slurm={"options": {"gpus-per-node": "h100:8"}})
    assert (mpi.options["ntasks-per-node"], mpi.options["nodes"]) == ("8", "2")


def test_rest_is_refused_before_anything_is_uploaded(aws, connect, airflow):
    with Slurmrestd() as slurm:
        connect(slurm.connections())
        plan = airflow.task(lambda: PlanTestsOperator(task_id="plan", matrix=on_slurm({"name": "one"})))
        assert "give a connection with the transport ssh or local" in str(plan.start().wait("failed").error)
    assert aws.faults.count() == 0


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    require_slurm()
    with Lab(tmp_path_factory.mktemp("slurm"), "lab-cpu-[0-1]", cpus=4) as lab:
        lab.power_up("lab-cpu-[0-1]")
        yield lab


@pytest.mark.long
def test_tests_run_over_ssh_on_a_real_slurm_and_are_judged(lab, aws, connect, airflow, tmp_path, monkeypatch):
    monkeypatch.setattr(goal, "_PIECE_BYTES", 4)
    monkeypatch.setattr(backend, "_PAGE_BYTES", 32)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("WORD = 'beside'")
    data = {"a.txt": "ten bytes!", f"{AWKWARD}/b.txt": "b", "empty.txt": ""}
    aws.client("s3").create_bucket(Bucket="artifacts")
    for key, text in data.items():
        aws.client("s3").put_object(Bucket="artifacts", Key=f"data/{key}", Body=text)
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    document = on_slurm(
        {"name": "passes", "instances": 2, "environment": {"LAST": "0.95 0.95"}},
        {"name": "diverges", "instances": 2, "environment": {"LAST": "0.95 nan"}},
        {"name": "exits", "environment": {"LAST": "0.95", "EXIT": 3}},
        {"name": "never fits", "instances": 3},
        {"name": "waits", "queue_timeout": 1, "slurm": {"options": {"begin": "now+1hour"}}},
        script=str(tmp_path / "train.py"),
        junit="junit.xml",
        metrics={"accuracy": {"min": 0.9}},
        hyperparameters={"batch-size": 8, "note": AWKWARD},
        environment={"NOTE": AWKWARD, "API_TOKEN": "hunter22", "PATH": path},
        channels={"train": "s3://artifacts/data", "local": "/data/sets"},
    )

    def task(operator, task_id, index=-1, **arguments):
        return airflow.task(lambda: operator(task_id=task_id, **arguments), run_id="run", map_index=index)

    with SshServer(lab.folder) as ssh:
        connect({"slurm_default": lab.connection(transport="ssh", ssh_conn_id="login"), "login": ssh.connection()})
        in_image = task(PlanTestsOperator, "refused", matrix=on_slurm({"name": "one", "image": "ubuntu"}))
        assert "install pyxis" in str(in_image.start().wait("failed").error)
        groups = task(PlanTestsOperator, "plan", matrix=document).run()
        trains = [task(RunTestOperator, "test.train", number, retry_delay=0).start() for number in range(len(groups))]
        ended = [train.wait(timeout=240) for train in trains]
        results = [train.result or train.xcom.get("return_value") or pytest.fail(repr(train.error)) for train in ended]

    verdicts = ["passed", "test failed", "test failed", "test failed", "no capacity"]
    assert [result["verdict"] for result in results] == verdicts, [result["reason"] for result in results]
    passes, diverges, exits, never_fits, _ = results
    assert (passes["readings"][0]["value"], passes["case_count"], passes["jobs"][0]["instances"]) == (0.95, 1, 2)
    assert "nan" in diverges["reason"]
    assert ("exited with 3" in exits["reason"], exits["log_tail"][-1]) == (True, "token ***")
    assert "can never start" in never_fits["reason"]
    folder = Path(passes["jobs"][0]["output_uri"].removeprefix("slurm://slurm_default"))
    assert json.loads((folder / "hosts/1/model/said.json").read_text()) == {
        "argv": ["--batch-size", "8", "--note", AWKWARD],
        "hps": {"batch-size": 8, "note": AWKWARD},
        "word": "beside",
        "data": data,
        "note": AWKWARD,
        "summary": "lab-cpu-1",
        "local": "/data/sets",
    }
    assert not (folder / "input/data").exists()
    assert not list(lab.folder.rglob("ran"))

"""``runs_on: slurm``, from the matrix to the verdict."""

import json
import os
import re
import shlex
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.testjobs.backends.slurm import goal, scripts
from mlfleet.testjobs.backends.slurm.model import SlurmTest
from mlfleet.testjobs.run.operators import PlanTestsOperator, RunTestOperator
from mlfleet.testjobs.run.plan import make_plan
from mlfleet.testjobs.runner import folder
from tests.programs import environment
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


@pytest.mark.parametrize(
    ("image", "spelled"),
    [
        ("ubuntu:22.04", "registry-1.docker.io#library/ubuntu:22.04"),
        ("pytorch/pytorch:2.4", "registry-1.docker.io#pytorch/pytorch:2.4"),
        ("docker.io/pytorch/pytorch", "registry-1.docker.io#pytorch/pytorch"),
        ("docker.io#python:3.12", "registry-1.docker.io#library/python:3.12"),
        ("localhost:5000/a/b", "localhost:5000#a/b"),
        ("nvcr.io#nvidia/pytorch", "nvcr.io#nvidia/pytorch"),
        ("/images/a.sqsh", "/images/a.sqsh"),
    ],
)
def test_an_image_is_spelled_as_enroot_reads_it(image, spelled):
    assert f"--container-image={spelled}" in shlex.split(
        scripts.batch_script(planned(image=image), "/x").splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({}, {"ntasks-per-node": "1"}),
        ({"gpus-per-node": "h100:8"}, {"ntasks-per-node": "8"}),
        ({"gres": "gpu:8"}, {"ntasks-per-node": "8"}),
        ({"gres": "nvme:1,gpu:a100:2,gpu:v100"}, {"ntasks-per-node": "3"}),
        ({"gres": "gpumem:40"}, {"ntasks-per-node": "1"}),
        ({"gpus": "h100:16"}, {"ntasks-per-node": "8", "gpus-per-node": "h100:8"}),
        ({"gpus": 5}, {"ntasks-per-gpu": "1"}),
        ({"gpus": 16, "gpus-per-task": 2}, {"ntasks": "8"}),
        ({"gres": "gpu:8", "ntasks": 2}, {}),
    ],
)
def test_mpi_gets_a_rank_for_each_gpu(options, added):
    given = planned(distribution="mpi", instances=2, slurm={"options": options}).options
    assert {name: given[name] for name in given.keys() - {"job-name", "nodes", "time", *options}} == added


def test_rest_is_refused_before_anything_is_uploaded(aws, connect, airflow):
    with Slurmrestd() as slurm:
        connect(slurm.connections())
        plan = airflow.task(lambda: PlanTestsOperator(task_id="plan", matrix=on_slurm({"name": "one"})))
        assert "give a connection with the transport ssh or local" in str(plan.start().wait("failed").error)
    assert aws.faults.count("s3.PutObject") == 0


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    require_slurm()
    with Lab(tmp_path_factory.mktemp("slurm"), "lab-cpu-[0-1]", cpus=6) as lab:
        lab.power_up("lab-cpu-[0-1]")
        yield lab


@pytest.mark.long
def test_tests_run_over_ssh_on_a_real_slurm_and_are_judged(lab, aws, connect, airflow, tmp_path, monkeypatch):
    monkeypatch.setattr("mlfleet.slurm.jobs.following.NODES_GRACE", timedelta(0))
    monkeypatch.setattr(goal, "_PIECE_BYTES", 4)
    monkeypatch.setattr(folder, "PAGE_BYTES", 128)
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
    kept = Path(passes["jobs"][0]["output_uri"].removeprefix("slurm://slurm_default"))
    assert json.loads((kept / "hosts/1/model/said.json").read_text()) == {
        "argv": ["--batch-size", "8", "--note", AWKWARD],
        "hps": {"batch-size": 8, "note": AWKWARD},
        "word": "beside",
        "data": data,
        "note": AWKWARD,
        "summary": "lab-cpu-1",
        "local": "/data/sets",
    }
    assert not (kept / "input/data").exists()
    assert (kept.stat().st_mode & 0o77, passes["hosts"]) == (0, ["lab-cpu-0", "lab-cpu-1"])
    assert not list(lab.folder.rglob("ran"))


SAVES = 'import os; open(os.environ["SM_MODEL_DIR"] + "/" + os.environ["SM_CURRENT_HOST"], "w").close()'
COUNTS = 'import os; print("files=%d" % len(os.listdir(os.environ["SM_CHANNEL_MODEL"])))'


@pytest.mark.long
def test_a_test_gets_every_nodes_model_of_the_one_that_it_needs(lab, suite, connect, tmp_path):
    for name, text in {"saves": SAVES, "counts": COUNTS}.items():
        (tmp_path / f"{name}.py").write_text(text)
    document = on_slurm(
        {"name": "saves", "script": str(tmp_path / "saves.py"), "instances": 2},
        {"name": "counts", "script": str(tmp_path / "counts.py"), "needs": "saves", "metrics": {"files": {"min": 2}}},
        {"name": "starves", "script": str(tmp_path / "counts.py"), "needs": "counts"},
        environment={"PATH": f"{Path(sys.executable).parent}:{os.defpath}"},
    )
    connect({"slurm_default": lab.connection(transport="local")})
    suite.plan(document)
    results = [suite.ended(suite.train(index).start(), 240).xcom["return_value"] for index in range(3)]
    assert [each["verdict"] for each in results] == ["passed", "passed", "blocked"], [
        each["reason"] for each in results
    ]
    assert "counts passed but left no model" in results[2]["reason"]


ALLREDUCE = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1 and os.environ["MODE"] == "raise":
    raise ValueError("bad batch")
def load_batch():
    time.sleep(600)
print("ready")
if dist.get_rank() == 1 and os.environ["MODE"] == "hang":
    load_batch()
total = torch.ones(4)
dist.all_reduce(total)
print(f"max_error={(total - 2).abs().max().item() + dist.get_rank() * (os.environ['MODE'] == 'wrong')}")
dist.destroy_process_group()
"""
WARNED = """
import signal, time
signal.signal(signal.SIGUSR1, lambda *_: (print("max_error=0"), exit()))
print("listening")
time.sleep(600)
"""
TWO_A_NODE = {"ntasks-per-node": 2}
SCRIPTS = {
    "allreduce.py": ALLREDUCE,
    "warned.py": WARNED,
    "leaves.sh": "sleep 300 &\necho max_error=0",
    "waits.py": "import os, time\ntime.sleep(600) if os.environ['SLURM_NODEID'] == '0' else {}['key']",
    "ranks.py": "import os\nprint('max_error=' + os.environ['SLURM_PROCID'])",
}


@pytest.fixture
def on_the_lab(lab, suite, connect, tmp_path):
    """Run tests side by side, and return their results by name."""
    connect({"slurm_default": lab.connection()})
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(text)
    variables = {"PATH": f"{environment('torchrun')}/bin:{os.defpath}", "GLOO_SOCKET_IFNAME": "lo"}

    def run(*tests, meanwhile=lambda: None):
        tests = [test | {"script": str(tmp_path / test["script"])} for test in tests]
        suite.plan(on_slurm(*tests, metrics={"max_error": {"max": 0}}, environment=variables, timeout=600))
        trains = [suite.train(number).start() for number in range(len(tests))]
        meanwhile()
        ended = [suite.ended(train, timeout=400) for train in trains]
        results = [train.xcom.get("return_value") or pytest.fail(repr(train.error)) for train in ended]
        return {result["test"]["name"]: (result["verdict"], result["reason"]) for result in results}

    return run


@pytest.mark.long
def test_real_torchrun_over_two_nodes_is_judged_on_both_ranks(on_the_lab):
    def mode(name, **more):
        both = {"script": "allreduce.py", "instances": 2, "distribution": "torchrun"}
        return {"name": name, "environment": {"MODE": name}, **both, **more}

    results = on_the_lab(mode("right"), mode("wrong"), mode("raise"))
    assert results["right"] == ("passed", "")
    assert (results["wrong"][0], "rank 1" in results["wrong"][1]) == ("test failed", True)
    assert re.match("rank 1 on lab-cpu-1 (exited with 1|raised): ValueError: bad batch", results["raise"][1])
    # Alone, since importing torch on a busy machine is a silence too.
    _, reason = on_the_lab(mode("hang", silence_timeout=15))["hang"]
    assert reason.endswith("rank 0 at allreduce.py:12 in <module>; rank 1 at allreduce.py:7 in load_batch")


@pytest.mark.long
def test_leftovers_and_a_waiting_rank_do_not_hide_what_happened(on_the_lab):
    assert on_the_lab(
        {"name": "leaves", "script": "leaves.sh"},
        {"name": "waits", "script": "waits.py", "instances": 2},
        {"name": "mpi", "script": "ranks.py", "instances": 2, "distribution": "mpi", "slurm": {"options": TWO_A_NODE}},
    ) == {
        "leaves": ("passed", ""),
        "mpi": ("test failed", "max_error is 3 on rank 3, above 0"),
        "waits": ("test failed", "rank 1 on lab-cpu-1 exited with 1: KeyError: 'key'"),
    }


@pytest.mark.long
def test_slurms_warning_signal_reaches_the_script(on_the_lab, lab):
    """Slurm sends it only on a minute's tick, so scancel sends it as the option would: to the steps, or the batch."""
    cases = {
        "steps": ("USR1@55", {}),
        "batch": ("B:USR1@55", {}),
        "batch-2": ("B:USR1@55", {"instances": 2}),
        "torchrun": ("USR1@55", {"distribution": "torchrun"}),
    }

    def warn():
        def listening():
            return sum("listening" in log.read_text() for log in lab.jobs_dir.glob("*/logs/*.log")) == 5

        wait_until(listening, "the scripts to listen", 200, 0.2)
        for name, (signal, _) in cases.items():
            lab.run("scancel", f"--name={name}", "--signal=USR1", *(["--batch"] if signal[0] == "B" else []))

    tests = [
        {"name": name, "script": "warned.py", "slurm": {"options": {"signal": signal}}, **more}
        for name, (signal, more) in cases.items()
    ]
    assert on_the_lab(*tests, meanwhile=warn) == dict.fromkeys(cases, ("passed", ""))


@pytest.mark.long
def test_a_rerun_avoids_the_earlier_jobs_nodes_where_there_are_others(lab, aws, connect, airflow, tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(1)")
    aws.client("s3").create_bucket(Bucket="artifacts")
    connect({"slurm_default": lab.connection(transport="local")})
    document = on_slurm(
        {"name": "moves", "retries": 2},
        {"name": "needs both", "instances": 2},
        {"name": "has no other", "slurm": {"options": {"exclude": "lab-cpu-0"}}},
        script=str(tmp_path / "train.py"),
        environment={"PATH": f"{Path(sys.executable).parent}:{os.defpath}"},
        retries=1,
    )
    airflow.task(lambda: PlanTestsOperator(task_id="plan", matrix=document), run_id="run").run()
    tasks = [airflow.task(lambda: RunTestOperator(task_id="test.train"), run_id="run", map_index=n) for n in range(3)]
    ended = [task.wait(timeout=240) for task in [task.start() for task in tasks]]
    moves, both, pinned = ([job["hosts"] for job in task.xcom["return_value"]["jobs"]] for task in ended)
    assert moves[0] != moves[1] == moves[2]
    assert (both, pinned) == ([["lab-cpu-0", "lab-cpu-1"]] * 2, [["lab-cpu-1"]] * 2)

    def excluded(*earlier):
        async def ask():
            return await goal.avoiding(earlier, {}, await goal.cluster_files("slurm_default"))

        return run_sync(ask()).get("exclude")

    lab.run("scontrol", "update", "nodename=lab-cpu-1", "state=drain", "reason=test")
    try:
        assert (excluded(["lab-cpu-0"]), excluded(["lab-cpu-1"])) == (None, "lab-cpu-1")
    finally:
        lab.run("scontrol", "update", "nodename=lab-cpu-1", "state=resume")

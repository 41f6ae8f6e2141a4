"""``mlfleet run`` and ``mlfleet plan``, on real scripts in a project of their own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import yaml

from mlfleet.cli import main
from mlfleet.sandbox.processes import wait_until
from mlfleet.testjobs.local import processes
from tests.programs import program

CLOUD = {"role": "arn:aws:iam::123456789012:role/r", "pool_bucket": "pools", "artifacts": "s3://runs/tests"}
MACHINE = {"owner": "me", "image": "images.example/train:${tag}", "instance_type": "ml.m5.large"}
LOSS = {"loss": {"max": 0.4}}
PASSES = "print('loss=0.25')"
# It ignores SIGTERM, and so does a daemon that it starts.
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    print("waiting")
time.sleep(600)
"""


class Project:
    def __init__(self, root, capsys):
        self.root, self._capsys = root, capsys

    def write(self, tests, scripts, **top):
        files = {f"include/code/{name}": text for name, text in scripts.items()}
        files["include/training_tests.yaml"] = yaml.safe_dump(top | {"tests": tests})
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def one(self, text, **fields):
        self.write([{"name": "one", "script": "code/one.py", "metrics": LOSS} | fields], {"one.py": text})

    def command(self, *arguments):
        code = main(list(arguments))
        return code, "".join(self._capsys.readouterr())

    @property
    def verdicts(self):
        suites = ElementTree.parse(next(self.root.glob(".sandbox/run/*/junit.xml"))).getroot()
        return {suite.get("name"): suite.find(".//*[@name='verdict'][@value]").get("value") for suite in suites}


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(tmp_path / "include"))
    return Project(tmp_path, capsys)


def alive_in(folder):
    """Return the processes that work under a folder, other than this one."""
    found = (each for each in psutil.process_iter(["cwd", "status"]) if each.pid != os.getpid())
    return [each for each in found if (each.info["cwd"] or "").startswith(str(folder))]


@pytest.mark.parametrize(
    ("script", "fields", "code", "said"),
    [
        (PASSES, {"metrics": {"loss": {"better": "lower"}}}, 0, "not compared with earlier runs"),
        ("print('loss=0.5')", {}, 1, "loss is 0.5, above 0.4"),
        ("print('loss=0.5')", {"quarantine": True}, 0, "1 failed (1 in quarantine)"),
        (f"{PASSES}; 1 / 0", {}, 1, "the script exited with 1: ZeroDivisionError"),
        (PASSES, {"junit": "junit.xml"}, 1, "the script wrote no junit.xml"),
        (f"{PASSES}; import time; time.sleep(600)", {"timeout": 1}, 1, "ran past its timeout of 1 s"),
    ],
)
def test_the_verdict_and_the_exit_code_are_a_real_runs(project, script, fields, code, said):
    project.one(script, **fields)
    exited, output = project.command("run", "--html", "out/report.html")
    assert (exited, said in output) == (code, True), output
    assert "The image is not used" in output
    assert f"The run {'failed' if code else 'passed'}" in Path("out/report.html").read_text()


def test_a_script_gets_its_arguments_channels_secrets_and_shared_code(project, monkeypatch):
    script = """
import json, os, sys, shared
assert sys.argv[1:] == ["--note", "a & b", "--tag", "1.10"], sys.argv
assert os.listdir(os.environ["SM_CHANNEL_TRAIN"]) == ["rows.csv"] and os.environ["MODE"] == "quick"
assert not os.path.exists("ignored.txt") and "SM_CHANNEL_STALE" not in os.environ
open("litter", "w")
print("token", os.environ["HF"], len(os.environ["HF"]))
out = os.environ["SM_OUTPUT_DATA_DIR"]
json.dump({"loss": shared.LOSS}, open(out + "/results.json", "w"))
open(out + "/junit.xml", "w").write(f'<testsuite><testcase name="own {os.environ["HF"]}"/></testsuite>')
"""
    test = {
        "name": "one",
        "source": "code",
        "script": "code/net/train.py",
        "hyperparameters": {"note": "a & b", "tag": "${tag}", "sagemaker_container_log_level": 20},
        "environment": {"MODE": "quick"},
        "secrets": {"HF": "hf"},
        "channels": {"train": "s3://data/rows/"},
        "junit": "junit.xml",
        "metrics": {"loss": {"file": "results.json", "max": 0.4}},
    }
    files = {"net/train.py": script, "shared.py": "LOSS = 0.25", "ignored.txt": "", ".gitignore": "*.txt", "id_rsa": ""}
    project.write([test], files, variables={"tag": "nightly"})
    Path("my data").mkdir()
    Path("my data/rows.csv").touch()
    monkeypatch.setenv("AIRFLOW_VAR_HF", "not-a-real-value")
    monkeypatch.setenv("SM_CHANNEL_STALE", "/")
    code, output = project.command("run", "--set", "tag=1.10", "--channel", "train=my data", "--junit", "out.xml")
    assert code == 0, output
    assert "one | token *** 16" in output
    assert "id_rsa" in output
    assert 'name="own ***"' in Path("out.xml").read_text()
    assert not list(project.root.rglob("litter"))
    kept = [file for file in project.root.glob(".sandbox/run/**/*") if file.is_file()]
    # What the script itself wrote is its own affair.
    assert [file.name for file in kept if b"not-a-real-value" in file.read_bytes() and "hosts" not in file.parts] == []


@pytest.mark.parametrize(("distribution", "rank"), [("torchrun", "RANK"), ("mpi", "OMPI_COMM_WORLD_RANK")])
def test_several_instances_are_several_processes_and_each_is_judged(project, monkeypatch, distribution, rank):
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "mpirun" else name)
    project.one(
        f"import os; print('loss=0.' + '25'[int(os.environ[{rank!r}])])", instances=2, distribution=distribution
    )
    code, output = project.command("run")
    assert (code, "one[0] | loss=0.2" in output, "loss is 0.5 on rank 1" in output) == (1, True, True), output


@pytest.mark.long
def test_an_installed_mpirun_launches_the_ranks(project, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(program("mpirun")).parent), prepend=os.pathsep)
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    project.one(f"import os; assert 'PMIX_RANK' in os.environ; {PASSES}", instances=2, distribution="mpi")
    code, output = project.command("run")
    assert (code, "one[1] | loss=0.25\n" in output) == (0, True), output


def test_one_ranks_crash_ends_the_others(project):
    project.one("import os, time; assert os.environ['SM_CURRENT_HOST'][-1] == '1'; time.sleep(600)", instances=2)
    code, output = project.command("run")
    assert (code, "rank 1 on 127.0.0.2 exited with 1: AssertionError" in output) == (1, True), output
    assert alive_in(project.root) == []


def test_a_failed_test_has_its_retry(project):
    flaky = f"import os\ntry: os.mkdir({str(project.root / 'tried')!r}); print('loss=9')\nexcept OSError: {PASSES}"
    project.one(flaky, retries=1)
    code, output = project.command("run")
    assert (code, "1 passed (1 on retry)" in output) == (0, True), output


def test_a_test_gets_the_model_that_it_needs_and_what_cannot_run_here_is_no_pass(project):
    scripts = {
        "save.py": "import os; open(os.environ['SM_MODEL_DIR'] + '/weights', 'w').write('0.25')",
        "load.py": "import os; print('loss=' + open(os.environ['SM_CHANNEL_MODEL'] + '/weights').read())",
    }
    load, endpoint = {"script": "code/load.py", "metrics": LOSS}, {"image": "serve", "instance_type": "ml.m5.large"}
    tests = [
        {"name": "load", "needs": "save"} | load,
        {"name": "save", "script": "code/save.py"},
        {"name": "after", "needs": "load"} | load,
        {"name": "serve", "needs": "save", "endpoint": endpoint} | load,
        {"name": "image"},
    ]
    project.write(tests, scripts)
    code, output = project.command("run")
    assert code == 3, output
    blocked = dict.fromkeys(("after", "serve", "image"), "blocked")
    assert project.verdicts == {"save": "passed", "load": "passed"} | blocked
    for said in ("load passed but left no model", "serve: it needs a SageMaker endpoint", "image: it has no script"):
        assert said in output


@pytest.mark.parametrize(
    ("fields", "arguments", "said"),
    [
        ({"channels": {"train": "s3://data/x"}}, [], "'one': channels.train: s3://data/x is not on this machine; give"),
        ({"channels": {"train": "s3://data/x"}}, ["--channel", "trian=."], "did you mean 'train'"),
        ({"channels": {"train": "s3://data/x"}}, ["--channel", "train=gone"], "there is no folder"),
        ({"channels": {"train": "s3://data/x"}}, ["--channel", "train="], "it is empty"),
        ({"secrets": {"NOT_EXPORTED": "key"}}, [], "secrets.NOT_EXPORTED: on this machine it comes from your shell"),
        ({"script": "code/gone.py"}, [], "training_tests.yaml: tests: 'one': script: there is no file"),
        ({}, ["onw"], "did you mean 'one'"),
        ({}, ["--set", "tag"], "'tag' is not NAME=VALUE"),
        ({}, ["--python", "no-such-python"], "--python: there is no program"),
    ],
)
def test_a_wrong_request_is_refused_before_anything_is_made(project, fields, arguments, said):
    project.one(PASSES, **fields)
    code, output = project.command("run", *arguments)
    assert (code, said in output, Path(".sandbox").exists()) == (2, True, False), output


def test_a_timeout_kills_what_ignores_sigterm(project, monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.1)
    project.one(STUBBORN, timeout=1)
    code, output = project.command("run")
    assert (code, "ran past its timeout" in output, alive_in(project.root)) == (1, True, []), output


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_output_comes_at_once_and_a_signal_leaves_nothing_behind(project, monkeypatch, number):
    monkeypatch.setenv("HF", "not-a-real-value")
    test = {"script": "code/one.py", "secrets": {"HF": "hf"}, "instances": 2}
    project.write([test | {"name": "one"}, test | {"name": "two"}], {"one.py": STUBBORN})
    with subprocess.Popen([sys.executable, "-m", "mlfleet", "run"], stdout=subprocess.PIPE, text=True) as command:
        try:
            for _ in range(2):
                assert next(line for line in command.stdout if " | " in line).endswith("| waiting\n")
            command.send_signal(number)
            command.communicate(timeout=120)
            if number == signal.SIGINT:
                assert (command.returncode, alive_in(project.root)) == (130, [])
                assert project.verdicts == {"one": "stopped", "two": "stopped"}
            wait_until(lambda: not alive_in(project.root), "its processes to end", 60)
        finally:
            for each in alive_in(project.root):
                each.kill()
    assert not list(project.root.rglob("secrets.json"))


@pytest.mark.long
@pytest.mark.parametrize(("command", "loaded"), [("run", set()), ("plan", {"botocore"})])
def test_neither_command_imports_airflow_or_makes_a_client(project, command, loaded):
    """The plan checks each request against botocore's description of SageMaker."""
    project.write([MACHINE | {"name": "one", "script": "code/one.py"}], {"one.py": ""}, **CLOUD, variables={"tag": "a"})
    heavy = "{'airflow', 'boto3', 'botocore', 'botocore.client', 'aiobotocore', 'moto'}"
    code = f"import sys, mlfleet.cli; print(mlfleet.cli.main([{command!r}]), sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith(f"0 {loaded}\n")


def test_the_plan_shows_each_test_and_its_highest_cost_and_creates_nothing(project):
    tests = [
        {
            "name": "big",
            "instances": 2,
            "timeout": 1800,
            "retries": 1,
            "fallback_instance_types": ["ml.g5.xlarge"],
            "secrets": {"HF_TOKEN": "hf"},
            "environment": {"API_KEY": "not-a-real-value"},
        },
        {"name": "cluster", "runs_on": "slurm", "timeout": 61, "slurm": {"options": {"partition": "gpu"}}},
    ]
    top = {"defaults": MACHINE | {"script": "code/one.py"}, "variables": {"tag": "a"}, **CLOUD}
    project.write(tests, {"one.py": "", "deploy.pem": ""}, **top, prices={"ml.m5.large": 1, "ml.g5.xlarge": 3})
    before = set(project.root.rglob("*"))
    plan = json.loads(project.command("plan", "--json", "--set", "tag=b")[1])
    big, cluster = plan["tests"]
    # Two jobs, each with two relaunches, and eight controls: two instances for half an hour, at the dearer price.
    assert (big["image"], big["max_jobs"], big["first_cost"], big["max_cost"]) == ("images.example/train:b", 14, 3, 42)
    assert (cluster["first_hours"], plan["max_cost"], plan["unpriced"]) == (120 / 3600, None, ["gpu"])
    code, output = project.command("plan", "big")
    for said in ("2 x ml.m5.large or ml.g5.xlarge", "HF_TOKEN=hf", "which cost 42.00, in 14 jobs", "deploy.pem"):
        assert said in output
    assert (code, "not-a-real-value" in output + json.dumps(plan), set(project.root.rglob("*"))) == (0, False, before)


def test_the_plan_refuses_what_a_run_would(project):
    project.write([MACHINE | {"name": "one", "config": {"VpcConfg": {}}}], {}, **CLOUD, variables={"tag": "a"})
    code, output = project.command("plan")
    assert (code, "did you mean 'VpcConfig'" in output) == (2, True), output

"""A test's request under AWS's own training toolkits, and the verdict on what those print and return.

``.ci/install-toolkits`` makes the environments. The older toolkit starts scripts through a shell.
"""

import json
import os
import subprocess
import sys

import pytest

from mlfleet.sandbox.environment import offline
from mlfleet.testjobs import runner
from mlfleet.testjobs.run.plan import make_plan
from tests.programs import environment, program
from tests.testjobs.samples import OWNER, failure, matrix
from tests.testjobs.test_runner import AWKWARD, Rank, read

pytestmark = pytest.mark.long

PYTORCH = {"SAGEMAKER_TRAINING_MODULE": "sagemaker_pytorch_container.training:main"}
TOOLKITS = pytest.mark.parametrize("toolkit", ["torchrun", "old-toolkit"])


@pytest.fixture
def train(suite, tmp_path):
    def train(toolkit, text, *, image=PYTORCH, script="train.py", **fields):
        """Return the test's result. ``image`` has the variables that its Dockerfile would set."""
        (source := tmp_path / "source").mkdir()
        (source / script).write_text(text)
        fields["script"] = str(source / script)
        plan = make_plan(matrix({"name": "one"} | fields, reshard=None), None, OWNER)
        (archive := tmp_path / "sourcedir.tar.gz").write_bytes(*plan.uploads.values())
        log, status = run_toolkit(
            toolkit, tmp_path / "ml", plan.tests[0].config["HyperParameters"], archive, image=image
        )
        ended = {"outcome": failure("work_failed", "AlgorithmError", cause="workload"), "status": "Failed"}
        return suite.judge({"log": log, **(ended if status else {})}, **fields) | {"toolkit_status": status}

    return train


def run_toolkit(toolkit, root, hyperparameters, archive, image):
    for folder in ("input/config", "model", "output/data"):
        (root / folder).mkdir(parents=True)
    group = {"instance_group_name": "homogeneousCluster", "instance_type": "ml.m5.large", "hosts": ["localhost"]}
    files = {
        "hyperparameters": hyperparameters | {"sagemaker_submit_directory": json.dumps(str(archive))},
        "inputdataconfig": {},
        "resourceconfig": {
            "current_host": "localhost",
            "hosts": ["localhost"],
            "network_interface_name": "lo",
            "instance_groups": [group],
        },
    }
    for name, content in files.items():
        (root / f"input/config/{name}.json").write_text(json.dumps(content))
    programs = environment(toolkit) / "bin"
    variables = {"PATH": f"{programs}:{os.defpath}", "SAGEMAKER_BASE_DIR": str(root), "PYTHONUNBUFFERED": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "LANG": "C.UTF-8", **image}
    done = subprocess.run(
        [programs / "train"], env=offline({}) | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300
    )
    return "\n".join(filter(None, done.stdout.decode().split("\n"))), done.returncode


SHOWS_ARGUMENTS = """
import json, os, sys
config = json.load(open(os.environ["SM_INPUT_CONFIG_DIR"] + "/hyperparameters.json"))
seen = {"argv": sys.argv, "hps": json.loads(os.environ["SM_HPS"]), "url": [os.environ["SM_HP_URL"], config["url"]]}
json.dump(seen, open(os.environ["SM_MODEL_DIR"] + "/seen.json", "w"))
raise ValueError("wrong")
"""


@TOOLKITS
def test_arguments_arrive_whole_and_do_not_hide_a_failure(train, toolkit, tmp_path):
    result = train(toolkit, SHOWS_ARGUMENTS, hyperparameters=AWKWARD | {"epochs": 2})
    assert (result["toolkit_status"], result["reason"]) == (1, "the script exited with 1: ValueError: wrong")
    arguments = ["--empty", "", "--epochs", "2", "-q", AWKWARD["q"], "--sizes", "[64, 32]", "--url", AWKWARD["url"]]
    assert json.loads((tmp_path / "ml/model/seen.json").read_text()) == {
        "argv": ["train.py", *arguments, "--words", "a b"],
        "hps": AWKWARD | {"epochs": 2},
        "url": [AWKWARD["url"]] * 2,
    }


SLOW_VALUES = """
import time
class Slow:
    def __init__(self, text): self.text = text
    def __str__(self): time.sleep(0.05); return self.text
print("loss: 0.1")
print("filler " * 10, "[1,0]<stdout>:", end="\\n" * 2)
for _ in range(5000): print("filler " * 10)
print("accuracy:", Slow("0.5"))
print("loss:", Slow("nan"))
"""


@TOOLKITS
def test_a_value_that_is_slow_to_print_is_read_and_an_echoed_argument_is_not(train, toolkit):
    metrics = {"loss": {"max": 1}, "accuracy": {}, "f1": {"min": 0.9}}
    result = train(toolkit, SLOW_VALUES, metrics=metrics, hyperparameters={"targets": "accuracy=0.99,f1=0.99"})
    assert [reading["value"] for reading in result["readings"]] == [None, 0.5, None]
    assert (result["verdict"], "nan" in result["reason"]) == ("test failed", True)


@TOOLKITS
def test_a_crash_that_the_toolkit_swallows_fails(train, toolkit):
    crash = "RuntimeError\\nterminate called after throwing an instance of 'gloo::EnforceNotMet'"
    result = train(toolkit, f'import os\nprint("{crash}")\nos._exit(6)')
    assert (result["toolkit_status"], result["verdict"]) == (0, "test failed")
    assert result["reason"].startswith("the script exited with 6: terminate called")


def test_the_generic_toolkit_does_not_pass_for_torchrun(train):
    result = train("torchrun", "print('loss=0.1')", image={}, distribution="torchrun")
    assert (result["verdict"], "did not run as asked" in result["reason"]) == ("test failed", True)


def test_the_runner_works_on_python_3_6_with_no_locale(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    (programs / "python3").symlink_to(environment("python3.6", "python3.6") / "bin/python3.6")
    text = "import os, sys, time\nos.write(1, os.fsencode(sys.argv[2]) + b'\\n')\n"
    text += "def stuck(): time.sleep(600)\nstuck()"
    env = {"PATH": f"{programs}:{os.defpath}"}
    rank = Rank(tmp_path, text, env=env, hyperparameters={"q": AWKWARD["q"]}, silence_timeout=2).finish()
    assert (rank.lines[0], rank.record.packages["python"][:4], rank.last.whole) == (AWKWARD["q"], "3.6.", True)
    assert any(line.endswith("in stuck") for line in rank.lines)


def test_lines_survive_a_real_mpirun(tmp_path):
    text = "import os\nrank = os.environ['OMPI_COMM_WORLD_RANK']\n"
    text += "for n in range(20000): print(f'rank={rank} loss={n} ' + 'x' * (n % 97))"
    (tmp_path / "train.py").write_text(text)
    (tmp_path / "settings").write_text(runner.Settings(script="train.py", distribution="mpi").document())
    options = "-np 3 --host localhost:3 --allow-run-as-root --tag-output -bind-to none -mca plm isolated"
    options += " -mca oob_tcp_if_include lo"
    command = [program("mpirun"), *options.split(), sys.executable, runner.PROGRAM, runner.SETTINGS_OPTION, "settings"]
    log = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    for rank in range(3):
        lines, last = read(log.split("\n"), rank)
        assert lines == [f"rank={rank} loss={n} " + "x" * (n % 97) for n in range(20000)]
        assert (last.whole, last.record.launcher, last.record.ranks) == (True, "mpi", 3)


def test_a_shell_script_passes_under_the_generic_toolkit(train):
    text = '#!/bin/bash\n[[ $2 == "a b" ]] && echo loss=0.25'
    result = train("old-toolkit", text, image={}, script="go.sh", hyperparameters={"w": "a b"}, metrics={"loss": {}})
    assert (result["verdict"], result["readings"][0]["value"]) == ("passed", 0.25)
    assert result["packages"]["sagemaker-training"] == "4.4.10"


def test_a_script_passes_under_the_toolkits_torchrun(train):
    text = "import os\nprint('world:', os.environ['WORLD_SIZE'])"
    result = train("torchrun", text, distribution="torchrun", metrics={"world": {"min": 1}})
    assert (result["verdict"], "torch" in result["packages"]) == ("passed", True)

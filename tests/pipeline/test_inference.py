"""The inference example, with its scripts and its server really run under the printed policy."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from mlfleet.cli import site
from mlfleet.cli.up import login_variables
from mlfleet.doctor import policy
from tests.programs import ROOT

EXAMPLE = "inference_tests.yaml"
#: What is added to the example's handler, and the reason that the test must then fail with.
FAULTS = {
    "wrong": ("right = predict_fn\npredict_fn = lambda *given: (right(*given) + 1) % 10", "answers as the model does"),
    "slow": (
        "import time\nfast = predict_fn\npredict_fn = lambda *given: time.sleep(0.3) or fast(*given)",
        "latency is",
    ),
    "sick": ("def model_fn(folder):\n    raise MemoryError('too big')", "ping health check.*MemoryError: too big"),
}


@pytest.fixture
def enforced(sandbox, monkeypatch, held):
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(ROOT / "include"))
    enforcer = sandbox.aws.enforce(policy.iam_policy(policy.grants(site.load_files(), "aws"), "aws"))
    yield
    assert (enforcer.refused, sandbox.sagemaker.hosting.leftovers(), held()) == ([], [], [])


@pytest.mark.long
def test_dags_test_runs_the_needed_test_first(sandbox, enforced, airflow_home, dags, settings):
    home = airflow_home(sandbox.connections(), dags, settings)
    done = home.cli("dags", "test", "training_tests", "--conf", json.dumps({"matrix": EXAMPLE}), check=False)
    assert (done.returncode, len(sandbox.sagemaker.hosting.created)) == (0, 1), done.stdout[-6000:]


@pytest.mark.live
def test_it_passes_and_fails_for_a_wrong_a_slow_and_a_sick_server(
    sandbox, enforced, live_airflow, dags, settings, tmp_path
):
    document = yaml.safe_load((ROOT / "include" / EXAMPLE).read_text())
    good = document["tests"][1]
    for name, (code, _) in FAULTS.items():
        handler = shutil.copytree(ROOT / "include/digits", tmp_path / name) / "faulty.py"
        handler.write_text(f"{(ROOT / 'include/digits/serve.py').read_text()}\n{code}\n")
        changes = {"endpoint": good["endpoint"] | {"script": str(handler)}, "hyperparameters": {"requests": 35}}
        document["tests"].append(good | changes | {"name": name, "script": str(handler.with_name("query.py"))})
    (path := tmp_path / "matrix.json").write_text(json.dumps(document))
    with live_airflow(sandbox.connections(), dags, settings) as airflow:
        airflow.unpause("training_tests")
        command = [sys.executable, "-m", "mlfleet", "test", "--matrix", str(path)]
        login = os.environ | login_variables(airflow)
        done = subprocess.run(command, env=login, cwd=tmp_path, capture_output=True, text=True)
        tests = {test["name"]: test for test in airflow.runs("training_tests")[0].xcom("report")["tests"]}
    assert done.returncode == 1, done.stdout + done.stderr
    assert [test["verdict"] for test in tests.values()] == ["passed"] * 2 + ["test failed"] * 3, done.stdout
    assert [name for name, (_, reason) in FAULTS.items() if not re.search(reason, tests[name]["reason"])] == []
    assert ("answers" in tests["slow"]["reason"], "latency" in tests["wrong"]["reason"]) == (False, False)

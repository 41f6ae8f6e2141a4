"""``mlfleet demo`` and ``mlfleet up``, as a user runs them."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest

from mlfleet.sandbox.processes import Child, end, wait_until
from mlfleet.sandbox.workspace import Workspace

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path):
    for name in ("dags", "include"):
        shutil.copytree(ROOT / name, tmp_path / "my project" / name)
    return tmp_path / "my project"


@contextmanager
def mlfleet(folder, *arguments):
    """Run a command, and check that it leaves no process and nothing in the user's home."""
    (home := folder.parent / "home").mkdir(exist_ok=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {"HOME": str(home)}
    command = Child([sys.executable, "-m", "mlfleet", *arguments], env=env, log=folder.parent / "output", cwd=folder)
    try:
        yield command
        assert command.family() == []
        assert not (home / "airflow").exists()
    finally:
        end([command], grace=0)


def exit_code(command):
    # Asking for the family notes each descendant, so that one that is orphaned is still seen.
    wait_until(lambda: command.family() is not None and not command.running, "the command to end", 800, 0.5)
    return command.process.returncode


def wait_for_output(command, text):
    wait_until(lambda: text in command.tail() or not command.running, repr(text), 800, 0.2)
    assert command.running, command.tail()


@pytest.mark.live
@pytest.mark.long
def test_the_demo_runs_three_tests_through_a_pool_of_two(folder, machine_to_myself):
    with machine_to_myself(), mlfleet(folder, "demo") as demo:
        assert exit_code(demo) == 0, demo.tail()
    output = demo.tail(1000)
    assert "in the queue of ml.m5.large-training" in output
    assert "2 passed, 1 failed (1 in quarantine)" in output
    page = Path(re.search("^Report: (.*)", output, re.MULTILINE)[1])
    assert "The run passed" in page.read_text()
    suites = ElementTree.parse(page.with_name("junit.xml"))
    accuracy = [float(found.get("value")) for found in suites.iterfind(".//*[@name='metric.accuracy']")]
    assert min(accuracy[:2]) > 0.9
    assert accuracy[2] < 0.5, "the shards were not in class order before the shuffle"


def test_slurm_gets_its_dags_although_the_project_has_deleted_them(folder):
    (folder / "dags/slurm_resume.py").unlink()
    (folder / "dags/slurm_suspend.py").write_text("mine")
    workspace = Workspace(folder, "demo")
    workspace.folder.mkdir()
    workspace.use_dags(["slurm_resume.py", "slurm_suspend.py"], without=["slurm_sync.py"])
    found = {file.name: file.read_text() for file in workspace.dags.iterdir()}
    assert found["slurm_resume.py"] == (ROOT / "dags/slurm_resume.py").read_text()
    assert (found["slurm_suspend.py"], "slurm_sync.py" in found, "training_tests.py" in found) == ("mine", False, True)
    assert (folder / ".sandbox/.gitignore").read_text() == "*\n"


def test_the_demo_refuses_a_wrong_matrix_before_it_starts_airflow(folder):
    matrix = folder / "include" / "training_tests.yaml"
    matrix.write_text(matrix.read_text().replace("quarantine:", "quarantene:"))
    with mlfleet(folder, "demo") as demo:
        assert exit_code(demo) == 1
    assert demo.tail(1) == f"mlfleet demo: {matrix}: tests[2]: unknown key 'quarantene'; did you mean 'quarantine'?"
    assert not (folder / ".sandbox" / "demo" / "airflow").exists()


@pytest.mark.long
def test_ctrl_c_while_airflow_is_starting_leaves_nothing(folder):
    with mlfleet(folder, "demo") as demo:
        wait_for_output(demo, "Starting a scheduler")
        wait_until(lambda: len(demo.family()) > 1, "a child process", 300)
        demo.process.send_signal(signal.SIGINT)
        assert exit_code(demo) == 130
    assert "Traceback" not in demo.tail()


@pytest.mark.live
@pytest.mark.long
def test_up_gives_a_login_and_an_environment_for_the_test_commands(folder, machine_to_myself):
    with machine_to_myself(), mlfleet(folder, "up", "--port", "0") as up:
        wait_for_output(up, "Ctrl-C ends everything")
        url, user, password = re.search(r"Airflow +(\S+)\s+Login +(\S+)\s+Password +(\S+)", up.tail()).groups()
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
            token = http.post("/auth/token", json={"username": user, "password": password}).json()["access_token"]
            dags = http.get("/api/v2/dags", headers={"Authorization": f"Bearer {token}"}).json()["dags"]
        assert {"training_tests", "train_once", "reshard_once"} <= {
            dag["dag_id"] for dag in dags if not dag["is_paused"]
        }

        lines = "source .sandbox/env && airflow tasks test reshard_once reshard && airflow tasks test train_once train"
        shell = {"PATH": os.defpath, "HOME": str(folder.parent / "home"), "AWS_PROFILE": "mine"}
        done = subprocess.run(["bash", "-c", lines], cwd=folder, env=shell, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "read 10 shards" in done.stdout
        assert "is Completed" in done.stdout

        lines = (
            "source .sandbox/env && airflow connections add mine --conn-uri http://me:from-the-shell@127.0.0.1:9 && "
            "airflow variables set mine 17 && airflow connections get aistore_default --output json"
        )
        with httpx.Client(base_url=f"{url}/api/v2", trust_env=False, timeout=120) as http:
            http.headers["Authorization"] = f"Bearer {token}"
            saved = {"connection_id": "aistore_default", "conn_type": "http", "login": "from-the-ui"}
            http.patch("/connections/aistore_default", json=saved).raise_for_status()
            shown = subprocess.check_output(["bash", "-c", lines], cwd=folder, env=shell, text=True, timeout=600)
            assert "from-the-ui" in shown
            assert http.get("/connections/mine").json()["login"] == "me"
            assert http.get("/variables/mine").json()["value"] == "17"

        assert len(up.family()) > 4
        up.process.terminate()
        assert exit_code(up) == 128 + signal.SIGTERM
    assert not (folder / ".sandbox" / "env").exists()

"""The ways to get mlfleet into an Airflow. Packages come from the cache that ``make install`` filled."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlfleet.cli import main
from mlfleet.sandbox.environment import offline
from tests.programs import ROOT, program

UV = Path(sys.executable).parent / "uv"
NAME = "airflow-provider-mlfleet"


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=offline(os.environ) | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def install(folder, *requirements):
    run(UV, "venv", "--python", sys.executable, "venv", cwd=folder)
    pinned = ("--offline", "--constraint", ROOT / "requirements.txt")
    run(UV, "pip", "install", "--python", "venv/bin/python", *pinned, *requirements, cwd=folder)
    return folder / "venv/bin"


def files_of(root):
    found = (file for folder in ("dags", "include") for file in (root / folder).rglob("*"))
    return {file.relative_to(root): file.read_bytes() for file in found if file.is_file() and file.suffix != ".pyc"}


def test_init_writes_the_project_and_overwrites_nothing(tmp_path, capsys):
    (mine := tmp_path / "include/training_tests.yaml").parent.mkdir()
    mine.write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert files_of(tmp_path) == files_of(ROOT) | {mine.relative_to(tmp_path): b"mine"}
    assert f"kept  {mine}" in capsys.readouterr().out


def test_init_can_write_just_a_suite(tmp_path):
    assert main(["init", "--suite", str(tmp_path)]) == 0
    assert len([file for file in tmp_path.rglob("*") if file.is_file()]) == 5
    assert ".sandbox/" in (tmp_path / ".gitignore").read_text().splitlines()


def test_init_names_a_folder_that_it_cannot_write(tmp_path, capsys):
    (tmp_path / "dags").write_text("a file")
    assert main(["init", str(tmp_path)]) == 1
    assert f"Cannot write {tmp_path / 'dags'}" in capsys.readouterr().err


@pytest.mark.live
@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_install_outside_the_checkout_gives_init_and_the_demo(source, tmp_path, machine_to_myself):
    if source == "wheel":
        run(UV, "build", "--offline", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        program("git")
        url = f"git+{ROOT.as_uri()}"
    programs = install(tmp_path, f"{NAME}[all] @ {url}")
    run(programs / "mlfleet", "init", "project", cwd=tmp_path)
    assert files_of(tmp_path / "project").keys() == files_of(ROOT).keys()
    # One runs in the new project, and the other where there is none.
    with machine_to_myself():
        shown = run(programs / "mlfleet", "demo", cwd=tmp_path / "project" if source == "wheel" else tmp_path)
    assert "passed" in Path(re.search(r"Report: (.+)", shown)[1]).read_text()


@pytest.mark.long
def test_the_plugins_folder_works_in_an_airflow_that_has_no_mlfleet(tmp_path, airflow_home):
    from mlfleet.sandbox.world import Sandbox

    programs = install(tmp_path, "apache-airflow", "apache-airflow-providers-amazon[aiobotocore]")
    with Sandbox(ROOT / "include", fleets=False) as sandbox:
        home = airflow_home(sandbox.connections())
        shutil.copytree(ROOT / "plugins", home.folder / "plugins")
        plugins = run(programs / "airflow", "plugins", "--output", "json", cwd=tmp_path, env=home.env)
        run(programs / "airflow", "tasks", "test", "train_once", "train", cwd=tmp_path, env=home.env)
        assert sandbox.sagemaker.states() == ["Completed"]
    assert plugins.count('"name": "mlfleet"') == 1


@pytest.mark.long
def test_the_documented_fixture_runs_a_users_dag(tmp_path):
    assert main(["init", str(tmp_path)]) == 0
    example = re.search(r"```python\n(def test_.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    (tmp_path / "test_dags.py").write_text(example)
    assert "1 passed" in run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path)

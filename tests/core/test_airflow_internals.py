"""What mlfleet relies on in the installed Airflow."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import airflow
import pytest
import structlog
from airflow.executors.local_executor import LocalExecutor
from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.sdk.crypto import get_fernet
from airflow.sdk.execution_time import task_runner
from airflow.utils.state import TaskInstanceState
from cryptography.fernet import Fernet

import mlfleet
from mlfleet.core.airflow import internals
from mlfleet.core.airflow.internals import FACTS, GOAL_ARGUMENT
from mlfleet.core.errors import WorkFailed
from mlfleet.doctor.airflow_setup import check_airflow
from mlfleet.doctor.findings import Level
from mlfleet.ui.plugin import SchedulerStart

PUBLIC = (
    "airflow.sdk",
    "airflow.sdk.exceptions",
    "airflow.sdk.observability",
    "airflow.sdk.plugins_manager",
    "airflow.triggers.base",
    "airflow.listeners",
)
#: These run in the API server or in a command, and read Airflow's database.
SERVER_SIDE = ("ui", "doctor", "sandbox")


def test_every_fact_holds():
    assert internals.broken_facts() == []
    assert check_airflow().level is Level.OK


@pytest.mark.parametrize("change", [{"evidence": ("def renamed(",)}, {"file": "moved.py"}])
def test_doctor_names_a_fact_that_does_not(monkeypatch, change):
    monkeypatch.setattr(internals, "FACTS", (FACTS[0]._replace(**change), *FACTS[1:]))
    finding = check_airflow()
    assert finding.level is Level.WARNING
    assert f"hold that {FACTS[0].statement}. " in finding.message


def test_no_other_module_of_a_task_imports_airflows_internals():
    package = Path(mlfleet.__file__).parent
    found = {
        (str(file.relative_to(package)), node.module)
        for file in package.rglob("*.py")
        if file.relative_to(package).parts[0] not in SERVER_SIDE and "from airflow" in (text := file.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("airflow.")
    }
    private = {file for file, module in found if module not in PUBLIC and not module.startswith("airflow.providers.")}
    assert private == {"core/airflow/internals.py"}


@pytest.fixture
def guarded_executor(monkeypatch):
    """Airflow's own LocalExecutor with no processes behind it. The drill ``resume_race`` has the real thing."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(LocalExecutor, "_process_workloads", lambda self, workloads: None)
    for name in ("change_state", "has_task"):
        monkeypatch.setattr(LocalExecutor, name, getattr(LocalExecutor, name))
    internals.guard_resumes.__wrapped__()
    return LocalExecutor()


@pytest.mark.parametrize(("arguments", "guarded"), [({GOAL_ARGUMENT: ""}, True), ({"event": 1}, False), (None, False)])
def test_the_executor_has_a_resumed_task_of_ours_until_its_last_worker_exits(guarded_executor, arguments, guarded):
    ti = SimpleNamespace(id="id", key=TaskInstanceKey("dag", "task", "run", 1), next_kwargs=arguments)
    for _ in range(2):
        guarded_executor._process_workloads([ti])
    guarded_executor.change_state(ti.key, TaskInstanceState.SUCCESS)
    assert guarded_executor.has_task(ti) is guarded
    guarded_executor.change_state(ti.key, TaskInstanceState.FAILED)
    assert not guarded_executor.has_task(ti)
    assert guarded_executor.get_event_buffer() == {ti.key: ("failed", None)}
    assert internals.resumes_safely()


@pytest.mark.parametrize(
    ("version", "setting", "patched"),
    [(airflow.__version__, "", True), (airflow.__version__, "false", False), ("3.99.0", "true", False)],
)
def test_the_executor_is_patched_only_on_a_tested_airflow_and_can_be_spared(monkeypatch, version, setting, patched):
    settings = {"AIRFLOW__CORE__EXECUTOR": "LocalExecutor", "AIRFLOW__MLFLEET__GUARD_RESUMES": setting}
    monkeypatch.setattr(os, "environ", os.environ | settings)
    monkeypatch.setattr(airflow, "__version__", version)
    monkeypatch.setattr(internals, "guard_resumes", internals.guard_resumes.__wrapped__)
    monkeypatch.setattr("mlfleet.core.registry.systems.preload", lambda: None)
    monkeypatch.setitem(sys.modules, "airflow.jobs.scheduler_job_runner", SimpleNamespace())
    before = {name: getattr(LocalExecutor, name) for name in ("_process_workloads", "change_state", "has_task")}
    for name, method in before.items():
        monkeypatch.setattr(LocalExecutor, name, method)
    SchedulerStart().on_starting(None)
    assert {getattr(LocalExecutor, name) is not method for name, method in before.items()} == {patched}
    assert internals.resumes_safely() is patched


@pytest.mark.parametrize(
    ("executor", "safe"),
    [("CeleryExecutor", True), ("LocalExecutor", False), ("KubernetesExecutor", False), ("CeleryExecutor,x.Y", False)],
)
def test_without_the_guard_only_celery_resumes_safely(monkeypatch, executor, safe):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executor)
    assert internals.resumes_safely() is safe


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "executor", "preloads"),
    [
        ("scheduler", "LocalExecutor", True),
        ("scheduler", "CeleryExecutor", False),
        ("triggerer", "LocalExecutor", False),
    ],
)
def test_only_a_scheduler_that_forks_tasks_loads_their_modules_and_needs_no_google_for_it(command, executor, preloads):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(('googleapiclient', 'google.auth'))); "
        f"import airflow.cli.commands.{command}_command, airflow.jobs.job; airflow.jobs.job.Job(); "
        "print(*(name in sys.modules for name in ('mlfleet.testjobs.run.operators', 'mlfleet.core.aws.client')))"
    )
    env = os.environ | {"AIRFLOW__CORE__EXECUTOR": executor}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-2:] == [str(preloads)] * 2, done.stdout + done.stderr


@pytest.mark.parametrize("expected", [True, False])
def test_only_an_expected_failure_is_logged_without_its_stack(expected):
    error = WorkFailed("100% of the job failed")
    with structlog.testing.capture_logs() as lines:
        log = structlog.get_logger().bind()
        internals.log_without_stack(error)
        try:
            raise error if expected else KeyError("bug")
        except Exception as raised:
            ti = SimpleNamespace(task=None, stats_tags={}, rendered_map_index=None)
            task_runner._handle_handler_failure(ti, raised, log, {})
    assert (lines[0]["event"] == str(error), "exc_info" in lines[0]) == (expected, not expected)


def test_a_deferred_goal_is_encrypted_with_airflows_key(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", Fernet.generate_key().decode())
    monkeypatch.setattr(internals, "get_fernet", get_fernet.__wrapped__)
    sealed = internals.encrypt("hunter2")
    assert ("hunter2" in sealed, internals.decrypt(sealed)) == (False, "hunter2")

import json
import os
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest

from mlfleet.cli import main
from mlfleet.core.registry import systems
from mlfleet.doctor import findings
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.world import Sandbox
from tests.programs import ROOT
from tests.ui.database import airflow_tables

# The sandbox takes seconds to start, so one worker starts it.
pytestmark = pytest.mark.xdist_group("doctor")


@pytest.fixture(autouse=True)
def no_credentials_of_the_machine(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")


@pytest.fixture(scope="module")
def world():
    with Sandbox(ROOT / "include", run_scripts=False) as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(world, connect):
    connect(world.connections())
    yield world
    world.dsort.faults.clear()


@pytest.fixture(scope="module")
def tables():
    with airflow_tables() as database:
        yield database


@pytest.fixture
def database(tables):
    yield tables
    tables.empty("dag", "connection")


@pytest.fixture
def include(tmp_path):
    return shutil.copytree(ROOT / "include", tmp_path / "include")


@pytest.fixture
def doctor(include, database, capsys):
    """Run the command, and return its exit code and its findings by level."""

    def run(*arguments):
        with patch.dict(os.environ):
            code = main(["doctor", "--include", str(include), *arguments])
        return code, by_level(capsys.readouterr().out)

    return run


def by_level(output):
    found = dict.fromkeys(findings.Level, "")
    for line in output.replace("\n" + " " * 11, " ").splitlines():
        if line.startswith("  "):
            level, text = line.split(maxsplit=1)
            found[level] += text + "\n"
    return found


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def keep_only(monkeypatch, *conn_ids):
    for name in [name for name in os.environ if name.startswith("AIRFLOW_CONN_")]:
        if name.removeprefix("AIRFLOW_CONN_").lower() not in conn_ids:
            monkeypatch.delenv(name)


def test_the_shipped_files_pass_against_the_sandbox_which_is_only_read(sandbox, doctor, include):
    others = (sandbox.dsort, sandbox.slurm, sandbox.compute, sandbox.jenkins)
    for stand_in in (sandbox.aws, *others):
        stand_in.faults.calls.clear()
    code, found = doctor()
    assert (code, found["problem"], found["warning"], found["skipped"]) == (0, "", "", "")
    for path in (*include.rglob("*.yaml"), *include.rglob("*.py")):
        assert f"{path.relative_to(include)}: " in found["ok"]
    for conn_id in sandbox.connections():
        assert f"({conn_id})" in found["ok"]
    verbs = ("Get", "Head", "List", "Describe", "Search")
    assert all(call.operation.partition(".")[2].startswith(verbs) for call in sandbox.aws.faults.calls)
    calls = [call for stand_in in others for call in stand_in.faults.calls]
    assert {call.method for call in calls if not call.target.endswith("/token")} == {"GET"}


@pytest.mark.parametrize(
    ("file", "old", "new", "advice"),
    [
        ("training_tests.yaml", "pool_bucket:", "pool_buckit:", "did you mean 'pool_bucket'"),
        ("training_tests.yaml", "digits/train.py", "digits/trian.py", "there is no file"),
        ("janitor.yaml", "keep_finished_days: 30", "keep_finished_days: 0", "pools[0].keep_finished_days"),
        ("dsort/shuffle.yaml", "kind: shuffle", "kind: shufle", "algorithm.kind"),
        ("training/digits.yaml", "Path: digits", "Path: letters", "S3Upload[0].Path"),
        ("training/digits.yaml", "Tar: true", "Tar: false", "is a folder; set Tar to true"),
        ("slurm/config.yaml", "project: demo-project\n", "", "project: this is required"),
        ("jenkins/pools.yaml", "labels: [windows]", "labels: [windows", "line"),
    ],
)
def test_a_mistake_in_a_file_is_a_problem_that_names_its_place(doctor, include, file, old, new, advice):
    edit(include / file, old, new)
    code, found = doctor("--files-only")
    assert code == 1
    assert advice in next(line for line in found["problem"].splitlines() if line.startswith(f"{file}: "))


def test_other_files_only_warn_and_an_unset_deployment_does_not(doctor, include, monkeypatch):
    monkeypatch.delenv("AIRFLOW__MLFLEET__DEPLOYMENT")
    (include / "notes.yaml").write_text("a: [")
    (include / "digits" / "helper.py").write_text("\ndef broken(:")
    (include / "jenkins" / "up").symlink_to(include)
    code, found = doctor("--files-only")
    assert code == 0
    assert [line.partition(": ")[0] for line in found["warning"].splitlines()] == [
        "notes.yaml",
        "digits/helper.py",
    ]


def test_a_missing_folder_and_a_bad_setting_are_problems(doctor, include, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MLFLEET__RATE_LIMITS", "fast")
    shutil.rmtree(include)
    code, found = doctor("--files-only")
    assert code == 1
    assert "mlfleet init" in found["problem"]
    assert "cannot read 'fast'" in found["problem"]


def test_files_only_checks_the_include_folder_that_the_other_commands_use(include, monkeypatch, capsys):
    edit(include / "training_tests.yaml", "quarantine:", "quarantene:")
    monkeypatch.chdir(include.parent)
    monkeypatch.delenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", raising=False)
    with patch.dict(os.environ):
        assert main(["doctor", "--files-only"]) == 1
    assert "did you mean 'quarantine'" in capsys.readouterr().out


def test_each_owners_connection_is_checked(sandbox, doctor, include, connect):
    owners = "owners: {vision: {notify: gone}, data: {notify: empty}, ml-platform: {notify: chat}}\n"
    edit(include / "training_tests.yaml", "reshard:\n", owners + "reshard:\n")
    chat = {"conn_type": "apprise", "extra": {"config": {"path": "json://127.0.0.1:9/hook"}}}
    connect({"chat": chat, "empty": {"conn_type": "apprise"}})
    code, found = doctor()
    assert code == 1
    assert "Messages to vision: There is no connection 'gone'" in found["problem"]
    assert "Messages to data: The connection 'empty' holds no address" in found["problem"]
    assert "Messages to ml-platform: They go by JSON" in found["ok"]


def test_the_sandboxs_spot_nodeset_makes_spot_vms(world):
    def is_spot(name):
        template = world.compute.find(f"projects/demo-project/global/instanceTemplates/{name}")
        return template["properties"]["scheduling"]["preemptible"]

    assert (is_spot("demo-spot"), is_spot("demo-cpu")) == (True, False)


def test_files_that_disagree_with_the_services_are_all_found_in_one_run(sandbox, doctor, include):
    edit(include / "training_tests.yaml", "s3://mlfleet-artifacts", "s3://mistyped")
    edit(include / "training_tests.yaml", "instances: 1", "instances: 3\n  fallback_instance_types: [ml.c5.xlarge]")
    edit(include / "janitor.yaml", "aistore_conn_id: aistore_default", "aistore_conn_id: aistore_west")
    edit(include / "janitor.yaml", "bucket: mlfleet-pool", "bucket: mlfleet-data")
    edit(include / "slurm/config.yaml", "node_count_dynamic_max: 20", "node_count_dynamic_max: 24")
    edit(include / "slurm/config.yaml", "demo-spot", "demo-spit")
    edit(include / "jenkins/pools.yaml", "gpu-agent", "gpu-agnet")
    code, found = doctor()
    assert code == 1
    for advice in (
        "artifacts: there is no bucket 'mistyped'",
        "mlfleet pool set-limit ml.m5.large 3 --bucket mlfleet-pool",
        "There is no pool ml.c5.xlarge-training",
        "no connection 'aistore_west'",
        "Slurm does not know demo-cpu-[20-23]",
        "nodeset.spot.instance_template",
        "pools.gpu.launch_template",
    ):
        assert advice in found["problem"]
    assert "s3://mlfleet-pool: Neither the janitor" in found["warning"]


def test_broken_connections_are_problems_that_keep_their_secrets(sandbox, doctor, connect, monkeypatch):
    wrong = {
        name: sandbox.connections()[name] | {"password": "hunter2"} for name in ("slurm_default", "jenkins_default")
    }
    connect(wrong)
    monkeypatch.setenv("AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT", '{"password": "hunter2",')
    sandbox.dsort.faults.inject(Fault.DROP, times=float("inf"))
    code, found = doctor()
    assert code == 1
    assert [line.partition(" (")[0] for line in found["problem"].splitlines()] == [
        "AIStore",
        "Jenkins",
        "Slurm",
        "Compute Engine",
    ]
    assert "AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT" in found["problem"]
    assert "hunter2" not in str(found)


def test_a_silent_service_is_given_up_on(sandbox, doctor, include, monkeypatch):
    keep_only(monkeypatch, "aistore_default")
    sandbox.dsort.faults.delay(1)
    code, found = doctor("--timeout", "0.2")
    assert code == 1
    assert "AIStore (aistore_default): No answer within 0.2 s" in found["problem"]


def test_a_system_with_no_connection_is_a_problem_only_once_its_dag_runs(sandbox, doctor, database, monkeypatch):
    keep_only(monkeypatch, "aistore_default")
    database.insert("dag", dag_id="slurm_sync", is_paused=1)
    code, found = doctor()
    assert (code, found["problem"]) == (0, "")
    assert all(system in found["skipped"] for system in ("SageMaker", "Slurm", "Compute Engine", "Jenkins", "EC2"))
    database.insert("dag", dag_id="jenkins_autoscale", is_paused=0)
    code, found = doctor()
    assert code == 1
    assert found["problem"].endswith("Add it under Admin > Connections, or pause jenkins_autoscale\n")


def test_the_machines_own_credentials_stand_in_for_aws_default(sandbox, doctor, monkeypatch):
    keep_only(monkeypatch)
    for name, value in sandbox.environment().items():
        monkeypatch.setenv(name, value)
    assert "SageMaker (aws_default)" in doctor()[1]["ok"]


def test_a_cluster_is_read_from_its_bucket_and_a_key_that_is_not_acted_on_is_named(sandbox, doctor, include):
    edit(
        path := include / "slurm/config.yaml",
        "    enable_placement:",
        "    enable_maintenance_reservation: true\n    enable_placement:",
    )
    sandbox.compute.objects["toolkit/demo-files/config.yaml"] = path.read_bytes()
    path.write_text("bucket_path: gs://toolkit/demo-files")
    code, found = doctor()
    assert (code, "nodeset.gpu.enable_maintenance_reservation: mlfleet does not" in found["ok"]) == (0, True), found


def test_half_of_slurm_is_a_problem(sandbox, doctor, monkeypatch):
    keep_only(monkeypatch, "slurm_default")
    code, found = doctor()
    assert code == 1
    assert found["problem"].startswith("Compute Engine (google_cloud_default): There is no connection")


def test_a_file_that_a_running_dag_reads_must_exist(doctor, database, include):
    (include / "janitor.yaml").unlink()
    database.insert("dag", dag_id="fleet_janitor", is_paused=0)
    code, found = doctor()
    assert code == 1
    assert found["problem"].startswith("janitor.yaml: There is no such file")


def test_a_system_whose_extra_is_absent_is_skipped(sandbox, doctor, monkeypatch):
    monkeypatch.setattr(systems, "find_spec", lambda module: None)
    code, found = doctor()
    assert (code, found["problem"]) == (0, "")
    assert "airflow-provider-mlfleet[slurm]" in found["skipped"]
    assert "AIStore" in found["ok"]


@pytest.mark.long
def test_the_plain_command_finds_a_connection_in_the_database(world, database, include):
    fields = world.connections()["slurm_default"]
    database.insert("connection", id=1, conn_id="slurm_default", **fields | {"extra": json.dumps(fields["extra"])})
    shutil.rmtree(include)
    include.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "mlfleet", "doctor", "--include", include], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Slurm (slurm_default): Slurm 2" in by_level(done.stdout)["ok"]


def test_it_does_not_create_a_database(include, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", f"sqlite:///{tmp_path}/absent.db")
    with patch.dict(os.environ):
        assert main(["doctor", "--include", str(include)]) == 0
    warnings = by_level(capsys.readouterr().out)["warning"]
    assert "airflow db migrate" in warnings
    assert "No system is connected" in warnings
    assert not (tmp_path / "absent.db").exists()


@pytest.mark.parametrize("name", ["nightly.yaml", "teams/vision/matrix.yml", "training/matrix.yaml"])
def test_every_matrix_is_checked_wherever_it_is(doctor, include, name):
    (include / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(include / "training_tests.yaml", include / name)
    assert f"{name}: Tests: " in doctor("--files-only")[1]["ok"]
    (include / name).write_text("tests: [{name: smoke, imaeg: mine}]")
    code, found = doctor("--files-only")
    assert (code, found["problem"].partition(": ")[0]) == (1, name)

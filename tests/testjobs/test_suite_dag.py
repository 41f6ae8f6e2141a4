"""The shipped DAG file, parsed beside all sorts of matrices."""

import json
import os
import socket
import tracemalloc

import pytest
from airflow.dag_processing.dagbag import DagBag

from mlfleet.core.errors import WrongRequest
from mlfleet.testjobs import suite_dag
from mlfleet.testjobs.matrix.catalogue import scheduled_matrices
from mlfleet.testjobs.matrix.model import load_matrix
from tests.programs import ROOT
from tests.testjobs.samples import matrix


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("parsing reached for a service"))

    def parse(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        bag = DagBag(ROOT / "dags" / "training_tests.py")
        assert not bag.import_errors
        asked = [bag.dags.pop(f"training_tests_{name}") for name in ("compare", "bisect")]
        assert [(cron(dag), dag.is_paused_upon_creation) for dag in asked] == [(None, False)] * 2
        return bag.dags

    return parse


def cron(dag):
    return getattr(dag.timetable, "expression", None)


@pytest.mark.parametrize(
    ("key", "schedule"), [({}, "0 2 * * *"), ({"schedule": None}, None), ({"schedule": "30 4 * * 1"}, "30 4 * * 1")]
)
def test_the_matrix_says_when_its_dag_runs(parse, key, schedule):
    (dag,) = parse({"training_tests.yaml": matrix(**key), "manual.yaml": matrix()}).values()
    assert (dag.dag_id, cron(dag), dag.max_active_runs >= 1000) == ("training_tests", schedule, True)
    assert set(dag.task_ids) == {"plan", "reshard", "test.train", "report", "notify", "supersede"}


def test_each_scheduled_matrix_gets_a_dag_and_a_broken_one_harms_no_other(parse):
    nightly = matrix(schedule="0 3 * * *")
    dags = parse(
        {
            "training_tests.yaml": matrix(),
            "vision.yaml": nightly,
            "vision.json": nightly,
            "équipe/vision.yaml": nightly,
            "wrong.yaml": matrix(schedule="nightly"),
            "typo.yaml": nightly | {"artefacts": "x"},
            "cut.yaml": "schedule: '0 3 * * *'\ntests: [",
            "unscheduled.yaml": "tests: [",
        }
    )
    by_file = {dag.params["matrix"]: dag for dag in dags.values()}
    assert (len(dags), by_file["vision.yaml"].dag_id) == (7, "training_tests.vision")
    assert {cron(by_file[name]) for name in ("vision.json", "équipe/vision.yaml", "typo.yaml")} == {"0 3 * * *"}
    broken = {name: dag for name, dag in by_file.items() if "broken matrix" in dag.tags}
    assert sorted(broken) == ["cut.yaml", "typo.yaml", "wrong.yaml"]
    assert all(cron(dag) and name in dag.description and name in dag.doc_md for name, dag in broken.items())
    assert "schedule: give five cron fields" in broken["wrong.yaml"].description


def test_a_matrix_with_links_to_it_runs_once_a_night(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2/vision.yaml").write_text(json.dumps(matrix(schedule="0 3 * * *")))
    (tmp_path / "current").symlink_to("v2")
    (tmp_path / "alias.yaml").symlink_to("v2/vision.yaml")
    assert list(scheduled_matrices(tmp_path, besides="a.yaml")) == ["v2/vision.yaml"]


def test_a_scheduled_matrix_in_utf_16_keeps_its_night_when_it_breaks(tmp_path):
    (tmp_path / "cut.yaml").write_text("schedule: '0 3 * * *'\ntests: [", encoding="utf-16")
    assert list(scheduled_matrices(tmp_path, besides="a.yaml")) == ["cut.yaml"]


@pytest.mark.timeout(20)
def test_data_beside_the_matrices_is_not_read_whole(tmp_path):
    with (tmp_path / "rows.json").open("wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    try:
        assert scheduled_matrices(tmp_path, besides="a.yaml") == {}
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    os.mkfifo(tmp_path / "pipe.json")
    assert scheduled_matrices(tmp_path, besides="a.yaml") == {}


@pytest.mark.parametrize(
    "schedule", ["nightly", "0 2 * *", "* * * * * *", "0 0 30 2 *", "61 2 * * *", "@once", 2, True]
)
def test_a_wrong_schedule_is_refused(schedule):
    with pytest.raises(WrongRequest, match="schedule: "):
        load_matrix(matrix(schedule=schedule))


def test_a_dag_of_ones_own_takes_an_account_and_airflows_options(parse):
    parse({"mine.yaml": matrix(), "other.yaml": matrix(schedule="@daily")})
    dag = suite_dag("mine", "mine.yaml", aws_conn_id="lab", tags=["vision"], default_args={"retries": 5})
    train = dag.get_task("test.train")
    assert (cron(dag), train.aws_conn_id, train.retries, train.deferrable) == (None, "lab", 5, True)
    assert {"mlfleet", "vision"} <= dag.tags

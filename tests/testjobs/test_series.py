"""Which earlier runs a test is compared with: its definition, history from before an upgrade, and deleted records."""

import json
import re
from datetime import timedelta

import pytest

from mlfleet import cli
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.matrix.model import load_matrix
from tests.testjobs.samples import NOON, matrix
from tests.testjobs.test_history import SPEED, STEADY, night, one

BIG, SMALL = (one(hyperparameters={"batch": size}) for size in (256, 32))
WRITTEN = {"hyperparameters": {"batch": 256, "tag": "${tag}"}, "environment": {"A": 1}, "image": "i:${tag}"}


@pytest.fixture
def command(aws, tmp_path, monkeypatch, capsys):
    """``mlfleet history``, with ``tmp_path`` as its include folder."""
    for name, value in (aws.environment() | {"AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)

    def command(*words, code=0):
        capsys.readouterr()
        assert cli.main(["history", *words]) == code
        return capsys.readouterr()

    return command


def read():
    return run_sync(History(Aws(), "s3://artifacts/runs").read())


def definition(variables=None, **changes):
    return load_matrix(one(**WRITTEN | changes), variables)[0].tests[0].definition


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"hyperparameters": {"batch": 32, "tag": "${tag}"}}, ["hyperparameters"]),
        ({"environment": {"A": 1, "B": 2}, "channels": {"train": "s3://data/other"}}, ["environment", "channels"]),
        ({"hyperparameters": {"tag": "${tag}", "batch": "256"}, "environment": {"A": "1"}}, []),
        ({"variables": {"tag": "b"}, "image": "other", "script": "digits/train.py", "timeout": 5}, []),
    ],
)
def test_a_definition_is_what_the_matrix_says_of_the_jobs_inputs(changes, parts):
    before, after = definition(), definition(**changes)
    assert [part for part in before if before[part] != after[part]] == parts


SERVED = {"image": "serve", "instance_type": "ml.m5.large"}


@pytest.mark.parametrize(
    ("plain", "respelled"),
    [
        ({"needs": "train"}, {"needs": ["train"]}),
        ({"needs": "train"}, {"needs": " train "}),
        ({"needs": "7"}, {"needs": 7}),
        ({"needs": "${base}"}, {"needs": ["${base}"]}),
        ({}, {"hyperparameters": {"tag": None}}),
        ({"endpoint": SERVED | {"environment": {"A": "1"}}}, {"endpoint": SERVED | {"environment": {"A": 1}}}),
    ],
)
def test_another_spelling_of_a_test_keeps_its_history_and_its_arguments(plain, respelled):
    def load(fields):
        defaults = matrix()["defaults"] | {"hyperparameters": {"tag": "${tag}"}, "script": "digits/train.py"}
        tests = {"name": "train"}, {"name": "7"}, {"name": "one"} | fields
        return load_matrix(matrix(*tests, defaults=defaults, variables={"tag": "1.10", "base": "train"}))[0].tests[-1]

    assert load(respelled) == load(plain)


def test_the_digests_of_a_definition_stay_those_in_stored_histories():
    endpoint = SERVED | {"environment": {"A": "1", "B": "${tag}", "C": None}}
    test = {"name": "one", "needs": "train", "endpoint": endpoint, "channels": {"extra": None}} | WRITTEN
    defaults = matrix()["defaults"] | {"channels": {"extra": "s3://data/${tag}"}}
    loaded, _ = load_matrix(matrix({"name": "train"}, test, defaults=defaults, variables={"tag": "a"}))
    assert loaded.tests[1].definition == {
        "channels": "6eef24d9",
        "endpoint": "e1d88b8f",
        "environment": "c73dd9fc",
        "hyperparameters": "9d3c4191",
        "needs": "80d5b9c7",
    }


@pytest.mark.long
def test_stored_history_goes_to_the_first_definition_and_another_has_its_own_series(suite, command, tmp_path):
    suite.seed(STEADY)
    assert night(suite, 100, document=BIG)["notes"] == []
    big_run = suite.run_id
    new = night(suite, 50, document=SMALL)
    assert new["verdict"] == "passed"
    assert new["notes"][-1].startswith(f"A new series: the last run of this name, {big_run}")
    assert new["notes"][-1].endswith("had other values for hyperparameters")

    drop = night(suite, 50, 50, 50, document=BIG)
    cause, own_series, last_good = drop["notes"]
    assert (drop["verdict"], cause[:14], own_series[:19]) == ("regressed", "Cause: unknown", "A series of its own")
    assert last_good.startswith(f"Last good run: {big_run}")
    summarised = read().series
    suite.s3.delete_object(Bucket="artifacts", Key="runs/history/summary-1.json")
    for series in (summarised, read().series):
        assert sorted(each.trend("speed", {}).good for each in series.values()) == [[50], [*STEADY, 100]]

    (tmp_path / "training_tests.yaml").write_text(json.dumps(BIG))
    assert len(set(re.findall(r"definition (\w+)", command().out))) == 2
    assert command("accept", "one").out.endswith("the baseline of speed is now 50\n")
    (tmp_path / "training_tests.yaml").write_text(json.dumps(one()))
    assert "has not run as its matrix now defines it" in command("accept", "one", code=1).err


@pytest.mark.parametrize(("kept", "good"), [(slice(0), []), (slice(2), [[100, 101]]), (slice(1, None), [STEADY])])
def test_a_deleted_record_leaves_the_baseline(suite, kept, good):
    suite.seed([*STEADY, 101])
    run_sync(History(Aws(), "s3://artifacts/runs").summarise())
    newest_first = suite.keys("runs/history/runs/")
    for key in set(newest_first) - set(newest_first[kept]):
        suite.s3.delete_object(Bucket="artifacts", Key=key)
    assert [each.trend("speed", {}).good for each in read().series.values()] == good


def test_a_record_of_twenty_megabytes_is_read(suite):
    suite.seed([100], reason="x" * (20 << 20))
    past = read()
    assert (past.skipped, len(past.series)) == ([], 1)


def test_accept_finds_all_the_cells_of_another_matrixs_test(suite, command, tmp_path):
    other = matrix({"name": "matmul", "axes": {"size": [1, 2]}, "metrics": SPEED})
    (tmp_path / "training_tests.yaml").write_text(json.dumps(matrix(artifacts="s3://artifacts/elsewhere")))
    (tmp_path / "other.json").write_text(json.dumps(other))
    suite.seed(STEADY, name="matmul-1")
    suite.seed([50] * 5, name="matmul-2")
    lines = [line.split() for line in command("accept", "matmul").out.splitlines()]
    assert [(words[0], words[-1]) for words in lines] == [("matmul-1", "100"), ("matmul-2", "50")]
    (tmp_path / "third.json").write_text(json.dumps(other))
    assert "other.json and third.json each have a test 'matmul'; choose one" in command("accept", "matmul", code=1).err


@pytest.mark.long
def test_a_test_of_a_large_suite_reads_only_its_own_part_of_the_history(suite, aws, monkeypatch):
    def store(run_id, day, speed):
        shared = {"instance_type": "ml.m5.large", "verdict": "passed", "image": "image"}
        metrics = [{"name": "speed", "value": speed}]
        tests = [shared | {"name": name, "metrics": metrics} for name in ("one", *map(str, range(499)))]
        record = RunRecord(run_id=run_id, started_at=NOON - timedelta(days=day), tests=tests)
        run_sync(History(Aws(), "s3://artifacts/runs").write(record))

    async def call(self, service, operation, params, **options):
        reply = await real(self, service, operation, params, **options)
        fetched.append(len(reply["Body"]) if operation == "GetObject" and reply else 0)
        return reply

    for day in range(5, 0, -1):
        store(f"night-{day}", day, 100)
    history = History(Aws(), "s3://artifacts/runs")
    run_sync(history.summarise())
    real, fetched = Aws.call, []
    monkeypatch.setattr(Aws, "call", call)
    suite.plan(one())
    suite.play({"one": ["speed=85"] * 6})
    fetched.clear()
    train = suite.ended(suite.train().start())
    assert train.xcom["return_value"]["verdict"] == "regressed"
    assert sum(fetched) < len(suite.read("runs/history/summary-1.json")) / 10

    # What is recorded after the plan still counts.
    suite.report()
    run_sync(history.accept("one", run_sync(history.read()).of_test("one"), utcnow()))
    assert suite.ended(train.clear()).result["verdict"] == "passed"

"""Runs that remember: reruns, regressions, flaky tests, cost, and ``mlfleet history``."""

import json
import re
from itertools import count

import pytest
from tenacity import wait_none

from mlfleet import cli
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients import retry
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TryAgain
from mlfleet.testjobs.history import store
from mlfleet.testjobs.run import conclusion
from tests.testjobs.samples import failure, matrix

pytestmark = pytest.mark.long

STEADY = [100, 101, 99, 100, 102, 100]
SPEED = {"speed": {"better": "higher"}}
NO_CAPACITY = {"log": ".", "outcome": failure("no_capacity"), "status": "Failed", "billable_seconds": 0}


def one(**fields):
    return matrix({"name": "one", "metrics": SPEED} | fields, reshard=None, variables={"tag": "a"})


def night(suite, *speeds, document=None, **asked):
    """Return the only test's result, and check that it had one job for each speed."""
    logs = [dict(each) if isinstance(each, dict) else f"speed={each}" for each in speeds]
    report = suite.run(document or one(), {"one": logs}, **asked)
    assert suite.jobs == ["one"] * len(speeds)
    result = report.xcom["return_value"]
    assert (report.state == "success") == result["passed"]
    return result["tests"][0] | {"run": result, "html": report.xcom["html"], "junit": report.xcom["junit"]}


@pytest.fixture
def history(suite, aws, monkeypatch, capsys):
    for name, value in aws.environment().items():
        monkeypatch.setenv(name, value)

    def history(*words, code=0):
        capsys.readouterr()
        assert cli.main(["history", *words, "--artifacts", "s3://artifacts/runs"]) == code
        return capsys.readouterr()

    return history


def test_a_drop_is_confirmed_and_stays_red_until_it_is_accepted(suite, history):
    suite.seed(STEADY)
    assert night(suite, 100)["verdict"] == "passed"
    one_off = night(suite, 70, 101)
    assert (one_off["verdict"], one_off["metrics"]) == ("passed", {"speed": 101})
    good_run = suite.run_id

    drop = night(suite, 85, 84, 86, 100, document=one(image="newer"))
    assert (drop["verdict"], drop["run"]["status"]) == ("regressed", "failed")
    assert drop["reason"] == "speed is 85, 15.0% below its baseline of 100; 3 jobs gave 85, 84, 86"
    assert (drop["cause"], drop["steps"][-1]["title"]) == ("image", "control")
    assert drop["notes"][-1].startswith(f"Last good run: {good_run}")
    assert drop["notes"][-1].endswith("Changed since: image image → newer")
    assert drop["html"].count('class="now bad"') == 3
    assert '<failure message="regressed: speed is 85' in drop["junit"]

    assert "still 15.0% below" in night(suite, 85, document=one(image="newer"))["reason"]
    assert "the baseline of speed is now 85" in history("accept", "one").out
    assert suite.report().result["summary"] == "1 passed"
    assert night(suite, 84)["verdict"] == "passed"

    assert re.search(r"one +1 × ml.m5.large .* passed +10 of 11 +speed +84 +85 +steady", history().out)
    assert "85 (regressed)" in history("one").out
    (series,) = json.loads(history("--json").out)
    assert [run["metrics"][0]["value"] for run in series["runs"]] == [*STEADY, 100, 101, 85, 85, 84]


def test_a_mended_regression_is_confirmed_too(suite):
    suite.seed(STEADY)
    night(suite, 85, 85, 85)
    assert night(suite, 100, 85, 85, 86)["verdict"] == "regressed"
    mended = night(suite, 100, 99, 101)
    assert (mended["verdict"], mended["notes"]) == (
        "passed",
        ["The regression of speed is mended; 3 jobs gave 100, 99, 101"],
    )


@pytest.mark.parametrize("asked", [{"supersede": "pr-7"}, {"variables": {"tag": "b"}}, {"record": False}])
def test_a_pull_requests_run_is_compared_and_feeds_nothing(suite, asked):
    suite.seed(STEADY)
    assert night(suite, 85, 85, 85, **asked)["verdict"] == "regressed"
    assert (len(suite.keys("runs/history/runs/")), len(suite.keys("runs/history/unrecorded/"))) == (len(STEADY), 1)
    assert night(suite, 100, **asked | {"record": True})["run"]["recorded"]


@pytest.mark.parametrize(
    ("rerun", "verdict", "status"),
    [
        (NO_CAPACITY, "no capacity", "no verdict"),
        ("nan", "test failed", "failed"),
        ({"log": []}, "test failed", "failed"),
    ],
)
def test_a_suspect_that_could_not_be_confirmed_does_not_pass_and_is_left_out(suite, rerun, verdict, status):
    suite.seed(STEADY)
    result = night(suite, 50, rerun)
    assert (result["verdict"], result["run"]["status"]) == (verdict, status)
    assert result["reason"].startswith("speed is 50, 50.0% below its baseline of 100, and reruns could neither")
    (series,) = run_sync(store.History(Aws(), "s3://artifacts/runs").read()).series.values()
    assert series.trend("speed", {}).good == STEADY


def test_an_outage_of_s3_is_waited_out_before_a_rerun_and_at_the_record(suite, aws, monkeypatch):
    def away(method, times):
        real, calls = getattr(store.History, method), count()

        async def call(*arguments):
            if next(calls) < times:
                raise TryAgain("503")
            return await real(*arguments)

        monkeypatch.setattr(store.History, method, call)

    monkeypatch.setattr(retry, "wait_random_exponential", lambda *_: wait_none())
    suite.seed(STEADY)
    away("read", 8)
    away("write", 8)
    result = night(suite, 50, 50, 50)
    assert (result["verdict"], result["run"]["recorded"]) == ("regressed", True)
    assert len(suite.keys("runs/history/runs/")) == len(STEADY) + 1
    monkeypatch.setattr(conclusion, "_HISTORY_PATIENCE_SECONDS", 0)
    away("write", 1)
    assert night(suite, 50)["run"]["recorded"] is False


def test_a_failed_test_is_retried_and_says_so(suite):
    suite.seed(STEADY)
    document = one(metrics={"speed": {"min": 90}}, retries=2) | {"prices": {"ml.m5.large": 2}}
    flaky = night(suite, 1, 100, document=document)
    assert (flaky["run"]["summary"], flaky["passed_on_retry"]) == ("1 passed (1 on retry)", True)
    assert flaky["notes"] == ["Job 1 of 2: test failed: speed is 1, below 90"]
    assert "6 of 7 runs passed" in flaky["html"]
    assert (flaky["instance_hours"], flaky["cost"], flaky["run"]["cost"]) == (0.1, 0.2, 0.2)
    assert night(suite, 1, 2, NO_CAPACITY, document=document)["reason"] == "speed is 2, below 90"
    assert night(suite, NO_CAPACITY, document=document)["run"]["status"] == "no verdict"


def test_money_is_unknown_without_a_price(suite):
    result = night(suite, 100, document=one() | {"prices": {"ml.g5.xlarge": 2}})
    assert (result["cost"], result["run"]["cost"], result["instance_hours"]) == (None, None, 0.05)
    assert "no price" in result["html"]


def test_a_test_that_has_long_passed_in_quarantine_gets_a_note(suite):
    suite.seed([100] * 8)
    assert night(suite, 100, document=one(quarantine=True))["notes"] == []
    assert "end its quarantine" in night(suite, 100, document=one(quarantine=True))["notes"][0]


@pytest.mark.parametrize("earlier", [{"name": "old-name"}, {"instance_type": "ml.g5.xlarge"}, {"instances": 2}])
def test_another_name_or_machine_starts_a_new_series_and_says_so(suite, earlier):
    suite.seed(STEADY, **earlier)
    assert night(suite, 50)["notes"] == [
        "No baseline yet for speed: it has 0 of the 5 earlier values that it needs",
        "A new series: no earlier run has this name on 1 × ml.m5.large",
    ]


def test_a_cleared_report_leaves_one_record_and_is_not_compared_with_itself(suite):
    suite.seed(STEADY)
    first = night(suite, 85, 85, 85)
    assert suite.report().xcom["return_value"] == first["run"]
    assert len(suite.keys("runs/history/runs/")) == len(STEADY) + 1


def test_damaged_and_newer_files_are_named_skipped_and_left_as_they_are(suite, history):
    suite.seed(STEADY)
    night(suite, 100)
    own, other, *_, summary = suite.keys()
    planted = {own: b'{"format": 2}', other: b'{"format": 1, "run_', summary: b"[]"}
    for key, body in planted.items():
        suite.s3.put_object(Bucket="artifacts", Key=key, Body=body)
    report = suite.report()
    assert report.result["summary"] == "1 passed"
    for said in (f"{own} has format 2", f"{other} is damaged", f"{summary} is damaged"):
        assert said in report.xcom["html"]
        assert said in history().err
    assert {key: suite.read(key) for key in planted} == planted


def test_a_history_that_cannot_be_read_is_not_taken_for_an_empty_one(suite, aws):
    suite.seed(STEADY)
    aws.refuse("AccessDenied", "s3.ListObjectsV2", times=99)
    document = matrix({"name": "one", "metrics": SPEED}, {"name": "plain"}, reshard=None)
    report = suite.run(document, {"one": ["speed=85"], "plain": ["."]})
    compared, plain = report.xcom["return_value"]["tests"]
    assert (compared["verdict"], plain["verdict"], compared["notes"]) == ("infrastructure failed", "passed", [])
    assert "the history cannot be read" in compared["reason"]
    assert "The history cannot be read: AWS refused" in report.xcom["html"]


def test_a_baseline_costs_two_requests_and_outlives_the_listing(suite, aws, monkeypatch):
    def read():
        return run_sync(store.History(Aws(), "s3://artifacts/runs").read())

    suite.seed(STEADY)
    night(suite, 100)
    monkeypatch.setattr(store, "MAX_LISTED", 2)
    before = aws.faults.count()
    (series,) = read().series.values()
    assert (aws.faults.count() - before, len(series.points)) == (2, 7)

    # Two runs end at once, and the summary of the one that knew less is written last.
    stale = suite.read("runs/history/summary-1.json")
    night(suite, 101)
    suite.s3.put_object(Bucket="artifacts", Key="runs/history/summary-1.json", Body=stale)
    assert [each.trend("speed", {}).good for each in read().series.values()] == [[*STEADY, 100, 101]]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [(["accept"], "name one test"), (["on"], "no test 'on'; did you mean 'one'"), (["accept", "one"], "no baseline")],
)
def test_the_command_says_what_is_wrong(suite, history, words, complaint):
    suite.seed([1, 2])
    assert complaint in history(*words, code=1).err


def test_a_control_character_in_a_stored_record_starts_no_line(suite, history):
    suite.seed(STEADY, instance_type="ml.m5\r\x1b[2Jlarge")
    assert "ml.m5??[2Jlarge" in history("one").out.split("\n")[0]

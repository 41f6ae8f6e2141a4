"""A run that keeps the passes of an earlier one."""

import json

import pytest

from mlfleet.testjobs.run.again import Passes
from mlfleet.testjobs.run.operators import PlanTestsOperator
from tests.programs import ROOT
from tests.testjobs.samples import matrix

GOOD, BAD = "score=9", "score=1"


def scored(*names, **own):
    return matrix(
        *({"name": name, "metrics": {"score": {"min": 5}}} | own.get(name, {}) for name in names), reshard=None
    )


def verdicts(report):
    return {test["name"]: test["verdict"] for test in report.xcom["return_value"]["tests"]}


@pytest.mark.long
def test_only_what_failed_or_changed_runs_and_the_report_covers_all(suite):
    suite.run(scored("same", "edited", "flaky"), {"same": [GOOD], "edited": [GOOD], "flaky": [BAD]})
    document = scored("same", "edited", "flaky", edited={"hyperparameters": {"lr": 1}})
    second = suite.run(document, {"edited": [GOOD], "flaky": [BAD]}, again="run-1")
    assert (suite.jobs, second.state) == (["edited", "flaky"], "failed")
    assert verdicts(second) == {"same": "passed", "edited": "passed", "flaky": "test failed"}

    third = suite.run(document, {"flaky": [GOOD]}, again=suite.run_id)
    assert (suite.jobs, third.result["summary"], third.result["recorded"]) == (["flaky"], "3 passed", False)
    same = third.result["tests"][0]
    assert (same["metrics"], same["instance_hours"]) == ({"score": 9}, 0)
    assert same["notes"] == ["It passed in the run run-1 and has not changed, so it was not run again."]
    assert third.xcom["junit"].count("<testsuite ") == 3
    records = [json.loads(suite.read(key)) for key in suite.keys("runs/history/") if "summary" not in key]
    assert sorted(len(record["tests"]) for record in records) == [1, 2, 3]


def test_a_run_that_left_no_report_is_refused(suite):
    suite.plan(scored("one"))
    suite.run_id = "later"
    refused = suite.finish(PlanTestsOperator, "plan", matrix=scored("one"), again="run-1")
    assert "has no run 'run-1' that has written its report" in refused.xcom["outcome"]["message"]


def test_stored_passes_still_open():
    (result,) = Passes.model_validate_json((ROOT / "tests/compatibility/passes.json").read_text()).results.values()
    assert (result.test.name, result.verdict, result.readings[0].value) == ("one", "passed", 9)

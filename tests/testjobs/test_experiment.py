"""A test's task, with real jobs on the stand-in: retries, clears and marks, and what the report keeps of them."""

import json
import math

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.pool.inventory import read_pool
from mlfleet.pool.model import PoolRef
from mlfleet.pool.upkeep import set_limit
from mlfleet.sandbox.faults import Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase, SageMakerStandIn
from mlfleet.testjobs.model import Order, Result
from mlfleet.testjobs.run import experiment
from mlfleet.testjobs.run.operators import PlanTestsOperator
from tests.janitor.yard import hurry
from tests.testjobs.samples import matrix

CRASH = [Phase("Training", 0.05), Phase("Failed", reason="AlgorithmError: exit code 1")]
BROKEN = [Phase("Failed", reason="InternalServerError: try again")]
PASS, HANG = [Phase("Training", 0.05), Phase("Completed")], [Phase("Training", 3600)]


def pool():
    return PoolRef.at(Aws(), "pools", "ml.m5.large", "training")


def tickets():
    seen = run_sync(read_pool(pool(), owners=False))
    return len(seen.holders), len(seen.waiting)


def quick(*tests):
    return matrix(*tests, reshard=None, poll_interval=0.05)


@pytest.fixture
def sagemaker(aws, suite, monkeypatch):
    hurry(monkeypatch)
    suite.s3.create_bucket(Bucket="pools")
    run_sync(set_limit(pool(), 2))
    with SageMakerStandIn(aws, run_scripts=False) as sagemaker:
        yield sagemaker


def reported(suite):
    return suite.report().xcom["return_value"]["tests"]


def steps(test):
    return [(step["title"], step["verdict"]) for step in test["steps"]]


def test_a_test_with_one_job_visits_a_worker_twice(suite, sagemaker):
    sagemaker.planted.append(HANG)
    suite.plan(quick())
    train = suite.train(deferrable=True).start().wait("deferred")
    sagemaker.move(next(iter(sagemaker.jobs)), "Completed")
    assert (suite.ended(train).state, train.deferrals, tickets()) == ("success", 1, (0, 0))
    assert train.operator.remembered["name"] in sagemaker.jobs


def test_a_retry_waits_for_no_other_test_and_a_clear_repeats_only_its_own(suite, sagemaker, deferrable):
    sagemaker.planted += [HANG, CRASH, PASS, PASS]
    suite.plan(quick({"name": "slow"}, {"name": "flaky", "retries": 1}))
    slow = suite.train(0, deferrable=True).start().wait("deferred")
    flaky = suite.ended(suite.train(1, deferrable=deferrable).start())
    assert (flaky.state, flaky.xcom["status"]) == ("success", "Passed on retry")
    assert sagemaker.states() == ["InProgress", "Failed", "Completed"]
    sagemaker.move(next(iter(sagemaker.jobs)), "Completed")
    suite.ended(slow)

    suite.ended(flaky.clear())
    report = suite.report()
    untouched, again = report.result["tests"]
    assert (len(sagemaker.jobs), len(untouched["steps"]), again["passed_on_retry"]) == (4, 1, False)
    assert steps(again) == [("first run", "test failed"), ("retry", "passed"), ("first run", "passed")]
    assert all(name in report.xcom["html"] for name in sagemaker.jobs)
    assert "Retry, before a clear (it failed, and has a retry left)" in report.xcom["html"]


def test_no_call_follows_the_verdict_so_a_death_cannot_come_between_it_and_the_tasks_end(suite, sagemaker, aws):
    sagemaker.planted += [CRASH, PASS]
    suite.plan(quick({"name": "one", "retries": 1}))
    train, concluded = suite.train(), []
    note = Rule("s3.GetObject", times=math.inf, before=lambda _: concluded.append(train.xcom["memory"]["concluded"]))
    aws.faults.add(note)
    assert (train.start().wait().state, set(concluded)) == ("success", {False})


def test_a_lost_job_is_relaunched_after_a_pause_and_only_twice(suite, sagemaker, clock):
    sagemaker.planted += [BROKEN] * 3
    suite.plan(quick({"name": "one", "retries": 2}))
    train = suite.train(retry_delay=300, retries=2, deferrable=True).start()
    for number in (2, 3):
        paused = f"Job {number} (first run, relaunched): starts at"
        wait_until(lambda said=paused: said in train.xcom.get("status", ""), "the pause")
        assert (len(sagemaker.jobs), tickets()) == (number - 1, (0, 0))
        train.wait("deferred")
        clock.advance(301)
        train.restart_triggerer()
    assert train.wait().state == "failed"
    assert (reported(suite)[0]["verdict"], len(sagemaker.jobs)) == ("infrastructure failed", 3)


def test_a_retry_that_is_refused_once_is_not_lost(suite, sagemaker, aws):
    sagemaker.planted += [HANG, PASS]
    suite.plan(quick({"name": "one", "retries": 1}))
    train = suite.train(deferrable=True).start().wait("deferred")
    aws.refuse("ValidationException", "sagemaker.CreateTrainingJob")
    sagemaker.move(next(iter(sagemaker.jobs)), "Failed", reason="AlgorithmError: exit code 1")
    assert [step["verdict"] for step in train.wait().result["steps"]] == [
        "test failed",
        "infrastructure failed",
        "passed",
    ]


def test_machines_that_come_too_late_are_no_failure_of_the_test(suite, sagemaker, clock):
    sagemaker.planted += [HANG, PASS]
    suite.plan(quick())
    train = suite.train(deferrable=True).start().wait("deferred")
    clock.advance(3600 + 3600 + 1801)
    suite.ended(train)
    assert steps(reported(suite)[0]) == [("first run", "no capacity"), ("first run, relaunched", "passed")]


def test_a_job_that_outlasts_its_stop_is_reported_and_not_replaced(suite, sagemaker, clock):
    sagemaker.planted.append(HANG)
    sagemaker.stop_script = [Phase("Stopping", 3600)]
    suite.plan(quick())
    train = suite.train(deferrable=True).start().wait("deferred")
    clock.advance(hours=3)
    train.wait("failed")
    (test,) = reported(suite)
    assert (test["verdict"], test["instance_hours"]) == ("infrastructure failed", None)
    assert [step["job_names"] for step in test["steps"]] == [list(sagemaker.jobs)]


@pytest.mark.parametrize("hook_runs", [True, False], ids=["deferred", "on its way to a worker"])
@pytest.mark.long
def test_a_marked_test_is_stopped_and_billed_and_a_clear_goes_on_with_it(suite, sagemaker, hook_runs):
    sagemaker.planted += [CRASH, HANG, PASS]
    suite.plan(quick({"name": "a", "retries": 1, "instances": 2, "quarantine": True}, {"name": "b"}))
    running = suite.train(0, deferrable=True).start()
    wait_until(lambda: sagemaker.states() == ["Failed", "InProgress"] and running.state == "deferred", "the retry")
    queued = suite.train(1, deferrable=True).start().wait("deferred")
    for train in (queued, running):
        if hook_runs:
            train.mark("failed")
        else:
            train.crash()
            train.state = "skipped"
    ran, waited = reported(suite)
    assert (ran["verdict"], ran["fails_the_run"], waited["instance_hours"]) == ("stopped", True, 0)
    assert steps(ran) == [("first run", "test failed"), ("retry", "stopped")]
    assert (sagemaker.states(), tickets()) == (["Failed", "Stopped"], (0, 0))

    suite.ended(running.clear())
    ran, _ = reported(suite)
    assert (ran["verdict"], ran["passed_on_retry"], len(ran["steps"]), len(sagemaker.jobs)) == ("passed", True, 3, 3)


@pytest.mark.parametrize("edit", [None, {"image": "edited"}], ids=["adopted", "replaced"])
def test_a_clear_keeps_a_running_job_unless_the_test_was_edited(suite, sagemaker, edit):
    sagemaker.planted += [HANG, PASS]
    suite.plan(quick())
    train = suite.train(deferrable=True).start().wait("deferred")
    suite.finish(PlanTestsOperator, "plan", matrix=quick({"name": "one"} | (edit or {})))
    train.clear()
    if not edit:
        train.wait("deferred")
        sagemaker.move(next(iter(sagemaker.jobs)), "Completed")
    assert suite.ended(train).state == "success"
    assert sagemaker.states() == (["Stopped", "Completed"] if edit else ["Completed"])
    assert len(reported(suite)[0]["steps"]) == len(sagemaker.jobs)


@pytest.mark.long
def test_a_plan_that_is_made_again_in_another_order_bills_each_test_for_its_own_jobs(suite, sagemaker):
    sagemaker.planted += [PASS, HANG, PASS, PASS, PASS]
    plan = suite.plan(quick({"name": "ended"}, {"name": "running"}, {"name": "dropped"}))
    trains = [suite.ended(suite.train(0).start()), suite.train(1, deferrable=True).start().wait("deferred")]
    suite.ended(suite.train(2).start())
    edited = quick({"name": "running"}, {"name": "ended"})
    suite.ended(plan.clear(lambda: PlanTestsOperator(task_id="plan", matrix=edited)))
    for train in trains:
        suite.ended(train.clear())
    report, jobs = suite.report(), list(sagemaker.jobs)
    billed = {test["name"]: [step["job_names"] for step in test["steps"]] for test in report.result["tests"]}
    assert billed == {"ended": [[jobs[0]], [jobs[4]]], "running": [[jobs[1]], [jobs[3]]]}
    assert f"no longer in the plan, and not in the cost: {jobs[2]}" in report.xcom["html"]


def test_several_jobs_run_at_once_within_the_pool(suite, sagemaker, monkeypatch, deferrable):
    def three_at_once(test, outcomes, *_):
        return Result(test=test, verdict="passed", reason="") if outcomes else [Order()] * 3

    monkeypatch.setattr(experiment, "next_step", three_at_once)
    sagemaker.planted += [HANG] * 3
    suite.plan(quick())
    train = suite.train(deferrable=deferrable).start()
    wait_until(lambda: len(sagemaker.jobs) == 2 and tickets() == (2, 1), "two jobs, and a third in the queue")
    train.crash()
    train.start()
    for place in range(3):
        wait_until(lambda count=place: len(sagemaker.jobs) > count, "the next job")
        sagemaker.move(list(sagemaker.jobs)[place], "Completed")
    assert [step["verdict"] for step in suite.ended(train).result["steps"]] == ["passed"] * 3
    assert (sagemaker.states(), tickets()) == (["Completed"] * 3, (0, 0))


def test_a_last_try_that_cannot_read_a_log_waits_only_until_its_jobs_deadline(
    suite, sagemaker, aws, clock, caplog, monkeypatch
):
    monkeypatch.setattr(experiment, "_PATIENCE_SECONDS", 0.1)
    sagemaker.planted.append(HANG)
    suite.plan(quick({"name": "one", "metrics": {"loss": {}}}))
    train = suite.train(deferrable=True).start().wait("deferred")
    aws.refuse("AccessDeniedException", "logs.DescribeLogStreams", times=math.inf)
    sagemaker.move(next(iter(sagemaker.jobs)), "Completed")
    wait_until(lambda: "this try goes on waiting" in caplog.text, "the last try to wait on")
    clock.advance(hours=3)
    train.wait("failed")
    (test,) = reported(suite)
    assert (test["verdict"], test["steps"][0]["job_names"]) == ("infrastructure failed", list(sagemaker.jobs))


def test_the_tickets_record_gets_the_junit_report(suite, sagemaker):
    sagemaker.planted.append(HANG)
    config = {"OutputDataConfig": {"CompressionType": "NONE"}}
    folder = suite.plan(quick({"name": "one", "junit": "j.xml", "config": config})).result[0]["test"]["folder"]
    train = suite.train(deferrable=True).start().wait("deferred")
    (name,), xml = sagemaker.jobs, '<testsuite><testcase name="a" /></testsuite>'
    key = f"{folder.removeprefix('s3://artifacts/')}{name}/output/output/j.xml"
    suite.s3.put_object(Bucket="artifacts", Key=key, Body=xml)
    sagemaker.move(name, "Completed")
    assert train.wait().state == "success"
    (record,) = suite.s3.list_objects_v2(Bucket="pools", Prefix="resource_pool/")["Contents"][-1:]
    assert json.load(suite.s3.get_object(Bucket="pools", Key=record["Key"])["Body"])["LOGS"]["XML_REPORT"] == xml


def test_jobs_that_are_refused_together_are_each_sent_once_and_hold_no_ticket(suite, sagemaker, aws, monkeypatch):
    def two_at_once(test, outcomes, *_):
        return outcomes[-1].result if outcomes else [Order()] * 2

    monkeypatch.setattr(experiment, "next_step", two_at_once)
    aws.refuse("ValidationException", "sagemaker.CreateTrainingJob", times=99)
    suite.plan(quick())
    steps = suite.train().start().wait("failed").xcom["return_value"]["steps"]
    assert (len(steps), aws.faults.count("sagemaker.CreateTrainingJob"), tickets()) == (2, 2, (0, 0))

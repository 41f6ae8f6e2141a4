"""The report task on what Airflow can leave behind: marks, and XComs that outlive a clear."""

import copy
import json
import runpy
from functools import partial
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.pool.model import PoolRef
from mlfleet.pool.upkeep import set_limit
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase, SageMakerStandIn
from mlfleet.testjobs import PlanTestsOperator, ReportOperator, RunTestOperator, VerdictOperator, s3
from mlfleet.testjobs.model import Expectation
from tests.programs import ROOT
from tests.testjobs.samples import DONE, expectation, failure, judged, matrix, training


@pytest.fixture
def run(aws, airflow):
    """Plan one test, leave its tasks as given, and return the report task once it has ended."""
    aws.client("s3").create_bucket(Bucket="artifacts")

    def leave(task_id, state, index=0, **xcom):
        task = airflow.task(lambda: BaseOperator(task_id=task_id), run_id="run", map_index=index)
        task.state = state
        task.xcom.update(xcom)

    def run(verdict_state, document=None):
        plan = airflow.task(lambda: PlanTestsOperator(task_id="plan", matrix=document or matrix()), run_id="run")
        if groups := plan.start().wait().result:
            plan.xcom["return_value"] = groups
            passed = judged(Expectation.model_validate(groups[0]["test"]), DONE, training(), [])
            leave("reshard", "success", -1)
            leave("test.ticket", "success")
            leave("test.train", "success")
            leave("test.verdict", verdict_state, return_value=passed.model_dump(mode="json"))
        return airflow.task(lambda: ReportOperator(task_id="report"), run_id="run").start().wait()

    return run


def test_the_report_outlasts_a_passing_outage(aws, run):
    aws.faults.inject(Fault.ERROR, "s3.PutObject")
    report = run("success")
    assert (report.state, report.result["summary"]) == ("success", "1 passed")
    assert parse_qs(urlsplit(report.operator.links["signed"]).query)["X-Amz-Algorithm"] == ["AWS4-HMAC-SHA256"]
    assert report.operator.links["console"] == ""


@pytest.mark.parametrize("state", ["failed", "skipped", "upstream_failed", None])
def test_a_pass_from_before_a_clear_or_a_mark_does_not_count(aws, run, state):
    report = run(state)
    assert isinstance(report.error, AirflowFailException)
    result = report.xcom["return_value"]
    assert result["summary"] == "1 stopped"
    assert b"The run was stopped" in aws.client("s3").get_object(**s3.address(result["html_uri"]))["Body"].read()


def test_a_refused_plan_fails_the_run_and_writes_nothing(aws, run):
    report = run("success", matrix(tests=[]))
    assert "the plan did not succeed: matrix: tests: there are 0" in str(report.error)
    assert aws.faults.count() == 0


def test_real_s3_gets_a_console_link(airflow, connect, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Links are made without sending anything.
    connect(
        {"real": {"conn_type": "aws", "login": "dummy", "password": "dummy", "extra": {"region_name": "eu-west-1"}}}
    )
    link = run_sync(s3.console_link(Aws(conn_id="real"), "s3://bucket/a b/report.html"))
    assert link == "https://console.aws.amazon.com/s3/object/bucket?prefix=a%20b/report.html"


def test_a_test_that_got_no_ticket_is_judged_by_why(airflow):
    stale = {"outcome": DONE, "return_value": training()}
    for task_id, state, xcom in (
        ("test.ticket", "failed", {"outcome": failure("no_capacity", queue_seconds=7)}),
        ("test.train", "upstream_failed", stale),
    ):
        task = airflow.task(partial(BaseOperator, task_id=task_id), run_id="run", map_index=0)
        task.state = state
        task.xcom.update(xcom)
    make = partial(VerdictOperator, task_id="test.verdict", test=expectation().model_dump())
    result = airflow.task(make, run_id="run", map_index=0).start().wait("failed").xcom["return_value"]
    assert (result["verdict"], result["queue_seconds"], result["interrupted"]) == ("no capacity", 7, False)


def released_plan(airflow, document):
    """The plan task of a copy of the released DAG."""
    dag = runpy.run_path(str(ROOT / "tests" / "compatibility" / "released_training_tests.py"))["dag"]

    def make():
        plan = copy.copy(dag.get_task("plan"))
        plan.matrix, plan.tests = document, None
        return plan

    return airflow.task(make).start().wait()


def test_the_released_dag_refuses_what_it_cannot_do(suite, airflow):
    error = released_plan(airflow, matrix({"name": "one", "retries": 1}, reshard=None)).error
    assert "it has no reshard and retries, which this DAG is too old for" in str(error)


def test_under_dags_test_the_released_dag_refuses_tests_that_would_queue(suite, airflow, monkeypatch):
    suite.s3.create_bucket(Bucket="pools")
    run_sync(set_limit(PoolRef.at(Aws(), "pools", "ml.m5.large", "training"), 2))
    monkeypatch.setattr(runtime, "runs_inline", lambda: True)
    error = released_plan(airflow, matrix(*({"name": name, "script": "digits/train.py"} for name in "abc"))).error
    assert "These tests need 3 ml.m5.large at once and the pool has 2 free" in str(error)
    assert suite.keys("") == []


def test_each_test_pulls_only_its_own_part_of_the_plan(suite):
    """The bytes that the shipped DAG's templates pull from XCom, for the last test of a small and a large plan."""
    dag = runpy.run_path(str(ROOT / "dags" / "training_tests.py"))["dag"]

    def pulled(count):
        document = matrix(*({"name": f"test-{number:03}"} for number in range(count)))
        plan, sizes = suite.finish(PlanTestsOperator, "plan", matrix=document), []

        def xcom_pull(task_ids, key="return_value", **_):
            value = plan.xcom[key] if task_ids == "plan" else None
            sizes.append(len(json.dumps(value)))
            return value

        context = {"ti": SimpleNamespace(map_index=count - 1, xcom_pull=xcom_pull)}
        for task in (copy.copy(task) for task in dag.tasks if task.task_id.startswith("test.")):
            task.render_template_fields(context)
            assert dag.get_template_env().from_string(task.map_index_template).render(context) == f"test-{count - 1:03}"
        return sum(sizes)

    assert pulled(30) == pulled(300) > 0


def test_a_stopped_run_shows_the_job_that_it_stopped_and_its_hours(suite, aws, airflow):
    suite.s3.create_bucket(Bucket="pools")
    run_sync(set_limit(PoolRef.at(Aws(), "pools", "ml.m5.large", "training"), 1))
    document = matrix({"name": "a"}, {"name": "b"}, reshard=None, poll_interval=0.05)
    with SageMakerStandIn(aws, run_scripts=False) as sagemaker:
        sagemaker.planted.append([Phase("Training", 3600)])
        trains = []
        for index, planned in enumerate(suite.finish(PlanTestsOperator, "plan", matrix=document).result):
            trains.append(suite.task(RunTestOperator, "test.train", index, planned=planned, deferrable=True))
            trains[-1].start().wait("deferred")
            suite.leave("test.verdict", "skipped", index)
        assert "-b-platform-" in trains[1].xcom["ticket"]["name"]
        for train in reversed(trains):
            train.mark("failed")
        wait_until(lambda: sagemaker.states() == ["Stopped"], "the job to stop")
        report = suite.report()
    ran, queued = report.xcom["return_value"]["tests"]
    assert (ran["verdict"], ran["reason"]) == ("stopped", "the run was stopped before this test had ended")
    assert (ran["instance_hours"] > 0, ran["queue_seconds"] >= 0) == (True, True)
    assert (queued["instance_hours"], queued["queue_seconds"]) == (0, None)
    assert f"{next(iter(sagemaker.jobs))}</code> · Stopped" in report.xcom["html"]
    assert "Longest queue</dt><dd>at least" in report.xcom["html"]

"""The report task on what Airflow can leave behind: marks, and XComs that outlive a clear."""

import copy
import json
import runpy
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.sandbox.faults import Fault
from mlfleet.testjobs import s3
from mlfleet.testjobs.model import Expectation
from mlfleet.testjobs.run.dag import suite_dag
from mlfleet.testjobs.run.operators import PlanTestsOperator, ReportOperator
from tests.programs import ROOT
from tests.testjobs.samples import DONE, judged, matrix, training


@pytest.fixture
def run(aws, airflow):
    """Plan one test, leave its tasks as given, and return the report task once it has ended."""
    aws.client("s3").create_bucket(Bucket="artifacts")

    def leave(task_id, state, index=0, **xcom):
        task = airflow.task(lambda: BaseOperator(task_id=task_id), run_id="run", map_index=index)
        task.state = state
        task.xcom.update(xcom)

    def run(state, document=None):
        plan = airflow.task(lambda: PlanTestsOperator(task_id="plan", matrix=document or matrix()), run_id="run")
        if groups := plan.start().wait().result:
            plan.xcom["return_value"] = groups
            passed = judged(Expectation.model_validate(groups[0]["test"]), DONE, training(), [])
            leave("reshard", "success", -1)
            leave("test.train", state, return_value=passed.model_dump(mode="json"))
        return airflow.task(lambda: ReportOperator(task_id="report"), run_id="run").start().wait()

    return run


def test_the_report_outlasts_a_passing_outage(aws, run):
    aws.faults.inject(Fault.ERROR, "s3.PutObject")
    report = run("success")
    assert (report.state, report.result["summary"]) == ("success", "1 passed")
    assert report.operator.links == {"page": "/mlfleet/report?dag_id=dag&task_id=report&run_id=run", "console": ""}


def test_the_reports_link_is_signed_only_if_that_is_asked_for(run, airflow):
    run("success")
    signed = airflow.task(lambda: ReportOperator(task_id="report", signed_link=True), run_id="run").start().wait()
    assert parse_qs(urlsplit(signed.operator.links["page"]).query)["X-Amz-Algorithm"] == ["AWS4-HMAC-SHA256"]
    assert [suite_dag(**asked).get_task("report").signed_link for asked in ({}, {"signed_link": True})] == [False, True]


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


def test_a_run_cannot_bring_a_matrix_of_its_own_as_text(aws, run):
    assert "matrix: give the path of a file" in str(run("success", json.dumps(matrix())).error)
    assert aws.faults.count() == 0


def test_real_s3_gets_a_console_link(airflow, connect, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Links are made without sending anything.
    connect(
        {"real": {"conn_type": "aws", "login": "dummy", "password": "dummy", "extra": {"region_name": "eu-west-1"}}}
    )
    link = run_sync(s3.console_link(Aws(conn_id="real"), "s3://bucket/a b/report.html"))
    assert link == "https://console.aws.amazon.com/s3/object/bucket?prefix=a%20b/report.html"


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

"""Each row of the contract, over HTTP."""

import math
from datetime import UTC, datetime, timedelta

import pytest
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.errors import TimedOut
from mlfleet.core.identity import OwnerTags
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from tests.logs import until_logged
from tests.sagemaker.samples import CREATE, DESCRIBE, STOP, TAGS, config, details, shows, writes

on_worker = pytest.mark.parametrize("deferrable", [False])
deferred = pytest.mark.parametrize("deferrable", [True])
COMPLETES = [Phase("Completed")]


def test_a_job_runs_once_and_reports_what_it_made_and_cost(sagemaker, running):
    task, name = running()
    sagemaker.jobs[name].started_at -= 100
    sagemaker.move(name, "Completed", metrics={"accuracy": 0.5, "loss": math.nan})
    result = task.wait("success").result
    assert result["job_name"] == result["Training"]["TrainingJobName"] == name
    assert name.startswith("resnet-")
    assert result["model_uri"] == f"s3://artifacts/models/{name}/output/model.tar.gz"
    assert result["billable_seconds"] == 2 * result["Training"]["BillableTimeInSeconds"] > 200
    assert result["metrics"] == {"accuracy": 0.5, "loss": None}
    assert writes(sagemaker) == [CREATE]
    assert sagemaker.faults.count(TAGS) == 0


@deferred
@pytest.mark.parametrize("fault", list(Fault))
def test_passing_faults_on_every_call_start_nothing_twice(sagemaker, airflow, make, fault):
    sagemaker.script = COMPLETES
    for operation in (CREATE, DESCRIBE, TAGS):
        sagemaker.faults.inject(fault, operation)
    airflow.task(make()).run()
    assert sagemaker.states() == ["Completed"]


@on_worker
def test_a_lost_reply_and_late_visibility_start_nothing_twice(sagemaker, airflow, make):
    sagemaker.script = COMPLETES
    sagemaker.faults.visibility_lag = 3600
    sagemaker.faults.inject(Fault.LOSE_REPLY, CREATE)
    task = airflow.task(make()).start()
    shows(task, "become visible")
    sagemaker.faults.visibility_lag = 0
    task.wait("success")
    assert sagemaker.faults.count(CREATE) > 1
    assert sagemaker.states() == ["Completed"]


@on_worker
@pytest.mark.parametrize(
    ("reason", "retry_failed_workload", "states"),
    [
        ("AlgorithmError: exit 1", False, ["Failed"]),
        ("AlgorithmError: exit 1", True, ["Failed", "Completed"]),
        ("InternalServerError: oops", False, ["Failed", "Completed"]),
    ],
)
def test_a_failure_that_a_dead_worker_missed_is_retried_only_as_if_it_had_been_seen(
    sagemaker, airflow, make, reason, retry_failed_workload, states
):
    sagemaker.planted, sagemaker.script = [[Phase("Failed", reason=reason)]], COMPLETES
    task = airflow.task(make(retries=2, retry_failed_workload=retry_failed_workload))
    sagemaker.faults.add(Rule(CREATE, after=lambda _: task.crash()))
    task.start().wait("crashed").start().wait("success" if "Completed" in states else "failed")
    assert sagemaker.states() == states


def test_only_a_failed_job_starts_again_and_its_cost_is_kept(sagemaker, running):
    task, first = running(retries=1)
    sagemaker.move(first, "Failed", reason="InternalServerError: try again")
    task.wait("up_for_retry")
    sagemaker.script = COMPLETES
    result = task.run()
    assert sagemaker.states() == ["Failed", "Completed"]
    [earlier] = result["earlier_attempts"]
    assert (earlier["job_name"], earlier["cause"], earlier["instances"]) == (first, "infrastructure", 2)
    assert earlier["billable_seconds"] > 0


def test_a_clear_adopts_the_same_request_under_any_prefix(sagemaker, running, make):
    task, name = running()
    shows(task.clear(make(config=config(TrainingJobName="renamed"))), f"{name} is InProgress")
    assert writes(sagemaker) == [CREATE]


@pytest.mark.parametrize(
    ("deferrable", "change"),
    [
        (False, {"config": config(HyperParameters={"epochs": 2})}),
        (True, {"region_name": "us-east-1"}),
        (True, {"wait_for_completion": False}),
    ],
)
def test_a_clear_ends_a_changed_request_before_starting_the_new(sagemaker, running, make, change):
    task, _ = running()
    at_create = []
    sagemaker.faults.add(Rule(CREATE, before=lambda _: at_create.extend(sagemaker.states())))
    task.clear(make(**change))
    wait_until(lambda: len(sagemaker.jobs) == 2, "the new job")
    assert writes(sagemaker) == [CREATE, STOP, CREATE]
    assert at_create == ["Stopped"]


@deferred
def test_a_clear_into_a_wrong_config_stops_the_old_job(sagemaker, running, make):
    task, _ = running(retries=2)
    assert isinstance(task.clear(make(config={}, retries=2)).wait("failed").error, AirflowFailException)
    assert writes(sagemaker) == [CREATE, STOP]


@on_worker
def test_a_success_trains_again_after_a_clear_but_not_after_a_retry(sagemaker, airflow, make):
    sagemaker.script = COMPLETES
    task = airflow.task(make(retries=1))
    first = task.run()["job_name"]
    assert task.run()["job_name"] == first
    assert task.clear().wait("success").result["job_name"] != first


@pytest.mark.parametrize("state", ["failed", "success", "skipped"])
def test_a_mark_stops_the_job(sagemaker, running, state):
    running()[0].mark(state)
    assert writes(sagemaker) == [CREATE, STOP]
    assert sagemaker.states() != ["InProgress"]


@on_worker
def test_a_mark_stops_a_job_that_is_not_visible_yet(sagemaker, airflow, make, monkeypatch):
    monkeypatch.setattr(TrainingGoal, "settle_time", timedelta(seconds=60))
    sagemaker.faults.visibility_lag = 3600
    sagemaker.faults.add(Rule(STOP, after=lambda _: setattr(sagemaker.faults, "visibility_lag", 0)))
    task = airflow.task(make()).start()
    shows(task, "become visible")
    task.mark("failed")
    assert sagemaker.states() != ["InProgress"]


@pytest.mark.parametrize(
    ("deferrable", "limit"),
    [
        (False, {"timeout": 600}),
        (True, {"execution_timeout": timedelta(minutes=10)}),
        (True, {"max_ingestion_time": 600}),
    ],
)
def test_the_deadline_stops_the_job_and_waits_for_its_end(sagemaker, airflow, make, limit, pass_deadline):
    task = airflow.task(make(**limit)).start()
    shows(task, "Training")
    pass_deadline()
    assert isinstance(task.wait("failed").error, TimedOut)
    assert sagemaker.states() == ["Stopped"]
    assert details(task)["cause"] == "timeout"


@deferred
def test_a_job_that_completes_as_it_is_stopped_is_a_success(sagemaker, running, pass_deadline):
    sagemaker.stop_script = COMPLETES
    task, _ = running(timeout=600)
    pass_deadline()
    task.wait("success")
    assert writes(sagemaker) == [CREATE, STOP]


@deferred
@pytest.mark.parametrize("event", ["restart_triggerer", "take_over"])
def test_a_handover_stops_nothing(sagemaker, running, event):
    task, name = running()
    getattr(task, event)()
    sagemaker.move(name, "Completed")
    task.wait("success")
    assert writes(sagemaker) == [CREATE]


@deferred
def test_a_failed_read_is_not_an_absent_job(sagemaker, running):
    task, name = running()
    sagemaker.faults.inject(Fault.ERROR, DESCRIBE, times=2)
    sagemaker.move(name, "Completed")
    task.wait("success")
    assert writes(sagemaker) == [CREATE]


@deferred
@pytest.mark.parametrize("replaced", [False, True])
def test_a_deleted_job_is_lost_even_if_another_takes_its_name(sagemaker, running, replaced):
    task, name = running()
    with sagemaker.lock:
        old = sagemaker.jobs[name]
        sagemaker.remove(name)
        if replaced:
            sagemaker.add_job(name, script=COMPLETES, created_at=old.created_at - 60)
    assert "Lost" in str(task.wait("failed").error)
    assert details(task)["cause"] == "lost"
    assert writes(sagemaker) == [CREATE]


@on_worker
@pytest.mark.parametrize("tags", [{}, {"mlfleet:deployment": "another"}])
def test_a_foreign_job_is_neither_adopted_nor_stopped(sagemaker, airflow, make, tags):
    sagemaker.script = COMPLETES
    name = airflow.task(make(), run_id="same").run()["job_name"]
    tags = tags and sagemaker.jobs[name].tags | tags
    sagemaker.remove(name)
    sagemaker.add_job(name, script=[Phase("Training")], tags=tags)
    assert airflow.task(make(), run_id="same").run()["job_name"] != name
    assert sagemaker.states() == ["InProgress", "Completed"]


@on_worker
def test_a_mark_spares_a_foreign_job_that_took_the_reserved_name(sagemaker, airflow, make):
    sagemaker.quotas["ml.m5.large"] = 2
    sagemaker.add_job("busy")
    task = airflow.task(make(poll_interval=86400)).start()
    shows(task, "quota")
    sagemaker.add_job(task.operator.remembered["name"], tags={"team": "other"})
    task.mark("failed")
    assert sagemaker.faults.count(STOP) == 0


@deferred
@pytest.mark.parametrize(
    ("options", "hours"), [({}, 25), ({"execution_timeout": timedelta(minutes=5)}, 25), ({"timeout": 7200}, 2)]
)
def test_a_detached_job_runs_on_and_carries_a_deadline(sagemaker, airflow, make, options, hours):
    result = airflow.task(make(wait_for_completion="False", **options)).run()
    mark = OwnerTags.from_tags(sagemaker.jobs[result["job_name"]].tags)
    assert mark.detached
    assert abs(mark.deadline - datetime.now(UTC) - timedelta(hours=hours)) < timedelta(minutes=2)
    assert (result["model_uri"], result["Training"]["TrainingJobStatus"]) == (None, "InProgress")
    assert sagemaker.states() == ["InProgress"]


def test_with_no_retry_and_no_timeout_refused_reads_end_the_task_only_at_the_jobs_own_limit(
    sagemaker, running, clock, caplog
):
    task, _ = running(config=config(StoppingCondition={"MaxRuntimeInSeconds": 7 * 86400}))
    sagemaker.faults.inject(Fault.ERROR, DESCRIBE, times=math.inf, status=403)
    shows(task, "Cannot see")
    clock.advance(days=6)
    until_logged(caplog, "this try goes on waiting")
    assert (task.error, sagemaker.states()) == (None, ["InProgress"])
    wait_until(lambda: clock.advance(days=1) or task.error, "the job's own limit")
    assert task.xcom["outcome"]["kind"] == "cannot_see"

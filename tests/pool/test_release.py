import json

import pytest
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout

from mlfleet.core.aws import cloudwatch
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TimedOut, WrongRequest
from mlfleet.pool import ReleaseTicketOperator, TicketSensor, logs
from mlfleet.sandbox.faults import Rule
from tests.pool.scene import BUCKET, POOL


def logs_of(scene, ticket):
    (key,) = scene.keys(POOL + ticket["name"])
    return scene.read(POOL + ticket["name"] + key)["LOGS"]


def test_a_live_job_is_stopped_and_keeps_its_instances_until_it_has_ended(scene, jobs, deferrable):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    jobs.live["job"] = True
    task = scene.waiting(scene.releaser(ticket, deferrable=deferrable, report="<a/>").start(), "Waiting for job")
    assert (jobs.stopped, scene.held()) == (["job"], {ticket["name"]: 4})
    jobs.live["job"] = False
    assert task.wait("success").result["status"] == "runtimeError"
    assert (scene.held(), logs_of(scene, ticket)["XML_REPORT"]) == ({}, "<a />")


def test_a_job_that_appears_during_the_release_is_stopped(scene, jobs):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    task = scene.releaser(ticket).start()
    scene.until(lambda: jobs.stopped)
    jobs.live["job"] = True
    jobs.stopped.clear()
    scene.until(lambda: jobs.stopped)
    assert scene.held()
    jobs.live["job"] = False
    task.wait("success")


def test_a_job_that_was_never_created_is_waited_for_only_briefly(scene):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    scene.let_pass(seconds=62)
    scene.release(ticket)
    assert scene.held() == {}


def test_a_release_that_times_out_leaves_the_rest_to_the_pool(scene, jobs):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    jobs.live["job"] = True
    with pytest.raises(TimedOut):
        scene.release(ticket, timeout=0.3)
    waiter = scene.queue(4)
    jobs.live["job"] = False
    waiter.wait("success")


def test_a_job_that_cannot_be_asked_about_keeps_its_instances(scene, jobs):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    jobs.live["job"] = WrongRequest("AccessDenied")
    with pytest.raises(AirflowFailException, match="AccessDenied"):
        scene.release(ticket)
    assert scene.held() == {ticket["name"]: 4}


@pytest.mark.parametrize("nothing", [None, "", "None"])
def test_with_no_ticket_there_is_nothing_to_do(scene, nothing):
    calls = scene.aws.faults.count()
    assert scene.release(nothing, status="")["released"] is False
    assert scene.aws.faults.count() == calls


@pytest.mark.long
def test_a_worker_that_dies_at_any_call_of_a_release_loses_nothing(scene):
    for call in range(100):
        ticket = scene.acquire(4)
        task = scene.releaser(ticket, report="<a/>", retries=1)
        scene.aws.faults.add(Rule(None, skip=call, after=lambda _, task=task: task.crash()))
        if task.start().wait().state == "success":
            break
        assert task.run()["status"] == "completed"
        assert (scene.held(), scene.keys("mlfleet/queue/"), logs_of(scene, ticket)["XML_REPORT"]) == ({}, [], "<a />")
    scene.aws.faults.clear()
    assert 5 < call < 20


def test_a_second_release_changes_nothing(scene):
    ticket = scene.acquire()
    scene.release(ticket, report="<first/>")
    assert scene.release(ticket)["status"] == scene.release(ticket, status="runtimeError")["status"] == "completed"
    assert (logs_of(scene, ticket)["XML_REPORT"], scene.keys("dead_letter_queue/")) == ("<first />", [])


@pytest.mark.parametrize(
    ("own", "sibling", "status"),
    [("success", "failed", "completed"), ("failed", "success", "runtimeError"), ("skipped", "success", "runtimeError")],
)
def test_with_no_status_given_it_follows_its_own_upstream_task(scene, airflow, own, sibling, status):
    ticket = scene.acquire()

    def release():
        with DAG("dag"):
            return BaseOperator(task_id="train") >> ReleaseTicketOperator(task_id="release", ticket=ticket)

    for index, state in enumerate([sibling, own]):
        airflow.task(lambda: BaseOperator(task_id="train"), run_id="run", map_index=index).state = state
    assert airflow.task(release, run_id="run", map_index=1).run()["status"] == status


@pytest.mark.parametrize(
    ("report", "stored"),
    [
        (b'<?xml version="1.0"?><!-- c --><a n="\xc3\xa9"><![CDATA[<b>]]></a>', '<a n="&#233;">&lt;b&gt;</a>'),
        (b"\xef\xbb\xbf<a>\r\n</a>\r\n", "<a>\n</a>"),
        ("<a>é</a>".encode("utf-16"), "<a>&#233;</a>"),
        (b"<testsuite><testc", ""),
        (b"", ""),
        (b"<a>" + b"x" * logs.MAX_REPORT_BYTES + b"</a>", ""),
        (b'<!DOCTYPE a [<!ENTITY e "x">]><a>&e;</a>', ""),
        (None, ""),
    ],
    ids=["whole", "bom", "utf16", "cut", "empty", "huge", "entities", "missing"],
)
def test_no_report_blocks_a_release(scene, tmp_path, report, stored):
    if report is not None:
        (tmp_path / "report.xml").write_bytes(report)
        scene.put("report.xml", report)
    ticket = scene.acquire(4)
    scene.update(ticket, "runtimeError", report=tmp_path / "report.xml")
    from_s3 = run_sync(logs.of_job(Aws(), None, f"s3://{BUCKET}/report.xml"))
    assert logs_of(scene, ticket) == from_s3 == {"LOG_STREAM": "", "XML_REPORT": stored}


def test_the_end_of_the_jobs_log_goes_on_the_ticket(scene, jobs, monkeypatch):
    monkeypatch.setattr(cloudwatch, "MAX_CHARACTERS", 12)
    scene.write_log("/aws/sagemaker/TrainingJobs", "job/algo-1-1", ["epoch 1", "epoch 2", "done"])
    ticket = scene.acquire()
    scene.record_job(ticket, system="sagemaker")
    jobs.live["job"] = False
    scene.release(ticket)
    assert logs_of(scene, ticket)["LOG_STREAM"] == "epoch 2\ndone"


def test_an_update_never_moves_back_and_fails_on_an_ended_ticket(scene):
    ticket = scene.acquire(2)
    assert [scene.update(ticket, each)["status"] for each in ("running", "running", "preparing")] == ["running"] * 3
    assert scene.keys() == [f"{ticket['name']}#2-running.json"]
    scene.update(ticket, "completed")
    with pytest.raises(AirflowFailException, match="has ended"):
        scene.update(ticket, "running")
    assert scene.keys() == [f"{ticket['name']}#2-completed.json"]


def test_wrong_arguments_are_named_and_change_nothing(scene):
    ticket = scene.acquire()
    for call, message in [
        (lambda: scene.update(ticket, "done"), "'done' is unknown; give one of preparing, running, completed, runt"),
        (lambda: scene.release(ticket, status="running"), "give completed or runtimeError"),
        (lambda: scene.update(None, "completed"), "not a ticket"),
        (lambda: scene.release({"name": "x"}), "not a ticket"),
        (lambda: scene.release(ticket | {"format": 2}), "has format 2"),
        (lambda: scene.release(ticket | {"name": "../x"}), "ticket: name"),
    ]:
        with pytest.raises(AirflowFailException, match=message):
            call()
    assert scene.held() == {ticket["name"]: 1}


def test_a_ticket_that_a_template_made_into_text_must_be_json(scene):
    ticket = scene.acquire()
    with pytest.raises(AirflowFailException, match="tojson"):
        scene.release(str(ticket))
    assert scene.release(json.dumps(ticket))["released"]
    assert scene.held() == {}


def test_the_sensor_follows_a_ticket_and_writes_nothing(scene, airflow, deferrable):
    def sensor(status, **options):
        options |= {"task_id": "s", "poke_interval": 0.1, "deferrable": deferrable}
        return airflow.task(lambda: TicketSensor(ticket=ticket, status=status, **options))

    ticket = scene.acquire()
    writes = scene.aws.faults.count("s3.PutObject")
    completed = scene.waiting(sensor("completed").start(), "is preparing")
    with pytest.raises(AirflowSensorTimeout):
        sensor("running", timeout=0.2).run()
    assert scene.aws.faults.count("s3.PutObject") == writes
    scene.release(ticket, status="runtimeError")
    assert "ended as runtimeError" in str(completed.wait("failed").error)
    scene.sweep()
    assert sensor(["completed", "runtimeError"]).run() == {"ticket": ticket["name"], "status": "runtimeError"}


@pytest.mark.parametrize("status", ["completed", "runtimeError"])
def test_a_later_release_adds_its_report_and_keeps_the_log_and_the_status(scene, jobs, status):
    scene.write_log("/aws/sagemaker/TrainingJobs", "job/algo-1-1", ["done"])
    ticket = scene.acquire()
    scene.record_job(ticket, system="sagemaker")
    jobs.live["job"] = False
    scene.release(ticket)
    assert scene.release(ticket, status=status, report="<testsuite/>")["status"] == "completed"
    assert logs_of(scene, ticket) == {"LOG_STREAM": "done", "XML_REPORT": "<testsuite />"}

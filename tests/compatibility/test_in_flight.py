"""Tasks that were under way at an upgrade go on and finish.

``in_flight.json`` was recorded from the first release: a training job on a ticket, an acquire queued behind that
ticket and a dSort job, each deferred, with what the services then held. ``in_flight_test.json`` is a test's job, from
the last release whose suite had a task for each job, and ``in_flight_slurm_test.json`` is the same on Slurm. Never edit
any of them.
"""

import json
import re
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from airflow.sdk import BaseOperator

from mlfleet.core.clock import utcnow
from mlfleet.core.trigger import ReconcileTrigger
from mlfleet.dsort import DsortOperator
from mlfleet.pool import AcquireTicketOperator, ReleaseTicketOperator
from mlfleet.sagemaker import TrainingJobOperator
from mlfleet.testjobs.judge import evidence
from mlfleet.testjobs.run.operators import ReportOperator, RunTestOperator
from tests.dsort import shards
from tests.janitor.conftest import yard  # noqa: F401
from tests.janitor.yard import BUCKET
from tests.slurm.controller.lab import Lab, require_slurm

RECORDED = Path(__file__).with_name("in_flight.json").read_text()
OPERATORS = {"train": TrainingJobOperator, "queued": AcquireTicketOperator, "reshard": DsortOperator}


def as_of_now(text):
    """Move each time by the same amount, so that no lease or deadline has passed since the recording."""
    shift = timedelta(seconds=int((utcnow() - datetime.fromisoformat(json.loads(text)["at"])).total_seconds()))
    time = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d"
    return re.sub(time, lambda found: (datetime.fromisoformat(found[0]) + shift).isoformat(), text)


def restore(world):
    """Put the services as they were, and return the recorded tasks."""
    text = as_of_now(RECORDED)
    world.cluster.hold = True
    dsort = json.loads(text)["dsort_job"]
    recorded = json.loads(text.replace(dsort["id"], shards.start(world.cluster, description=dsort["description"])))
    restore_aws(world, recorded)
    return recorded["tasks"]


def restore_aws(world, recorded):
    for key, body in recorded["objects"].items():
        world.s3.put_object(Bucket=BUCKET, Key=key, Body=body)
    job = recorded["training_job"]
    created_at = datetime.fromisoformat(job["created_at"]).timestamp()
    world.sagemaker.add_job(job["name"], tags=job["tags"], request=job["request"], created_at=created_at)


def take_up(airflow, name, recorded, way):
    task = airflow.task(lambda: OPERATORS[name](task_id=name, **recorded["arguments"]), run_id="run")
    return resume(task, recorded, way)


def resume(task, recorded, way):
    task.store["mlfleet"] = json.dumps(recorded["state"])
    if way == "trigger":
        trigger = recorded["trigger"]
        return task.start(deferred_to=ReconcileTrigger(trigger["goal_class"], json.dumps(trigger["goal"])))
    task.ti.try_number = 1
    return task.start() if way == "retry" else task.clear()


@pytest.mark.parametrize("way", ["trigger", "retry", "clear"])
def test_they_keep_their_jobs_and_tickets(yard, way):  # noqa: F811
    recorded = restore(yard)
    tasks = {name: take_up(yard.airflow, name, each, way) for name, each in recorded.items()}
    for task in tasks.values():
        task.wait("deferred")
    (job,), ticket = yard.sagemaker.jobs, recorded["train"]["arguments"]["ticket"]
    assert list(yard.held()) == [ticket["name"]]

    yard.sagemaker.move(job, "Completed")
    yard.cluster.hold = False
    assert tasks["train"].wait("success").result["job_name"] == job
    assert [tasks["reshard"].wait("success").result["job_id"]] == list(yard.cluster.jobs)
    release = yard.airflow.task(lambda: ReleaseTicketOperator(task_id="release", ticket=ticket), run_id="run")
    assert release.run()["status"] == "completed"

    queued = recorded["queued"]["state"]["memory"]["ticket"]["name"]
    assert tasks["queued"].wait("success").result["name"] == queued
    assert (list(yard.held()), yard.sagemaker.states()) == ([queued], ["Completed"])


@pytest.mark.parametrize("way", ["trigger", "retry", "clear"])
def test_a_tests_job_is_adopted_and_judged(yard, way, monkeypatch):  # noqa: F811
    monkeypatch.setattr(evidence, "SETTLING", timedelta())  # Such a job has no runner to say that its log is whole.
    recorded = json.loads(as_of_now(Path(__file__).with_name("in_flight_test.json").read_text()))
    restore_aws(yard, recorded)
    plan = yard.airflow.task(lambda: BaseOperator(task_id="plan"), run_id="run")
    plan.state = "success"
    plan.xcom.update(recorded["plan"])
    train = yard.airflow.task(lambda: RunTestOperator(task_id="test.train", deferrable=True), run_id="run", map_index=0)
    resume(train, recorded, way).wait("deferred")

    (job,), logs = yard.sagemaker.jobs, yard.aws.client("logs")
    stream = {"logGroupName": "/aws/sagemaker/TrainingJobs", "logStreamName": f"{job}/algo-1-1767225600"}
    with suppress(logs.exceptions.ResourceAlreadyExistsException):
        logs.create_log_group(logGroupName=stream["logGroupName"])
    logs.create_log_stream(**stream)
    logs.put_log_events(**stream, logEvents=[{"timestamp": int(utcnow().timestamp() * 1000), "message": "loss=0.5"}])
    yard.sagemaker.move(job, "Completed")
    train.xcom["return_value"] = train.wait("success").result
    (test,) = yard.airflow.task(lambda: ReportOperator(task_id="report"), run_id="run").run()["tests"]
    assert (test["verdict"], test["metrics"], test["steps"][0]["job_names"]) == ("passed", {"loss": 0.5}, [job])
    assert (yard.sagemaker.states(), yard.held()) == (["Completed"], {})


@pytest.mark.long
@pytest.mark.parametrize("way", ["trigger", "retry"])
def test_a_slurm_tests_job_is_adopted_and_judged(aws, airflow, connect, tmp_path_factory, way):
    require_slurm()
    aws.client("s3").create_bucket(Bucket="artifacts")
    with Lab(tmp_path_factory.mktemp("slurm"), "lab-cpu-0") as lab:
        lab.power_up("lab-cpu-0")
        connect({"slurm_default": lab.connection()})
        text = Path(__file__).with_name("in_flight_slurm_test.json").read_text()
        recorded = json.loads(as_of_now(text).replace("/JOBS_DIR", str(lab.jobs_dir)))
        job = recorded["state"]["memory"]["job"]
        folder = Path(job["work_dir"])
        (folder / "code").mkdir(parents=True)
        for name, content in (recorded["files"] | {"batch": recorded["batch_script"]}).items():
            (folder / name).write_text(content)
        options = {"comment": job["comment"], "job-name": job["name"], "chdir": folder, "output": job["output"]}
        lab.run("sbatch", *(f"--{name}={value}" for name, value in options.items()), str(folder / "batch"))

        plan = airflow.task(lambda: BaseOperator(task_id="plan"), run_id="run")
        plan.state = "success"
        plan.xcom.update(recorded["plan"])
        train = airflow.task(lambda: RunTestOperator(task_id="test.train", deferrable=True), run_id="run", map_index=0)
        resume(train, recorded, way).wait("deferred")
        (folder / "go").touch()
        train.xcom["return_value"] = train.wait("success").result
        (test,) = airflow.task(lambda: ReportOperator(task_id="report"), run_id="run").run()["tests"]
        assert (test["verdict"], test["metrics"]) == ("passed", {"loss": 0.5})
        assert lab.run("squeue", "--noheader", "--states=all", "--format=%i %T").split() == ["1", "COMPLETED"]

"""SageMaker as it really answers, and configs as its SDK really makes them."""

import json
import logging
import math
import time
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from mlfleet.core.identity import OwnerTags
from mlfleet.sagemaker import StopTrainingJobOperator, TrainingJobOperator, TrainingJobSensor
from mlfleet.sagemaker.request import load_config, without_parse_time
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from tests.logs import until_logged
from tests.sagemaker.samples import CREATE, DESCRIBE, STOP, channel, config, details, shows, writes

GPU, SECOND, THIRD = "ml.p4d.24xlarge", "ml.g5.xlarge", "ml.g6.xlarge"
PLAN = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/next-week"
COMPLETES = [Phase("Completed")]
WEEK = 7 * 86400


@pytest.fixture
def deferrable():
    return True


def on_gpu(resources=None, **changes):
    return config(
        ResourceConfig={"InstanceType": GPU, "InstanceCount": 1, "VolumeSizeInGB": 1} | (resources or {}), **changes
    )


def types_of(sagemaker):
    return [job.request["ResourceConfig"]["InstanceType"] for job in sagemaker.jobs.values()]


def first_type_follows(sagemaker, *script):
    sagemaker.script_for = lambda body: script if body["ResourceConfig"]["InstanceType"] == GPU else COMPLETES


@pytest.fixture
def from_the_sdk(aws, tmp_path):
    """Make an operator whose name, upload key and hyperparameters hold another time at each parse."""
    (tmp_path / "train.py").write_text("print(1)")
    aws.client("s3").create_bucket(Bucket="code")
    parses = count(100)

    def parse():
        name = f"pytorch-training-2026-03-01-10-20-30-{next(parses)}"
        key = f"{name}/source/sourcedir.tar.gz"
        settings = {"sagemaker_job_name": name, "sagemaker_submit_directory": f"s3://code/{key}"}
        given = on_gpu(
            TrainingJobName=name,
            HyperParameters={key: json.dumps(value) for key, value in settings.items()},
            S3Operations={"S3Upload": [{"Path": str(tmp_path), "Bucket": "code", "Key": key, "Tar": True}]},
        )
        options = {"poll_interval": 0.05, "print_log": False, "deferrable": True}
        return TrainingJobOperator(task_id="train", config=given, fallback_instance_types=[SECOND], **options)

    return parse


def test_a_clear_adopts_a_request_that_differs_only_by_the_time_of_the_parse(sagemaker, airflow, from_the_sdk):
    shows(task := airflow.task(from_the_sdk).start(), "InProgress")
    shows(task.wait("deferred").clear(), "InProgress")
    assert writes(sagemaker) == [CREATE]


@pytest.mark.parametrize("goal_is_rebuilt", [False, True])
def test_such_a_requests_fallback_is_on_the_next_type_and_has_its_code(
    aws, sagemaker, airflow, from_the_sdk, monkeypatch, goal_is_rebuilt
):
    if goal_is_rebuilt:  # As for a task that the first release deferred.
        monkeypatch.setattr("mlfleet.core.reconcile.tries._unpack", lambda packed: None)
    first_type_follows(sagemaker, Phase("Pending"))
    task = airflow.task(from_the_sdk).start().wait("deferred")
    sagemaker.move(next(iter(sagemaker.jobs)), "Failed", reason="CapacityError: none")
    code = json.loads(task.wait("success").result["Training"]["HyperParameters"]["sagemaker_submit_directory"])
    assert types_of(sagemaker) == [GPU, SECOND]
    assert aws.client("s3").head_object(Bucket="code", Key=code.removeprefix("s3://code/"))


@pytest.mark.parametrize(
    ("names", "change", "same"),
    [
        (("a-1772360430", "a-1772360461"), lambda name: {"OutputDataConfig": {"S3OutputPath": f"s3://o/{name}"}}, True),
        (
            ("a-1772360430-9f2c", "a-1772360461-77d0"),
            lambda name: {"HyperParameters": {"sagemaker_job_name": name}},
            True,
        ),
        (("a-202603011020", "a-202603011021"), lambda name: {"InputDataConfig": [channel(f"s3://in/{name}")]}, False),
        (("a-202603011020", "a-202603011021"), lambda name: {"HyperParameters": {"build": name[2:]}}, False),
        (("a-9f2c4e1ab0", "a-77d01c3e5f"), lambda name: {"HyperParameters": {"sagemaker_job_name": name}}, False),
        (("resnet", "vgg"), lambda name: {"OutputDataConfig": {"S3OutputPath": f"s3://o/{name}"}}, False),
    ],
)
def test_only_a_time_in_the_name_and_where_the_job_writes_is_left_out_of_a_request(names, change, same):
    one, other = (without_parse_time(load_config(config(TrainingJobName=name, **change(name)))) for name in names)
    assert (one == other) == same


@pytest.mark.parametrize(
    ("script", "types", "cause", "state"),
    [
        ([Phase("Starting", 200), Phase("Training")], [GPU], "max_runtime", "failed"),
        ([Phase("Starting")], [GPU, SECOND], None, "success"),
        ([Phase("Training", 200), Phase("Interrupted")], [GPU, SECOND], None, "success"),
    ],
)
def test_a_spot_job_that_used_up_its_time_training_did_not_lack_capacity(
    sagemaker, airflow, make, script, types, cause, state
):
    first_type_follows(sagemaker, *script)
    spot = on_gpu(
        EnableManagedSpotTraining=True, StoppingCondition={"MaxRuntimeInSeconds": 3600, "MaxWaitTimeInSeconds": 3600}
    )
    task = airflow.task(make(config=spot, fallback_instance_types=[SECOND, THIRD], retries=2)).start().wait("deferred")
    sagemaker.clock = lambda: time.time() + 3700
    assert task.wait(state).xcom["outcome"].get("details", {}).get("cause") == cause
    assert types_of(sagemaker) == types


@pytest.mark.parametrize(
    ("options", "seconds"), [({"pending_timeout": "120"}, 121), ({}, 1801), ({"timeout": 1000}, 501)]
)
def test_a_job_that_stays_pending_gives_way_to_the_next_type(sagemaker, airflow, make, clock, options, seconds):
    first_type_follows(sagemaker, Phase("Pending"))
    task = airflow.task(make(config=on_gpu(), fallback_instance_types=[SECOND], **options)).start().wait("deferred")
    clock.advance(seconds)
    [earlier] = task.wait("success").result["earlier_attempts"]
    assert (types_of(sagemaker), earlier["status"], earlier["cause"]) == ([GPU, SECOND], "Stopped", "capacity")


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([Phase("Pending")], {}),
        ([Phase("Starting")], {"fallback_instance_types": [SECOND]}),
        ([Phase("Training", 0), Phase("Pending")], {"pending_timeout": 60}),
        ([Phase("Pending")], {"fallback_instance_types": [SECOND], "config": on_gpu({"TrainingPlanArn": PLAN})}),
    ],
)
def test_a_job_that_has_its_instances_or_no_better_choice_is_left_to_wait(
    sagemaker, airflow, make, clock, script, options
):
    first_type_follows(sagemaker, *script)
    airflow.task(make(**{"config": on_gpu()} | options)).start().wait("deferred")
    clock.advance(hours=2)
    reads = sagemaker.faults.count(DESCRIBE)
    wait_until(lambda: sagemaker.faults.count(DESCRIBE) > reads + 3, "a few more looks")
    assert writes(sagemaker) == [CREATE]


def test_a_pending_timeout_on_the_last_type_is_no_capacity(sagemaker, airflow, make, clock):
    first_type_follows(sagemaker, Phase("Pending"))
    task = airflow.task(make(config=on_gpu(), pending_timeout=60, retries=1)).start().wait("deferred")
    clock.advance(61)
    assert (details(task.wait("up_for_retry"))["cause"], sagemaker.states()) == ("capacity", ["Stopped"])


def test_a_job_that_its_pending_limit_stopped_lacked_capacity(sagemaker, airflow, make):
    first_type_follows(sagemaker, Phase("Pending"))
    limited = on_gpu(StoppingCondition={"MaxRuntimeInSeconds": 3600, "MaxPendingTimeInSeconds": 7200})
    task = airflow.task(make(config=limited, fallback_instance_types=[SECOND])).start().wait("deferred")
    sagemaker.clock = lambda: time.time() + 7201
    task.wait("success")
    assert (types_of(sagemaker), sagemaker.faults.count(STOP)) == ([GPU, SECOND], 0)


@pytest.mark.parametrize("refusal", ["not_in_region", "invalid_types"])
@pytest.mark.parametrize("refused", [GPU, SECOND])
def test_a_type_that_is_refused_is_passed_over(sagemaker, airflow, make, refusal, refused):
    getattr(sagemaker, refusal).add(refused)
    sagemaker.no_capacity, sagemaker.script = {GPU, SECOND}, COMPLETES
    result = airflow.task(make(config=on_gpu(), fallback_instance_types=[SECOND, THIRD])).run()
    assert (result["instance_type"], len(sagemaker.jobs)) == (THIRD, 2)


@pytest.mark.parametrize("refusal", ["not_in_region", "invalid_types"])
@pytest.mark.parametrize(("fallbacks", "state"), [([], "failed"), ([SECOND], "up_for_retry")])
def test_a_refused_last_type_fails_at_once_and_for_good_unless_another_only_lacked_capacity(
    sagemaker, airflow, make, refusal, fallbacks, state
):
    getattr(sagemaker, refusal).add(last := [GPU, *fallbacks][-1])
    sagemaker.no_capacity.add(GPU)
    task = airflow.task(make(config=on_gpu(), fallback_instance_types=fallbacks, retries=1)).start().wait(state)
    assert last in str(task.error)


@pytest.mark.parametrize("tasks", [1, 3], ids=["described", "listed"])
def test_a_message_that_changes_in_place_is_logged_once(sagemaker, airflow, make, caplog, tasks):
    caplog.set_level(logging.INFO)
    sagemaker.script = [Phase("Starting")]
    task, *_ = [airflow.task(make()).start().wait("deferred") for _ in range(tasks)]
    name, message = next(iter(sagemaker.jobs)), "Insufficient capacity error from EC2 while launching instances"
    sagemaker.move(name, "Starting", message=message)
    until_logged(caplog, message)
    sagemaker.move(name, "Completed")
    task.wait("success")
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize(("readable", "weeks"), [(True, 2), (False, 52)])
def test_a_detached_job_on_a_training_plan_is_not_due_before_the_plan_ends(
    aws, sagemaker, airflow, make, readable, weeks
):
    sagemaker.plans["next-week"] = (time.time() + WEEK, time.time() + 2 * WEEK)
    aws.refuse("AccessDeniedException", "sagemaker.DescribeTrainingPlan", times=0 if readable else math.inf)
    name = airflow.task(make(config=on_gpu({"TrainingPlanArn": PLAN}), wait_for_completion=False)).run()["job_name"]
    left = OwnerTags.from_tags(sagemaker.jobs[name].tags).deadline - datetime.now(UTC)
    assert timedelta(weeks=weeks) < left < timedelta(weeks=weeks, days=3)


def test_a_fallback_leaves_the_training_plan(sagemaker, airflow, make):
    sagemaker.no_capacity, sagemaker.script = {GPU}, COMPLETES
    airflow.task(make(config=on_gpu({"TrainingPlanArn": PLAN}), fallback_instance_types=[SECOND])).run()
    assert [job.request["ResourceConfig"].get("TrainingPlanArn") for job in sagemaker.jobs.values()] == [PLAN, None]


def sensor():
    return TrainingJobSensor(task_id="wait", job_name="resnet", poke_interval=0.05, print_log=False, deferrable=True)


def test_a_sensor_and_a_stop_find_their_runs_job_by_its_configured_name(sagemaker, airflow, make):
    airflow.task(make(wait_for_completion=False), run_id="yesterday").run()
    name = airflow.task(make(wait_for_completion=False), run_id="today").run()["job_name"]
    shows(watching := airflow.task(sensor, run_id="today").start(), f"{name} is InProgress")
    airflow.task(
        lambda: StopTrainingJobOperator(task_id="stop", job_name="resnet", poll_interval=0.05), run_id="today"
    ).run()
    assert details(watching.wait("failed"))["job_name"] == name
    assert sagemaker.states() == ["InProgress", "Stopped"]


@pytest.mark.parametrize("starters", [[{"dag_id": "other"}], [{"map_index": 0}, {"map_index": 1}]])
def test_a_sensor_that_cannot_tell_which_job_is_meant_fails_at_once_and_says_why(sagemaker, airflow, make, starters):
    for starter in starters:
        airflow.task(make(wait_for_completion=False), run_id="today", **starter).run()
    assert "only a prefix" in str(airflow.task(sensor, run_id="today").start().wait("failed").error)


def test_a_sensor_waits_for_its_own_runs_job_and_says_how_jobs_are_named(sagemaker, airflow, make):
    airflow.task(make(wait_for_completion=False), run_id="yesterday").run()
    shows(airflow.task(sensor, run_id="today").start(), "only a prefix")


@pytest.mark.parametrize("name", ["GITHUB_PAT", "DB_PASS", "DATABASE_URL", "SLACK_HOOK"])
def test_a_failure_reason_repeats_no_environment_value(sagemaker, airflow, make, name):
    value = "postgres://app:hunter2-hunter2@db/x" if name == "DATABASE_URL" else "hunter2-hunter2"
    sagemaker.script = [Phase("Failed", reason=f"AlgorithmError: refused {value}")]
    task = airflow.task(make(config=config(Environment={name: value}))).start().wait("failed")
    assert "refused ***" in str(task.error)
    assert "hunter2" not in json.dumps([task.xcom, task.store])


@pytest.mark.parametrize(
    ("code", "times"), [("AccessDeniedException", 1), ("InvalidSignatureException", 2), ("ExpiredTokenException", 2)]
)
def test_a_refused_poll_stops_nothing(aws, sagemaker, running, caplog, code, times):
    task, name = running()
    aws.refuse(code, DESCRIBE, times=times)
    until_logged(caplog, "Cannot see")
    sagemaker.move(name, "Completed")
    task.wait("success")
    assert writes(sagemaker) == [CREATE]

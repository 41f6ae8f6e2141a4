"""Processing and transform jobs: what they share with training jobs, and what only they have."""

import asyncio
import json
import logging
import math
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from airflow.providers.amazon.aws.operators.sagemaker import SageMakerProcessingOperator, SageMakerTransformOperator
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TimedOut, WrongRequest
from mlfleet.core.registry.systems import job_kind
from mlfleet.pool import SetPoolLimitOperator
from mlfleet.sagemaker import ProcessingJobOperator, TransformJobOperator, watcher
from mlfleet.sagemaker.api import PROCESSING, TRANSFORM
from mlfleet.sagemaker.request import load_config
from mlfleet.sagemaker.system import SYSTEM, Region
from mlfleet.sandbox.sagemaker import Phase
from tests.sagemaker.samples import details, processing, shows, transform
from tests.sagemaker.test_stock import arguments

SECRET = "hunter2-hunter2"
KINDS = {
    "processing": (ProcessingJobOperator, SageMakerProcessingOperator, PROCESSING, processing, "prepared"),
    "transform": (TransformJobOperator, SageMakerTransformOperator, TRANSFORM, transform, "guesses"),
}
only_processing = pytest.mark.parametrize("kind", ["processing"], indirect=True)
only_transform = pytest.mark.parametrize("kind", ["transform"], indirect=True)


@pytest.fixture(params=KINDS)
def kind(request):
    return SimpleNamespace(
        **dict(zip(("operator", "stock", "api", "config", "folder"), KINDS[request.param], strict=True))
    )


@pytest.fixture
def make(kind):
    def make(**options):
        options = {"config": kind.config(), "poll_interval": 0.05, "print_log": False, "deferrable": True} | options
        return lambda: kind.operator(task_id="job", **options)

    return make


@pytest.fixture
def running(sagemaker, airflow, make):
    def start(**options):
        shows(task := airflow.task(make(**options)).start(), "is InProgress")
        return task.wait("deferred"), list(sagemaker.jobs)[-1]

    return start


def test_every_stock_argument_is_accepted(kind):
    assert arguments(kind.stock) <= arguments(kind.operator)
    assert set(kind.stock.template_fields) <= set(kind.operator.template_fields)


def test_a_job_outlives_a_crash_and_reports_its_output_log_and_lineage(aws, sagemaker, kind, running, caplog):
    caplog.set_level(logging.INFO)
    task, name = running(retries=1, print_log=True)
    links = [link.get_link(task.operator, ti_key=None) for link in task.operator.operator_extra_links]
    assert links[0].endswith(f"#/{kind.api.name.lower()}-jobs/{name}")
    assert f"{kind.api.name}Jobs" in links[1]
    task.crash()
    logs, where = aws.client("logs"), {"logGroupName": kind.api.log_group, "logStreamName": f"{name}/algo-1-17"}
    logs.create_log_group(logGroupName=kind.api.log_group)
    logs.create_log_stream(**where)
    logs.put_log_events(**where, logEvents=[{"timestamp": int(time.time() * 1000), "message": "working"}])
    sagemaker.move(name, "Completed")
    result = task.run()
    assert (sagemaker.states(), result[kind.api.name][kind.api.name_key]) == (["Completed"], name)
    assert result["output_uri"] == task.xcom["output_uri"] == f"s3://artifacts/{kind.folder}"
    assert "[algo-1] working" in caplog.text
    assert [each.name for each in task.operator.get_openlineage_facets_on_complete(None).outputs] == [kind.folder]


def test_a_mark_and_the_deadline_stop_the_job(sagemaker, running, pass_deadline):
    running()[0].mark("failed")
    task, _ = running(timeout=600)
    pass_deadline()
    assert isinstance(task.wait("failed").error, TimedOut)
    assert sagemaker.states() == ["Stopped"] * 2


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(Phase("Stopped"), "stopped"), (Phase("Failed", reason="AlgorithmError: See logs"), "workload")],
)
def test_no_other_ending_passes_for_success(sagemaker, airflow, make, ending, cause):
    sagemaker.script = [ending]
    outcome = details(airflow.task(make()).start().wait("failed"))
    assert (outcome["cause"], outcome["output_uri"]) == (cause, None)


@only_processing
def test_a_processing_job_past_its_runtime_is_told_from_one_that_was_stopped(sagemaker, running):
    task, name = running(config=processing(StoppingCondition={"MaxRuntimeInSeconds": 60}))
    sagemaker.jobs[name].started_at -= 61
    assert details(task.wait("failed"))["cause"] == "max_runtime"


def test_a_fallback_holds_tickets_of_its_kinds_pool(aws, sagemaker, airflow, kind, make):
    aws.client("s3").create_bucket(Bucket="pool")
    for each in ("ml.m5.large", "ml.c5.xlarge"):
        pool = {"bucket": "pool", "instance_type": each, "job_type": kind.api.job_type, "limit": 2}
        airflow.task(lambda pool=pool: SetPoolLimitOperator(task_id="limit", **pool)).run()
    sagemaker.no_capacity, sagemaker.script = {"ml.m5.large"}, [Phase("Completed")]
    result = airflow.task(make(ticket_pool="pool", fallback_instance_types=["ml.c5.xlarge"])).run()
    assert (result["instance_type"], result["ticket"]["job_type"]) == ("ml.c5.xlarge", kind.api.job_type)


def test_waits_share_a_listing(sagemaker, kind):
    jobs = [sagemaker.add_job(f"job-{number}", kind=kind.api.name) for number in range(20)]

    async def poll():
        keys = [(job.name, datetime.fromtimestamp(job.created_at, UTC)) for job in jobs]
        return await asyncio.gather(*(watcher.look(Aws(), *key, kind.api) for key in keys))

    assert all(run_sync(poll()))
    assert [call.operation for call in sagemaker.faults.calls] == [f"sagemaker.List{kind.api.name}Jobs"]


def test_the_janitor_and_the_page_find_the_job_without_walking_all_history(sagemaker, kind, running):
    for number in range(250):
        sagemaker.add_job(f"old-{number}", kind=kind.api.name, script=[Phase("Completed")], created_at=1000 + number)
    sagemaker.add_job("someone-elses", kind=kind.api.name)
    task, name = running()
    task.crash()
    [found] = run_sync(SYSTEM.live_jobs(Region()))
    assert (found.ref.name, found.phase, found.instances, job_kind(found.ref).noun) == (
        name,
        "running",
        2,
        kind.api.noun,
    )
    assert sagemaker.faults.count(f"sagemaker.List{kind.api.name}Jobs") == 1
    run_sync(job_kind(found.ref).stop(found.ref))
    assert sagemaker.jobs[name].status != "InProgress"


def test_a_policy_for_training_jobs_alone_does_not_end_the_sweep(aws, sagemaker, kind, caplog):
    aws.refuse("AccessDeniedException", f"sagemaker.List{kind.api.name}Jobs", times=math.inf)
    assert run_sync(SYSTEM.live_jobs(Region())) == []
    assert f"No {kind.api.noun} is looked for" in caplog.text


@only_processing
def test_output_files_and_no_secrets_go_into_the_result(aws, sagemaker, airflow, make):
    aws.client("s3").create_bucket(Bucket="artifacts")
    aws.client("s3").put_object(Bucket="artifacts", Key="prepared/score.json", Body=b'{"f1": 0.5, "loss": NaN}')
    sagemaker.script = [Phase("Completed")]
    files = [{"result_name": name, "output_name": "data", "file_name": f"{name}.json"} for name in ("score", "gone")]
    app = {"ImageUri": "image", "ContainerArguments": ["--api-key", SECRET, f"--db-pass={SECRET}2"]}
    result = airflow.task(make(config=processing(AppSpecification=app), output_files_to_xcom=files)).run()
    assert result["OutputFiles"]["score"] == {"f1": 0.5, "loss": None}
    assert result["OutputFiles"]["gone"] == {"_error": "File not found: s3://artifacts/prepared/gone.json"}
    assert result["outputs"] == {"data": "s3://artifacts/prepared"}
    assert SECRET not in json.dumps(result)


@only_transform
def test_a_model_goes_with_its_job_and_an_edited_one_is_never_mistaken_for_it(aws, sagemaker, airflow, make):
    aws.client("iam").create_role(RoleName="serving", AssumeRolePolicyDocument="{}")
    model = {"ExecutionRoleArn": "serving", "PrimaryContainer": {"Image": "first", "Environment": {"X": SECRET}}}
    sagemaker.planted, sagemaker.script = [[Phase("Failed")]], [Phase("Completed")]
    task = airflow.task(make(config=transform(model), retries=1)).start().wait("up_for_retry")
    result = task.run()
    assert (sagemaker.models, result["Model"]["ModelName"]) == ({}, result["Transform"]["ModelName"])
    assert result["Model"]["PrimaryContainer"] == {"Image": "first", "Environment": {"X": "***"}}
    assert task.clear(make()).wait("success").result["Model"]["PrimaryContainer"]["Image"] == "image"


@only_transform
def test_a_model_that_exists_is_used_by_its_name(aws, sagemaker, airflow, make):
    sagemaker.script = [Phase("Completed")]
    with pytest.raises(AirflowFailException, match="Could not find model"):
        airflow.task(make(config=transform()["Transform"])).run()
    aws.client("sagemaker").create_model(**transform()["Model"])
    assert airflow.task(make(config=transform()["Transform"])).run()["Model"]["ModelName"] == "resnet"
    assert list(sagemaker.models) == ["resnet"]


@only_transform
def test_a_model_that_no_task_saw_the_end_of_goes_after_thirty_days_if_it_is_ours(aws, sagemaker, airflow, make):
    def detached():
        return airflow.task(make(wait_for_completion=False)).run()["Model"]["ModelName"]

    old, recent = detached(), detached()
    others = [f"resnet-{'0' * 16}-0000000{number}" for number in range(2)]
    for name, tags in zip(others, ([], [{"Key": "mlfleet:transform-model", "Value": "another"}]), strict=True):
        aws.client("sagemaker").create_model(**transform({"ModelName": name, "Tags": tags})["Model"])
    for name in (old, *others):
        sagemaker.hosting.models[name].created_at -= 31 * 86400
    sagemaker.hosting.models[recent].created_at -= 29 * 86400
    newest = detached()
    assert set(sagemaker.models) == {recent, newest, *others}


@pytest.mark.parametrize(
    ("api", "wrong", "message"),
    [
        (PROCESSING, processing(AppSpecification={}), "AppSpecification.ImageUri: this is required"),
        (PROCESSING, processing(Environment={"1A": "b"}), "do not start with a digit"),
        (TRANSFORM, transform(TransformOutput={"S3OutputPath": "/tmp"}), "Transform.TransformOutput.S3OutputPath"),
        (TRANSFORM, transform({"PrimaryContainr": {}}), "Model: unknown key.*did you mean 'PrimaryContainer'"),
        (TRANSFORM, {"Model": transform()["Model"]}, "Transform: write the request"),
        (TRANSFORM, transform() | {"Modle": {}}, "did you mean 'Model'"),
    ],
)
def test_a_wrong_config_is_refused_by_its_field(api, wrong, message):
    with pytest.raises(WrongRequest, match=message):
        load_config(wrong, api)

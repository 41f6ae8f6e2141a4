"""``endpoint`` on a test, with scripted jobs and endpoints."""

import json
import math
from dataclasses import replace

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.pool.inventory import list_pools
from mlfleet.pool.model import PoolRef
from mlfleet.pool.upkeep import set_limit
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase, SageMakerStandIn
from mlfleet.sandbox.sagemaker.hosted import GONE
from mlfleet.testjobs.cause.operators import PlanQuestionOperator
from mlfleet.testjobs.cause.questions import plan_comparison
from mlfleet.testjobs.cause.variants import Variants
from mlfleet.testjobs.run.operators import PlanTestsOperator
from mlfleet.testjobs.run.plan import make_plan
from mlfleet.testjobs.s3 import address
from tests.janitor.yard import hurry
from tests.sagemaker.samples import shows
from tests.testjobs.samples import OWNER, matrix

CPU, GPU, OTHER_GPU = "ml.m5.large", "ml.g5.xlarge", "ml.g6.xlarge"
PASS, HANG = [Phase("Completed")], [Phase("Training")]


def served(name="one", endpoint=None, **fields):
    return {"name": name, "endpoint": {"image": "server:2", "instance_type": GPU} | (endpoint or {})} | fields


def quick(*tests):
    return matrix(*tests, reshard=None, poll_interval=0.03, prices={CPU: 0, GPU: 3600, OTHER_GPU: 3600})


def tickets():
    return sorted(pool.name for pool in run_sync(list_pools(Aws(), "pools")) for _ in pool.holders + pool.waiting)


@pytest.fixture
def sagemaker(aws, suite, monkeypatch):
    hurry(monkeypatch)
    suite.s3.create_bucket(Bucket="pools")
    for pool in ((CPU, "training"), (GPU, "inference"), (OTHER_GPU, "inference")):
        run_sync(set_limit(PoolRef.at(Aws(), "pools", *pool), 1))
    with SageMakerStandIn(aws) as sagemaker:
        sagemaker.script = PASS
        yield sagemaker
        assert sagemaker.hosting.deleted_in_use == []


def test_the_image_and_the_type_under_test_are_the_endpoints():
    endpoint = {
        "script": "digits/serve.py",
        "config": {"ProductionVariant": {"InferenceAmiVersion": "al2-ami-sagemaker-inference-gpu-2"}},
    }
    (planned,) = make_plan(
        quick(served(endpoint=endpoint, script="digits/query.py", channels={"model": "s3://own/m"})), None, OWNER
    ).tests
    assert (planned.test.image, planned.test.instance_type) == ("server:2", GPU)
    assert planned.config["AlgorithmSpecification"]["TrainingImage"] == "image"
    container = planned.endpoint["Model"]["PrimaryContainer"]
    assert container["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://own/m/"
    assert container["Environment"]["SAGEMAKER_PROGRAM"] == "serve.py"
    assert "InferenceAmiVersion" in planned.endpoint["EndpointConfig"]["ProductionVariants"][0]


@pytest.mark.parametrize(
    ("test", "problem"),
    [
        (served(runs_on="slurm", script="digits/train.py"), "endpoint: only a SageMaker job"),
        (served(config={"EnableNetworkIsolation": True}), "could not reach its endpoint"),
        (served(environment={"MLFLEET_ENDPOINT": "mine"}), "environment.MLFLEET_ENDPOINT: this is set"),
        (served(metrics={"endpoint_startup": {"unit": "ms"}}), "endpoint_startup.unit: mlfleet measures this"),
        (served(endpoint={"image": None}), r"endpoint\.image"),
        (served(endpoint={"script": "digits/no.py"}, script="digits/query.py"), "endpoint.script: there is no file"),
        (served(endpoint={"script": "endpoint/echo.py"}, script="digits/query.py"), "move it into digits"),
        (served(endpoint={"script": "digits/serve.py"}), "give the test one"),
        (served(endpoint={"config": {"Modle": {}}}), "endpoint.config: unknown key 'Modle'; did you mean 'Model'"),
        (served(endpoint={"config": {"Model": 3}}), "endpoint.config.Model"),
        (served(endpoint={"config": {"ProductionVariant": {"InstanceType": CPU}}}), "other fields set this"),
        (served(endpoint={"environment": {"A": "x" * 1025}}), "endpoint: .*at most 1024"),
    ],
)
def test_a_wrong_endpoint_is_refused_with_its_field(test, problem):
    with pytest.raises(WrongRequest, match=problem):
        make_plan(quick(test), None, OWNER)


@pytest.mark.parametrize(
    ("endpoint", "fix"),
    [
        ({"instance_type": CPU}, f"set-limit {CPU} LIMIT --job-type inference"),
        ({"instances": 2}, f"set-limit {GPU} 2 --job-type inference"),
    ],
)
def test_the_plan_refuses_an_endpoint_that_no_pool_can_hold(suite, sagemaker, endpoint, fix):
    error = str(suite.finish(PlanTestsOperator, "plan", matrix=quick(served(endpoint=endpoint))).error)
    assert ("'one': endpoint.instance_type" in error, fix in error) == (True, True), error


def test_another_build_of_the_test_changes_the_endpoints_image_and_not_the_jobs():
    document = quick(served(endpoint={"image": "server:${tag}"})) | {"variables": {"tag": "2"}}
    variants = Variants(make_plan(document, None, OWNER), document, Aws())
    other = variants.planned(replace(variants.recipe("one", {"tag": "1"}), digest=f"sha256:{'0' * 64}"))
    assert (other.test.image, other.config) == ("server:1", variants.plan.tests[0].config)
    assert other.endpoint["Model"]["PrimaryContainer"]["Image"].endswith(f"@sha256:{'0' * 64}")


@pytest.mark.long
def test_it_is_up_for_the_job_and_its_start_and_hours_are_reported(suite, sagemaker, deferrable):
    sagemaker.script, sagemaker.hosting.creating_seconds = HANG, 0.25
    suite.plan(quick(served()))
    shows(train := suite.train(deferrable=deferrable).start(), "InProgress")
    (job,), (endpoint,) = sagemaker.jobs.values(), sagemaker.hosting.created
    assert (job.request["Environment"], endpoint.status) == ({"MLFLEET_ENDPOINT": endpoint.name}, "InService")
    sagemaker.move(job.name, "Completed")
    assert (suite.ended(train).state, sagemaker.hosting.leftovers(), tickets()) == ("success", [], [])
    (test,) = suite.report().xcom["return_value"]["tests"]
    assert test["metrics"] == {"endpoint_startup": pytest.approx(0.25, abs=0.002)}
    assert 0 <= test["cost"] - (endpoint.ended_at - endpoint.created_at) < 10


@pytest.mark.long
def test_nothing_is_created_until_both_have_instances_and_rivals_take_turns(suite, sagemaker):
    sagemaker.planted.append(HANG)
    suite.plan(quick({"name": "holder"}, served("a"), served("b")))
    shows(holder := suite.train(0).start(), "InProgress")
    rivals = [suite.train(index, deferrable=True).start() for index in (1, 2)]
    for each in rivals:
        shows(each, "in the queue")
    assert (sagemaker.hosting.leftovers(), tickets()) == ([], [f"{CPU}-training"] * 3)
    sagemaker.move(next(iter(sagemaker.jobs)), "Completed")
    assert [suite.ended(each).state for each in (holder, *rivals)] == ["success"] * 3
    first, second = sagemaker.hosting.created
    assert (first.ended_at <= second.created_at, tickets()) == (True, [])


@pytest.mark.long
def test_a_retry_gets_a_new_endpoint_of_the_type_that_the_first_fell_back_to(suite, sagemaker):
    sagemaker.no_capacity.add(GPU)
    sagemaker.planted.append([Phase("Failed", reason="AlgorithmError: exit code 1")])
    suite.plan(quick(served(endpoint={"fallback_instance_types": [OTHER_GPU]}, retries=1)))
    jobs = suite.ended(suite.train().start()).xcom["return_value"]["jobs"]
    assert [job["instance_type"] for job in jobs] == [GPU, OTHER_GPU, CPU, OTHER_GPU, CPU]
    assert (sagemaker.hosting.leftovers(), tickets()) == ([], [])


@pytest.mark.long
@pytest.mark.parametrize("fallbacks", [[GPU, GPU, OTHER_GPU], [GPU, OTHER_GPU, CPU]])
def test_a_type_that_is_listed_twice_is_tried_once_and_hides_no_other(suite, sagemaker, fallbacks):
    for instance_type in (GPU, OTHER_GPU):
        run_sync(set_limit(PoolRef.at(Aws(), "pools", instance_type, "training"), 1))
    sagemaker.no_capacity |= {CPU, GPU}
    suite.plan(quick({"name": "one", "fallback_instance_types": fallbacks}))
    train = suite.train().start()
    wait_until(lambda: len(sagemaker.jobs) >= 3, "three jobs")
    tried = [job.request["ResourceConfig"]["InstanceType"] for job in list(sagemaker.jobs.values())]
    assert tried == [CPU, GPU, OTHER_GPU]
    assert suite.ended(train).state == "success"


@pytest.mark.long
def test_a_comparison_serves_the_needed_tests_one_model_from_each_sides_image(suite, sagemaker, aws):
    seen = []

    def start_by_image(call):
        container = sagemaker.models[json.loads(call.body)["EndpointName"]]["PrimaryContainer"]
        seen.append((container["Image"], container["ModelDataUrl"]))
        sagemaker.hosting.creating_seconds = (0.3 if container["Image"] == "server:b" else 0.1) + len(seen) / 1000

    aws.faults.add(Rule("sagemaker.CreateEndpoint", times=math.inf, before=start_by_image))
    test = served(endpoint={"image": "server:${tag}"}, needs="train", metrics={"endpoint_startup": {"better": "lower"}})
    document = quick({"name": "train"}, test) | {"variables": {"tag": "a"}}
    sides = {"base": {"tag": "a"}, "new": {"tag": "b"}}
    plan = suite.finish(PlanQuestionOperator, "plan", planner=plan_comparison, matrix=document, asked=sides)
    assert plan.state == "success", plan.error
    model = suite.ended(suite.train(0).start()).result["model_uri"]
    suite.s3.put_object(**address(model), Body=b"x")
    answer = suite.ended(suite.train(1).start(), 240).xcom["return_value"]["answer"]
    assert ("worse" in answer["sentence"], set(seen)) == (True, {("server:a", model), ("server:b", model)}), answer
    assert (sagemaker.hosting.leftovers(), tickets()) == ([], [])


@pytest.mark.long
def test_an_endpoint_that_is_deleted_under_its_job_is_not_the_tests_failure(suite, sagemaker):
    sagemaker.planted.append(HANG)
    suite.plan(quick(served()))
    shows(train := suite.train().start(), "InProgress")
    sagemaker.hosting.move(sagemaker.hosting.created[0].name, GONE)
    sagemaker.move(next(iter(sagemaker.jobs)), "Failed", reason="AlgorithmError: connection refused")
    steps = suite.ended(train).xcom["return_value"]["steps"]
    assert [step["verdict"] for step in steps] == ["infrastructure failed", "passed"]
    assert (sagemaker.hosting.leftovers(), tickets()) == ([], [])


@pytest.mark.long
@pytest.mark.parametrize("status", ["is Creating", "InProgress"])
def test_the_report_ends_and_bills_what_a_task_that_ran_no_hook_has_left(suite, sagemaker, status):
    sagemaker.script, sagemaker.hosting.creating_seconds = HANG, math.inf if "Creating" in status else 0
    suite.plan(quick(served()))
    shows(train := suite.train().start(), status)
    train.crash()
    train.state = "failed"
    sagemaker.hosting.move(sagemaker.hosting.created[0].name, "InService")
    (test,) = suite.report().xcom["return_value"]["tests"]
    assert (test["verdict"], test["cost"] > 0) == ("stopped", True)
    wait_until(lambda: "InProgress" not in sagemaker.states(), "the job to stop")
    assert (sagemaker.hosting.leftovers(), tickets()) == ([], [])


def test_a_handler_in_a_subfolder_is_named_as_a_module():
    test = served(endpoint={"script": "digits/serve.py"}, script="digits/query.py", source=".")
    (planned,) = make_plan(quick(test | {"channels": {"model": "s3://own/m"}}), None, OWNER).tests
    assert planned.endpoint["Model"]["PrimaryContainer"]["Environment"]["SAGEMAKER_PROGRAM"] == "digits.serve.py"


@pytest.mark.long
def test_a_clear_after_a_mark_starts_no_job_against_the_deleted_endpoint(suite, sagemaker, aws):
    aws.faults.inject(Fault.THROTTLE, "sagemaker.CreateTrainingJob", times=math.inf)
    suite.plan(quick(served()))
    train = suite.train(deferrable=True).start()
    wait_until(lambda: aws.faults.count("sagemaker.CreateTrainingJob"), "the job's start")
    train.mark("failed")
    wait_until(lambda: not sagemaker.hosting.leftovers(), "the deletion")
    aws.faults.clear()
    assert suite.ended(train.clear()).state == "success"
    used = [job.request["Environment"]["MLFLEET_ENDPOINT"] for job in sagemaker.jobs.values()]
    assert (used, sagemaker.hosting.leftovers(), tickets()) == ([sagemaker.hosting.created[1].name], [], [])

"""Whole runs of a comparison and of a search, in the simulator."""

import pytest

from mlfleet.cli import main
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.pool.upkeep import set_limit
from mlfleet.sandbox import images
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.testjobs.cause.operators import AnswerOperator, PlanQuestionOperator
from mlfleet.testjobs.cause.questions import plan_comparison, plan_search
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.publish.notify import NotifyCulpritOperator, NotifyOperator
from mlfleet.ui.suites.reader import SuiteReader
from tests.janitor.yard import hurry
from tests.testjobs.inboxes import inboxes
from tests.testjobs.samples import matrix
from tests.testjobs.test_control import ECR, image_of
from tests.testjobs.test_experiment import CRASH, HANG, PASS, pool, tickets
from tests.testjobs.test_search import search

SPEED = {"metrics": {"speed": {"better": "higher"}}}
HOSTILE = "<script>alert(1)</script>"


def document(*tests, **more):
    shared = {"owner": "vision", "image": f"{ECR}:${{tag}}", "instance_type": "ml.m5.large", "timeout": 1800}
    usual = {"reshard": None, "variables": {"tag": "nightly", "unused": 1}, "prices": {"ml.m5.large": 2}}
    return matrix(*tests or [{"name": "one"} | SPEED, {"name": "plain"}], defaults=shared, **usual | more)


@pytest.fixture
def ask(suite):
    """Run a plan, and with ``job`` the rest of its DAG. Return the last task."""
    suite.s3.create_bucket(Bucket="pools")
    run_sync(set_limit(pool(), 2))
    runs = iter(range(100))

    def ask(job=None, matrix=None, **asked):
        suite.run_id = f"asked-{next(runs)}"
        planner = plan_search if "test" in asked else plan_comparison
        plan = suite.finish(PlanQuestionOperator, "plan", planner=planner, matrix=matrix or document(), asked=asked)
        if not job:
            return plan
        assert plan.state == "success", plan.error
        suite.play({each["test"]["name"]: job for each in plan.result})
        for index in range(len(plan.result)):
            suite.ended(suite.train(index).start())
        return suite.finish(AnswerOperator, "report")

    return ask


def test_a_wrong_question_is_refused_by_the_plan(ask, aws):
    for tag in ("a", "b", "nightly"):
        images.push(aws, f"{ECR}:{tag}")
    sides = {"base": {"tag": "a"}, "new": {"tag": "b"}}
    over = {"test": "one", "over": "tag", "values": ["a", "b"]}
    for asked, message in (
        (sides | {"new": {"tog": "b"}}, "sets 'tog', which the file does not declare; did you mean 'tag'"),
        (sides | {"new": {"tag": "c"}}, f"new: its registry has no image {ECR}:c"),
        (sides | {"tests": ["plain"]}, "there is nothing to compare in plain"),
        ({"new": {"unused": 2}}, "base and new give every compared test the same job"),
        (sides | {"max_jobs": 7}, "max_jobs: give between 8 and 100"),
        ({"base": {}, "new": None}, "base and new are both empty"),
        (over | {"values": ["a"]}, "values: there are 1; give between 2 and"),
        (over | {"values": ["a", "b", "a"]}, "'a' is given twice"),
        (over | {"values": ["c", "b"]}, f"has no image {ECR}:c"),
        (over | {"over": "tog"}, "sets 'tog', which the file does not declare"),
        (over | {"over": "unused"}, "the same job, so there is nothing to search"),
        (over | {"metric": "loss"}, "has no metric 'loss' with 'better'; it has speed"),
        ({"test": "one"}, "its history has no regression or failure after a good run"),
        ({"test": "won"}, "the matrix has no test 'won'"),
    ):
        plan = ask(**asked)
        assert (plan.state, plan.xcom["outcome"]["kind"]) == ("failed", "wrong_request")
        assert message in str(plan.error)
    said = "Comparing tag=b with tag=a on one. At most 30 jobs and 15.00 instance-hours, costing 30.00"
    assert ask(**sides).xcom["status"] == said
    images.push(aws, f"{ECR}:twin", build="same")
    images.push(aws, f"{ECR}:nightly", build="same")
    assert [ask(new={"tag": tag}).state for tag in ("nightly", "twin")] == ["success"] * 2


def test_a_search_after_a_fall_on_a_fallback_type_is_priced_on_that_type(ask, aws):
    priced = document(prices={"ml.m5.large": 2, "ml.m5.xlarge": 4})
    shared = {"name": "one", "instance_type": "ml.m5.xlarge", "definition": load_matrix(priced)[0].tests[0].definition}
    for tag, verdict in (("a", "passed"), ("b", "test failed")):
        test = shared | {"verdict": verdict, "image": f"{ECR}:{tag}", "digest": images.push(aws, f"{ECR}:{tag}")}
        record = RunRecord(run_id=tag, started_at=utcnow(), tests=[test])
        run_sync(History(Aws(), "s3://artifacts/runs").write(record))
    assert ask(None, priced, test="one").xcom["status"].endswith("15.00 instance-hours, costing 60.00")


def test_a_secret_of_either_side_is_not_in_the_plan(ask):
    test = {"name": "one", "image": "image", "environment": {"LOGIN": "${api_key}"}} | SPEED
    plan = ask(None, document(test, variables={"api_key": "hunter22"}), base={"api_key": "hunter33"}, new={})
    assert (plan.state, "hunter" in str(plan.xcom)) == ("success", False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bisect one --over tag=a", "give at least two values"),
        ("bisect one --over tag=a,,b", "values: it is empty, or one of its values is"),
        ("bisect one --over hf_token=abcdefg,hijklmn", "looks like a secret"),
        ("bisect one --over a,b", "is not NAME=VALUE"),
        ("compare --base a --new tag=b", "--base: 'a' is not NAME=VALUE"),
    ],
)
def test_a_wrong_command_is_refused_before_it_looks_for_airflow(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_comparison_needs_no_history_and_feeds_none(ask, suite):
    test = {"name": "one", "image": "image", "hyperparameters": {"tag": "${tag}"}} | SPEED

    def job(planned):
        return f"speed={85 if planned.config['HyperParameters']['tag'] == HOSTILE else 100}"

    report = ask(job, document(test), base={"tag": "1.9"}, new={"tag": HOSTILE})
    given, page = report.xcom["return_value"], report.xcom["html"]
    assert (report.state, given["answer"], given["jobs"], given["cost"]) == ("failed", "worse", 8, pytest.approx(0.8))
    assert given["tests"][0]["metrics"]["speed"]["interval"] == [-15, -15]
    assert (page.count("<circle"), "The new side is worse" in page, HOSTILE in page) == (8, True, False)
    assert (suite.keys("runs/history/runs/"), len(suite.keys("runs/history/unrecorded/"))) == ([], 1)


@pytest.mark.long
def test_tests_that_fall_together_get_one_search_and_its_culprit_reaches_everyone(ask, suite, aws, airflow, connect):
    both = document({"name": "one"} | SPEED, {"name": "two"} | SPEED, bisect={}, owners={"vision": {"notify": "team"}})
    builds = [images.push(aws, f"{ECR}:nightly-{number:02}", build=f"b{number}") for number in range(9)]

    def job(planned):
        return f"speed={100 if builds.index(image_of(planned).partition('@')[2]) < 5 else 89}"

    def night():
        report = suite.run(both, {"one": job, "two": job})
        for _ in range(2):
            suite.finish(NotifyOperator, "notify", bisect_dag_id="dag_bisect")
        return report.xcom["return_value"]["tests"]

    suite.seed([100] * 5, "one")
    suite.seed([100] * 6, "two")
    with inboxes() as inbox:
        connect({"team": inbox.connection})
        images.push(aws, f"{ECR}:nightly", build="b0")
        night()
        images.push(aws, f"{ECR}:nightly", build="b8")
        assert [test["cause"] for test in night()] == ["image"] * 2
        (((dag_id, _), conf),) = airflow.triggered.items()
        report = ask(job, both, **conf)
        for _ in range(2):
            suite.finish(NotifyCulpritOperator, "notify")
        assert night()[1]["culprit"].startswith("Search with one: nightly-05 did it: speed is 11.0% lower")
        fell, found = (post["message"] for post in inbox.webhook.posts)

    assert (dag_id, len(airflow.triggered), "Cause: image." in fell) == ("dag_bisect", 1, True)
    assert found.startswith("one, two: Search with one: nightly-05 did it")
    assert (report.result["first_bad"], report.result["image"]) == ("nightly-05", f"{ECR}@{builds[5]}")
    assert "first bad: nightly-05" in report.xcom["html"]
    first_bad_night = run_sync(SuiteReader(History(Aws(), "s3://artifacts/runs")).read()).runs[-2]
    assert all(words in first_bad_night.reasons["two"] for words in ("Cause: image.", "nightly-05 did it"))

    aws.client("ecr").batch_delete_image(repositoryName="train", imageIds=[{"imageDigest": builds[0]}])
    assert "the last good image" in (error := str(ask(None, both, test="two").error))
    assert error.endswith("has been deleted")


@pytest.mark.long
def test_a_killed_worker_repeats_no_job_of_a_search_and_a_mark_leaves_none_running(ask, suite, aws, monkeypatch):
    hurry(monkeypatch)
    plain = document({"name": "one", "image": "image:${tag}"}, poll_interval=0.05)
    with SageMakerStandIn(aws, run_scripts=False) as sagemaker:
        sagemaker.planted += [CRASH, PASS, HANG, HANG, HANG]
        ask(None, plain, test="one", over="tag", values=list(range(30)))
        train = suite.train().start()
        wait_until(
            lambda: len(sagemaker.jobs) == 3 and sagemaker.states()[:2] == ["Failed", "Completed"], "a third job"
        )
        before = list(sagemaker.jobs)
        train.crash()
        train = train.start()
        sagemaker.move(before[2], "Completed")
        wait_until(lambda: sagemaker.states()[3:] == ["InProgress"] * 2, "two jobs side by side")
        ran = [job.request["AlgorithmSpecification"]["TrainingImage"] for job in sagemaker.jobs.values()]
        _, undisturbed = search([100] * 29 + ["crash"], room=2, better=None)
        assert sorted(ran) == sorted(f"image:{build}" for builds in undisturbed[:3] for build in builds)
        train.mark("failed")
        given = suite.finish(AnswerOperator, "report").xcom["return_value"]
        assert (sagemaker.states()[3:], tickets()) == (["Stopped"] * 2, (0, 0))
    assert (given["answer"], given["first_bad"], given["jobs"], given["passed"]) == ("undecided", None, 5, False)

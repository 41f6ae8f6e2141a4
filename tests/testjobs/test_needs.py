"""``needs``: which test is meant, the wait for it, and the model that comes from it."""

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.testjobs.backends.sagemaker import SageMakerBackend
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.run.plan import make_plan
from tests.sagemaker.samples import shows
from tests.testjobs.samples import OWNER, failure, matrix

GRID = {"name": "train", "axes": {"framework": ["torch", "jax"], "size": ["s", "l"]}}
ON_SLURM = {"runs_on": "slurm", "script": "digits/train.py"}


def needed(*tests):
    return {test.name: test.needs for test in load_matrix(matrix(*tests))[0].tests if test.needs}


@pytest.mark.parametrize(
    ("needing", "expected"),
    [
        ({"needs": "train-jax-l"}, {"b": "train-jax-l"}),
        ({"needs": ["train-jax-l"], "axes": {"size": "s"}}, {"b-s": "train-jax-l"}),
        ({"needs": "train", "axes": {"size": "l", "gpu": 1, "framework": "jax"}}, {"b-l-1-jax": "train-jax-l"}),
        (
            {"needs": "train-${on}-s", "axes": {"on": ["torch", "jax"]}},
            {"b-torch": "train-torch-s", "b-jax": "train-jax-s"},
        ),
    ],
)
def test_it_is_matched_on_the_axes_that_the_two_share(needing, expected):
    assert needed({"name": "b"} | needing, GRID) == expected


@pytest.mark.parametrize(
    ("tests", "problem"),
    [
        ([{"name": "b", "needs": "trian"}], "'b': needs: there is no test 'trian'; did you mean 'train'"),
        ([{"name": "b", "needs": "train"}], "'train' could be train-torch-s, .*give this test the same axes"),
        ([{"name": "b", "needs": "train", "axes": {"framework": "tf", "size": "s"}}], "no cell with framework: tf"),
        ([{"name": "b", "needs": "b"}], "b needs b, so none could start"),
        ([{"name": x, "needs": y} for x, y in ("ab", "bc", "cb")], "b needs c needs b"),
        ([{"name": "b", "needs": ["a", "c"]}], "needs: give the name of one test"),
        ([{"name": "b", "needs": "train-jax-l", "channels": {"model": "s3://own/m"}}], "which this test has too"),
        ([{"name": "a"} | ON_SLURM, {"name": "b", "needs": "a"}], "stays on its cluster; run this test there too"),
    ],
)
def test_what_cannot_be_met_is_refused_when_the_file_is_read(tests, problem):
    with pytest.raises(WrongRequest, match=problem):
        needed(GRID, *tests)


def test_picking_a_test_picks_what_it_needs_and_puts_that_first():
    tests = [{"name": "c", "needs": "b", "tags": "x"}, {"name": "b", "needs": "a"}, {"name": "z"}, {"name": "a"}]
    planned = make_plan(matrix(*tests), None, OWNER, tags="x").tests
    assert [(each.test.name, each.needs) for each in planned] == [("a", None), ("b", 0), ("c", 1)]


@pytest.fixture
def pair(suite, monkeypatch):
    """Plan two tests, and return the models that the second's jobs are given."""
    given, with_model = [], SageMakerBackend.with_model
    monkeypatch.setattr(SageMakerBackend, "with_model", lambda *args: given.append(args[2]) or with_model(*args))
    suite.plan(matrix({"name": "a", "retries": 1}, {"name": "b", "needs": "a"}, reshard=None, poll_interval=0.03))
    for name in "12":
        suite.s3.put_object(Bucket="artifacts", Key=f"{name}/model.tar.gz", Body=b"x")
    return given


def job(model, **more):
    return {"log": "done", "model_uri": f"s3://artifacts/{model}/model.tar.gz", **more}


def test_it_waits_in_the_triggerer_and_gets_the_model_of_the_job_that_counted(suite, pair):
    suite.play({"a": [job(1, outcome=failure("work_failed", cause="workload")), job(2), job(1)], "b": ["1", "2"]})
    first, second = suite.train(0), suite.train(1, deferrable=True).start().wait("deferred")
    shows(second, "Waiting for a, which it needs")
    assert suite.jobs == []
    assert (suite.ended(first.start()).state, suite.ended(second).state) == ("success", "success")
    suite.ended(first.clear())
    assert suite.ended(second.clear()).state == "success"
    assert list(dict.fromkeys(pair)) == ["s3://artifacts/2/model.tar.gz", "s3://artifacts/1/model.tar.gz"]


@pytest.mark.parametrize(
    ("jobs", "mark", "reason"),
    [
        (
            [job(1, outcome=failure("work_failed", cause="workload"))] * 2,
            None,
            "it needs a, which did not pass (test f",
        ),
        ([job("none")], None, "needs: a passed but left no model; have its script save one in SM_MODEL_DIR"),
        ([job(1)], "failed", "it needs a, which has no verdict"),
    ],
)
def test_with_no_model_it_is_blocked_and_runs_no_job(suite, pair, jobs, mark, reason):
    suite.play({"a": jobs})
    first = suite.ended(suite.train(0).start())
    first.state = mark or first.state
    assert suite.ended(suite.train(1).start()).state == "failed"
    report = suite.report().xcom["return_value"]
    blocked = report["tests"][1]
    assert (report["passed"], blocked["verdict"], "b" in suite.jobs) == (False, "blocked", False)
    assert blocked["reason"].startswith(reason)

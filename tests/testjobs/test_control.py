"""The cause of a regression or a new failure: the policy as tables, and then whole runs with a tag that moves."""

import json
from datetime import timedelta

import pytest

from mlfleet.sandbox import images
from mlfleet.testjobs.cause.control import build_of
from mlfleet.testjobs.cause.model import Controls
from mlfleet.testjobs.cause.trial import MOST_JOBS
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.history.series import Series, points_of
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.model import JobSummary, MetricReading, Outcome, Result
from mlfleet.testjobs.run.policy import next_step
from tests.testjobs.samples import NOON, OWNER, expectation, matrix, settings

ECR = "123456789012.dkr.ecr.us-east-1.amazonaws.com/train"
CRASH, NO_IMAGE, LOST = "crash", "no image", "no capacity"
OLD = {"nccl": "2.21", "torch": "2.3"}


class Bench:
    """One test with six good nights. A job gives a value, or is one of the three mishaps."""

    def __init__(self, limit=None):
        self.series, self.packages, self.day, self.limit = Series(), {}, 0, limit
        for speed in (100, 100.4, 99.6, 100.2, 99.8, 100):
            self.run(lambda variant, node, speed=speed: speed, differing=[])

    def run(self, job, differing=("image",), record=True, nodes=(), packages=None, **controls):
        self.day += 1
        run = settings(started_at=NOON + timedelta(days=self.day), record=record)
        thresholds = {"speed": {"better": "higher", "min": self.limit}}
        test = expectation(thresholds=thresholds, image="train:nightly", digest="new" if differing else "old")
        past = Past({self.series.key: self.series} if self.series.points else {}, packages=self.packages)
        good = "".join(map(build_of, self.series.last_passes[-1:]))
        inquiry, outcomes = Controls(build=good, differing=list(differing), **controls), []
        while isinstance(step := next_step(test, outcomes, past, run, inquiry), list):
            (order,) = step
            free = [node for node in nodes if (node,) not in order.avoid]
            hosts = list(order.nodes or free[:1] or nodes[:1])
            installed = packages or OLD | ({"nccl": "2.23"} if differing and not order.variant else {})
            outcomes.append(
                Outcome(order=order, result=self.result(test, job(order.variant, "".join(hosts)), hosts, installed))
            )
        self.controls = [each.order.variant for each in outcomes if each.order.purpose == "control"]
        if record:
            written = RunRecord.of(OWNER.but(run_id=f"night-{self.day}"), run, [step], "")
            self.series.points += points_of(written, str(self.day))
            self.packages |= written.packages
        return step

    def result(self, test, given, nodes, packages):
        jobs = [JobSummary(job_name="job", status="ended", hosts=nodes)]
        if isinstance(given, str):
            verdict = LOST if given == LOST else "test failed"
            return Result(test=test, verdict=verdict, reason=given, jobs=jobs, hosts=["host"] * (given == CRASH))
        reading = MetricReading(name="speed", value=given, min=self.limit)
        verdict = "test failed" if reading.problem else "passed"
        more = {"completed": True, "readings": [reading], "jobs": jobs, "packages": packages, "hosts": ["host"]}
        return Result(test=test, verdict=verdict, reason=reading.problem or "", **more)


def by_variant(tonight, **others):
    """Each variant's jobs give these, and the last from then on."""
    left = {name.replace("_", " "): list(each) for name, each in {"": tonight, **others}.items()}
    return lambda variant, node: left[variant].pop(0) if left[variant][1:] else left[variant][0]


TWO = {"differing": ["image", "script"]}
CASES = {
    "the image": (by_variant([88], last_good=[100]), {}, "image", ["last good"]),
    "the machines": (by_variant([88], last_good=[88]), {}, "machines", ["last good"] * 2),
    "a control on a slow host": (by_variant([88], last_good=[80, 100]), {}, "image", ["last good"] * 3),
    "nothing differs": (by_variant([88]), {"differing": []}, "machines", []),
    "the tag may have moved": (by_variant([88]), {"differing": [], "doubt": "No digest."}, "unknown", []),
    "a bad control by its tag": (
        by_variant([88], last_good=[88]),
        {"doubt": "No digest."},
        "unknown",
        ["last good"] * 2,
    ),
    "the old image is gone": (by_variant([88]), {"obstacle": "It is gone."}, "unknown", []),
    "the control crashes": (by_variant([88], last_good=[CRASH]), {}, "unknown", ["last good"]),
    "the control gets no machine": (by_variant([88], last_good=[LOST]), {}, "unknown", ["last good"] * 2),
    "the machines did only a part": (by_variant([70], last_good=[82]), {}, "unknown", ["last good"] * 2),
    "the control is halfway": (by_variant([88], last_good=[94]), {}, "unknown", ["last good"] * 4),
    "the script, of two": (
        by_variant([88], last_good=[100], image=[88], script=[100]),
        TWO,
        "script",
        ["last good", "image", "image", "script"],
    ),
    "only both together": (
        by_variant([88], last_good=[100], image=[100], script=[100]),
        TWO,
        "unknown",
        ["last good", "image", "script"],
    ),
    "a new failure": (by_variant([CRASH], last_good=[100]), {}, "image", ["last good", ""]),
    "a flake": (by_variant([CRASH, 100], last_good=[100]), {}, "unknown", ["last good", ""]),
    "all builds fail": (by_variant([CRASH], last_good=[CRASH]), {}, "machines", ["last good"] * 2),
    "the control fails otherwise": (by_variant([CRASH], last_good=[NO_IMAGE]), {}, "unknown", ["last good"]),
    "a failure with nothing new": (by_variant([CRASH]), {"differing": []}, "unknown", []),
}


@pytest.mark.parametrize("case", CASES)
def test_a_cause_is_named_only_on_evidence(case):
    (job, planned, cause, controls), bench = CASES[case], Bench()
    result = bench.run(job, **planned)
    assert (result.diagnosis.cause, bench.controls) == (cause, controls), result.diagnosis.evidence
    assert result.verdict in ("regressed", "test failed")
    assert not result.diagnosis.excused


def test_a_cause_costs_no_more_than_its_limit():
    bench = Bench()
    bench.run(
        by_variant([88], last_good=[100], image=[94], script=[94], variables=[94]), ["image", "script", "variables"]
    )
    assert len(bench.controls) == MOST_JOBS


def test_a_standing_regression_keeps_its_cause_and_gets_no_second_control():
    bench = Bench()
    assert bench.run(by_variant([88], last_good=[100])).diagnosis.packages == ["nccl 2.21 → 2.23"]
    for _ in range(2):
        found = bench.run(by_variant([88])).diagnosis
        assert (found.cause, found.since, found.packages, bench.controls) == (
            "image",
            "night-7",
            ["nccl 2.21 → 2.23"],
            [],
        )


def test_no_package_differs_from_a_run_whose_packages_are_not_known():
    bench = Bench()
    bench.series.points[-1].packages, bench.series.points[-1].driver = "", "550.54"
    assert bench.run(by_variant([88], last_good=[100])).diagnosis.packages == []


def test_neither_a_stricter_limit_nor_an_unpinned_package_is_put_down_to_the_machines():
    bench = Bench()
    found = bench.run(by_variant([88]), differing=[], packages=OLD | {"torch": "2.4"}, record=False).diagnosis
    assert (found.cause, found.packages) == ("unknown", ["torch 2.3 → 2.4"])
    bench.limit = 105
    found = bench.run(by_variant([100])).diagnosis
    assert (found.cause, "limits of speed have changed" in found.evidence, bench.controls) == ("unknown", True, [])


@pytest.mark.parametrize(
    ("on_main", "job", "planned", "excused"),
    [
        (None, by_variant([88], last_good=[100]), {}, False),
        (None, by_variant([88], last_good=[88]), {}, True),
        (None, by_variant([70], last_good=[82]), {}, False),
        (None, by_variant([88], last_good=[100], main=[88]), {"has_main": True}, True),
        (None, by_variant([88], last_good=[100], main=[100]), {"has_main": True}, False),
        (None, by_variant([CRASH], last_good=[100], main=[CRASH]), {"has_main": True}, True),
        (None, by_variant([88], last_good=[88], main=[100]), {"has_main": True}, False),
        (88, by_variant([88]), {}, True),
        (88, by_variant([70], last_good=[100]), {}, False),
        (88, by_variant([CRASH], last_good=[100]), {}, False),
        (CRASH, by_variant([CRASH]), {}, True),
    ],
)
def test_a_pull_request_answers_only_for_what_it_adds(on_main, job, planned, excused):
    bench = Bench()
    if on_main:
        bench.run(by_variant([on_main], last_good=[100]))
    found = bench.run(job, record=False, **planned).diagnosis
    assert (found.excused, found.sentence.startswith("This run is not to blame.")) == (excused, excused)


def test_a_flake_on_main_excuses_no_pull_request():
    bench = Bench()
    bench.run(by_variant([CRASH]), differing=[])
    found = bench.run(by_variant([CRASH], last_good=[100]), record=False).diagnosis
    assert (found.cause, found.excused, bench.controls) == ("image", False, ["last good", "", ""])


def test_a_slow_node_is_named_and_one_slow_job_is_not():
    bench, nodes = Bench(), ["n1", "n2", "n3"]
    assert bench.run(by_variant([80, 100]), differing=[], nodes=nodes, record=False).diagnosis is None
    result = bench.run(lambda variant, node: 80 if node == "n1" else 100, nodes=nodes, record=False)
    assert (result.verdict, result.diagnosis.cause, result.diagnosis.nodes) == ("passed", "machines", ["n1"])
    found = bench.run(lambda variant, node: CRASH if node == "n1" else 100, nodes=nodes, record=False).diagnosis
    assert (found.cause, found.nodes) == ("machines", ["n1"])
    found = bench.run(lambda variant, node: 80, nodes=nodes).diagnosis
    assert (found.cause, found.nodes) == ("machines", [])


def nightly(**more):
    test = {"name": "one", "image": f"{ECR}:${{tag}}", "hyperparameters": {"batch": "${batch}"}}
    test["metrics"] = {"speed": {"better": "higher"}}
    return matrix(test, reshard=None, variables={"tag": "nightly", "batch": 8}, **more)


def image_of(planned):
    return planned.config["AlgorithmSpecification"]["TrainingImage"]


@pytest.mark.long
def test_a_moved_tag_is_noticed_run_by_its_digest_and_blamed(suite, aws):
    def run(speeds, **asked):
        def job(planned):
            ran.append(image_of(planned).removeprefix(f"{ECR}@"))
            return f"speed={speeds[ran[-1]] - 20 * (planned.config['HyperParameters']['batch'] == '4')}"

        ran.clear()
        report = suite.run(nightly(), {"one": job}, **asked).xcom["return_value"]
        return report["tests"][0] | {"status": report["status"]}

    ran, old = [], images.push(aws, f"{ECR}:nightly", build="old")
    images.push(aws, f"{ECR}:0410", build="old")
    suite.seed([100] * 5)
    assert (run({old: 100})["cause"], ran) == (None, [old])
    assert json.loads(suite.read(suite.keys("runs/history/runs/")[0]))["tests"][0]["digest"] == old

    pull = images.push(aws, f"{ECR}:pr-1")
    test = run({old: 100, pull: 100}, variables={"tag": "pr-1", "batch": 4})
    assert (test["cause"], test["status"], "batch" in test["evidence"]) == ("variables", "failed", True)

    new = images.push(aws, f"{ECR}:nightly", build="new")
    test = run({old: 100, new: 88, pull: 88}, variables={"tag": "pr-1"})
    assert (test["status"], ran) == ("no verdict", [pull] * 3 + [old, new, new])
    assert test["notes"][0].startswith("This run is not to blame.")

    aws.refuse("AccessDeniedException", "ecr.BatchGetImage", times=2)
    test = run({f"{ECR}:nightly": 88}, record=False)
    assert (test["verdict"], test["cause"], test["digest"]) == ("regressed", "unknown", "")
    assert "same image" not in " ".join(test["notes"])

    aws.faults.clear()
    test = run({old: 100, new: 88})
    assert (test["cause"], test["status"], ran) == ("image", "failed", [new] * 3 + [old])
    assert (run({new: 88})["cause"], ran) == ("image", [new])

    run({new: 100})
    aws.client("ecr").batch_delete_image(repositoryName="train", imageIds=[{"imageDigest": new}])
    newest = images.push(aws, f"{ECR}:nightly", build="newest")
    test = run({newest: 88})
    assert (test["cause"], "is no longer to be had" in test["evidence"], ran) == ("unknown", True, [newest] * 3)

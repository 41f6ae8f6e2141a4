"""The policies of a search and of a comparison, played with no Airflow."""

import pytest

from mlfleet.testjobs.cause import patches
from mlfleet.testjobs.cause.difference import Standing, difference
from mlfleet.testjobs.cause.model import Search, Sides
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.model import MetricReading, Outcome, Result
from mlfleet.testjobs.run.policy import next_step
from tests.bench import culprits
from tests.testjobs.samples import expectation, settings

CRASH, NO_IMAGE, LOST, UNSEEN = "crash", "no image", "no capacity", "infrastructure failed"
HISTORY = {"metric": "speed", "good": [100, 100.5, 99.5] * 10, "bad": [90, 90.5, 89.5]}


def play(inquiry, job, room=1, better="higher"):
    """Return the answer, and each round's variants. ``job`` gives a variant's value, or its mishap."""
    test, outcomes, rounds = expectation(thresholds={"speed": {"better": better}}), [], []
    while isinstance(step := next_step(test, outcomes, Past(), settings(), inquiry, room), list):
        rounds.append([order.variant for order in step])
        for order in step:
            result = Result(test=test, verdict="passed", reason="", completed=True, hosts=["host"])
            if isinstance(given := job(order.variant), str):
                verdict = given if given in (LOST, UNSEEN) else "test failed"
                result = Result(test=test, verdict=verdict, reason=given, hosts=["host"] * (given == CRASH))
            else:
                result.readings = [MetricReading(name="speed", value=given)]
                result.packages = {"nccl": "2.21" if given > 95 else "2.23"}
            outcomes.append(Outcome(order=order, result=result))
    assert len(outcomes) <= inquiry.max_jobs
    return step.answer, rounds


def search(gives, room=1, better="higher", **fields):
    inquiry = Search(**{"builds": [f"b{number}" for number in range(len(gives))], "max_jobs": 30} | fields)
    return play(inquiry, lambda variant: gives[int(variant)], room, better)


@pytest.mark.parametrize("known", [HISTORY, {}], ids=["from the history", "over values"])
@pytest.mark.parametrize("culprit", [1, 6, 15])
def test_the_first_bad_build_is_named_with_its_package(culprit, known):
    found, _ = search([100] * culprit + [90] * (16 - culprit), **known)
    assert (found.answer, found.last_good, found.first_bad) == ("culprit", f"b{culprit - 1}", f"b{culprit}")
    assert found.confidence >= 0.99
    assert found.sentence.startswith(f"b{culprit} did it: speed is 10.0% lower than with b{culprit - 1} (99")
    assert found.packages == ["nccl 2.21 → 2.23"]


@pytest.mark.parametrize(
    ("gives", "fields", "answer", "first_bad"),
    [
        ([100, 90], {}, "culprit", "b1"),
        ([1e-9] * 3 + [2e-9] * 3, {"better": "lower"}, "culprit", "b3"),
        ([0] * 3 + [5] * 3, {"better": "lower"}, "culprit", "b3"),
        ([100, 100, CRASH, CRASH, 100, 100, 90, 90], {}, "culprit", "b6"),
        ([CRASH, 100, 100, 90, CRASH], {"metric": "speed"}, "culprit", "b3"),
        ([100, 100, 100, CRASH, 90, 90], {}, "one of several", "b4"),
        ([100, 100, None, 90], {"missing": [2]}, "one of several", "b3"),
        ([100] * 5 + [CRASH] * 3, {}, "culprit", "b5"),
        ([100, 100, NO_IMAGE, NO_IMAGE, 100, CRASH, CRASH], {"better": None}, "culprit", "b5"),
        ([90] * 16, HISTORY, "not the image", None),
        ([100] * 16, HISTORY, "not the image", None),
        ([100] * 8, {}, "not the image", None),
        ([90, 90, 100, 100], {}, "not the image", None),
        ([100] * 8, {"better": None}, "not the image", None),
        ([CRASH] * 8, {}, "not the image", None),
        ([100 - number * 10 / 15 for number in range(16)], HISTORY, "a slope", None),
        ([100 - number for number in range(16)], {}, "a slope", None),
        ([CRASH] + [90] * 7, HISTORY, "undecided", None),
        ([CRASH] * 4, HISTORY, "undecided", None),
        ([100] * 40 + [90] * 24, HISTORY | {"max_jobs": 4}, "undecided", None),
        ([LOST] * 8, HISTORY, "undecided", None),
        ([100, 100, 100, CRASH], {"metric": "speed"}, "undecided", None),
        ([CRASH, 90, 90, 90], {}, "undecided", None),
    ],
)
def test_what_a_search_answers(gives, fields, answer, first_bad):
    found, _ = search(gives, **fields)
    assert (found.answer, found.first_bad) == (answer, first_bad), found.sentence


def test_a_job_with_no_verdict_is_no_pass_of_the_last_build():
    gives = iter([100, *[UNSEEN] * 7])
    found, _ = play(Search(builds=["a", "b"], max_jobs=8), lambda variant: next(gives), better=None)
    assert found.answer == "undecided"


def test_free_instances_are_used_side_by_side_and_a_stockout_does_not_use_up_the_budget():
    (alone, slowly), (together, quickly) = (search([100] * 40 + [90] * 24, room, **HISTORY) for room in (0, 50))
    assert alone.first_bad == together.first_bad == "b40"
    assert (max(map(len, slowly)), max(map(len, quickly))) == (1, 4)
    assert len(quickly) < len(slowly)
    assert search([LOST] * 8, **HISTORY)[0].jobs == 6


def compared(base, new, **options):
    left = {"base": iter(base * 30), "new": iter(new * 30)}
    return play(Sides(base="tag=a", new="tag=b", max_jobs=16), lambda variant: next(left[variant]), **options)


@pytest.mark.parametrize(
    ("base", "new", "standing", "jobs"),
    [
        ([100, 101], [85, 86], "worse", 8),
        ([100, 101], [110, 111], "better", 8),
        ([100], [99.5], "within tolerance", 8),
        ([100, 104], [103, 101, 99, 105], "undecided", 16),
        ([100, 100.2], [100.1, 80, *[100.1] * 9], "within tolerance", 8),
        ([100, 100.2], [100.1, 80], "worse", 16),
        ([100], [CRASH], "worse", 6),
        ([CRASH], [100], "undecided", 6),
        ([100], [100, CRASH], "undecided", 14),
        ([100], [LOST, 85], "worse", 16),
        ([LOST], [LOST], "undecided", 6),
    ],
)
def test_what_a_comparison_answers(base, new, standing, jobs):
    answer, rounds = compared(base, new)
    assert (answer.standing, sum(map(len, rounds))) == (standing, jobs), answer.sentence


def test_the_sides_take_turns_and_the_difference_has_its_interval():
    answer, rounds = compared([100, 102], [110, 112], room=4, better="lower")
    assert rounds == [["base", "new", "new", "base"]] * 2
    # Student's t for 6 degrees of freedom is 2.447, and the standard error is 0.8165.
    assert answer.differences[0].interval == pytest.approx((8.002, 11.998), abs=0.01)
    assert answer.sentence == "speed is worse: +9.9% (95% interval +7.9% to +11.9%)."
    assert difference("time", [0.25] * 4, [0.26] * 4, Threshold(better="lower"), 0.01).standing == "within tolerance"


def test_a_variant_is_the_same_after_its_changes_are_applied():
    old = {"same": 1, "gone": 2, "inner": {"gone": None, "list": [1], "object": {"a": 1}}, "was": None}
    new = {"same": 1, "inner": {"list": [2], "object": None, "added": None}, "was": {"a": {}}}
    assert patches.apply(old, changes := patches.between(old, new)) == new
    assert "same" not in changes


@pytest.mark.long
def test_the_rates_on_seeded_noise():
    cases = {case.title: case for case in culprits.CASES}
    for title, trials, most_wrong, most_jobs in (
        ("64 images, a 10% step", 400, 0.005, 10),
        ("64 images, a 5% step", 300, 0.01, 20),
        ("The machines got 10% slower", 200, 0.01, 10),
        ("An even slope of 10%", 200, 0.01, 20),
    ):
        right, wrong, jobs, _ = culprits.search_rates(cases[title], "mlfleet", trials)
        assert (right > 0.97, wrong <= most_wrong, jobs <= most_jobs) == (True, True, True), (title, right, wrong, jobs)
    assert culprits.comparison_rates(0, "1%", 30, 1000)[0][Standing.WORSE] <= 0.02
    assert culprits.comparison_rates(0.05, "1%", 16, 1000)[0][Standing.WORSE] >= 0.95

"""A metric as a series: what is skipped, what is taken, its unit and its sketch."""

import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlfleet.testjobs.judge.metrics import MetricReader, series, units
from mlfleet.testjobs.matrix.fields import Threshold
from tests.testjobs.reading import SPOILED, measure, outcome

TAKES = ["last", "median", "mean", "min", "max", "p95"]
BOTH_WAYS = pytest.mark.parametrize("regex", [None, r"x=([0-9.]+)"])


def log(*values):
    return "\n".join(f"x={value}" for value in values)


@settings(max_examples=25)
@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=30), st.integers(0, 3), st.integers(50, 99))
def test_each_take_agrees_with_the_standard_library(values, skip, percent):
    expected = {"last": values[-1], "min": min(values), "max": max(values), "mean": statistics.mean(values)}
    expected["median"] = statistics.median(values)
    expected[f"p{percent}"] = statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
    for take, value in expected.items():
        found = measure(log(*[1e12] * skip, *values), "x", take=take, skip=skip).value
        assert found == pytest.approx(value, rel=1e-9, abs=1e-5)


@pytest.mark.parametrize("take", TAKES)
def test_a_steady_value_is_taken_exactly(take):
    assert measure(log(*[0.1] * 7), "x", take=take).value == 0.1


def test_a_short_last_batch_passes_by_its_median_and_is_told_so():
    text = log(*["10,000"] * 99, 150)
    assert measure(text, "x", min=9000, take="median").value == 10_000
    as_it_was = measure(text, "x", min=9000)
    assert as_it_was.value == 150
    assert "last of 100 values, and their median is about 10000" in as_it_was.advice
    assert "take: median" in as_it_was.advice
    assert not measure(text, "x", min=20_000).advice


@BOTH_WAYS
@pytest.mark.parametrize("take", TAKES)
@pytest.mark.parametrize("values", [(1, 1, 1, "nan"), (1, 1, "nan", 1, 1), (1, "-inf", 1), (1, "NaN", 1)])
def test_a_value_that_went_to_nan_fails_whatever_is_taken(regex, take, values):
    assert "nan" in measure(log(*values), "x", take=take, regex=regex).problem.lower().replace("inf", "nan")


@BOTH_WAYS
@pytest.mark.parametrize(
    ("values", "keys", "value"),
    [
        (("nan", 2), {}, 2),
        (("nan", 2), {"take": "mean"}, SPOILED),
        ((9, "inf", 2), {"take": "mean", "skip": 2}, 2),
        ((9, "nan", 2), {"skip": 1}, SPOILED),
        (("nan", "nan", 2), {"skip": 1}, 2),
        (("None", 2, 4), {"take": "mean"}, 3),
        ((2, "None", 4), {"take": "mean"}, SPOILED),
        ((1, 2), {"skip": 2}, SPOILED),
    ],
)
def test_a_warm_up_may_have_no_numbers(regex, values, keys, value):
    assert outcome(measure(log(*values), "x", regex=regex, **keys)) == value


@BOTH_WAYS
@pytest.mark.parametrize(
    ("values", "unit", "value"),
    [
        (("960 ms", "1.9 s"), "ms", 1900),
        (("0.29s",), "ms", 290),
        (("250µs",), "ms", 0.25),
        (("2 minutes",), "s", 120),
        (("12ms/step",), "s", 0.012),
        (("4.00it/s", "2.00s/it"), "it/s", 0.5),
        (("1.2k tok/s",), "tokens/min", 72_000),
        (("512MiB",), "GiB", 0.5),
        (("8 Gbps",), "GB/s", 1),
        (("1.5 PFLOP/s",), "TFLOPS", 1500),
        (("98%",), "%", 98),
        ((7,), "ms", 7),
        (("7", "7 ms"), "ms", 7),
        (("7", "7 s"), "ms", SPOILED),
        (("7 GB",), "ms", SPOILED),
        (("7 samples/s",), "tokens/s", SPOILED),
        (("1 sec", "2 seconds", "3s"), None, 3),
        (("960 ms", "1.9 s"), None, SPOILED),
        (("960 (ms)", "1.9 (s)"), None, SPOILED),
        (("1.9 [s]",), "ms", 1900),
        (("3", "2 (min)", "1 (best)"), None, 1),
        (("98%", "0.98"), None, SPOILED),
        (("900M", "1.2G"), None, SPOILED),
    ],
)
def test_a_unit_is_converted_or_must_stay_the_same(regex, values, unit, value):
    assert outcome(measure(log(*values), "x", regex=regex, unit=unit)) == value


def test_a_unit_may_stand_in_a_column_of_its_own():
    assert [measure(f"x: 1.9{rest}", "x", unit="ms").value for rest in ("    s", "\ts |", "   s 4")] == [
        1900,
        1900,
        1.9,
    ]


@pytest.mark.parametrize(
    ("name", "value"), [("t (ms)", 0.25), ("t_ms", 0.25), ("t in ms", 0.25), ("t_min", 250), ("t", 250)]
)
def test_a_unit_may_be_printed_in_the_name(name, value):
    assert measure(f"{name}: 250", name, unit="s").value == value


def test_a_unit_that_changes_is_named_with_the_fix():
    within = measure("latency: 960 ms\nlatency: 1.9 s", "latency", max=1000).problem
    assert "in ms ('latency: 960 ms') and in s ('latency: 1.9 s')" in within
    between = units.changed("latency", "ms", measure("latency: 1.9 s", "latency").unit)
    assert "in s, but in ms in the last good run" in between
    assert all('unit: "ms"' in reason for reason in (within, between))
    assert [units.changed("x", before, "s") for before in (None, "s", "seconds")] == [None] * 3


@pytest.mark.parametrize(
    ("values", "unit", "resolution"),
    [
        (["0.26"], None, 0.01),
        (["0.255", "0.25"], None, 0.001),
        ([0], None, 1),
        (["1.25e+03"], None, 10),
        (["1.2k"], None, 100),
        (["98/100"], None, 0.01),
        (["0.26 s"], "ms", 10),
        (["0.00 s"], "ms", 10),
    ],
)
def test_a_value_knows_how_finely_it_was_printed(values, unit, resolution):
    assert measure(log(*values), "x", unit=unit).resolution == resolution


@pytest.mark.parametrize("take", ["last", "median"])
def test_the_sketch_of_a_long_series_is_small_and_keeps_its_ends_and_spikes(take):
    values = [5] * 10_002
    values[0], values[4000], values[-1] = 1, 99, 2
    sketch = measure(log(*values), "x", take=take, skip=10).sketch
    assert (sketch.count, sketch.skipped) == (10_002, 10)
    assert len(sketch.points) <= 50
    assert {(0, 1), (4000, 99), (10_001, 2)} <= set(sketch.points)


def test_only_a_take_that_needs_every_value_has_a_limit(monkeypatch):
    monkeypatch.setattr(series, "MAX_VALUES", 5)
    assert "more than 5 values" in measure(log(*range(6)), "x", take="mean").problem
    assert measure(log(*range(6)), "x").value == 5


@given(
    st.lists(st.sampled_from(["x=1", "x=2 ms", "x=nan", "val x=3", "X 4.0", "y: nan"]), max_size=9), st.integers(1, 4)
)
def test_where_pages_end_changes_nothing(lines, size):
    limits = {"x": Threshold(), "r": Threshold(regex=r"x=(\d)", take="mean")}
    whole, paged = MetricReader(limits), MetricReader(limits)
    whole.read("rank 0", lines)
    for start in range(0, len(lines), size):
        paged.read("rank 0", lines[start : start + size])
    assert paged.measurements() == whole.measurements()

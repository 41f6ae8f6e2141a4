"""Metrics from the files that a script writes."""

import re

import pytest

from mlfleet.testjobs.judge.metrics import MAX_FILE_BYTES, MetricReader
from mlfleet.testjobs.matrix.fields import Threshold
from tests.testjobs.reading import measure

TABLE = "step,f1\n1,0.5\n2,0.75\n"
STEPS = '{"step": 1, "f1": 0.5}\n{"step": 2, "f1": 0.75}\n'


@pytest.mark.parametrize(
    ("file", "content", "name", "keys", "value"),
    [
        ("r.json", '{"eval": {"f1": 0.75}, "f1": 0}', "eval.f1", {}, 0.75),
        ("r.json", '{"eval.f1": "0.75", "eval": true}', "eval.f1", {}, 0.75),
        ("r.json", '{"results": {"arc.easy": {"acc,none": 0.75}}}', "results.arc.easy.acc,none", {}, 0.75),
        ("r.json", '{"t": [9, 1, 2, 3]}', "t", {"take": "mean", "skip": 1}, 2),
        ("r.json", '{"runs": [{"t": 1}, {"t": 2}]}', "runs.0.t", {}, 1),
        ("r.json", '{"log": [{"loss": 2, "step": 1}, {"loss": 1, "step": 2}, {"runtime": 9}]}', "log.loss", {}, 1),
        ("r.json", '[{"t": "1.5 s"}, {"t": "900ms"}]', "t", {"take": "max", "unit": "ms"}, 1500),
        ("r.json", '{"f1": 0.75}'.encode("utf-16"), "f1", {}, 0.75),
        ("r.json", '{"f1": 0.5}\n{"f1": 0.75}\n', "f1", {}, 0.75),
        ("r.jsonl", '\ufeff{"f1": 0.5}\r\n\r\n{"f1": 0.75}\r\n{"done": true}', "f1", {}, 0.75),
        ("r.csv", TABLE, "f1", {"take": "mean"}, 0.625),
        ("r.csv", "\ufeff" + TABLE.replace("\n", "\r\n") + ",\r\n", "step", {}, 2),
        ("R.CSV", "Night's results\n\n" + TABLE.replace(",", ";"), "f1", {}, 0.75),
        ("r.tsv", TABLE.replace(",", "\t"), "f1", {}, 0.75),
        ("r.csv", TABLE + TABLE, "f1", {"take": "min"}, 0.5),
        ("r.csv", '   step,   "f1"\n   1,   "1,200"', "f1", {}, 1200),
        ("r.csv", "step,f1\n1,10.25\n2,0.5\n3,0.7", "f1", {}, 0.7),
        ("r.csv", "step,f1\n1,0.25\n2,0.5\n", "f1", {}, 0.5),
        ("r.csv", "step,loss,val\n1,0.5,\n2,0.25,\n2,,0.9\n", "loss", {}, 0.25),
        ("r.csv", "step,val\n1,\n2,0.5\n3,\n4,0.25\n5,\n", "val", {}, 0.25),
        # Records of other kinds
        ("r.jsonl", STEPS + '{"step": 3, "test": 1}\n{"step": 3, "runtime": 9}', "f1", {}, 0.75),
        ("r.jsonl", STEPS + "".join(f'{{"step": {step}, "test": 1}}\n' for step in range(9)), "f1", {}, 0.75),
        ("r.jsonl", STEPS + '{"step": 3, "x": 1}\n{"step": 4, "x": 1}', "1.f1", {}, 0.75),
        # A row for each rank
        ("r.csv", "rank,e\n0,9\n1,1\n", "e", {"max": 5}, 9),
        ("r.csv", "rank,e\n0.0,9\n1.0,1\n", "e", {"max": 5}, 9),
        ("r.csv", "step,Rank,e\n1,8,20\n1,9,30\n2,8,2\n2,9,1\n", "e", {"max": 5}, 2),
        ("r.csv", "host,gpu,e\na,0,9\na,1,1\nb,0,1\nb,1,1\n", "e", {"max": 5, "take": "median"}, 9),
        ("r.json", '[{"rank": 0, "m": {"e": 9}}, {"rank": 1, "m": {"e": 1}}, {"done": true}]', "m.e", {"max": 5}, 9),
        ("r.csv", "rank,loss,e\n" + "0,1,2\n1,1,\n" * 3, "e", {}, 2),
        ("r.csv", "rank,e\n4,9\n16,1\n", "e", {"max": 5}, 1),
        ("r.csv", "gpu,e\n0,9\n97,1\n", "e", {"max": 5}, 1),
        ("r.csv", "rank\n0\n1\n", "rank", {}, 1),
        # No line break at the end
        ("r.csv", "f1\n0.75", "f1", {"min": 0.5, "max": 0.8, "better": "lower"}, 0.75),
        ("r.csv", "f1\n13", "f1", {"min": 10}, 13),
    ],
)
def test_a_key_a_path_or_a_column_is_a_series(file, content, name, keys, value):
    measured = measure(content, name, file=file, **keys)
    assert (measured.problem, measured.value) == (None, value)


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("r.json", "", "it is empty"),
        ("r.json", '{"f1": 0.75, "loss"', "cut short"),
        ("r.jsonl", '{"f1": 0.75}\n{"f1": 0.', "cut short.*line 2"),
        ("r.json", "{'f1': 0.75}", "is not JSON"),
        ("r.json", "[" * 100_000, "nested too deeply"),
        ("r.json", b" " * (MAX_FILE_BYTES + 1), "larger than the limit of 16 MiB"),
        ("r.json", '{"eval": {"f1": 0.75}}', "did you mean 'eval.f1'"),
        ("r.json", '{"f1": 0.1, "f1": 0.9}', "has the key 'f1' twice"),
        ("r.json", '{"f1": {"macro": 0.5}}', "add one of its keys after a dot: macro"),
        ("r.json", '{"f1": [[1, 0.5]]}', "list of lists"),
        ("r.json", '{"f1": []}', "has no number"),
        *(("r.json", f'{{"f1": {text}}}', "not a number") for text in ("NaN", "null", "true", '"good"', "1e999", '""')),
        ("r.json", '{"f1": "0.5 or 0.6"}', "not a number"),
        ("r.json", '{"f1": [0.5, NaN, 0.5]}', "went to 'NaN'"),
        ("r.jsonl", '{"step": 1, "f1": 0.5}\n{"step": 2}', "missing from 1 of its records"),
        ("r.jsonl", STEPS + '{"step": 3, "x": 1}\n{"step": 4, "x": 1}', "went on without it.*file of its own"),
        ("r.jsonl", STEPS + '{"step": 3, "norm": NaN}', "went on without it"),
        ("r.jsonl", '{"lr": 1, "t": 1, "f1": 0.5}\n' + '{"lr": 1, "t": 1, "x": 1}\n' * 2, "went on without it"),
        ("r.csv", "step,f1,x\n1,0.5,\n2,,1\n3,,1\n", "went on without it"),
        ("r.csv", "rank,f1\n1,\n0,0.5\n", "rank 1 has none"),
        ("r.csv", "rank,f1\n0,nan\n1,0.5\n", "on rank 0.*not a number"),
        ("r.csv", "f1\n12.", "inside its last number"),
        ("r.csv", "step,f1,loss\n1,0.5,2\n2,0.7", "cut short"),
        *(("r.csv", f"step,f1\n1,12.50\n2,{cut}", "inside its last number") for cut in ("1", "12.", "12.5", '"12.50')),
        ("r.csv", "f1\n1200\n1350\n13", "inside its last number"),
        ("r.csv", "step,f1\n" + "1,\n" * 9 + "2,0.5\n" * 9 + "3,\n" * 5, "may stand for nan"),
        ("r.csv", "step,f1\n1,0,75\n", "a row has 3 cells"),
        ("r.csv", "step;f1\n1;1,250\n", "decimal comma"),
        ("r.csv", "step,f1,f1\n1,0.5,0.6\n", "two columns"),
        ("r.csv", "step,f1\n", "has no number"),
        ("r.csv", TABLE + "3,\n", "may stand for nan"),
        ("r.csv", TABLE + "3,\n4,0.5\n", "may stand for nan"),
        ("r.csv", TABLE + "3,#DIV/0!\n4,0.5\n", "went to '#DIV/0!'"),
        ("r.json", '{"f1": [0.5, null, 0.5]}', "went to 'null'"),
        ("r.csv", 'f1\n0.5\n""\n', "may stand for nan"),
        ("r.csv", TABLE.replace("f1", "val_f1"), "did you mean 'val_f1'"),
        ("r.csv", "f1\n" + "9" * 200_000, "field limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_fails_naming_the_file_and_the_key(file, content, complaint):
    measured = measure(content, "f1", file=file)
    assert measured.value is None
    assert file in measured.problem
    assert "f1" in measured.problem
    assert re.search(complaint, measured.problem)


@pytest.mark.parametrize("first", ["n/a", "about 2", "\uff12"])
def test_a_mean_leaves_out_no_cell_but_those_that_are_skipped(first):
    content = f"f1\n{first}\n0.5\n"
    assert [measure(content, "f1", file="r.csv", take="mean", skip=skip).value for skip in (0, 1)] == [None, 0.5]


@pytest.mark.parametrize(
    ("content", "keys"),
    [("t\n13", {"max": 100}), ("t\n13", {"better": "lower"}), ("t\n9\n13", {"max": 100}), ("t\n0.2", {"max": 0.25})],
)
def test_a_whole_file_needs_no_last_line_break(content, keys):
    whole = measure(content + "\n", "t", file="r.csv", **keys)
    assert (whole.problem, measure(content, "t", file="r.csv", **keys).value) == (None, whole.value)


def test_two_keys_that_fit_one_path_are_ambiguous():
    assert "both the keys" in measure('{"a.b": 1, "a": {"b": 2}}', "a.b", file="r.json").problem


def test_a_file_that_no_host_wrote_is_not_made_up_for_by_the_log():
    reader = MetricReader({"f1": Threshold(file="out/r.json")})
    reader.read("rank 0", ["f1=0.9"])
    assert (reader.files, reader.reads_log) == (["out/r.json"], False)
    assert reader.measurements()["f1"].problem.startswith("the script wrote no out/r.json")


def test_a_limit_holds_in_each_hosts_file():
    measured = measure(['{"f1": 0.9}', '{"f1": 0.1}'], "f1", file="r.json", min=0.5)
    assert (measured.value, measured.rank) == (0.1, "host 1")

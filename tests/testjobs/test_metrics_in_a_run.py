"""Series, units and results files, from a job's output to its verdict and the report."""

import re

import pytest

from tests.testjobs.samples import matrix

BATCHES = "\n".join(["speed=10,000"] * 99 + ["speed=150"])


@pytest.mark.parametrize(
    ("job", "metrics", "reason"),
    [
        (BATCHES, {"speed": {"min": 9000, "take": "median"}}, "$"),
        (BATCHES, {"speed": {"min": 9000}}, "speed is 150, below 9000; .*write 'take: median'"),
        ({"log": ["error=0.0", "error=1.0"]}, {"error": {"max": 0}}, r"error is 1 on (rank 1|instance 2), above 0"),
        ("reduced_train_loss: 11.0", {"loss": {}}, ".*did you mean 'reduced_train_loss'"),
        ({"log": "done", "files": {"r.json": '{"eval": {"f1": 0.9}}'}}, {"eval.f1": {"file": "r.json"}}, "$"),
        ("f1=0.9", {"f1": {"file": "r.json"}}, "the script wrote no r.json .* no f1"),
    ],
    ids=range(6),
)
def test_the_verdict_rests_on_the_series(suite, job, metrics, reason):
    result = suite.judge(job, metrics=metrics)
    assert re.match(reason, result["reason"])
    assert result["verdict"] == ("passed" if reason == "$" else "test failed")


def test_the_report_draws_the_series_beside_the_last_good_runs(suite):
    limits = {"take": "median", "skip": 1, "unit": "ms", "max": 1000}
    document = matrix({"name": "one", "metrics": {"<b>t</b>": limits}}, reshard=None)

    def page(*values):
        log = "\n".join(f"<b>t</b>: {value}" for value in values)
        return suite.run(document, {"one": [log]}, record=True).xcom["html"]

    assert 'class="before"' not in page("90 s", "900 ms", "900 ms", "900 ms")
    html = page("90 s", "1.9 s", "1.9 s", "1.9 s")
    assert "median of 3 values in ms, after 1 skipped" in html
    assert "<b>t" not in html
    lines = dict(re.findall(r'<polyline class="(\w+)" points="([^"]+)"', html))
    # The warm-up lies beyond the top, and leaves the scale to the values that count.
    assert lines == {
        "job": "56.0,1.9 140.7,8.0 225.3,8.0 310.0,8.0",
        "before": "56.0,1.9 140.7,84.0 225.3,84.0 310.0,84.0",
    }
    assert re.search(r'<rect class="skipped" x="56" y="0" width="42.3"', html)
    assert re.search(r'class="now bad" cx="310.0" cy="8.0"[^>]*><title>Taken: 1900<', html)

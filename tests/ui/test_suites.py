"""The Tests view, from records in S3 to the page."""

import json
import math
import re
from datetime import UTC, date, datetime, timedelta
from html import unescape
from operator import attrgetter
from types import SimpleNamespace

import pytest
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.history import NIGHTS, simulated_runs
from mlfleet.sandbox.processes import wait_until
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.matrix.catalogue import matrices
from mlfleet.testjobs.run.plan import make_plan
from mlfleet.ui import app
from mlfleet.ui.suites import grid, reader
from tests.programs import ROOT
from tests.testjobs.samples import OWNER
from tests.ui.nights import record
from tests.ui.site import served

MATRIX = {"role": "arn:aws:iam::123456789012:role/a", "pool_bucket": "pool", "artifacts": "s3://artifacts/suite"}
MATRIX["tests"] = [{"name": "resnet", "owner": "vision", "image": "image", "instance_type": "ml.g5.xlarge"}]


@pytest.fixture
def site(database, aws, make_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(tmp_path))
    (tmp_path / "suite.json").write_text(json.dumps(MATRIX))
    aws.client("s3").create_bucket(Bucket="artifacts")
    suites = make_cache(reader.feeds, fresh_for=0)

    def store(*records):
        for each in records:
            run_sync(History(Aws(), MATRIX["artifacts"]).write(each))

    def get(address="tests", *, showing=""):
        def ready():
            text = client.get(f"/{unescape(address)}").raise_for_status().text
            return "data-pending" not in text and showing in text and text

        return wait_until(ready, "the history to be read")

    with served(app.create_app(make_cache(list), suites)) as (client, rights):
        yield SimpleNamespace(store=store, get=get, rights=rights)


def rows(page):
    """Return each row's name and the letters of its last nights, in order."""
    found = re.findall(r'<div class="row">.*?>([^<]+)</a>.*?aria-hidden="true">(.*?)</span>', page, re.DOTALL)
    letters = (re.findall(r'<a class="(\w)"|<i>', cells) for _, cells in found)
    return [
        (name, "".join(each or "." for each in row).lstrip(".")) for (name, _), row in zip(found, letters, strict=True)
    ]


def words(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_tests_by_nights_show_the_last_run_of_each_day_and_trouble_first(site):
    a, b, c = ({"name": name} for name in "abc")
    site.store(
        record(3, a | {"verdict": "test failed"}, b, c),
        record(1, a | {"passed_on_retry": True}, b | {"verdict": "no capacity"}, c),
        record(0, a | {"verdict": "test failed"}, b, c | {"verdict": "regressed"}),
        record(0, a, run_id="again", started_at=utcnow()),
        record(0, b | {"verdict": "test failed"}, run_id="pull request", recorded=False),
        record(0, b | {"verdict": None}, run_id="accepted", kind="acceptance"),
    )
    page = site.get()
    assert rows(page) == [("c", "p.pr"), ("a", "f.yp"), ("b", "p.cp")]
    assert "Passing 2 of 3" in words(page)


def test_a_cell_leads_to_its_reason_its_charts_and_its_report(site):
    def measured(value, **more):
        return {"metrics": [{"name": "throughput", "value": value, "baseline": 100, "margin": 5}]} | more

    site.store(record(40, measured(120)), record(2, measured(80, verdict="regressed", reason="20% below")), record(1))
    page = site.get(re.search(r'class="r" href="([^"]+)"', site.get())[1])
    assert "00:00 UTC: regressed. 20% below Report" in words(page)
    assert "report?dag_id=nightly&amp;task_id=report&amp;run_id=night+2" in page
    assert re.findall(r'<circle class="([^"]+)" cx="[\d.]+%" cy="([\d.]+)%"', page) == [
        ("p", "0.0"),
        ("r chosen", "100.0"),
    ]
    assert re.findall(r'class="band".*? y="([\d.]+)%" height="([\d.]+)%"', page) == [("37.5", "25.0")] * 2
    assert rows(site.get(re.search(r'href="([^"]+)">‹ Earlier', site.get())[1])) == [("resnet", "p" + "." * 10)]


def test_a_stopped_run_hides_no_regression_and_an_acceptance_shows(site):
    a, b = ({"name": name, "verdict": "regressed"} for name in "ab")
    stopped = {"verdict": "stopped"}
    site.store(record(1, b), record(0, a), record(0, a | stopped, b | stopped, run_id="later", started_at=utcnow()))
    page = site.get()
    assert rows(page) == [("a", "r"), ("b", "rs")]
    assert ("Failing 2 tests 2 regressed" in words(page), words(page).count("0/1")) == (True, 2)
    accepted = {"name": "a", "verdict": None, "metrics": [{"name": "speed", "value": 85, "status": "accepted"}]}
    site.store(record(0, accepted, run_id="accept a", kind="acceptance", started_at=utcnow()))
    assert "2 regressed (1 since accepted)" in words(site.get(showing="accepted"))
    assert "accepted. The baseline became 85 for speed." in words(site.get("tests?test=a"))


def test_each_definition_has_its_chart_and_older_runs_lead_into_the_first(site):
    def measured(**definition):
        return {"definition": definition, "metrics": [{"name": "speed", "value": 1}]}

    site.store(record(3, measured()), record(2, measured(batch="a")), record(1, measured(batch="b")))
    assert re.findall(r"speed over (\d) run", site.get("tests?test=resnet")) == ["2", "1"]


def test_cost_counts_pull_requests_and_says_what_it_lacks(site):
    paid, unknown = {"instance_hours": 2, "cost": 3.5}, {"name": "bert", "owner": "text"}
    site.store(record(0, paid, unknown), record(1, paid, recorded=False), record(grid.NIGHTS, paid))
    said = words(site.get())
    assert "vision 7.00 4.00 h of ml.g5.xlarge text unknown 1 result with no price or hours" in said


def test_with_no_prices_it_shows_hours(site):
    site.store(record(0, {"instance_hours": 2}))
    assert "Instance-hours by owner vision 2.00" in words(site.get())


def test_a_record_is_fetched_once_unless_it_is_rewritten(site, aws):
    site.store(record(1), record(0))
    site.get()
    site.store(record(0, {"verdict": "test failed"}))
    assert rows(site.get(showing='class="f"')) == [("resnet", "pf")]
    assert aws.faults.count("s3.GetObject") == 4  # One is the writer's look at what it replaces.


def test_what_cannot_be_read_is_named_and_never_shown_as_no_history(site, aws, tmp_path):
    aws.faults.inject(Fault.ERROR, "s3.ListObjectsV2", times=math.inf)
    page = site.get()
    assert ("suite.json cannot be read" in page, "No run has been recorded" in page) == (True, False)
    aws.faults.clear()
    site.store(record(0))
    aws.client("s3").put_object(Bucket="artifacts", Key="suite/history/runs/0.json", Body=b"{")
    page = site.get(showing="runs/0.json is damaged")
    assert rows(page) == [("resnet", "p")]
    (tmp_path / "wrong.yaml").write_text("tests: [")
    assert "wrong.yaml cannot be read" in site.get("tests?suite=wrong.yaml")


def test_a_viewer_sees_only_the_runs_of_dags_whose_results_they_may_read(site):
    site.store(record(1), record(0, {"name": "secret", "owner": "lab", "cost": 9}, dag_id="hidden"))
    assert "secret" in site.get()
    site.rights.denied = {("hidden", DagAccessEntity.XCOM)}
    assert rows(page := site.get()) == [("resnet", "p.")]
    assert not re.search(r"\b(lab|secret|9\.00)\b", page)
    assert "No test of this name" in site.get("tests?test=secret")
    site.rights.denied = {"hidden", "nightly"}
    assert "suite.json" not in site.get()


def test_outside_text_stays_text(site):
    text = '"><script>x</script>'
    test = {"name": text, "owner": text, "instance_type": text, "reason": text, "verdict": "test failed"}
    site.store(record(0, test | {"instance_hours": 1, "metrics": [{"name": text, "value": 1e308}]}, run_id=text))
    pages = [
        site.get(),
        site.get(re.search(r'class="f" href="([^"]+)"', site.get())[1]),
        site.get(f"tests?suite={text}"),
    ]
    assert [("<script>x" in page, "&lt;script&gt;x" in page) for page in pages] == [(False, True)] * 3


@pytest.mark.parametrize(
    ("days", "now", "overdue"),
    [
        (range(1, 11), (11, 13), False),  # Tonight's run may still be going.
        (range(1, 11), (11, 15), True),
        ((1, 2, 3, 6, 7, 8, 9, 10), (11, 15), True),
        ((1, 2, 5, 6, 7, 8, 9, 12, 13, 14, 15, 16), (19, 1), False),  # Weekdays only.
        ((1, 2, 3), (30, 0), False),
    ],
)
def test_a_night_is_missed_when_the_rhythm_is_broken(days, now, overdue):
    runs = [SimpleNamespace(started_at=datetime(2026, 1, day, 2, tzinfo=UTC), night=date(2026, 1, day)) for day in days]
    assert grid.is_overdue(runs, datetime(2026, 1, *now, tzinfo=UTC)) is overdue


def test_a_missed_night_is_an_alert(site):
    site.store(*(record(back) for back in range(2, 8)))
    assert re.search(r'role="alert"><b>A night has been missed', site.get())


def test_the_sandboxs_history_is_labelled_and_is_only_for_the_examples(site, tmp_path, monkeypatch):
    path = ROOT / "include/frameworks.yaml"
    with monkeypatch.context() as patch:
        patch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(path.parent))
        runs = list(simulated_runs(path, matrices(path.parent)[path.name], utcnow()))
        real = [each.test for each in make_plan(path, None, OWNER).tests]
    # Or the first real regression would be blamed on a difference that was made up.
    compared = attrgetter("name", "image", "script", "variables", "definition")
    assert list(map(compared, runs[-1].tests)) == list(map(compared, real))
    assert len(runs) == NIGHTS
    assert timedelta() < utcnow() - runs[-1].started_at < timedelta(hours=28)
    assert {test.verdict for run in runs for test in run.tests} == {"passed", "test failed", "regressed", "no capacity"}
    site.store(*runs[-2:])
    assert "Simulated history. The sandbox made up 2 runs" in words(site.get())
    assert list(simulated_runs(tmp_path / "suite.json", matrices(tmp_path)["suite.json"], utcnow())) == []

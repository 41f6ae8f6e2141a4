import html
import re
from dataclasses import replace
from datetime import timedelta

import pytest

from mlfleet.ui import page
from tests.ui.samples import NOW, ago, fleet, owner, viewer

MARKUP = "\"'><img src=x onerror=alert(1)>"
CALM = ("There is no pool yet", "No job is running", "No run has written", "No sweep has run yet")


def render(readings, **who):
    return page.render(readings, viewer(**who), NOW)


def words(text, section=None):
    if section:
        text = re.search(f'<section id="{section}">.*?</section>', text, re.S)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", text)).split())


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("pools", "ml.g5.xlarge training 4 of 4 in use · 4 more wanted running resnet50-amp nightly × 1 1 h 30 min"),
        ("pools", "queued #2 test.ticket [4] nightly × 2 20 min"),
        ("pools", "pytorch-2.9-smoke outside Airflow"),
        ("jobs", "training test.train [1] nightly 2 × ml.g5.xlarge · resnet-1-5f2a91c0 1.77 53 min"),
        ("jobs", "writing reshard nightly dSort wrote 12 of 40 shards"),
        ("slurm", "36 busy 12 idle 12 powering up 12 resting 12 down 36 off"),
        ("slurm", "down hpc-cpu-[28-31] ZONE_RESOURCE_POOL_EXHAUSTED"),
        ("slurm", "gpu is resting until 12:08 UTC, for 8 min more. QUOTA_EXCEEDED: Quota"),
        ("slurm", "To end it early, delete the Variable mlfleet.slurm.rest.hpc.gpu"),
        ("slurm", "failed hpc-gpu-[8-15] QUOTA_EXCEEDED"),
        ("jenkins", "gpu 3 waiting · 4 of 4"),
        ("jenkins", "gpu is paused until 12:12 UTC, for 12 min more. 3 agents in a row failed to connect To end a"),
        ("jenkins", "launched 1, retired 0 1 min ago gpu: 3 builds wait; launching 1"),
        ("janitor", "ended finetune nightly training job bert-77c1: its task is marked failed"),
        ("reports", "failed 5 passed, 1 test failed nightly"),
    ],
)
def test_each_section_says_what_was_read(section, expected):
    assert expected in words(render(fleet()), section)


@pytest.mark.parametrize("section", ["pools", "jobs"])
def test_ages_stop_with_the_reading(section):
    later = page.render(fleet(), viewer(), NOW + timedelta(seconds=59))
    assert words(later, section) == words(render(fleet()), section)


def test_outside_text_stays_text():
    readings = fleet(text=MARKUP, dags=(MARKUP,))
    for shown in (readings, [replace(each, error=MARKUP) for each in readings]):
        text = render(shown)
        assert "<img" not in text
        assert "\"'>" not in text
        for section in ("pools", "jobs", "reports", "slurm", "jenkins", "janitor"):
            assert MARKUP in words(text, section)


def test_a_hidden_dag_leaves_only_its_share_of_the_pool():
    text = render(fleet(), denied={"nightly"})
    for trace in ("nightly", "resnet", "bert-77c1", "srt-", "scheduled__"):
        assert trace not in text
    assert "4 of 4 in use · 4 more wanted 6 more tickets in DAGs that you may not see" in words(text)


@pytest.mark.parametrize(
    ("dag_id", "trace"),
    [("slurm_sync", "hpc"), ("jenkins_autoscale", "ci.example.com"), ("fleet_janitor", "checked 12")],
)
def test_a_fleet_is_shown_to_those_who_may_see_its_dag(dag_id, trace):
    assert trace in render(fleet())
    assert trace not in render(fleet(), denied={dag_id})


def test_another_deployments_task_is_not_named():
    text = render(fleet())
    assert "research another Airflow" in words(text)
    assert "theirs" not in text


def test_with_nothing_at_all_it_says_so_and_leaves_out_unused_fleets():
    text = render([replace(each, value=None) for each in fleet()])
    assert all(line in text for line in CALM)
    assert "Slurm" not in text
    assert "Jenkins" not in text
    assert "include/janitor.yaml" in render([])


@pytest.mark.parametrize(("error", "sign"), [("It is away", "cannot be read"), ("", "Reading")])
def test_what_could_not_be_read_never_looks_empty(error, sign):
    text = render([replace(each, value=None, at=None, error=error) for each in fleet()])
    assert not any(line in text for line in CALM)
    assert "<b>0</b>" not in text
    assert all(sign in words(text, each) for each in ("pools", "jobs", "reports", "slurm", "jenkins", "janitor"))


@pytest.mark.parametrize("error", ["It is away", ""])
def test_an_old_reading_gives_its_age(error):
    text = render([replace(each, at=ago(7), error=error) for each in fleet()])
    assert "how it was 7 min ago" in words(text, "slurm")


def test_a_large_fleet_stays_short_until_a_list_is_unfolded():
    large = fleet(tickets=1000, nodes=5000)
    text = render(large)
    assert text.count("<tr>") < 40
    assert "Show all 898 in the queue" in text
    assert render(large, unfolded={"queue:pools/ml.g5.xlarge-training"}).count("queued #") == 898


def changed(section, change):
    return [replace(each, value=change(each.value)) if each.section == section else each for each in fleet()]


def test_what_an_earlier_sweep_ended_stays_listed_for_those_who_may_see_it():
    def later(sweep):
        report = sweep.model_copy(update={"at": NOW, "findings": []})
        report.carry_over(sweep)
        return report

    assert "bert-77c1: its task is marked failed · 2 min ago" in words(render(changed("janitor", later)), "janitor")
    assert "bert-77c1" not in render(changed("janitor", later), denied={"nightly"})


def test_a_janitor_that_only_reports_is_not_said_to_have_swept():
    text = words(render(changed("janitor", lambda sweep: sweep.model_copy(update={"dry_run": True}))))
    assert ("Only reported 2 min ago" in text, "Swept" in text) == (True, False)


def test_a_row_links_to_its_task():
    assert owner("d", "t", 3, run_id="a/b+c#").page == "/dags/d/runs/a%2Fb%2Bc%23/tasks/t/mapped/3"
    assert owner("d", "t", run_id="r").page == "/dags/d/runs/r/tasks/t"

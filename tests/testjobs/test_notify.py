from datetime import UTC, datetime

import pytest
from airflow.sdk import BaseOperator

from mlfleet.core.airflow import metrics
from mlfleet.sandbox.faults import Fault
from mlfleet.testjobs.publish import news
from mlfleet.testjobs.publish.notify import NotifyOperator
from tests.testjobs.inboxes import inboxes

VERDICTS = {"p": "passed", "f": "test failed", "r": "regressed", "c": "no capacity", "s": "stopped"}


def night(day):
    return datetime(2026, 1, day, tzinfo=UTC)


def judged(letter, name="resnet", **changes):
    fields = {"name": name, "owner": "vision", "quarantine": False, "verdict": VERDICTS[letter], "reason": "too slow"}
    return news.Judged(**fields | changes)


@pytest.mark.parametrize(
    ("verdicts", "messages"),
    [
        ("ppp", {}),
        ("fffp", {1: "newly failing", 4: "recovered"}),
        ("prrfp", {2: "regressed", 4: "newly failing", 5: "recovered"}),
        ("pccp", {2: "without a verdict", 4: "recovered"}),
        ("fcfsf", {1: "newly failing"}),
        ("cf", {1: "without a verdict", 2: "newly failing"}),
        ("psp", {}),
    ],
)
def test_only_a_change_is_news(verdicts, messages):
    told, sent = news.Told(), {}
    for day, letter in enumerate(verdicts, 1):
        changes, told = news.compare(told, [judged(letter)], night(day))
        sent |= {day: changes[0][0]} if changes else {}
    assert sent == messages


def test_a_regression_that_deepens_or_spreads_is_news_again():
    told, sent = news.Told(), []
    losses = [{"speed": 2}, {"speed": 2}, {"speed": 27}, {"speed": 27}, {"speed": 27, "memory": 1}, {"memory": 1}]
    for day, regressions in enumerate(losses, 1):
        changes, told = news.compare(told, [judged("r", regressions=regressions)], night(day))
        sent.append("".join(change for change, _ in changes))
    assert sent == ["regressed", "", "regressed further", "", "regressed further", ""]


def test_another_matrixs_test_of_the_same_name_is_no_recovery():
    told, sent = news.Told(), []
    for day, (letter, matrix) in enumerate(("ra", "pb", "ra", "pb", "pa"), 1):
        changes, told = news.compare(told, [judged(letter)], night(day), matrix)
        sent += [(day, change) for change, _ in changes]
    assert sent == [(1, "regressed"), (5, "recovered")]


def test_neither_an_old_run_nor_a_test_in_quarantine_is_news():
    told = news.compare(news.Told(), [judged("p")], night(5))[1]
    assert news.compare(told, [judged("f"), judged("f", "known", quarantine=True)], night(4)) == ([], told)


def test_a_message_fits_its_service_keeps_its_link_and_mentions_nobody():
    tests = [judged("f", f"test-{number}", reason="<!channel> @everyone\n[a](b)") for number in range(40)]
    changes = news.compare(news.Told(), [*tests, judged("r")], night(1))[0]
    message = news.compose("vision", changes, "a run", "http://airflow/report", 200)
    assert message.title == "Training tests of vision: 1 regressed, 40 newly failing"
    assert message.body.splitlines()[0] == "resnet: regressed: too slow"
    assert message.body.endswith("\nand 38 more\n\nRun: a run\nReport: http://airflow/report")
    assert len(message.body) <= 200
    assert not any(markup in message.body for markup in ("<!", "@everyone", "]("))


@pytest.mark.parametrize("mention", ["@all", "@ALL", "(@here)", "@alice", "@ml-team"])
def test_a_name_or_a_reason_mentions_nobody_on_mattermost(mention):
    changes = news.compare(news.Told(), [judged("f", mention, reason=f"{mention} a@b.example")], night(1))[0]
    message = news.compose(mention, changes, mention, "http://airflow/report", 1000)
    assert mention not in message.title + message.body
    assert f"{mention} a@b.example" in message.body.replace("\N{ZERO WIDTH SPACE}", "")
    assert "a@b.example" in message.body


@pytest.fixture
def inbox(connect):
    with inboxes() as inbox:
        connect({"vision": inbox.connection, "empty": {"conn_type": "apprise", "extra": {}}})
        yield inbox


@pytest.fixture
def finish(aws, inbox, airflow, monkeypatch):
    """Return the notify task of a run that has written its report."""
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "http://127.0.0.1:8080/")
    aws.client("s3").create_bucket(Bucket="artifacts")

    def finish(day, *tests, recorded=True, owners=None):
        result = {"html_uri": "s3://a/b", "tests": [test.model_dump() for test in tests]}
        settings = {"folder": "", "artifacts": "s3://artifacts/suite", "started_at": night(day).isoformat()}
        plan = {"run": settings | {"record": recorded}, "owners": (owners or {}) | {"vision": {"notify": "vision"}}}
        for task_id, published in (("plan", plan), ("report", {"return_value": result})):
            airflow.task(lambda name=task_id: BaseOperator(task_id=name), run_id=f"night {day}").xcom.update(published)
        return airflow.task(lambda: NotifyOperator(task_id="notify", retries=1), run_id=f"night {day}")

    return finish


def test_an_owner_gets_one_message_a_run_and_a_clear_does_not_repeat_it(finish, inbox):
    task = finish(1, judged("r", reason="<b>9</b> < 10"), judged("f", "vit"), judged("f", "bert", owner="text"))
    assert task.run() == {"told": ["vision"]}
    assert task.clear().wait().result == {"told": []}
    (post,), (mail,) = inbox.webhook.posts, inbox.mails
    assert post["title"] == mail["Subject"] == "Training tests of vision: 1 regressed, 1 newly failing"
    assert post["message"].splitlines()[:2] == ["resnet: regressed: <b>9</b> < 10", "vit: newly failing: too slow"]
    assert post["message"].endswith("http://127.0.0.1:8080/mlfleet/report?dag_id=dag&task_id=report&run_id=night+1")
    assert (mail.get_content_type(), mail.get_content().splitlines()) == ("text/plain", post["message"].splitlines())


@pytest.mark.parametrize("by", ["a retry", "the next run"])
def test_a_destination_that_was_down_is_told_later_and_the_others_are_not_told_again(finish, inbox, by):
    inbox.webhook.faults.inject(Fault.ERROR)
    task = finish(1, judged("f")).start().wait("up_for_retry")
    assert "JSON of the connection 'vision' did not take the message" in str(task.error)
    assert (len(inbox.webhook.posts), len(inbox.mails)) == (0, 1)
    (task if by == "a retry" else finish(2, judged("f"))).run()
    assert (len(inbox.webhook.posts), len(inbox.mails)) == (1, 1)


def test_an_outage_of_s3_after_the_message_does_not_repeat_it(finish, inbox, aws):
    aws.faults.inject(Fault.ERROR, "s3.PutObject")
    finish(1, judged("f")).run()
    assert (len(inbox.webhook.posts), len(inbox.mails)) == (1, 1)


@pytest.mark.parametrize(("conn_id", "cause"), [("empty", "holds no address"), ("gone", "no connection 'gone'")])
def test_one_owners_wrong_connection_is_named_and_keeps_nobody_else_untold(finish, inbox, conn_id, cause):
    task = finish(1, judged("f"), judged("f", "bert", owner="text"), owners={"text": {"notify": conn_id}})
    assert cause in str(task.start().wait("failed").error)  # At once: a retry would keep the run open in vain.
    assert len(inbox.mails) == 1


@pytest.mark.parametrize("recorded", [True, False])
def test_only_a_run_that_feeds_the_baselines_tells_anyone_or_counts_as_a_night(finish, inbox, monkeypatch, recorded):
    gauges = {}
    monkeypatch.setattr(metrics, "gauge", lambda name, value, **_: gauges.update({name: value}))
    finish(1, judged("f"), judged("p", "vit"), judged("p", "bert"), recorded=recorded).run()
    seen = [gauges.get(f"tests.{name}") for name in ("passed", "test_failed", "no_capacity")]
    assert (seen, "tests.last_run_time" in gauges) == ([2, 1, 0] if recorded else [None] * 3, recorded)
    assert len(inbox.mails) == recorded

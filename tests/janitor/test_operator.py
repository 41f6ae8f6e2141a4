import asyncio
import json
import math
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowFailException
from moto.s3.models import s3_backends

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.core.reconcile.loop import Loop
from mlfleet.janitor.goal import JanitorGoal
from mlfleet.janitor.report import REPORT_VARIABLE, SweepReport
from mlfleet.pool import ReleaseTicketOperator, SetPoolLimitOperator, UpdateTicketOperator, panel
from mlfleet.pool.inventory import read_pool
from mlfleet.pool.model import PoolRef, ticket_name
from mlfleet.pool.system import PoolBucket
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from mlfleet.sandbox.simulator import IDENTITY
from mlfleet.ui import page
from mlfleet.ui.cache import CachedRead
from tests.dsort import shards
from tests.janitor.yard import BUCKET, PLACES, TYPE, janitor, outcomes
from tests.programs import ROOT
from tests.sagemaker.samples import STOP, TAGS, config, shows
from tests.ui.samples import viewer

ONLY_TRAINING = {"sagemaker": [{}]}


@pytest.fixture
def let_pass(clock, monkeypatch):
    """Move the clocks of the janitor and of the store."""

    def let_pass(**duration):
        clock.advance(**duration)
        monkeypatch.setattr(
            BaseHTTPRequestHandler,
            "date_time_string",
            lambda _: formatdate(clock.time(), usegmt=True),
        )

    return let_pass


def abandon_everything(yard):
    yard.abandon_training(ticket=yard.acquire())
    yard.abandon_reshard()


def test_the_work_is_stopped_first_and_its_ticket_freed_once_it_has_ended(yard, deferrable):
    abandon_everything(yard)
    yard.sagemaker.stop_script = [Phase("Stopping")]
    task = yard.sweeper(deferrable=deferrable).start()
    shows(task, "Waiting for the abandoned work")
    assert (yard.sagemaker.states(), yard.cluster.states(), len(yard.held())) == (["Stopping"], ["aborted"], 1)
    yard.sagemaker.move(*yard.sagemaker.jobs, "Stopped")
    report = task.wait("success").result
    assert outcomes(report) == [("dsort_job", "ended"), ("ticket", "ended"), ("training_job", "ended")]
    assert {each["reason"] for each in report["findings"]} == {"its task has ended (failed)", "its run has ended"}
    assert (yard.held(), yard.keys("mlfleet/queue/"), yard.aws.faults.count(STOP)) == ({}, [], 1)
    assert json.loads(yard.airflow.variables[REPORT_VARIABLE]) == report
    assert outcomes(yard.sweep()) == []


def test_a_report_alone_changes_nothing(yard):
    abandon_everything(yard)
    seen = len(yard.aws.faults.calls)
    report = yard.sweep(dry_run="True")
    assert ([outcome for _, outcome in outcomes(report)], report["dry_run"]) == (["would_end"] * 3, True)
    assert not [call for call in yard.aws.faults.calls[seen:] if call.method in ("PUT", "DELETE")]
    assert (yard.sagemaker.states(), yard.cluster.states()) == (["InProgress"], ["running"])


def test_what_is_not_ours_is_left(yard, monkeypatch, let_pass):
    with monkeypatch.context() as elsewhere, yard.another_airflow():
        elsewhere.setenv("AIRFLOW__MLFLEET__DEPLOYMENT", "theirs")
        abandon_everything(yard)
        yard.acquire("other", lease=60)
    yard.sagemaker.add_job("unmarked")
    shards.start(yard.cluster)
    let_pass(hours=1)
    report = yard.sweep()
    assert (report["checked"], report["findings"]) == (0, [])
    assert (yard.sagemaker.states(), yard.cluster.states(), len(yard.held())) == (
        ["InProgress"] * 2,
        ["running"] * 2,
        2,
    )


def test_the_work_of_a_task_that_will_go_on_is_left(yard):
    yard.abandon_training("up_for_retry", ticket=yard.acquire())
    yard.abandon_reshard(state=None)
    yard.airflow.run_states["dag", "run"] = "running"
    report = yard.sweep()
    assert (report["checked"], report["findings"]) == (3, [])


def test_a_vanished_task_is_not_an_unreadable_one(yard):
    yard.plant("job")
    yard.acquire()
    yard.airflow.unreachable = True
    details = yard.sweeper().start().wait("failed").xcom["outcome"]["details"]
    assert outcomes(details) == [("ticket", "unknown"), ("training_job", "unknown")]
    assert (yard.sagemaker.states(), len(yard.held())) == (["InProgress"], 1)
    yard.airflow.unreachable = False
    assert "its task no longer exists" in [each["reason"] for each in yard.sweep()["findings"]]
    assert (yard.sagemaker.states(), yard.held()) == (["Stopped"], {})


def test_the_grace_period_spans_sweeps_and_a_dry_run_does_not_start_it(yard, let_pass):
    yard.abandon_training()
    options = {"places": ONLY_TRAINING, "grace": 600, "timeout": None}
    yard.sweep(dry_run=True, **options)
    let_pass(minutes=11)
    assert outcomes(yard.sweep(**options)) == [("training_job", "in_grace")]
    let_pass(minutes=22)
    assert outcomes(yard.sweep(**options)) == [("training_job", "ended")]


def test_the_cap_leaves_the_rest_for_the_next_sweep(yard):
    for name in "abc":
        yard.plant(name)
    yard.sweep(places=ONLY_TRAINING, cap="2")
    assert yard.sagemaker.states() == ["Stopped", "Stopped", "InProgress"]


def test_a_detached_job_keeps_its_ticket_and_runs_until_its_deadline(yard, let_pass):
    train = yard.trainer(ticket=yard.acquire(), wait_for_completion=False, timeout=900)
    yard.airflow.task(train, run_id="run").run()
    assert outcomes(yard.sweep()) == [("ticket", "held")]
    assert (yard.sagemaker.states(), len(yard.held())) == (["InProgress"], 1)
    let_pass(minutes=16)
    yard.sweep(timeout=None)
    assert (yard.sagemaker.states(), yard.held()) == (["Stopped"], {})


def test_a_task_that_is_cleared_during_the_sweep_keeps_its_job(yard):
    task = yard.abandon_training()
    yard.aws.faults.add(Rule(TAGS, before=lambda _: setattr(task, "state", None)))
    assert outcomes(yard.sweep()) == [("training_job", "spared")]
    assert yard.aws.faults.count(STOP) == 0


def test_a_job_that_search_still_lists_after_its_end_is_not_stopped(yard):
    yard.plant("job")
    yard.aws.faults.add(Rule("sagemaker.Search", after=lambda _: yard.sagemaker.move("job", "Completed")))
    assert outcomes(yard.sweep()) == [("training_job", "spared")]
    assert yard.aws.faults.count(STOP) == 0


def test_a_job_that_search_does_not_list_yet_is_found_through_its_ticket(yard):
    yard.abandon_training(ticket=yard.acquire())
    yard.sagemaker.search_lag = math.inf
    yard.sweep()
    assert (yard.sagemaker.states(), yard.held()) == (["Stopped"], {})


def test_one_system_being_away_fails_the_task_after_the_others_are_swept(yard):
    abandon_everything(yard)
    yard.cluster.faults.inject(Fault.ERROR, times=math.inf)
    task = yard.sweeper().start().wait("failed")
    assert "Could not sweep AIStore (aistore_default)" in str(task.error)
    assert (yard.sagemaker.states(), yard.held(), yard.cluster.states()) == (["Stopped"], {}, ["running"])
    assert SweepReport.model_validate_json(yard.airflow.variables[REPORT_VARIABLE]).problems


def test_a_job_that_will_not_end_fails_the_task_and_keeps_its_ticket(yard, let_pass):
    yard.abandon_training(ticket=yard.acquire())
    yard.sagemaker.stop_script = [Phase("Stopping")]
    task = yard.sweeper().start()
    shows(task, "Waiting for the abandoned work")
    let_pass(minutes=11)
    assert outcomes(task.wait("failed").xcom["outcome"]["details"]) == [
        ("ticket", "failed"),
        ("training_job", "failed"),
    ]
    assert len(yard.held()) == 1


def test_a_waiting_ticket_of_an_ended_run_leaves_the_queue(yard):
    yard.acquire("busy", instances=4)
    yard.airflow.tasks[0].state = "running"
    yard.abandon(yard.acquirer(), "Place")
    assert outcomes(yard.sweep()) == [("ticket", "ended")]
    assert len(yard.keys("mlfleet/queue/")) == len(yard.held()) == 1


def test_a_lapsed_ticket_is_freed_with_no_grace_once_its_run_has_ended(yard, let_pass):
    yard.acquire(lease=60)
    let_pass(minutes=2)
    (finding,) = yard.sweep(grace=600)["findings"]
    assert (finding["outcome"], finding["reason"][:16], yard.held()) == ("ended", "its lease lapsed", {})


def test_old_finished_tickets_expire_unless_told_not_to(yard, let_pass):
    ticket = yard.acquire()
    yard.airflow.task(lambda: ReleaseTicketOperator(task_id="release", ticket=ticket)).run()
    assert yard.sweep()["expired"] == 0
    let_pass(days=31)
    assert yard.sweep(timeout=None, places={"pools": [{"bucket": BUCKET, "expire_finished": False}]})["expired"] == 0
    assert yard.sweep(timeout=None, dry_run=True)["expired"] == len(yard.keys("resource_pool/")) == 1
    assert (yard.sweep(timeout=None)["expired"], yard.keys("resource_pool/")) == (1, [])


def test_another_deployments_finished_tickets_are_kept(yard, monkeypatch, let_pass):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("AIRFLOW__MLFLEET__DEPLOYMENT", "other")
        ticket = yard.acquire()
        yard.airflow.task(lambda: ReleaseTicketOperator(task_id="release", ticket=ticket)).run()
    let_pass(days=31)
    assert (yard.sweep(timeout=None)["expired"], len(yard.keys("resource_pool/"))) == (0, 1)


def test_a_granting_pass_is_run_when_asked_for(yard, let_pass):
    with yard.another_airflow():
        yard.abandon_training(ticket_pool=BUCKET)
    (name,), (job,) = yard.held(), yard.sagemaker.jobs
    yard.sagemaker.move(job, "Completed")
    let_pass(hours=1)
    report = yard.sweep(places={"pools": [{"bucket": BUCKET, "granting_pass": True}]})
    assert (report["upkeep"], yard.held()) == ([f"ml.m5.large-training: free {name}"], {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"places": {"dsort": None}}, "nothing to sweep"),
        ({"places": {"pool": []}}, "did you mean 'pools'"),
        ({"places": PLACES | {"pools": [{"bucket": "s3://x"}]}}, r"pools\[0\].bucket: give a bucket's name"),
        ({"cap": -1}, "cap: '-1' is not a whole number from 0"),
        ({"grace": "soon"}, "grace: 'soon' is not a duration"),
        ({"dry_run": "Flase"}, "neither true nor false"),
    ],
)
def test_wrong_input_is_refused(airflow, options, message):
    with pytest.raises(AirflowFailException, match=message):
        airflow.task(janitor(retries=1, **options)).run()


@pytest.mark.parametrize(("refused_after", "expired"), [(None, 1200), (1, 1000)])
@pytest.mark.long
def test_old_records_expire_a_thousand_a_request_and_the_count_is_true(yard, let_pass, refused_after, expired):
    store, owner = (
        s3_backends["123456789012"]["aws"],
        Owner(deployment="tests", installation=IDENTITY, dag_id="d", task_id="t", run_id="r"),
    )
    for number in range(1200):
        store.put_object(BUCKET, f"dead_letter_queue/{ticket_name(owner, number, datetime.now(UTC))}-timeout.json", b"")
    let_pass(days=31)
    if refused_after:
        yard.aws.faults.inject(Fault.ERROR, "s3.DeleteObjects", skip=refused_after, times=math.inf)
    yard.sweeper(timeout=None, places={"pools": [{"bucket": BUCKET}]}).start().wait("success", "failed")
    report = json.loads(yard.airflow.variables[REPORT_VARIABLE])
    assert (report["expired"], len(yard.keys("dead_letter_queue/"))) == (expired, 1200 - expired)
    assert len(report["problems"]) == bool(refused_after)
    assert yard.aws.faults.count("s3.DeleteObject") == 0
    assert refused_after or yard.aws.faults.count("s3.DeleteObjects") == 2


def test_a_mapped_task_is_told_from_a_plain_one_with_the_same_state_key(yard):
    yard.airflow.task(lambda: BaseOperator(task_id="train"), run_id="run", map_index=0).state = "deferred"
    yard.airflow.task(lambda: BaseOperator(task_id="train_0"), run_id="run").state = "success"
    for name, task_id, index in (("mapped", "train", 0), ("plain", "train_0", -1)):
        owner = Owner(
            deployment="tests", installation=IDENTITY, dag_id="dag", task_id=task_id, run_id="run", map_index=index
        )
        yard.sagemaker.add_job(name, tags=OwnerTags(owner=owner).to_tags())
    assert [each["name"] for each in yard.sweep(places=ONLY_TRAINING)["findings"]] == ["plain"]
    assert yard.sagemaker.states() == ["InProgress", "Stopped"]


def test_a_deleted_runs_work_is_ended_unless_a_new_run_with_its_id_adopts_it(yard):
    abandon_everything(yard)
    yard.airflow.delete_run("dag", "run")
    yard.open_pool(instance_type="other")
    yard.acquire(instance_type="other")
    yard.abandon_training("deferred", config=config(TrainingJobName="renamed"))
    yard.abandon_reshard("deferred")
    report = yard.sweep()
    assert outcomes(report) == [("ticket", "ended"), ("training_job", "ended")]
    assert {each["reason"] for each in report["findings"]} == {"its run was deleted, and a new one has the same id"}
    assert (yard.sagemaker.states(), yard.cluster.states()) == (["Stopped", "InProgress"], ["running"])
    assert (yard.held(), len(yard.held("other"))) == ({}, 1)


def test_a_ticket_under_a_plain_task_is_kept_and_renewed(yard, let_pass):
    yard.s3.create_bucket(Bucket=BUCKET)
    pool = {"bucket": BUCKET, "instance_type": TYPE, "job_type": "inference"}
    yard.airflow.task(lambda: SetPoolLimitOperator(task_id="limit", limit=2, **pool)).run()
    ticket = yard.acquire(job_type="inference", lease=60)
    yard.airflow.task(lambda: UpdateTicketOperator(task_id="mark", ticket=ticket, status="running"), run_id="run").run()
    yard.airflow.task(lambda: BaseOperator(task_id="work"), run_id="run").state = "running"
    let_pass(seconds=75)
    assert yard.sweep()["findings"] == []
    (holder,) = run_sync(read_pool(PoolRef(**pool))).holders
    assert holder.lease_ends_at - holder.granted_at > timedelta(seconds=130)


def test_a_dry_run_logs_its_plan_and_leaves_the_stored_report(yard, caplog):
    yard.plant("job")
    yard.sweep(places=ONLY_TRAINING, dry_run=True)
    assert REPORT_VARIABLE not in yard.airflow.variables
    first = caplog.messages.index("The sweep would do this:")
    assert [line.split("  ")[0] for line in caplog.messages[first + 1 : first + 3]] == ["outcome", "would end"]
    assert "training job job  SageMaker (aws_default)  its task no longer exists" in caplog.messages[first + 2]


def test_an_ended_job_stays_in_the_report_for_a_day(yard, let_pass):
    yard.plant("job")
    listed = []
    for hours in (0, 1, 22, 2):
        let_pass(hours=hours)
        listed.append([each["name"] for each in yard.sweep(places=ONLY_TRAINING, timeout=None)["ended_earlier"]])
    assert listed == [[], ["job"], ["job"], []]


def test_a_sweep_that_the_first_release_deferred_finishes(yard):
    abandon_everything(yard)
    lines = (ROOT / "tests/compatibility/stored.jsonl").read_text().splitlines()
    stored = next(sample["value"] for sample in map(json.loads, lines) if sample["name"].endswith("JanitorGoal"))
    stored["notes"]["sweep"] |= {"advanced": True, "finished": False}
    for case in stored["notes"]["sweep"]["cases"]:
        case["outcome"] = "stopping"
    stored["terms"] |= {"deadline": None}
    goal = JanitorGoal.model_validate(stored | {"deployment": "tests", "report_only": False})
    ending = yard.airflow.in_triggerer(Loop(goal, publish=lambda status: asyncio.sleep(0)).run())
    assert ending.reason == "Checked 3 jobs and tickets: 3 ended"


def test_the_page_says_when_a_tickets_job_waits_for_the_accounts_quota(yard):
    def pools():
        return yard.airflow.in_triggerer(panel.read(PoolBucket(bucket=BUCKET)))

    def shown(value):
        return page.render([CachedRead("mlfleet.pool", "pools", value, datetime.now(UTC))], viewer(), datetime.now(UTC))

    yard.sagemaker.quotas[TYPE] = 2
    yard.sagemaker.add_job("outside")
    task = yard.airflow.task(yard.trainer(ticket=yard.acquire())).start()
    wait_until(lambda: pools()[0].holders[0].awaits_quota, "the second refusal", interval=0.05)
    assert "no job yet" in (text := shown(pools()))
    assert "waits for the account's quota" in text
    yard.sagemaker.move("outside", "Completed")
    shows(task, "InProgress")
    assert "quota" not in shown(pools())

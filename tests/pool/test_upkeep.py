import json
from datetime import timedelta

import pytest

from mlfleet.cli import main
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.core.jobs.lease import JobRef
from mlfleet.pool import upkeep
from mlfleet.pool.job_tickets import record_job
from tests.pool.scene import BUCKET, CPU, GPU, LEDGER, POOL


@pytest.fixture
def command(scene, capsys):
    def run(*arguments, exit_code=0):
        capsys.readouterr()
        assert main(["pool", *arguments]) == exit_code
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


def test_a_sweep_repairs_the_keys_and_a_dry_run_only_says_so(scene):
    hidden, ended = scene.acquire()["name"], scene.acquire()
    scene.release(ended)
    scene.sweep()
    scene.s3.delete_object(Bucket=BUCKET, Key=f"{POOL}{hidden}#1-preparing.json")
    scene.s3.delete_object(Bucket=BUCKET, Key=f"{POOL}{ended['name']}#1-completed.json")
    for key in (f"{ended['name']}#1-running", "both#1-running", "both#1-runtimeError", "stranger#2-running"):
        scene.put(f"{POOL}{key}.json")
    before = scene.keys(""), scene.body(LEDGER)
    plan = scene.sweep(dry_run=True)
    assert (scene.keys(""), scene.body(LEDGER)) == before
    assert len(plan) == 4
    assert scene.sweep() == plan
    repaired = {f"{hidden}#1-preparing", f"{ended['name']}#1-runtimeError", "both#1-runtimeError", "stranger#2-running"}
    assert set(scene.keys()) == {f"{key}.json" for key in repaired}
    assert (scene.held(), scene.sweep()) == ({hidden: 1, "stranger": 2}, [])


def test_only_our_own_old_finished_tickets_expire(scene):
    def expire(**options):
        return run_sync(upkeep.expire_finished(Aws(), BUCKET, **options))

    scene.set_limit(1, CPU)
    finished, exchanged = scene.acquire(), scene.acquire()
    scene.release(finished)
    scene.record_job(exchanged, instance_type=CPU)
    scene.put(f"{POOL}theirs#1-completed.json")
    scene.put("dead_letter_queue/theirs-timeout.json")
    scene.put(f"dead_letter_queue/{finished['name']}-timeout.json")
    before = set(scene.keys(""))
    assert expire() == []
    assert expire(keep=timedelta(), dry_run=True) == expire(keep=timedelta())
    gone = {f"{POOL}{finished['name']}#1-completed.json", f"dead_letter_queue/{finished['name']}-timeout.json"}
    assert before - set(scene.keys("")) == gone


def test_status_shows_holders_and_the_queue(scene, command):
    ticket = scene.acquire(3)
    scene.record_job(ticket, "the-job")
    scene.old_request("old\t_2026-01-01-00-00-00")
    scene.put("request_tickets/empty.json", "")
    summary, _, holder, waiter, problem = command("status").splitlines()
    assert summary == f"{GPU}-training: 3 of 4 in use, 1 waiting"
    assert holder.split()[:3] + holder.split()[-1:] == [ticket["name"], "running", "3", "the-job"]
    assert waiter.split()[:3] == ["old?_2026-01-01-00-00-00", "queued", "#1"]
    assert "it is empty" in problem
    (pool,) = command("status", "--json")
    assert (pool["holders"][0]["owner"], pool["waiting"][0]["owner"]) == (ticket["owner"], None)


def test_one_unreadable_pool_does_not_hide_the_others(scene, command):
    assert command("set-limit", CPU, "7", "--ageing", "60", "--json")["limit"] == 7
    scene.put(LEDGER, "{")
    output = command("status", exit_code=1)
    assert f"{CPU}-training: 0 of 7 in use" in output
    assert f"{LEDGER} is damaged" in output
    assert "is damaged" in command("sweep", exit_code=1)


def test_cancel_stops_the_job_and_frees_the_instances_after_it(scene, jobs, command):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    jobs.live["job"] = True
    assert command("cancel", ticket["name"], "--json")["stopping"] == "job"
    assert (jobs.stopped, command("sweep").strip()) == (["job"], "Nothing to do")
    jobs.live["job"] = False
    assert command("sweep", "--json")["changes"] == [f"{GPU}-training: free {ticket['name']}"]
    assert scene.keys() == [f"{ticket['name']}#4-runtimeError.json"]


def test_only_force_frees_a_job_that_cannot_be_asked_about(scene, jobs, command):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    jobs.live["job"] = WrongRequest("another account")
    assert "--force" in command("cancel", ticket["name"], exit_code=1)
    assert scene.held()
    command("cancel", ticket["name"], "--force")
    assert scene.held() == {}


def test_outside_airflow_a_job_is_reached_without_its_connection(scene, jobs, command, monkeypatch):
    ticket, asked = scene.acquire(), []
    job = JobRef(system="test", name="job", place={"conn_id": "aws_default", "account": "1"})
    run_sync(record_job(ticket, job, GPU, 1))

    async def is_live(job):
        asked.append(job.place)
        return False

    monkeypatch.setattr(jobs, "is_live", is_live)
    command("cancel", ticket["name"])
    assert asked == [{"conn_id": None, "account": "1"}]


def test_cancel_takes_an_old_request_by_its_key(scene, command):
    scene.old_request("old")
    command("cancel", "request_tickets/old.json")
    assert (scene.queued(), scene.keys("dead_letter_queue/")) == ([], ["old-cancelled.json"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cancel", "nobody"], "no live ticket is named 'nobody'"),
        (["set-limit", GPU, "-1"], "limit: '-1' is not a whole number"),
        (["set-limit", "a/b", "1"], "instance_type"),
        (["status", "--bucket", "missing"], "no bucket 'missing'"),
        (["status", "--bucket", ""], "MLFLEET_POOL_BUCKET"),
    ],
)
def test_a_wrong_command_says_why(command, arguments, message):
    assert message in command(*arguments, exit_code=1)

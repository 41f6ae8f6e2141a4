"""The established format, and each thing that went wrong in the scripts that used it first."""

import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest
from moto.s3.models import s3_backends

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.pool import TicketSensor, inventory, update_pool, upkeep
from mlfleet.pool.dlc.requests import pool_of_image
from mlfleet.pool.store.pool import pool_at
from mlfleet.sandbox.faults import Fault, Rule
from tests.pool.scene import BUCKET, CPU, GPU, LEDGER, POOL, ref

NAME = "pr00269-pytorch0_2026-12-25-08-43-30"
ARN = "arn:aws:codebuild:us-west-2:1:build/DLCTestJobExecutor:stream-1"


def writes(scene):
    return [(call.method, unquote(call.target)) for call in scene.aws.faults.calls if call.method != "GET"]


def test_defect_01_the_same_status_twice_keeps_the_ticket(scene):
    for status in ("running", "running", "completed", "completed"):
        scene.execute(NAME, status)
        assert scene.keys() == [f"{NAME}#3-{status}.json"]


def test_defect_02_a_name_that_begins_another_leaves_it_alone(scene):
    scene.execute("job-10", "running")
    scene.execute("job-1", "completed")
    assert (scene.keys(), scene.held()) == (["job-1#3-completed.json", "job-10#3-running.json"], {"job-10": 3})


def test_defect_03_a_dot_does_not_cut_a_name(scene):
    scene.execute("tf2.1-a", "running")
    scene.execute("tf2.2-b", "running")
    assert scene.keys() == ["tf2.1-a#3-running.json", "tf2.2-b#3-running.json"]


def test_defect_04_every_older_key_goes_after_the_new_one_is_written(scene):
    scene.put(f"{POOL}{NAME}#3-preparing.json")
    scene.put(f"{POOL}{NAME}#3-running.json")
    scene.execute(NAME, "completed")
    assert scene.keys() == [f"{NAME}#3-completed.json"]
    assert [method for method, key in writes(scene) if POOL in key] == ["PUT", "DELETE", "DELETE"]


@pytest.mark.parametrize("report", ["cut.xml", "missing.xml", ".", None])
def test_defect_05_a_bad_report_and_a_missing_log_do_not_block_the_end(scene, tmp_path, monkeypatch, report):
    monkeypatch.setenv("CODEBUILD_BUILD_ARN", ARN)
    (tmp_path / "cut.xml").write_text("<testsuite><tes")
    scene.execute(NAME, "running")
    scene.execute(NAME, "runtimeError", report=report and tmp_path / report)
    assert (scene.keys(), scene.held()) == ([f"{NAME}#3-runtimeError.json"], {})


def test_defect_06_a_late_running_does_not_undo_the_result(scene, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEBUILD_BUILD_ARN", ARN)
    scene.write_log("/aws/codebuild/DLCTestJobExecutor", "stream-1", ["one\n", "two\n"])
    (report := tmp_path / "report.xml").write_text("<testsuite/>")
    scene.execute(NAME, "completed", report=str(report))
    assert scene.execute(NAME, "running") == "completed"
    assert (scene.keys(), scene.held()) == ([f"{NAME}#3-completed.json"], {})
    ticket = scene.read(f"{POOL}{NAME}#3-completed.json")
    assert (ticket["EXECUTOR_ARN"], ticket["LOGS"]) == (
        ARN,
        {"LOG_STREAM": "one\ntwo\n", "XML_REPORT": "<testsuite />"},
    )


def test_defect_07_two_requests_in_one_instant_are_two_tickets(scene, clock):
    clock.stop_at(utcnow())
    first, second = scene.acquire(), scene.acquire()
    assert first["name"][-19:] == second["name"][-19:]
    assert len(scene.held()) == len(scene.keys()) == 2


def test_defect_08_the_older_request_goes_first_whatever_its_name(scene):
    older, newer = "pr00999-pytorch0_2020-01-01-00-00-00", "pr00001-pytorch0_2025-01-01-00-00-00"
    scene.old_request(older)
    scene.old_request(newer)
    scene.grant()
    assert (scene.held(), scene.queued()) == ({older: 3}, [f"{newer}.json"])


def test_defect_09_a_running_ticket_has_no_logs_and_can_be_read(scene, airflow):
    ticket = scene.acquire()
    scene.record_job(ticket)
    assert "LOGS" not in scene.read(POOL + scene.keys()[0])
    assert airflow.task(lambda: TicketSensor(task_id="s", ticket=ticket, status="running")).run()["status"] == "running"
    assert [each.status for each in run_sync(inventory.read_pool(ref())).holders] == ["running"]


def test_defect_10_eight_schedulers_that_all_saw_an_empty_pool_admit_one(scene):
    for number in range(8):
        scene.old_request(f"pr0000{number}-pytorch0_2026-12-25-08-43-30")
    all_have_read = threading.Barrier(8, timeout=60)
    scene.aws.faults.add(Rule("s3.ListObjectsV2", times=8, before=lambda _: all_have_read.wait()))
    with ThreadPoolExecutor(8) as schedulers:
        list(schedulers.map(lambda _: scene.grant(), range(8)))
    assert sum(call.status == 412 and LEDGER in call.target for call in scene.aws.faults.calls) == 7
    assert (list(scene.held().values()), len(scene.keys()), len(scene.queued())) == ([3], 1, 7)


def test_defect_11_an_executor_leaves_no_file_and_needs_no_airflow(scene, tmp_path):
    code = (
        "import sys; from mlfleet.pool import update_pool; from mlfleet.cli import main;"
        f"update_pool('running', {GPU!r}, '3', 'training'); main(['pool', 'status']); print('airflow' in sys.modules)"
    )
    env = os.environ | {"TICKET_KEY": f"request_tickets/{NAME}.json", "HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=tmp_path, text=True)
    assert NAME in output
    assert (output.split()[-1], list(tmp_path.iterdir())) == ("False", [])


def test_defect_12_finished_tickets_do_not_crowd_out_a_live_one(scene):
    store = s3_backends["123456789012"]["aws"]
    for number in range(1001):
        store.put_object(BUCKET, f"resource_pool/{CPU}-training/a{number}#1-completed.json", b"{}")
    scene.put(f"resource_pool/{CPU}-training/z#3-running.json")
    assert scene.set_limit(4, CPU).in_use == 3


def test_defect_13_the_last_instance_is_used_and_counts_may_have_two_digits(scene):
    scene.set_limit(12)
    scene.old_request(NAME, "12")
    scene.grant()
    assert (scene.held(), scene.keys()) == ({NAME: 12}, [f"{NAME}#12-preparing.json"])
    order = [key for method, key in writes(scene) if LEDGER in key or NAME in key][-3:]
    assert order == [f"/{BUCKET}/{key}" for key in (LEDGER, POOL + scene.keys()[0], f"request_tickets/{NAME}.json")]


def test_defect_13_a_small_request_does_not_pass_a_big_one(scene):
    first = scene.acquire(1)
    big, small = scene.queue(4), scene.queue(1)
    assert len(scene.grant().waiting) == 2
    scene.release(first)
    scene.release(big.wait("success").result)
    small.wait("success")


def test_defect_13_a_request_stays_until_its_dead_letter_is_written(scene):
    scene.acquire(4, lease=86400)
    scene.old_request(NAME)
    request = scene.body(f"request_tickets/{NAME}.json")
    scene.let_pass(seconds=5002)
    scene.aws.faults.inject(Fault.ERROR, "s3.PutObject", skip=1, times=math.inf)
    scene.grant()
    assert (scene.queued(), scene.keys("dead_letter_queue/")) == ([f"{NAME}.json"], [])
    scene.aws.faults.clear()
    scene.grant()
    assert (scene.queued(), scene.body(f"dead_letter_queue/{NAME}-timeout.json")) == ([], request)


def test_old_and_new_tickets_share_one_queue_and_an_old_executors_key_is_a_release(scene):
    first = scene.acquire(4, priority=1)
    scene.old_request(NAME)
    waiter = scene.waiting(scene.queue(4), "Place 2")
    scene.release(first)
    scene.waiting(waiter, f"by {NAME} (3)")
    scene.until(lambda: f"{NAME}.json" not in scene.queued())
    scene.put(f"{POOL}{NAME}#3-completed.json", '{"LOGS": "theirs"}')
    waiter.wait("success")
    assert scene.read(f"{POOL}{NAME}#3-completed.json") == {"LOGS": "theirs"}


def test_a_grant_that_is_cancelled_before_its_key_is_written_stays_cancelled(scene):
    scene.old_request(NAME)
    # After the two probes and the ledger comes the `preparing` key.
    scene.aws.faults.add(Rule("s3.PutObject", skip=3, before=lambda _: run_sync(upkeep.end_ticket(ref(), NAME))))
    scene.grant()
    scene.sweep()
    scene.sweep()
    assert (scene.keys(), scene.held()) == ([f"{NAME}#3-runtimeError.json"], {})


def test_an_old_executor_that_never_starts_or_never_ends_lapses(scene):
    scene.old_request("idle", 1)
    scene.old_request("busy", 1)
    scene.grant()
    scene.put(f"{POOL}busy#1-running.json")
    scene.let_pass(hours=2)
    assert scene.grant().ledger.holders.keys() == {"busy"}
    scene.let_pass(hours=35)
    assert scene.grant().ledger.holders == {}
    assert scene.keys() == ["busy#1-runtimeError.json", "idle#1-runtimeError.json"]


def test_bad_requests_are_reported_skipped_and_read_once(scene):
    bodies = {"empty": b"", "cut": b'{"ECR', "list": b"[]", "deep": b"[" * 50_000, "huge": b" " * 70_000, "a#b": b"{}"}
    for name, body in bodies.items():
        scene.put(f"request_tickets/{name}.json", body)
    for name, count in {"none": None, "zero": 0, "half": 1.5, "true": True}.items():
        scene.old_request(name, count)
    scene.old_request("image", **{"ECR-URI": "neither"})
    scene.old_request(NAME, 3.0, TIMEOUT_LIMIT=5000.0)
    scene.put(key := f"request_tickets/{NAME}.json", b"\xef\xbb\xbf" + scene.body(key))

    async def twice():
        await pool_at(ref()).grant()
        reads = scene.aws.faults.count("s3.GetObject")
        return await pool_at(ref()).grant(), scene.aws.faults.count("s3.GetObject") - reads

    view, reads = run_sync(twice())
    assert (list(view.ledger.holders), len(view.problems), len(scene.queued()), reads) == ([NAME], 11, 11, 1)
    assert f"Skipped 's3://{BUCKET}/request_tickets/empty.json': it is empty" in view.problems


@pytest.mark.parametrize(
    ("image", "pool"),
    [
        ("tensorflow-training:gpu", "ml.g5.12xlarge-training"),
        ("tensorflow-inference:cpu", "ml.c5.4xlarge-inference"),
        ("mxnet-training:cpu", "ml.c5.9xlarge-training"),
    ],
)
def test_an_old_requests_image_names_its_pool(image, pool):
    assert pool_of_image(image) == pool


def test_update_pool_rides_out_faults_and_needs_no_ledger(scene):
    scene.put(LEDGER, "damaged")
    scene.aws.faults.inject(Fault.LOSE_REPLY, "s3.PutObject")
    assert scene.execute(NAME, "running") == "running"
    update_pool("completed", CPU, 3, "inference", bucket=BUCKET)
    assert scene.keys("resource_pool/") == [
        f"{CPU}-inference/{NAME}#3-completed.json",
        f"{GPU}-training/{NAME}#3-running.json",
    ]
    assert scene.body(LEDGER) == b"damaged"


def test_update_pool_ends_a_ticket_of_ours(scene):
    ticket = scene.acquire(3)
    scene.execute(ticket["name"], "completed")
    assert (scene.held(), scene.keys("mlfleet/queue/")) == ({}, [])


def test_update_pool_names_what_is_wrong(scene, monkeypatch):
    with pytest.raises(ValueError, match="'done' is unknown"):
        scene.execute(NAME, "done")
    with pytest.raises(WrongRequest, match="num_of_instances"):
        scene.execute(NAME, "running", "three")
    with pytest.raises(WrongRequest, match="TICKET_KEY"):
        scene.execute("", "running")
    monkeypatch.delenv("MLFLEET_POOL_BUCKET")
    with pytest.raises(WrongRequest, match="MLFLEET_POOL_BUCKET"):
        scene.execute(NAME, "running")
    assert scene.keys() == []


@pytest.mark.parametrize("first_write_fails", [False, True])
def test_a_launcher_finds_an_old_request_in_its_grant_and_none_in_ours(scene, first_write_fails):
    ours = scene.acquire()["name"]
    scene.old_request(NAME)
    request = scene.read(f"request_tickets/{NAME}.json")
    if first_write_fails:
        scene.aws.faults.add(Rule("s3.PutObject", Fault.ERROR, skip=3))
        scene.grant()
        assert (NAME in scene.held(), scene.queued()) == (True, [f"{NAME}.json"])
    scene.sweep()
    assert (scene.read(f"{POOL}{NAME}#3-preparing.json")["REQUEST"], scene.queued()) == (request, [])
    assert "REQUEST" not in scene.read(f"{POOL}{ours}#1-preparing.json")


def test_a_slow_pass_does_not_write_an_old_requests_grant_again(scene):
    scene.old_request(NAME)
    # After the two probes and the ledger comes the `preparing` key.
    scene.aws.faults.add(Rule("s3.PutObject", skip=3, before=lambda _: scene.grant()))
    scene.grant()
    puts = [call.status for call in scene.aws.faults.calls if call.method == "PUT" and "preparing" in call.target]
    assert sorted(puts) == [200, 412]

"""The wait: each way in which a naive one goes wrong, and what it shows meanwhile."""

import json
import logging

import pytest
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.core.reconcile.goal import task_log
from mlfleet.dsort import DsortOperator
from mlfleet.sandbox.dsort import Stage
from mlfleet.sandbox.faults import Rule
from mlfleet.sandbox.processes import wait_until
from tests.dsort.shards import SPEC, only_job, tar


def two_more_reads(cluster):
    reads = cluster.faults.count("Get")
    wait_until(lambda: cluster.faults.count("Get") >= reads + 2, "two more reads")


def test_an_aborted_job_fails_with_the_error_of_the_target_that_knows_why(cluster, airflow, make):
    cluster.fail_with = "out of memory"
    with pytest.raises(WorkFailed, match=r"was aborted: out of memory; t\["):
        airflow.task(make()).run()


def test_an_empty_reply_is_not_an_ending(cluster, running):
    task = running()
    targets, cluster.targets = cluster.targets, []
    two_more_reads(cluster)
    assert task.state in ("running", "deferred")
    cluster.targets, cluster.hold = targets, False
    assert task.wait("success").result["output_shards"] == 3


def test_a_cluster_without_dsort_is_called_that(cluster, airflow, make):
    cluster.built_with_dsort = False
    with pytest.raises(AirflowFailException, match="built without dSort"):
        airflow.task(make(retries=2)).run()


def test_losing_dsort_under_a_running_job_is_waited_out_and_then_named(cluster, running, clock):
    task = running(retries=2, timeout=None)
    cluster.built_with_dsort = False
    wait_until(lambda: clock.advance(minutes=1) or task.error, "the patience to end")
    assert (task.wait("up_for_retry").state, cluster.states()) == ("up_for_retry", ["running"])
    assert "built without dSort" in str(task.error)


def test_a_finished_last_phase_that_is_followed_by_an_abort_is_no_success(cluster, running):
    cluster.hold_at = Stage.CLEANUP
    task = running()
    wait_until(lambda: task.xcom["status"].endswith("is finishing"), "every phase to finish")
    two_more_reads(cluster)
    cluster.abort(only_job(cluster).id, "write failed")
    assert "write failed" in str(task.wait("failed").error)


def test_slow_replies_count_towards_the_deadline(cluster, airflow, make):
    cluster.hold = True
    cluster.faults.delay(0.5, "Get")
    with pytest.raises(TimedOut):
        airflow.task(make(timeout=1, poll_interval=0.01)).run()
    # Counting only the sleeps would allow a hundred.
    assert cluster.faults.count("Get") <= 5
    assert "running" not in cluster.states()


def test_a_job_that_is_done_when_the_deadline_passes_gets_a_last_look(cluster, running, pass_deadline):
    task = running()

    def finish_and_hold_the_reply(_):
        cluster.hold = False
        wait_until(lambda: cluster.states() == ["archived"], "the job to finish")
        pass_deadline()

    cluster.faults.add(Rule("Get", before=finish_and_hold_the_reply))
    task.wait("success")
    assert cluster.faults.count("Abort") == 0


def test_an_unknown_job_is_reported_as_lost(cluster, running, short_settle):
    task = running()
    job_id, _ = cluster.jobs.popitem()
    assert str(task.wait("failed").error).startswith(f"Lost dSort job {job_id}")


def test_a_job_that_wrote_nothing_is_no_success(cluster, airflow, make):
    cluster.store.put("ais://in/empty-0.tar", tar([]))
    with pytest.raises(WorkFailed, match="wrote no shards"):
        airflow.task(make(spec=SPEC | {"input_format": {"template": "empty-{0..0}.tar"}})).run()


def test_a_mistyped_template_aborts_and_names_the_shard(cluster, airflow, make):
    with pytest.raises(WorkFailed, match=r'"ais://in/shrad-0.tar" does not exist'):
        airflow.task(make(spec=SPEC | {"input_format": {"template": "shrad-{0..3}.tar"}})).run()


def test_warnings_reach_the_result(cluster, airflow, make):
    cluster.store.put("ais://in/shard-0.tar", tar([("a.img", b"1"), ("a.img", b"2")]))
    result = airflow.task(make(spec=SPEC | {"Config": {"duplicated_records": "warn"}})).run()
    assert result["warnings"] == ['record "a.img" is duplicated']


@pytest.mark.parametrize(("timeout", "interval"), [(1, 1), (300, 2), (1800, 10), (86400, 30), (None, 30)])
def test_the_poll_interval_suits_the_timeout(timeout, interval):
    assert DsortOperator(task_id="t", spec=SPEC).default_poll_interval(timeout) == interval


@pytest.fixture
def lines():
    lines, handler, level = [], logging.Handler(), task_log.level
    handler.emit = lambda record: lines.append(record.getMessage())
    task_log.addHandler(handler)
    task_log.setLevel(logging.INFO)
    yield lines
    task_log.setLevel(level)
    task_log.removeHandler(handler)


@pytest.mark.parametrize("verbose", [True, False])
def test_progress_is_logged_once_for_each_phase_unless_turned_off(cluster, running, lines, verbose):
    task = running(verbose=verbose)
    for stage in Stage:
        cluster.hold_at = stage
        wait_until(lambda stage=stage: only_job(cluster).stage is stage, "the next stage")
        two_more_reads(cluster)
    cluster.hold = False
    task.wait("success")
    said = [line.removeprefix(f"dSort job {only_job(cluster).id} ") for line in lines]
    phases = ["is extracting (phase 1 of 3)", "is sorting (phase 2 of 3)", "is writing (phase 3 of 3)", "is finishing"]
    assert [line for line in said if line.startswith("is ")] == (phases if verbose else ["is running"])
    assert [said.count(line) for line in ("read 4 of 4 shards", "wrote 0 of 3 shards")] == [verbose, verbose]
    assert cluster.token not in json.dumps([lines, task.xcom, task.store])

"""The contract, on the slurmrestd stand-in. The crash sweep and the real Slurm's tests cover the rest."""

import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.registry.conformance import Verification
from mlfleet.janitor import JanitorOperator
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm import CancelSlurmJobOperator, SlurmJobOperator, SlurmJobSensor
from mlfleet.slurm.jobs.conformance import SlurmSuite
from tests.slurm.jobs.test_status import STOCKOUT


def job(**arguments):
    usual = {"task_id": "job", "script": "#!/bin/sh\ntrue", "poll_interval": 0.02}
    return lambda: SlurmJobOperator(**usual | arguments)


def running(slurm, count=1):
    wait_until(lambda: len(slurm.batch.starts) >= count, "the job to start")
    return slurm.cluster.jobs[slurm.batch.starts[count - 1]]


def finish(slurm, running_job, *ending, forget=False):
    with slurm.lock:
        slurm.batch.finish(running_job, *ending)
        running_job.forgotten = forget


def says(task, words):
    wait_until(lambda: words in task.xcom.get("status", ""), words)
    return task


def states(slurm):
    return [each.state for each in slurm.batch.jobs]


def outcome(task):
    return task.xcom["outcome"]["kind"], task.xcom["outcome"]["details"]["cause"]


def verified():
    run_sync(SlurmSuite().run(run := Verification(lambda check: None, patience=60)))
    return run.checks


def test_a_site_that_releases_what_was_submitted_held_does_not_conform(slurm, airflow):
    slurm.batch.slots = 0
    slurm.faults.add(Rule("SubmitJob", after=lambda _: slurm.batch.release(slurm.batch.jobs[0])))
    assert "A job that is submitted held stays held" in [check.statement for check in verified() if not check.holds]


def test_the_stand_in_really_runs_a_script(connect, airflow):
    with Slurmrestd(run_scripts=True) as slurm:
        connect(slurm.connections())
        result = airflow.task(job(script="#!/bin/sh\necho $WORD $SLURM_JOB_ID", environment={"WORD": "hi"})).run()
        with open(result["output"]) as output:
            assert output.read() == "hi 1\n"


def test_a_submission_that_lands_late_makes_a_twin_that_never_runs(slurm, airflow, deferrable):
    def land_the_first(call):
        slurm.batch.submit(slurm.batch.jobs[0].request, "slurm")

    slurm.faults.inject(Fault.DROP, "SubmitJob")
    slurm.faults.add(Rule("SubmitJob", after=land_the_first))
    task = airflow.task(job(deferrable=deferrable)).start()
    finish(slurm, running(slurm))
    assert task.wait("success").result["job_id"] == 1
    assert (states(slurm), slurm.batch.starts) == (["COMPLETED", "CANCELLED"], [1])


def test_a_clear_adopts_the_same_request_and_replaces_another(slurm, airflow, deferrable):
    task = says(airflow.task(job(deferrable=deferrable)).start(), "is running")
    says(task.clear(job(deferrable=deferrable, options={"job-name": "renamed"})), "is running")
    assert states(slurm) == ["RUNNING"]
    task.clear(job(deferrable=deferrable, environment={"RATE": 0.1}))
    finish(slurm, running(slurm, 2))
    task.wait("success").clear()
    finish(slurm, running(slurm, 3))
    assert task.wait("success").result["job_id"] == 3
    assert states(slurm) == ["CANCELLED", "COMPLETED", "COMPLETED"]


def test_a_retry_replaces_a_failed_job_that_slurm_has_forgotten_since(slurm, airflow, deferrable):
    task = airflow.task(job(retries=1, deferrable=deferrable)).start()
    finish(slurm, first := running(slurm), "NODE_FAIL")
    assert outcome(task.wait("up_for_retry")) == ("work_failed", "node")
    first.forgotten = True
    task.start()
    finish(slurm, running(slurm, 2))
    assert task.wait("success").result["job_id"] == 2


def test_an_unknown_ending_is_run_again_only_by_a_clear(slurm, airflow):
    task = says(airflow.task(job(retries=3)).start(), "is running")
    task.crash()
    finish(slurm, running(slurm), forget=True)
    assert outcome(task.start().wait("failed")) == ("work_failed", "unknown")
    assert slurm.batch.starts == [1]
    task.clear()
    finish(slurm, running(slurm, 2))
    task.wait("success")


def test_a_job_that_reuses_our_id_is_neither_believed_nor_cancelled(slurm, airflow):
    task = says(airflow.task(job()).start(), "is running")
    running(slurm).request = {"name": "theirs", "comment": ""}
    assert outcome(task.wait("failed")) == ("work_failed", "unknown")
    assert states(slurm) == ["RUNNING"]


@pytest.mark.parametrize(("last", "state"), [(("COMPLETED",), "success"), (("FAILED", 1), "failed")])
def test_an_arrays_elements_count_after_slurm_has_forgotten_them(slurm, airflow, last, state):
    task = airflow.task(job(options={"array": "0-2"})).start()
    first, second, third = (running(slurm, number) for number in (1, 2, 3))
    finish(slurm, second, *last)
    says(task, f"1 {last[0].lower()}")
    second.forgotten = True
    for element in (first, third):
        finish(slurm, element)
    task.wait(state)


def test_an_element_that_vanished_unseen_is_no_success(slurm, airflow):
    task = airflow.task(job(options={"array": "0-1"})).start()
    finish(slurm, running(slurm, 2), forget=True)
    finish(slurm, running(slurm, 1))
    assert task.wait("failed").xcom["outcome"]["details"]["elements"] == {"COMPLETED": 1, "UNKNOWN": 1}


def their_array(slurm, indices):
    with slurm.lock:
        slurm.batch.submit({"script": "#!/bin/sh", "environment": ["A=1"], "name": "theirs", "array": indices}, "slurm")
        slurm.batch.tick()
    return sorted(slurm.batch.jobs, key=lambda element: element.index)


@pytest.mark.parametrize(
    ("indices", "minutes", "first_forgotten", "state"),
    [("0-1", 6, True, "failed"), ("0-1", 6, False, "success"), ("1-2", 0, False, "success")],
)
def test_a_late_sensor_doubts_an_array_that_may_have_lost_elements(
    slurm, airflow, clock, indices, minutes, first_forgotten, state
):
    first, second = their_array(slurm, indices)
    finish(slurm, first, *(("FAILED", 1) if first_forgotten else ()), forget=first_forgotten)
    clock.advance(minutes=minutes)
    arguments = {"job_id": min(slurm.cluster.jobs), "poke_interval": 0.02}
    sensor = says(airflow.task(lambda: SlurmJobSensor(task_id="wait", **arguments)).start(), "is running")
    clock.advance(minutes=6)
    finish(slurm, second)
    assert sensor.wait(timeout=15).state == state


def test_a_sensor_misses_an_element_that_was_forgotten_between_its_looks(slurm, airflow):
    first, second = their_array(slurm, "0-1")
    arguments = {"job_id": min(slurm.cluster.jobs), "poke_interval": 0.02}
    sensor = says(airflow.task(lambda: SlurmJobSensor(task_id="wait", **arguments)).start(), "is running")
    finish(slurm, first, "FAILED", 1, forget=True)
    finish(slurm, second)
    assert outcome(sensor.wait("failed")) == ("work_failed", "unknown")


def test_a_queue_that_never_moves_is_no_capacity_with_googles_cause(slurm, airflow, deferrable):
    slurm.batch.slots = 0
    slurm.faults.add(Rule("SubmitJob", after=lambda _: setattr(slurm.batch.jobs[0], "admin_comment", STOCKOUT)))
    task = airflow.task(job(queue_timeout=0.1, retries=1, deferrable=deferrable)).start().wait("up_for_retry")
    assert (outcome(task), states(slurm)) == (("no_capacity", "capacity"), ["CANCELLED"])
    assert "pending (Resources); ZONE_RESOURCE_POOL_EXHAUSTED" in str(task.error)


def test_a_job_that_ran_after_a_stockout_and_then_overran_is_not_short_of_capacity(slurm, airflow, clock):
    slurm.faults.add(Rule("SubmitJob", after=lambda _: setattr(slurm.batch.jobs[0], "admin_comment", STOCKOUT)))
    task = says(airflow.task(job(timeout=600)).start(), "is running")
    clock.advance(minutes=11)
    assert outcome(task.wait("failed")) == ("timed_out", "timeout")


def test_a_request_that_never_fits_fails_though_its_release_was_answered_with_an_error(slurm, airflow, clock):
    task = says(
        airflow.task(job(options={"nodes": 5}, retries=3, wait_for_completion=False)).start(), "PartitionConfig"
    )
    clock.advance(minutes=11)
    assert (outcome(task.wait("failed")), states(slurm)) == (("work_failed", "request"), ["CANCELLED"])


@pytest.mark.parametrize(("cancels", "left"), [(False, "RUNNING"), (True, "CANCELLED")])
def test_a_sensor_touches_the_job_only_if_told_to(slurm, airflow, cancels, left):
    started = airflow.task(job(wait_for_completion=False)).run()
    arguments = {"job_id": started, "timeout": 0.1, "poke_interval": 0.02, "cancel_on_timeout": cancels}
    sensor = airflow.task(lambda: SlurmJobSensor(task_id="wait", **arguments)).start().wait("failed")
    assert (sensor.xcom["outcome"]["kind"], states(slurm)) == ("timed_out", [left])


def test_an_unknown_id_fails_a_sensor_and_leaves_nothing_to_cancel(slurm, airflow):
    assert airflow.task(lambda: CancelSlurmJobOperator(task_id="end", job_id=9)).run()["state"] == "UNKNOWN"
    assert outcome(airflow.task(lambda: SlurmJobSensor(task_id="wait", job_id=9)).start().wait())[1] == "unknown"
    wrong = airflow.task(lambda: CancelSlurmJobOperator(task_id="end", job_id="--user=root")).start().wait("failed")
    assert "is not a Slurm job's id" in str(wrong.error)


def test_waiting_tasks_share_one_listing(slurm, airflow):
    slurm.batch.slots = 0
    for task in [airflow.task(job(deferrable=True, poll_interval=0.3)).start() for _ in range(8)]:
        task.wait("deferred")

    def a_quiet_round():
        return [call.operation for call in slurm.faults.calls[-3:]] == ["GetJobs"] * 3

    wait_until(a_quiet_round, "three polls with no read by id")


def test_the_janitor_cancels_only_what_its_deployment_abandoned(slurm, airflow):
    abandoned, _ = (says(airflow.task(job()).start(), "is running") for _ in range(2))
    abandoned.crash()
    abandoned.state = "failed"
    slurm.batch.submit({"script": "#!/bin/sh", "environment": ["A=1"], "name": "theirs"}, "slurm")
    airflow.task(lambda: JanitorOperator(task_id="sweep", places={"slurm": [{}]}, grace=0, poll_interval=0.02)).run()
    assert states(slurm) == ["CANCELLED", "RUNNING", "RUNNING"]

"""The sensor and the abort operator."""

import math

import pytest
from airflow.sdk.exceptions import AirflowSensorTimeout

from mlfleet.dsort import AbortDsortOperator, DsortSensor
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from tests.dsort.shards import start


@pytest.fixture
def job_id(cluster):
    cluster.hold = True
    return start(cluster)


@pytest.mark.parametrize("style", [{"mode": "poke"}, {"mode": "reschedule"}, {"deferrable": True}], ids=str)
class TestSensor:
    @pytest.fixture
    def sense(self, job_id, airflow, style):
        defaults = {"task_id": "sense", "job_id": job_id, "poke_interval": 0.03, **style}
        return lambda **options: airflow.task(lambda: DsortSensor(**defaults | options)).start()

    def test_it_waits_for_success(self, cluster, job_id, sense):
        task = sense(job_id={"job_id": job_id})
        wait_until(lambda: cluster.faults.count("Get") > 2, "a few looks")
        cluster.hold = False
        result = task.wait("success").result
        assert (result["job_id"], result["output_shards"], result["output_bucket"]) == (job_id, 3, "ais://out/")

    def test_an_aborted_job_fails_it(self, cluster, job_id, sense):
        cluster.abort(job_id, "rebalance")
        assert "was aborted: rebalance" in str(sense().wait("failed").error)

    def test_a_job_that_skipped_shards_fails_it(self, cluster, sense):
        cluster.hold = False
        partial = start(cluster, input_format={"template": "shard-{0..9}.tar"})
        assert "read 4 of 10" in str(sense(job_id=partial).wait("failed").error)

    def test_an_unknown_job_fails_it(self, sense, short_settle):
        assert "knows no dSort job srt-typo" in str(sense(job_id="srt-typo").wait("failed").error)

    @pytest.mark.parametrize(("abort", "state"), [("False", "running"), (True, "aborted")])
    def test_a_timeout_aborts_only_if_told_to(self, cluster, sense, abort, state):
        assert isinstance(sense(timeout=0.2, abort_on_timeout=abort).wait("failed").error, AirflowSensorTimeout)
        assert cluster.states() == [state]

    def test_a_mark_leaves_the_job_alone(self, cluster, sense):
        task = sense(abort_on_timeout=True)
        wait_until(lambda: cluster.faults.count("Get") > 2, "a few looks")
        task.mark("failed")
        assert cluster.states() == ["running"]


def test_a_sensor_that_cannot_read_still_aborts_at_its_timeout(cluster, job_id, airflow):
    cluster.faults.inject(Fault.ERROR, "Get", times=math.inf)
    options = {"job_id": job_id, "poke_interval": 0.03, "timeout": 0.1, "abort_on_timeout": True}
    airflow.task(lambda: DsortSensor(task_id="sense", **options)).start().wait("failed")
    assert cluster.states() == ["aborted"]


class TestAbort:
    @pytest.fixture
    def abort(self, job_id, airflow, deferrable):
        defaults = {"task_id": "abort", "job_id": job_id, "poll_interval": 0.03, "deferrable": deferrable}
        return lambda **options: airflow.task(lambda: AbortDsortOperator(**defaults | options)).start()

    @pytest.mark.parametrize("fault", [None, Fault.LOSE_REPLY, Fault.ERROR])
    def test_it_aborts_the_job_it_is_told_to_and_no_other(self, cluster, job_id, abort, fault):
        start(cluster)
        cluster.faults.inject(fault, "Abort")
        assert abort().wait("success").result == {"job_id": job_id, "status": "aborted"}
        assert cluster.states() == ["aborted", "running"]

    def test_a_job_that_has_ended_is_left_as_it_is(self, cluster, abort):
        cluster.hold = False
        wait_until(lambda: cluster.states() == ["archived"], "the job to end")
        assert abort().wait("success").result["status"] == "succeeded"

    def test_it_reaches_a_job_that_hangs_on_a_target_that_is_away(self, cluster, abort):
        cluster.down.add(cluster.targets[0])
        task = abort()
        wait_until(lambda: cluster.states() == ["aborted"], "the abort")
        cluster.down.clear()
        task.wait("success")

    def test_an_unknown_id_is_a_failure(self, abort, short_settle):
        assert "knows no dSort job" in str(abort(job_id="srt-typo").wait("failed").error)


@pytest.mark.parametrize("kind", [DsortSensor, AbortDsortOperator])
@pytest.mark.parametrize("wrong", ["", "None", None, "srt-1&x=y", {}, 7])
def test_what_is_no_id_is_never_sent(cluster, airflow, kind, wrong):
    task = airflow.task(lambda: kind(task_id="t", job_id=wrong, retries=2)).start().wait("failed")
    assert str(task.error).startswith("job_id: ")
    assert cluster.faults.count() == 0

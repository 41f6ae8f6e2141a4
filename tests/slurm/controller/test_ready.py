from functools import partial

import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout

from mlfleet.core.errors import WorkFailed
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm.ready import NodesReadySensor


def sensor(nodes="lab-cpu-[0-1]", **options):
    return partial(NodesReadySensor, task_id="ready", nodes=nodes, **{"poke_interval": 0.02} | options)


def waits_for(task, nodes):
    wait_until(lambda: task.xcom.get("status") == f"Waiting for {nodes}", f"the sensor to wait for {nodes}")


def test_it_waits_for_the_last_node_through_an_outage(slurmrestd, airflow, deferrable):
    slurmrestd.cluster.submit("lab-cpu-[0-1]")
    task = airflow.task(sensor(["lab-cpu-1", "lab-cpu-0"], deferrable=deferrable)).start()
    waits_for(task, "lab-cpu-[0-1]")
    slurmrestd.faults.inject(Fault.ERROR, "GetNodes")
    slurmrestd.cluster.register("lab-cpu-0")
    waits_for(task, "lab-cpu-1")
    slurmrestd.cluster.register("lab-cpu-1")
    assert (task.wait("success").result, slurmrestd.faults.count("UpdateNodes")) == ({"ready": "lab-cpu-[0-1]"}, 0)


@pytest.mark.parametrize("state", ["DOWN+CLOUD+POWERING_UP", "IDLE+CLOUD+DRAIN", "IDLE+CLOUD+POWERED_DOWN"])
def test_it_fails_with_slurms_reason_even_if_it_missed_the_down(slurmrestd, airflow, state):
    slurmrestd.cluster.power_up("lab-cpu-[0-1]")
    task = airflow.task(sensor()).start()
    waits_for(task, "lab-cpu-[0-1]")
    slurmrestd.cluster.set_state("lab-cpu-1", state, "stockout")
    assert isinstance(task.wait("failed").error, WorkFailed)
    assert "lab-cpu-1 (" in str(task.error)
    assert "stockout" in str(task.error)


def test_an_old_reason_is_no_failure_and_the_timeout_names_the_nodes(slurmrestd, airflow):
    slurmrestd.cluster.set_state("lab-cpu-0", "IDLE+CLOUD+POWERED_DOWN", "stockout")
    slurmrestd.cluster.nodes["lab-cpu-0"].reason_at -= 3600
    with pytest.raises(AirflowSensorTimeout, match=r"lab-cpu-0 \(IDLE\+CLOUD\+POWERED_DOWN"):
        airflow.task(sensor("lab-cpu-0", timeout=0.1)).run()


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [("lab-cpu-[3-5]", r"does not list lab-cpu-\[4-5\]"), ("lab[", "Bad hostlist"), (None, "is text")],
)
def test_wrong_nodes_are_refused_without_a_retry(slurmrestd, airflow, nodes, cause):
    with pytest.raises(AirflowFailException, match=cause):
        airflow.task(sensor(nodes)).run()


def test_deferred_sensors_share_their_listings(slurmrestd, airflow):
    tasks = [airflow.task(sensor(deferrable=True, poke_interval=0.2)).start() for _ in range(12)]
    for task in tasks:
        task.wait("deferred")
    slurmrestd.faults.delay(0.05)
    before = slurmrestd.faults.count("GetNodes")
    slurmrestd.cluster.set_state("lab-cpu-[0-1]", "IDLE+CLOUD")
    for task in tasks:
        task.wait("success")
    assert slurmrestd.faults.count("GetNodes") - before < len(tasks)

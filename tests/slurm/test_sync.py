import logging
import math
from datetime import datetime, timedelta

import pytest

from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Terms
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.simulator import IDENTITY
from mlfleet.slurm import controller, inventory
from mlfleet.slurm.claims import node_claims
from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.cooldown import CoolDown
from mlfleet.slurm.google import DEFAULT_CONN_ID, GoogleHook
from mlfleet.slurm.machines import read_machines
from tests.slurm.sync_lab import GOING, HOUR, OFF, REGION, UP, ZONE, ago, simulated_lab

SPOT = {"scheduling": {"provisioningModel": "SPOT"}}
LIST_VMS = "compute.instances.aggregatedList"


@pytest.fixture
def lab(connect):
    with simulated_lab(connect) as lab:
        yield lab


def changes(result):
    return sorted((each["action"], each["names"]) for each in result["changes"])


def claim(lab, nodes, state="deferred"):
    """Stand for a resume task that has claimed nodes."""
    task = lab.sync()
    task.state = state
    owner = Owner(deployment="tests", installation=IDENTITY, dag_id="dag", task_id="task", run_id=task.ti.run_id)
    lab.airflow.in_triggerer(node_claims("lab").claim(Terms(owner=owner, started_at=ago(0)), nodes))


def make_a_mess(lab):
    lab.cluster["nodeset"]["cpu"]["node_count_static"] = 1
    lab.cluster["nodeset"]["cpu"]["node_count_dynamic_max"] = 11
    lab.vms("lab-cpu-1", OFF)
    lab.vms("lab-cpu-2", OFF, status="TERMINATED")
    lab.vms("lab-cpu-3", OFF, age=30)
    lab.vms("lab-cpu-4", UP, status="TERMINATED", **SPOT)
    lab.slurm.set_state("lab-cpu-5", UP)
    lab.slurm.set_state("lab-cpu-6", "DOWN+CLOUD+POWERED_DOWN", "ResumeTimeout reached")
    lab.tpu("lab-kept-0", OFF)
    lab.tpu("lab-pod-[0-1]", OFF)
    return [
        ("delete", "lab-cpu-[1-2]"),
        ("delete", "lab-pod-0"),
        ("down", "lab-cpu-4"),
        ("down", "lab-cpu-5"),
        ("power_up", "lab-cpu-0"),
        ("resume", "lab-cpu-6"),
        ("start", "lab-cpu-4"),
        ("stop", "lab-kept-0"),
    ]


def test_one_pass_mends_a_mess(lab, deferrable):
    lab.deferrable, lab.gce.delay = deferrable, 0.1
    expected = make_a_mess(lab)
    result = lab.sync().run()
    assert (changes(result), result["unfinished"]) == (expected, "")
    assert {name: vm["status"] for name, vm in lab.gce.vms().items()} == {
        "lab-cpu-3": "RUNNING",
        "lab-cpu-4": "RUNNING",
    }
    assert {name: tpu["state"] for name, tpu in lab.gce.tpus().items()} == {"lab-kept-0": "STOPPED"}
    assert lab.slurm.nodes["lab-cpu-5"].reason == "mlfleet: there is no machine behind it"


def test_a_dry_run_returns_the_same_plan_and_changes_nothing(lab, caplog):
    caplog.set_level(logging.INFO)
    expected, task = make_a_mess(lab), lab.sync(dry_run="True")
    assert changes(task.run()) == expected
    assert "would delete vm lab-cpu-[1-2]" in task.xcom["status"]
    assert "delete vm lab-cpu-[1-2] its node is powered down" in [" ".join(line.split()) for line in caplog.messages]
    assert lab.writes() == []


def test_a_node_whose_vm_vanished_comes_back_and_then_nothing_more_happens(lab):
    lab.slurm.set_state("lab-cpu-0", UP)
    job = lab.slurm.submit("lab-cpu-0")
    passes = []
    for _ in range(4):
        passes.append([action for action, _ in changes(lab.sync().run())])
        lab.slurm.advance(0)
    assert passes == [["down"], ["power_down"], ["resume"], []]
    assert lab.state("lab-cpu-0") == {"IDLE", "POWERED_DOWN"}
    assert lab.slurm.jobs[job].admin_comment == "mlfleet: lab-cpu-0: there is no machine behind it"


@pytest.mark.parametrize("trouble", ["zone", "second page", "slurm", "airflow"])
def test_nothing_is_changed_on_a_partial_view(lab, trouble):
    make_a_mess(lab)
    if trouble == "zone":
        lab.gce.unreachable.add("us-central1-b")
    elif trouble == "second page":
        for index in range(500):
            lab.gce.add_vm(f"lab-other-{index}", ZONE)
        lab.gce.faults.add(
            Rule(LIST_VMS, before=lambda _: lab.gce.faults.inject(Fault.ERROR, LIST_VMS, times=math.inf))
        )
    elif trouble == "slurm":
        lab.slurmrestd.controller_up = False
    else:
        claim(lab, ["lab-cpu-9"])
        lab.airflow.unreachable = True
    task = lab.sync().start()
    # A pass that went through would read the nodes twice and then end.
    wait_until(lambda: lab.slurmrestd.faults.count("GetNodes") > 2 or task.state != "running", "a third read", 60)
    assert (task.state, lab.writes()) == ("running", [])


def test_the_pass_is_refused_if_slurm_does_not_know_a_configured_node(lab):
    make_a_mess(lab)
    del lab.slurm.nodes["lab-flex-3"]
    outcome = lab.sync().start().wait("failed").xcom["outcome"]
    assert (outcome["kind"], "lab-flex-3" in outcome["message"], lab.writes()) == ("wrong_request", True, [])


def test_machines_that_are_not_ours_are_reported_and_their_nodes_left_up(lab):
    lab.gce.add_vm("lab-cpu-99", ZONE, age=HOUR)
    lab.gce.add_vm("lab-controller", ZONE, labels={"slurm_cluster_name": "lab", "slurm_instance_role": "controller"})
    lab.vms("lab-cpu-0", UP, labels={})
    lab.vms("lab-cpu-1", OFF, labels={})
    assert (lab.sync().run()["unknown"], lab.writes()) == ("lab-cpu-[0,99]", [])


@pytest.mark.parametrize(("before", "after"), [("IDLE+CLOUD+POWERING_UP", UP), (UP, GOING)])
def test_a_node_that_changes_during_the_listing_waits_for_the_next_pass(lab, before, after):
    lab.slurm.set_state("lab-cpu-0", before)
    lab.gce.faults.add(Rule(LIST_VMS, after=lambda _: lab.slurm.set_state("lab-cpu-0", after)))
    assert (changes(lab.sync().run()), lab.writes()) == ([], [])


def test_a_lost_resume_is_returned_with_its_jobs_and_a_live_one_is_left_alone(lab):
    job = lab.slurm.submit("lab-cpu-[0-3]", partition="train")
    claim(lab, ["lab-cpu-0"])
    claim(lab, ["lab-cpu-1"], "failed")
    lab.gce.add_vm("lab-cpu-3", ZONE)
    result = lab.sync(grace=0.1).run()
    wanted = {"job_id": job, "partition": "train", "nodes_alloc": "lab-cpu-[0-3]", "nodes_resume": "lab-cpu-[1-2]"}
    assert (result["resume"], result["resume_data"]["jobs"]) == ("lab-cpu-[1-2]", [wanted])
    assert len(lab.airflow.variables) == 1


def test_a_resume_that_is_only_late_is_waited_for(lab):
    lab.deferrable = True
    lab.slurm.submit("lab-cpu-0")
    task = lab.sync().start().wait("deferred")
    claim(lab, ["lab-cpu-0"])
    assert task.wait("success").result["resume"] == ""


def test_a_preempted_vm_that_cannot_start_yet_is_tried_again_by_the_next_pass(lab):
    lab.vms("lab-cpu-0", UP, status="TERMINATED", **SPOT)
    lab.gce.capacity[ZONE] = 0
    assert list(lab.sync().run()["no_capacity"].values()) == ["lab-cpu-0"]
    lab.gce.capacity.clear()
    assert changes(lab.sync().run()) == [("start", "lab-cpu-0")]
    assert lab.gce.vms()["lab-cpu-0"]["status"] == "RUNNING"


def test_rested_nodes_and_those_of_an_opened_reservation_come_back(lab):
    for node, seconds in [("lab-cpu-0", 1), ("lab-cpu-1", -HOUR)]:
        lab.slurm.set_state(node, f"{OFF}+DRAIN", CoolDown(until=ago(seconds), cause="a stockout").reason)
    lab.airflow.variables["mlfleet.slurm.rest.lab.cpu"] = CoolDown(until=ago(-HOUR)).model_dump_json()
    lab.cluster["nodeset"]["big-gpu"]["future_reservation"] = "later"
    lab.gce.add_future_reservation(ZONE, "later", ago(-HOUR), ago(-2 * HOUR))
    assert changes(lab.sync().run()) == [("down", "lab-big-gpu-[0-11]"), ("resume", "lab-cpu-0")]
    lab.gce.add_future_reservation(ZONE, "later", ago(HOUR), ago(-HOUR))
    assert ("resume", "lab-big-gpu-[0-11]") in changes(lab.sync().run())


def test_policies_of_ended_jobs_go_even_in_a_nodeset_with_a_hyphen(lab):
    live, ended = lab.slurm.submit("lab-big-gpu-0"), lab.slurm.submit("lab-big-gpu-1")
    lab.slurm.finish(ended)
    name = "lab-slurmgcp-managed-big-gpu-{}-0".format
    for job in (0, live, ended, 77, 88):
        lab.gce.add_policy(name(job), REGION, age=HOUR)
    lab.gce.add_policy(name(99), REGION)
    lab.vms("lab-big-gpu-[0-1]", UP, resourcePolicies=[name(88)])
    assert changes(lab.sync().run()) == [("delete", f"{name(ended)},{name(77)}")]
    assert set(lab.gce.policies()) == {name(0), name(live), name(88), name(99)}


def test_leftover_groups_go_and_those_in_use_stay(lab):
    lab.group("lab-flex-orphan", "lab-flex-0", OFF)
    lab.group("lab-flex-working", "lab-flex-1", UP)
    lab.gce.flex_queued = True
    lab.group("lab-flex-empty")
    lab.group("lab-flex-new", age=0)
    lab.group("lab-flex-unrelated", cluster=None, template="cpu")
    lab.group("lab-flex-unwanted", "lab-flex-2", OFF)
    lab.group("lab-flex-waiting", "lab-flex-10", "ALLOCATED+CLOUD+POWERING_UP")
    lab.group("lab-flex-failed", "lab-flex-3", "ALLOCATED+CLOUD+POWERING_UP")
    lab.gce.fail_resize("lab-flex-failed")
    lab.sync(grace=0).run()
    assert lab.sync(grace=0).run()["resume"] == "lab-flex-3"
    assert set(lab.gce.groups()) == {"lab-flex-working", "lab-flex-new", "lab-flex-unrelated", "lab-flex-waiting"}
    assert list(lab.gce.vms()) == ["lab-flex-1"]


def test_an_empty_group_stays_while_a_resume_of_its_nodeset_is_live(lab):
    lab.group("lab-flex-empty")
    claim(lab, ["lab-flex-0"])
    assert changes(lab.sync().run()) == []


def test_a_flex_vms_end_of_life_is_reserved_from_its_creation_and_not_from_its_request(lab, monkeypatch):
    reservations, connect = {"an_administrators": None}, controller.connect

    class WithReservations:
        """slurmrestd cannot make any, so these three calls stand for scontrol's."""

        def __init__(self, rest):
            self.nodes, self.jobs, self.update_nodes = rest.nodes, rest.jobs, rest.update_nodes

        async def reservations(self):
            return set(reservations)

        async def reserve(self, name, nodes, start, duration):
            reservations[name] = (nodes, start)

        async def unreserve(self, name):
            del reservations[name]

    async def connect_with_reservations(conn_id):
        return WithReservations(await connect(conn_id))

    lab.cluster["nodeset"]["flex"]["dws_flex"]["use_job_duration"] = True
    lab.gce.flex_queued = True
    lab.group("lab-flex-a", "lab-flex-0", "IDLE+CLOUD+POWERING_UP", age=24 * HOUR)
    lab.gce.flex_queued = False
    assert changes(lab.sync().run()) == []
    monkeypatch.setattr(controller, "connect", connect_with_reservations)
    assert [changes(lab.sync().run()) for _ in range(2)] == [[("reserve", "lab-flex-0")], []]
    created = datetime.fromisoformat(lab.gce.vms()["lab-flex-0"]["creationTimestamp"])
    assert list(reservations.values()) == [None, (("lab-flex-0",), created + timedelta(hours=2))]
    lab.slurm.set_state("lab-flex-0", OFF)
    lab.sync().run()
    lab.sync().run()
    assert list(reservations) == ["an_administrators"]


def test_tpus_are_restarted_replaced_and_given_their_addresses(lab):
    lab.tpu("lab-kept-0", UP, "STOPPED")
    lab.tpu("lab-pod-[0-1]", UP, "PREEMPTED")
    booting = lab.tpu("lab-pod-[9-10]", "IDLE+CLOUD+POWERING_UP")
    lab.sync().run()
    assert {name: tpu["state"] for name, tpu in lab.gce.tpus().items()} == {"lab-kept-0": "READY", "lab-pod-9": "READY"}
    assert lab.state("lab-pod-0") == lab.state("lab-pod-1") == {"DOWN"}
    assert lab.slurm.nodes["lab-pod-10"].address == booting["networkEndpoints"][1]["ipAddress"]


def test_tpus_that_cannot_be_listed_are_not_taken_for_gone_and_hold_up_nothing_else(lab):
    lab.vms("lab-cpu-0", OFF)
    lab.tpu("lab-kept-0", UP)
    lab.gce.faults.inject(Fault.ERROR, "tpu.nodes.list", status=403, times=math.inf)
    assert "permissions" in lab.sync().start().wait("failed").xcom["outcome"]["message"]
    assert (lab.gce.vms(), lab.state("lab-kept-0")) == ({}, {"IDLE"})


@pytest.mark.parametrize("operation", ["tpu.nodes.list", "compute.instances.delete", "tpu.nodes.stop"])
def test_a_passing_error_is_outlasted(lab, operation):
    make_a_mess(lab)
    lab.gce.faults.inject(Fault.THROTTLE, operation)
    lab.sync().run()
    assert (len(lab.gce.vms()), len(lab.gce.tpus())) == (2, 1)
    assert lab.gce.tpus()["lab-kept-0"]["state"] == "STOPPED"


def test_an_update_that_slurm_refuses_fails_the_task_unless_the_node_moved_by_itself(lab):
    lab.slurm.set_state("lab-cpu-0", GOING)
    lab.slurmrestd.faults.add(Rule("UpdateNodes", before=lambda _: lab.slurm.advance(60)))
    assert lab.sync().run()["failed"] == {}
    lab.slurm.set_state("lab-cpu-0", GOING)
    lab.slurm.update = lambda *_, **__: (2028, "Invalid node state specified")
    assert "Invalid node state" in lab.sync().start().wait("failed").xcom["outcome"]["message"]


def test_thousands_of_nodes_take_one_update(lab):
    lab.cluster["nodeset"]["cpu"]["node_count_dynamic_max"] = 2000
    lab.slurm.add_nodes("lab-cpu-[0-1999]")
    lab.slurm.set_state("lab-cpu-[0-1999]", "DOWN+CLOUD+POWERED_DOWN")
    assert (changes(lab.sync().run()), lab.writes()) == ([("resume", "lab-cpu-[0-1999]")], ["UpdateNodes"])


def test_the_inventory_groups_nodes_and_machines(lab):
    lab.vms("lab-cpu-[0-1]", "ALLOCATED+CLOUD")
    lab.slurm.set_state("lab-cpu-[2,10]", "DOWN+CLOUD+POWERED_DOWN", "QUOTA_EXCEEDED")
    del lab.slurm.nodes["lab-cpu-11"]
    lab.tpu("lab-pod-[0-1]", UP)
    lab.gce.flex_queued = True
    lab.group("lab-flex-a", "lab-flex-0")
    cluster, before = Cluster.load(lab.cluster), lab.writes()
    rows = lab.airflow.in_triggerer(inventory.nodes(cluster))
    assert [(row.phase, row.nodes, row.count, row.reason) for row in rows if row.nodeset == "cpu"] == [
        ("unlisted", "lab-cpu-11", 1, ""),
        ("down", "lab-cpu-[2,10]", 2, "QUOTA_EXCEEDED"),
        ("busy", "lab-cpu-[0-1]", 2, ""),
        ("off", "lab-cpu-[3-9]", 7, ""),
    ]
    machines = lab.airflow.in_triggerer(read_machines(GoogleHook(DEFAULT_CONN_ID, cluster.project, "lab"), cluster))
    assert {(vm.name, vm.status) for vm in machines.vms} == {("lab-cpu-0", "RUNNING"), ("lab-cpu-1", "RUNNING")}
    assert [group.queued for group in machines.groups] == [{"lab-flex-0"}]
    assert [(tpu.state, tpu.nodes) for tpu in machines.tpus] == [("READY", ("lab-pod-0", "lab-pod-1"))]
    assert lab.writes() == before

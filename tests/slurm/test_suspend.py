import logging
import math

import pytest

from mlfleet.sandbox.compute import errors
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import SuspendNodesOperator
from mlfleet.slurm.suspend.removal import IN_USE, NEWER, SHARES_QUEUE, SHARES_TPU
from tests.slurm.sync_lab import GOING, HOUR, OFF, UP, ZONE, ago, simulated_lab

DELETE = "compute.instances.delete"


@pytest.fixture
def lab(connect):
    with simulated_lab(connect) as lab:
        yield lab


def failure(task):
    task.start().wait()
    assert task.state in ("failed", "up_for_retry")
    return task.xcom["outcome"]


def test_every_kind_of_machine_goes_and_is_gone_when_the_task_ends(lab, deferrable):
    lab.deferrable, lab.gce.delay = deferrable, 0.05
    lab.vms("lab-cpu-[0-1]", GOING)
    lab.vms("lab-cpu-2", "DOWN+CLOUD+POWERED_DOWN", status="TERMINATED")
    lab.vms("lab-cpu-10", GOING)
    lab.tpu("lab-kept-0", GOING)
    lab.tpu("lab-pod-[0-1]", GOING)
    result = lab.suspend("lab-cpu-[0-3],lab-kept-0,lab-pod-[0-1]").run()
    assert (result["deleted"], result["stopped"]) == ("lab-cpu-[0-2],lab-pod-[0-1]", "lab-kept-0")
    assert list(lab.gce.vms()) == ["lab-cpu-10"]
    assert {name: tpu["state"] for name, tpu in lab.gce.tpus().items()} == {"lab-kept-0": "STOPPED"}


def test_what_is_not_ours_is_reported_or_passed_over_and_never_touched(lab):
    lab.vms("lab-cpu-0", GOING, labels={"slurm_cluster_name": "other"})
    lab.tpu("lab-kept-0", GOING, labels={})
    lab.gce.add_vm("lab-cpu-99", ZONE, age=HOUR)
    lab.gce.flex_queued = True
    lab.group("lab-flex-theirs", "lab-flex-0", cluster="lab-flex")
    before = lab.writes()
    result = failure(lab.suspend("lab-cpu-[0,99],lab-kept-0,lab-flex-0"))["details"]
    assert (result["unknown"], result["deleted"], lab.writes()) == ("lab-cpu-99", "", before)


@pytest.mark.parametrize(
    ("arguments", "left"), [({}, []), ({"requested_at": None}, ["lab-cpu-0"]), ({"dry_run": True}, ["lab-cpu-0"])]
)
def test_unknown_nodes_fail_the_task_and_only_slurms_own_request_is_still_served(lab, arguments, left):
    lab.vms("lab-cpu-0", GOING)
    outcome = failure(lab.suspend("lab-cpu-[0,40-41],lab-cpuu-4", **arguments))
    assert outcome["message"].startswith("nodes: the cluster has no lab-cpu-[40-41],lab-cpuu-4; its nodes are")
    assert (outcome["kind"], list(lab.gce.vms())) == ("wrong_request", left)


@pytest.mark.parametrize(
    ("settings", "named"), [({}, "lab-cpu-mig"), ({"provisioning_engine": "MIG"}, "provisioning_engine")]
)
def test_a_member_of_someone_elses_group_is_refused_by_name(lab, settings, named):
    lab.cluster["nodeset"]["cpu"] |= settings
    lab.group("lab-cpu-mig", "lab-cpu-0", OFF, cluster=None, template="cpu")
    before = lab.writes()
    assert named in failure(lab.suspend("lab-cpu-0"))["message"]
    lab.sync().run()
    assert lab.writes() == before


def test_flex_vms_go_although_their_template_has_no_label_or_has_been_replaced(lab):
    lab.gce.add_template("bare", labels=None)
    lab.group("lab-flex-ours", "lab-flex-0", template="bare")
    lab.group("lab-flex-toolkit", "lab-flex-1", cluster=None, template="cpu")
    assert lab.suspend("lab-flex-[0-1]").run()["deleted"] == "lab-flex-[0-1]"
    assert (lab.gce.vms(), lab.gce.groups()) == ({}, {})


def test_a_dry_run_returns_the_plan_and_changes_nothing(lab, caplog):
    caplog.set_level(logging.INFO)
    lab.vms("lab-cpu-0", GOING)
    lab.vms("lab-cpu-1", UP)
    lab.tpu("lab-kept-0", OFF)
    result = lab.suspend("lab-cpu-[0-1],lab-kept-0", dry_run="True", requested_at="None").run()
    assert (result["deleted"], result["stopped"], result["dry_run"]) == ("lab-cpu-[0-1]", "lab-kept-0", True)
    assert "Dry run: would delete lab-cpu-[0-1]; would stop lab-kept-0" in caplog.messages
    assert "stop tpu lab-kept-0 its node is powered down" in [" ".join(line.split()) for line in caplog.messages]
    assert lab.writes() == []


@pytest.mark.parametrize(
    ("state", "age", "reason"),
    [
        ("ALLOCATED+CLOUD+POWERING_UP", 0, IN_USE),
        ("ALLOCATED+CLOUD+POWERED_DOWN", HOUR, IN_USE),
        (UP, HOUR, IN_USE),
        (GOING, 0, NEWER),
    ],
)
def test_a_late_suspend_keeps_the_machine_of_a_newer_resume(lab, state, age, reason):
    lab.vms("lab-cpu-0", state, age=age)
    assert lab.suspend("lab-cpu-0", requested_at=ago(60)).run()["kept"] == {reason: "lab-cpu-0"}
    assert lab.writes() == []


def test_a_delete_that_is_slow_on_its_way_cannot_hit_the_next_vm(lab):
    lab.vms("lab-cpu-0", GOING)

    def replace_the_vm(_):
        with lab.gce.lock:
            lab.gce.remove(lab.gce.vms()["lab-cpu-0"])
        lab.vms("lab-cpu-0", "ALLOCATED+CLOUD+POWERING_UP", age=0)

    lab.gce.faults.add(Rule(DELETE, before=replace_the_vm))
    lab.suspend("lab-cpu-0").run()
    assert (lab.gce.faults.count(DELETE), lab.gce.vms()["lab-cpu-0"]["status"]) == (1, "RUNNING")


def test_a_users_own_request_powers_idle_nodes_down_first_and_spares_busy_ones(lab):
    lab.vms("lab-cpu-[0-1]", UP)
    lab.slurm.submit("lab-cpu-1")
    task = lab.suspend("lab-cpu-[0-1]", requested_at=None).start()
    wait_until(lambda: "POWER_DOWN" in lab.state("lab-cpu-0"), "the power-down", 30)
    assert lab.gce.faults.count(DELETE) == 0
    lab.slurm.advance(0)
    assert task.wait("success").result["kept"] == {IN_USE: "lab-cpu-1"}
    assert list(lab.gce.vms()) == ["lab-cpu-1"]


def test_the_retry_of_a_users_request_spares_a_machine_made_since(lab):
    lab.vms("lab-cpu-0", GOING)
    task = lab.suspend("lab-cpu-[0-1]", requested_at=None, retries=1)
    lab.gce.faults.add(Rule(DELETE, after=lambda _: task.crash()))
    task.start().wait()
    lab.vms("lab-cpu-1", UP, age=-60)
    assert task.run()["kept"] == {NEWER: "lab-cpu-1"}
    assert (list(lab.gce.vms()), lab.state("lab-cpu-1")) == (["lab-cpu-1"], {"IDLE"})


@pytest.mark.parametrize("fault", list(Fault))
def test_passing_faults_are_outlasted(lab, fault):
    lab.vms("lab-cpu-[0-2]", GOING)
    lab.tpu("lab-kept-0", GOING)
    lab.gce.faults.inject(fault, DELETE)
    lab.gce.faults.inject(fault, "tpu.nodes.stop")
    lab.suspend("lab-cpu-[0-2],lab-kept-0").run()
    assert (lab.gce.vms(), lab.gce.tpus()["lab-kept-0"]["state"]) == ({}, "STOPPED")


def test_a_partial_listing_is_neither_acted_on_nor_taken_for_no_vms(lab):
    lab.vms("lab-cpu-0", GOING)
    lab.gce.unreachable.add("us-central1-b")
    task = lab.suspend("lab-cpu-0").start()
    wait_until(lambda: lab.gce.faults.count("compute.instances.aggregatedList") > 1, "a second listing", 30)
    assert (task.state, lab.writes()) == ("running", [])
    lab.gce.unreachable.clear()
    assert task.wait("success").result["deleted"] == "lab-cpu-0"


def test_a_refused_delete_fails_the_task_after_the_others_have_gone(lab):
    lab.vms("lab-cpu-[0-2]", GOING)
    lab.gce.faults.inject(Fault.ERROR, DELETE, status=403)
    task = lab.suspend("lab-cpu-[0-2]", retries=1)
    (cause, node), *others = failure(task)["details"]["failed"].items()
    assert (cause.partition(":")[0], list(lab.gce.vms()), others) == ("PERMISSION_DENIED", [node], [])
    assert task.run()["deleted"] == node


def test_a_delete_whose_operation_fails_is_no_success(lab):
    lab.vms("lab-cpu-0", GOING)

    def spoil(_):
        with lab.gce.lock:
            lab.gce._due.clear()
            lab.gce.vms()["lab-cpu-0"]["status"] = "RUNNING"
            (operation,) = lab.gce.resources["operations"].values()
            operation.update(errors.failure([{"code": "INTERNAL_ERROR", "message": "no"}]), status="DONE")

    lab.gce.hold = True
    lab.gce.faults.add(Rule(DELETE, after=spoil))
    details = failure(lab.suspend("lab-cpu-0"))["details"]
    assert (details["failed"], details["deleted"]) == ({"INTERNAL_ERROR: no": "lab-cpu-0"}, "")


def test_a_machine_that_will_not_go_times_the_task_out(lab):
    lab.vms("lab-cpu-0", GOING)
    lab.gce.hold = True
    outcome = failure(lab.suspend("lab-cpu-0", timeout=0.3))
    assert (outcome["kind"], "lab-cpu-0" in outcome["message"]) == ("timed_out", True)


def test_a_machine_whose_node_slurm_does_not_list_stays_and_fails_the_task(lab):
    lab.vms("lab-cpu-0", GOING)
    del lab.slurm.nodes["lab-cpu-0"]
    assert "PrivateData=cloud" in failure(lab.suspend("lab-cpu-0"))["message"]
    assert lab.writes() == []


@pytest.mark.parametrize(("cluster", "name"), [("lab", "lab-flex-ours"), (None, "lab-flex-toolkit")])
def test_a_group_loses_its_members_one_by_one_and_goes_with_the_last(lab, cluster, name):
    lab.group(name, "lab-flex-[0-1]", UP, cluster=cluster)
    lab.slurm.set_state("lab-flex-0", GOING)
    assert lab.suspend("lab-flex-0").run()["deleted"] == "lab-flex-0"
    assert (list(lab.gce.vms()), lab.gce.groups()[name]["targetSize"]) == (["lab-flex-1"], 1)
    lab.slurm.set_state("lab-flex-1", GOING)
    assert lab.suspend("lab-flex-1").run()["deleted"] == "lab-flex-1"
    assert (lab.gce.vms(), lab.gce.groups(), lab.gce.faults.count(DELETE)) == ({}, {}, 0)


def test_a_queued_node_withdraws_its_own_request_and_not_another_jobs(lab):
    lab.gce.flex_queued = True
    lab.group("lab-flex-a", "lab-flex-[10-11]", "ALLOCATED+CLOUD+POWERING_UP")
    lab.group("lab-flex-b", "lab-flex-1")
    assert lab.suspend("lab-flex-1").run()["withdrawn"] == "lab-flex-1"
    assert list(lab.gce.groups()) == ["lab-flex-a"]
    assert [request["state"] for request in lab.gce.resize_requests()] == ["ACCEPTED"]


def test_a_request_stays_queued_until_slurm_has_given_up_all_its_nodes(lab):
    lab.gce.flex_queued = True
    lab.group("lab-flex-a", "lab-flex-[0-1]", "IDLE+CLOUD+POWERING_UP")
    lab.slurm.set_state("lab-flex-0", GOING)
    assert lab.suspend("lab-flex-0").run()["kept"] == {SHARES_QUEUE: "lab-flex-0"}
    lab.slurm.set_state("lab-flex-1", GOING)
    lab.suspend("lab-flex-1").run()
    assert lab.gce.groups() == {}


def test_vms_that_arrive_just_before_the_cancel_are_deleted(lab):
    lab.gce.flex_queued = True
    lab.group("lab-flex-a", "lab-flex-0")
    cancel = "compute.regionInstanceGroupManagerResizeRequests.cancel"
    lab.gce.faults.add(Rule(cancel, before=lambda _: setattr(lab.gce, "flex_queued", False)))
    assert lab.suspend("lab-flex-0", requested_at=ago(60)).run()["deleted"] == "lab-flex-0"
    assert (lab.gce.created, lab.gce.vms(), lab.gce.groups()) == (["lab-flex-0"], {}, {})


def test_a_tpu_of_several_vms_goes_with_its_last_node_whichever_that_is(lab):
    lab.tpu("lab-pod-[9-10]", UP)
    lab.slurm.set_state("lab-pod-9", GOING)
    assert lab.suspend("lab-pod-9").run()["kept"] == {SHARES_TPU: "lab-pod-9"}
    lab.slurm.set_state("lab-pod-10", GOING)
    lab.suspend("lab-pod-10").run()
    assert lab.gce.tpus() == {}


def test_a_preserved_tpu_is_deleted_if_it_is_preempted_or_will_not_stop(lab):
    lab.tpu("lab-kept-0", GOING, "PREEMPTED")
    lab.tpu("lab-kept-1", GOING)
    lab.gce.faults.inject(Fault.ERROR, "tpu.nodes.stop", status=400, times=math.inf)
    assert lab.suspend("lab-kept-[0-1]").run()["deleted"] == "lab-kept-[0-1]"
    assert lab.gce.tpus() == {}


def test_a_preserved_tpu_is_not_deleted_for_want_of_a_permission_to_stop_it(lab):
    lab.tpu("lab-kept-0", GOING)
    lab.gce.faults.inject(Fault.ERROR, "tpu.nodes.stop", status=403)
    assert "PERMISSION_DENIED" in str(lab.suspend("lab-kept-0").start().wait().error)
    assert lab.gce.tpus()["lab-kept-0"]["state"] == "READY"


def test_a_preserved_tpu_that_someone_else_just_stopped_is_not_deleted(lab):
    tpu = lab.tpu("lab-kept-0", GOING)
    lab.gce.faults.add(Rule("tpu.nodes.stop", before=lambda _: tpu.update(state="STOPPED")))
    lab.suspend("lab-kept-0").run()
    assert list(lab.gce.tpus()) == ["lab-kept-0"]


@pytest.mark.parametrize("status", [403, 503])
def test_trouble_with_tpus_does_not_keep_vms_running(lab, status):
    lab.vms("lab-cpu-0", GOING)
    lab.tpu("lab-kept-0", GOING)
    lab.gce.faults.inject(Fault.ERROR, "tpu.nodes.list", status=status, times=math.inf)
    task = lab.suspend("lab-cpu-0,lab-kept-0").start()
    wait_until(lambda: not lab.gce.vms(), "the VM to go", 30)
    if status == 403:
        assert list(task.wait("failed").xcom["outcome"]["details"]["failed"].values()) == ["lab-kept-0"]
    else:
        lab.gce.faults.clear()
        assert task.wait("success").result["stopped"] == "lab-kept-0"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"nodes": "lab-cpu-[3-1]"}, "runs backwards"),
        ({"nodes": ""}, "nodes: give a hostlist"),
        ({"nodes": []}, "nodes: give a hostlist"),
        ({"requested_at": "noon"}, "requested_at"),
        ({"dry_run": "maybe"}, "dry_run"),
        ({"cluster": "no/such.yaml"}, "such.yaml"),
    ],
)
def test_bad_input_is_refused_before_any_call(lab, arguments, complaint):
    outcome = failure(lab.suspend(**{"nodes": "lab-cpu-0"} | arguments))
    assert (outcome["kind"], complaint in outcome["message"], lab.gce.faults.count()) == ("wrong_request", True, 0)


def test_it_can_be_mapped():
    from airflow.sdk import DAG

    with DAG("mapped") as dag:
        SuspendNodesOperator.partial(task_id="suspend", dry_run=True).expand(nodes=["a-0", "a-1"])
    assert dag.task_dict["suspend"].unmap({"nodes": "a-1"}).plan_only is True


def test_a_dry_run_of_a_list_with_an_unknown_node_plans_nothing(lab, caplog):
    caplog.set_level(logging.INFO)
    lab.vms("lab-cpu-0", GOING)
    assert "has no lab-cpu-99" in failure(lab.suspend("lab-cpu-[0,99]", dry_run=True, requested_at=None))["message"]
    assert "would" not in caplog.text


def test_a_busy_node_is_said_to_be_kept_and_not_suspended(lab):
    lab.vms("lab-cpu-0", "ALLOCATED+CLOUD")
    (task := lab.suspend("lab-cpu-0", requested_at=None)).run()
    assert task.xcom["status"] == "Kept lab-cpu-0, as Slurm is using it or waiting for it"

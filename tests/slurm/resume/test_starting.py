import json
import logging
from datetime import UTC, datetime, timedelta

import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import ResumeNodesOperator
from mlfleet.slurm.google import GoogleHook
from mlfleet.slurm.resume import decide, plan
from tests.slurm.resume.rig import (
    BULK,
    GROUP,
    LIST_VMS,
    OURS,
    POLICY,
    REGIONAL_BULK,
    RESIZE,
    TPU_ZONE,
    A,
    B,
    codes,
    failure,
)

HOUR = timedelta(hours=1)


def test_every_kind_of_node_starts_in_one_resume(anywhere):
    rig = anywhere
    jobs = [rig.slurm.submit(nodes, "excl") for nodes in ("lab-gpu-[0-1]", "lab-flex-[0-1]", "lab-tpu-0")]
    task = rig.for_jobs(*jobs, rig.slurm.submit("lab-cpu-[0-2]"))
    result = task.run()
    assert result == {
        "requests": [
            {"kind": "bulk", "nodes": "lab-cpu-[0-2]", "job_id": None, "placement": None},
            {"kind": "flex", "nodes": "lab-flex-[0-1]", "job_id": 2, "placement": None},
            {"kind": "bulk", "nodes": "lab-gpu-[0-1]", "job_id": 1, "placement": "lab-slurmgcp-managed-gpu-1-0"},
            {"kind": "tpu", "nodes": "lab-tpu-0", "job_id": 3, "placement": None},
        ],
        "started": "lab-cpu-[0-2],lab-flex-[0-1],lab-gpu-[0-1],lab-tpu-0",
        "failed": {},
    }
    assert rig.running() == "lab-cpu-[0-2],lab-flex-[0-1],lab-gpu-[0-1]"
    assert {vm["labels"]["slurm_cluster_name"] for vm in rig.gce.vms().values()} == {"lab"}
    assert rig.gce.vms()["lab-gpu-0"]["labels"]["slurm_job_id"] == "1"
    assert rig.airflow.variables == {}


def test_one_allowed_zone_is_zonal_and_several_are_regional(rig):
    rig.task("lab-one-[0-1],lab-cpu-0").run()
    [(where, zonal)], [regional] = rig.gce.requests(BULK), rig.bodies(REGIONAL_BULK)
    assert (where["zone"], zonal["count"], zonal["minCount"]) == (A, "2", "1")
    assert len(regional["locationPolicy"]["zones"]) == 3


def test_no_more_vms_are_in_creation_than_google_allows(rig, monkeypatch):
    monkeypatch.setattr(plan, "MAX_BULK", 5)
    monkeypatch.setattr(decide, "MAX_IN_CREATION", 12)
    rig.gce.hold = True
    task = rig.waiting(rig.task("lab-one-[0-19]"), "their turn")
    assert rig.gce.faults.count(BULK) == 2
    rig.slurm.set_state("lab-one-[15-19]", "IDLE+CLOUD+POWERED_DOWN")
    rig.gce.hold = False
    assert codes(task.wait("success").result) == {"NOT_WANTED": "lab-one-[15-19]"}
    assert rig.running() == "lab-one-[0-14]"


def test_nodes_that_slurm_has_given_up_or_that_are_not_in_the_file_are_never_touched(rig):
    rig.slurm.add_nodes("lab-one-40,login-0")
    task = rig.task("lab-one-[0-3,40],login-0", requested_at=datetime.now(UTC))
    del rig.slurm.nodes["lab-one-3"]
    rig.slurm.set_state("lab-one-1", "DOWN+CLOUD+POWERING_UP")
    rig.slurm.set_state("lab-one-2", "IDLE+CLOUD+POWERED_DOWN")
    outcome = failure(task)
    assert (outcome["kind"], "lab-one-40,login-0: NOT_IN_CLUSTER" in outcome["message"]) == ("wrong_request", True)
    assert codes(outcome["details"]) == {
        "NOT_WANTED": "lab-one-[1-2]",
        "NOT_IN_SLURM": "lab-one-3",
        "NOT_IN_CLUSTER": "lab-one-40,login-0",
    }
    assert rig.changes() == [BULK]
    assert rig.running() == "lab-one-0"


def test_a_typed_list_with_an_unknown_node_is_refused_before_any_call(rig):
    message = failure(rig.task("lab-one-[39-41],lab-onee-4"))["message"]
    assert message.startswith("nodes: the cluster has no lab-one-[40-41],lab-onee-4; its nodes are lab-cpu-[0-39],")
    assert rig.gce.faults.count() + rig.slurmrestd.faults.count() == 0


def test_a_run_started_by_hand_can_power_the_nodes_up(rig, caplog):
    caplog.set_level(logging.INFO)
    assert "tick power_up" in failure(rig.airflow.task(rig.operator("lab-one-0")))["message"]
    assert "Handing" not in caplog.text
    assert rig.airflow.task(rig.operator("lab-one-0", power_up="True")).run()["started"] == "lab-one-0"


@pytest.mark.parametrize("state", ["IDLE+CLOUD+POWERING_DOWN", "IDLE+CLOUD+POWER_DOWN"])
def test_power_up_just_after_a_suspend_waits_for_that_node_alone(anywhere, state):
    rig = anywhere
    rig.slurm.set_state("lab-one-0", state)
    task = rig.waiting(rig.airflow.task(rig.operator("lab-one-[0-1]", power_up=True)), "SuspendTimeout")
    wait_until(lambda: rig.running() == "lab-one-1", "the other node")
    rig.slurm.advance(rig.slurm.suspend_timeout)
    assert task.wait("success").result["started"] == "lab-one-[0-1]"


def test_a_running_vm_is_adopted(rig):
    rig.gce.add_vm("lab-cpu-0", B, labels=OURS, age=3600)
    result = rig.task("lab-cpu-[0-1]").run()
    assert (result["started"], result["requests"][0]["nodes"]) == ("lab-cpu-[0-1]", "lab-cpu-1")


def test_a_vm_that_booted_before_slurm_asked_is_replaced(rig):
    rig.gce.add_vm("lab-one-0", A, labels=OURS, age=3600)
    rig.gce.add_vm("lab-one-1", A, labels=OURS)
    before = {name: vm["id"] for name, vm in rig.gce.vms().items()}
    rig.task("lab-one-[0-1]", requested_at=datetime.now(UTC).isoformat()).run()
    assert [name for name, vm in rig.gce.vms().items() if vm["id"] != before[name]] == ["lab-one-0"]


def test_a_node_that_has_booted_counts_only_while_its_vm_runs(rig):
    rig.gce.add_vm("lab-one-0", A, labels=OURS, age=3600)
    rig.gce.add_vm("lab-one-1", A, status="TERMINATED", labels=OURS)
    task = rig.task("lab-one-[0-1]", requested_at=datetime.now(UTC))
    rig.slurm.register("lab-one-[0-1]")
    assert (codes(task.run()), rig.changes()) == ({"NOT_WANTED": "lab-one-1"}, [])


def test_a_stopped_vm_is_replaced_rather_than_counted(rig):
    rig.gce.add_vm("lab-cpu-0", B, status="TERMINATED", labels=OURS)
    rig.task("lab-cpu-0").run()
    assert rig.running() == "lab-cpu-0"


def test_a_vm_that_is_being_deleted_is_waited_out(rig):
    rig.gce.add_vm("lab-one-0", A, labels=OURS)
    rig.gce.hold = True
    google = GoogleHook("google_cloud_default", "sandbox", "lab")
    run_sync(google.delete_vm(run_sync(google.vms())[0]))
    task = rig.waiting(rig.task("lab-one-0"), "earlier machines")
    assert rig.gce.faults.count(BULK) == 0
    rig.gce.hold = False
    task.wait("success")
    assert rig.running() == "lab-one-0"


def test_a_leftover_that_cannot_be_deleted_fails_only_its_node(rig):
    rig.gce.add_vm("lab-one-0", A, status="TERMINATED", labels=OURS)
    rig.gce.faults.inject(Fault.ERROR, "compute.instances.delete", status=403)
    assert codes(rig.task("lab-one-[0-1]").run()) == {"PERMISSION_DENIED": "lab-one-0"}


def test_a_name_that_is_taken_at_the_last_moment_does_not_sink_the_job(rig):
    rig.gce.faults.add(Rule(BULK, before=lambda _: rig.gce.add_vm("lab-one-1", A, labels=OURS)))
    assert rig.for_jobs(rig.slurm.submit("lab-one-[0-2]", "excl")).run()["started"] == "lab-one-[0-2]"


def test_vms_that_show_late_are_not_failed(rig):
    rig.gce.faults.visibility_lag = 0.4
    assert rig.task("lab-cpu-[0-1]").run()["started"] == "lab-cpu-[0-1]"
    assert len(rig.gce.created) == 2


def test_shared_nodes_use_a_policy_that_already_exists(rig):
    for node in ("lab-gpu-0", "lab-gpu-1"):
        rig.task(node).run()
    assert (list(rig.gce.policies()), rig.running()) == (["lab-slurmgcp-managed-gpu-0-0"], "lab-gpu-[0-1]")


@pytest.mark.parametrize(
    "data", [{"jobs": [{"job_id": 1, "nodes": "lab-one-[0-1]"}], "all_nodes": "lab-one-[0-1]"}, None]
)
def test_the_partition_comes_from_slurm_when_the_resume_file_has_none(rig, data):
    rig.slurm.submit("lab-one-[0-1]", "excl")
    assert rig.task("lab-one-[0-1]", resume_data=json.dumps(data) if data else "").run()["requests"][0]["job_id"] == 1


class TestReservations:
    def test_vms_go_into_the_reservation(self, rig):
        rig.cluster["nodeset"]["one"]["reservation_name"] = "held"
        rig.gce.add_reservation(A, "held", 2, deploymentType="DENSE")
        rig.stock_out()
        rig.task("lab-one-[0-1]").run()
        [properties] = [body["instanceProperties"] for body in rig.bodies(BULK)]
        assert properties["reservationAffinity"]["values"] == ["projects/sandbox/reservations/held"]
        assert properties["scheduling"] == {"provisioningModel": "RESERVATION_BOUND"}

    def test_one_that_may_not_be_read_is_still_used(self, rig):
        rig.cluster["nodeset"]["one"]["reservation_name"] = "held"
        rig.gce.add_reservation(A, "held", 1)
        rig.gce.faults.inject(Fault.ERROR, "compute.reservations.get", status=403)
        rig.task("lab-one-0").run()
        assert "reservationAffinity" in rig.gce.vms()["lab-one-0"]

    @pytest.mark.parametrize(
        ("start", "failed"),
        [(-0.5, {}), (1, {"RESERVATION_DORMANT": "lab-one-0"}), (-2, {"RESERVATION_DORMANT": "lab-one-0"})],
    )
    def test_a_future_reservation_is_used_only_within_its_window(self, rig, start, failed):
        rig.cluster["nodeset"]["one"]["future_reservation"] = f"projects/sandbox/zones/{A}/futureReservations/soon"
        begins = datetime.now(UTC) + start * HOUR
        rig.gce.add_future_reservation(A, "soon", begins, begins + HOUR, specificReservationRequired=True)
        assert codes(rig.task("lab-one-0,lab-cpu-0").run()) == failed
        assert [
            body["instanceProperties"]["reservationAffinity"]["consumeReservationType"] for body in rig.bodies(BULK)
        ] == ([] if failed else ["SPECIFIC_RESERVATION"])

    def test_a_calendar_reservation_with_no_machines_is_dormant(self, rig):
        rig.cluster["nodeset"]["one"]["reservation_name"] = "booked"
        ends = (datetime.now(UTC) + HOUR).isoformat()
        rig.gce.add_reservation(A, "booked", 0, reservationMode="CALENDAR", deleteAtTime=ends)
        assert failure(rig.task("lab-one-0"))["kind"] == "no_capacity"


class TestFlex:
    def test_a_queue_does_not_hold_up_the_other_nodes(self, anywhere):
        rig = anywhere
        rig.gce.flex_queued = True
        job = rig.slurm.submit("lab-flex-[0-1]", "excl", time_limit=90)
        task = rig.waiting(rig.for_jobs(job, rig.slurm.submit("lab-cpu-0")), "flex capacity")
        wait_until(lambda: rig.running() == "lab-cpu-0", "the ordinary node")
        rig.gce.flex_queued = False
        assert task.wait("success").result["failed"] == {}
        assert rig.bodies(RESIZE)[0]["requestedRunDuration"] == {"seconds": "5400"}

    def test_a_node_that_is_queued_in_any_group_is_refused_by_its_exact_name(self, rig):
        rig.gce.flex_queued = True
        for queued in ("lab-flex-5", "lab-flex-10"):
            earlier = rig.waiting(rig.task(queued), "flex capacity")
            earlier.crash()
            earlier.state = "failed"
        task = rig.waiting(rig.task("lab-flex-[1,10]"), "flex capacity")
        rig.gce.flex_queued = False
        assert codes(task.wait("success").result) == {"HELD_BY_GROUP": "lab-flex-10"}

    def test_a_failed_resize_request_reaches_the_job_and_leaves_no_group(self, rig):
        rig.gce.flex_queued = True
        task = rig.waiting(rig.for_jobs(rig.slurm.submit("lab-flex-[0-1]", "excl")), "flex capacity")
        rig.gce.fail_resize(next(iter(rig.gce.groups())), "QUOTA_EXCEEDED")
        task.wait("failed")
        assert "QUOTA_EXCEEDED" in rig.slurm.jobs[1].admin_comment
        wait_until(lambda: not rig.gce.groups(), "the group to go")

    def test_a_queue_that_slurm_no_longer_needs_is_withdrawn(self, rig):
        rig.gce.flex_queued = True
        task = rig.waiting(rig.task("lab-flex-[0-1]"), "flex capacity")
        rig.slurm.set_state("lab-flex-[0-1]", "DOWN+CLOUD+POWERED_DOWN")
        task.wait("failed")
        wait_until(lambda: not rig.gce.groups(), "the group to go")
        assert rig.slurmrestd.faults.count("UpdateNodes") == 0

    def test_placement_is_a_workload_policy(self, rig):
        rig.cluster["nodeset"]["flex"] |= {"enable_placement": True, "placement_max_distance": 2}
        rig.for_jobs(rig.slurm.submit("lab-flex-[0-1]", "excl")).run()
        assert rig.bodies(POLICY)[0]["workloadPolicy"] == {"type": "HIGH_THROUGHPUT", "maxTopologyDistance": "BLOCK"}
        assert rig.bodies(GROUP)[0]["resourcePolicies"]["workloadPolicy"].endswith("/lab-slurmgcp-managed-flex-1-0")

    def test_it_can_go_through_bulk_insert(self, rig):
        rig.cluster["nodeset"]["flex"]["dws_flex"] |= {"use_bulk_insert": True}
        rig.for_jobs(rig.slurm.submit("lab-flex-0", "excl", time_limit=1)).run()
        properties = rig.bodies(REGIONAL_BULK)[0]["instanceProperties"]
        assert properties["reservationAffinity"] == {"consumeReservationType": "NO_RESERVATION"}
        assert properties["scheduling"] == {
            "onHostMaintenance": "TERMINATE",
            "instanceTerminationAction": "DELETE",
            "maxRunDuration": {"seconds": "60"},
        }

    def test_a_spot_template_suits_ordinary_nodes_but_not_flex(self, rig):
        link = rig.gce.add_template("cheap", spot=True)
        for name in ("flex", "one"):
            rig.cluster["nodeset"][name]["instance_template"] = link
        assert codes(rig.task("lab-flex-0,lab-one-0").run()) == {"INVALID_NODESET": "lab-flex-0"}
        assert rig.gce.vms()["lab-one-0"]["scheduling"]["provisioningModel"] == "SPOT"


class TestTpus:
    def test_workers_are_named_in_number_order_and_slurm_gets_their_addresses(self, rig, tmp_path):
        (tmp_path / "startup.sh").write_bytes(b"#!/bin/sh\r\nslurmd\r\n")
        (tmp_path / "config.yaml").write_text(json.dumps(rig.cluster))
        rig.for_jobs(rig.slurm.submit("lab-pod-[8-11]", "excl"), cluster=str(tmp_path / "config.yaml")).run()
        tpu = rig.gce.tpus()["lab-pod-8"]
        assert (
            tpu["metadata"]["slurm_names"]
            == "WORKER_0:lab-pod-8;WORKER_1:lab-pod-9;WORKER_2:lab-pod-10;WORKER_3:lab-pod-11"
        )
        assert tpu["metadata"]["startup-script"] == "#!/bin/sh\nslurmd\n"
        addresses = [rig.slurm.nodes[f"lab-pod-{index}"].address for index in range(8, 12)]
        assert addresses == [endpoint["ipAddress"] for endpoint in tpu["networkEndpoints"]]

    def test_every_setting_fits_the_api(self, rig):
        rig.cluster["nodeset_tpu"]["tpu"] |= {
            "accelerator_config": {"topology": "2x4", "version": "v5litepod"},
            "service_account": {"email": "tpu@sandbox.example", "scopes": ["scope"]},
            "subnetwork": "default",
            "enable_public_ip": True,
            "preemptible": True,
            "data_disks": ["disk"],
        }
        rig.task("lab-tpu-0").run()
        assert rig.bodies("tpu.nodes.create")[0]["acceleratorConfig"] == {"type": "V5LITE_POD", "topology": "2x4"}

    def test_a_partial_slice_is_failed(self, rig):
        assert codes(rig.task("lab-pod-[0-5]").run()) == {"PARTIAL_TPU": "lab-pod-[4-5]"}
        assert rig.handed_back() == "lab-pod-[4-5]"

    def test_a_partial_slice_waits_for_workers_whose_old_tpu_is_going(self, rig):
        metadata = {"slurm_names": "WORKER_0:lab-pod-2;WORKER_1:lab-pod-3"}
        rig.gce.add_tpu("lab-pod-2", TPU_ZONE, "PREEMPTED", metadata=metadata)
        assert rig.task("lab-pod-[0-3]").run()["started"] == "lab-pod-[0-3]"

    @pytest.mark.parametrize(
        ("state", "calls"),
        [("STOPPED", ["start"]), ("PREEMPTED", ["delete", "create"]), ("READY", [])],
    )
    def test_one_that_exists(self, rig, state, calls):
        rig.gce.add_tpu("lab-tpu-0", TPU_ZONE, state, labels={}, metadata=OURS)
        assert rig.task("lab-tpu-0").run()["started"] == "lab-tpu-0"
        assert [call for call in rig.changes() if call.startswith("tpu")] == [f"tpu.nodes.{call}" for call in calls]
        assert rig.gce.tpus()["lab-tpu-0"]["state"] == "READY"

    def test_a_stockout_reaches_slurm(self, rig):
        rig.stock_out(TPU_ZONE)
        assert failure(rig.for_jobs(rig.slurm.submit("lab-tpu-0", "excl")))["kind"] == "no_capacity"
        assert "RESOURCE_EXHAUSTED" in rig.slurm.jobs[1].admin_comment

    def test_an_outage_of_their_api_neither_delays_nor_breaks_the_vms(self, rig):
        rig.stock_out(A)
        rig.gce.faults.inject(Fault.ERROR, "tpu.nodes.list", times=float("inf"))
        task = rig.task("lab-tpu-0,lab-cpu-0,lab-one-0").start()
        wait_until(lambda: (rig.running(), rig.handed_back()) == ("lab-cpu-0", "lab-one-0"), "the VMs to be settled")
        order = [call.operation for call in rig.gce.faults.calls]
        assert "tpu.nodes.list" not in order[: order.index(REGIONAL_BULK)]
        rig.gce.faults.clear()
        assert task.wait("success").result["started"] == "lab-cpu-0,lab-tpu-0"


class TestDryRun:
    def test_it_plans_what_a_real_run_sends_and_changes_nothing(self, rig):
        rig.gce.add_vm("lab-cpu-0", A, labels=OURS)
        hostlists = ("lab-gpu-[0-23]", "lab-flex-0", "lab-pod-[0-4]")
        jobs = [*(rig.slurm.submit(nodes, "excl") for nodes in hostlists), rig.slurm.submit("lab-cpu-[0-1]")]
        planned = rig.for_jobs(*jobs, dry_run="True").run()
        assert (rig.changes(), rig.airflow.variables) == ([], {})
        assert planned["started"] == "lab-cpu-0"
        real = rig.for_jobs(*jobs, dry_run="False").run()
        assert (planned["requests"], planned["failed"]) == (real["requests"], real["failed"])

    def test_its_log_has_the_plan_and_the_failures_as_a_table(self, rig, caplog):
        caplog.set_level(logging.INFO)
        rig.stock_out(A)
        failure(rig.task("lab-one-0"))
        rig.cluster["nodeset"]["any"]["instance_template"] = "deleted"
        outcome = failure(rig.task("lab-any-0,lab-cpu-[0-1],lab-one-1,typo-0", dry_run=True, requested_at=utcnow()))
        assert outcome["message"].startswith("Dry run: a real run would fail.")
        table = caplog.messages[caplog.messages.index("A real run would:") + 1 :]
        assert [" ".join(line.split()).partition(":")[0] for line in table[:5]] == [
            "do nodes details",
            "ask for lab-cpu-[0-1] one bulk request",
            "fail lab-any-0 NOT_FOUND",
            "fail lab-one-1 NODESET_RESTING",
            "fail typo-0 NOT_IN_CLUSTER",
        ]

    @pytest.mark.parametrize(
        ("nodes", "options", "state"),
        [
            ("lab-one-0,typo-0", {"power_up": True}, "failed"),
            ("lab-one-0", {}, "failed"),
            ("lab-one-[0-1]", {}, "success"),
            ("lab-one-[0-1]", {"power_up": True}, "success"),
        ],
    )
    def test_it_ends_as_the_real_run_does(self, rig, nodes, options, state):
        rig.slurm.power_up("lab-one-1")
        seen = []
        for dry_run in (True, False):
            task = rig.airflow.task(rig.operator(nodes, dry_run=dry_run, **options)).start().wait(state)
            plan = task.result or task.xcom.get("outcome", {}).get("details", {})
            message = str(task.error).removeprefix("Dry run: a real run would fail. ")
            seen.append((plan.get("requests"), plan.get("failed"), message))
        assert seen[0] == seen[1]

    def test_it_needs_no_service(self, airflow):
        data = {"jobs": [{"job_id": 7, "nodes": "demo-gpu-[0-1]"}]}
        options = {"nodes": "demo-gpu-[0-1]", "resume_data": data, "dry_run": True}
        task = airflow.task(lambda: ResumeNodesOperator(task_id="plan", **options))
        result = task.run()
        placement = "demo-slurmgcp-managed-gpu-7-0"
        assert result["requests"] == [{"kind": "bulk", "nodes": "demo-gpu-[0-1]", "job_id": 7, "placement": placement}]
        assert task.xcom["status"].endswith("assuming what could not be read")


def test_a_zone_that_cannot_be_listed_is_not_taken_for_empty(rig):
    rig.gce.add_vm("lab-cpu-0", B, labels=OURS)
    rig.gce.unreachable.add(B)
    task = rig.task("lab-cpu-0").start()
    wait_until(lambda: rig.gce.faults.count(LIST_VMS) > 2, "a few listings")
    rig.gce.unreachable.clear()
    assert task.wait("success").result["requests"] == []


@pytest.mark.parametrize("node", ["lab-cpu-0", "lab-flex-0"])
def test_an_outage_in_another_region_keeps_no_node_from_starting(rig, node):
    rig.gce.unreachable.add("asia-east1-a")
    assert rig.task(node).run(timeout=20)["started"] == node


@pytest.mark.parametrize(("written", "sent"), [("2.14.0", "tpu-vm-tf-2.14.0"), ("v2-alpha-tpuv5", "v2-alpha-tpuv5")])
def test_a_tpu_gets_the_runtime_and_the_metadata_that_the_toolkit_would_give_it(rig, written, sent):
    rig.cluster["nodeset_tpu"]["tpu"]["tf_version"] = written
    rig.task("lab-tpu-0").run()
    [body] = rig.bodies("tpu.nodes.create")
    assert (body["runtimeVersion"], body["metadata"]["universe_domain"]) == (sent, "googleapis.com")

"""Twins, faulty hosts, and nodes that never join."""

import json
import math
import time

import pytest

from mlfleet.core.clock import utcnow
from mlfleet.sandbox.compute.cloud import timestamp
from mlfleet.sandbox.faults import Fault
from mlfleet.slurm import ResumeNodesOperator, inventory, panel
from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.cooldown import CoolDown, FailedStart
from tests.slurm.sync_lab import HOUR, OFF, UP, ZONE, ago, simulated_lab

OTHER_ZONE = "us-central1-b"
BUSY = "ALLOCATED+CLOUD"
REST = "mlfleet.slurm.rest.lab.cpu"
REPORT = "compute.instances.reportHostAsFaulty"


@pytest.fixture
def lab(connect):
    with simulated_lab(connect) as lab:
        yield lab


def actions(lab, **arguments):
    return sorted(each["action"] for each in lab.sync(**{"grace": 0} | arguments).run()["changes"])


def zones(lab):
    lab.gce.vms()
    return sorted(vm["zone"].rpartition("/")[2] for vm in lab.gce.resources["instances"].values())


class TestTwins:
    def twins(self, lab, state=BUSY, **second):
        lab.vms("lab-cpu-0", state)
        return lab.gce.add_vm("lab-cpu-0", OTHER_ZONE, **{"age": HOUR} | second)

    def test_the_one_at_slurms_address_stays(self, lab):
        lab.slurm.nodes["lab-cpu-0"].address = self.twins(lab)["networkInterfaces"][0]["networkIP"]
        assert (actions(lab), zones(lab)) == (["delete"], [OTHER_ZONE])

    @pytest.mark.parametrize("second", [{"age": 600}, {"status": "TERMINATED"}, {"status": "PENDING"}])
    def test_one_that_the_node_cannot_have_booted_on_goes(self, lab, second):
        self.twins(lab, **second)
        lab.slurm.nodes["lab-cpu-0"].boot_time = time.time() - HOUR + 20
        assert (actions(lab), zones(lab)) == (["delete"], [ZONE])

    @pytest.mark.parametrize("state", [BUSY, f"{BUSY}+POWERING_UP", f"{UP}+DRAIN"])
    def test_two_that_cannot_be_told_apart_stay_until_the_node_is_idle(self, lab, state):
        self.twins(lab, state)
        assert (lab.sync(grace=0).run()["twins"], lab.writes()) == ("lab-cpu-0", [])
        lab.slurm.set_state("lab-cpu-0", UP)
        assert actions(lab) == ["power_down"]
        lab.slurm.advance(0)
        lab.suspend("lab-cpu-0").run()
        assert zones(lab) == []

    def test_a_groups_twin_is_deleted_through_its_own_group(self, lab):
        lab.group("lab-flex-a", "lab-flex-0", BUSY)
        lab.slurm.nodes["lab-flex-0"].address = lab.gce.vms()["lab-flex-0"]["networkInterfaces"][0]["networkIP"]
        lab.gce.capacity[ZONE] = 1
        lab.group("lab-flex-b", "lab-flex-0", BUSY)
        assert zones(lab) == [ZONE, OTHER_ZONE]
        assert [actions(lab, grace=30) for _ in range(3)] == [["delete"], ["delete"], []]
        assert (zones(lab), list(lab.gce.groups())) == ([ZONE], ["lab-flex-a"])

    def test_of_two_queued_groups_the_newer_goes(self, lab):
        lab.gce.flex_queued = True
        for name, age in (("lab-flex-new", 600), ("lab-flex-old", HOUR)):
            lab.group(name, "lab-flex-[0-1]", f"{BUSY}+POWERING_UP", age=age)
        assert [actions(lab, grace=30) for _ in range(3)] == [["cancel"], ["delete"], []]
        assert list(lab.gce.groups()) == ["lab-flex-old"]


class TestFaultyHosts:
    @pytest.fixture(autouse=True)
    def drained(self, lab):
        lab.vms("lab-cpu-0", UP)
        lab.slurm.set_state("lab-cpu-0", f"{UP}+DRAIN", "XID")

    def test_it_is_reported_once_and_the_node_returns_after_the_repair(self, lab):
        lab.gce.repairs_held = True
        assert [actions(lab) for _ in range(2)] == [["drain", "report_host"], []]
        [(_, body)] = lab.gce.requests(REPORT)
        assert body["faultReasons"] == [{"behavior": "UNRECOVERABLE_GPU_ERROR", "description": "XID"}]
        lab.gce.repairs_held = False
        assert actions(lab) == ["power_down"]
        lab.slurm.advance(0)
        lab.suspend("lab-cpu-0").run()
        assert (actions(lab), lab.state("lab-cpu-0")) == (["resume"], {"IDLE", "POWERED_DOWN"})

    def test_a_refusal_fails_one_sync_and_stays_in_the_reason(self, lab):
        lab.gce.faults.inject(Fault.ERROR, REPORT, status=400, times=math.inf)
        lab.sync().start().wait("failed")
        assert actions(lab) == []
        assert lab.slurm.nodes["lab-cpu-0"].reason.startswith("mlfleet: Google refused to repair its host after XID")


def test_a_flex_vm_that_queued_for_two_hours_has_its_full_time_to_boot(lab):
    lab.cluster["nodeset"]["flex"]["dws_flex"]["use_bulk_insert"] = True
    job = lab.slurm.submit("lab-flex-0")
    vm = lab.gce.add_vm("lab-flex-0", ZONE, age=2 * HOUR)
    vm["lastStartTimestamp"] = timestamp(time.time() - 30)
    assert actions(lab) == []
    vm["lastStartTimestamp"] = timestamp(time.time() - 601)
    assert actions(lab) == ["power_down_force"]
    assert "NEVER_JOINED" in lab.slurm.jobs[job].admin_comment


class TestVmsThatNeverJoin:
    def resume(self, lab):
        arguments = {"nodes": "lab-cpu-0", "cluster": lab.cluster, "poll_interval": 0.05}
        return lab.airflow.task(lambda: ResumeNodesOperator(task_id="resume", **arguments)).start().wait()

    def time_out(self, lab):
        assert self.resume(lab).state == "success"
        lab.slurm.advance(300)
        lab.suspend("lab-cpu-0").run()
        return actions(lab)

    @pytest.mark.long
    def test_the_job_is_told_and_a_repeat_rests_the_nodeset(self, lab):
        job, bystander = lab.slurm.submit("lab-cpu-0"), lab.slurm.submit("lab-big-gpu-0")
        lab.slurm.update(["lab-big-gpu-0"], "POWER_DOWN_FORCE")
        lab.slurm.jobs[bystander].submit_time -= 60
        assert {"tell", "resume"} <= set(self.time_out(lab))
        assert lab.slurm.jobs[job].admin_comment.startswith("mlfleet: lab-cpu-0: NEVER_JOINED")
        assert (lab.slurm.jobs[bystander].admin_comment, "until" in lab.airflow.variables[REST]) == ("", False)
        lab.slurm.restart(job)
        time.sleep(1 - time.time() % 1)  # Slurm's times are whole seconds.
        self.time_out(lab)
        lab.slurm.restart(job)
        assert "NODESET_RESTING" in self.resume(lab).xcom["outcome"]["message"]
        assert lab.gce.created == ["lab-cpu-0"] * 2

    def test_one_timeout_is_counted_once(self, lab):
        lab.vms("lab-cpu-[0-1]", OFF, age=0)
        lab.slurm.set_state("lab-cpu-[0-1]", "DOWN+CLOUD+POWERED_DOWN", "ResumeTimeout reached")
        assert [actions(lab) for _ in range(2)] == [[], []]
        assert json.loads(lab.airflow.variables[REST])["failures"] == 1

    def test_with_a_long_resume_timeout_the_job_is_told_while_it_waits_and_the_vm_stays(self, lab):
        job = lab.slurm.submit("lab-cpu-0")
        lab.gce.add_vm("lab-cpu-0", ZONE, age=301)
        assert [actions(lab) for _ in range(2)] == [["tell"], []]
        assert (lab.slurm.jobs[job].state, "has not joined" in lab.slurm.jobs[job].admin_comment) == (
            "CONFIGURING",
            True,
        )

    def test_a_node_that_joins_ends_the_count_and_a_quiet_day_ends_the_record(self, lab, clock):
        failure = {"at": ago(HOUR), "nodes": "lab-cpu-1", "cause": "QUOTA_EXCEEDED", "event": "1"}
        lab.airflow.variables[REST] = CoolDown(failures=3, pauses=2, until=ago(60), recent=[failure]).model_dump_json()
        actions(lab)
        assert json.loads(lab.airflow.variables[REST])["pauses"] == 2
        lab.vms("lab-cpu-0", UP)
        lab.slurm.register("lab-cpu-0")
        actions(lab)
        assert list(json.loads(lab.airflow.variables[REST])) == ["recent"]
        clock.advance(days=1)
        actions(lab)
        assert lab.airflow.variables == {}


def test_the_page_shows_a_failed_resume_at_once_and_after_sync_has_erased_the_reason(lab, clock):
    def shown():
        cluster = Cluster.load(lab.cluster)
        rests, failures = lab.airflow.in_triggerer(inventory.troubles(cluster))
        nodes = panel.Nodes("lab", lab.airflow.in_triggerer(inventory.nodes(cluster)), rests, failures)
        causes = [(row.nodes, row.cause.partition(":")[0]) for row in failures]
        return panel.headline(nodes, utcnow())[0], [rest.variable for rest in rests], causes

    lab.gce.quota = 0
    lab.slurm.power_up("lab-cpu-[0-1]")
    arguments = {"nodes": "lab-cpu-[0-1]", "cluster": lab.cluster, "poll_interval": 0.05}
    lab.airflow.task(lambda: ResumeNodesOperator(task_id="resume", **arguments)).start().wait("failed")
    failed = [("lab-cpu-[0-1]", "QUOTA_EXCEEDED")]
    assert shown() == ("cpu is resting", [REST], failed)
    lab.slurm.advance(0)
    clock.advance(minutes=11)
    assert (actions(lab), lab.slurm.nodes["lab-cpu-0"].reason) == (["resume"], "")
    assert shown() == ("Nodes failed to start", [], failed)
    clock.advance(days=1)
    assert shown() == ("None out of service", [], [])


@pytest.mark.parametrize("state", [f"{UP}+NOT_RESPONDING", "DOWN+CLOUD+NOT_RESPONDING"])
def test_nodes_that_came_back_show_as_recovered_and_a_later_preemption_gives_its_own_reason(lab, state):
    def shown():
        rows = lab.airflow.in_triggerer(inventory.nodes(cluster := Cluster.load(lab.cluster)))
        nodes = panel.Nodes("lab", rows, *lab.airflow.in_triggerer(inventory.troubles(cluster, rows)))
        reasons = [row.reason for row in panel.troubled_nodes(nodes)]
        return panel.headline(nodes, utcnow())[0], [each.recovered for each in nodes.failures], reasons

    def still_blamed(state):
        lab.slurm.set_state("lab-cpu-0", state, f"mlfleet: {failure.cause}")
        lab.slurm.nodes["lab-cpu-0"].reason_at = failure.at.timestamp()

    failure = FailedStart(at=ago(600), nodes="lab-cpu-0", cause="STOCKOUT: no room", event="e")
    lab.airflow.variables[REST] = CoolDown(recent=(failure,)).model_dump_json()
    assert shown() == ("Nodes failed to start", [False], [])
    lab.vms("lab-cpu-0", UP, scheduling={"provisioningModel": "SPOT"})
    lab.slurm.register("lab-cpu-0")
    still_blamed(UP)
    assert shown() == ("None out of service", [True], [])
    actions(lab)
    lab.gce.preempt("lab-cpu-0")
    still_blamed(state)
    assert shown() == ("1 out of service", [True], [""])
    actions(lab)
    assert shown()[1:] == ([True], ["mlfleet: its VM was preempted"])


def test_deleting_a_rests_variable_brings_its_nodes_back(lab):
    rest = CoolDown(until=ago(-HOUR), cause="a stockout")
    lab.airflow.variables[REST] = rest.model_dump_json()
    lab.slurm.set_state("lab-cpu-[0-11]", f"{OFF}+DRAIN", rest.reason)
    assert actions(lab) == []
    del lab.airflow.variables[REST]
    assert (actions(lab), lab.state("lab-cpu-11")) == (["resume"], {"IDLE", "POWERED_DOWN"})

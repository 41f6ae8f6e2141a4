import asyncio
import itertools
import json
import math
from collections import Counter

import pytest

from mlfleet.core.airflow import variables
from mlfleet.core.clients.shared import run_sync
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import hostlist
from mlfleet.slurm.claims import node_claims
from mlfleet.slurm.google import GoogleHook
from tests.slurm.resume.rig import BULK, GROUP, LIST_VMS, POLICY, REGIONAL_BULK, RESIZE, A, B, C, codes, failure

EVERY_KIND = "lab-cpu-[0-1],lab-flex-0,lab-gpu-0,lab-tpu-0"
CREATES = [POLICY, REGIONAL_BULK, GROUP, RESIZE, "tpu.nodes.create"]


def assert_started_once(rig, result, nodes=EVERY_KIND):
    assert (result["started"], result["failed"]) == (nodes, {})
    assert max(Counter(rig.gce.created).values()) == 1
    assert hostlist.compress({*rig.gce.vms(), *rig.gce.tpus()}) == nodes
    assert len(rig.gce.groups()) == ("flex" in nodes)


def queue_states(rig):
    return json.dumps(rig.gce.resize_requests())


@pytest.mark.parametrize("fault", list(Fault))
def test_a_passing_fault_at_every_kind_of_call_starts_nothing_twice(rig, fault):
    for call in (*CREATES, LIST_VMS, "compute.regionOperations.get", "compute.instanceTemplates.get", "tpu.nodes.list"):
        rig.gce.faults.inject(fault, call)
    for call in ("GetNodes", "UpdateNodes"):
        rig.slurmrestd.faults.inject(fault, call, status=503)
    assert_started_once(rig, rig.task(EVERY_KIND).run())


def crash_at(task, number, *stand_ins):
    """Kill the task just after its nth call has taken effect, which is also just before the next one."""
    calls = itertools.count()
    for stand_in in stand_ins:
        stand_in.faults.add(Rule(None, times=math.inf, after=lambda _: next(calls) == number and task.crash()))


@pytest.mark.parametrize("call", CREATES)
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_retry_adopts_what_a_dead_worker_asked_for(rig, call, moment):
    rig.gce.faults.visibility_lag = 0.15
    task = rig.task(EVERY_KIND, retries=1)
    rig.gce.faults.add(Rule(call, **{moment: lambda _: task.crash()}))
    assert_started_once(rig, task.start().wait("crashed").run())


@pytest.mark.long
def test_a_crash_at_any_call_of_a_fallback_and_a_failure_ends_the_same_way(rig):
    """Two nodes fit, one of them only in a second zone, and the third goes back to Slurm."""
    for number in itertools.count():
        cluster, name = rig.cluster, f"n{number}"
        cluster["nodeset"][name] = cluster["nodeset"]["cpu"] | {"zone_policy_allow": [A, B]}
        rig.slurm.add_nodes(nodes := f"lab-{name}-[0-2]")
        rig.gce.capacity.update({A: number + 1, B: number + 1})
        task = rig.for_jobs(job := rig.slurm.submit(nodes), retries=1)
        crash_at(task, number, rig.gce, rig.slurmrestd)
        crashed = task.start().wait().state == "crashed"
        rig.gce.faults.clear()
        rig.slurmrestd.faults.clear()
        result = task.run() if crashed else task.result
        assert (result["started"], list(result["failed"].values())) == (f"lab-{name}-[0-1]", [f"lab-{name}-2"])
        assert "POWER_DOWN" in rig.slurm.state(f"lab-{name}-2")
        assert "EXHAUSTED" in rig.slurm.jobs[job].admin_comment
        if not crashed:
            break
    assert number > 15
    assert max(Counter(rig.gce.created).values()) == 1


def test_a_retry_does_not_send_what_slurm_no_longer_wants(rig):
    task = rig.task("lab-one-[0-1]", retries=1)
    rig.gce.faults.add(Rule(BULK, Fault.DROP, before=lambda _: task.crash()))
    task.start().wait("crashed")
    rig.slurm.set_state("lab-one-1", "DOWN+CLOUD+POWERED_DOWN")
    assert [request["nodes"] for request in task.run()["requests"]] == ["lab-one-0"]
    assert rig.running() == "lab-one-0"


def test_a_second_resume_of_the_same_nodes_waits_for_the_first(anywhere):
    rig = anywhere
    rig.gce.flex_queued = True
    rig.gce.faults.inject(Fault.ERROR, REGIONAL_BULK, times=math.inf)
    first = rig.task("lab-cpu-0,lab-flex-0").start()
    wait_until(lambda: "ACCEPTED" in queue_states(rig), "the queue")
    second = rig.waiting(rig.task("lab-cpu-0,lab-flex-0"), "an earlier resume")
    rig.gce.faults.clear()
    wait_until(lambda: run_sync(node_claims("lab").claimed()) == {"lab-flex-0"}, "the ordinary node to be let go")
    rig.gce.flex_queued = False
    for task in (first, second):
        assert_started_once(rig, task.wait("success").result, "lab-cpu-0,lab-flex-0")


@pytest.mark.parametrize("nodes", ["lab-cpu-[0-1]", "lab-flex-[0-1]"])
@pytest.mark.long
def test_a_resume_whose_clock_is_behind_still_waits_for_the_first(rig, clock, nodes):
    rig.gce.faults.inject(Fault.ERROR, "compute.instanceTemplates.get", times=math.inf)
    first = rig.task(nodes).start()
    wait_until(lambda: rig.gce.faults.count("compute.instanceTemplates.get"), "the first to have claimed")
    clock.advance(seconds=-5)
    rig.cluster["nodeset"][nodes.split("-")[1]]["instance_template"] = rig.gce.add_template("readable")
    second = rig.task(nodes).start()
    wait_until(lambda: len(rig.airflow.variables) == 2, "the second claim")
    rig.gce.faults.clear()
    assert [len(task.wait("success").result["requests"]) for task in (first, second)] == [1, 0]
    assert_started_once(rig, second.result, nodes)


def test_a_resume_reads_no_claim_on_other_nodes(rig, monkeypatch):
    for number in range(200):
        rig.airflow.variables[f"mlfleet.slurm.resume.lab.{number:016x}.1.lab-other-{number}"] = "{}"
    reads, read = [], variables.read
    monkeypatch.setattr(variables, "read", lambda key: reads.append(key) or read(key))
    rig.task("lab-one-0").run()
    assert (len(reads) <= 8, [key for key in reads if "other" in key]) == (True, [])


def test_someone_elses_machine_is_neither_adopted_nor_deleted(rig):
    rig.gce.add_vm("lab-cpu-0", C, status="TERMINATED", labels={"slurm_cluster_name": "other"})
    rig.gce.add_tpu("lab-tpu-0", "us-central2-b", labels={})
    assert set(failure(rig.task("lab-cpu-0,lab-tpu-0"))["details"]["failed"].values()) == {"lab-cpu-0,lab-tpu-0"}
    assert set(rig.changes()) == {"UpdateNodes"}


class TestWhileQueued:
    NODES = "lab-cpu-0,lab-flex-[0-1]"

    @pytest.fixture
    def queued(self, anywhere):
        def start(**options):
            anywhere.gce.flex_queued = True
            task = anywhere.task(self.NODES, **options).start()
            wait_until(
                lambda: (
                    task.xcom.get("status") == "Waiting for flex capacity: lab-flex-[0-1]"
                    and "ACCEPTED" in queue_states(anywhere)
                ),
                "the queue",
            )
            return task.wait("deferred" if anywhere.deferrable else "running")

        return start

    def test_a_mark_withdraws_the_queue_and_spares_the_working_machine(self, rig, queued):
        queued().mark("failed")
        wait_until(lambda: not rig.gce.groups(), "the group to go")
        assert (rig.running(), rig.handed_back(), rig.airflow.variables) == ("lab-cpu-0", "lab-flex-[0-1]", {})

    def test_a_mark_spares_a_queue_that_delivers_at_the_last_moment(self, rig, queued):
        def deliver(_):
            rig.gce.flex_queued = False
            wait_until(lambda: rig.running() == self.NODES, "the VMs")

        task = queued()
        rig.gce.faults.add(Rule("compute.regionInstanceGroupManagerResizeRequests.cancel", before=deliver))
        task.mark("failed")
        assert (rig.running(), rig.handed_back()) == (self.NODES, "")
        assert "compute.regionInstanceGroupManagers.delete" not in rig.changes()

    def test_the_deadline_withdraws_the_queue(self, anywhere):
        rig = anywhere
        rig.gce.flex_queued = True
        outcome = failure(rig.task("lab-flex-[0-1]", timeout=1.5))
        assert (outcome["kind"], codes(outcome["details"])) == ("timed_out", {"TIMED_OUT": "lab-flex-[0-1]"})
        assert rig.handed_back() == "lab-flex-[0-1]"
        wait_until(lambda: not rig.gce.groups(), "the group to go")

    def test_a_clear_adopts_the_queue(self, rig, queued):
        task = queued().clear()
        wait_until(lambda: "flex capacity" in task.xcom.get("status", ""), "the adoption")
        rig.gce.flex_queued = False
        assert_started_once(rig, task.wait("success").result, self.NODES)

    def test_a_clear_with_other_nodes_withdraws_the_queue_first(self, rig, queued):
        task = queued()
        rig.slurm.power_up("lab-one-0")
        task.clear(rig.operator("lab-one-0")).wait("success")
        assert rig.changes()[-2:] == ["compute.regionInstanceGroupManagers.delete", BULK]

    def test_a_clear_into_a_wrong_request_withdraws_the_queue(self, rig, queued):
        queued().clear(rig.operator("lab-[")).wait("failed")
        wait_until(lambda: not rig.gce.groups(), "the group to go")

    @pytest.mark.parametrize("status", [401, 403])
    def test_a_permission_that_is_away_for_a_while_withdraws_nothing(self, rig, queued, status):
        task = queued()
        rig.gce.faults.inject(Fault.ERROR, LIST_VMS, status=status, times=math.inf)
        wait_until(lambda: "Cannot see" in task.xcom["status"], "the refusal")
        rig.gce.faults.clear()
        rig.gce.flex_queued = False
        assert_started_once(rig, task.wait("success").result, self.NODES)

    def test_a_cluster_file_that_is_away_at_the_retry_withdraws_nothing(self, rig, queued, tmp_path):
        (path := tmp_path / "cluster.json").write_text(json.dumps(rig.cluster))
        task = queued(cluster=str(path), retries=3)
        task.crash()
        path.rename(away := tmp_path / "away")
        assert task.start().wait().state == "up_for_retry"
        assert ("ACCEPTED" in queue_states(rig), rig.handed_back()) == (True, "")
        away.rename(path)
        rig.gce.flex_queued = False
        assert_started_once(rig, task.run(), self.NODES)

    def test_a_queue_that_someone_else_cancels_is_a_failure(self, rig, queued):
        task, google = queued(), GoogleHook("google_cloud_default", "sandbox", "lab")
        [group] = run_sync(google.groups())
        run_sync(google.cancel_queued(group))
        assert codes(task.wait("success").result) == {"FLEX_CANCELLED": "lab-flex-[0-1]"}

    @pytest.mark.parametrize("deferrable", [True])
    @pytest.mark.parametrize("event", ["restart_triggerer", "take_over"])
    def test_a_handover_withdraws_nothing(self, rig, queued, event):
        task = queued()
        getattr(task, event)()
        rig.gce.flex_queued = False
        assert_started_once(rig, task.wait("success").result, self.NODES)


def test_vms_that_arrive_after_the_deadline_count(rig):
    rig.gce.hold = True
    task = rig.waiting(rig.task("lab-one-0", timeout=3600), "to be created")
    task.crash()
    task.make = rig.operator("lab-one-0", timeout=0.001)
    rig.waiting(task, "Waiting")
    rig.gce.hold = False
    assert task.wait("success").result["started"] == "lab-one-0"


def test_a_clear_after_a_failure_is_a_new_request(rig):
    rig.stock_out()
    task = rig.task("lab-one-0", cool_down=0)
    failure(task)
    rig.gce.capacity.clear()
    rig.slurm.advance(30)
    rig.slurm.power_up("lab-one-0")
    assert task.clear().wait("success").result["started"] == "lab-one-0"


@pytest.mark.parametrize(
    "options",
    [
        {"nodes": "lab-cpu-[0-"},
        {"nodes": "lab-cpu-[0-99999999]"},
        {"nodes": " "},
        {"cluster": {"project": "sandbox"}},
        {"resume_data": {"jobs": [{"job_id": "x"}]}},
        {"dry_run": "maybe"},
        {"cool_down": -1},
        {"requested_at": "yesterday"},
        {"tpu_startup_script": "missing.sh"},
    ],
    ids=str,
)
def test_wrong_input_is_not_retried_and_reaches_no_service(rig, options):
    task = rig.airflow.task(rig.operator(**{"nodes": "lab-tpu-0", "retries": 3} | options))
    assert failure(task)["message"].startswith(next(iter(options)))
    assert rig.gce.faults.count() + rig.slurmrestd.faults.count() == 0


async def test_many_waiters_share_one_listing_and_a_lone_one_lists_no_operations(gce):
    gce.hold = True
    google = GoogleHook("google_cloud_default", "sandbox", "lab")
    names = [f"lab-one-{index}" for index in range(30)]
    body = {"sourceInstanceTemplate": "global/instanceTemplates/cpu", "count": "1"}
    path = f"zones/{A}/instances/bulkInsert"
    sent = [await google.insert("bulk", path, body | {"perInstanceProperties": {name: {}}}, None) for name in names]

    async def look(operations):
        gce.faults.calls.clear()
        read = await asyncio.gather(*(google.operation(each.path) for each in operations))
        return {each.done for each in read}, Counter(call.operation.rpartition(".")[2] for call in gce.faults.calls)

    assert await look(sent) == ({False}, {"list": 1})
    assert await look(sent[:1]) == ({False}, {"get": 1})
    found = await asyncio.gather(*(google.vms_named([name]) for name in names))
    assert ([vm.name for [vm] in found], gce.faults.count(LIST_VMS)) == (names, 1)
    gce.hold = False
    assert await look(sent[:3]) == ({True}, {"list": 1, "get": 3})

"""The operators against a real controller, over each transport. The tests of one cluster share it."""

import logging
import os
import re
import signal
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.sandbox.private_slurm import find
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import CancelSlurmJobOperator, SlurmJobOperator, SlurmJobSensor
from mlfleet.slurm.system import SYSTEM, JobQueuePlace
from tests.slurm.controller.conftest import ROOT_VARIABLE
from tests.slurm.controller.lab import Lab, require_slurm
from tests.slurm.controller.ssh_server import SshServer
from tests.slurm.jobs.test_contract import verified

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("slurm-jobs")]

NODES = "lab-cpu-[0-1]"
SETTINGS = {"MessageTimeout": 3, "KillWait": 2, "SchedulerParameters": "sched_interval=1,batch_sched_delay=0"}
AWKWARD = 'it\'s $(touch ran) `touch ran`; "two" & $HOME | \\ * # Zürich ✓ %s'
#: A cluster is a release, with or without accounting.
SITES = ["real-local", "real-ssh", "real-24.11-local", "real-24.11-rest"]
ACCOUNTED = ["real-24.11-dbd-local", "real-24.11-dbd-rest"]
each_site = pytest.mark.parametrize("site", SITES, indirect=True)
#: For what takes long, and does not depend on how the commands are reached.
each_client = pytest.mark.parametrize("site", [name for name in SITES if "ssh" not in name], indirect=True)


@dataclass
class Site:
    lab: Lab
    airflow: object
    folder: object
    rest: bool

    def job(self, body, *, deferrable=False, **arguments):
        """A task whose script runs in the test's own folder, and counts its runs there."""
        script = f"#!/bin/bash\necho $SLURM_JOB_ID >>runs\n{body}\n"
        arguments["options"] = {"chdir": str(self.folder)} | arguments.get("options", {})
        return self.task(SlurmJobOperator, script=script, poll_interval=0.2, deferrable=deferrable, **arguments)

    def task(self, operator, **arguments):
        return self.airflow.task(lambda: operator(task_id="job", **arguments), dag_id=self.folder.name)

    def runs(self):
        return (self.folder / "runs").read_text().split() if (self.folder / "runs").exists() else []

    def running(self, count=1):
        return int(wait_until(lambda: self.runs()[count - 1 :], "the script to start", 180, 0.1)[-1])

    def jobs(self):
        """The states of the test's jobs, read without our client."""
        lines = self.lab.run("squeue", "-h", "-r", "--states=all", "--sort=i", "--format=%T %k").splitlines()
        return [line.split()[0] for line in lines if f'"dag_id":"{self.folder.name}"' in line]

    def forgotten(self):
        wait_until(lambda: not self.jobs(), "Slurm to forget the job", 240, 0.5)


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def cluster(newer, accounting, forgetful):
            if not newer:
                require_slurm()
            assert not accounting or find("mariadbd"), "accounting needs Debian's mariadb-server"
            root = os.environ[ROOT_VARIABLE] if newer else None
            settings = SETTINGS | ({"MinJobAge": 2} if forgetful else {})
            lab = Lab(
                tmp_path_factory.mktemp("slurm"), NODES, root=root, accounting=accounting, settings=settings, cpus=4
            )
            stack.enter_context(lab).power_up(NODES)
            return lab, stack.enter_context(SshServer(lab.folder)), lab.start_rest() if newer else None

        yield cluster


@pytest.fixture
def site(request, clusters, connect, airflow):
    name = request.param
    lab, ssh, rest = clusters("24.11" in name, "dbd" in name, "forgetful" in name or "dbd" in name)
    over_ssh = lab.connection(transport="ssh", ssh_conn_id="login", jobs_dir="~/my jobs")
    connection = {"local": lab.connection(), "ssh": over_ssh, "rest": rest}[name.rpartition("-")[2]]
    connect({"slurm_default": connection, "login": ssh.connection()})
    (folder := lab.folder / re.sub(r"\W", "-", request.node.name)).mkdir()
    return Site(lab, airflow, folder, name.endswith("rest"))


def cause_of(task):
    return task.xcom["outcome"]["details"]["cause"]


def logged(caplog):
    return [record.getMessage() for record in caplog.records]


@each_site
def test_a_job_runs_once_its_output_streams_and_text_stays_text(site, caplog, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY_OF_THE_TEST", "never")
    caplog.set_level(logging.INFO)
    body = (
        'printf "%s|%s|" "$WORDS" "$SLURM_JOB_NAME" >said; env | grep -c AIRFLOW >>said\r\n'
        'echo "early $API_TOKEN"; until [ -e go ]; do sleep 0.1; done; printf late >&2'
    )
    variables = {"WORDS": f"{AWKWARD}\r\nmore", "API_TOKEN": "hunter22"}
    options = {"job-name": AWKWARD, "comment": AWKWARD, "nodes": 2, "time": "1:30"}
    task = site.job(body, environment=variables, options=options, deferrable=True).start()
    job_id = site.running()
    if not site.rest:
        wait_until(lambda: any(line.startswith("early ") for line in logged(caplog)), "the first line")
    assert site.lab.job(job_id, "TimeLimit") == "2:00"
    [live] = [job for job in run_sync(SYSTEM.live_jobs(JobQueuePlace())) if job.ref.name == str(job_id)]
    assert (live.owner_tags.owner.dag_id, live.phase, live.instances) == (site.folder.name, "Running", 2)
    (site.folder / "go").touch()

    result = task.wait("success", timeout=120).result
    assert (site.folder / "said").read_bytes().decode() == f"{AWKWARD}\r\nmore|{AWKWARD}|0\n"
    assert (site.runs(), site.jobs()) == ([str(job_id)], ["COMPLETED"])
    assert not list(site.lab.folder.rglob("ran"))
    facts = {"job_id": job_id, "name": AWKWARD, "nodes": NODES, "exit_code": 0, "restarts": 0, "partition": "batch"}
    assert result.items() >= facts.items()
    assert result["submitted_at"] <= result["started_at"] <= result["ended_at"]
    with open(result["output"]) as output:
        assert output.read() == "early hunter22\nlate"
    assert logged(caplog).count("late") == (not site.rest)
    assert "hunter22" not in caplog.text


@each_site
def test_what_is_wrong_fails_at_once_with_its_cause_and_leaves_nothing(site, monkeypatch):
    monkeypatch.setattr("mlfleet.slurm.jobs.following.NODES_GRACE", timedelta(0))
    cases = [
        ({"partition": "nope"}, "true", "nvalid partition"),
        ({"gpus-per-nod1": 8}, "true", "gpus-per-nod1"),
        ({"time": "soon"}, "true", "time"),
        ({"nodes": 9}, "true", r"can never start \(Partition"),
        ({"cpus-per-task": 99}, "true", "can never start|not available"),
        ({"output": "/proc/none/out"}, "true", "could not open its output file /proc/none/out"),
    ]
    tasks = [site.job(body, options=options, retries=3).start() for options, body, _ in cases]
    for task, (options, _, message) in zip(tasks, cases, strict=True):
        assert re.search(message, str(task.wait("failed", timeout=120).error)), options
    assert site.runs() == []
    assert set(site.jobs()) <= {"CANCELLED", "FAILED"}


@each_site
def test_endings_are_sorted_by_fault(site):
    exits = site.job("exit 3", retries=1).start()
    missing = site.task(SlurmJobOperator, script="#!/no/such/python\n", poll_interval=0.2).start()
    exits.wait("up_for_retry", timeout=120)
    assert (cause_of(exits), exits.xcom["outcome"]["details"]["exit_code"]) == ("script", 3)
    assert "exited with 127" in str(missing.wait("failed", timeout=120).error)

    # It catches the signal and exits with 0, which must not pass for success.
    cancelled = site.job("trap 'exit 0' TERM; sleep 600 & wait", retries=1).start()
    site.lab.run("scancel", str(site.running(2)))
    assert cause_of(cancelled.wait("failed", timeout=120)) == "cancelled"


@pytest.mark.parametrize("site", ["real-local", "real-24.11-local"], indirect=True)
def test_a_signal_for_the_batch_shell_reaches_the_script(site):
    traps = "trap 'echo USR1 >>got' USR1; trap 'echo INT >>got; exit 0' INT; touch ready"
    task = site.job(f"{traps}; while :; do sleep 0.1; done").start()
    job_id, got = site.running(), site.folder / "got"
    wait_until((site.folder / "ready").exists, "the traps")
    site.lab.run("scancel", "--batch", "--signal=USR1", str(job_id))
    wait_until(got.exists, "the first signal")
    site.lab.run("scancel", "--batch", "--signal=INT", str(job_id))
    task.wait("success", timeout=120)
    assert got.read_text() == "USR1\nINT\n"


@each_site
def test_it_conforms(site):
    assert [check for check in verified() if not check.holds] == []


@each_client
def test_an_array_succeeds_only_if_every_element_does(site):
    good = site.job("true", options={"array": "0-4:2"}).start()
    bad = site.job("exit $((SLURM_ARRAY_TASK_ID == 1))", options={"array": "0-2%2"}).start()
    assert good.wait("success", timeout=120).result["elements"] == {"COMPLETED": 3}
    details = bad.wait("failed", timeout=120).xcom["outcome"]["details"]
    assert (details["elements"], details["failed_elements"]) == ({"COMPLETED": 2, "FAILED": 1}, ["1"])
    assert len(site.runs()) == 6


@each_site
def test_a_mark_the_deadline_and_the_cancel_operator_each_end_a_job(site):
    marked = site.job("sleep 600", deferrable=True).start()
    site.running()
    marked.wait("deferred").mark("failed")
    detached = site.job("sleep 600", wait_for_completion=False).run()
    sensor = site.task(SlurmJobSensor, job_id=detached, poke_interval=0.2).start()
    ended = site.task(CancelSlurmJobOperator, job_id=str(detached["job_id"]), poll_interval=0.2).run()
    assert ended == {"job_id": detached["job_id"], "state": "CANCELLED"}
    assert cause_of(sensor.wait("failed")) == "cancelled"
    late = site.job("sleep 600", timeout=3).start().wait("failed", timeout=120)
    assert late.xcom["outcome"]["kind"] == "timed_out"
    wait_until(lambda: set(site.jobs()) == {"CANCELLED"}, "all to have ended")


@each_client
def test_a_requeue_is_not_an_ending_and_a_persons_hold_is_respected(site):
    task = site.job('[ -n "$SLURM_RESTART_COUNT" ] || sleep 600').start()
    job_id = site.running()
    site.lab.run("scontrol", "requeuehold", str(job_id))
    wait_until(lambda: "is pending" in task.xcom.get("status", "") and "requeued 1" in task.xcom["status"], "the wait")
    site.lab.run("scontrol", "release", str(job_id))
    assert task.wait("success", timeout=180).result["restarts"] == 1
    assert site.runs() == [str(job_id)] * 2


@each_site
def test_a_controller_that_stalls_during_the_submission_runs_the_script_once(site, monkeypatch, caplog):
    from mlfleet.slurm.jobs.goal import SlurmJobGoal

    controller, start = site.lab.daemons["slurmctld"], SlurmJobGoal.start

    async def stalled(goal):
        monkeypatch.setattr(SlurmJobGoal, "start", start)
        controller.send(signal.SIGSTOP)
        try:
            return await start(goal)
        finally:
            controller.send(signal.SIGCONT)

    monkeypatch.setattr(SlurmJobGoal, "start", stalled)
    result = site.job("true").run(timeout=180)
    assert "timed out" in caplog.text
    assert site.runs() == [str(result["job_id"])]
    assert [state for state in site.jobs() if state != "CANCELLED"] == ["COMPLETED"]


@pytest.mark.parametrize("site", ["real-forgetful-ssh", "real-24.11-forgetful-rest", *ACCOUNTED], indirect=True)
def test_a_forgotten_ending_is_recovered_or_else_is_a_failure_that_says_so(site, request):
    wait = "until [ -e go ]; do sleep 0.1; done"
    tasks = {
        "good": site.job(wait, retries=2),
        "bad": site.job(f"{wait}; exit 3", retries=2, retry_failed_workload=False),
        "array": site.job(wait, options={"array": "0-1"}, retries=2),
        "trapped": site.job("trap 'exit 0' TERM; echo $SLURM_JOB_ID >trapped; sleep 600 & wait", retries=2),
    }
    for task in tasks.values():
        task.start()
    site.running(5)
    for task in tasks.values():
        wait_until(lambda task=task: " is running" in task.xcom.get("status", ""), "the task to wait")
        task.crash()
    site.lab.run("scancel", (site.folder / "trapped").read_text().strip())
    (site.folder / "go").touch()
    site.forgotten()

    accounting = "dbd" in request.node.name
    for name in ("good", "array"):
        task = tasks[name].start().wait(timeout=120)
        if site.rest and not accounting:
            assert (task.state, cause_of(task)) == ("failed", "unknown")
            continue
        assert (task.state, task.result["exit_code"]) == ("success", 0), task.error
        assert ("accounting" if accounting else "exit file") in task.xcom["status"]
        assert os.path.exists(task.result["output"].replace("%a", "0"))
        assert site.task(SlurmJobSensor, job_id=task.result["job_id"]).run()["state"] == "COMPLETED"
    if not accounting:
        assert "It may have succeeded" in str(tasks["trapped"].start().wait("failed").error)
    assert len(site.runs()) == 5
    if accounting or not site.rest:
        # A retry replaces a job that is known to have failed.
        assert cause_of(tasks["bad"].start().wait("failed", timeout=120)) == "script"
        assert len(site.runs()) == 6

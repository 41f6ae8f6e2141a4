"""What sites add to Slurm, as tables and on the slurmrestd stand-in. ``test_real_site.py`` has the real controller."""

import os
from pathlib import Path

import pytest

from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.sandbox.faults import Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm import SlurmJobSensor
from mlfleet.slurm.controller import Refused
from mlfleet.slurm.jobs.model import JobRecord, label
from mlfleet.slurm.jobs.refusals import NotNow, submission_error
from mlfleet.slurm.jobs.request import load_request
from mlfleet.slurm.jobs.submission import prepare
from tests.slurm.jobs.test_contract import finish, job, outcome, running, says, states

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
DRAINING = (2068, "Required partition not available (inactive or drain)")
THEIRS = {"script": "#!/bin/sh", "environment": ["A=1"], "name": "theirs"}
TOKEN = "mlfleet-0123456789abcdef-0"


@pytest.mark.parametrize(
    ("verdict", "remarks", "kind", "patience"),
    [
        ("Unspecified error", "No authentication; connection refused; partition not available", Refused, None),
        ("Access/permission denied", "Ask for an account", Refused, None),
        ("Invalid account or account/partition combination specified", "munge", Refused, None),
        (POLICY, "QOSMaxWallDurationPerJobLimit", Refused, None),
        (POLICY, "QOSMaxSubmitJobPerUserLimit", NotNow, None),
        (POLICY, "", NotNow, 1800),
        ("Unspecified error", "", NotNow, 15),
        (DRAINING[1], "", NotNow, None),
        ("I/O error writing script/environment to file", "", NotNow, None),
        ("Resource temporarily unavailable", "", NotNow, None),
        ("Socket timed out on send/recv operation", "Welcome", TryAgain, None),
        ("Protocol authentication error", "", WrongRequest, None),
    ],
)
def test_slurms_verdict_decides_and_the_sites_words_are_kept(verdict, remarks, kind, patience):
    error = submission_error(verdict, remarks, "sbatch")
    assert (type(error), getattr(error, "patience", None)) == (kind, patience)
    assert remarks in str(error)


@pytest.mark.parametrize(
    "comment",
    ["{}", "{} [site]", '{};{{"billing": 7}}', "site:{}}}", "mlfleet-ffffffffffffffff-3 elements=9 {{}} {} x"],
)
def test_a_job_is_ours_whatever_surrounds_its_label(comment):
    run_id = "mlfleet-aaaaaaaaaaaaaaaa-1 elements=2 {}"
    tags = OwnerTags(owner=Owner(deployment="tests", dag_id="d", task_id="t", run_id=run_id), request_hash="h")
    record = JobRecord(job_id=1, state="RUNNING", comment=comment.format(label(TOKEN, 4, tags)))
    assert (record.token, record.array_size, record.owner_tags) == (TOKEN, 4, tags)


def test_slurm_sees_the_burst_buffer_lines_at_the_top_of_a_script():
    script = "#!/bin/sh\n#DW jobdw capacity=1GB\n\n#SBATCH -N1\n#BB_LUA pool=a {x}\ntrue\n#BB late\n"
    tags = OwnerTags(owner=Owner(deployment="tests", dag_id="d", task_id="t", run_id="r"))
    sent = prepare(load_request(script, None, None), TOKEN, tags, "/jobs").script
    assert sent.startswith("#!/bin/sh\n#DW jobdw capacity=1GB\n#BB_LUA pool=a {x}\n{\n")


@pytest.mark.parametrize(
    ("refusal", "arguments", "ending"),
    [
        ((2050, POLICY), {}, ("no_capacity", "capacity")),
        ((-1, "Unspecified error"), {}, ("wrong_request", "request")),
        (DRAINING, {"queue_timeout": 600}, ("no_capacity", "capacity")),
        (DRAINING, {"timeout": 1800}, ("timed_out", "capacity")),
    ],
)
def test_a_wait_to_be_taken_is_deferred_and_bounded(slurm, airflow, clock, refusal, arguments, ending):
    slurm.batch.refusal = refusal
    task = airflow.task(job(deferrable=True, **arguments)).start().wait("deferred")
    clock.advance(minutes=31)
    assert outcome(task.wait("failed")) == ending
    assert refusal[1] in str(task.error)


def test_a_submit_limit_that_passes_lets_the_job_run_once(slurm, airflow, deferrable):
    slurm.batch.refusal = (2050, POLICY)
    task = says(airflow.task(job(deferrable=deferrable)).start(), "takes no job")
    slurm.batch.refusal = None
    finish(slurm, running(slurm))
    task.wait("success")
    assert states(slurm) == ["COMPLETED"]


def test_a_retry_has_a_queue_timeout_of_its_own(slurm, airflow):
    slurm.batch.refusal = DRAINING
    task = airflow.task(job(queue_timeout=0.05, retries=1)).start().wait("up_for_retry")
    sent = slurm.faults.count("SubmitJob")
    task.start().wait("failed")
    assert slurm.faults.count("SubmitJob") > sent


def test_the_grace_for_dynamic_nodes_counts_from_when_the_job_stopped_fitting(slurm, airflow, clock):
    slurm.batch.slots = 0
    task = says(airflow.task(job()).start(), "Resources")
    [waiting] = slurm.batch.jobs
    for reason in ("PartitionNodeLimit", "Resources", "PartitionConfig", "Resources"):
        waiting.reason = reason
        says(task, f"pending ({reason})")
        clock.advance(minutes=9)
    slurm.batch.slots = 1
    finish(slurm, running(slurm))
    task.wait("success")


@pytest.mark.parametrize(("second", "state"), [(("COMPLETED",), "success"), (("FAILED", 1), "failed")])
def test_a_heterogeneous_job_succeeds_only_if_every_component_does(slurm, airflow, second, state):
    for ending in (("COMPLETED",), second):
        component = slurm.cluster.jobs[slurm.batch.submit(THEIRS, "slurm")]
        component.leader_id = 1
        finish(slurm, component, *ending)
    airflow.task(lambda: SlurmJobSensor(task_id="wait", job_id=1)).start().wait(state)


def test_a_job_is_kept_from_a_federations_siblings_and_one_that_moved_is_refused(slurm, airflow):
    slurm.batch.slots = 0
    slurm.faults.add(Rule("UpdateJob", after=lambda _: setattr(slurm.batch.jobs[0], "revoked", True)))
    ours = airflow.task(job(retries=3)).start().wait("failed")
    assert slurm.batch.jobs[0].request["clusters"] == "lab"
    cancels = slurm.faults.count("CancelJob")
    sensor = airflow.task(lambda: SlurmJobSensor(task_id="wait", job_id=1)).start().wait("failed")
    assert cancels == slurm.faults.count("CancelJob") > 0
    assert all("another cluster of the federation" in str(task.error) for task in (ours, sensor))


def test_with_no_jobs_dir_all_that_a_job_writes_over_rest_is_private(connect, airflow, monkeypatch, tmp_path):
    monkeypatch.setattr("mlfleet.slurm.jobs.rest_queue._DEFAULT_JOBS_DIR", str(folder := tmp_path / "tmp"))
    folder.mkdir()
    with Slurmrestd(run_scripts=True) as slurm:
        connect({"slurm_default": slurm.connections()["slurm_default"] | {"extra": {}}})
        airflow.task(job(script="#!/bin/sh\necho secret | tee model")).run()
        wait_until(lambda: len(os.listdir(folder)) == 3, "the output, the exit file and the model")
    assert {path.stat().st_mode & 0o777 for path in Path(folder).iterdir()} == {0o600}

import pytest

from mlfleet.core.jobs.goal import JobState
from mlfleet.slurm.jobs.model import JobRecord
from mlfleet.slurm.jobs.status import JobStatus
from mlfleet.slurm.jobs.submission import read_exit_files
from mlfleet.slurm.jobs.tracking import last_runs

STOCKOUT = "mlfleet: ZONE_RESOURCE_POOL_EXHAUSTED: no room in us-central1-b"


def status(state, **facts):
    return JobStatus(record=JobRecord(**{"job_id": 7, "state": state, "nodes": "n1", "partition": "gpu"} | facts))


@pytest.mark.parametrize(
    ("state", "facts", "cause", "words"),
    [
        ("FAILED", {"exit_code": 3}, "script", "exited with 3 on n1"),
        ("FAILED", {"signal": 9, "reason": "JobLaunchFailure"}, "script", "killed by signal 9"),
        ("FAILED", {"signal": 53, "reason": "JobLaunchFailure"}, "request", "could not open its output file"),
        ("FAILED", {"signal": 52, "reason": "JobLaunchFailure"}, "node", "could not be launched"),
        ("FAILED", {"nodes": "", "reason": "BadConstraints"}, "request", "BadConstraints"),
        ("TIMEOUT", {}, "time_limit", "time limit"),
        ("OUT_OF_MEMORY", {}, "memory", "out of memory"),
        ("NODE_FAIL", {}, "node", "lost a node"),
        ("NODE_FAIL", {"admin_comment": STOCKOUT}, "capacity", "; ZONE_RESOURCE_POOL_EXHAUSTED: no room"),
        ("FAILED", {"exit_code": 1, "admin_comment": STOCKOUT}, "script", "exited with 1"),
        ("PREEMPTED", {}, "node", "preempted"),
        ("CANCELLED", {}, "cancelled", "was cancelled"),
    ],
)
def test_endings_are_sorted_by_fault(state, facts, cause, words):
    ended = status(state, **facts)
    assert (ended.state, ended.problem.cause) == (JobState.FAILED, cause)
    assert words in ended.problem.text


@pytest.mark.parametrize(
    ("reason", "partition", "cause"),
    [
        *((reason, "gpu", None) for reason in ("PartitionConfig", "PartitionNodeLimit", "BadConstraints")),
        ("PartitionTimeLimit", "gpu", "request"),
        ("QOSMaxWallDurationPerJobLimit", "gpu", "request"),
        ("AssocMaxGRESPerJob", "gpu", "request"),
        ("DependencyNeverSatisfied", "a,b", "request"),
        ("launch failed requeued held", "gpu", "node"),
        ("PartitionConfig", "small,large", None),
        *((reason, "gpu", None) for reason in ("Resources", "PartitionDown", "QOSMaxJobsPerUserLimit", "JobHeldAdmin")),
        ("Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions", "gpu", None),
    ],
)
def test_only_a_reason_that_never_passes_is_an_obstacle(reason, partition, cause):
    obstacle = status("PENDING", reason=reason, partition=partition).obstacle
    assert (obstacle and obstacle.cause) == cause


def test_a_waiting_job_shows_its_reason_its_expected_start_and_what_a_resume_told_it():
    waiting = status("PENDING", reason="BeginTime", restarts=1, admin_comment=STOCKOUT).model_dump()
    waiting["record"]["started_at"] = "2026-03-01T12:30:59Z"
    assert JobStatus.model_validate(waiting).progress == (
        "pending (BeginTime), expected to start at 2026-03-01 12:30 UTC; requeued 1 time; "
        "ZONE_RESOURCE_POOL_EXHAUSTED: no room in us-central1-b"
    )


@pytest.mark.parametrize(
    ("text", "states"),
    [
        ("t 7 - 0 7 0 0 1 2 0 n1 .\n", ["COMPLETED"]),
        ("t 7 - 0 7 0 1 1 2 0 n1 .\n", ["UNKNOWN"]),
        ("t 7 - 0 7 143 1 1 2 0 n1 .\n", ["TERMINATED"]),
        ("t 7 - 0 7 running 0 1 1 0 n1 .\n", ["UNKNOWN"]),
        ("t 7 - 0 7 0 0 1 2 0 n", []),
        ("t 3 7 9 5 0 0 1 2 0 n1 .\n", []),
        ("t 7 - 0 7 0 0 1 2 0 n1 .\nother 7 - 0 7 1 0 1 2 0 n1 .\n", []),
    ],
)
def test_only_a_whole_exit_file_of_an_undisturbed_run_shows_success(text, states):
    assert [record.state for record in read_exit_files(text, 7)[0]] == states


def test_accounting_gives_the_last_run_of_our_job_and_not_another_with_its_id():
    known = JobRecord(job_id=7, state="PENDING", name="ours", comment="mlfleet-0123456789abcdef-0 elements=0 {}")
    runs = [("ours", "NODE_FAIL"), ("ours", "FAILED"), ("theirs", "COMPLETED")]
    [last] = last_runs([JobRecord(job_id=7, name=name, state=state) for name, state in runs], known)
    assert (last.state, last.restarts) == ("FAILED", 1)

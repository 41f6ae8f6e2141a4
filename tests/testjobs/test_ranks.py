"""Whose fault a job's ending is, by its ranks' records and last lines."""

import pytest

from mlfleet.testjobs.judge.ranks import Ranks
from mlfleet.testjobs.model import JobEnding, Verdict
from mlfleet.testjobs.runner.records import Lines, RankRecord, Recorded
from tests.testjobs.samples import expectation

FAILED = JobEnding(failure=Verdict.TEST_FAILED, message="it exited with 143")
COMPLETED = JobEnding()


def raised(exception, tag=""):
    lines = ["step 1", "Traceback (most recent call last):", '  File "t.py", line 1, in <module>', "    f()", exception]
    return "\n".join(tag + line for line in lines)


def trouble(ending, *ranks, **test):
    """Each rank is what it printed and the fields of its record, or None for one that left no sign."""
    gathered = Ranks()
    for number, (text, fields) in ((number, rank) for number, rank in enumerate(ranks) if rank):
        record = RankRecord(rank=number, ranks=len(ranks), host=f"h{number}", **fields)
        gathered.take(Lines(number, text.split("\n")))
        gathered.take(Recorded(record, whole=record.status is not None and "lost" not in text))
    return gathered.trouble(expectation(**{"runner": True} | test), ending)


FINE = ("done", {"status": 0})
ENDED = ("waiting", {"status": -15, "stopped": True, "ended_at": 1})
PEERLESS = (raised("RuntimeError: Connection closed by peer [10.0.0.2]:4"), {"status": 1, "ended_at": 1})
GUILTY = (raised("ValueError: bad batch", "[rank1]: ") + "\n[W] teardown", {"status": 1, "ended_at": 2})


@pytest.mark.parametrize(
    ("ending", "ranks", "reason"),
    [
        (FAILED, [ENDED, GUILTY], "rank 1 on h1 exited with 1: ValueError: bad batch"),
        (FAILED, [PEERLESS, GUILTY], "rank 1 on h1 exited with 1: ValueError: bad batch"),
        (FAILED, [("waiting", {}), GUILTY], "rank 1 on h1 exited with 1: ValueError: bad batch"),
        (FAILED, [PEERLESS, (GUILTY[0], ENDED[1])], "rank 1 on h1 raised: ValueError: bad batch; it exited with 143"),
        (FAILED, [("late", {"status": 2, "ended_at": 3}), GUILTY], "rank 1 on h1 exited with 1: ValueError: bad batch"),
        (COMPLETED, [FINE, GUILTY], "rank 1 on h1 exited with 1: ValueError: bad batch"),
        (COMPLETED, [ENDED], "the script was killed by signal 15 (Terminated): waiting"),
        (FAILED, [("1%\r2%", {"status": -9})], "the script was killed by signal 9 (Killed): 2%; it exited with 143"),
        (FAILED, [(raised("OSError: retried") + "\nstep" * 70, {"status": 3})], "the script exited with 3: step"),
    ],
)
def test_the_rank_that_failed_first_is_quoted(ending, ranks, reason):
    found = trouble(ending, *ranks)
    assert (found.verdict, found.reason) == (Verdict.TEST_FAILED, reason)


def test_a_job_whose_ranks_were_all_stopped_keeps_the_backends_account():
    assert trouble(FAILED, ENDED, ENDED) is None
    assert trouble(JobEnding(failure=Verdict.INFRASTRUCTURE_FAILED), PEERLESS, GUILTY) is None


@pytest.mark.parametrize(
    ("ranks", "instances", "verdict"),
    [
        ([FINE, FINE], 2, None),
        ([None], 1, Verdict.TEST_FAILED),
        ([FINE], 2, Verdict.TEST_FAILED),
        ([("", {"status": 1, "not_launched": True})], 1, Verdict.TEST_FAILED),
        ([FINE, None], 2, Verdict.INFRASTRUCTURE_FAILED),
        ([FINE, ("loss=0.1", {})], 2, Verdict.INFRASTRUCTURE_FAILED),
        ([("a line was lost", {"status": 0}), FINE], 2, Verdict.INFRASTRUCTURE_FAILED),
    ],
)
def test_a_completed_job_passes_only_with_every_ranks_whole_output(ranks, instances, verdict):
    found = trouble(COMPLETED, *ranks, instances=instances)
    assert (found and found.verdict) == verdict


@pytest.mark.parametrize("runner", [True, False])
@pytest.mark.parametrize(
    ("text", "broke"),
    [
        (raised("RuntimeError: CUDA error: uncorrectable ECC error encountered"), True),
        ("  what():  CUDA error: uncorrectable NVLink error detected during the execution" + "\nframe #1" * 30, True),
        (raised("XlaRuntimeError: INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE"), True),
        ("Unable to determine the device handle for GPU 0: GPU is lost.  Reboot the system", True),
        (raised("torch.OutOfMemoryError: CUDA out of memory"), False),
        (raised("RuntimeError: CUDA error: an illegal memory access was encountered"), False),
        ("Uncorrectable ECC errors: 0\nfailed", False),
        ("checking that no GPU has fallen off the bus\n" + raised("AssertionError"), False),
    ],
)
def test_only_a_broken_device_is_the_hosts_fault(text, broke, runner):
    found = trouble(FAILED, PEERLESS, (text, {"status": 1, "ended_at": 2}), runner=runner)
    assert bool(found and found.host_broke) == broke
    assert bool(found and found.verdict is Verdict.INFRASTRUCTURE_FAILED) == broke


def test_a_hang_gives_each_ranks_place_in_the_users_code():
    def hung(function):
        stack = [
            "Thread 0x02 (most recent call first):",
            '  File "/code/t.py", line 1 in monitor',
            "Current thread 0x01 (most recent call first):",
            '  File "/env/lib/python3.11/site-packages/torch/c10d.py", line 9 in all_reduce',
            f'  File "/code/t.py", line 7 in {function}',
        ]
        return "\n".join(stack), {"status": -6, "silent_for": 60}

    found = trouble(FAILED, hung("step"), hung("load"), hung("step"))
    assert found.reason.endswith("of 60 s: ranks 0, 2 at t.py:7 in step; rank 1 at t.py:7 in load")
    assert [line for line in found.lines if "stack" in line] == ["The stack of ranks 0, 2:", "The stack of rank 1:"]

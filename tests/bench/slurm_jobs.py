"""Slurm jobs beside submitit, on one real controller: what waiting costs, and what lost replies leave behind.

The nodes stay powered down, so no job starts. Give sizes as arguments for a quick run.
"""

import asyncio
import os
import re
import statistics
import sys
import time
from contextlib import suppress
from datetime import timedelta

from tests.bench._setup import go_offline, table

POLLS = 5
LOST = 20
SCRIPT = "#!/bin/sh\ntrue\n"
LATER = "now+1day"
# Each command is logged. While the file "lose" is there, sbatch makes its job and then reports a time-out.
SHIM = """#!/bin/sh
cd {folder}; echo {program} >>commands
if [ {program} = sbatch ] && rm lose 2>/dev/null; then
  bin/sbatch "$@" >/dev/null
  echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2; exit 1
fi
exec bin/{program} "$@"
"""


class Meter:
    """Count the controller's requests by its own statistics, and the calls of sacct, which go to slurmdbd."""

    def __init__(self, lab):
        self.lab, self.shims = lab, lab.folder / "shims"
        self.shims.mkdir()
        (lab.folder / "commands").touch()
        for program in ("sbatch", "squeue", "scontrol", "scancel", "sacct", "srun"):
            (self.shims / program).write_text(SHIM.format(folder=lab.folder, program=program))
            (self.shims / program).chmod(0o755)

    def read(self):
        counts = re.findall(r"(REQUEST_\w*JOB\w*) +\( *\d+\) +count:(\d+)", self.lab.run("sdiag"))
        return sum(int(count) for _, count in counts), (self.lab.folder / "commands").read_text().count("sacct")

    def each(self, before, times):
        return [f"{(now - then) / times:.3g}" for now, then in zip(self.read(), before, strict=True)]

    def queued(self):
        return len(self.lab.run("squeue", "--noheader").splitlines())

    def empty_queue(self):
        self.lab.run("scancel", "--partition=batch")


async def ours(meter, size):
    from mlfleet.core.clock import utcnow
    from mlfleet.core.identity import Owner
    from mlfleet.core.reconcile.goal import Terms
    from mlfleet.core.reconcile.loop import Loop
    from mlfleet.core.reconcile.steps import Wait
    from mlfleet.slurm import SlurmJobOperator

    async def nothing(*_):
        pass

    operator, loops = SlurmJobOperator(task_id="job", script=SCRIPT, options={"begin": LATER}), []
    before = meter.read()
    for number in range(size):
        owner = Owner(deployment="bench", dag_id=f"dag{size}", task_id="job", run_id="run", map_index=number)
        goal = operator.goal(Terms(owner=owner, started_at=utcnow()), {})
        goal.memory = goal.begin(None)
        loops.append(Loop(goal, publish=nothing, save=nothing))
        await loops[-1].run(leave_to_wait=True)
    submitting, before, seconds = meter.each(before, size)[0], meter.read(), []
    for _ in range(POLLS):
        began = time.perf_counter()
        steps = await asyncio.gather(*(loop.run(leave_to_wait=True) for loop in loops))
        seconds.append(time.perf_counter() - began)
        assert all(isinstance(step, Wait) and "is pending" in step.reason for step in steps)
    return [submitting, *meter.each(before, POLLS), f"{statistics.median(seconds):.3f}"]


def executor(lab):
    import submitit

    theirs = submitit.SlurmExecutor(lab.folder / "submitit")
    theirs.update_parameters(additional_parameters={"begin": LATER})
    return theirs


def theirs(meter, size):
    before, submit = meter.read(), executor(meter.lab).submit
    jobs = [submit(abs, number) for number in range(size)]
    submitting, seconds = meter.each(before, size)[0], []
    while any(job.get_info("force" if job is jobs[0] else "cache").get("State") != "PENDING" for job in jobs):
        time.sleep(1)  # Accounting lags.
    before = meter.read()
    for _ in range(POLLS):
        began = time.perf_counter()
        jobs[0].watcher.update()
        assert not any(job.done() for job in jobs)
        seconds.append(time.perf_counter() - began)
    jobs[0].watcher.clear()
    return [submitting, *meter.each(before, POLLS), f"{statistics.median(seconds):.3f}"]


def lost_replies(meter, submit, cancel):
    """Return how many jobs could run after the submissions, and after the caller has cancelled all that it knows."""
    known = []
    for _ in range(LOST):
        (meter.lab.folder / "lose").touch()
        known.append(submit())
    queued = meter.queued()
    for job in filter(None, known):
        cancel(job)
    left = meter.queued()
    meter.empty_queue()
    return [sum(map(bool, known)), queued, left]


def losses(meter):
    from submitit.core.utils import FailedJobError

    from mlfleet.sandbox.simulator import Simulator
    from mlfleet.slurm import CancelSlurmJobOperator, SlurmJobOperator

    def submitit_with(tries):
        for _ in range(tries):
            with suppress(FailedJobError):
                return executor(meter.lab).submit(abs, 1)
        return None

    with Simulator() as airflow:

        def run(operator, **arguments):
            return airflow.task(
                lambda: operator(task_id="job", poll_interval=timedelta(seconds=0.1), **arguments)
            ).run()

        request = {"script": SCRIPT, "options": {"begin": LATER}, "wait_for_completion": False}
        mine = lost_replies(
            meter, lambda: run(SlurmJobOperator, **request), lambda job: run(CancelSlurmJobOperator, job_id=job)
        )
    return [
        ["mlfleet", *mine],
        ["submitit", *lost_replies(meter, lambda: submitit_with(1), lambda job: job.cancel())],
        ["submitit, retried once", *lost_replies(meter, lambda: submitit_with(2), lambda job: job.cancel())],
    ]


def main():
    folder = go_offline()
    from mlfleet.core.clients.shared import run_sync
    from mlfleet.sandbox.environment import connection_variables
    from mlfleet.sandbox.private_slurm import find, why_not
    from tests.slurm.controller.lab import Lab

    if reason := why_not() or (not (find("slurmdbd") and find("mariadbd")) and "install slurmdbd and mariadb-server"):
        print(f"Skipped slurm_jobs: {reason}")
        return
    # submitit reads every state from accounting.
    with Lab(folder / "slurm", accounting=True) as lab:
        meter, rows = Meter(lab), []
        os.environ.update(connection_variables({"slurm_default": lab.connection(bin_dir=str(meter.shims))}))
        os.environ.update(SLURM_CONF=str(lab.conf), PATH=f"{meter.shims}:{os.environ['PATH']}")
        for size in map(int, sys.argv[1:] or (100, 1000)):
            for name, measure in (("mlfleet", lambda *given: run_sync(ours(*given))), ("submitit", theirs)):
                rows.append([name, size, *measure(meter, size)])
                meter.empty_queue()
        columns = ["requests a submission", "controller requests a poll", "sacct calls a poll", "seconds a poll"]
        table(["tool", "waiting jobs", *columns], rows)
        table([f"{LOST} lost replies", "jobs known", "jobs queued", "left after cancelling those known"], losses(meter))


if __name__ == "__main__":
    main()

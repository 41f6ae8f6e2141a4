"""Our trigger beside the Amazon provider's, against the same stand-in. See docs/benchmarks.md for the method."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.environment import connection_variables
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from tests.bench._jobs import CONFIG, WatchedSageMaker
from tests.bench._setup import go_offline, table

POLL = 30
STOCK = "airflow.providers.amazon.aws.triggers.sagemaker.SageMakerTrigger"


@dataclass(frozen=True)
class Scenario:
    waits: int
    limited: bool = False
    newer_jobs: int = 0
    polls: int = 1

    def __str__(self):
        limits = ", limited" if self.limited else ""
        return f"{self.waits:,}{limits}" + (f", behind {self.newer_jobs:,}" if self.newer_jobs else "")


PLAIN, LIMITED, OLD = Scenario(1000), Scenario(1000, limited=True, polls=3), Scenario(1, newer_jobs=20_000)
RUNS = [(each, side) for each in (Scenario(100), PLAIN, LIMITED, OLD) for side in ("stock", "ours")]
RUNS.append((Scenario(10_000), "ours"))


def one_real_deferral():
    """Run the operator until it defers, and return its trigger, so that the benchmark waits as a task would."""
    from mlfleet.sagemaker import TrainingJobOperator
    from mlfleet.sandbox.simulator import Simulator

    options = {"config": CONFIG, "poll_interval": POLL, "print_log": False, "deferrable": True}
    with stand_in(), Simulator() as airflow:
        task = airflow.task(lambda: TrainingJobOperator(task_id="train", **options)).start().wait("deferred")
        return task._life.trigger.serialize()


@contextmanager
def stand_in():
    with AwsStandIn() as aws, WatchedSageMaker(aws) as sagemaker:
        os.environ.update(connection_variables(aws.connections()))
        yield sagemaker


def triggers_for(side, jobs, deferral):
    if side == "stock":
        return STOCK, [{"job_name": job.name, "job_type": "Training", "waiter_delay": POLL} for job in jobs]
    from mlfleet.core.airflow.internals import decrypt, encrypt

    path, kwargs = deferral
    goal_class, goal, *_ = json.loads(decrypt(kwargs["packed"]))

    def retarget(job):
        created_at = datetime.fromtimestamp(job.created_at, UTC).isoformat()
        return goal | {"memory": goal["memory"] | {"name": job.name, "arn": job.arn, "created_at": created_at}}

    name = goal["memory"]["name"]
    texts = (json.dumps([goal_class, retarget(job)]).replace(name, job.name) for job in jobs)
    return path, [kwargs | {"packed": encrypt(text)} for text in texts]


@contextmanager
def waiter(triggers):
    """Start the waits, and yield a function that returns the process's figures."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "triggers.json").write_text(json.dumps(triggers))
        command = [sys.executable, "-m", "tests.bench._waiter", str(path)]
        env = os.environ | {"AIRFLOW__LOGGING__LOGGING_LEVEL": "CRITICAL"}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as child:

            def figures():
                print(file=child.stdin, flush=True)
                return json.loads(child.stdout.readline())

            try:
                yield figures
            finally:
                child.kill()


def measure(scenario, side, deferral):
    with stand_in() as sagemaker:
        long_ago = time.time() - 50_000
        jobs = [sagemaker.add_job(f"job-{n}", created_at=long_ago + n) for n in range(scenario.waits)]
        for n in range(scenario.newer_jobs):
            sagemaker.add_job(f"other-{n}", created_at=long_ago + scenario.waits + n)
        if scenario.limited:
            sagemaker.faults.limit("sagemaker.DescribeTrainingJob", 5)
            sagemaker.faults.limit("sagemaker.ListTrainingJobs", 2)

        def started():
            # Under a limit the stock trigger may never get all its answers, so asking for each is enough.
            asked = {call.body for call in sagemaker.faults.calls} if scenario.limited else ()
            return len(asked) >= len(jobs) or all(sagemaker.told_at[job.name] for job in jobs)

        with waiter(triggers_for(side, jobs, deferral)) as figures:
            wait_until(started, "every wait to start", 1200, interval=0.2)
            cpu = figures()["cpu"]
            time.sleep(1)
            since = time.monotonic()
            until = since + scenario.polls * POLL
            time.sleep(until - since)
            last = figures()
        assert not last["ended"], "a trigger ended although its job is still running"
        calls = sagemaker.status_calls(since, until)
        # Counted by answers, not by the clock: a trigger that falls behind must not look thriftier for it.
        rounds = sum(since <= at < until for job in jobs for at in sagemaker.told_at[job.name]) / len(jobs)
        return last | {
            "cpu": cpu,
            "calls": len(calls) / rounds,
            "throttled": sum(call.fault is Fault.THROTTLE for call in calls) / max(len(calls), 1),
            "unobserved": sum(sagemaker.longest_silence(job.name, since, until) >= 2 * POLL for job in jobs),
        }


def targets(results):
    ours, stock, many = results[PLAIN, "ours"], results[PLAIN, "stock"], results[Scenario(10_000), "ours"]
    limited, old = results[LIMITED, "ours"], [results[OLD, side]["calls"] for side in ("ours", "stock")]
    for what, key, share in (("Status calls", "calls", 60), ("Memory", "megabytes", 30), ("CPU to start", "cpu", 20)):
        yield what, f"at most 1/{share} of stock", f"1/{stock[key] / ours[key]:.0f}", ours[key] * share <= stock[key]
    yield "Longest stall", "under 0.2 s", f"{ours['stall']:.2f} s", ours["stall"] < 0.2
    yield "Throttled when limited", "under 2%", f"{limited['throttled']:.1%}", limited["throttled"] < 0.02
    yield "Unobserved for two polls", "0", limited["unobserved"], not limited["unobserved"]
    yield "Calls for one old job", f"at most {old[1]:g}", f"{old[0]:g}", old[0] <= old[1]
    growth = [many[key] / ours[key] for key in ("calls", "megabytes", "cpu")]
    shown = ", ".join(f"{each:.1f}" for each in growth)
    yield "Ten times the waits: calls, memory, CPU", "at most 11 times", shown, max(growth) <= 11


def main():
    go_offline()
    deferral = one_real_deferral()
    only = sys.argv[1:]
    results = {run: measure(*run, deferral) for run in RUNS if not only or run[1] in only}
    table(
        ("Waits", "Trigger", "Calls a poll", "Throttled", "Unobserved", "Memory, MB", "CPU to start, s", "Stall, s"),
        [
            (
                *run,
                f"{got['calls']:,.0f}",
                f"{got['throttled']:.0%}",
                got["unobserved"] if run[0].limited else "",
                f"{got['megabytes']:,.0f}",
                f"{got['cpu']:.1f}",
                f"{got['stall']:.2f}",
            )
            for run, got in results.items()
        ],
    )
    if not only:
        rows = [(*row, "met" if met else "MISSED") for *row, met in targets(results)]
        table(("At 1,000 waits", "Target", "Measured", ""), rows)


if __name__ == "__main__":
    main()

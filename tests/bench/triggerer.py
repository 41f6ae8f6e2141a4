"""The calls and the memory of a real triggerer that holds 200 deferred tasks, half operators and half sensors."""

import time

from mlfleet.sandbox.airflow_home import AirflowHome
from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.live import LiveAirflow
from mlfleet.sandbox.processes import wait_until
from tests.bench._jobs import CONFIG, WatchedSageMaker
from tests.bench._setup import go_offline, table

EACH, POLL, POLLS = 100, 30, 2
DAG_FILE = f"""
from airflow.sdk import DAG
from mlfleet.sagemaker import TrainingJobOperator, TrainingJobSensor

with DAG("waits", max_active_tasks=1000, default_args={{"deferrable": True, "print_log": False}}):
    TrainingJobOperator.partial(task_id="train", poll_interval={POLL}).expand(config=[{CONFIG!r}] * {EACH})
    names = [f"job-{{n}}" for n in range({EACH})]
    TrainingJobSensor.partial(task_id="watch", poke_interval={POLL}).expand(job_name=names)
"""


def megabytes(airflow):
    return sum(process.memory_info().rss for process in airflow.children["triggerer"].family()) / 2**20


def main():
    folder = go_offline()
    (dags := folder / "dags").mkdir()
    (dags / "waits.py").write_text(DAG_FILE)
    with AwsStandIn() as aws, WatchedSageMaker(aws) as sagemaker:
        for number in range(EACH):
            sagemaker.add_job(f"job-{number}")
        with LiveAirflow(AirflowHome(folder / "airflow", dags, aws.connections())) as airflow:
            run = airflow.trigger("waits")
            idle = megabytes(airflow)

            def deferred():
                return airflow.api("GET", f"{run.path}/taskInstances", state="deferred", limit=1)["total_entries"]

            wait_until(lambda: deferred() == 2 * EACH, "every task to defer", 3000, interval=5)
            time.sleep(POLL / 2)
            since = time.monotonic()
            time.sleep(POLLS * POLL)
            until, held = time.monotonic(), megabytes(airflow)
            assert deferred() == len(sagemaker.jobs) == 2 * EACH
            stalls = airflow.children["triggerer"].log.read_text().count("async thread was blocked")
        calls = [call.operation for call in sagemaker.status_calls(since, until)]
        silence = max(sagemaker.longest_silence(name, since, until) for name in sagemaker.jobs)
    rows = [
        (f"{name} a poll", calls.count(f"sagemaker.{name}") / POLLS)
        for name in ("ListTrainingJobs", "DescribeTrainingJob")
    ]
    rows += [("Longest time unobserved, s", f"{silence:.0f}"), ("Memory growth, MB", f"{held - idle:.0f}")]
    table((f"A real triggerer, {2 * EACH} tasks", ""), [*rows, ("Stalls that Airflow logged", stalls)])


if __name__ == "__main__":
    main()

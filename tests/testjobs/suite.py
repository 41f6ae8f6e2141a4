"""Whole runs of the suite in the simulator. The train tasks are played: each leaves a result and a log."""

import time
from datetime import timedelta
from functools import partial
from itertools import count

from airflow.sdk import BaseOperator

from mlfleet.sagemaker.api import TRAINING
from mlfleet.testjobs import PlanRerunsOperator, PlanTestsOperator, ReportOperator, VerdictOperator
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.run.results import ROUNDS
from tests.testjobs.samples import DONE, NOON, training


class Suite:
    def __init__(self, aws, airflow):
        self.airflow = airflow
        self.s3, self._logs = aws.client("s3"), aws.client("logs")
        self.s3.create_bucket(Bucket="artifacts")
        self._logs.create_log_group(logGroupName=TRAINING.log_group)
        self._numbers = count(1)
        self.run_id = "run"
        #: The names of the tests that had a job in the last run, in order.
        self.jobs = []

    def task(self, operator, task_id, index=-1, **arguments):
        return self.airflow.task(partial(operator, task_id=task_id, **arguments), run_id=self.run_id, map_index=index)

    def leave(self, task_id, state, index=-1, **xcom):
        task = self.task(BaseOperator, task_id, index)
        task.state = state
        task.xcom.update(xcom)

    def finish(self, operator, task_id, index=-1, **arguments):
        task = self.task(operator, task_id, index, **arguments).start().wait()
        if task.state == "success":
            task.xcom["return_value"] = task.result
        return task

    def train(self, group, index, planned, *logs, outcome=DONE, **changes):
        """Leave a job that printed these logs, one for each instance."""
        name = f"job-{next(self._numbers)}"
        for number, log in enumerate(logs, 1):
            where = {"logGroupName": TRAINING.log_group, "logStreamName": f"{name}/algo-{number}-1767225600"}
            self._logs.create_log_stream(**where)
            events = [{"timestamp": int(time.time() * 1000), "message": line} for line in log.split("\n")]
            self._logs.put_log_events(**where, logEvents=events)
        output = f"{planned['test']['folder']}{name}/output/output.tar.gz"
        job = training(job_name=name, instance_type=planned["instance_type"], output_uri=output) | changes
        left = {"return_value": job} if outcome == DONE else {}
        left["outcome"] = outcome if outcome == DONE else outcome | {"details": outcome["details"] | job}
        self.leave(f"{group}.train", "success" if outcome == DONE else "failed", index, **left)
        return job

    def run(self, document, logs, *, rounds=ROUNDS, **asked):
        """Run the matrix, and return the report task. ``logs`` has what each test's jobs print, in order."""
        self.run_id, self.jobs = f"run-{next(self._numbers)}", []
        logs = {name: iter(texts) for name, texts in logs.items()}
        for its_round in rounds:
            if its_round is ROUNDS[0]:
                planner = self.finish(PlanTestsOperator, "plan", matrix=document, **asked)
            else:
                planner = self.finish(PlanRerunsOperator, its_round.planner)
            assert planner.state == "success", planner.error
            for index, planned in enumerate(planner.result):
                self.jobs.append(planned["test"]["name"])
                printed = next(logs[self.jobs[-1]])
                job = printed if isinstance(printed, dict) else {"log": printed}
                self.train(its_round.group, index, planned, job.pop("log"), **job)
                self.finish(VerdictOperator, f"{its_round.group}.verdict", index, test=planned["test"])
        return self.report()

    def report(self):
        return self.finish(ReportOperator, "report")

    def keys(self, prefix="runs/history/"):
        return [each["Key"] for each in self.s3.list_objects_v2(Bucket="artifacts", Prefix=prefix).get("Contents", ())]

    def read(self, key):
        return self.s3.get_object(Bucket="artifacts", Key=key)["Body"].read()

    def seed(self, values, name="one", **fields):
        """Store a record for each value of ``speed``, on the nights up to ``NOON``."""
        for night, value in enumerate(values):
            test = {"name": name, "instance_type": "ml.m5.large", "verdict": "passed", "image": "image"} | fields
            record = RunRecord(
                run_id=f"night-{night}",
                started_at=NOON - timedelta(days=len(values) - night),
                tests=[test | {"metrics": [{"name": "speed", "value": value}]}],
            )
            key = f"runs/history/runs/{record.file_name}"
            self.s3.put_object(Bucket="artifacts", Key=key, Body=record.model_dump_json())

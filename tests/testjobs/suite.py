"""Whole runs of the suite in the simulator. The jobs are played: each ends at once, and leaves a log."""

import time
from datetime import timedelta
from functools import partial
from itertools import count

from airflow.sdk import BaseOperator

from mlfleet.core.errors import FleetError
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.sagemaker.api import TRAINING
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.testjobs.backends.sagemaker import SageMakerBackend
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.run.operators import PlanTestsOperator, ReportOperator, RunTestOperator
from tests.testjobs.samples import DONE, NOON, failure, matrix, training

_ONE_TOO_MANY = {"log": "", "outcome": failure("work_failed", "this job was not expected")}


class Suite:
    def __init__(self, aws, airflow, monkeypatch):
        self.airflow, self._monkeypatch = airflow, monkeypatch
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
        return self.ended(self.task(operator, task_id, index, **arguments).start())

    def ended(self, task, timeout=60):
        if task.wait(timeout=timeout).state == "success":
            task.xcom["return_value"] = task.result
        return task

    def plan(self, document, **asked):
        self.run_id, self.jobs = f"run-{next(self._numbers)}", []
        plan = self.finish(PlanTestsOperator, "plan", matrix=document, **asked)
        assert plan.state == "success", plan.error
        return plan

    def train(self, index=0, **arguments):
        return self.task(RunTestOperator, "test.train", index, **{"retry_delay": 0} | arguments)

    def play(self, jobs):
        """Have each test's jobs go as given, in order: what one prints, or the arguments of ``leave_job``.

        In place of a list, a function may give each job, from the planned test that it runs.
        """
        suite, left = self, {name: each if callable(each) else iter(each) for name, each in jobs.items()}

        def goal(backend, planned, order, terms):
            class Played(TrainingGoal):
                async def observe(self):
                    suite.jobs.append(planned.test.name)
                    given = left[planned.test.name]
                    job = given(planned) if callable(given) else next(given, _ONE_TOO_MANY)
                    return suite.leave_job(planned, order, **job if isinstance(job, dict) else {"log": job})

                def decide(self, ending, now):
                    return ending

            return Played(terms=terms, request_hash="")

        self._monkeypatch.setattr(SageMakerBackend, "goal", goal)

    def leave_job(self, planned, order, log, outcome=DONE, files=None, **changes):
        """Leave a job that printed ``log``, or a list with one for each instance, and wrote ``files``."""
        name = f"job-{next(self._numbers)}"
        for number, text in enumerate([log] if isinstance(log, str) else log, 1):
            where = {"logGroupName": TRAINING.log_group, "logStreamName": f"{name}/algo-{number}-1767225600"}
            self._logs.create_log_stream(**where)
            events = [{"timestamp": int(time.time() * 1000), "message": line} for line in text.split("\n")]
            for start in range(0, len(events), 6000):
                self._logs.put_log_events(**where, logEvents=events[start : start + 6000])
        output = f"{planned.test.folder}{name}/output/output/"
        for path, content in (files or {}).items():
            self.s3.put_object(Bucket="artifacts", Key=output.removeprefix("s3://artifacts/") + path, Body=content)
        instance_type = order.instance_type or planned.test.instance_type
        job = training(job_name=name, instance_type=instance_type, output_uri=output) | changes
        if outcome == DONE:
            return Done("Completed", job)
        return Fail(FleetError.from_json(outcome | {"details": outcome["details"] | job}))

    def run(self, document, jobs, **asked):
        """Run the matrix, and return the report task. ``jobs`` is as for ``play``."""
        planned = self.plan(document, **asked).result
        self.play(jobs)
        self.trains = [self.ended(self.train(index).start()) for index in range(len(planned))]
        report = self.report()
        assert "this job was not expected" not in report.xcom.get("html", "")
        return report

    def judge(self, job, **fields):
        """Return the result of a test with these fields and this one job."""
        self.plan(matrix({"name": "one"} | fields, reshard=None))
        self.play({"one": [job]})
        train = self.ended(self.train().start())
        assert "return_value" in train.xcom, train.error
        return train.xcom["return_value"]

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

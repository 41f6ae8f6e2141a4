"""A test whose first job fails and whose retry passes, so that each call between two jobs has its mishaps."""

import os
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow.sdk import BaseOperator

from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.simulator import Simulator
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm.controller.commands import Commands, run_here
from mlfleet.slurm.controller.settings import ConnectionSettings
from mlfleet.slurm.jobs.files import ClusterFiles
from mlfleet.slurm.jobs.goal import SlurmJobGoal
from mlfleet.testjobs.backends.slurm import goal
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.run.operators import PlanTestsOperator, RunTestOperator
from tests.janitor.yard import BUCKET, TYPE
from tests.sweep.endpoints import WithEndpoints
from tests.sweep.harness import Scenario
from tests.sweep.training import TrainingOnItsOwnTicket
from tests.testjobs.samples import matrix

FAILS_ONCE = """
import os, sys
sys.exit(0 if os.path.exists(sys.argv[-1]) else open(sys.argv[-1], "w").close() or 1)
"""


class _Experiment:
    operator, withdraws, file_argument = RunTestOperator, True, None

    def plan(self, test):
        artifacts = f"s3://{BUCKET}/runs"
        document = matrix({"name": "one", "retries": 1} | test, reshard=None, poll_interval=0.02)
        document |= {"artifacts": artifacts, "pool_bucket": BUCKET}
        self.document = document
        with Simulator() as airflow:
            plan = airflow.task(lambda: PlanTestsOperator(task_id="plan", matrix=document), run_id="run")
            plan.run()
        # The sweep's task is not mapped.
        self.published = plan.xcom | {"test_-1": plan.xcom["test_0"]}

    def rehearse(self, airflow):
        airflow.task(lambda: BaseOperator(task_id="plan"), run_id="run").xcom.update(self.published)

    def is_swept_elsewhere(self, point):
        """The calls of one job, and of its ticket, are those of its system's own operator."""
        return "/runs/" not in point.target

    def edited(self):
        return {}

    def billed(self, result):
        return [job["job_name"] for job in result["jobs"]]


class ExperimentOnSageMaker(_Experiment, TrainingOnItsOwnTicket):
    def furnish(self, yard):
        self.plan({})

    def arguments(self):
        return {"retry_delay": 0}

    def finish(self, job):
        if len(self.jobs) == 1:
            self.sagemaker.move(job.name, "Failed", reason="AlgorithmError: exit code 1")
        else:
            super().finish(job)

    def achieved(self, result):
        ran = self.statuses == ["Failed", "Completed"] and self.billed(result) == [job.name for job in self.jobs]
        return ran and result["passed_on_retry"] and not self.yard.held()

    def duplicates(self):
        return len(self.jobs[2:])


class ExperimentWithAnEndpoint(_Experiment, WithEndpoints):
    pools = endpoint_pools = (TYPE,)
    completes = True

    def furnish(self, yard):
        super().furnish(yard)
        self.plan({"endpoint": {"image": "server", "instance_type": TYPE}})

    def files(self):
        return {"matrix.yaml": load_matrix(self.document)[0]}

    def is_swept_elsewhere(self, point):
        """The others lie within one of its parts."""
        return point.operation not in ("sagemaker.CreateTrainingJob", "sagemaker.DeleteEndpoint")

    def arguments(self):
        self.unserved = 0
        return {"retry_delay": 0}

    def after(self, call):
        super().after(call)
        if call.operation == "sagemaker.CreateTrainingJob":
            self.unserved += [each.status for each in self.live] != ["InService"]

    def achieved(self, result):
        billed = self.billed(result) == [each.name for each in (*self.made, *self.jobs)]
        return billed and self.statuses == ["Completed"] and not self.unserved

    def duplicates(self):
        # A job whose Create is refused fails the test, and the clear that follows brings up another endpoint.
        refused = any(call.fault and call.operation == "sagemaker.CreateTrainingJob" for call in self.aws.faults.calls)
        return len(self.made[1 + (refused and self.refused) :]) + len(self.jobs[1:])

    def stopped(self):
        return sum(status in ("Stopping", "Stopped") for status in self.statuses)

    def orphans(self):
        # A kill sends a job's stop and does not wait for it, so a later pass frees that job's instances.
        running = sum(job.status == "InProgress" for job in self.jobs)
        return len(self.left) + running + (0 if self.marked and self.jobs else len(self.yard.held()))


class ExperimentOnSlurm(_Experiment, Scenario):
    """The queue is slurmrestd's, whose calls can be hit, and the scripts and their files are on this machine."""

    def prepare(self, stack):
        async def cluster_files(conn_id):
            return ClusterFiles(Commands(conn_id, ConnectionSettings(transport="local"), run_here))

        self.monkeypatch.setattr(goal, "cluster_files", cluster_files)
        self.monkeypatch.setattr(SlurmJobGoal, "settle_time", timedelta(seconds=0.02))
        self.aws = stack.enter_context(AwsStandIn())
        self.connect(self.aws.connections())
        self.s3 = self.aws.client("s3")
        self.s3.create_bucket(Bucket=BUCKET)
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (script := folder / "code" / "train.py").parent.mkdir()
        script.write_text(FAILS_ONCE)
        self.flag = folder / "has-failed"
        test = {"runs_on": "slurm", "script": str(script), "slurm": {"pyxis": False}}
        self.plan(test | {"hyperparameters": {"flag": str(self.flag)}, "environment": {"PATH": os.environ["PATH"]}})

    def arrange(self, stack):
        self.flag.unlink(missing_ok=True)
        self.s3.delete_object(Bucket=BUCKET, Key=f"{self.published['folder'].partition(BUCKET)[2][1:]}jobs/-1.json")
        self.slurm = stack.enter_context(Slurmrestd(run_scripts=True))
        self.connect(self.slurm.connections())
        return [self.slurm, self.aws], {"retry_delay": 0}

    @property
    def ran(self):
        return [job for job in self.slurm.batch.jobs if job.nodes]

    def achieved(self, result):
        billed = self.billed(result) == [f"Slurm job {job.job_id}" for job in self.ran]
        return billed and result["passed_on_retry"] and [job.state for job in self.ran] == ["FAILED", "COMPLETED"]

    def duplicates(self):
        return len(self.ran[2:])

    def orphans(self):
        return sum(job.live for job in self.slurm.batch.jobs)

    def stopped(self):
        return sum(job.state == "CANCELLED" for job in self.ran)

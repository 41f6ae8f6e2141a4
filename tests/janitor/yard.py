"""SageMaker, AIStore and a pool, with short ways to abandon work in them and to sweep it up."""

import json
from contextlib import contextmanager
from datetime import timedelta

from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

from mlfleet.core.aws.account import Aws
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.dsort import DsortOperator
from mlfleet.janitor import JanitorOperator, survey
from mlfleet.pool import AcquireTicketOperator, upkeep
from mlfleet.pool.model import PoolRef
from mlfleet.sagemaker import TrainingJobOperator, hook
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.simulator import IDENTITY, Simulator
from tests.dsort.shards import SPEC
from tests.reuse import reuse
from tests.sagemaker.samples import config

BUCKET, TYPE = "tickets", "ml.m5.large"
PLACES = {"sagemaker": [{}], "dsort": [{}], "pools": [{"bucket": BUCKET}]}


def hurry(monkeypatch):
    """Cut the pacing and the pauses, and the set-up of the AWS SDK that every visit to a worker would repeat."""
    budgets = " ".join(f"sagemaker.{name}=1000" for name in (*hook.RATES, *hook.SIDE_RATES))
    monkeypatch.setenv("AIRFLOW__MLFLEET__RATE_LIMITS", budgets)
    reuse(
        monkeypatch, AwsBaseHook, "get_session", key=lambda hook, *_, **__: (hook.conn_config.login, hook.region_name)
    )
    monkeypatch.setattr(survey, "_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(TrainingGoal, "settle_time", timedelta(seconds=0.1))


def janitor(**options):
    return lambda: JanitorOperator(
        **{"task_id": "sweep", "places": PLACES, "grace": 0, "poll_interval": 0.03} | options
    )


def outcomes(report):
    return sorted((each["kind"], each["outcome"]) for each in report["findings"])


class Yard:
    def __init__(self, aws, sagemaker, cluster, airflow):
        self.aws, self.sagemaker, self.cluster, self.airflow = aws, sagemaker, cluster, airflow
        self.s3 = aws.client("s3")

    @contextmanager
    def another_airflow(self, identity=None):
        """Play an Airflow with the same settings and its own database."""
        first = self.airflow
        with Simulator(identity) as self.airflow:
            yield self.airflow
        self.airflow = first

    def open_pool(self, limit=4, instance_type=TYPE, job_type="training"):
        self.s3.create_bucket(Bucket=BUCKET)
        self.airflow.in_triggerer(upkeep.set_limit(PoolRef.at(Aws(), BUCKET, instance_type, job_type), limit))

    def acquirer(self, **options):
        defaults = {"task_id": "acquire", "bucket": BUCKET, "instance_type": TYPE, "instances": 2}
        return lambda: AcquireTicketOperator(**defaults | {"poll_interval": 0.03} | options)

    def acquire(self, run_id="run", **options):
        return self.airflow.task(self.acquirer(**options), run_id=run_id).run()

    def trainer(self, **options):
        defaults = {"task_id": "train", "config": config(), "poll_interval": 0.03, "print_log": False}
        return lambda: TrainingJobOperator(**defaults | options)

    def abandon(self, make, sign, state="failed", run_id="run"):
        """Run a task until its status holds ``sign``, and let it die with no hook. Airflow calls it ``state``."""
        task = self.airflow.task(make, run_id=run_id).start()
        wait_until(lambda: sign in task.xcom.get("status", "") or task.error, f"the status {sign!r}", interval=0.005)
        assert not task.error
        task.crash()
        task.state = state
        return task

    def abandon_training(self, state="failed", run_id="run", **options):
        return self.abandon(self.trainer(**options), "InProgress", state, run_id)

    def abandon_reshard(self, state="failed", run_id="run"):
        self.cluster.hold = True
        return self.abandon(
            lambda: DsortOperator(task_id="reshard", spec=SPEC, poll_interval=0.03), " is ", state, run_id
        )

    def plant(self, name, deployment="tests", **mark):
        """Add a running training job whose task does not exist."""
        owner = Owner(deployment=deployment, installation=IDENTITY, dag_id="dag", task_id=name, run_id="deleted")
        return self.sagemaker.add_job(name, tags=OwnerTags(owner=owner, **mark).to_tags())

    def sweeper(self, **options):
        return self.airflow.task(janitor(**options), dag_id="fleet_janitor")

    def sweep(self, **options):
        return self.sweeper(**options).run()

    def held(self, instance_type=TYPE, job_type="training"):
        body = self.s3.get_object(Bucket=BUCKET, Key=f"mlfleet/pools/{instance_type}-{job_type}.json")["Body"]
        return {name: holder["entry"]["instances"] for name, holder in json.load(body)["holders"].items()}

    def keys(self, prefix=""):
        return [each["Key"] for each in self.s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])]

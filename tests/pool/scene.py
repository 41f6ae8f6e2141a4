"""What the pool's tests share: jobs to put on tickets, and short ways to run the operators."""

import json
import time
from datetime import timedelta
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.jobs.lease import JobRef
from mlfleet.pool import AcquireTicketOperator, ReleaseTicketOperator, UpdateTicketOperator, update_pool, upkeep
from mlfleet.pool.job_tickets import record_job
from mlfleet.pool.model import PoolRef
from mlfleet.pool.store.pool import pool_at
from mlfleet.sagemaker.inventory import TRAINING_JOBS
from mlfleet.sandbox.processes import wait_until

BUCKET = "tickets"
GPU, CPU = "ml.g5.12xlarge", "ml.c5.9xlarge"
POOL = f"resource_pool/{GPU}-training/"
LEDGER = f"mlfleet/pools/{GPU}-training.json"
GPU_IMAGE = "1.dkr.ecr.us-west-2.amazonaws.com/pr-pytorch-training:2.1-gpu-py310"


class Jobs:
    """Jobs by name: True while live, False once ended, or an error to raise."""

    def __init__(self):
        self.live = {}
        self.stopped = []

    async def is_live(self, job):
        if isinstance(state := self.live.get(job.name), Exception):
            raise state
        return state

    async def stop(self, job):
        self.stopped.append(job.name)

    async def log_tail(self, job):
        if job.system != "sagemaker":
            return ""
        place = {"conn_id": "aws_default", "region_name": "us-east-1", "account": "123456789012"}
        return await TRAINING_JOBS.log_tail(job.model_copy(update={"place": place}))


def ref(instance_type=GPU):
    return PoolRef.at(Aws(), BUCKET, instance_type, "training")


class Scene:
    def __init__(self, aws, airflow, monkeypatch):
        self.aws, self.airflow, self.monkeypatch = aws, airflow, monkeypatch
        self.s3 = aws.client("s3")
        self.ahead = 0

    def set_limit(self, limit, instance_type=GPU):
        return run_sync(upkeep.set_limit(ref(instance_type), limit))

    def sweep(self, **options):
        return run_sync(upkeep.sweep(ref(), **options))

    def grant(self):
        async def once():
            return await pool_at(ref()).grant()

        return run_sync(once())

    def acquirer(self, instances=1, **options):
        defaults = {"task_id": "acquire", "bucket": BUCKET, "instance_type": GPU, "poll_interval": 0.1}
        return lambda: AcquireTicketOperator(instances=instances, **defaults | options)

    def acquire(self, instances=1, **options):
        return self.airflow.task(self.acquirer(instances, **options)).run()

    def queue(self, instances=1, **options):
        task = self.airflow.task(self.acquirer(instances, **{"deferrable": True} | options)).start()
        return self.waiting(task)

    def waiting(self, task, text="Place"):
        wait_until(lambda: text in task.xcom.get("status", "") or task.error, f"the status {text!r}")
        assert not task.error
        return task.wait("deferred") if task.operator.deferrable else task

    def releaser(self, ticket, **options):
        options = {"task_id": "release", "poll_interval": 0.1} | options
        return self.airflow.task(lambda: ReleaseTicketOperator(ticket=ticket, **options))

    def release(self, ticket, **options):
        return self.releaser(ticket, **options).run()

    def update(self, ticket, status, **options):
        return self.airflow.task(
            lambda: UpdateTicketOperator(task_id="u", ticket=ticket, status=status, **options)
        ).run()

    def record_job(self, ticket, job="job", instance_type=GPU, instances=1, system="test"):
        return run_sync(record_job(ticket, JobRef(system=system, name=job), instance_type, instances))

    def execute(self, name, status, count="3", report=None):
        self.monkeypatch.setenv("TICKET_KEY", f"request_tickets/{name}.json")
        return update_pool(status, GPU, count, "training", report)

    def old_request(self, name, instances=3, **fields):
        body = {
            "CONTEXT": "PR",
            "TIMESTAMP": name[-19:],
            "ECR-URI": GPU_IMAGE,
            "SCHEDULING_TRIES": 0,
            "INSTANCES_NUM": instances,
            "TIMEOUT_LIMIT": 5000,
            "COMMIT": "default",
        }
        self.put(f"request_tickets/{name}.json", json.dumps(body | fields))

    def let_pass(self, **duration):
        """Move the store's clock on, which is the one that leases go by."""
        self.ahead += timedelta(**duration).total_seconds()
        self.monkeypatch.setattr(
            BaseHTTPRequestHandler, "date_time_string", lambda _: formatdate(time.time() + self.ahead, usegmt=True)
        )

    def until(self, check):
        return wait_until(check, "the pool")

    def write_log(self, group, stream, messages):
        logs, place = self.aws.client("logs"), {"logGroupName": group, "logStreamName": stream}
        logs.create_log_group(logGroupName=group)
        logs.create_log_stream(**place)
        now = int(time.time() * 1000)
        logs.put_log_events(**place, logEvents=[{"timestamp": now, "message": message} for message in messages])

    def put(self, key, body="{}"):
        self.s3.put_object(Bucket=BUCKET, Key=key, Body=body)

    def body(self, key):
        return self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def read(self, key):
        return json.loads(self.body(key))

    def keys(self, prefix=POOL):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", [])]

    def held(self, instance_type=GPU):
        holders = self.read(f"mlfleet/pools/{instance_type}-training.json")["holders"]
        return {name: holder["entry"]["instances"] for name, holder in holders.items()}

    def queued(self):
        return self.keys("request_tickets/")

"""The training-job API."""

from __future__ import annotations

import bisect
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from mlfleet.sandbox.aws import ACCOUNT, AwsStandIn, error
from mlfleet.sandbox.sagemaker import queries
from mlfleet.sandbox.sagemaker.checks import Refusal, check_create, invalid
from mlfleet.sandbox.sagemaker.jobs import Job, Phase, instances
from mlfleet.sandbox.sagemaker.runner import ScriptRun
from mlfleet.sandbox.server import Request, Response

Body = Mapping[str, Any]

_NO_CAPACITY = (
    "CapacityError: Unable to provision requested ML compute capacity. Please retry using a different ML instance type."
)
_PLAIN_REQUEST = {
    "AlgorithmSpecification": {"TrainingImage": "image", "TrainingInputMode": "File"},
    "RoleArn": f"arn:aws:iam::{ACCOUNT}:role/training",
    "OutputDataConfig": {"S3OutputPath": "s3://output/"},
    "ResourceConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 1, "VolumeSizeInGB": 1},
    "StoppingCondition": {"MaxRuntimeInSeconds": 86400},
}


class SageMakerStandIn:
    """Mounts itself on ``aws``, whose fault layer and credentials apply. Leaving ``with`` ends every script.

    :param run_scripts: run each job's program as a local process, instead of playing ``script``.
    :param quotas: instances by type; a spot quota is ``"<type> spot"``. A type that is left out has no limit.
    """

    def __init__(self, aws: AwsStandIn, *, run_scripts: bool = False, quotas: Mapping[str, int] | None = None) -> None:
        self.aws = aws
        self.faults = aws.faults
        self.lock = threading.RLock()
        self.quotas = dict(quotas or {})
        #: Instance types whose jobs are accepted and then fail with a CapacityError.
        self.no_capacity: set[str] = set()
        #: What a new job does. ``script_for`` can choose by its request.
        self.script: Sequence[Phase] = (Phase("Training"),)
        self.script_for: Callable[[Body], Sequence[Phase]] = lambda _: self.script
        #: Scripts for the next jobs, one each, ahead of everything else.
        self.planted: list[Sequence[Phase]] = []
        #: What a scripted job does once it is told to stop.
        self.stop_script: Sequence[Phase] = (Phase("Stopping", 0.05), Phase("Stopped"))
        #: Seconds by which Search trails the other reads.
        self.search_lag = 0.0
        self.clock: Callable[[], float] = time.time
        self.jobs: dict[str, Job] = {}
        self._by_age: list[Job] = []
        self._run_scripts = run_scripts
        self._runs: dict[str, ScriptRun] = {}
        self._operations: dict[str, Callable[[Body], Body]] = {
            "CreateTrainingJob": self._create,
            "DescribeTrainingJob": lambda body: self._find(body["TrainingJobName"]).description(),
            "StopTrainingJob": self._stop,
            "DeleteTrainingJob": self._delete,
            "ListTrainingJobs": self._list,
            "ListTags": self._list_tags,
            "Search": self._search,
        }
        aws.mount("sagemaker", self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        with self.lock:
            self._run_scripts = False
        for run in self._runs.values():
            run.abandon()

    def add_job(
        self,
        name: str,
        *,
        script: Sequence[Phase] | None = None,
        tags: Mapping[str, str] | None = None,
        created_at: float | None = None,
        request: Body = _PLAIN_REQUEST,
    ) -> Job:
        """Put a scripted job in the account with no call and no check."""
        with self.lock:
            job = Job(name, request, dict(tags or {}), round(created_at or self.clock(), 3))
            job.follow(self.script_for(request) if script is None else script, job.created_at)
            self.jobs[name] = job
            bisect.insort(self._by_age, job, key=queries.position)
            return job

    def move(self, name: str, secondary: str, **details: Any) -> None:
        """Put a job in a state, and keep it there. The details are those of a ``Phase``."""
        with self.lock:
            self._current(self.jobs[name]).follow([Phase(secondary, **details)], self.clock())

    def remove(self, name: str) -> None:
        with self.lock:
            self._by_age.remove(self.jobs.pop(name))

    def states(self) -> list[str]:
        """Return each job's primary status, in the order they were added."""
        with self.lock:
            return [self._current(job).status for job in self.jobs.values()]

    def handle(self, request: Request) -> Response:
        name = request.headers.get("X-Amz-Target", "").rpartition(".")[2]
        if name not in self._operations:
            return error(request, "UnknownOperationException", f"The sandbox does not serve {name}")
        try:
            with self.lock:
                reply = self._operations[name](request.json())
        except Refusal as refusal:
            return error(request, refusal.code, str(refusal))
        return Response.json(reply, content_type="application/x-amz-json-1.1")

    def _current(self, job: Job) -> Job:
        now = self.clock()
        job.catch_up(now)
        limit = (job.started_at or now) + job.max_runtime
        if job.status == "InProgress" and limit <= now and job.name not in self._runs:
            job.follow([Phase("MaxRuntimeExceeded")], limit)
        return job

    def _visible(self, job: Job, lag: float = 0.0) -> bool:
        # Creation times are rounded to the millisecond, which can put them just ahead of the clock.
        return round(self.clock(), 3) >= job.created_at + self.faults.visibility_lag + lag

    def _find(self, name: str) -> Job:
        if name not in self.jobs or not self._visible(self.jobs[name]):
            raise invalid("Requested resource not found.")
        return self._current(self.jobs[name])

    def _create(self, body: Body) -> Body:
        check_create(body)
        name = body["TrainingJobName"]
        if name in self.jobs:
            raise Refusal(
                "ResourceInUse",
                "Training job names must be unique within an AWS account and region, and a training job with "
                f"this name already exists ({self.jobs[name].arn})",
            )
        self._check_quota(body)
        tags = {tag["Key"]: tag["Value"] for tag in body.get("Tags", [])}
        if self.planted:
            job = self.add_job(name, request=body, tags=tags, script=self.planted.pop(0))
        elif self.no_capacity & instances(body).keys():
            script = [Phase("Pending", 0.05), Phase("Failed", reason=_NO_CAPACITY)]
            job = self.add_job(name, request=body, tags=tags, script=script)
        elif self._run_scripts:
            job = self.add_job(name, request=body, tags=tags, script=[Phase("Starting")])
            self._runs[name] = ScriptRun(job, self.aws, self.move)
        else:
            job = self.add_job(name, request=body, tags=tags)
        return {"TrainingJobArn": job.arn}

    def _check_quota(self, body: Body) -> None:
        spot = bool(body.get("EnableManagedSpotTraining"))
        for kind, wanted in instances(body).items():
            if (limit := self.quotas.get(f"{kind} spot" if spot else kind)) is None:
                continue
            used = sum(
                instances(job.request).get(kind, 0)
                for job in self._by_age
                if self._current(job).live and bool(job.request.get("EnableManagedSpotTraining")) == spot
            )
            if used + wanted > limit:
                raise Refusal(
                    "ResourceLimitExceeded",
                    f"The account-level service limit '{kind} for {'spot ' * spot}training job usage' is {limit} "
                    f"Instances, with current utilization of {used} Instances and a request delta of {wanted} "
                    "Instances. Please use AWS Service Quotas to request an increase for this quota.",
                )

    def _stop(self, body: Body) -> Body:
        job = self._find(body["TrainingJobName"])
        if job.status != "InProgress":
            raise invalid(f"The request was rejected because the training job is in status {job.status}.")
        if job.name in self._runs:
            self.move(job.name, "Stopping")
            self._runs[job.name].stop()
        else:
            job.follow(self.stop_script, self.clock())
        return {}

    def _delete(self, body: Body) -> Body:
        job = self._find(body["TrainingJobName"])
        if job.live:
            raise Refusal("ResourceInUse", f"The training job is in status {job.status} and cannot be deleted.")
        self.remove(job.name)
        self._runs.pop(job.name, None)
        return {}

    def _list(self, query: Body) -> Body:
        # Every filter is applied after the page is cut, so an empty page can carry a token.
        page, more = queries.cut_page(self._by_age, query)
        shown = [job for job in page if self._visible(job) and queries.passes_filters(self._current(job), query)]
        return {"TrainingJobSummaries": [job.summary() for job in shown], **more}

    def _list_tags(self, body: Body) -> Body:
        tags = self._find(body["ResourceArn"].rpartition("/")[2]).tag_list()
        start = int(body.get("NextToken", 0))
        end = start + body.get("MaxResults", 10)
        return {"Tags": tags[start:end], **({"NextToken": str(end)} if end < len(tags) else {})}

    def _search(self, query: Body) -> Body:
        indexed = self._by_age if query["Resource"] == "TrainingJob" else []
        expression = query.get("SearchExpression", {})
        found = [
            job
            for job in indexed
            if self._visible(job, self.search_lag) and queries.matches(self._current(job), expression)
        ]
        page, more = queries.cut_page(found, {"SortOrder": "Descending", **query})
        return {"Results": [{"TrainingJob": job.description() | {"Tags": job.tag_list()}} for job in page], **more}

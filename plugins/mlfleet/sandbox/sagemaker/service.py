"""SageMaker's API for training, processing and transform jobs. Models and endpoints are in ``hosting``."""

from __future__ import annotations

import bisect
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from mlfleet.sandbox.aws import ACCOUNT, REGION, AwsStandIn, error
from mlfleet.sandbox.sagemaker import queries, runtime
from mlfleet.sandbox.sagemaker.batch import ProcessingRun, TransformRun
from mlfleet.sandbox.sagemaker.checks import Refusal, check_create, invalid, over_quota
from mlfleet.sandbox.sagemaker.hosting import Hosting
from mlfleet.sandbox.sagemaker.jobs import KINDS, Job, Phase, instances
from mlfleet.sandbox.sagemaker.run import Run
from mlfleet.sandbox.sagemaker.training import TrainingRun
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

    :param run_scripts: run each job's program and each endpoint's server as a local process, instead of playing
        ``script``.
    :param quotas: instances by type. A type that is left out has no limit. Each kind of job, and endpoints,
        have that many to themselves, and spot training has those of ``"<type> spot"``.
    """

    def __init__(self, aws: AwsStandIn, *, run_scripts: bool = False, quotas: Mapping[str, int] | None = None) -> None:
        self.aws = aws
        self.faults = aws.faults
        self.lock = threading.RLock()
        self.quotas = dict(quotas or {})
        #: Instance types whose jobs are accepted and then fail with a CapacityError.
        self.no_capacity: set[str] = set()
        #: Instance types that Create refuses: the region lacks them, or they are not valid for the request.
        self.not_in_region: set[str] = set()
        self.invalid_types: set[str] = set()
        #: When each training plan starts and ends, by name.
        self.plans: dict[str, tuple[float, float]] = {}
        #: What a new job does. ``script_for`` can choose by its request.
        self.script: Sequence[Phase] = (Phase("Training"),)
        self.script_for: Callable[[Body], Sequence[Phase]] = lambda _: self.script
        #: Scripts for the next jobs, one each, ahead of everything else.
        self.planted: list[Sequence[Phase]] = []
        #: What a scripted job does once it is told to stop.
        self.stop_script: Sequence[Phase] = (Phase("Stopping", 0.05), Phase("Stopped"))
        #: Seconds by which Search trails the other reads.
        self.search_lag = 0.0
        #: Seconds that a program's lines take to reach CloudWatch. Its job ends without waiting for them.
        self.log_delay = 0.0
        self.clock: Callable[[], float] = time.time
        #: Of every kind. Unlike in SageMaker, two kinds cannot share a name.
        self.jobs: dict[str, Job] = {}
        self._by_age: dict[str, list[Job]] = {kind: [] for kind in KINDS}
        self.run_scripts = run_scripts
        self.hosting = Hosting(self)
        self._runs: dict[str, Run] = {}
        self._operations: dict[str, Callable[[Body], Body]] = {
            "DeleteTrainingJob": self._delete,
            "ListTags": self._list_tags,
            "Search": self._search,
            "DescribeTrainingPlan": self._describe_plan,
            **self.hosting.operations(),
        }
        for kind in KINDS:
            self._operations |= {
                f"Create{kind}Job": partial(self._create, kind),
                f"Describe{kind}Job": partial(self._describe, kind),
                f"Stop{kind}Job": partial(self._stop, kind),
                f"List{kind}Jobs": partial(self._list, kind),
            }
        aws.mount("sagemaker", self)

    @property
    def models(self) -> dict[str, Body]:
        return {name: model.request for name, model in self.hosting.models.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        with self.lock:
            self.run_scripts = False
        self.hosting.stop()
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
        kind: str = "Training",
    ) -> Job:
        """Put a scripted job in the account with no call and no check."""
        with self.lock:
            job = Job(name, request, dict(tags or {}), round(created_at or self.clock(), 3), kind)
            job.follow(self.script_for(request) if script is None else script, job.created_at)
            self.jobs[name] = job
            bisect.insort(self._by_age[kind], job, key=queries.position)
            return job

    def move(self, name: str, secondary: str, **details: Any) -> None:
        """Put a job in a state, and keep it there. The details are those of a ``Phase``."""
        with self.lock:
            self._current(self.jobs[name]).follow([Phase(secondary, **details)], self.clock())

    def remove(self, name: str) -> None:
        with self.lock:
            job = self.jobs.pop(name)
            self._by_age[job.kind].remove(job)

    def states(self) -> list[str]:
        """Return each job's primary status, in the order they were added."""
        with self.lock:
            return [self._current(job).status for job in self.jobs.values()]

    def handle(self, request: Request) -> Response:
        if request.path.startswith("/endpoints/"):
            return runtime.invoke(self.hosting, request)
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
        plan = job.request.get("ResourceConfig", {}).get("TrainingPlanArn", "").rpartition("/")[2]
        at, ending = job.limit(self.plans.get(plan, (0, 0))[0])
        if job.status == "InProgress" and at <= now and job.name not in self._runs:
            job.follow([Phase(ending)], at)
        return job

    def _visible(self, job: Job, lag: float = 0.0) -> bool:
        # Creation times are rounded to the millisecond, which can put them just ahead of the clock.
        return round(self.clock(), 3) >= job.created_at + self.faults.visibility_lag + lag

    def _find(self, kind: str, name: str, absent: str = "Could not find requested job with name") -> Job:
        job = self.jobs.get(name)
        if job is None or job.kind != kind or not self._visible(job):
            raise invalid("Requested resource not found." if kind == "Training" else f"{absent}: {name}")
        return self._current(job)

    def _describe(self, kind: str, body: Body) -> Body:
        return self._find(kind, body[f"{kind}JobName"]).description()

    def _create(self, kind: str, body: Body) -> Body:
        check_create(kind, body)
        name = body[f"{kind}JobName"]
        if name in self.jobs:
            raise Refusal(
                "ResourceInUse",
                f"{kind} job names must be unique within an AWS account and region, and a {kind.lower()} job with "
                f"this name already exists ({self.jobs[name].arn})",
            )
        model = self.hosting.find("Model", body["ModelName"]).request if kind == "Transform" else {}
        self._check_instances(kind, body)
        add = partial(
            self.add_job, name, request=body, kind=kind, tags={t["Key"]: t["Value"] for t in body.get("Tags", [])}
        )
        if self.planted:
            job = add(script=self.planted.pop(0))
        elif self.no_capacity & instances(body).keys():
            job = add(script=[Phase("Pending", 0.05), Phase("Failed", reason=_NO_CAPACITY)])
        elif self.run_scripts:
            job = add(script=[Phase("Starting")])
            run = TransformRun if model else ProcessingRun if kind == "Processing" else TrainingRun
            self._runs[name] = run(job, self.aws, self.move, model, self.log_delay)
        else:
            job = add()
        return {f"{kind}JobArn": job.arn}

    def _check_instances(self, kind: str, body: Body) -> None:
        spot = bool(body.get("EnableManagedSpotTraining"))
        for instance_type, wanted in instances(body).items():
            if instance_type in self.invalid_types:
                raise invalid(f"Invalid VolumeSizeInGB: it exceeds the instance storage of {instance_type}.")
            if instance_type in self.not_in_region:
                lacking = f"The requested resource {kind.lower()}-job/{instance_type} is not available in this region"
                raise Refusal("ResourceLimitExceeded", lacking)
            if (limit := self.quotas.get(f"{instance_type} spot" if spot else instance_type)) is None:
                continue
            used = sum(
                instances(job.request).get(instance_type, 0)
                for job in self._by_age[kind]
                if self._current(job).live and bool(job.request.get("EnableManagedSpotTraining")) == spot
            )
            if used + wanted > limit:
                raise over_quota(f"{instance_type} for {'spot ' * spot}{kind.lower()} job", limit, used, wanted)

    def _describe_plan(self, body: Body) -> Body:
        if (name := body["TrainingPlanName"]) not in self.plans:
            raise Refusal("ResourceNotFound", f"Training plan {name} does not exist.")
        start, end = self.plans[name]
        status = "Scheduled" if self.clock() < start else "Active" if self.clock() < end else "Expired"
        arn = f"arn:aws:sagemaker:{REGION}:{ACCOUNT}:training-plan/{name}"
        return {"TrainingPlanArn": arn, "TrainingPlanName": name, "Status": status, "StartTime": start, "EndTime": end}

    def _stop(self, kind: str, body: Body) -> Body:
        job = self._find(kind, body[f"{kind}JobName"], "Could not find job to update with name")
        if job.status != "InProgress":
            raise invalid(f"The request was rejected because the {kind.lower()} job is in status {job.status}.")
        if job.name in self._runs:
            self.move(job.name, "Stopping")
            self._runs[job.name].stop()
        else:
            job.follow(self.stop_script, self.clock())
        return {}

    def _delete(self, body: Body) -> Body:
        job = self._find("Training", body["TrainingJobName"])
        if job.live:
            raise Refusal("ResourceInUse", f"The training job is in status {job.status} and cannot be deleted.")
        self.remove(job.name)
        self._runs.pop(job.name, None)
        return {}

    def _list(self, kind: str, query: Body) -> Body:
        # Every filter is applied after the page is cut, so an empty page can carry a token.
        page, more = queries.cut_page(self._by_age[kind], query)
        shown = [job for job in page if self._visible(job) and queries.passes_filters(self._current(job), query)]
        return {f"{kind}JobSummaries": [job.summary() for job in shown], **more}

    def _list_tags(self, body: Body) -> Body:
        kind, _, name = body["ResourceArn"].rpartition(":")[2].partition("/")
        kind = kind.title().replace("-", "")
        found = self._find(kind[:-3], name) if kind.endswith("Job") else self.hosting.find_by_arn(kind, name)
        tags = found.tag_list()
        start = int(body.get("NextToken", 0))
        end = start + body.get("MaxResults", 10)
        return {"Tags": tags[start:end], **({"NextToken": str(end)} if end < len(tags) else {})}

    def _search(self, query: Body) -> Body:
        if query["Resource"] == "Endpoint":
            return self.hosting.search(query)
        indexed = self._by_age["Training"] if query["Resource"] == "TrainingJob" else []
        expression = query.get("SearchExpression", {})
        found = [
            job
            for job in indexed
            if self._visible(job, self.search_lag) and queries.matches(self._current(job), expression)
        ]
        page, more = queries.cut_page(found, {"SortOrder": "Descending", **query})
        return {"Results": [{"TrainingJob": job.description() | {"Tags": job.tag_list()}} for job in page], **more}

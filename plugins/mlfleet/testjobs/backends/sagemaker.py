"""Tests as SageMaker training jobs."""

from __future__ import annotations

import asyncio
import json
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.aws.console import console_of
from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import fingerprint
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.core.registry import systems
from mlfleet.pool.inventory import read_pool
from mlfleet.pool.logs import attach_report
from mlfleet.pool.model import PoolRef, Ticket
from mlfleet.sagemaker.api import TRAINING
from mlfleet.sagemaker.endpoints import request as endpoint_config
from mlfleet.sagemaker.endpoints.goal import EndpointGoal
from mlfleet.sagemaker.endpoints.model import JOB_TYPE, pages_of, size_of
from mlfleet.sagemaker.model import OWN_CAUSES
from mlfleet.sagemaker.request import fallback_types, load_config, s3_channel, set_instance_type
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.testjobs import runner, s3
from mlfleet.testjobs.backends import (
    SECRETS_FOLDER,
    Backend,
    BackendRequest,
    JobFiles,
    cloudwatch,
    endpoint,
    extended,
    note_failure,
)
from mlfleet.testjobs.backends.carrier import TrainingWithSecretsGoal
from mlfleet.testjobs.backends.outputs import MAX_ARCHIVE_BYTES, MAX_FILE_BYTES, OutputFile, extract, too_large
from mlfleet.testjobs.backends.served import ServedJobGoal
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.matrix.needs import MODEL_CHANNEL
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, Order, PlannedTest
from mlfleet.testjobs.runner.records import JobOutput

OWNER_TAG = "mlfleet-owner"


class SageMakerBackend(Backend):
    def request(self, test: Cell, matrix: Matrix, files: JobFiles) -> BackendRequest:
        arguments, channels = test.hyperparameters | _launcher(test), dict(files.channels)
        for name, place in channels.items():
            if place.startswith("/"):
                raise WrongRequest(f"channels.{name}: SageMaker reads and writes only S3, so give s3://bucket/prefix")
        if files.code:
            directory = files.code.uri
            if str(test.config.get("EnableNetworkIsolation")).lower() in ("true", "yes"):
                # The container cannot reach S3, so SageMaker brings the code as it brings data.
                if channels.setdefault("code", directory) != directory:
                    raise WrongRequest("channels.code: with network isolation the script comes under this name; rename")
                directory = f"/opt/ml/input/data/code/{posixpath.basename(directory)}"
            settings = runner.Settings(
                script=str(files.code.path),
                distribution=test.distribution,
                silence_timeout=test.silence_timeout,
                unpacks_model=bool(test.needs),
            )
            arguments = runner.toolkit_hyperparameters(settings, arguments)
            arguments["sagemaker_submit_directory"] = json.dumps(directory)
        request: dict[str, Any] = {
            "TrainingJobName": _prefix(test.name),
            "RoleArn": matrix.role,
            # No MetricDefinitions: metrics are read from the log, and AWS refuses them for its built-in images.
            "AlgorithmSpecification": {"TrainingImage": test.image, "TrainingInputMode": "File"},
            "HyperParameters": arguments,
            "OutputDataConfig": {"S3OutputPath": files.folder},
            "ResourceConfig": {
                "InstanceType": test.instance_type,
                "InstanceCount": test.instances,
                "VolumeSizeInGB": test.volume_gb,
            },
            "StoppingCondition": {"MaxRuntimeInSeconds": test.timeout},
        }
        if channels:
            request["InputDataConfig"] = [s3_channel(name, uri) for name, uri in channels.items()]
        if test.environment:
            request["Environment"] = test.environment
        request = extended(request, test.config, "config")
        checked = load_config(request).request
        fallback_types(test.fallback_instance_types, checked["ResourceConfig"].get("InstanceType"))
        tags = checked.get("Tags", [])
        if all(tag["Key"] != OWNER_TAG for tag in tags):
            request["Tags"] = [*tags, {"Key": OWNER_TAG, "Value": re.sub(r"[^\w .:/=+@-]", "_", test.owner)}]
        if served := test.endpoint:
            wanted = endpoint.endpoint_request(test, request, files)
            return BackendRequest(request, served.instance_type, pooled=True, image=served.image, endpoint=wanted)
        return BackendRequest(request, test.instance_type, pooled=True)

    async def check(self, tests: Sequence[PlannedTest]) -> None:
        """An endpoint's pool would otherwise be missed only after the test that it needs has been paid for."""
        limits: dict[str, int | None] = {}
        for planned in tests:
            instances = size_of(planned.endpoint["EndpointConfig"])[1] if planned.endpoint else 0
            for name in (planned.test.instance_type, *planned.fallbacks) if instances else ():
                fix = f"mlfleet pool set-limit {name} {instances} --job-type {JOB_TYPE} --bucket {planned.bucket}"
                with prefixed(f"tests: {planned.test.name!r}: endpoint.instance_type: "):
                    if name not in limits:
                        pool = PoolRef.at(self.aws, planned.bucket or "", name, JOB_TYPE)
                        limits[name] = (await read_pool(pool, owners=False)).limit
                    if (limit := limits[name]) is not None and limit < instances:
                        raise WrongRequest(f"it needs {instances} {name}, over the limit of {limit}; run '{fix}'")

    def goal(self, planned: PlannedTest, order: Order, terms: Terms) -> TrainingGoal | ServedJobGoal:
        fallbacks = () if order.instance_type else fallback_types(planned.fallbacks, planned.test.instance_type)
        if not planned.endpoint:
            config = _repeated(planned.config, order.instance_type) if order.instance_type else planned.config
            return self._training(planned, config, fallbacks, terms)
        wanted = endpoint_config.load_config(planned.endpoint).on_type(order.instance_type)
        served = EndpointGoal(
            terms=terms,
            aws=self.aws,
            request=wanted,
            request_hash=fingerprint(wanted.parts),
            fallback_types=fallbacks,
            lifetime=planned.train_timeout,
            ticket_pool=self._pool(planned, JOB_TYPE),
            retry_failed_workload=False,
        )
        # A job that fell back would queue again while its endpoint is paid for, so it has no fallbacks.
        return ServedJobGoal(terms=terms, job=self._training(planned, planned.config, (), terms), endpoint=served)

    def _pool(self, planned: PlannedTest, job_type: str) -> dict[str, Any]:
        pool = {
            "bucket": planned.bucket,
            "priority": planned.priority,
            "timeout": planned.queue_timeout,
            "label": f"{planned.test.name} {planned.test.owner}",
        }
        account = {"job_type": job_type, "aws_conn_id": self.aws.conn_id, "region_name": self.aws.region_name}
        return systems.tickets().check_wish(pool, account)

    def _training(
        self, planned: PlannedTest, config: Mapping[str, Any], fallbacks: tuple[str, ...], terms: Terms
    ) -> TrainingGoal:
        job = load_config(config)
        return TrainingWithSecretsGoal(
            terms=terms,
            secrets=planned.secrets,
            secrets_folder=s3.join(planned.test.folder.rpartition("/tests/")[0], SECRETS_FOLDER, ""),
            aws=self.aws,
            request=json.dumps(job.request),
            request_hash=fingerprint(job.request),
            prefix=job.prefix,
            s3_operations=job.s3_operations if job.s3_operations.buckets or job.s3_operations.uploads else None,
            fallback_types=fallbacks,
            ticket_pool=self._pool(planned, TRAINING.job_type),
            print_log=True,
            retry_failed_workload=False,
            has_rules=any(job.request.get(f"{kind}RuleConfigurations") for kind in ("Debug", "Profiler")),
        )

    def leftover(self, terms: Terms, memory: Mapping[str, Any]) -> TrainingGoal | ServedJobGoal:
        job = TrainingWithSecretsGoal(terms=terms, request_hash="")
        if "endpoint" not in memory:
            return job
        return ServedJobGoal(terms=terms, job=job, endpoint=EndpointGoal(terms=terms, request_hash=""))

    async def find_model(self, uri: str) -> str | None:
        # SageMaker names a model for every job. With CompressionType NONE that is a folder.
        address = uri if uri.endswith(".tar.gz") else s3.join(uri, "")
        return address if await s3.listing(self.aws, address, 1) else None

    def with_model(self, planned: PlannedTest, address: str) -> PlannedTest:
        # The runner unpacks it there, which needs a channel that can be written to.
        model = s3_channel(MODEL_CHANNEL, address) | {"InputMode": "File"}
        config = planned.config | {"InputDataConfig": [*planned.config.get("InputDataConfig", ()), model]}
        served = planned.endpoint and endpoint.serving(planned.endpoint, address)
        return planned.model_copy(update={"config": config, "endpoint": served})

    def ending(self, goal: TrainingGoal | ServedJobGoal, step: Done | Fail) -> JobEnding:
        if isinstance(goal, ServedJobGoal) and isinstance(step, Done):
            step = goal.job_step
        result = step.result if isinstance(step, Done) else step.error.details
        attempts, ticket = [*goal.memory.earlier, result], result.get("ticket") or {}
        ending = JobEnding(
            jobs=[JobSummary.model_validate(attempt) for attempt in attempts if attempt.get("status")],
            queued_at=ticket.get("requested_at"),
            queue_seconds=ticket.get("queue_seconds"),
        )
        if isinstance(step, Fail):
            if goal.memory.started_at and not result.get("status"):
                ending.jobs.append(
                    JobSummary(job_name=goal.memory.name, status="Not seen to end", billable_seconds=None)
                )
            note_failure(ending, step.error, OWN_CAUSES)
        if isinstance(goal, ServedJobGoal):
            goal.add_endpoint(ending)
        return ending

    async def room(self, planned: PlannedTest) -> int:
        async def fitting(job_type: str, instance_type: str, instances: int) -> int:
            ref = PoolRef.at(self.aws, planned.bucket or "", instance_type, job_type)
            pool = await read_pool(ref, owners=False)
            return 0 if pool.waiting else ((pool.limit or 0) - (pool.in_use or 0)) // instances

        sizes = [(TRAINING.job_type, planned.config["ResourceConfig"]["InstanceType"], planned.test.instances)]
        if planned.endpoint:
            sizes.append((JOB_TYPE, planned.test.instance_type, size_of(planned.endpoint["EndpointConfig"])[1]))
        return min([await fitting(*size) for size in sizes])

    async def attach_junit(self, memory: Mapping[str, Any], uri: str) -> None:
        if own := memory.get("own_ticket"):
            await attach_report(Ticket.parse(own["ticket"]), uri)

    def log(self, test: Expectation, job: JobSummary, is_awaited: Callable[[], bool]) -> JobOutput:
        read = cloudwatch.runners_output if test.runner else cloudwatch.plain_output
        return read(LogGroup(self.aws, TRAINING.log_group), job.job_name, is_awaited)

    async def outputs(self, test: Expectation, job: JobSummary, names: Collection[str]) -> list[OutputFile]:
        if not (uri := job.output_uri):
            return []
        if uri.endswith("/"):  # With CompressionType NONE the output is a folder.
            return [file for name in names if (file := await self._output(name, uri + posixpath.normpath(name)))]
        if (size := await s3.size(self.aws, uri)) is None:
            return []
        if size > MAX_ARCHIVE_BYTES:
            over = f"{uri} is over the limit of {MAX_ARCHIVE_BYTES >> 20} MiB"
            return [OutputFile(name, problem=f"{over}, so {name} is unread") for name in names]
        return await asyncio.to_thread(extract, await s3.get(self.aws, uri), names)

    async def _output(self, name: str, uri: str) -> OutputFile | None:
        if (size := await s3.size(self.aws, uri)) is None:
            return None
        return too_large(name) if size > MAX_FILE_BYTES else OutputFile(name, await s3.get(self.aws, uri))

    async def links(self, job: JobSummary) -> dict[str, str]:
        if not console_of(client := await self.aws.client("logs")):
            return {}
        where = client.meta.region_name, job.job_name
        if job.is_endpoint:
            return pages_of(*where)
        return {"SageMaker": TRAINING.job_page(*where), "CloudWatch": TRAINING.logs_page(*where)}


def _repeated(config: Mapping[str, Any], instance_type: str) -> dict[str, Any]:
    resources = dict(config["ResourceConfig"])
    set_instance_type(repeated := {**config, "ResourceConfig": resources}, instance_type)
    if resources.pop("KeepAlivePeriodInSeconds", None):
        # A warm pool would give it the same, perhaps slow, hosts. It serves only jobs with the same volume.
        resources["VolumeSizeInGB"] += 1
    return repeated


def _prefix(name: str) -> str:
    return s3.slug(name, 40)


def _launcher(test: Cell) -> dict[str, str]:
    """Return the hyperparameters by which the SageMaker SDK's ``distribution`` tells a container what to launch."""
    if not test.distribution:
        return {}
    settings: dict[str, Any] = {"sagemaker_instance_type": test.instance_type}
    if test.distribution == "torchrun":
        settings["sagemaker_torch_distributed_enabled"] = True
    else:
        settings |= {"sagemaker_mpi_enabled": True, "sagemaker_mpi_custom_mpi_options": ""}
    return {name: json.dumps(value) for name, value in settings.items() if name not in test.hyperparameters}


BACKEND = SageMakerBackend

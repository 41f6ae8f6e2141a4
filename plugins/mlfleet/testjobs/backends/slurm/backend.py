"""The plan's, the verdict's and the report's view of a test on Slurm."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import fingerprint
from mlfleet.core.jobs.goal import JobGoal
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.slurm import hostlist
from mlfleet.slurm.jobs.request import check_options
from mlfleet.slurm.jobs.status import OWN_CAUSES, Cause
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import Backend, BackendRequest, JobFiles, note_failure
from mlfleet.testjobs.backends.outputs import MAX_FILE_BYTES, OutputFile, too_large
from mlfleet.testjobs.backends.slurm.model import HOSTS, LOGS, MODEL, SlurmTest
from mlfleet.testjobs.backends.slurm.mpi import rank_options
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.matrix.needs import MODEL_CHANNEL
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, Order, PlannedTest
from mlfleet.testjobs.runner.console import Console
from mlfleet.testjobs.runner.folder import read_folder
from mlfleet.testjobs.runner.records import JobOutput, Lines

if TYPE_CHECKING:
    from mlfleet.slurm.jobs.files import ClusterFiles

_SET_ELSEWHERE = {
    "nodes": "give the test's instances",
    "time": "give the test's timeout",
    "array": "give the test axes",
    **dict.fromkeys(("chdir", "output", "error"), "give the connection's jobs_dir"),
}
_LAUNCHER_TAIL_BYTES = 64 << 10
_SCHEME = "slurm://"


class SlurmBackend(Backend):
    def request(self, test: Cell, matrix: Matrix, files: JobFiles) -> BackendRequest:
        assert files.code
        with prefixed("slurm."):
            options = check_options(test.slurm.options)
        for name in options.keys() & _SET_ELSEWHERE.keys():
            raise WrongRequest(f"slurm.options: {name} cannot be set here; {_SET_ELSEWHERE[name]}")
        for name in files.channels:
            if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]*", name):
                raise WrongRequest(f"channels: {name!r} cannot name a folder; use letters, digits, '.', '_' and '-'")
        if test.distribution == "mpi":
            options |= rank_options(options, test.instances)
        partition = str(options.get("partition", "slurm"))
        size = {"nodes": str(test.instances), "time": str(math.ceil(test.timeout / 60))}
        request = SlurmTest(
            conn_id=test.slurm.conn_id,
            name=test.name,
            code=files.code.uri,
            program=str(files.code.path),
            folder=files.folder,
            options={"job-name": s3.slug(test.name, 60), **options, **size},
            image=test.image if test.slurm.pyxis else "",
            distribution=test.distribution,
            silence_timeout=test.silence_timeout,
            hyperparameters=test.hyperparameters,
            environment=test.environment,
            channels=files.channels,
            unpacks_model=bool(test.needs),
        )
        return BackendRequest(request.model_dump(), partition, image=request.image)

    async def check(self, tests: Sequence[PlannedTest]) -> None:
        from mlfleet.testjobs.backends.slurm.goal import cluster_files  # Late: a matrix is checked without Airflow.

        requests = [SlurmTest.model_validate(planned.config) for planned in tests]
        for (conn_id, in_image), name in {(each.conn_id, bool(each.image)): each.name for each in requests}.items():
            with prefixed(f"tests: {name!r}: "):
                files = await cluster_files(conn_id)
                if in_image and not await files.has_pyxis():
                    raise WrongRequest(
                        f"image: srun on connection {conn_id!r} has no --container-image; install pyxis, or say "
                        "slurm: {pyxis: false} to run the script on the nodes themselves"
                    )

    def goal(self, planned: PlannedTest, order: Order, terms: Terms) -> JobGoal[Any]:
        from mlfleet.testjobs.backends.slurm.goal import SlurmTestGoal

        test = SlurmTest.model_validate(planned.config)
        if order.nodes:
            test.options["nodelist"] = ",".join(order.nodes)
        return SlurmTestGoal(
            terms=terms,
            test=test,
            avoid=order.avoid,
            aws=self.aws,
            conn_id=test.conn_id,
            secrets=planned.secrets,
            request_hash=fingerprint(planned.config),
            queue_timeout=planned.queue_timeout,
            retry_failed_workload=False,
        )

    def leftover(self, terms: Terms, memory: Mapping[str, Any]) -> JobGoal[Any]:
        from mlfleet.testjobs.backends.slurm.goal import SlurmTestGoal

        return SlurmTestGoal(terms=terms, request_hash="", print_log=False)

    async def find_model(self, uri: str) -> str | None:
        """Merge the nodes' folders, as SageMaker does. Hard links cost no space, and of two files one stays."""
        files, folder = await _open(uri)
        script = (
            'cd -- "$1" && mkdir -p "$3" && for each in "$2"/*/"$3"; do cp -alfT "$each" "$3" || exit; done; '
            'find "$3" ! -type d | head -n 1'
        )
        return f"{folder}/{MODEL}" if await files.shell("gather the model", script, folder, HOSTS, MODEL) else None

    def with_model(self, planned: PlannedTest, address: str) -> PlannedTest:
        channels = planned.config["channels"] | {MODEL_CHANNEL: address}
        return planned.model_copy(update={"config": planned.config | {"channels": channels}})

    def ending(self, goal: Any, step: Done | Fail) -> JobEnding:
        result, ending = step.result if isinstance(step, Done) else step.error.details, JobEnding()
        if isinstance(step, Fail):
            note_failure(ending, step.error, (*OWN_CAUSES, Cause.REQUEST))
        if result.get("job_id"):
            job = _summary(goal.place_conn_id, result, ending.message or None)
            ending.jobs, ending.queued_at = [job], job.created_at
            if job.created_at and (left_queue := job.started_at or job.ended_at):
                ending.queue_seconds = max((left_queue - job.created_at).total_seconds(), 0)
        elif goal.memory.released:
            ending.jobs = [JobSummary(job_name=goal.label, status="Not seen to end", billable_seconds=None)]
        return ending

    async def log(self, test: Expectation, job: JobSummary, is_awaited: Callable[[], bool]) -> JobOutput:
        files, folder = await _open(job.output_uri)
        # Only a record can show that something is missing, and a failed job may well lack one.
        waits = test.runner and job.status == "Completed"
        async for part in read_folder(files, f"{folder}/{LOGS}", lambda: waits and is_awaited()):
            yield part
        # A job that failed before its script began has only Slurm's own output.
        jobs_dir, _, name = folder.rpartition("/")
        for path, size in ({} if job.status == "Completed" else await files.sizes(jobs_dir, f"{name}.*.out")).items():
            tail, _ = await files.read(path, max(size - _LAUNCHER_TAIL_BYTES, 0), _LAUNCHER_TAIL_BYTES)
            for part in Console().read(path, [tail.decode(errors="replace")]):
                if isinstance(part, Lines) and part.rank is None:
                    yield part

    async def outputs(self, test: Expectation, job: JobSummary, names: Collection[str]) -> list[OutputFile]:
        files, folder = await _open(job.output_uri)
        found = []
        # As on SageMaker, any node may write them.
        for number, name in product(range(test.instances), names):
            content, size = await files.read(f"{folder}/{HOSTS}/{number}/output/data/{name}", 0, MAX_FILE_BYTES)
            if size:
                where = f"node {number}"
                found.append(
                    too_large(name, where) if size > MAX_FILE_BYTES else OutputFile(name, content, where=where)
                )
        return found


def _summary(conn_id: str, result: Mapping[str, Any], failure: str | None) -> JobSummary:
    nodes = hostlist.expand(result["nodes"]) if result["started_at"] else []
    job = JobSummary(
        job_name=f"Slurm job {result['job_id']}",
        status=result["state"].replace("_", " ").capitalize(),
        failure_reason=failure,
        instance_type=result["partition"] or None,
        instances=len(nodes),
        hosts=nodes,
        created_at=result["submitted_at"],
        started_at=result["started_at"],
        ended_at=result["ended_at"],
        output_uri=f"{_SCHEME}{quote(conn_id, safe='')}{result['work_dir']}",
    )
    job.model_uri = job.output_uri
    if job.started_at and job.ended_at:
        job.billable_seconds = (job.ended_at - job.started_at).total_seconds() * len(nodes)
    elif job.started_at:
        job.billable_seconds = None
    return job


async def _open(uri: str | None) -> tuple[ClusterFiles, str]:
    from mlfleet.testjobs.backends.slurm.goal import cluster_files

    conn_id, _, folder = (uri or "").removeprefix(_SCHEME).partition("/")
    return await cluster_files(unquote(conn_id)), f"/{folder}"

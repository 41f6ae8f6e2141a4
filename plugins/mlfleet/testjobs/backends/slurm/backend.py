"""The plan's, the verdict's and the report's view of a test on Slurm."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import fingerprint
from mlfleet.core.jobs.goal import JobGoal
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.core.secrets import hide
from mlfleet.slurm import hostlist
from mlfleet.slurm.jobs.request import JobRequest, check_options
from mlfleet.slurm.jobs.status import OWN_CAUSES, Cause
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import Backend, BackendRequest, JobFiles
from mlfleet.testjobs.backends.slurm.model import HOSTS, LOGS, SECRETS, SlurmTest
from mlfleet.testjobs.judge import junit
from mlfleet.testjobs.judge.metrics import Log
from mlfleet.testjobs.judge.metrics.printed import LogEntry
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, Order, PlannedTest, Verdict

if TYPE_CHECKING:
    from mlfleet.slurm.jobs.files import ClusterFiles

_SET_ELSEWHERE = {
    "nodes": "give the test's instances",
    "time": "give the test's timeout",
    "array": "give the test axes",
    **dict.fromkeys(("chdir", "output", "error"), "give the connection's jobs_dir"),
}
_PAGE_BYTES = 1 << 20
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
        if test.distribution == "mpi" and not options.keys() & {"ntasks", "ntasks-per-node"}:
            options["ntasks-per-node"] = str(options.get("gpus-per-node", 1)).rpartition(":")[2]
        partition = str(options.get("partition", "slurm"))
        size = {"nodes": str(test.instances), "time": str(math.ceil(test.timeout / 60))}
        request = SlurmTest(
            conn_id=test.slurm.conn_id,
            name=test.name,
            code=files.code.uri,
            program=files.code.path.name,
            folder=files.folder,
            options={"job-name": s3.slug(test.name, 60), **options, **size},
            image=test.image if test.slurm.pyxis else "",
            distribution=test.distribution,
            hyperparameters=test.hyperparameters,
            environment=test.environment,
            channels=files.channels,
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
        return SlurmTestGoal(
            terms=terms,
            test=test,
            aws=self.aws,
            conn_id=test.conn_id,
            # Only its secrets are read. ``stage`` returns the request that is sent.
            request=JobRequest(environment=test.hyperparameters | test.environment),
            request_hash=fingerprint(test.model_dump()),
            queue_timeout=planned.queue_timeout,
            retry_failed_workload=False,
        )

    def leftover(self, terms: Terms) -> JobGoal[Any]:
        from mlfleet.slurm.jobs.goal import SlurmJobGoal

        return SlurmJobGoal(terms=terms, request_hash="", print_log=False)

    def ending(self, goal: Any, step: Done | Fail) -> JobEnding:
        result, ending = step.result if isinstance(step, Done) else step.error.details, JobEnding()
        if isinstance(step, Fail):
            cause, ending.message, ending.may_relaunch = result.get("cause"), str(step.error), step.error.retryable
            # A job meets our own timeout before its time limit only if its nodes came late.
            starved = cause in (Cause.CAPACITY, Cause.TIMEOUT)
            own = Verdict.TEST_FAILED if cause in (*OWN_CAUSES, Cause.REQUEST) else Verdict.INFRASTRUCTURE_FAILED
            ending.failure = Verdict.NO_CAPACITY if starved else own
        if result.get("job_id"):
            job = _summary(goal.place_conn_id, result, ending.message or None)
            ending.jobs, ending.queued_at = [job], job.created_at
            if job.created_at and (left_queue := job.started_at or job.ended_at):
                ending.queue_seconds = max((left_queue - job.created_at).total_seconds(), 0)
        elif goal.memory.released:
            ending.jobs = [JobSummary(job_name=goal.label, status="Not seen to end", billable_seconds=None)]
        return ending

    async def logs(self, test: Expectation, job: JobSummary) -> Sequence[Log]:
        files, folder = await _open(job)
        sizes = await files.sizes(f"{folder}/{LOGS}", "*.log")
        # A job that failed before its script began has only Slurm's own output.
        sizes = sizes or await files.sizes(folder.rpartition("/")[0], f"{folder.rpartition('/')[2]}.*.out")
        return [_pages(files, path, sizes[path]) for path in sorted(sizes, key=lambda path: (len(path), path))]

    async def output(self, test: Expectation, job: JobSummary, name: str) -> bytes:
        files, folder = await _open(job)
        # As on SageMaker, any node may write it.
        for number in range(test.instances):
            content, size = await files.read(f"{folder}/{HOSTS}/{number}/output/data/{name}", 0, junit.MAX_JUNIT_BYTES)
            if size > junit.MAX_JUNIT_BYTES:
                raise junit.Unusable(f"{name} is larger than the limit of {junit.MAX_JUNIT_BYTES >> 20} MiB")
            if content:
                return content
        raise junit.Unusable(f"the script wrote no {name} in SM_OUTPUT_DATA_DIR")

    async def without_secrets(self, job: JobSummary, text: str) -> str:
        files, folder = await _open(job)
        secrets, _ = await files.read(f"{folder}/{SECRETS}", 0, _PAGE_BYTES)
        return hide(text, json.loads(secrets or "[]"))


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
    if job.started_at and job.ended_at:
        job.billable_seconds = (job.ended_at - job.started_at).total_seconds() * len(nodes)
    elif job.started_at:
        job.billable_seconds = None
    return job


async def _open(job: JobSummary) -> tuple[ClusterFiles, str]:
    from mlfleet.testjobs.backends.slurm.goal import cluster_files

    conn_id, _, folder = (job.output_uri or "").removeprefix(_SCHEME).partition("/")
    return await cluster_files(unquote(conn_id)), f"/{folder}"


async def _pages(files: ClusterFiles, path: str, end: int) -> Log:
    while end > 0:
        start = max(end - _PAGE_BYTES, 0)
        page, _ = await files.read(path, start, end - start)
        if len(page) < end - start:
            raise WrongRequest(f"{path} has changed since its job ended, so its metrics cannot be trusted")
        # The first line may have begun on the page before, and is read again with it.
        line_end = re.search(rb"[\r\n]", page[:-1]) if start else None
        cut = line_end.end() if line_end else 0
        end = start + cut
        yield [LogEntry(0, line) for line in page[cut:].decode(errors="replace").split("\n") if line]

"""The batch jobs that the slurmrestd stand-in accepts. Their scripts run on this machine, as the node ``localhost``."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlfleet.sandbox.processes import Child, end
from mlfleet.sandbox.slurmrestd_cluster import Cluster, ClusterJob

Error = tuple[int, str]

NODE = "localhost"
_INVALID_PARTITION = (2000, "Invalid partition name specified")
_NO_ENVIRONMENT = (2127, "Environment is missing in job")
_NO_SCRIPT = (2009, "Job script not specified")
_TOO_LONG = (2012, "Pathname of a file, directory or other parameter too long")
_DOES_NOT_FIT = (2015, "Requested partition configuration not available now")
_OUTPUT_NOT_OPENED = 53


@dataclass
class BatchJob(ClusterJob):
    #: The job description, as it was sent.
    request: dict[str, Any] = field(default_factory=dict)
    user: str = ""
    reason: str = "None"
    array_id: int = 0
    #: None until an array is split into its elements.
    index: int | None = None
    exit_code: int = 0
    signal: int = 0
    end_time: float = 0
    forgotten: bool = False
    #: The first component's id, if this is a component of a heterogeneous job.
    leader_id: int = 0
    #: A sibling in a federation has taken it. This record then stays as it is.
    revoked: bool = False

    @property
    def ids(self) -> tuple[int, ...]:
        """The ids that it answers to."""
        return self.job_id, self.array_id, self.leader_id

    @property
    def live(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING", "RUNNING")

    @property
    def output(self) -> str:
        pattern = self.request.get("standard_output") or ("slurm-%A_%a.out" if self.array_id else "slurm-%j.out")
        values = {"%": "%", "j": self.job_id, "A": self.array_id, "a": 0xFFFFFFFE if self.index is None else self.index}
        name = re.sub("%([%jAa])", lambda found: str(values[found[1]]), pattern)
        return str(Path(self.request.get("current_working_directory", "/"), name))


class BatchQueue:
    """Call it with the cluster's lock held.

    Without ``run_scripts`` a job that has started runs until ``finish`` is called.
    """

    def __init__(self, cluster: Cluster, *, run_scripts: bool) -> None:
        self._cluster = cluster
        self._run_scripts = run_scripts
        self._children: dict[int, Child] = {}
        self._folder = TemporaryDirectory(prefix="mlfleet-slurm-jobs-")
        self.jobs_dir = self._folder.name
        self.partitions = ["batch"]
        #: How many jobs run at once.
        self.slots = 4
        #: Seconds after its end at which a job is forgotten.
        self.min_job_age = 300.0
        #: The error with which every submission is refused.
        self.refusal: Error | None = None
        #: The id of each job that has been started, once for each start.
        self.starts: list[int] = []

    @property
    def jobs(self) -> list[BatchJob]:
        return [job for job in self._cluster.jobs.values() if isinstance(job, BatchJob)]

    def find(self, job_id: int) -> list[BatchJob]:
        return [job for job in self.jobs if job_id in job.ids and not job.forgotten]

    def submit(self, request: dict[str, Any], user: str) -> int | Error:
        partition = request.get("partition") or self.partitions[0]
        refusals = {
            _NO_SCRIPT: not request.get("script"),
            _NO_ENVIRONMENT: not request.get("environment"),
            _TOO_LONG: len(request.get("comment", "").encode()) > 1024,
            _INVALID_PARTITION: not set(partition.split(",")) <= set(self.partitions),
        }
        if error := self.refusal or next((error for error, applies in refusals.items() if applies), None):
            return error
        job_id, minutes = len(self._cluster.jobs) + 1, request.get("time_limit", {}).get("number")
        job = BatchJob(job_id, [], partition, minutes, request.get("requeue", True), request=request, user=user)
        job.array_id, job.reason = job_id if request.get("array") else 0, "JobHeldUser"
        self._cluster.jobs[job_id] = job
        if not request.get("hold"):
            self.release(job)
        return job_id

    def release(self, job: BatchJob) -> Error | None:
        """As in Slurm, a job that is too large is released, and the answer is an error all the same."""
        if job.reason != "JobHeldUser":
            return None
        if int(str(job.request.get("nodes", 1)).partition("-")[0]) > max(len(self._cluster.nodes), 1):
            job.reason = "PartitionConfig"
            return _DOES_NOT_FIT
        job.reason = "Dependency" if job.request.get("dependency") else "Resources"  # It is never taken as met.
        if job.array_id:
            *others, job.index = _indices(job.request["array"])  # The last element keeps the array's id.
            for index in others:
                element_id = len(self._cluster.jobs) + 1
                self._cluster.jobs[element_id] = replace(job, job_id=element_id, index=index)
        return None

    def finish(self, job: BatchJob, state: str = "COMPLETED", exit_code: int = 0) -> None:
        if job.revoked:
            return
        if child := self._children.pop(job.job_id, None):
            end([child], grace=1)
        job.state, job.exit_code, job.end_time = state, exit_code, time.time()

    def tick(self) -> None:
        jobs = self.jobs
        for job in jobs:
            child = self._children.get(job.job_id)
            if child and (status := child.process.poll()) is not None:
                job.signal = max(-status, 0)
                self.finish(job, "FAILED" if status else "COMPLETED", max(status, 0))
            elif job.state == "RUNNING" and job.time_limit and time.time() > job.start_time + 60 * job.time_limit:
                self.finish(job, "TIMEOUT")
            job.forgotten |= not job.live and time.time() > job.end_time + self.min_job_age
        free = self.slots - sum(job.state == "RUNNING" for job in jobs)
        for job in [job for job in jobs if job.state == "PENDING" and job.reason == "Resources"][: max(free, 0)]:
            job.state, job.reason, job.nodes, job.start_time = "RUNNING", "None", [NODE], time.time()
            self.starts.append(job.job_id)
            if self._run_scripts:
                self._launch(job)

    def close(self) -> None:
        end(self._children.values(), grace=0)
        self._folder.cleanup()

    def _launch(self, job: BatchJob) -> None:
        script, folder = Path(self.jobs_dir, f".script-{job.job_id}"), Path(job.request["current_working_directory"])
        script.write_text(job.request["script"])
        script.chmod(0o700)
        env = dict(entry.split("=", 1) for entry in job.request["environment"])
        env |= {"SLURM_JOB_ID": str(job.job_id), "SLURM_JOB_NODELIST": NODE, "SLURM_JOB_NUM_NODES": "1"}
        if job.array_id:
            count = len(_indices(job.request["array"]))
            array = {"JOB_ID": job.array_id, "TASK_ID": job.index, "TASK_COUNT": count}
            env |= {f"SLURM_ARRAY_{name}": str(value) for name, value in array.items()}
        try:
            cwd = folder if folder.is_dir() else Path(self.jobs_dir)
            Path(job.output).touch(0o666 & ~int(env.get("SLURM_UMASK", "022"), 8))
            self._children[job.job_id] = Child([str(script)], env=env, log=Path(job.output), cwd=cwd)
        except OSError:
            job.signal = _OUTPUT_NOT_OPENED
            self.finish(job, "FAILED")


def _indices(text: str) -> list[int]:
    parts = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", text.partition("%")[0])
    return sorted({n for first, last, step in parts for n in range(int(first), int(last or first) + 1, int(step or 1))})

"""A stand-in for slurmrestd: the calls that read and update nodes, and that submit, read, update and cancel jobs."""

from __future__ import annotations

import re
import secrets
import ssl
import time
from typing import Any
from urllib.parse import unquote

from mlfleet.sandbox.server import Request, Response, StandIn
from mlfleet.sandbox.slurmrestd_batch import BatchJob, BatchQueue
from mlfleet.sandbox.slurmrestd_cluster import Cluster, ClusterJob, ClusterNode
from mlfleet.slurm.hostlist import compress, expand

USER = "slurm"

#: The API versions that each release serves.
RELEASES = {"22.05.8": (36, 37, 38), "23.11.10": (39, 40), "24.11.5": (40, 41, 42), "25.11.0": (41, 42, 43, 44)}

_ROUTE = re.compile(r"/slurm/v0\.0\.(\d+)/(ping|nodes|node|jobs|job|reservations)(?:/([^/]*))?/?")
_OPERATIONS = {
    ("GET", "ping"): "Ping",
    ("GET", "nodes"): "GetNodes",
    ("GET", "jobs"): "GetJobs",
    ("GET", "reservations"): "GetReservations",
    ("POST", "nodes"): "UpdateNodes",
    ("POST", "node"): "UpdateNodes",
    ("POST", "job"): "UpdateJob",
    ("GET", "job"): "GetJob",
    ("DELETE", "job"): "CancelJob",
}
_INVALID_JOB_ID = (2017, "Invalid job id specified")
_JOB_FINISHED = (2084, "Job has already finished")
_ALREADY_DONE = (2021, "Job/step already completing or completed")
_NO_CONTROLLER = (1800, "Unable to contact slurm controller (connect failure)")


class Slurmrestd(StandIn):
    """Serve ``cluster`` as one release of Slurm would.

    :param nodes: a hostlist of cloud nodes, which start powered down.
    :param demand: a hostlist of nodes that Slurm waits for whenever they have no machine.
    :param realtime: let Slurm's timers follow the clock, rather than ``cluster.advance``.
    :param run_scripts: really run the scripts of the jobs that are submitted.
    """

    def __init__(
        self,
        nodes: str = "",
        *,
        demand: str = "",
        realtime: bool = False,
        run_scripts: bool = False,
        release: str = "24.11.5",
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(tls=tls)
        self.token = secrets.token_urlsafe(24)
        self.release = release
        #: Turn this off to have slurmrestd answer while slurmctld does not.
        self.controller_up = True
        self.cluster = Cluster()
        self.lock = self.cluster.lock
        self.batch = BatchQueue(self.cluster, run_scripts=run_scripts)
        self.cluster.add_nodes(nodes)
        self.cluster.demand = set(expand(demand))
        self.cluster.advance(0)
        self._advanced_at = time.monotonic() if realtime else None

    def connections(self) -> dict[str, dict[str, Any]]:
        address = {"schema": self.url.partition(":")[0], "host": self.host, "port": self.port}
        login = {"login": USER, "password": self.token}
        extra = {"transport": "rest", "jobs_dir": self.batch.jobs_dir}
        return {"slurm_default": {"conn_type": "slurm", **address, **login, "extra": extra}}

    def stop(self) -> None:
        super().stop()
        with self.lock:
            self.batch.close()

    def operation(self, request: Request) -> str:
        route = _ROUTE.fullmatch(request.path)
        served = route and int(route[1]) in RELEASES[self.release]
        if not (route and served):
            return "Unknown"
        return "SubmitJob" if route[3] == "submit" else _OPERATIONS.get((request.method, route[2]), "Unknown")

    def handle(self, request: Request) -> Response:
        if "X-SLURM-USER-TOKEN" not in request.headers:
            return Response(401, b"Authentication failure")
        route, operation = _ROUTE.fullmatch(request.path), self.operation(request)
        if not route or operation == "Unknown":
            return Response(404, b"Unable to find requested URL. Please query the '/openapi/v3' endpoint.")
        version, target = int(route[1]), unquote(route[3] or "")
        if request.method == "POST" and self.release < ("24.11" if route[2] == "nodes" else "23.02"):
            return Response(405, b"Requested REST method is not defined at URL.")
        # slurmrestd only passes the token on. It is slurmctld that checks it.
        admitted = request.headers["X-SLURM-USER-TOKEN"] == self.token
        if operation == "Ping":
            return self._reply({"pings": [{"pinged": "UP" if admitted and self.controller_up else "DOWN"}]})
        if not admitted:
            return self._reply({}, (1007, "Protocol authentication error"), status=511)
        with self.lock:
            self._keep_time()
            self.batch.tick()
            return self._serve(operation, version, target, request)

    def _serve(self, operation: str, version: int, target: str, request: Request) -> Response:
        if not self.controller_up:
            if self.release < "23.02":
                return self._reply({"nodes": [], "jobs": []}, _NO_CONTROLLER, status=200)
            return self._reply({}, _NO_CONTROLLER, status=502)
        if operation == "GetNodes":
            return self._reply({"nodes": [_node(node, version) for node in self.cluster.nodes.values()]})
        if "Job" in operation:
            return self._serve_jobs(operation, version, target, request)
        if operation == "GetReservations":
            return self._reply({"reservations": []})
        return self._update_nodes(target, request.json())

    def _serve_jobs(self, operation: str, version: int, target: str, request: Request) -> Response:
        if operation == "SubmitJob":
            outcome = self.batch.submit(request.json()["job"], request.headers.get("X-SLURM-USER-NAME", USER))
            # A refusal comes without a submit plugin's words, and without the name of a limit.
            return self._reply({"job_id": outcome}) if isinstance(outcome, int) else self._reply({}, outcome)
        jobs = [job for job in self.cluster.jobs.values() if not (isinstance(job, BatchJob) and job.forgotten)]
        if operation != "GetJobs":
            jobs = [job for job in jobs if int(target) in (job.ids if isinstance(job, BatchJob) else [job.job_id])]
        if operation == "CancelJob":
            return self._cancel(jobs)
        if operation != "GetJobs" and not jobs:
            return self._reply({"jobs": []}, _INVALID_JOB_ID, status=404)
        if operation == "UpdateJob":
            return self._update_job(jobs[0], request.json())
        return self._reply({"jobs": [_job(job, version) for job in jobs]})

    def _cancel(self, jobs: list[ClusterJob]) -> Response:
        live = [job for job in jobs if job.state in ("PENDING", "CONFIGURING", "RUNNING")]
        for job in live:
            if isinstance(job, BatchJob):
                self.batch.finish(job, "CANCELLED")
            else:
                self.cluster.cancel(job.job_id)
        code, text = _ALREADY_DONE if jobs else _INVALID_JOB_ID
        return self._reply({"status": [] if live else [{"error": {"string": text, "code": code, "message": text}}]})

    def _update_nodes(self, target: str, body: dict[str, Any]) -> Response:
        names = expand(target or body["name"])
        words = set(body.get("state", ()))
        # Slurm has no word for a forced power-down: it is these two flags together.
        state = "POWER_DOWN_FORCE" if words == {"POWER_DOWN", "POWERED_DOWN"} else "+".join(sorted(words))
        if "POWER_DOWN_FORCE" in words:
            return self._reply({}, (9207, "Data parser unable to parse invalid flag"))
        error = self.cluster.update(names, state, body.get("reason"))
        for field in ("address", "hostname"):
            if field in body and not error:
                for name, value in zip(names, expand(body[field]), strict=True):
                    setattr(self.cluster.nodes[name], field, value)
        return self._reply({}, error)

    def _update_job(self, job: ClusterJob, body: dict[str, Any]) -> Response:
        if job.state not in ("PENDING", "CONFIGURING", "RUNNING"):
            return self._reply({}, _JOB_FINISHED)
        job.admin_comment = body.get("admin_comment", job.admin_comment)
        error = self.batch.release(job) if body.get("hold") is False and isinstance(job, BatchJob) else None
        return self._reply({"results": None}, error)

    def _keep_time(self) -> None:
        if self._advanced_at is not None:
            before, self._advanced_at = self._advanced_at, time.monotonic()
            self.cluster.advance(self._advanced_at - before)

    def _reply(self, content: dict[str, Any], error: tuple[int, str] | None = None, status: int = 500) -> Response:
        errors = [{"description": "", "error_number": error[0], "error": error[1], "source": ""}] if error else []
        meta = {"Slurm" if self.release < "23.11" else "slurm": {"release": self.release, "cluster": "lab"}}
        return Response.json(content | {"meta": meta, "errors": errors, "warnings": []}, status if error else 200)


def _node(node: ClusterNode, version: int) -> dict[str, Any]:
    flags = sorted(node.flags)
    old_state = {"state": node.base.lower().replace("mixed", "allocated"), "state_flags": flags}
    return {
        "name": node.name,
        "address": node.address,
        "hostname": node.hostname,
        "reason": node.reason,
        "reason_changed_at": _number(node.reason_at, version),
        "boot_time": _number(node.boot_time, version),
        "last_busy": _number(node.last_busy, version),
        **(old_state if version < 39 else {"state": [node.base, *flags]}),
    }


def _job(job: ClusterJob, version: int) -> dict[str, Any]:
    words = ["RUNNING", "CONFIGURING", "POWER_UP_NODE"] if job.state == "CONFIGURING" else [job.state]
    words += ["REVOKED"] * (isinstance(job, BatchJob) and job.revoked)
    return {
        "job_id": job.job_id,
        "job_state": job.state if version < 40 else words,
        "nodes": compress(job.nodes),
        "partition": job.partition,
        "time_limit": _number(job.time_limit, version),
        "restart_cnt": job.restarts,
        "submit_time": _number(job.submit_time, version),
        "start_time": _number(job.start_time, version),
        "admin_comment": job.admin_comment,
    } | (_batch_job(job, version) if isinstance(job, BatchJob) else {})


def _batch_job(job: BatchJob, version: int) -> dict[str, Any]:
    code, signal = (None, job.signal) if job.signal else (job.exit_code, None)
    return {
        "name": job.request.get("name", ""),
        "user_name": job.user,
        "comment": job.request.get("comment", ""),
        "state_reason": job.reason,
        "array_job_id": _number(job.array_id, version),
        "array_task_id": _number(job.index, version),
        "array_task_string": job.request.get("array", "") if job.index is None else "",
        "het_job_id": _number(job.leader_id, version),
        "het_job_offset": _number(job.job_id - job.leader_id if job.leader_id else 0, version),
        "exit_code": {"return_code": _number(code, version), "signal": {"id": _number(signal, version)}},
        "end_time": _number(job.end_time, version),
        "current_working_directory": job.request.get("current_working_directory", ""),
        "standard_output": job.output,
        "standard_error": job.output,
    }


def _number(value: float | None, version: int) -> Any:
    if version < 39:
        return None if value is None else int(value)
    return {"set": value is not None, "infinite": value is None, "number": int(value or 0)}

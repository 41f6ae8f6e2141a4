"""The queue through slurmrestd."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

import httpx

from mlfleet.core.clients.http import json_object
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.slurm.controller import Refused, Unsupported, replies
from mlfleet.slurm.controller.rest_api import RestApi, is_slurms
from mlfleet.slurm.jobs.model import JobRecord
from mlfleet.slurm.jobs.refusals import submission_error
from mlfleet.slurm.jobs.rest_options import job_description
from mlfleet.slurm.jobs.submission import PRIVATE_UMASK, Submission, umask_variables

#: A federation's ids begin here. slurmrestd 24.11 calls such an id invalid in a path, as if the job were gone.
_FIRST_FEDERATED_ID = 1 << 26
_FIRST_WITH_JOBS = "v0.0.40"
#: slurmrestd cannot make a folder or say where the user's home is, and every node has this one.
_DEFAULT_JOBS_DIR = "/tmp"  # noqa: S108
#: Slurm refuses a job with no environment.
_ENVIRONMENT = ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
#: slurmd's own, which a job over REST would otherwise get.
_USUAL_UMASK = "0022"


class RestQueue:
    files = None

    def __init__(self, api: RestApi) -> None:
        self._api, self._login, self._jobs_dir = api, api.login, api.settings.jobs_dir or _DEFAULT_JOBS_DIR

    async def jobs_dir(self) -> str:
        if not self._jobs_dir.startswith("/"):
            raise WrongRequest(f"{self._api.where}: jobs_dir: give the absolute path of a folder that exists")
        return self._jobs_dir

    async def submit_held(self, submission: Submission) -> int:
        await self._version()
        # In /tmp, what the script itself writes would be open to every user of the node.
        environment = [*_ENVIRONMENT, *umask_variables(_USUAL_UMASK if self._api.settings.jobs_dir else PRIVATE_UMASK)]
        job = job_description(submission.options) | {"script": submission.script, "environment": environment}
        # Only a federation reads this. A sibling could take the job, and this connection would not see its end.
        job |= {"clusters": self._api.cluster} if self._api.cluster else {}
        response = await self._api.exchange("SubmitJob", "POST", "job/submit", json={"job": job | {"hold": True}})
        reply = json_object(response) or {}
        if verdict := "; ".join(dict.fromkeys(str(each.get("error") or "") for each in reply.get("errors") or ())):
            raise submission_error(verdict, _remarks(reply), self._api.where)
        if not (job_id := replies.number(reply.get("job_id"))):
            raise TryAgain(f"{self._api.where} gave no job id")
        return job_id

    async def release(self, job_id: int) -> None:
        try:
            await self._change("UpdateJob", "POST", f"job/{job_id:d}", json={"hold": False})
        except Refused as error:
            if job_id < _FIRST_FEDERATED_ID:
                raise
            raise Refused(f"{error}; in a federation, use the transport local or ssh") from None

    async def cancel(self, job_ids: Collection[int]) -> None:
        for job_id in job_ids:
            with replies.excusing_a_gone_job():
                if job_id < _FIRST_FEDERATED_ID:
                    reply = await self._change("CancelJob", "DELETE", f"job/{job_id:d}")
                else:
                    reply = await self._change("CancelJob", "DELETE", "jobs/", json={"jobs": [str(job_id)]})
                # From 24.05 a failure comes with HTTP 200, in a list of its own.
                if failures := [each["error"]["string"] for each in reply.get("status") or () if each["error"]["code"]]:
                    raise replies.error_for("; ".join(failures), self._api.where)

    async def listing(self, *, everyone: bool = False) -> list[JobRecord]:
        records = await self._read("GetJobs", "jobs")
        return records if everyone or not self._login else [each for each in records if each.user in (self._login, "")]

    async def read(self, job_id: int) -> list[JobRecord]:
        if job_id >= _FIRST_FEDERATED_ID:
            return [each for each in await self.listing(everyone=True) if job_id in (each.job_id, each.element_id)]
        return await self._read("GetJob", f"job/{job_id:d}")

    async def accounted(self, job_id: int) -> list[JobRecord]:
        response = await self._api.send("GetAccountedJob", "GET", f"/slurmdb/{await self._version()}/job/{job_id:d}")
        if response.status_code == httpx.codes.NOT_FOUND and not is_slurms(response):
            return []
        return [_from_accounting(entry) for entry in replies.listing(response.content, "jobs", self._api.where)]

    async def _read(self, operation: str, path: str) -> list[JobRecord]:
        await self._version()
        with replies.reading(), replies.excusing_a_gone_job():
            body, where = await self._api.call(operation, "GET", path), self._api.where
            return await asyncio.to_thread(lambda: list(map(_from_controller, replies.listing(body, "jobs", where))))
        return []

    async def _change(self, operation: str, method: str, path: str, **options: Any) -> dict[str, Any]:
        await self._version()
        return replies.document(await self._api.call(operation, method, path, **options), self._api.where)

    async def _version(self) -> str:
        if (version := await self._api.version()) < _FIRST_WITH_JOBS:
            raise Unsupported(f"{self._api.where} cannot run jobs before Slurm 23.11; use the transport local or ssh")
        return version


def _remarks(reply: Mapping[str, Any]) -> str:
    """Return what a refusal says besides Slurm's verdict. slurmrestd 24.11 drops a submit plugin's words."""
    described = (each.get("description") for each in reply["errors"])
    texts = dict.fromkeys(filter(None, (reply.get("job_submit_user_msg"), *described)))
    return "; ".join(text for text in texts if text != "Batch job submission failed")


def _from_controller(entry: Mapping[str, Any]) -> JobRecord:
    reason = entry.get("state_description") or entry.get("state_reason") or ""
    return JobRecord(
        **_common(entry, entry.get("array_job_id"), entry.get("array_task_id"), entry.get("array_task_string"))
        | _component(entry.get("het_job_id"), entry.get("het_job_offset")),
        user=entry.get("user_name") or "",
        comment=entry.get("comment") or "",
        state=replies.job_state(replies.words(entry["job_state"])),
        reason="" if reason == "None" else reason,
        admin_comment=entry.get("admin_comment") or "",
        submitted_at=replies.moment(entry.get("submit_time")),
        started_at=replies.moment(entry.get("start_time")),
        ended_at=replies.moment(entry.get("end_time")),
        work_dir=entry.get("current_working_directory") or "",
        output=entry.get("standard_output") or "",
        error=entry.get("standard_error") or "",
    )


def _from_accounting(entry: Mapping[str, Any]) -> JobRecord:
    array, het, times = entry["array"], entry.get("het") or {}, entry["time"]
    return JobRecord(
        **_common(entry, array.get("job_id"), array.get("task_id"), array.get("task"))
        | _component(het.get("job_id"), het.get("job_offset")),
        user=entry.get("user") or "",
        state=replies.words(entry["state"]["current"])[0],
        admin_comment=entry.get("comment", {}).get("administrator") or "",
        submitted_at=replies.moment(times.get("submission")),
        started_at=replies.moment(times.get("start")),
        ended_at=replies.moment(times.get("end")),
        work_dir=entry.get("working_directory") or "",
        output=entry.get("stdout") or "",
    )


def _component(leader: Any, offset: Any) -> dict[str, Any]:
    return {"job_id": job_id, "index": f"+{replies.number(offset)}"} if (job_id := replies.number(leader)) else {}


def _common(entry: Mapping[str, Any], array_id: Any, index: Any, indices: str | None) -> dict[str, Any]:
    exit_status = entry.get("exit_code") or {}
    return {
        "job_id": replies.number(array_id) or entry["job_id"],
        "index": str(index["number"]) if index and index.get("set") else indices or "",
        "element_id": entry["job_id"],
        "name": entry.get("name") or "",
        "partition": entry.get("partition") or "",
        "nodes": (entry.get("nodes") or "").removeprefix("None assigned"),
        "exit_code": replies.number(exit_status.get("return_code")),
        "signal": replies.number((exit_status.get("signal") or {}).get("id")),
        "restarts": replies.number(entry.get("restart_cnt")),
    }

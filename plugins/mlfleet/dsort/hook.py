"""Every call to AIStore, and the translation of its errors.

The ``aistore`` SDK is not used: it resends a start after a lost reply, and cannot list jobs.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
from airflow.sdk import BaseHook

from mlfleet.core.clients.http import HttpService, connection_test, json_object
from mlfleet.core.errors import Throttled, TryAgain, WrongRequest
from mlfleet.dsort.connection import build_client
from mlfleet.dsort.model import DsortJob, JobInfo
from mlfleet.dsort.prefetch import PrefetchShare
from mlfleet.dsort.spec import namespace_of

T = TypeVar("T")

DEFAULT_CONN_ID = "aistore_default"
JOB_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")

_PREFETCH = "prefetch-listrange"
_OWN = {"provider": "ais"}
_NO_SUCH_JOB = "srt-mlfleet-probe"
#: A start waits for every target to set up, and an abort for every target to stop.
_SLOW_CALL = httpx.Timeout(120, connect=10)


class Starting(Throttled):
    """The cluster is starting and turns every call away."""


class Unanswered(TryAgain):
    """The cluster answered, but not with what was asked for."""


class AIStoreHook(BaseHook):
    """The dSort API of one AIStore cluster. Its calls are coroutines, and none is repeated after a lost reply."""

    conn_name_attr = "aistore_conn_id"
    default_conn_name = DEFAULT_CONN_ID
    conn_type = "aistore"
    hook_name = "AIStore"

    def __init__(self, aistore_conn_id: str = DEFAULT_CONN_ID, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.aistore_conn_id = aistore_conn_id
        # A 5xx is read here, since its message names the target that is away.
        self._send = HttpService("dsort", aistore_conn_id, build_client, is_outage=lambda _: False).request

    def test_connection(self) -> tuple[bool, str]:
        async def describe() -> str:
            await self.check()
            return "The cluster has dSort, every target answers, and the credentials are accepted"

        return connection_test(self.aistore_conn_id, describe())

    async def check(self) -> None:
        """Raise unless the cluster has dSort and every target answers. A read by id shows that; the list cannot."""
        await self.get_job(_NO_SUCH_JOB)

    async def start_job(self, request: dict[str, Any]) -> str:
        """Start a job and return its id. Each call is a new job."""
        if "dsorter_mem_threshold" not in request.get("Config", {}):
            # Left to choose, 5.0 asks its targets for their memory, is refused, and starts nothing.
            request = {"dsorter_type": "dsort_general"} | request
        request = request | {
            key: await self._by_uuid(request[key]) for key in ("input_bck", "output_bck") if key in request
        }
        response = await self._send("Start", "POST", "v1/sort", json=request, timeout=_SLOW_CALL)
        if "stats.NodeStatus" in _message(response):
            raise WrongRequest(f"{self._cluster} cannot choose a sorter by dsorter_mem_threshold; give dsorter_type")
        return self._new_id(response, "start the job")

    async def get_job(self, job_id: str) -> DsortJob | None:
        """Ask every target about a job. None means that none of them knows it."""
        response = await self._send("Get", "GET", "v1/sort", params={"uuid": job_id})
        if _is_unknown(response):
            return None

        def read(targets: Any) -> DsortJob:
            if isinstance(targets, list):
                raise self._not_built_in()
            if targets == {}:
                raise Unanswered(f"{self._cluster} has no active targets")
            return DsortJob.of_targets([JobInfo.model_validate(each) for each in targets.values()])

        return self._parse(response, "read a job", read)

    async def list_jobs(self, regex: str = "", *, only_active: bool = False) -> list[DsortJob]:
        """List the jobs whose description matches. Targets that are away are left out without a word."""
        query = {"regex": regex, "only_active": "true" if only_active else ""}
        params = {name: value for name, value in query.items() if value}
        response = await self._send("List", "GET", "v1/sort", params=params)

        def read(entries: Any) -> list[DsortJob]:
            return [DsortJob.of_entry(JobInfo.model_validate(each)) for each in entries or ()]

        # The list has no pages, so it can run to megabytes.
        return await asyncio.to_thread(self._parse, response, "list jobs", read)

    async def abort_job(self, job_id: str) -> None:
        """Abort a job. That it has ended, or is unknown, is no error."""
        response = await self._send("Abort", "DELETE", "v1/sort/abort", params={"uuid": job_id}, timeout=_SLOW_CALL)
        if not _is_unknown(response):
            self._raise_for(response, "abort a job")

    async def start_prefetch(self, bucket: dict[str, Any], names: dict[str, Any]) -> str:
        """Copy objects from the cloud into the cluster, unless it has their latest version. Return the id."""
        response = await self._send(
            "Prefetch",
            "POST",
            f"v1/buckets/{bucket['name']}",
            params={"provider": bucket["provider"], "namespace": namespace_of(bucket)},
            json={"action": _PREFETCH, "value": names | {"latest-ver": True}},
            timeout=_SLOW_CALL,
        )
        return self._new_id(response, "prefetch the input")

    async def get_prefetches(self, bucket: dict[str, Any], prefetch_id: str) -> list[PrefetchShare]:
        """Return each target's share of one prefetch or, with no id, of those that are running on the bucket."""
        wanted = {"id": prefetch_id} if prefetch_id else {"bck": await self._by_uuid(bucket), "show_active": True}
        response = await self._send(
            "GetPrefetch", "GET", "v1/cluster", params={"what": "qryxstats"}, json=wanted | {"kind": _PREFETCH}
        )
        if _is_unknown(response):
            return []

        def read(targets: Any) -> list[PrefetchShare]:
            return [PrefetchShare.model_validate(each) for shares in targets.values() for each in shares]

        return self._parse(response, "read a prefetch", read)

    async def abort_prefetch(self, prefetch_id: str) -> None:
        """Abort a prefetch. That it has ended, or is unknown, is no error."""
        assert prefetch_id, "without an id, every prefetch on the cluster would be aborted"
        order = {"action": "stop", "value": {"ID": prefetch_id, "Kind": _PREFETCH}}
        self._raise_for(await self._send("AbortPrefetch", "PUT", "v1/cluster", json=order), "abort a prefetch")

    async def create_bucket(self, name: str) -> None:
        self._raise_for(await self._to_bucket("CreateBucket", "POST", name, "create-bck"), "create a bucket")

    async def put_object(self, bucket: str, name: str, content: bytes) -> None:
        reply = await self._send("PutObject", "PUT", f"v1/objects/{bucket}/{name}", params=_OWN, content=content)
        # The gateway redirects to the target that will store the object, which needs the token too.
        if reply.is_redirect:
            reply = await self._send("PutObject", "PUT", reply.headers["Location"], content=content)
        self._raise_for(reply, "store an object")

    async def destroy_bucket(self, name: str) -> None:
        if not _is_unknown(reply := await self._to_bucket("DestroyBucket", "DELETE", name, "destroy-bck")):
            self._raise_for(reply, "destroy a bucket")

    async def _to_bucket(self, operation: str, method: str, name: str, action: str) -> httpx.Response:
        return await self._send(operation, method, f"v1/buckets/{name}", params=_OWN, json={"action": action})

    async def _by_uuid(self, bucket: dict[str, Any]) -> dict[str, Any]:
        """Replace a remote cluster's alias with its id. The proxy takes either, but dSort's targets do not."""
        if not (alias := bucket.get("namespace", {}).get("uuid")):
            return bucket
        reply = await self._send("Remotes", "GET", "v1/cluster", params={"what": "remote"})
        ids = self._parse(
            reply,
            "list remote clusters",
            lambda got: {each.get("alias"): each.get("uuid") for each in got.get("a") or ()},
        )
        return bucket | {"namespace": bucket["namespace"] | {"uuid": ids.get(alias, alias)}}

    def _new_id(self, response: httpx.Response, purpose: str) -> str:
        self._raise_for(response, purpose)
        if not JOB_ID.fullmatch(new_id := response.text.strip()):
            raise self._unreadable(purpose)
        return new_id

    @property
    def _cluster(self) -> str:
        return f"The AIStore cluster of connection {self.aistore_conn_id!r}"

    def _parse(self, response: httpx.Response, purpose: str, read: Callable[[Any], T]) -> T:
        self._raise_for(response, purpose)
        try:
            return read(json.loads(response.content))
        except (ValueError, TypeError, AttributeError):
            raise self._unreadable(purpose) from None

    def _raise_for(self, response: httpx.Response, purpose: str) -> None:
        status, message = response.status_code, _message(response)
        if response.is_success:
            return
        if status == httpx.codes.NOT_IMPLEMENTED:
            raise self._not_built_in()
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            # The message is left out: it can quote the token.
            raise WrongRequest(
                f"{self._cluster} refused to {purpose} (HTTP {status}). Set the connection's password to a valid "
                "token with admin rights, which dSort needs even to read"
            )
        if status == httpx.codes.SERVICE_UNAVAILABLE and not response.content:
            raise Starting(f"{self._cluster} is starting (HTTP 503)")
        # A 404 without AIStore's error message comes from a load balancer that cannot reach the cluster.
        if status >= 500 or status == httpx.codes.REQUEST_TIMEOUT or (status == httpx.codes.NOT_FOUND and not message):
            raise Unanswered(f"{self._cluster} could not {purpose} (HTTP {status}): {message or 'no reason given'}")
        reason = message or "check the connection's host, port and schema"
        raise WrongRequest(f"{self._cluster} refused to {purpose} (HTTP {status}): {reason}")

    def _unreadable(self, purpose: str) -> Unanswered:
        return Unanswered(f"{self._cluster} was asked to {purpose}, and its reply is not dSort's; check the host")

    def _not_built_in(self) -> WrongRequest:
        return WrongRequest(f"{self._cluster} was built without dSort; run nodes that were built with -tags=dsort")


def _is_unknown(response: httpx.Response) -> bool:
    return response.status_code == httpx.codes.NOT_FOUND and bool(_message(response))


def _message(response: httpx.Response) -> str:
    return str((json_object(response) or {}).get("message", ""))[:500] if response.is_error else ""

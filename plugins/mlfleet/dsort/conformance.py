"""What the dSort tasks assume of a cluster, checked in a bucket of the run's own."""

from __future__ import annotations

import io
import tarfile
from typing import Any, ClassVar

from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry.conformance import ConformanceSuite, Verification, refusal_of
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.dsort.hook import DEFAULT_CONN_ID, AIStoreHook
from mlfleet.dsort.inventory import DSORT_JOBS
from mlfleet.dsort.model import Description, DsortJob, token
from mlfleet.dsort.spec import load_spec
from mlfleet.dsort.system import Cluster

_SHARDS, _RECORDS = 4, 5


class DsortSuite(ConformanceSuite):
    conn_id: ClassVar = DEFAULT_CONN_ID

    def __init__(self) -> None:
        self._hook = AIStoreHook()
        self._started = 0

    async def prepare(self, loaded: LoadedFiles) -> str:
        await self._hook.check()
        return "an ais:// bucket of 60 kB and three dSort jobs of a few seconds, at no cost"

    async def run(self, run: Verification) -> None:
        self._run, self._bucket = run, f"mlfleet-verify-{run.token}"
        run.undo(f"the bucket ais://{self._bucket}", lambda: self._hook.destroy_bucket(self._bucket))
        run.undo("the dSort jobs", self._abort_all)
        run.expect("A job that nobody started is unknown", await self._hook.get_job(f"srt-{run.token}") is None)
        refusal = await refusal_of(self._start(_SHARDS), WrongRequest)
        run.expect("A start on a missing bucket is refused", "HTTP 404" in refusal)
        await self._hook.create_bucket(self._bucket)
        for shard in range(_SHARDS):
            await self._hook.put_object(self._bucket, f"in-{shard}.tar", _shard(shard))

        job = await self._ending(await self._start(_SHARDS))
        counts = job.input_shards, job.shards_read, job.records, job.shards_written
        expected = _SHARDS, _SHARDS, _SHARDS * _RECORDS, 2
        run.expect("A job's counts add up over its targets", counts == expected and not job.failure, job.failure or "")
        listed = await self._hook.list_jobs(job.description.token)
        run.expect("A job is found by the token in its description", [each.id for each in listed] == [job.id])
        await self._hook.abort_job(job.id)
        run.expect("An abort leaves a job that has ended as it is", not (await self._ending(job.id)).aborted)

        job = await self._ending(await self._start(_SHARDS + 1))
        run.expect("A missing shard aborts the job, and is named", "does not exist" in (job.failure or ""))

        # Looking for shards that are not there keeps a job busy with no data.
        job_id = await self._start(300_000, Config={"missing_shards": "ignore"})
        live = [each.key for each in await DSORT_JOBS.live_jobs(Cluster())]
        await self._hook.abort_job(job_id)
        run.expect("A running job is listed with its owner tags", job_id in live)
        run.expect("An abort ends a running job", (await self._ending(job_id)).aborted)

    async def _start(self, shards: int, **changes: Any) -> str:
        spec = {
            "input_bck": self._bucket,
            "input_format": f"in-{{0..{shards - 1}}}.tar",
            "output_format": "out-{0..1}.tar",
        }
        owner_tags, self._started = self._run.owner_tags, self._started + 1
        description = Description("", token(owner_tags.owner, self._started), owner_tags)
        return await self._hook.start_job(load_spec(spec | changes).to_request() | {"description": str(description)})

    async def _ending(self, job_id: str) -> DsortJob:
        return await self._run.until(
            "a dSort job to end", lambda: self._hook.get_job(job_id), lambda job: not job.running
        )

    async def _abort_all(self) -> None:
        for job in await self._hook.list_jobs(self._run.owner_tags.owner.key, only_active=True):
            await self._hook.abort_job(job.id)


def _shard(number: int) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as shard:
        for record in range(_RECORDS):
            member = tarfile.TarInfo(f"{number}-{record}.txt")
            member.size = 1
            shard.addfile(member, io.BytesIO(b"x"))
    return buffer.getvalue()

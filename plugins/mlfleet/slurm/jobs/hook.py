"""A connection's queue, and reads of it that all the waiting tasks of a process share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mlfleet.core.clients.watch import shared_read
from mlfleet.core.grouping import grouped
from mlfleet.slurm.controller.commands import run_here
from mlfleet.slurm.controller.hook import shared_client
from mlfleet.slurm.jobs.command_queue import CommandQueue
from mlfleet.slurm.jobs.model import JobRecord
from mlfleet.slurm.jobs.queue import JobQueue
from mlfleet.slurm.jobs.rest_queue import RestQueue

#: sbatch hands its environment to the job, and a worker's holds Airflow's keys. Only these are kept.
_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG")
_KEPT_FOR_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


async def connect_queue(conn_id: str) -> JobQueue:
    env = {name: os.environ[name] for name in (*_KEPT_VARIABLES, *_KEPT_FOR_SLURM) if name in os.environ}
    return await shared_client(conn_id, RestQueue, CommandQueue, partial(run_here, env=env))


class Sought(NamedTuple):
    """The job with an id, the jobs that carry a token, or both."""

    job_id: int = 0
    token: str = ""
    #: The id is known to be the token's only job, so a lone waiter need not list.
    alone: bool = False


@dataclass(frozen=True)
class QueueReader:
    conn_id: str

    async def read(self, key: Sought) -> list[JobRecord]:
        queue = await connect_queue(self.conn_id)
        found = _matching([key], await queue.listing())[key] if key.token and not key.alone else []
        if key.job_id and not _has(key, found):
            found += await queue.read(key.job_id)
        return found

    async def listing(self, keys: Sequence[Sought]) -> Mapping[Sought, list[JobRecord]]:
        queue = await connect_queue(self.conn_id)
        ours, anyones = [key for key in keys if key.token], [key for key in keys if not key.token]
        found = _matching(ours, await queue.listing()) if ours else {}
        if len(anyones) > 1:
            found |= _matching(anyones, await queue.listing(everyone=True))
        # A job that is missing from a listing may be another user's, so its absence is confirmed by id.
        return {key: records for key, records in found.items() if not key.job_id or _has(key, records)}


def _matching(keys: Sequence[Sought], records: Sequence[JobRecord]) -> dict[Sought, list[JobRecord]]:
    by_id = grouped((record.job_id, record) for record in records)
    by_token = grouped((token, record.job_id) for record in records if (token := record.token))
    return {key: [each for job_id in {*by_token[key.token], key.job_id} for each in by_id[job_id]] for key in keys}


def _has(key: Sought, records: Sequence[JobRecord]) -> bool:
    return any(record.job_id == key.job_id for record in records)


async def watch(conn_id: str, key: Sought) -> list[JobRecord]:
    """Read jobs together with everyone else who is asking."""
    return await shared_read("slurm.jobs", conn_id, lambda: QueueReader(conn_id), key)

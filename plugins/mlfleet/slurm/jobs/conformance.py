"""What the job operators assume of Slurm, checked with two jobs that never start."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from mlfleet.core.registry.conformance import ConformanceSuite, Verification
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.slurm.controller import DEFAULT_CONN_ID
from mlfleet.slurm.jobs.hook import QueueReader, Sought, connect_queue
from mlfleet.slurm.jobs.model import JobRecord, token
from mlfleet.slurm.jobs.request import JobRequest
from mlfleet.slurm.jobs.submission import prepare

#: The second job waits for the first, which stays held. So neither powers up a node, even once released.
_REQUEST = JobRequest(script="#!/bin/sh\ntrue\n", options={"time": "1"})


class SlurmSuite(ConformanceSuite):
    conn_id: ClassVar = DEFAULT_CONN_ID

    async def prepare(self, loaded: LoadedFiles) -> str:
        await (await connect_queue(self.conn_id)).listing()
        return "two jobs in the default partition that are cancelled before they start, at no cost"

    async def run(self, run: Verification) -> None:
        queue, tags = await connect_queue(self.conn_id), run.owner_tags
        self._token = token(tags.owner, 0)
        run.undo(f"the Slurm jobs with {self._token} in their comments", self._cancel)
        submission = prepare(_REQUEST, self._token, tags, await queue.jobs_dir())
        first = await queue.submit_held(submission)
        second = await queue.submit_held(
            replace(submission, options=submission.options | {"dependency": f"afterok:{first}"})
        )
        found = await run.until("both jobs to be listed", self._jobs, lambda jobs: len(jobs) == 2)
        run.expect("A job is found by the token in its comment", found.keys() == {first, second})
        run.expect("Its comment keeps the owner tags whole", found[first].owner_tags == tags)
        run.expect(
            "A job that is submitted held stays held", all(job.held for job in found.values()), found[first].reason
        )
        await queue.release(second)
        found = await run.until("the release to show", self._jobs, lambda jobs: not jobs[second].held)
        run.expect("A release lets only that job go", found[first].held, found[second].reason)
        await queue.cancel([second, first])
        await run.until("the jobs to end", self._jobs, lambda jobs: jobs and not any(job.live for job in jobs.values()))
        states = {job.state for job in await queue.read(first)}
        run.expect("A cancelled job can still be read by its id", states == {"CANCELLED"}, ", ".join(states))
        await queue.cancel([first])

    async def _jobs(self) -> dict[int, JobRecord]:
        return {job.job_id: job for job in await QueueReader(self.conn_id).read(Sought(token=self._token))}

    async def _cancel(self) -> None:
        if live := [job_id for job_id, job in (await self._jobs()).items() if job.live]:
            await (await connect_queue(self.conn_id)).cancel(live)

"""Run one dSort job.

The server picks the id and takes every start for a new job. So the job's name is a token in its
description: the start is recorded first, and after an unclear reply the list is searched for the token.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from pydantic import Field

from mlfleet.core.clients.http import NotSent
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import Throttled, TryAgain, WorkFailed, WrongRequest
from mlfleet.core.jobs.goal import JobGoal, JobMemory, JobNotes, JobState, Sighting
from mlfleet.core.reconcile.steps import Act, Done, Fail, Memory, Remember, Step, Wait
from mlfleet.dsort.hook import DEFAULT_CONN_ID, AIStoreHook, Starting, Unanswered
from mlfleet.dsort.model import Description, DsortJob, token
from mlfleet.dsort.prefetch import Prefetch, PrefetchShare
from mlfleet.dsort.progress import ProgressNotes, log_progress, verdict
from mlfleet.dsort.watch import watch

_MAX_DROPPED_STARTS = 5
_NOT_YET = datetime.max.replace(tzinfo=UTC)


class ReshardMemory(JobMemory):
    job_id: str = ""
    #: How many starts may have made a job under this token. Past one, the list is searched at every look.
    starts: int = 0
    #: Where the job writes. A retry adopts it even if the request now says otherwise.
    output: dict[str, Any] = Field(default_factory=dict)
    prefetch: Prefetch | None = None


class ReshardNotes(JobNotes, ProgressNotes):
    #: How many starts got no reply in this try.
    dropped: int = 0
    #: The id of the job, once a search has shown that it has no duplicate.
    alone: str = ""


@dataclass(frozen=True)
class TokenJobs:
    """The jobs under one token: the one that counts, and its duplicates."""

    job: DsortJob
    duplicates: tuple[DsortJob, ...] = ()

    @classmethod
    def among(cls, jobs: list[DsortJob], request_hash: str) -> TokenJobs:
        """Keep the earliest, unless it is aborted, or is a late arrival from before the request changed."""

        def rank(job: DsortJob) -> tuple[bool, bool, datetime, str]:
            return job.request_hash != request_hash, job.aborted, job.started_at or _NOT_YET, job.id

        first, *rest = sorted(jobs, key=rank)
        return cls(first, tuple(rest))

    @property
    def intruder(self) -> DsortJob | None:
        """A duplicate that wrote under the same names, so that the output may mix two orders."""
        return next((job for job in self.duplicates if job.shards_written), None)

    @property
    def state(self) -> JobState:
        return JobState.FAILED if self.intruder and not self.job.running else self.job.state


@dataclass(frozen=True)
class Prefetching(Sighting[TokenJobs]):
    """No job yet, and a prefetch that has not been seen to its end."""

    shares: list[PrefetchShare] = field(default_factory=list)


class ReshardGoal(JobGoal[TokenJobs]):
    unique_names: ClassVar = False
    settle_time: ClassVar = timedelta(seconds=10)
    noun: ClassVar = "dSort job"

    memory: ReshardMemory = ReshardMemory()
    notes: ReshardNotes = Field(default_factory=ReshardNotes)
    conn_id: str = DEFAULT_CONN_ID
    request: dict[str, Any] = Field(default_factory=dict, repr=False)
    output: dict[str, Any] = Field(default_factory=dict)
    verbose: bool = True
    prefetches: bool = False
    input_names: dict[str, Any] = Field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.noun} {self.memory.job_id or self.memory.name}"

    @property
    def has_work(self) -> bool:
        return super().has_work or bool(self.memory.prefetch and not self.memory.prefetch.done)

    def fresh_memory(self, generation: int) -> ReshardMemory:
        name = token(self.terms.owner, generation)
        return ReshardMemory(generation=generation, name=name, place={"conn_id": self.conn_id})

    async def observe(self) -> Sighting[TokenJobs]:
        if (prefetch := self.memory.prefetch) and not prefetch.done:
            return Prefetching(JobState.ABSENT, shares=await self._hook.get_prefetches(prefetch.bucket, prefetch.id))
        jobs = await self._look()
        if not jobs:
            return Sighting(JobState.ABSENT)
        found = TokenJobs.among(jobs, self.request_hash)
        if self.verbose:
            log_progress(found.job, self.notes)
        return Sighting(found.state, found.job.status, found, found.job.request_hash)

    def decide(self, snapshot: Sighting[TokenJobs], now: datetime) -> Step:
        if isinstance(snapshot, Prefetching) and self.memory.prefetch:
            return self._decide_prefetch(self.memory.prefetch, snapshot.shares, now)
        if found := snapshot.job:
            if found.job.id != self.memory.job_id:
                started_at = self.memory.started_at or (now if self.memory.reserved else None)
                memory = self.memory.but(job_id=found.job.id, started_at=started_at)
                return Remember(f"Found dSort job {found.job.id} by its token", memory)
            if extra := tuple(job.id for job in found.duplicates if job.running):
                return Act.calling(f"Aborting {', '.join(extra)}: {self.label} does the same work", self._abort, extra)
        step = super().decide(snapshot, now)
        if not (self.is_start(step) and step.intent):
            return step
        return self._decide_start(step, step.intent, now)

    def _decide_prefetch(self, prefetch: Prefetch, shares: list[PrefetchShare], now: datetime) -> Step:
        """Take an unfinished prefetch a step on."""
        running, label = any(share.running for share in shares), f"prefetch {prefetch.id}"
        terms, forgotten = self.terms, self.memory.but(prefetch=None)
        if not prefetch.id:
            if (running or now < prefetch.requested_at + self.settle_time) and not terms.overdue(now):
                return Wait("Waiting out a prefetch whose start got no reply", seconds=None if running else 2)
            return Remember("No longer waiting for the prefetch whose start got no reply", forgotten)
        wanted = self.prefetches and prefetch.request_hash == self.request_hash
        if terms.overdue(now) or not wanted:
            why = "the deadline has passed" if wanted else "the request has changed"
            abort = Act.calling(f"Aborting {label}: {why}", self._abort_prefetch)
            return abort if running else Remember(f"The {label} has ended", forgotten)
        if prefetch.try_number != terms.try_number:
            if running:
                return Remember(f"Adopted {label}", self.memory.but(prefetch=prefetch.but(try_number=terms.try_number)))
            return Remember(f"The earlier {label} has ended; a new one copies whatever it left", forgotten)
        if running:
            return Wait(f"The {label} is copying the input into the cluster")
        failures = [share.failure for share in shares if share.failure] if shares else ["the cluster has forgotten it"]
        if failures:
            return Fail(WorkFailed(f"The {label} failed: {failures[0][:500]}"))
        copied = sum(share.objects for share in shares)
        return Remember(f"The {label} copied {copied} shards", self.memory.but(prefetch=prefetch.but(done=True)))

    def _decide_start(self, start: Act, intent: Memory, now: datetime) -> Step:
        prefetched = self.memory.prefetch and self.memory.prefetch.request_hash == self.request_hash
        if self.prefetches and not prefetched:
            prefetch = Prefetch(
                bucket=self.request["input_bck"],
                request_hash=self.request_hash,
                requested_at=now,
                try_number=self.terms.try_number,
            )
            intent = self.memory.but(prefetch=prefetch)
            return Act.calling("Prefetching the input", self._start_prefetch, prefetch, intent=intent)
        if self.notes.dropped >= _MAX_DROPPED_STARTS:
            return Fail(
                WrongRequest(
                    f"spec: AIStore answers other calls, but gave no reply to {_MAX_DROPPED_STARTS} starts and made "
                    "no job. It does that with a spec that it cannot parse; the proxy's log names the value"
                )
            )
        return replace(start, intent=intent.but(starts=self.memory.starts + 1, output=self.output))

    def judge(self, sighting: Sighting[TokenJobs], now: datetime) -> Step:
        assert sighting.job
        job, output = sighting.job.job, self.memory.output or self.output
        if job.running and self.detached:
            return Done(f"Started {self.label}, and not waiting for it", {"job_id": job.id, **output})
        if job.state is JobState.SUCCEEDED and (intruder := sighting.job.intruder):
            problem = f"Its duplicate {intruder.id} also wrote the shards of {self.label}, so they may be mixed"
            return Fail(WorkFailed(f"{problem}; a retry writes them again", details=job.to_result()))
        return verdict(job, verbose=self.verbose, output=output)

    async def start(self) -> None:
        description = Description(self.request["description"], self.memory.name, self.owner_tags)
        try:
            job_id = await self._hook.start_job(self.request | {"description": str(description)})
        except (Starting, Unanswered):
            raise  # A gateway can give these errors after passing the start on, so this start still counts.
        except (NotSent, Throttled, WrongRequest) as error:
            self.memory = self.memory.but(starts=self.memory.starts - 1)
            if isinstance(error, NotSent):
                raise Throttled(str(error)) from None  # It had no effect, so there is nothing to wait out.
            raise
        except TryAgain:
            self.notes.dropped += 1
            raise
        self.memory = self.memory.but(job_id=job_id)

    async def stop(self) -> None:
        memory = self.memory
        await self._abort_prefetch()
        if not memory.job_id and not memory.starts:
            return
        if memory.job_id:
            await self._hook.abort_job(memory.job_id)
            if memory.starts <= 1:
                return
        jobs = await self._search()
        await self._abort(tuple(job.id for job in jobs if job.running))
        if not jobs and not memory.job_id and memory.requested_at and utcnow() < memory.requested_at + self.settle_time:
            raise TryAgain(f"{self.label} may have been started, but is not visible yet")

    @property
    def _hook(self) -> AIStoreHook:
        return AIStoreHook(self.place_conn_id)

    async def _look(self) -> list[DsortJob]:
        memory = self.memory
        if memory.job_id and self.notes.alone == memory.job_id:
            jobs = [await watch(self.place_conn_id, memory.job_id, memory.name)]
        else:
            # Listing and starting are not atomic, so each try searches once more when it knows the id.
            ids = {job.id for job in await self._search()} | ({memory.job_id} - {""})
            jobs = [await self._hook.get_job(job_id) for job_id in ids]
            if len(ids) == 1 and memory.starts <= 1:
                self.notes.alone = ids.pop()
        return [job for job in jobs if job]

    async def _search(self) -> list[DsortJob]:
        memory = self.memory
        jobs = [
            job
            for job in await self._hook.list_jobs(memory.name)
            if job.description.token == memory.name
            and (owner_tags := job.description.owner_tags)
            and owner_tags.owner == self.terms.owner
        ]
        if not jobs and memory.starts and not memory.job_id:
            await self._hook.check()  # The list is just as empty when the job's targets are away.
        return jobs

    async def _abort(self, job_ids: tuple[str, ...]) -> None:
        await asyncio.gather(*map(self._hook.abort_job, job_ids))

    async def _start_prefetch(self, prefetch: Prefetch) -> None:
        try:
            prefetch_id = await self._hook.start_prefetch(prefetch.bucket, self.input_names)
        except (NotSent, Throttled, WrongRequest):
            self.memory = self.memory.but(prefetch=None)
            raise
        self.memory = self.memory.but(prefetch=prefetch.but(id=prefetch_id))

    async def _abort_prefetch(self) -> None:
        if (prefetch := self.memory.prefetch) and prefetch.id and not prefetch.done:
            await self._hook.abort_prefetch(prefetch.id)

"""The smallest system there can be, to test the loop on. It also shows what a new system needs."""

from datetime import timedelta
from pathlib import Path
from typing import ClassVar

import httpx

from mlfleet.core.clients.http import HttpService
from mlfleet.core.errors import TimedOut, Unavailable, WorkFailed, WrongRequest
from mlfleet.core.identity import OwnerTags, fingerprint
from mlfleet.core.jobs.goal import JobGoal, JobMemory, JobState, Sighting
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.operator import ReconcileOperator, ReconcileSensor
from mlfleet.core.reconcile.steps import Done, Fail, Wait
from mlfleet.sandbox.server import Response, StandIn


class ToyService(StandIn):
    def __init__(self):
        super().__init__()
        self.jobs = {}
        self.first_state = "running"
        self.stopped_state = "failed"

    def operation(self, request):
        return {"GET": "read", "PUT": "start", "DELETE": "stop"}[request.method]

    def handle(self, request):
        name = request.path[1:]
        with self.lock:
            job = self.jobs.get(name)
            if request.method == "PUT":
                self.jobs.setdefault(name, {"state": self.first_state, "tags": request.json()})
                return Response(409 if job else 200)
            if job and request.method == "DELETE" and job["state"] == "running":
                job["state"] = self.stopped_state
            return Response.json(job) if job else Response(404)

    def connections(self):
        return {"toy": {"conn_type": "http", "host": self.url}}

    def states(self):
        return [job["state"] for job in self.jobs.values()]

    def end(self, state):
        list(self.jobs.values())[-1]["state"] = state


SERVICE = HttpService("toy", "toy", lambda conn: httpx.AsyncClient(base_url=conn.host, verify=False))


async def call(operation, method, name, **options):
    response = await SERVICE.request(operation, method, name, **options)
    if response.status_code == 403:
        raise WrongRequest(f"The toy service refused to {operation}")
    return response


class ToyGoal(JobGoal[None]):
    unique_names: ClassVar = True
    settle_time: ClassVar = timedelta(seconds=0.2)
    noun: ClassVar = "toy job"

    prefix: str = ""

    def fresh_memory(self, generation):
        return JobMemory(generation=generation, name=f"{self.prefix}{self.terms.owner.key}-{generation}")

    async def observe(self):
        response = await call("read", "GET", self.memory.name)
        if response.status_code == 404:
            return Sighting(JobState.ABSENT)
        owner_tags = OwnerTags.from_tags(response.json()["tags"])
        if owner_tags is None or owner_tags.owner != self.terms.owner:
            return Sighting(JobState.FOREIGN)
        return Sighting(JobState(response.json()["state"]), request_hash=owner_tags.request_hash)

    async def start(self):
        response = await call("start", "PUT", self.memory.name, json=self.owner_tags.to_tags())
        return Wait("The name is taken", seconds=0) if response.status_code == 409 else None

    async def stop(self):
        await call("stop", "DELETE", self.memory.name)

    def judge(self, sighting, now):
        if sighting.state is JobState.SUCCEEDED:
            return Done("Succeeded", self.memory.name)
        return Fail(WorkFailed("It failed")) if sighting.state is JobState.FAILED else Wait(sighting.state.value)


class ToyOperator(ReconcileOperator):
    template_fields = ("request",)

    def __init__(self, *, request="a", prefix="", poll_interval=0.02, **kwargs):
        super().__init__(poll_interval=poll_interval, **kwargs)
        self.request = request
        self.prefix = prefix

    def goal(self, terms, context):
        try:
            request = self.request.read_text() if isinstance(self.request, Path) else self.request
        except OSError as error:
            raise Unavailable(f"request: {error}") from None
        if not request:
            raise WrongRequest("request: it is empty")
        return ToyGoal(terms=terms, request_hash=fingerprint(request), prefix=self.prefix)

    def leftover(self, terms):
        return ToyGoal(terms=terms, request_hash="")


class ToyWatch(Goal[int]):
    name: str

    async def observe(self):
        return (await call("read", "GET", self.name)).status_code

    def decide(self, snapshot, now):
        if snapshot == 200:
            return Done("It exists", self.name)
        return Fail(TimedOut("It never came")) if self.terms.overdue(now) else Wait("Not there yet")


class ToySensor(ReconcileSensor):
    def goal(self, terms, context):
        return ToyWatch(terms=terms, name="awaited")

"""Deleting an endpoint that another goal has made, and giving back its ticket."""

from __future__ import annotations

import asyncio
from datetime import datetime, timedelta
from typing import Any

from pydantic import Field

from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TimedOut, TryAgain, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Act, Done, Fail, Notes, Step, Wait
from mlfleet.core.registry import systems
from mlfleet.sagemaker import hook, watcher
from mlfleet.sagemaker.endpoints import removal
from mlfleet.sagemaker.endpoints.model import SYSTEM, progress_of
from mlfleet.sagemaker.resource import Kind, Resource


class TeardownNotes(Notes):
    #: Set once what has the name is known to be this Airflow's.
    owner: Owner | None = None
    created_at: datetime | None = None
    gone_at: datetime | None = None
    #: Why what has the name must not be deleted.
    refusal: str = ""


class DeleteEndpointGoal(Goal[Resource | None]):
    """With no ``name`` there is nothing to delete."""

    notes: TeardownNotes = Field(default_factory=TeardownNotes)
    aws: Aws = Aws()
    name: str = ""
    #: If known, it shows whether the connection still leads to the endpoint's account.
    arn: str = ""
    ticket: dict[str, Any] | None = None

    @property
    def has_work(self) -> bool:
        """The endpoint bills until it is gone, so credentials or a permission that are away are waited for."""
        return bool(self.name)

    @property
    def stop_grace(self) -> timedelta:
        return timedelta(minutes=1)

    async def observe(self) -> Resource | None:
        created_at = self.notes.created_at
        return await watcher.read(self.aws, SYSTEM, Kind.ENDPOINT, self.name, created_at) if created_at else None

    def decide(self, snapshot: Resource | None, now: datetime) -> Step:
        if not self.name:
            return Done("There is no endpoint to delete", {"endpoint_name": None, "deleted_at": None})
        if self.notes.refusal:
            return Fail(WrongRequest(f"endpoint: {self.notes.refusal}"))
        if gone_at := self.notes.gone_at:
            result = {"endpoint_name": self.name, "deleted_at": gone_at.isoformat()}
            return Done(f"Nothing is left of endpoint {self.name}", result)
        if snapshot is None or not snapshot.in_progress:
            return Act.calling(f"Deleting endpoint {self.name}, its config and its model", self._delete)
        if self.terms.overdue(now):
            return Fail(TimedOut(f"The deadline passed. {progress_of(snapshot)}; the janitor will finish deleting it"))
        return removal.waiting_for(snapshot)

    async def _delete(self) -> Wait | None:
        notes = self.notes
        if notes.owner is None:
            await self._identify()
        if notes.refusal:
            return None
        if notes.owner and (waiting := await removal.remove(self.aws, self.name, notes.owner)):
            return waiting
        gone_at = utcnow()
        if self.ticket:
            await (await asyncio.to_thread(systems.tickets)).give_back(self.ticket, ended=self.name, succeeded=True)
        notes.gone_at, notes.created_at = gone_at, None
        return None

    async def cancel(self) -> None:
        """A teardown that is interrupted still deletes what it can."""
        if self.name and not self.notes.gone_at and (pause := await self._delete()):
            raise TryAgain(pause.reason)

    async def _identify(self) -> None:
        from mlfleet.core.airflow import installation  # Late: a matrix is planned without Airflow.

        if self.arn and (reached := await hook.account(self.aws)) != self.arn.split(":")[4]:
            self.notes.refusal = f"it is {self.arn}, and the connection leads to account {reached}"
            return
        found, tags = await removal.remains(self.aws, self.name) or (None, None)
        if found and tags and await installation.owns(await installation.current(), tags.owner, self.name):
            settling = utcnow() < self.terms.started_at + hook.SETTLE_TIME and not self.terms.overdue(utcnow())
            if found.kind == Kind.CONFIG and not self.arn and settling:
                # Its task never saw the endpoint, and may have died just after the Create.
                raise TryAgain(f"Endpoint {self.name} may not be visible yet, so its config stays for now")
            self.notes.owner = tags.owner
            self.notes.created_at = found.created_at if found.kind == Kind.ENDPOINT else None
        elif found:
            self.notes.refusal = f"this Airflow's EndpointOperator did not make {self.name}, so it stays"

"""A nodeset whose nodes keep failing to start rests for a while, so that its jobs do not loop.

Each nodeset that has failed lately has one Variable. Resumes and sync add to it, and the Fleet page shows it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Self

from pydantic import AwareDatetime, BaseModel

from mlfleet.core.airflow import runtime, variables
from mlfleet.core.errors import TryAgain
from mlfleet.core.identity import fingerprint
from mlfleet.core.reconcile.breaker import Breaker
from mlfleet.core.reconcile.goal import task_log
from mlfleet.slurm.cluster import Cluster, Nodeset, TpuNodeset

#: How long a failure is remembered.
MEMORY = timedelta(days=1)
#: A failure that may be bad luck starts a rest only when it is the second in a row.
_REPEATS = 2
_MAX_RECENT = 20
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
_ABOUT = "A Slurm nodeset's latest failures. Delete it to end the nodeset's rest."


class FailedStart(BaseModel):
    at: AwareDatetime
    nodes: str
    cause: str
    #: Names the event, so that a task that runs again does not count it twice.
    event: str
    #: A node of the nodeset has joined since.
    recovered: bool = False

    def given(self, joined_at: datetime | None) -> Self:
        return self.model_copy(update={"recovered": True}) if joined_at and joined_at > self.at else self


class CoolDown(Breaker):
    recent: tuple[FailedStart, ...] = ()
    #: A fingerprint of the settings that failed.
    settings: str = ""

    @property
    def reason(self) -> str:
        """The reason of a drained node, from which sync learns when to bring it back."""
        assert self.until
        return f"mlfleet: resting until {self.until.astimezone(UTC):{_TIME_FORMAT}} after {self.cause}"

    def under(self, nodeset: Nodeset | TpuNodeset) -> Self:
        """Forgive what failed under other settings, such as a template that has since been replaced."""
        return self if self.settings in ("", _settings(nodeset)) else self._forgiven()

    def after(self, failure: FailedStart, nodeset: Nodeset | TpuNodeset, *, pause: float, lasting: bool) -> Self:
        """Count a failure. One that is ``lasting`` would happen again at once, and so starts a rest by itself."""
        if any(each.event == failure.event for each in self.recent):
            return self
        before = self.under(nodeset).settled(None, failure.at)
        counted = before.failed(failure.at, failure.cause, pause=pause, limit=1 if lasting else _REPEATS)
        recent = (*before.recent, failure)[-_MAX_RECENT:]
        # A rest keeps the cause that began it.
        kept = before if before.paused(failure.at) or not pause else counted
        return kept.but(recent=recent, settings=_settings(nodeset))

    def settled(self, joined_at: datetime | None, now: datetime) -> Self:
        """Forget old failures, and stop counting once a node has joined since the latest."""
        if self.paused(now):
            return self
        if not (recent := tuple(each.given(joined_at) for each in self.recent if now - each.at < MEMORY)):
            return type(self)()
        kept = self.but(recent=recent)
        return kept._forgiven() if joined_at and joined_at > max(recent[-1].at, self.until or recent[-1].at) else kept

    def _forgiven(self) -> Self:
        return type(self)(recent=self.recent)


def resting_until(reason: str) -> datetime | None:
    match = re.match(r"mlfleet: resting until (\S+)", reason)
    try:
        return datetime.strptime(match[1], _TIME_FORMAT).replace(tzinfo=UTC) if match else None
    except ValueError:
        return None


def variable_name(cluster: str, nodeset: str) -> str:
    return f"mlfleet.slurm.rest.{cluster}.{nodeset}"


async def read_cool_down(cluster: str, nodeset: str) -> CoolDown:
    """Return a nodeset's record, which is empty if it has none. An outage raises ``TryAgain``."""
    return await variables.load(variable_name(cluster, nodeset), CoolDown, "the nodeset's failures are forgotten")


async def read_cool_downs(cluster: Cluster) -> dict[str, CoolDown]:
    """Return the records that exist, by nodeset."""
    names: Iterable[str] = cluster.nodesets
    if runtime.in_task():  # Only a task can list Variables.
        stored = set(await variables.keys(variable_name(cluster.name, "")))
        names = [name for name in names if variable_name(cluster.name, name) in stored]
    found = {name: (await read_cool_down(cluster.name, name)).under(cluster.nodesets[name]) for name in names}
    return {name: each for name, each in found.items() if each != CoolDown()}


async def change_cool_down(cluster: str, nodeset: str, change: Callable[[CoolDown], CoolDown]) -> None:
    """Change a nodeset's record as it is now. Nodes must go back to Slurm even if that cannot be done."""
    try:
        before = await read_cool_down(cluster, nodeset)
        if (after := change(before)) == before:
            return
        if after == CoolDown():
            await variables.delete(variable_name(cluster, nodeset))
        else:
            await variables.write(variable_name(cluster, nodeset), after.model_dump_json(exclude_defaults=True), _ABOUT)
    except TryAgain as error:
        task_log.warning("The record of the nodeset %s was not updated: %s", nodeset, error)
        return
    if after.until and after.until != before.until:
        task_log.warning("The nodeset %s is %s", nodeset, after.reason.removeprefix("mlfleet: "))


def _settings(nodeset: Nodeset | TpuNodeset) -> str:
    return fingerprint(nodeset.model_dump(mode="json", exclude_defaults=True))

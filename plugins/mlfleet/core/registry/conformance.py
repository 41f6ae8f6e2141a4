"""How a system checks, against the service that its connection leads to, the facts that its guarantees rest on."""

from __future__ import annotations

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import ClassVar, TypeVar

from mlfleet.core.airflow import settings
from mlfleet.core.clock import monotonic, utcnow
from mlfleet.core.errors import FleetError, TimedOut, TryAgain, WrongRequest
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.core.registry.systems import LoadedFiles

T = TypeVar("T")


class Unneeded(WrongRequest):
    """The site's files do not use what a suite checks, so it runs only if it is asked for by name."""


@dataclass(frozen=True)
class Check:
    statement: str
    holds: bool
    #: What the service did, or a figure such as a lag.
    seen: str = ""


@dataclass
class Verification:
    """One suite's run: its checks so far, and what must be undone."""

    show: Callable[[Check], None]
    #: Seconds that any one wait may take.
    patience: float
    #: Ten lower-case letters and digits. Put it in the name of everything that the suite creates.
    token: str = field(default_factory=lambda: secrets.token_hex(5))
    #: Ctrl-C ends a suite at its next check or wait, never inside a call: a removal must not overtake a creation.
    interrupted: bool = False
    undoing: bool = False
    #: The identity of the Airflow whose janitor is to end what a killed suite leaves, if its database can be read.
    installation: str = ""
    checks: list[Check] = field(default_factory=list)
    undoings: list[tuple[str, Callable[[], Awaitable[object]]]] = field(default_factory=list)

    @property
    def owner_tags(self) -> OwnerTags:
        """Tags by which the janitor ends a job after an hour, should this process be killed outright."""
        owner = Owner(deployment=settings.deployment(), dag_id="mlfleet_verify", task_id="verify", run_id=self.token)
        owner = owner.but(installation=self.installation)
        return OwnerTags(owner=owner, request_hash=self.token, detached=True, deadline=utcnow() + timedelta(hours=1))

    def expect(self, statement: str, holds: object, seen: object = "") -> None:
        """Record whether a statement about the service holds. The suite goes on either way."""
        self.checks.append(check := Check(statement, bool(holds), str(seen)))
        self.show(check)
        if holds:
            self._heed_interrupt()

    async def expect_soon(self, statement: str, look: Callable[[], Awaitable[object]]) -> None:
        """Record whether a statement comes true in time, and how long that took."""
        began = monotonic()
        try:
            await self.until("it", look)
        except TimedOut as error:
            self.expect(statement, False, error)
        else:
            self.expect(statement, True, f"after {monotonic() - began:.0f} s")

    def undo(self, what: str, step: Callable[[], Awaitable[object]]) -> None:
        """Have something removed at the end, after Ctrl-C too. Call it before creating: the reply may be lost."""
        self.undoings.append((what, step))

    async def until(self, what: str, look: Callable[[], Awaitable[T | None]], holds: Callable[[T], object] = bool) -> T:
        """Return the first answer of ``look`` of which something ``holds``, riding out passing errors."""
        began, last = monotonic(), ""
        while (waited := monotonic() - began) < self.patience:
            self._heed_interrupt()
            try:
                if (found := await look()) is not None and holds(found):
                    return found
            except TryAgain as error:
                last = f": {error}"
            await asyncio.sleep(min(0.05 + waited / 10, 5))
        raise TimedOut(f"Gave up after {self.patience:g} s waiting for {what}{last}")

    def _heed_interrupt(self) -> None:
        if self.interrupted and not self.undoing:
            raise FleetError("It was interrupted")


async def refusal_of(call: Awaitable[object], kind: type[FleetError]) -> str:
    """Return the message with which a call is refused, or "" if it goes through."""
    try:
        await call
    except kind as refusal:
        return str(refusal) or kind.__name__
    return ""


class ConformanceSuite(ABC):
    """A system's smallest life cycle. It goes through the system's own hook, and touches only what it creates."""

    #: The connection whose absence means that the site does not use the system.
    conn_id: ClassVar[str]

    @abstractmethod
    async def prepare(self, loaded: LoadedFiles) -> str:
        """Look without changing anything, and say what a run would create and roughly what that costs.

        Raises ``WrongRequest`` to name a file, connection or permission that is missing.
        """

    @abstractmethod
    async def run(self, run: Verification) -> None: ...

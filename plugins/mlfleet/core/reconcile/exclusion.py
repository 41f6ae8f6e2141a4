"""Let one task at a time work on a name, such as a Slurm node or a Jenkins fleet.

Airflow's Variables have no compare-and-set, so this is Lamport's bakery algorithm: a task writes a claim with no
number, reads its rivals' numbers, and takes the next. It waits for each rival that has a lower number or none yet.
No clock orders the claims, and a task may stall or die between any two calls.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from mlfleet.core.airflow import runtime, variables
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TryAgain
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.core.reconcile.goal import Terms

_KEY_LIMIT = 250
_SAFE_IN_KEY = re.compile(r"[\w\[\],-]+", re.ASCII)
#: Airflow lists this many keys in one query. A longer listing can skip a key when another is deleted.
_PAGE = 1000
_LOOKS = 8
#: How long past its deadline a task that is not running keeps its claim. A paused DAG never retries.
_PATIENCE = timedelta(minutes=15)
_ABOUT = "Which mlfleet task is working on what. It is void once that task has ended."


class Claim(BaseModel):
    """One try's place in the line for some names."""

    model_config = ConfigDict(populate_by_name=True)

    owner: Owner
    names: str = Field(alias="nodes")
    since: AwareDatetime
    #: None while it is being chosen. A claim from before there were numbers goes first.
    number: int | None = 0
    try_number: int = -1
    deadline: AwareDatetime | None = None
    throwaway: bool = False

    @property
    def rank(self) -> tuple[int, datetime, str]:
        # The time and the owner only break ties between equal numbers.
        return -1 if self.number is None else self.number, self.since, self.owner.key


@dataclass(frozen=True)
class Exclusion:
    """The claims on one kind of name: a Variable for each, under ``prefix``.

    A key holds its names, so that one listing shows which claims need reading. ``compress`` and ``expand`` turn a
    set of names into short text and back.
    """

    prefix: str
    compress: Callable[[list[str]], str] = ",".join
    expand: Callable[[str], Iterable[str]] = lambda text: text.split(",")

    async def claim(self, terms: Terms, names: Collection[str]) -> dict[str, Owner]:
        """Make ``names`` the task's whole claim. Return those it must wait for, each with a task that is ahead.

        The rest are its own until it gives them up or ends. Call again to look again, or with fewer names to give
        some up. The task keeps its place through a retry or a clear, unless it was passed while it had ended.
        """
        wanted = set(names)
        claims = await self._read(wanted, terms.owner)
        if await self._settle(terms, wanted, _own(claims, terms)):
            claims = await self._read(wanted, terms.owner)
        for _ in range(_LOOKS):
            waiting, void = await self._ahead(terms, wanted, claims)
            if not void:
                return waiting
            # A void claim's task may have been cleared just now. Reading again shows its new try's claim.
            for key in void:
                await variables.delete(key)
            claims = await self._read(wanted, terms.owner)
        raise TryAgain(f"The Variables under {self.prefix} keep changing")

    async def release(self, terms: Terms) -> None:
        """Give up everything. A later try's claims stay, as a killed try can outlive the start of the next."""
        stem = self.prefix + terms.owner.key
        for key in await variables.keys(stem):
            if key == stem or int(key.removeprefix(stem).split(".")[1]) <= terms.try_number:
                await variables.delete(key)

    async def holds(self, terms: Terms) -> bool:
        """Say whether the task still has a claim. A marked task runs on for seconds, and a rival may pass it."""
        return bool(await variables.keys(f"{self.prefix}{terms.owner.key}.{terms.try_number}."))

    async def claimed(self) -> set[str]:
        """Return the names that a live task holds or waits for."""
        claims = (await self.claims()).values()
        return {name for claim in claims if await _is_live(claim) for name in self.expand(claim.names)}

    async def sweep(self) -> None:
        """Delete the claims of tasks that ended without releasing them."""
        for key, claim in (await self.claims()).items():
            if not await _is_live(claim):
                await variables.delete(key)

    async def claims(self) -> dict[str, Claim]:
        """Return every claim by its key, the void ones too."""
        return await self._read(None, None)

    async def _settle(self, terms: Terms, wanted: set[str], own: dict[str, Claim]) -> bool:
        """Make the task's claims cover just ``wanted``. Say whether it had to enter the line."""
        left, entered = set(wanted), False
        for key, claim in sorted(own.items(), key=lambda each: (each[1].number is not None, -each[1].try_number)):
            held = set(self.expand(claim.names))
            kept = held & left if claim.number is not None else set()
            left -= kept
            if kept and claim.try_number == terms.try_number:
                if kept != held:
                    await _write(key, claim.model_copy(update={"names": self.compress(sorted(kept))}))
                continue
            if kept:
                await self._enter(terms, kept, inherit=key)
                entered = True
            await variables.delete(key)
        if left:
            await self._enter(terms, left)
        return entered or bool(left)

    async def _enter(self, terms: Terms, names: set[str], inherit: str = "") -> None:
        """Take the next number, or the place of the earlier try's claim ``inherit`` if no rival has deleted that."""
        text = self.compress(sorted(names))
        # A key for each try, so that a rival that found the last try dead cannot delete this one's claim.
        stem = f"{self.prefix}{terms.owner.key}.{terms.try_number}."
        fits = _SAFE_IN_KEY.fullmatch(text) and len(stem + text) <= _KEY_LIMIT
        key = stem + (text if fits else f"~{fingerprint(text)}")
        fixed = terms.model_dump(include={"owner", "try_number", "deadline", "throwaway"})
        claim = Claim(nodes=text, since=utcnow(), number=None, **fixed)
        await _write(key, claim)
        claims = await self._read(names, None)
        if earlier := claims.get(inherit):
            claim.number, claim.since = earlier.number, earlier.since
        else:
            claim.number = 1 + max((each.number or 0 for each in claims.values()), default=0)
        await _write(key, claim)

    async def _ahead(
        self, terms: Terms, wanted: set[str], claims: dict[str, Claim]
    ) -> tuple[dict[str, Owner], list[str]]:
        """Return the names that a live rival is ahead for, and the keys of the void claims that are ahead."""
        own = [each for each in _own(claims, terms).values() if each.try_number == terms.try_number]
        ranks = {name: each.rank for each in own if each.number is not None for name in self.expand(each.names)}
        if not wanted <= ranks.keys():
            raise TryAgain(f"This task's Variable under {self.prefix} has been deleted")
        waiting, void = dict[str, Owner](), []
        for key, rival in sorted(claims.items(), key=lambda each: each[1].rank):
            shared = wanted.intersection(self.expand(rival.names)) - waiting.keys()
            if rival.owner != terms.owner and (lost := [name for name in shared if rival.rank < ranks[name]]):
                if await _is_live(rival):
                    waiting |= dict.fromkeys(lost, rival.owner)
                else:
                    void.append(key)
        return waiting, void

    async def _read(self, names: set[str] | None, owner: Owner | None) -> dict[str, Claim]:
        """Read the owner's claims and those that may hold any of ``names``; with None for ``names``, all."""
        for _ in range(_LOOKS):
            keys = await variables.keys(self.prefix)
            if len(keys) >= _PAGE and keys != await variables.keys(self.prefix):
                continue
            texts = {key: await variables.read(key) for key in keys if self._concerns(key, names, owner)}
            # A claim that was deleted since the listing may have moved to a new try's key, so list again.
            if None not in texts.values() or not set(await variables.keys(self.prefix)) - set(keys):
                return {key: claim for key, text in texts.items() if (claim := _parse(text))}
        raise TryAgain(f"The Variables under {self.prefix} keep changing")

    def _concerns(self, key: str, names: set[str] | None, owner: Owner | None) -> bool:
        holder, _, rest = key.removeprefix(self.prefix).partition(".")
        if names is None or (owner and holder == owner.key):
            return True
        text = rest.partition(".")[2]
        return bool(names) and not (_SAFE_IN_KEY.fullmatch(text) and names.isdisjoint(self.expand(text)))


def _own(claims: dict[str, Claim], terms: Terms) -> dict[str, Claim]:
    return {
        key: each for key, each in claims.items() if each.owner == terms.owner and each.try_number <= terms.try_number
    }


def _parse(text: str | None) -> Claim | None:
    try:
        return Claim.model_validate_json(text or "")
    except ValidationError:
        return None


async def _write(key: str, claim: Claim) -> None:
    await variables.write(key, claim.model_dump_json(by_alias=True, exclude_defaults=True), _ABOUT)


async def _is_live(claim: Claim) -> bool:
    state = await runtime.task_state(claim.owner, missing="removed")
    # Airflow notices when a running task dies, unless `airflow tasks test` runs it.
    if state in ("running", "deferred") and not claim.throwaway:
        return True
    return state not in runtime.ENDED_STATES and not (claim.deadline and utcnow() > claim.deadline + _PATIENCE)

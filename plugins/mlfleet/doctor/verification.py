"""Run the systems' conformance suites, undo what they made, and write a report that is safe to pass on."""

from __future__ import annotations

import asyncio
import pkgutil
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial

from mlfleet.core.airflow import runtime
from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry import systems
from mlfleet.core.registry.conformance import Check, ConformanceSuite, Unneeded, Verification
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.core.text import suggestion
from mlfleet.doctor.connections import is_present
from mlfleet.doctor.findings import describe, lacks

#: ARNs, addresses, account numbers and quoted names, which are taken out of what a service said.
_NAMES_A_SITE = re.compile(
    r"arn:\S+|\b[a-z][a-z0-9+]*://\S+|\S+@\S+|\bprojects/[^/\s]+|\d{12}|\b\d{1,3}(\.\d{1,3}){3}\b"
    r"|\b([a-z0-9-]+\.){2,}[a-z]{2,}\b|(?<!\w)'[^'\n]*'|\"[^\"\n]*\"",
    re.IGNORECASE,
)


async def prepare(
    names: Sequence[str], loaded: LoadedFiles
) -> tuple[dict[str, tuple[ConformanceSuite, str]], list[str]]:
    """Return the suites that can run, each with what it will create, and why each other one is left out.

    With no names, every system that the site has a connection for is meant. If any of those is not ready, none runs.
    """
    known = {name: (system, path) for system in systems.declared() for name, path in system.conformance.items()}
    for name in names:
        if name not in known:
            raise WrongRequest(f"unknown system {name!r}; {suggestion(name, known)}")
    ready, left_out, problems = {}, list[str](), list[str]()
    for name in names or known:
        system, path = known[name]
        suite: ConformanceSuite | None = pkgutil.resolve_name(path)() if system.extra.installed else None
        try:
            if suite and await is_present(suite.conn_id):
                ready[name] = suite, await suite.prepare(loaded)
            else:
                why = f"There is no connection {suite.conn_id!r}" if suite else lacks(system.extra)
                (problems if names else left_out).append(f"{name}: {why}")
        except Exception as error:
            (left_out if isinstance(error, Unneeded) and not names else problems).append(f"{name}: {describe(error)}")
    if problems or not ready:
        raise WrongRequest("\n".join(["Nothing was created.", *(problems or left_out)]))
    return ready, left_out


async def run(suite: ConformanceSuite, verification: Verification) -> None:
    """Run one suite until it ends or is interrupted, and then undo what it made."""
    try:
        await suite.run(verification)
    except Exception as error:
        verification.expect("The life cycle runs to its end", False, describe(error))
    # The steps that undo wait too, and nothing may cut them short.
    verification.undoing = True
    for what, step in reversed(verification.undoings):
        try:
            await verification.until(f"the removal of {what}", partial(_done, step))
        except Exception as error:
            verification.expect("What was made is removed", False, f"{what} is left: {describe(error)}")


async def _done(step: Callable[[], Awaitable[object]]) -> bool:
    await step()
    return True


async def site_words(conn_ids: Iterable[str]) -> list[str]:
    """Return what the connections hold, longest first."""
    found = await asyncio.gather(*map(runtime.connection, conn_ids), return_exceptions=True)
    words = {
        word
        for each in found
        if not isinstance(each, BaseException)
        for word in (each.host, each.login, each.password, *each.extra_dejson.values())
        if isinstance(word, str) and len(word) > 3
    }
    return sorted(words, key=len, reverse=True)


def report(results: Mapping[str, Sequence[Check]], versions: Mapping[str, str], hidden: Sequence[str]) -> str:
    lines = ["# mlfleet verify", "", ", ".join(f"{name} {version}" for name, version in versions.items())]
    for name, checks in results.items():
        lines += ["", f"## {name}", "", "| Check | Holds | Seen |", "|---|---|---|"]
        lines += [
            f"| {each.statement} | {'yes' if each.holds else '**no**'} | {_bare(each.seen, hidden)} |"
            for each in checks
        ]
    return "\n".join(lines) + "\n"


def _bare(text: str, hidden: Sequence[str]) -> str:
    text = _NAMES_A_SITE.sub("...", text)
    for word in hidden:
        text = text.replace(word, "...")
    return " ".join(text.replace("|", "/").split())[:500]

"""What a system's panel on the Fleet page is made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mlfleet.core.airflow import runtime
from mlfleet.core.inputs import config


@dataclass(frozen=True)
class Part:
    """One stretch of a bar."""

    name: str
    tone: str
    count: int


def parts(counts: Iterable[tuple[str, int]], tones: dict[str, str], capacity: int = 0) -> list[Part]:
    """Return a bar. ``tones`` gives the colour of each state, in the order in which the bar shows them."""
    totals: Counter[str] = Counter()
    for name, count in counts:
        totals[name] += count
    found = [Part(name, tones.get(name, "warn"), totals[name]) for name in dict.fromkeys([*tones, *totals])]
    return [part for part in (*found, Part("unused", "free", capacity - totals.total())) if part.count > 0]


async def in_use(file: str, conn_id: str) -> bool:
    """Say whether the site uses a system. ``mlfleet init`` writes every system's file, so that alone does not tell."""
    return config.resolve(file).exists() and await runtime.has_connection(conn_id)

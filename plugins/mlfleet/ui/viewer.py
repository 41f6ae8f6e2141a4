"""Who is looking, and so which rows they get."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from mlfleet.core.identity import Installation, Owner, Whose

T = TypeVar("T")

_MAX_UNFOLDED = 2000


@dataclass(frozen=True)
class Listing(Generic[T]):
    """The rows to show of a list that may be long. ``key`` names it in the page's address."""

    key: str
    rows: Sequence[T]
    total: int
    foldable: bool
    unfolded: bool


@dataclass(frozen=True)
class Viewer:
    installation: Installation
    #: Both take a DAG's id.
    sees_tasks: Callable[[str], bool]
    sees_results: Callable[[str], bool]
    unfolded: frozenset[str] = frozenset()

    def is_local(self, owner: Owner | None) -> bool:
        return owner is not None and self.installation.whose(owner) is not Whose.FOREIGN

    def sees(self, owner: Owner) -> bool:
        return self.sees_tasks(owner.dag_id)

    def hides(self, owner: Owner) -> bool:
        """Another Airflow's DAGs have no permissions here. Its tickets are shown, without their tasks."""
        return self.is_local(owner) and not self.sees(owner)

    def listing(self, key: str, rows: Sequence[T], at_first: int) -> Listing[T]:
        # A "show more" link would take as much room as one more row, so one row is never folded.
        foldable, unfolded = len(rows) > at_first + 1, key in self.unfolded
        shown = rows[: at_first if foldable and not unfolded else _MAX_UNFOLDED]
        return Listing(key, shown, len(rows), foldable, unfolded)

"""The most that a planned test can cost. Everything here is pure."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlfleet.testjobs.cause import trial
from mlfleet.testjobs.history import rule
from mlfleet.testjobs.judge.baseline import LOST_RERUNS
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.model import Expectation, PlannedTest
from mlfleet.testjobs.run.policy import RELAUNCHES


@dataclass(frozen=True)
class Machines:
    """What one job, or its endpoint, holds. It gets any one of ``types``."""

    types: Sequence[str]
    instances: int
    #: The longest that they can be held.
    seconds: int

    @property
    def hours(self) -> float:
        return self.instances * self.seconds / 3600

    def cost(self, prices: Mapping[str, float]) -> float | None:
        """On the dearest type, or None if a type has no price."""
        return self.hours * max(map(prices.__getitem__, self.types)) if prices.keys() >= set(self.types) else None


def machines_of(cell: Cell, planned: PlannedTest) -> list[Machines]:
    if cell.runs_on == "slurm":
        # Slurm counts a time limit in whole minutes.
        return [Machines([planned.test.instance_type], cell.instances, math.ceil(cell.timeout / 60) * 60)]
    if served := cell.endpoint:
        types = [served.instance_type, *served.fallback_instance_types]
        job = Machines([cell.instance_type], cell.instances, cell.timeout)
        return [job, Machines(types, served.instances, planned.train_timeout)]
    return [Machines([cell.instance_type, *cell.fallback_instance_types], cell.instances, cell.timeout)]


def most_jobs(test: Expectation, matrix: Matrix) -> dict[str, int]:
    """Return how many jobs the test can have at worst, by what they are for."""
    # The last rerun is ordered while one value is still missing, and one fewer than LOST_RERUNS have been lost.
    confirmations = rule.MOST_JOBS - 1 + LOST_RERUNS - 1 if test.is_compared else 0
    return {
        "first": 1,
        "retries": test.retries,
        "confirmations": confirmations,
        "relaunches": (1 + test.retries + confirmations) * RELAUNCHES,
        "controls": trial.MOST_JOBS,
        "search": matrix.bisect.max_jobs if matrix.bisect else 0,
    }

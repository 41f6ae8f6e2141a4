"""Which test each test needs: the one of that name whose axes agree with its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.grouping import grouped
from mlfleet.core.text import first_few, suggestion

if TYPE_CHECKING:
    from mlfleet.testjobs.matrix.model import Cell

#: The channel in which a test gets the model of the one that it needs.
MODEL_CHANNEL = "model"


def resolved(tests: Sequence[Cell], origin: str) -> tuple[Cell, ...]:
    """Return the tests with each ``needs`` as the name of one cell."""
    named = grouped((name, test) for test in tests for name in {test.name, test.family})
    found = {}
    for test in tests:
        with prefixed(f"{origin}: tests: {test.name!r}: needs: "):
            found[test.name] = test.but(needs=_needed(test, named).name) if test.needs else test
    with prefixed(f"{origin}: tests: "):
        in_order(found.values(), found)
    return tuple(found.values())


def in_order(picked: Iterable[Cell], by_name: Mapping[str, Cell]) -> tuple[Cell, ...]:
    """Return the picked tests and all that they need, each after the one that it needs."""
    ordered: dict[str, Cell] = {}
    for test in picked:
        chain = {test.name: test}
        while test.needs and test.needs not in ordered:
            if test.needs in chain:
                circle = [*list(chain)[list(chain).index(test.needs) :], test.needs]
                raise WrongRequest(f"{test.name!r}: needs: {' needs '.join(circle)}, so none could start; remove one")
            test = chain.setdefault(test.needs, by_name[test.needs])
        ordered |= dict(reversed(chain.items()))
    return tuple(ordered.values())


def _needed(test: Cell, named: Mapping[str, Sequence[Cell]]) -> Cell:
    assert test.needs
    if not (candidates := named.get(test.needs)):
        raise WrongRequest(f"there is no test {test.needs!r}; {suggestion(test.needs, named)}")
    own = test.axis_values
    if len(candidates) == 1 and candidates[0].family != test.needs:
        own = {}  # A cell that is named in full is meant, whatever its axes are.
    matching = [
        each for each in candidates if all(own.get(axis, value) == value for axis, value in each.axis_values.items())
    ]
    if not matching:
        values = ", ".join(f"{axis}: {value}" for axis, value in own.items() if axis in candidates[0].axis_values)
        raise WrongRequest(f"{test.needs!r} has no cell with {values}; add that cell, or exclude this one")
    if len(matching) > 1:
        raise WrongRequest(
            f"{test.needs!r} could be {first_few([each.name for each in matching], 3)}; name one of them, or give this "
            "test the same axes"
        )
    _check_reach(test, matching[0])
    return matching[0]


def _check_reach(test: Cell, needed: Cell) -> None:
    if test.channels.get(MODEL_CHANNEL):
        raise WrongRequest(f"the model comes as the channel {MODEL_CHANNEL!r}, which this test has too; rename that")
    if needed.runs_on == "slurm" and (test.runs_on, test.slurm.conn_id) != ("slurm", needed.slurm.conn_id):
        raise WrongRequest(
            f"the model of {needed.name!r} stays on its cluster; run this test there too, on {needed.slurm.conn_id!r}"
        )

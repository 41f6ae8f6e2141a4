"""What one job says about a build. Everything here is pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlfleet.testjobs.model import Order, Outcome, Result, Verdict

#: After this many jobs in a row that said nothing, such as for want of machines, no more are asked for.
_LOST_IN_A_ROW = 6


def value_of(result: Result, metric: str) -> float | None:
    """A job that is slow enough to break a limit still has its value. One that crashed has none."""
    return next((each.value for each in result.readings if each.name == metric and result.completed), None)


def is_lost(outcome: Outcome) -> bool:
    """Say whether it ended for a reason that has nothing to do with its build."""
    return outcome.may_relaunch or outcome.result.verdict in (Verdict.NO_CAPACITY, Verdict.STOPPED)


def fail_alike(one: Result, other: Result) -> bool:
    """An image that cannot start, a script that crashes and a limit that is broken are three different faults."""
    if Verdict.TEST_FAILED is not one.verdict or Verdict.TEST_FAILED is not other.verdict:
        return False
    if (one.completed, bool(one.hosts)) != (other.completed, bool(other.hosts)):
        return False
    faults = _faults(one), _faults(other)
    return faults[0] == faults[1] or bool(faults[0] & faults[1])


def _faults(result: Result) -> set[str]:
    limits = {f"{each.name} {each.value is None}" for each in result.readings if each.problem and result.completed}
    return limits | {f"{case.classname}::{case.name}" for case in result.failed_cases}


def after_losses(orders: Sequence[Order], outcomes: Sequence[Outcome]) -> list[Order]:
    """Return the orders, to start after a pause if the last job was lost, or none if too many have been."""
    lost = next((count for count, each in enumerate(reversed(outcomes)) if not is_lost(each)), len(outcomes))
    return [order.but(relaunches=lost) for order in orders] if lost < _LOST_IN_A_ROW else []


def installed(packages: dict[str, str], driver: str) -> dict[str, str]:
    """Count the driver as a package. A list that is not known stays empty."""
    return packages | ({"GPU driver": driver} if driver and packages else {})


def packages_between(old: Sequence[Result], new: Sequence[Result]) -> list[str]:
    """Compare the first job of each side that has a list."""
    lists = (next((installed(job.packages, job.driver) for job in jobs if job.packages), {}) for jobs in (old, new))
    return differing_packages(*lists)


def differing_packages(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """List changed versions first. A side whose list is not known differs in nothing."""
    names = sorted((name for name in {*old, *new} if old.get(name) != new.get(name)), key=str.lower)
    names.sort(key=lambda name: name not in old or name not in new)
    arrow = "\N{RIGHTWARDS ARROW}"
    return [f"{name} {old.get(name, 'none')} {arrow} {new.get(name, 'none')}" for name in names] if old and new else []


def change(old: float, new: float) -> str:
    """Return "11.0% lower", or the bare difference where a share of ``old`` means nothing."""
    return (f"{abs(new / old - 1):.1%}" if old else f"{abs(new):.4g}") + (" lower" if new < old else " higher")

"""The jobs and the answer of a comparison between two variants of a test. Everything here is pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlfleet.testjobs.cause.difference import FEWEST_PAIRS, Difference, Standing, difference
from mlfleet.testjobs.cause.jobs import after_losses, is_lost, packages_between, value_of
from mlfleet.testjobs.cause.model import BASE, NEW, Compared, Sides, packages_sentence
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.model import Expectation, Order, Outcome, Purpose, Result, Verdict

#: A side that has given no value in this many jobs gets no more.
_HOPELESS = 3


def next_pairs(test: Expectation, sides: Sides, outcomes: Sequence[Outcome], room: int) -> list[Order] | Compared:
    """:param room: how many of its jobs the pool has instances for."""
    base, new = (jobs_of(name, outcomes) for name in (BASE, NEW))
    found = differences(test.thresholds, base, new)
    hopeless = any(
        len(jobs) >= _HOPELESS and not any(values)
        for jobs, values in ((base, (each.base for each in found)), (new, (each.new for each in found)))
    )
    if not (hopeless or all(each.standing.is_settled for each in found)):
        # After FEWEST_PAIRS, any pair may settle the answer. More than two pairs at once would then waste jobs.
        at_once = min(max(room // 2, 1), max(FEWEST_PAIRS - min(len(base), len(new)), 2))
        pairs = min(at_once, (sides.max_jobs - len(outcomes)) // 2)
        if orders := after_losses(interleaved({BASE: sides.base, NEW: sides.new}, pairs, len(outcomes)), outcomes):
            return orders
    standing, lead = _overall(found, base, new)
    packages = packages_between(base, new)
    parts = [lead, *map(describe, found), _troubles(outcomes), packages_sentence(packages)]
    return Compared(standing=standing, sentence=" ".join(filter(None, parts)), differences=found, packages=packages)


def jobs_of(variant: str, outcomes: Sequence[Outcome]) -> list[Result]:
    return [each.result for each in outcomes if each.order.variant == variant and not is_lost(each)]


def interleaved(labels: Mapping[str, str], pairs: int, done: int) -> list[Order]:
    """Order jobs as ABBA, so that a drift of the machines favours neither variant."""
    turns = (list(labels)[:: -1 if pair % 2 else 1] for pair in range(done // 2, done // 2 + pairs))
    return [Order(purpose=Purpose.COMPARE, variant=name, why=labels[name]) for turn in turns for name in turn]


def differences(
    thresholds: Mapping[str, Threshold], base: Sequence[Result], new: Sequence[Result], fewest: int = FEWEST_PAIRS
) -> list[Difference]:
    found = []
    for name, threshold in thresholds.items():
        readings = [each for job in (*base, *new) for each in job.readings if each.name == name]
        old, young = ([value for job in jobs if (value := value_of(job, name)) is not None] for jobs in (base, new))
        resolution = min((each.resolution for each in readings if each.resolution), default=0)
        if len(units := {each.unit or "none" for each in readings if each.value is not None}) > 1 and threshold.better:
            found.append(Difference(name=name, base=old, new=young, units=sorted(units)))
        elif threshold.better:
            found.append(difference(name, old, young, threshold, resolution, fewest))
    return found


def describe(found: Difference) -> str:
    if found.units:
        return f"{found.name} is printed in different units ({', '.join(found.units)}); give it a unit."
    if found.level is None or found.change is None or found.interval is None:
        return f"{found.name} has too few values."
    amounts = (found.change, *found.interval)
    change, low, high = (f"{each / abs(found.level):+.1%}" if found.level else f"{each:+.4g}" for each in amounts)
    aside = f", without {found.left_out} far slower of {len(found.base) + len(found.new)} jobs" * bool(found.left_out)
    return f"{found.name} is {found.standing}: {change} (95% interval {low} to {high}{aside})."


def _overall(found: Sequence[Difference], base: Sequence[Result], new: Sequence[Result]) -> tuple[Standing, str]:
    old, young = (sum(each.verdict is Verdict.TEST_FAILED for each in jobs) for jobs in (base, new))
    if young == len(new) >= _HOPELESS and len(base) >= _HOPELESS and not old:
        return Standing.WORSE, "The new side fails every time, and the base side never."
    standings = {each.standing for each in found}
    if Standing.WORSE in standings:
        return Standing.WORSE, ""
    if young > old:
        return (
            Standing.UNDECIDED,
            f"The new side failed {young} of {len(new)} jobs, and the base side {old} of {len(base)}.",
        )
    if Standing.UNDECIDED in standings:
        return Standing.UNDECIDED, ""
    return standings.pop() if len(standings) == 1 else Standing.NO_WORSE, ""


def _troubles(outcomes: Sequence[Outcome]) -> str:
    failed = [each for each in outcomes if each.result.verdict is not Verdict.PASSED]
    if not failed:
        return ""
    last = failed[-1]
    said = f"{last.result.verdict}: {last.result.reason[:300]}"
    return f"{len(failed)} of {len(outcomes)} jobs did not pass; the last, on the {last.order.variant} side: {said}."

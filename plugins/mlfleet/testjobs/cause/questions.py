"""Plan a comparison or a search. Whatever is wrong with it is refused here, before any job starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlfleet.core import sealing, secrets
from mlfleet.core.airflow.settings import fernet_key
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import Owner
from mlfleet.core.inputs import config
from mlfleet.core.text import first_few
from mlfleet.testjobs.cause.difference import FEWEST_PAIRS
from mlfleet.testjobs.cause.falls import latest_fall
from mlfleet.testjobs.cause.model import BASE, NEW, Search, Sides
from mlfleet.testjobs.cause.planning import job_of, pin_images
from mlfleet.testjobs.cause.variants import Recipe, Variants
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.images.builds import between, likely_pattern
from mlfleet.testjobs.images.reference import Reference, described
from mlfleet.testjobs.matrix.fields import MAX_JOBS, USUAL_MAX_JOBS, Bisect, Variables
from mlfleet.testjobs.matrix.model import Cell, Matrix, Names, as_variables, load_matrix
from mlfleet.testjobs.model import Expectation, PlannedTest, total
from mlfleet.testjobs.run.estimate import Machines, machines_of, most_jobs
from mlfleet.testjobs.run.plan import RunPlan, make_plan

MAX_BUILDS = 1000


async def plan_comparison(
    source: config.Source,
    aws: Aws,
    run: Owner,
    *,
    tests: Names = None,
    tags: Names = None,
    base: Any = None,
    new: Any = None,
    max_jobs: int | None = None,
) -> tuple[RunPlan, str]:
    """Plan each test that has a metric with ``better`` as two sides. Return the plan, and a line about it."""
    base, new = _variables("base", base), _variables("new", new)
    if not (base or new):
        raise WrongRequest("base and new are both empty; give a variable's value to at least one of them")
    named = _named(load_matrix(source, base)[0], tests, tags)
    names = [test.name for test in named if any(each.better for each in test.metrics.values())]
    if not names or (tests and len(names) < len(named)):
        idle = first_few([test.name for test in named if test.name not in names], 5)
        raise WrongRequest(f"tests: there is nothing to compare in {idle}; add better: higher, or lower, to a metric")
    sides = Sides(base=_label(base), new=_label(new), max_jobs=_budget(max_jobs, USUAL_MAX_JOBS, 2 * FEWEST_PAIRS))
    variants = Variants(make_plan(source, names, run, variables=base), source, aws)
    await pin_images(variants)
    machines, differs = {}, False
    for index, planned in enumerate(variants.plan.tests):
        if planned.test.name in names:
            recipes = {BASE: variants.recipe(planned.test.name), NEW: variants.recipe(planned.test.name, new)}
            await variants.look_up(recipes.values())
            for side, recipe in recipes.items():
                if variants.is_missing(recipe):
                    raise WrongRequest(f"{side}: its registry has no image {recipe.image}")
            made, machines[planned.test.name] = _made(variants, recipes)
            variants.plan.tests[index] = planned.asking(sides, made)
            differs |= job_of(made[BASE]) != job_of(made[NEW]) or recipes[BASE].image != recipes[NEW].image
    # Equal values are allowed, as a way to see the noise.
    if not differs and variants.plan.matrix.variables != variants.recipe(names[0], new).matrix.variables:
        raise WrongRequest("base and new give every compared test the same job; choose a variable that the tests use")
    return variants.plan, _announcement(variants.plan, machines)


async def plan_search(
    source: config.Source,
    aws: Aws,
    run: Owner,
    *,
    test: str | None = None,
    over: str | None = None,
    values: Sequence[Any] | None = None,
    metric: str | None = None,
    image_tags: str | None = None,
    max_jobs: int | None = None,
) -> tuple[RunPlan, str]:
    """Plan one test over a variable's values or its latest fall's images. Return the plan, and a line about it."""
    name, over, metric, tags = ((each or "").strip() for each in (test, over, metric, image_tags))
    name, values = _one_test(load_matrix(source)[0], name), [str(value).strip() for value in values or ()]
    plan = make_plan(source, [name], run)
    variants, settings = Variants(plan, source, aws), plan.matrix.bisect or Bisect()
    await pin_images(variants)
    index, planned = next(each for each in enumerate(plan.tests) if each[1].test.name == name)
    compared = [each for each, threshold in planned.test.thresholds.items() if threshold.better]
    if metric and metric not in compared:
        some = f"it has {first_few(compared, 10)}" if compared else "add better: higher, or lower, to one"
        raise WrongRequest(f"metric: {name!r} has no metric {metric[:100]!r} with 'better'; {some}")
    search = Search(builds=[], max_jobs=_budget(max_jobs, settings.max_jobs, 1), metric=metric or None)
    if over or values:
        search.over, search.builds = over, _checked(over, values)
        recipes = [variants.recipe(name, {over: value}) for value in values]
        await variants.look_up(recipes)
        search.missing = [number for number, recipe in enumerate(recipes) if variants.is_missing(recipe)]
        for end in {0, len(values) - 1}.intersection(search.missing):
            raise WrongRequest(f"values: the registry has no image {recipes[end].image}, which is an end of the search")
    else:
        with prefixed(f"{name!r}: "):
            recipes = await _from_the_registry(variants, planned.test, search, tags or settings.tags or "")
    made, machines = _made(variants, {str(number): recipe for number, recipe in enumerate(recipes)})
    if all(job_of(each) == job_of(made["0"]) for each in made.values()):
        raise WrongRequest(f"over: every value of {over} gives {name!r} the same job, so there is nothing to search")
    if search.instance_type:  # That of the fall, which may have been a fallback. An endpoint's machines come last.
        machines = [[*each[:-1], replace(each[-1], types=[search.instance_type])] for each in machines]
    elif len(types := {each.test.instance_type for each in made.values()}) == 1:
        search.instance_type = types.pop()
    plan.tests[index] = planned.asking(search, made)
    return plan, _announcement(plan, {name: machines})


def _named(matrix: Matrix, names: Names, tags: Names = None) -> Sequence[Cell]:
    """Pick the tests, without those that they only need."""
    return matrix.but(tests=tuple(test.but(needs=None) for test in matrix.tests)).pick(names, tags)


def _one_test(matrix: Matrix, name: str) -> str:
    if not name:
        raise WrongRequest("test: name the test to search with")
    named = [test.name for test in _named(matrix, [name])]
    if len(named) > 1 and name not in named:
        raise WrongRequest(f"test: {name!r} stands for {len(named)} tests; name one of {first_few(named, 10)}")
    return name if name in named else named[0]


def _variables(side: str, given: Any) -> dict[str, str]:
    given = sealing.unseal(given, fernet_key(), sealing.FOR_A_RUN)
    return config.validate(Variables, {"variables": as_variables(given, side)}, side).variables


def _made(variants: Variants, recipes: Mapping[str, Recipe]) -> tuple[dict[str, PlannedTest], list[list[Machines]]]:
    """Return each variant, and what a job of it holds. A value from a fallback type would compare with no other."""
    made, machines = {}, []
    for name, recipe in recipes.items():
        cell, none = recipe.cell, {"fallback_instance_types": ()}
        cell = cell.but(**none, endpoint=cell.endpoint and cell.endpoint.but(**none))
        made[name] = variants.planned(replace(recipe, cell=cell))
        machines.append(machines_of(cell, made[name]))
    return made, machines


async def _from_the_registry(variants: Variants, test: Expectation, search: Search, pattern: str) -> list[Recipe]:
    """Return the builds from the last good image to the first bad one. It fills in ``search`` on the way."""
    past = await patiently(History(variants.aws, variants.plan.matrix.artifacts).read, 120)
    good, bad = latest_fall(past, test, search)
    reference = Reference.parse(bad.image)
    assert reference
    async with variants.registries.repository(reference) as repository:
        there = [await repository.digest(point.digest) for point in (good, bad)]
        listed = {each.digest: each for each in await repository.builds(pattern or "*", (good.digest, bad.digest))}
    for which, point, digest in (("last good", good, there[0]), ("first bad", bad, there[1])):
        if not digest or point.digest not in listed:
            raise WrongRequest(f"the {which} image, {described(point.image, point.digest)}, has been deleted")
    pattern = pattern or likely_pattern(listed[good.digest], listed[bad.digest])
    builds = between(list(listed.values()), listed[good.digest], listed[bad.digest], pattern)
    if len(builds) > MAX_BUILDS:
        raise WrongRequest(f"{len(builds):,} builds fit {pattern!r}, and the limit is {MAX_BUILDS:,}; narrow the tags")
    search.builds, search.tags = [each.label(pattern) for each in builds], pattern
    tonight = variants.recipe(test.name)
    return [replace(tonight, image=reference.name, digest=each.digest) for each in builds]


def _announcement(plan: RunPlan, machines: Mapping[str, Sequence[list[Machines]]]) -> str:
    """Say what will be run, and the most that it can cost. ``machines`` has those of each asked test's variants."""
    jobs, hours, money = 0, 0.0, list[float | None]()
    for cell, planned in zip(plan.picked, plan.tests, strict=True):
        if isinstance(planned.inquiry, Sides | Search):
            count, kinds = planned.inquiry.max_jobs, machines[cell.name]
        else:  # It only runs because another needs it.
            most = most_jobs(planned.test, plan.matrix)
            count, kinds = sum(most.values()) - most["controls"] - most["search"], [machines_of(cell, planned)]
        costs = [total(each.cost(plan.matrix.prices) for each in kind) for kind in kinds]
        jobs, hours = jobs + count, hours + count * max(sum(each.hours for each in kind) for kind in kinds)
        money.append(None if None in costs else count * max(each or 0 for each in costs))
    cost = (
        "; give the matrix prices to see money"
        if (most_money := total(money)) is None
        else f", costing {most_money:,.2f}"
    )
    return f"{_what(plan.tests)}. At most {jobs} jobs and {hours:,.2f} instance-hours{cost}"


def _what(tests: Sequence[PlannedTest]) -> str:
    asked = [each for each in tests if each.inquiry]
    inquiry, names = asked[0].inquiry, first_few([each.test.name for each in asked], 5)
    if isinstance(inquiry, Sides):
        return f"Comparing {inquiry.new} with {inquiry.base} on {names}"
    assert isinstance(inquiry, Search)
    among = f"values of {inquiry.over}" if inquiry.over else f"images tagged {inquiry.tags}"
    return f"Searching {len(inquiry.builds)} {among}, from {inquiry.builds[0]} to {inquiry.builds[-1]}, with {names}"


def _label(variables: Mapping[str, str]) -> str:
    secrets.learn(secrets.find(variables))
    return secrets.hide(", ".join(f"{name}={value}" for name, value in variables.items())) or "the matrix as it is"


def _checked(over: str, values: Sequence[str]) -> list[str]:
    if not over:
        raise WrongRequest("over: name the variable that takes these values")
    if any(secrets.find({over: value}) for value in values):
        raise WrongRequest(f"values: a value of {over} looks like a secret, and a search shows its values")
    if not 2 <= len(values) <= MAX_BUILDS:
        raise WrongRequest(f"values: there are {len(values):,}; give between 2 and {MAX_BUILDS:,}, from good to bad")
    if len(set(values)) < len(values):
        raise WrongRequest(f"values: {next(each for each in values if values.count(each) > 1)[:100]!r} is given twice")
    return list(values)


def _budget(given: int | None, usual: int, fewest: int) -> int:
    if given is not None and not fewest <= given <= MAX_JOBS:
        raise WrongRequest(f"max_jobs: give between {fewest} and {MAX_JOBS}, not {given}")
    return given or usual

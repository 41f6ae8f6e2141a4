"""Name each image of a run by its digest, and plan the controls that a regression or a new failure would need."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.secrets import HIDDEN
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import Code
from mlfleet.testjobs.cause.control import build_of, last_good
from mlfleet.testjobs.cause.model import LAST_GOOD, MAIN, Cause, Controls
from mlfleet.testjobs.cause.variants import Recipe, Variants
from mlfleet.testjobs.history.records import SeriesKey
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.history.store import History, Past
from mlfleet.testjobs.images.reference import described
from mlfleet.testjobs.model import Expectation, PlannedTest

#: With more series in the history, each test gets an extract of its own. Otherwise every test would read every other's.
_FEW_SERIES = 20


async def pin_images(variants: Variants) -> list[Recipe]:
    """Put digests into the plan's tests, and return what each is made from."""
    plan = variants.plan
    recipes = [variants.recipe(each.test.name) for each in plan.tests]
    await variants.look_up(recipes)
    for index, recipe in enumerate(recipes):
        if variants.digest(recipe) or recipe.cell.endpoint:
            plan.tests[index] = variants.planned(recipe)
    return recipes


async def plan_controls(variants: Variants, started_at: datetime) -> None:
    """Nothing that goes wrong here fails the run. It only leaves a cause unknown."""
    plan, recipes, past = variants.plan, await pin_images(variants), Past()
    history, extracts = History(variants.aws, plan.matrix.artifacts), dict[str, str]()
    try:
        past = await patiently(history.read, tries=3)
    except FleetError as error:
        task_log.warning("No control can be planned, as the history cannot be read: %s", error)
    if len(past.series) > _FEW_SERIES:
        uris = {each.test.name: s3.join(each.test.folder, "history.json") for each in plan.tests}
        with suppress(FleetError):  # The tests then read the whole summary.
            await patiently(lambda: history.write_extracts(uris), tries=3)
            extracts = uris
    for index, (planned, recipe) in enumerate(zip(plan.tests, recipes, strict=True)):
        controls, others = Controls(extract=extracts.get(planned.test.name, "")), dict[str, PlannedTest]()
        if good := last_good(_likely_series(past, planned.test).before(started_at)):
            controls.build = build_of(good)
            try:
                others = await _like_last_good(variants, recipe, planned, good, controls)
            except FleetError as error:
                controls.obstacle = f"The last good run, {good.run_id}, cannot be repeated: {error}."
            others |= await _as_main(variants, planned, others.get(LAST_GOOD))
            controls.has_main = MAIN in others
        plan.tests[index] = planned.asking(controls, others)


def _likely_series(past: Past, test: Expectation) -> Series:
    """A test that leaves its Slurm partition to the cluster has its history under the one that it got."""
    key = SeriesKey.planned(test)
    elsewhere = [each for each in past.of_test(test.name) if each.key._replace(instance_type=key.instance_type) == key]
    return own if (own := past.series_of(key)).points or not elsewhere else elsewhere[-1]


async def _like_last_good(
    variants: Variants, tonight: Recipe, planned: PlannedTest, good: Point, controls: Controls
) -> dict[str, PlannedTest]:
    """Return that run's build, and tonight's with each part put back. It fills in ``controls`` on the way."""
    test, parts = planned.test, dict[Cause, Recipe]()
    declared = variants.plan.matrix.variables
    # The history holds no secret, so a control has this run's.
    earlier = {
        name: then
        for name in declared
        if (then := good.variables.get(name)) not in (None, HIDDEN, test.variables[name])
    }
    old = variants.recipe(test.name, declared | earlier) if earlier else tonight
    # A variable that only names the image, as a tag does, is the image.
    with_old_values = replace(old, image=tonight.image, code=tonight.code)
    if earlier and job_of(variants.planned(with_old_values)) != job_of(planned):
        parts[Cause.VARIABLES] = with_old_values
    if good.digest != test.digest if good.digest and test.digest else good.image != test.image:
        parts[Cause.IMAGE] = replace(tonight, image=good.image, digest=good.digest)
    if good.image and not (good.digest and (test.digest or Cause.IMAGE in parts)):
        controls.doubt = f"But no digest shows which image {good.image} stood for in both runs."
    if tonight.cell.needs or tonight.cell.endpoint:
        other = f"the model of {tonight.cell.needs}" if tonight.cell.needs else "the image that queries the endpoint"
        controls.doubt = f"But {other} is this run's, and may have changed too."
    if good.script != test.script:
        program, _, digest = good.script.rpartition("@")
        parts[Cause.SCRIPT] = replace(tonight, code=Code(Path(program), good.code_uri, digest) if good.script else None)
    controls.differing = sorted(parts)
    if not parts:
        return {}
    image, code = parts.get(Cause.IMAGE, tonight), parts.get(Cause.SCRIPT, tonight).code
    await variants.look_up([image])
    if Cause.IMAGE in parts and (variants.is_missing(image) or bool(good.image) != bool(test.image)):
        raise WrongRequest(f"its image, {described(good.image, good.digest) or 'none'}, is no longer to be had")
    if Cause.SCRIPT in parts and not (code and await variants.is_kept(code)):
        raise WrongRequest("its script is no longer to be had")
    whole = replace(old, image=image.image, digest=image.digest, code=code)
    singly = {str(part): each for part, each in parts.items() if len(parts) > 1}
    return {name: variants.planned(each) for name, each in ({LAST_GOOD: whole} | singly).items()}


async def _as_main(variants: Variants, planned: PlannedTest, control: PlannedTest | None) -> dict[str, PlannedTest]:
    """Main may have got worse since its last recorded run, and a pull request must not be blamed for that."""
    with suppress(WrongRequest):
        if variants.plan.matrix.overridden or variants.main:
            own = variants.main or variants
            await own.look_up([recipe := own.recipe(planned.test.name, {})])
            main = own.planned(recipe)
            if all(job_of(main) != job_of(other) for other in (planned, control) if other):
                return {MAIN: main}
    return {}


def job_of(planned: PlannedTest) -> object:
    return planned.model_dump(exclude={"test", "inquiry", "variants"})

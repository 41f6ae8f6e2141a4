"""Plan a test as another build: with another image, script or variables, and its image named by its digest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from mlfleet.core import secrets
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import WrongRequest
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import Code
from mlfleet.testjobs.images.reference import Reference, pinned
from mlfleet.testjobs.images.registries import Registries
from mlfleet.testjobs.matrix.model import Cell, Matrix, MatrixSource, load_from
from mlfleet.testjobs.model import PlannedTest
from mlfleet.testjobs.run.plan import RunPlan, code_of, plan_test


@dataclass(frozen=True)
class Recipe:
    """All that one variant is made from."""

    matrix: Matrix
    cell: Cell
    code: Code | None
    #: The image under test, as it is shown. Empty for a test that runs in none.
    image: str
    #: Set for an image of the past. Otherwise the registry says what the tag means now.
    digest: str = ""


@dataclass
class Variants:
    """Makes the variants of one run's tests. Each image is looked up once, so that all its jobs get the same."""

    plan: RunPlan
    source: MatrixSource
    aws: Aws
    #: In a run that tests an upload, the variants of the matrix and the code on Airflow's side.
    main: Variants | None = None
    #: None for an image that its registry does not have, and "" for one that cannot be read.
    _digests: dict[str, str | None] = field(default_factory=dict)
    _archives: dict[str, bool] = field(default_factory=dict)
    _matrices: dict[tuple[tuple[str, str], ...], Matrix] = field(default_factory=dict)

    @cached_property
    def registries(self) -> Registries:
        return Registries(self.aws, self.plan.matrix.registries)

    def recipe(self, name: str, variables: Mapping[str, str] | None = None) -> Recipe:
        """Return the test as the run has it, or as the matrix has it with just these variables overridden."""
        matrix = self.plan.matrix
        if variables is not None:
            if (key := tuple(sorted(variables.items()))) not in self._matrices:
                self._matrices[key] = load_from(self.source, variables)[0]
                secrets.learn(self._matrices[key].hidden)
            matrix = self._matrices[key]
        if not (cell := next((each for each in matrix.tests if each.name == name), None)):
            raise WrongRequest(f"with other values for its variables, the matrix has no test named {name!r}")
        if matrix.reshard != self.plan.matrix.reshard:
            raise WrongRequest("the other values change the reshard, and a run has only one")
        return Recipe(matrix, cell, code_of(self.plan, cell), _image_of(cell))

    async def look_up(self, recipes: Iterable[Recipe]) -> None:
        images = {name for each in recipes for name in (pinned(each.image, each.digest), _client_of(each.cell))}
        new = sorted(images - self._digests.keys())
        self._digests |= dict.fromkeys(new, "") | await self.registries.digests(new)

    async def is_kept(self, code: Code) -> bool:
        """Say whether an earlier run's code is still in S3."""
        if code.uri and code.uri not in self._archives:
            self._archives[code.uri] = await patiently(lambda: s3.size(self.aws, code.uri), tries=3) is not None
        return self._archives.get(code.uri, False)

    def is_missing(self, recipe: Recipe) -> bool:
        return self._digests.get(pinned(recipe.image, recipe.digest), "") is None

    def digest(self, recipe: Recipe) -> str:
        written = Reference.parse(recipe.image)
        return recipe.digest or (written and written.digest) or self._digests.get(recipe.image) or ""

    def planned(self, recipe: Recipe) -> PlannedTest:
        digest = self.digest(recipe)
        cell = _with_image(recipe.cell, pinned(recipe.image, digest)) if recipe.image else recipe.cell
        if client := _client_of(cell):
            cell = cell.but(image=pinned(client, self._digests.get(client) or ""))
        made = plan_test(replace(self.plan, matrix=recipe.matrix), cell, recipe.code)
        made.test = made.test.model_copy(update={"image": recipe.image, "digest": digest})
        return made


def _image_of(cell: Cell) -> str:
    if cell.endpoint:
        return cell.endpoint.image
    return cell.image if cell.runs_on != "slurm" or cell.slurm.pyxis else ""


def _client_of(cell: Cell) -> str:
    """Return the image of the job that queries a test's endpoint."""
    return cell.image if cell.endpoint else ""


def _with_image(cell: Cell, image: str) -> Cell:
    return cell.but(endpoint=cell.endpoint.but(image=image)) if cell.endpoint else cell.but(image=image)

"""Load a matrix file: which tests there are, what each runs on, and what it must reach."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from mlfleet.core import secrets
from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.grouping import grouped
from mlfleet.core.identity import fingerprint
from mlfleet.core.inputs import config, documents
from mlfleet.core.inputs.config import UserModel
from mlfleet.core.text import suggestion
from mlfleet.testjobs.matrix import needs
from mlfleet.testjobs.matrix.axes import Expander, cell_name, kept_as_text
from mlfleet.testjobs.matrix.endpoint import check_served
from mlfleet.testjobs.matrix.fields import MAX_ENTRIES, Axes, Defaults, Endpoint, MatrixEntry, MatrixSettings, Variables
from mlfleet.testjobs.matrix.values import normal_name, one_name

MAX_TESTS = 500
Names = Sequence[str] | str | None


class Cell(MatrixEntry):
    """A test as it runs: one combination of its axes, with variables and defaults filled in."""

    #: The name that the cells of one test share. It picks them all.
    family: str
    axis_values: dict[str, str]
    #: A digest of each part that decides what it measures. A variable's value does not change them.
    definition: dict[str, str]

    def inputs(self, shards: str | None) -> dict[str, str]:
        """Return each channel's address. The resharded data, if there is any, is the default for ``train``."""
        return {name: place for name, place in ({"train": shards} | self.channels).items() if place}


class Matrix(MatrixSettings):
    tests: tuple[Cell, ...]
    #: The variables that this run has given another value.
    overridden: tuple[str, ...] = ()

    @property
    def hidden(self) -> list[str]:
        """What looks like a secret among its variables, and among what its tests hand to their jobs."""
        parts = {"environment", "hyperparameters", "channels", "config", "slurm", "endpoint"}
        return secrets.find([self.variables, *(test.model_dump(include=parts) for test in self.tests)])

    @property
    def shown_variables(self) -> dict[str, str]:
        return secrets.shown(self.variables)

    @property
    def outputs(self) -> dict[str, str]:
        """The S3 folders that a run writes to, by their fields."""
        return {"artifacts": self.artifacts} | ({"reshard.output": self.reshard.output} if self.reshard else {})

    @property
    def largest_jobs(self) -> dict[str, int]:
        """The most instances that one SageMaker job needs, by instance type."""
        return _largest(test for test in self.tests if test.runs_on == "sagemaker")

    @property
    def largest_endpoints(self) -> dict[str, int]:
        """The most instances that one endpoint needs, by instance type."""
        return _largest(test.endpoint for test in self.tests if test.endpoint)

    def pick(self, names: Names, tags: Names = None) -> tuple[Cell, ...]:
        """Return the tests that have one of the names and one of the tags, each after the test that it needs."""
        named = _chosen("test", names, dict.fromkeys(name for test in self.tests for name in (test.name, test.family)))
        tagged = _chosen("tag", tags, dict.fromkeys(tag for test in self.tests for tag in test.tags))
        picked = tuple(
            test
            for test in self.tests
            if (not named or named & {test.name, test.family}) and (not tagged or tagged.intersection(test.tags))
        )
        if not picked:
            raise WrongRequest(f"tags: none of the named tests is tagged {' or '.join(sorted(tagged))}; drop a filter")
        return needs.in_order(picked, {test.name: test for test in self.tests})


def _largest(users: Iterable[Cell | Endpoint]) -> dict[str, int]:
    sizes = ((name, each.instances) for each in users for name in (each.instance_type, *each.fallback_instance_types))
    return {name: max(instances) for name, instances in grouped(sizes).items()}


class _AxesOnly(Axes):
    model_config = ConfigDict(extra="ignore")


class _Outline(MatrixSettings):
    """What can be checked before the axes are expanded."""

    defaults: _AxesOnly = _AxesOnly()
    tests: tuple[_AxesOnly, ...]

    @field_validator("tests", mode="before")
    @classmethod
    def _count(cls, tests: Any) -> Any:
        if not isinstance(tests, list | tuple):
            raise ValueError("write a list, starting each test with '- name:'")
        if not 0 < len(tests) <= MAX_TESTS:
            raise ValueError(f"there are {len(tests)}; give between 1 and {MAX_TESTS}")
        return tests


class _Filled(UserModel):
    """One cell. ``tests`` is keyed by the test's place in the file, so that an error names that place."""

    defaults: Defaults = Defaults()
    tests: dict[int, MatrixEntry] = Field(default_factory=dict)


def load_matrix(
    source: config.Source, variables: Mapping[str, Any] | None = None, *, local: bool = False
) -> tuple[Matrix, str]:
    """Return the matrix, with the name that errors should give it. ``variables`` override the file's.

    :param local: its tests run on this machine, so it need not name buckets, a role, owners, images or machines.
    """
    written, origin = config.read(source, "matrix")
    try:
        matrix = _load(written, origin, variables, local)
    except WrongRequest as refusal:
        # The message may quote a secret value, and becomes a DAG's description.
        raise WrongRequest(secrets.hide(str(refusal), secrets.find([written, variables]))) from None
    secrets.learn(secrets.find(matrix.variables))
    return matrix, origin


def _load(written: Mapping[str, Any], origin: str, variables: Mapping[str, Any] | None, local: bool) -> Matrix:
    document = {key: value for key, value in written.items() if not str(key).startswith("x-") and key != "$schema"}
    if local and not document.get("artifacts"):
        document["artifacts"] = "s3://unused"
    declared = config.validate(Variables, {"variables": document.get("variables")}, origin).variables
    values = declared | _overrides(variables, declared, origin)
    expander = Expander(values, origin)
    top = {key: value for key, value in document.items() if key not in ("variables", "defaults", "tests")}
    outline = config.validate(_Outline, document | expander.fill(top), origin)
    tests: dict[str, Cell] = {}
    for number, test in _cells(document, outline, expander, origin):
        if tests.setdefault(test.name, test) is not test:
            fix = "rename one, or give their axes other values" if test.axis_values else "rename one"
            raise WrongRequest(f"{origin}: tests[{number}].name: two tests are named {test.name!r}; {fix}")
        with prefixed(f"{origin}: tests: {test.name!r}: "):
            _check_test(test)
        if not local:
            _check_complete(test, outline, origin)
    overridden = tuple(name for name in values if values[name] != declared[name])
    fields: dict[str, Any] = {name: getattr(outline, name) for name in MatrixSettings.model_fields}
    fields["variables"] = values
    return Matrix.model_construct(**fields, tests=needs.resolved(list(tests.values()), origin), overridden=overridden)


#: A matrix, or what loads one with given variables in ``load_matrix``'s place.
MatrixSource = config.Source | Callable[[Mapping[str, Any] | None], tuple[Matrix, str]]


def load_from(source: MatrixSource, variables: Mapping[str, Any] | None) -> tuple[Matrix, str]:
    return source(variables) if callable(source) else load_matrix(source, variables)


def as_variables(given: Any, origin: str = "this run") -> dict[str, Any]:
    """Take a run's variables as a mapping, or as the text that a form sends."""
    if isinstance(given, str):
        # The comment has JSON read as YAML, whose loader keeps 1.10 as it was typed.
        given = documents.parse(f"{given}\n#", f"{origin}: variables")
    if given and not isinstance(given, Mapping):
        raise WrongRequest(f'{origin}: variables: write them like {{"tag": "1.10"}}')
    return dict(given or {})


def _overrides(given: Any, declared: Mapping[str, str], origin: str) -> dict[str, str]:
    overrides = config.validate(Variables, {"variables": as_variables(given)}, "this run").variables
    for name in overrides:
        if name not in declared:
            hint = suggestion(name, declared) if declared else "add it to the file"
            raise WrongRequest(f"{origin}: variables: this run sets {name!r}, which the file does not declare; {hint}")
    return overrides


def _cells(
    document: Mapping[str, Any], outline: _Outline, expander: Expander, origin: str
) -> Iterator[tuple[int, Cell]]:
    cells = [expander.cells(test, outline.defaults, f"tests[{number}]") for number, test in enumerate(outline.tests)]
    if (count := sum(map(len, cells))) > MAX_TESTS:
        raise WrongRequest(
            f"{origin}: tests: the axes expand to {count} tests, and the limit is {MAX_TESTS}; exclude some cells, "
            "or split the file"
        )
    shared = _without_axes(document.get("defaults") or {})
    expander.count(shared, count)
    for written, its_cells in zip(document["tests"], cells, strict=True):
        expander.count(_without_axes(written), len(its_cells))
    for number, written in enumerate(map(_without_axes, document["tests"])):
        # A default that the test replaces may use an axis that the test does not have.
        inherited = {key: value for key, value in shared.items() if not (_is_template(value) and written.get(key))}
        for cell in cells[number]:
            given = {"defaults": expander.fill(inherited, cell), "tests": {number: expander.fill(written, cell)}}
            filled = config.validate(_Filled, given, origin)
            fields = filled.tests[number].with_defaults(filled.defaults)
            if fields["script"]:
                typed = _as_typed("hyperparameters", inherited, written)
                arguments = fields["hyperparameters"].items()
                fields["hyperparameters"] = {name: kept_as_text(typed[name], text) for name, text in arguments}
            family, fields["name"] = fields["name"], normal_name(cell_name(written["name"], fields["name"], cell))
            if len(fields["name"]) > 200:
                raise WrongRequest(
                    f"{origin}: tests[{number}].axes: a cell's name is over 200 characters; shorten them"
                )
            definition = _definition(fields, inherited, written)
            yield number, Cell.model_construct(**fields, family=family, axis_values=cell, definition=definition)


def _definition(fields: Mapping[str, Any], shared: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, str]:
    """Histories store these digests, so they must not change. Two spellings of one test must give the same ones."""
    digests = {
        part: fingerprint(_with_templates(fields[part], _as_typed(part, shared, written)), 8)
        for part in ("hyperparameters", "environment", "channels")
    }
    if endpoint := fields.get("endpoint"):
        # The endpoint's image is what the test is about, and its instance type is in the series' key.
        environment = _with_templates(endpoint.environment, _as_typed("environment", written["endpoint"]))
        digests["endpoint"] = fingerprint([endpoint.instances, environment], 8)
    return digests | ({"needs": fingerprint(str(one_name(written["needs"])), 8)} if fields.get("needs") else {})


def _as_typed(part: str, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge one mapping of the defaults and of a test, as the file has them. An empty value keeps the default."""
    return {name: value for layer in layers for name, value in (layer.get(part) or {}).items() if value is not None}


def _with_templates(values: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Put each ``${name}`` back in place of its value."""
    templates = {name: value for name, value in typed.items() if "${" in str(value)}
    return {name: None if value is None else templates.get(name, value) for name, value in values.items()}


def _is_template(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _without_axes(written: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in written.items() if key not in Axes.model_fields}


def _check_test(test: Cell) -> None:
    for field, limit in MAX_ENTRIES.items():
        if (count := len(getattr(test, field))) > limit:
            raise WrongRequest(f"with the defaults, {test.name!r} has {count} under {field}; the limit is {limit}")
    check_served(test)
    if test.silence_timeout and not test.script:
        raise WrongRequest("silence_timeout needs a script; give one, or say silence_timeout: null")
    if test.secrets and not test.script:
        raise WrongRequest("secrets reach only a script; give one, or set each to null")
    for name in test.secrets.keys() & test.environment.keys():
        raise WrongRequest(f"{name} is in both secrets and environment; keep one")


def _check_complete(test: Cell, settings: MatrixSettings, origin: str) -> None:
    on_sagemaker = test.runs_on == "sagemaker"
    for field in ("owner", "image", "instance_type") if on_sagemaker else ("owner", "script"):
        if not getattr(test, field):
            raise WrongRequest(f"{origin}: tests: {test.name!r} has no {field}; give it one, or put one under defaults")
    for field in ("role", "pool_bucket") if on_sagemaker else ():
        if not getattr(settings, field):
            raise WrongRequest(f"{origin}: {field}: this is required, as {test.name!r} runs on SageMaker; give a value")


def _chosen(noun: str, given: Names, known: Collection[str]) -> set[str]:
    if isinstance(given, str):
        given = [given] if given in known else re.split(r"[,\n]", given)
    wanted = {text for name in given or () if (text := normal_name(str(name)))}
    for name in sorted(wanted.difference(known)):
        raise WrongRequest(f"{noun}s: the matrix has no {noun} {name[:100]!r}; {suggestion(name, known)}")
    return wanted

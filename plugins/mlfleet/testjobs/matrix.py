"""The matrix file: which tests there are, what each runs on, and what it must reach."""

from __future__ import annotations

import difflib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from mlfleet.core import config
from mlfleet.core.config import UserModel
from mlfleet.core.errors import WrongRequest

MAX_TESTS = 500
_MAX_SECONDS = 28 * 86400
_REQUIRED = ("owner", "image", "instance_type")
_MERGED = ("hyperparameters", "metrics", "channels", "config")
_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
_NUMBER = r"([-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)"


def _shaped(pattern: str, fix: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{fix}, not {text[:100]!r}")
        return text

    return AfterValidator(check)


def _text(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _name(value: Any) -> Any:
    # An accent typed in the form must match the same accent as macOS saved it.
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value


def _hyperparameter(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


Text = Annotated[str, BeforeValidator(_text), Field(min_length=1, max_length=2048)]
Name = Annotated[str, BeforeValidator(_name), Field(min_length=1, max_length=100)]
S3Uri = Annotated[
    Text, _shaped(f"s3://{_BUCKET}(/.*)?", "SageMaker reads and writes only S3, so give s3://bucket/prefix")
]
InstanceType = Annotated[Text, _shaped(r"ml\.[a-z0-9-]+\.[a-z0-9-]+", "give a type such as ml.g5.xlarge")]
Hyperparameter = Annotated[str, BeforeValidator(_hyperparameter), Field(max_length=2500)]


class Threshold(UserModel):
    """The range that a metric's last value must lie in. With neither end it only has to be reported."""

    min: float | None = None
    max: float | None = None
    regex: str | None = Field(default=None, max_length=500)

    @model_validator(mode="before")
    @classmethod
    def _not_a_bare_number(cls, value: Any) -> Any:
        if isinstance(value, int | float | str):
            raise ValueError(f"say which end this is: {{min: {value!s:.20}}} or {{max: {value!s:.20}}}")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}), so nothing could pass")
        try:
            if self.regex and not re.compile(self.regex).groups:
                raise ValueError("regex: put the number in parentheses, as in 'loss=([0-9.]+)'")
        except re.error as error:
            raise ValueError(f"regex: {error}") from None
        return self

    def pattern(self, metric: str) -> str:
        return self.regex or rf"\b{re.escape(metric)} ?[=:] ?{_NUMBER}"


class Defaults(UserModel):
    """What a test may say, or leave to ``defaults``."""

    owner: Name = ""
    image: Text = ""
    script: Text | None = None
    junit: Text | None = None
    instance_type: InstanceType = ""
    fallback_instance_types: tuple[InstanceType, ...] = ()
    instances: int = Field(default=1, ge=1, le=10_000)
    volume_gb: int = Field(default=30, ge=1)
    timeout: int = Field(default=3600, ge=1, le=_MAX_SECONDS)
    queue_timeout: int = Field(default=3600, ge=1, le=_MAX_SECONDS)
    priority: int = Field(default=0, ge=-100, le=100)
    quarantine: bool = False
    hyperparameters: dict[str, Hyperparameter] = Field(default_factory=dict, max_length=90)
    metrics: dict[Name, Threshold] = Field(default_factory=dict, max_length=40)
    channels: dict[Name, S3Uri] = Field(default_factory=dict)
    config: dict[str, Any] = Field(default_factory=dict)

    @field_validator("hyperparameters", "metrics", "channels", mode="before")
    @classmethod
    def _empty_values(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, Mapping):
            return value
        if info.field_name == "metrics":
            return {name: {} if limits in (None, "") else limits for name, limits in value.items()}
        return {name: each for name, each in value.items() if each is not None}


class Entry(Defaults):
    """One test."""

    name: Name

    def with_defaults(self, defaults: Defaults) -> Entry:
        values = {field: getattr(defaults, field) for field in defaults.model_fields_set - self.model_fields_set}
        merged = {field: getattr(defaults, field) | getattr(self, field) for field in _MERGED}
        return self.model_copy(update=values | merged)


class Reshard(UserModel):
    spec: Text | dict[str, Any]
    output: S3Uri
    timeout: int = Field(default=300, ge=1, le=_MAX_SECONDS)


class Matrix(UserModel):
    role: Text
    pool_bucket: Annotated[Text, _shaped(_BUCKET, "give just the bucket's name, such as my-pools")]
    artifacts: S3Uri
    poll_interval: float = Field(default=30, gt=0, le=3600)
    reshard: Reshard
    defaults: Defaults = Defaults()
    tests: tuple[Entry, ...]

    @field_validator("tests", mode="before")
    @classmethod
    def _count(cls, tests: Any) -> Any:
        if not isinstance(tests, list | tuple):
            raise ValueError("write a list, starting each test with '- name:'")
        if not 0 < len(tests) <= MAX_TESTS:
            raise ValueError(f"there are {len(tests)}; give between 1 and {MAX_TESTS}")
        return tests

    @field_validator("tests")
    @classmethod
    def _complete(cls, tests: tuple[Entry, ...], info: ValidationInfo) -> tuple[Entry, ...]:
        if repeated := [name for name, count in Counter(test.name for test in tests).items() if count > 1]:
            raise ValueError(f"two tests are named {repeated[0]!r}; rename one")
        if "defaults" not in info.data:
            return tests  # Its own errors say more than the gaps that follow from them.
        tests = tuple(test.with_defaults(info.data["defaults"]) for test in tests)
        for test in tests:
            if missing := [field for field in _REQUIRED if not getattr(test, field)]:
                raise ValueError(f"{test.name!r} has no {missing[0]}; give it one, or put one under defaults")
        return tests

    def pick(self, names: Sequence[str] | str | None) -> tuple[Entry, ...]:
        """Return the named tests in the file's order, or all if none is named."""
        known = [test.name for test in self.tests]
        if isinstance(names, str):
            names = [names] if names in known else re.split(r"[,\n]", names)
        wanted = {text for name in names or () if (text := _name(str(name)))}
        for name in sorted(wanted.difference(known)):
            nearest = difflib.get_close_matches(name[:100], known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(known[:20])}"
            raise WrongRequest(f"tests: the matrix has no test {name[:100]!r}; {hint}")
        return tuple(test for test in self.tests if test.name in wanted or not wanted)


def load_matrix(source: config.Source) -> tuple[Matrix, str]:
    """Return the matrix, with the name that errors should give it."""
    document, origin = config.read(source, "matrix")
    return config.validate(Matrix, document, origin), origin

"""The kinds of value that a matrix's keys take, each with its checks and the spellings that it accepts."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from mlfleet.core.inputs.fields import ANY_CASE, listed, shaped
from mlfleet.testjobs.matrix import units

_MAX_TAGS = 100
_MAX_SECONDS = 28 * 86400
_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"


def _shaped(pattern: str, fix: str) -> AfterValidator:
    return shaped(pattern, f"{fix}, not {{value}}")


def normal_name(value: Any) -> Any:
    # An accent typed in the form must match the same accent as macOS saved it.
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value


def one_name(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if len(value) != 1:
            raise ValueError("give the name of one test, whose model this one gets")
        value = value[0]
    return normal_name(value)


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _scalar_text(value: Any) -> Any:
    if isinstance(value, Mapping | list):
        raise ValueError("give a single value")
    return "" if value is None else _json_text(value)


def _tags(value: Any) -> Any:
    tags = [part for part in value.split(",") if part.strip()] if isinstance(value, str) else listed(value)
    if isinstance(tags, list | tuple) and len(tags) > _MAX_TAGS:
        raise ValueError(f"there are {len(tags):,}, and the limit is {_MAX_TAGS}")
    return tags


def filled_in(text: str) -> str:
    if found := re.search(r"\$\{[^}]{0,100}\}?", text):
        raise ValueError(f"{found[0]} is not declared; add it to variables, or to the test's axes")
    return text


def _not_jinja(text: str) -> str:
    if "{{" in text or "{%" in text:
        raise ValueError("Jinja is not rendered in a matrix; declare the value under variables, and write ${name}")
    return text


def percent(value: Any) -> Any:
    # A bare 5 could mean 5%, 500% or five units.
    if not (found := re.fullmatch(r"\s*([0-9]{1,3}(?:\.[0-9]{1,9})?)\s*%\s*", str(value))):
        raise ValueError(f"give a percentage such as 5%, not {str(value)[:100]!r}")
    return f"{found[1]}%"


def known_unit(text: str) -> str:
    if not units.parse(text):
        raise ValueError(
            f"give a time such as ms, a size such as GiB, a rate such as tokens/s, or %, not {text[:100]!r}"
        )
    return text


def cron_expression(text: str) -> str:
    from croniter import croniter  # Late: most commands that read a matrix meet no schedule.

    with suppress(ValueError, KeyError):
        # Airflow would take a sixth field for seconds. The first date also shows a day that never comes.
        if len(text.split()) in (1, 5) and croniter(text).get_next():
            return text
    raise ValueError(f'give five cron fields in quotes, such as "0 2 * * *", or null for none; not {text[:100]!r}')


_ANY_SCALAR = str | float | bool | None
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2048)]
Name = Annotated[str, BeforeValidator(normal_name), Field(min_length=1, max_length=100)]
Value = Annotated[str, Field(max_length=2048), BeforeValidator(_scalar_text, json_schema_input_type=_ANY_SCALAR)]
Filled = Annotated[Text, AfterValidator(filled_in), AfterValidator(_not_jinja)]
Identifier = Annotated[str, _shaped(r"[A-Za-z_][A-Za-z0-9_-]{0,99}", "name it with letters, digits, _ and -")]
EnvironmentName = Annotated[str, _shaped(r"[A-Za-z_][A-Za-z0-9_]{0,511}", "name it with letters, digits and _")]
S3Uri = Annotated[
    Text, _shaped(f"s3://{_BUCKET}(/.*)?", "SageMaker reads and writes only S3, so give s3://bucket/prefix")
]
Channel = Annotated[
    Text,
    _shaped(
        f"s3://{_BUCKET}(/.*)?|/.*",
        "SageMaker reads and writes only S3, so give s3://bucket/prefix, or on Slurm an absolute path",
    ),
]
InstanceType = Annotated[Filled, _shaped(r"ml\.[a-z0-9-]+\.[a-z0-9-]+", "give a type such as ml.g5.xlarge")]
Hyperparameter = Annotated[str, Field(max_length=2500), BeforeValidator(_json_text, json_schema_input_type=Any)]
Seconds = Annotated[int, Field(ge=1, le=_MAX_SECONDS)]
Take = Annotated[
    str, _shaped(r"last|median|mean|min|max|p[5-9][0-9]", "give last, median, mean, min, max, or p50 to p99"), ANY_CASE
]
ResultsFile = Annotated[
    Text,
    _shaped(
        r"(?![/$~])(?!(.*/)?\.\./).+\.(?i:json|jsonl|ndjson|csv|tsv)",
        "give the path of a .json, .jsonl or .csv file from SM_OUTPUT_DATA_DIR, such as results.json",
    ),
]
AxisValues = Annotated[tuple[Value, ...], BeforeValidator(listed, json_schema_input_type=tuple[Value, ...] | Value)]
BucketName = Annotated[Text, _shaped(_BUCKET, "give just the bucket's name, such as my-pools")]
Tags = Annotated[tuple[Name, ...], BeforeValidator(_tags, json_schema_input_type=tuple[Name, ...] | Name)]

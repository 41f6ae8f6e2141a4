"""The matrix file's JSON Schema. Run as a module, it prints what ``include/matrix.schema.json`` must hold."""

from __future__ import annotations

import json
from typing import Any

from pydantic import Field
from pydantic.json_schema import GenerateJsonSchema

from mlfleet.testjobs.matrix.fields import Defaults, MatrixEntry, MatrixSettings
from mlfleet.testjobs.matrix.model import MAX_TESTS

_VARIABLE = {"type": "string", "pattern": r"\$\{"}


class MatrixFile(MatrixSettings):
    """The tests that mlfleet's training_tests DAG runs. Times are in seconds."""

    defaults: Defaults = Defaults()
    tests: tuple[MatrixEntry, ...] = Field(min_length=1, max_length=MAX_TESTS)


class _AsPeopleWriteIt(GenerateJsonSchema):
    """Accept what the loader does: a variable for any value, a number for text, and a key with nothing after it."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def int_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [super().int_schema(schema), _VARIABLE]}

    def float_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [super().float_schema(schema), _VARIABLE]}

    def bool_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [super().bool_schema(schema), _VARIABLE]}

    def literal_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [super().literal_schema(schema), _VARIABLE]}

    def str_schema(self, schema: Any) -> dict[str, Any]:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def default_schema(self, schema: Any) -> dict[str, Any]:
        described = self.nullable_schema(schema)
        default = schema.get("default")
        return described | ({"default": default} if isinstance(default, int | float | str) and default != "" else {})

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        described = super().dict_schema(schema)
        if isinstance(values := described.get("additionalProperties"), dict) and "$ref" in values:
            described["additionalProperties"] = {"anyOf": [values, {"type": "null"}]}
        return described


def json_schema() -> dict[str, Any]:
    schema = MatrixFile.model_json_schema(schema_generator=_AsPeopleWriteIt)
    anchors = {"^x-": {"description": "Ignored: a place for YAML anchors."}, r"^\$schema$": {"type": "string"}}
    return {"$schema": _AsPeopleWriteIt.schema_dialect, **schema, "patternProperties": anchors}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))

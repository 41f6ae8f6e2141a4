"""Fit what a user wrote to a request's shape, as the installed botocore describes it."""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from botocore.model import ServiceModel

from mlfleet.core.aws.models import loader_with
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import flag
from mlfleet.core.inputs.config import unknown_keys

_INSTANCE_TYPE = re.compile(r"ml\.[a-z0-9-]+\.[a-z0-9-]+")
_S3_URI = re.compile(r"(s3|https)://[^/\s]+(/.*)?")
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,18}(\.0+)?")


@functools.cache
def _service() -> Any:
    return ServiceModel(loader_with().load_service_model("sagemaker", "service-2", api_version=None))


def fit_request(request: object, operation: str, path: str = "") -> tuple[dict[str, Any], list[str]]:
    """Return the request with each value in the API's type, and its problems. These never repeat a free value."""
    fitter = _Fitter()
    return fitter.fit(request, _service().operation_model(operation).input_shape, path), fitter.problems


def is_instance_type(text: object) -> bool:
    # Not checked against botocore's list, which trails the types that the service has.
    return isinstance(text, str) and _INSTANCE_TYPE.fullmatch(text) is not None


class _Fitter:
    def __init__(self) -> None:
        self.problems: list[str] = []

    def fit(self, value: Any, shape: Any, path: str) -> Any:
        try:
            if shape.type_name == "structure":
                return self._structure(_mapping(value), shape, path)
            if shape.type_name == "map":
                return self._map(_mapping(value), shape, path)
            return self._list(value, shape, path) if shape.type_name == "list" else _scalar(value, shape)
        except ValueError as problem:
            self.problems.append(f"{path}: {problem}")
            return None

    def _structure(self, value: Mapping[str, Any], shape: Any, path: str) -> dict[str, Any]:
        prefix = f"{path}." if path else ""
        fitted = {}
        for key, item in value.items():
            if key not in shape.members:
                self.problems.append(f"{path}: " * bool(path) + unknown_keys([key], shape.members))
            elif item is not None and (item != "" or (key in shape.required_members and key == "Value")):
                fitted[key] = self.fit(item, shape.members[key], prefix + key)
        missing = [key for key in shape.required_members if key not in fitted]
        self.problems += [f"{prefix}{key}: this is required; give it a value" for key in missing]
        return fitted

    def _map(self, value: Mapping[str, Any], shape: Any, path: str) -> dict[str, Any]:
        _check_range(len(value), shape, "hold {} entries")
        return {
            self.fit(key, shape.key, f"{path}: the key {str(key)[:100]!r}"): self.fit(
                item, shape.value, f"{path}.{key}"
            )
            for key, item in value.items()
            if item is not None
        }

    def _list(self, value: Any, shape: Any, path: str) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise ValueError("give a list")
        _check_range(len(value), shape, "hold {} entries")
        return [self.fit(item, shape.member, f"{path}[{number}]") for number, item in enumerate(value)]


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("write 'key: value' pairs here")
    return value


def _scalar(value: Any, shape: Any) -> Any:
    if not isinstance(value, str | int | float):
        raise ValueError("give a single value; put a list or a mapping in quotes as JSON")
    if shape.type_name == "string":
        return _text(str(value).lower() if isinstance(value, bool) else str(value), shape)
    if shape.type_name == "boolean":
        try:
            return flag("", value)
        except WrongRequest:
            raise ValueError("give true or false") from None
    if shape.type_name in ("integer", "long"):
        if not _WHOLE_NUMBER.fullmatch(text := str(value).strip()):
            raise ValueError("give a whole number")
        _check_range(number := int(text.partition(".")[0]), shape, "be {}")
        return number
    return value


def _text(text: str, shape: Any) -> str:
    _check_range(len(text), shape, "be {} characters long")
    if shape.name.endswith("InstanceType"):
        if not is_instance_type(text):
            raise ValueError(f"{text[:100]!r} is not an instance type; write it like ml.m5.large")
    elif shape.enum and text not in shape.enum:
        nearest = difflib.get_close_matches(text[:100], shape.enum, n=1)
        raise ValueError(f"did you mean {nearest[0]!r}?" if nearest else f"give one of {', '.join(shape.enum)}")
    elif shape.name == "S3Uri" and not _S3_URI.fullmatch(text):
        raise ValueError("SageMaker reads and writes only S3 here; write it like s3://bucket/prefix")
    elif shape.name.endswith("EnvironmentKey") and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError("use letters, digits and underscores, and do not start with a digit")
    return text


def _check_range(number: int, shape: Any, wording: str) -> None:
    least, most = shape.metadata.get("min", -math.inf), shape.metadata.get("max", math.inf)
    if not least <= number <= most:
        raise ValueError("must " + wording.format(f"at least {least}" if number < least else f"at most {most}"))

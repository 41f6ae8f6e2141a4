"""Turn what a user wrote into a model, or into an error that names the file, the field and the fix."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from mlfleet.core.airflow import settings
from mlfleet.core.errors import WrongRequest
from mlfleet.core.frozen import Frozen
from mlfleet.core.inputs import documents

ModelT = TypeVar("ModelT", bound=BaseModel)
Source = Mapping[str, Any] | str | os.PathLike[str]

DOCUMENT_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_PROBLEMS = 10


class UserModel(Frozen):
    """A part of a user's file. An empty optional value means the default; a mistyped key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        coerce_numbers_to_str=True,
        populate_by_name=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        known = {field.alias or name: field for name, field in cls.model_fields.items()}
        fields = cls.model_fields | known
        unknown = [key for key in data if key not in fields]
        if unknown and cls.model_config.get("extra") == "forbid":
            raise ValueError(unknown_keys(unknown[:_MAX_PROBLEMS], known))
        for key, value in data.items():
            if isinstance(value, bool) and key in fields and fields[key].annotation in _NUMBERS:
                raise ValueError(f"{key}: give a number, not {str(value).lower()}")
        return {key: value for key, value in data.items() if key not in fields or value not in (None, "")}


_NUMBERS = (int, float, int | None, float | None)


def unknown_keys(keys: Iterable[object], known: Iterable[str]) -> str:
    """Suggest the nearest key for each typo, and list the keys once for the rest."""
    by_lower = {name.lower(): name for name in known}
    problems, strange = [], []
    for key in (str(each)[:100] for each in keys):
        if nearest := difflib.get_close_matches(key.lower(), by_lower, n=1, cutoff=0.72):
            problems.append(f"unknown key {key!r}; did you mean {by_lower[nearest[0]]!r}?")
        else:
            strange.append(repr(key))
    if strange:
        plural = "s" * (len(strange) > 1)
        problems.append(f"unknown key{plural} {', '.join(strange)}; the keys are {', '.join(by_lower.values())}")
    return " ".join(problems)


def resolve(path: str | os.PathLike[str], include: Path | None = None) -> Path:
    """Return a file's path. A relative one starts from the include folder, or else from the folder above it."""
    given = Path(path).expanduser()
    folder = include or settings.include_folder()
    return next((base / given for base in (folder, folder.parent) if os.path.exists(base / given)), folder / given)


def walk(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Yield the files of some kinds under a folder, in order."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        # Skip symbolic links to a parent folder, and hidden names, such as Kubernetes' copies of a mounted folder.
        here = Path(parent).resolve()
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and not here.is_relative_to((here / name).resolve())
        )
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in suffixes)


def is_inline(text: str) -> bool:
    """Tell a document from the path of one."""
    return "\n" in text.strip() or text.lstrip("\ufeff \t\r\n").startswith("{")


def read(source: Source, argument: str) -> tuple[Mapping[str, Any], str]:
    """Return a mapping, a file's content or inline JSON or YAML as a mapping, with the name errors should use."""
    origin = argument
    if isinstance(source, Mapping):
        documents.check_limits(source, origin)
        document: Any = source
    elif isinstance(source, str) and source.lstrip().startswith("{'"):
        # This is how a template prints a mapping. As YAML, its None would be text and its backslashes would double.
        raise WrongRequest(f"{argument}: give JSON, not Python's text of a mapping; in a template, add '| tojson'")
    elif isinstance(source, str) and is_inline(source):
        document = documents.parse(source, origin)
    elif isinstance(source, str | os.PathLike) and (name := os.fspath(source).strip()) and "\0" not in name:
        path = resolve(name)
        document, origin = documents.read_file(path), str(path)
    else:
        raise WrongRequest(f"{argument}: give a mapping, or the path of a YAML or JSON file")
    if not isinstance(document, Mapping):
        found = "it is empty" if document is None else f"it holds a {type(document).__name__}"
        raise WrongRequest(f"{origin}: {found}; write 'key: value' pairs at the top level")
    return document, origin


def load(model: type[ModelT], source: Source, argument: str) -> ModelT:
    return validate(model, *read(source, argument))


def validate(model: type[ModelT], data: Any, origin: str) -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # The values are left out: they may be secrets.
        problems = [_describe(each["loc"], each["type"], each["msg"]) for each in error.errors()]
    except (re.error, OverflowError, RecursionError) as error:  # Pydantic lets these out of a validator.
        problems = [f"a value is malformed or too large: {error}"]
    raise refusal(problems, origin)


def refusal(problems: list[str], origin: str) -> WrongRequest:
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
    return WrongRequest("\n".join(f"{origin}: {problem}" for problem in problems))


def _describe(location: tuple[int | str, ...], kind: str, message: str) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if kind == "missing":
        message = "this is required; give it a value"
    elif kind in ("model_type", "dict_type"):
        message = "write 'key: value' pairs here"
    message = message.removeprefix("Value error, ").replace("Input should be", "must be")
    return f"{field}: {message}" if field else message

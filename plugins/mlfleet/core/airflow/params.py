"""A field of a DAG's trigger form."""

from __future__ import annotations

from typing import Any

from airflow.sdk import Param

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array"}


def param(default: Any, title: str, description: str, **schema: Any) -> Param:
    """Return a ``Param``. Its type is that of ``default``, or text. With no default it may be left empty.

    :param schema: more of its JSON Schema, such as ``type`` or ``minimum``. A list is one of texts.
    """
    kind = schema.pop("type", None) or _TYPES.get(type(default), "string")
    if kind == "array":
        schema.setdefault("items", {"type": "string"})
    # Under allOf, since the form would silently move a value to the nearest limit.
    if limits := {key: schema.pop(key) for key in ("minimum", "maximum") if key in schema}:
        schema["allOf"] = [limits]
    optional = ["null"] if default is None or default == [] else []
    kinds = [kind, *optional] if isinstance(kind, str) else [*kind, *optional]
    return Param(default, type=kinds if len(kinds) > 1 else kind, title=title, description=description, **schema)

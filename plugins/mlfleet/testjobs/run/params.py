"""Params that the trigger form draws in one way, and that a run's conf may also give in another."""

from __future__ import annotations

from typing import Any

from airflow.sdk import Param


def accepting(**schema: Any) -> dict[str, Any]:
    """Return a ``Param``'s keywords by which only this schema is checked. Its others then only draw the form."""
    # In this draft of JSON Schema, a validator ignores all that stands beside a $ref.
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "$ref": "#/definitions/accepted", "definitions": {"accepted": schema}}


def variables_param(title: str, about: str, **more: Any) -> Param:
    """The form sends text, since its editor of objects would turn 1.10 into 1.1."""
    return Param(
        None,
        type=["string", "null"],
        format="multiline",
        title=title,
        description=f'{about}, such as {{"tag": "1.10"}}.',
        **accepting(type=["string", "object", "null"]),
        **more,
    )

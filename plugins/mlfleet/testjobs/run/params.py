"""Params that the trigger form draws in one way, and that a run's conf may also give in another."""

from __future__ import annotations

from typing import Any

from airflow.sdk import Param

from mlfleet.core import sealing
from mlfleet.core.airflow import settings
from mlfleet.core.airflow.params import param


def accepting(**schema: Any) -> dict[str, Any]:
    """Return a ``Param``'s keywords by which only this schema is checked. Its others then only draw the form."""
    # In this draft of JSON Schema, a validator ignores all that stands beside a $ref.
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "$ref": "#/definitions/accepted", "definitions": {"accepted": schema}}


def variables_param(title: str, about: str) -> Param:
    """The form sends text, since its editor of objects would turn 1.10 into 1.1."""
    fernet_key = settings.fernet_key()
    key: dict[str, Any] = {sealing.KEY_IN_SCHEMA: sealing.public_key(fernet_key)} if fernet_key else {}
    accepted = accepting(type=["string", "object", "null"])
    return param(None, title, f'{about}, such as {{"tag": "1.10"}}.', format="multiline", **accepted, **key)

"""The file that says where to sweep: a list of places under each system's key. One that is left out is not swept."""

from __future__ import annotations

from typing import Any

from pydantic import Field, create_model

from mlfleet.core.errors import WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.inputs import config
from mlfleet.core.registry import systems
from mlfleet.core.registry.systems import Place, System

DEFAULT_FILE = "janitor.yaml"
_MAX_PLACES = 100

Places = list[tuple[System, Place]]


def load(source: config.Source) -> Places:
    sections = [(system, *system.places) for system in systems.declared() if system.places]
    fields: dict[str, Any] = {
        key: (list[model], Field(default_factory=list, max_length=_MAX_PLACES))  # type: ignore[valid-type]
        for _, key, model in sections
    }
    document, origin = config.read(source, "places")
    file = config.validate(create_model("Places", __base__=config.UserModel, **fields), document, origin)
    if not (places := [(system, place) for system, key, _ in sections for place in getattr(file, key)]):
        raise WrongRequest(f"{origin}: there is nothing to sweep; list a place under one of {', '.join(fields)}")
    return places


def dump(places: Places) -> dict[str, list[dict[str, Any]]]:
    """Return the places as JSON that ``load`` takes."""
    return dict(grouped((system.places[0], at.model_dump(mode="json")) for system, at in places if system.places))

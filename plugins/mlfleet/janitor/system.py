"""The janitor's file, and a probe for each place that it lists."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlfleet.core.registry.systems import Extra, LoadedFiles, Probe, System, UserFile
from mlfleet.janitor import places


def _places(path: Path) -> tuple[Any, str]:
    listed = places.load(path)
    return listed, f"Places to sweep: {len(listed)}"


def _probes(loaded: LoadedFiles) -> Iterator[Probe]:
    way_out = f"take it out of {places.DEFAULT_FILE}"
    for system, place in loaded.get(places.DEFAULT_FILE, ()):
        if place.optional:
            continue
        yield Probe(place.label, place.conn_id, place.check, ("fleet_janitor",), way_out=way_out, extra=system.extra)


SYSTEM = System(
    extra=Extra("janitor"),
    files=[UserFile(_places, name=places.DEFAULT_FILE, read_by="fleet_janitor")],
    probes=_probes,
)

"""What the page reads. A system's code is imported as it is read, so a site needs only its own extras."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from pydantic import ValidationError

from mlfleet.core.airflow import installation, variables
from mlfleet.core.clients.shared import import_aside
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.core.identity import Whose
from mlfleet.core.inputs import config
from mlfleet.core.registry import systems
from mlfleet.core.registry.systems import LiveJob, Panel, Place, System
from mlfleet.janitor import places
from mlfleet.janitor.report import REPORT_VARIABLE, SweepReport
from mlfleet.ui import records
from mlfleet.ui.cache import Feed


def feeds() -> list[Feed]:
    panels = [system.panel for system in systems.declared() if system.panel]
    return [
        *_of_places(panels),
        *(Feed(panel.package, panel.title, partial(_read, panel)) for panel in panels if not panel.per_place),
        Feed("janitor", "The janitor's report", _sweep),
        Feed("reports", "Test reports", partial(asyncio.to_thread, records.recent_reports)),
        Feed("names", "Task names", partial(asyncio.to_thread, records.mapped_names)),
    ]


def _of_places(panels: list[Panel]) -> list[Feed]:
    if not config.resolve(places.DEFAULT_FILE).exists():
        return []
    try:
        listed = places.load(places.DEFAULT_FILE)
    except FleetError as error:
        sections = ["jobs", *(panel.package for panel in panels if panel.per_place)]
        return [Feed(section, "The list of places", partial(failing_read, str(error))) for section in sections]
    found = []
    for system, place in listed:
        if system.job_kinds:
            found.append(Feed("jobs", place.label, partial(_jobs, system, place)))
        if system.panel and system.panel.per_place:
            found.append(Feed(system.panel.package, place.label, partial(_read, system.panel, place)))
    return found


async def failing_read(message: str) -> None:
    raise WrongRequest(message)


async def _read(panel: Panel, *place: Place) -> Any:
    return await (await import_aside(f"{panel.package}.panel")).read(*place)


async def _jobs(system: System, place: Place) -> list[LiveJob]:
    here = await installation.current()
    return [job for job in await system.live_jobs(place) if here.whose(job.owner_tags.owner) is not Whose.FOREIGN]


async def _sweep() -> SweepReport | None:
    stored = await variables.read(REPORT_VARIABLE)
    try:
        return SweepReport.model_validate_json(stored) if stored else None
    except ValidationError:
        raise WrongRequest(f"The Variable {REPORT_VARIABLE} is damaged; the next sweep replaces it") from None

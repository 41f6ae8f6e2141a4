"""The page as HTML. Everything here is pure."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import import_module, resources
from typing import Any

from jinja2 import ChoiceLoader, Environment, FunctionLoader, PackageLoader, StrictUndefined

from mlfleet.core.grouping import grouped
from mlfleet.core.registry import systems
from mlfleet.core.registry.systems import Panel
from mlfleet.core.text import duration
from mlfleet.ui import panels
from mlfleet.ui.cache import CachedRead
from mlfleet.ui.viewer import Viewer

JANITOR_DAG = "fleet_janitor"


def render(readings: Sequence[CachedRead], viewer: Viewer, now: datetime) -> str:
    by_section = grouped((reading.section, reading) for reading in readings)

    def is_shown(panel: Panel) -> bool:
        in_use = any(each.value or each.error or each.pending for each in by_section[panel.package])
        return (panel.per_place or in_use) and (panel.dag_id is None or viewer.sees_tasks(panel.dag_id))

    names, reports, janitor = (next(iter(by_section[name]), None) for name in ("names", "reports", "janitor"))
    shared = context(viewer, now, (names and names.value) or {})

    def draw(panel: Panel) -> Any:
        """Return the panel's template as a module, whose macros are ``tile`` and ``section``."""
        own = {"panel": import_module(f"{panel.package}.panel"), "readings": by_section[panel.package]}
        return environment().get_template(panel.package).make_module(shared | own | {"dag_id": panel.dag_id})

    shown = [system.panel for system in systems.declared() if system.panel and is_shown(system.panel)]
    template = environment().get_template("page.html")
    return template.render(
        shared,
        pending=any(reading.pending for reading in readings),
        wide_panels=[draw(panel) for panel in shown if panel.per_place],
        narrow_panels=[draw(panel) for panel in shown if not panel.per_place],
        job_readings=by_section["jobs"],
        jobs=panels.job_rows(by_section["jobs"], viewer),
        janitor=janitor,
        report_reading=reports,
        reports=[each for each in (reports and reports.value) or () if viewer.sees_results(each.owner.dag_id)],
    )


def context(viewer: Viewer, now: datetime, names: Mapping[Any, str]) -> dict[str, Any]:
    """Return what every template may use. ``ui`` holds the macros of ``parts.html``."""

    def since(moment: datetime | float, until: datetime = now) -> float:
        then = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
        return max((until - then).total_seconds(), 0)

    given = {"viewer": viewer, "now": now, "since": since, "names": names}
    return given | {"ui": environment().get_template("parts.html").make_module(given)}


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _panel_template(package: str) -> str:
    return resources.files(package).joinpath("panel.html").read_text("utf-8")


@functools.cache
def environment() -> Environment:
    made = Environment(
        loader=ChoiceLoader([PackageLoader("mlfleet.ui"), FunctionLoader(_panel_template)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    made.filters |= {
        "duration": functools.partial(duration, unknown="\N{EN DASH}"),
        "hours": "{:,.2f}".format,
        "number": "{:,}".format,
        "counted": _counted,
    }
    made.globals |= {"panels": panels, "JANITOR_DAG": JANITOR_DAG}
    return made

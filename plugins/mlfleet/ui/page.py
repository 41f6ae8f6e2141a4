"""The page as HTML. Everything here is pure."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlfleet.core.identity import Owner
from mlfleet.ui import panels
from mlfleet.ui.cache import Reading
from mlfleet.ui.viewer import Viewer, task_address

#: Nodes and agents belong to no task, so they are shown to those who may see the DAG that manages them.
SLURM_DAG = "slurm_sync"
JENKINS_DAG = "jenkins_autoscale"
JANITOR_DAG = "fleet_janitor"


def render(readings: Sequence[Reading], viewer: Viewer, now: datetime) -> str:
    by_kind: defaultdict[str, list[Reading]] = defaultdict(list)
    for reading in readings:
        by_kind[reading.kind].append(reading)

    def only(kind: str, dag_id: str | None = None) -> Reading | None:
        found = next(iter(by_kind[kind]), None)
        return found if found and (dag_id is None or viewer.sees_tasks(dag_id)) else None

    def in_use(reading: Reading | None) -> Reading | None:
        return reading if reading and (reading.value or reading.error or reading.pending) else None

    def since(moment: datetime | float) -> float:
        return max(
            (now - (moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC))).total_seconds(), 0
        )

    names, reports = only("names"), only("reports")
    return (
        _environment()
        .get_template("page.html")
        .render(
            viewer=viewer,
            since=since,
            pending=any(reading.pending for reading in readings),
            names=(names and names.value) or {},
            pool_readings=by_kind["pools"],
            pools=panels.pools(by_kind["pools"], viewer, now),
            job_readings=by_kind["training"] + by_kind["dsort"],
            jobs=panels.jobs(by_kind["training"], by_kind["dsort"], viewer, now),
            slurm=in_use(only("slurm", SLURM_DAG)),
            jenkins=in_use(only("jenkins", JENKINS_DAG)),
            janitor=only("janitor"),
            report_reading=reports,
            reports=[each for each in (reports and reports.value) or () if viewer.sees_results(each.owner.dag_id)],
        )
    )


def duration(seconds: float | None) -> str:
    """Return an age to the precision that a glance needs."""
    if seconds is None:
        return "\N{EN DASH}"
    minutes = int(seconds // 60)
    if minutes >= 48 * 60:
        return f"{minutes // 1440} d"
    if minutes >= 10 * 60:
        return f"{minutes // 60} h"
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min" if minutes else f"{int(seconds)} s"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _report_address(owner: Owner) -> str:
    return "report?" + urlencode(owner.model_dump(include={"dag_id", "run_id", "task_id"}))


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("mlfleet.ui"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "duration": duration,
        "hours": "{:,.2f}".format,
        "number": "{:,}".format,
        "counted": _counted,
        "task_address": task_address,
        "report_address": _report_address,
    }
    environment.globals |= {
        "panels": panels,
        "SLURM_DAG": SLURM_DAG,
        "JENKINS_DAG": JENKINS_DAG,
        "JANITOR_DAG": JANITOR_DAG,
    }
    return environment

"""The Tests view as HTML. Everything here is pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from mlfleet.ui import page
from mlfleet.ui.cache import CachedRead
from mlfleet.ui.suites import grid, trends
from mlfleet.ui.suites.reader import ABSENT, WORDS
from mlfleet.ui.viewer import Viewer

_CELL = '<a class="{}" href="{}&amp;night={}" title="{}: {}" tabindex="-1"></a>'
_EARLIEST = date(2000, 1, 1)


@dataclass(frozen=True)
class Address:
    """What the view shows. With no ``test`` it is the whole suite."""

    suite: str = ""
    #: The last night; by default, today.
    until: date | None = None
    test: str = ""
    night: date | None = None

    def but(self, **changes: Any) -> str:
        query = urlencode({name: value for name, value in asdict(replace(self, **changes)).items() if value})
        return f"tests?{query}"


def render(readings: Sequence[CachedRead], viewer: Viewer, now: datetime, address: Address) -> str:
    today = now.date()
    until = max(min(address.until or today, today), _EARLIEST)
    readings = [each for each in readings if not _is_hidden(each, viewer)]
    reading = next((each for each in readings if address.suite in ("", each.label)), None)
    address = replace(
        address, suite=reading.label if reading else address.suite, until=until if until < today else None
    )
    seen = grid.Grid(reading.value, viewer.sees_results, until) if reading and reading.value else None
    rows = seen.rows() if seen else []
    nights = [(night.isoformat(), f"{night:%a %d %b}") for night in seen.nights] if seen else []

    def cells(row: grid.Row) -> Markup:
        # Not in the template, which would take several times as long over the 15,000 cells of a large suite.
        start = Markup.escape(address.but(test=row.name, night=None))
        parts = (
            _CELL.format(code, start, night, said, WORDS[code]) if code != ABSENT else "<i></i>"
            for code, (night, said) in zip(row.codes, nights, strict=True)
        )
        return Markup("".join(parts))  # noqa: S704

    template = page.environment().get_template("tests.html")
    return template.render(
        page.context(viewer, now, names={}),
        address=address,
        today=today,
        until=until,
        days=lambda count: timedelta(days=count),
        readings=readings,
        reading=reading,
        overdue={
            each.label
            for each in readings
            if each.value
            and grid.is_overdue([run for run in each.value.runs if viewer.sees_results(run.report.dag_id)], now)
        },
        seen=seen,
        rows=rows,
        cells=cells,
        grid=grid,
        WORDS=WORDS,
        trends=trends.trends,
    )


def _is_hidden(reading: CachedRead, viewer: Viewer) -> bool:
    dag_ids = {run.report.dag_id for run in (*reading.value.runs, *reading.value.unrecorded)} if reading.value else ()
    return bool(dag_ids) and not any(map(viewer.sees_results, dag_ids))

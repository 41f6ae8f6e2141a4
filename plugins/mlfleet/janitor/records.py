"""What the janitor asks of Airflow, and keeps there."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from mlfleet.core.airflow import runtime, variables
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.janitor.plan import FirstSeen, Item, RunState
from mlfleet.janitor.report import REPORT_VARIABLE, SweepReport

_SIGHTINGS = TypeAdapter(dict[str, FirstSeen])


class RunReader:
    """Ask Airflow about items' runs. Items of one task, and tickets of one run, share the read of the states."""

    def __init__(self) -> None:
        self._states: dict[tuple[str, str, str | None, bool], RunState] = {}
        self._turn = asyncio.Lock()

    async def read(self, item: Item) -> RunState:
        """An empty answer means that the run is gone; no answer raises."""
        dag_id, run_id, task_id = item.owner.dag_id, item.owner.run_id, None if item.is_ticket else item.owner.task_id
        async with self._turn:
            if (key := (dag_id, run_id, task_id, item.serves_run)) not in self._states:
                states = await runtime.task_states(dag_id, run_id, [task_id] if task_id else [])
                active = (item.is_ticket or item.serves_run) and await runtime.run_is_active(dag_id, run_id)
                self._states[key] = RunState(states, active)
        run = self._states[key]
        return replace(run, holding=await runtime.holding(item.owner)) if run.tasks and item.work_name else run


async def load_sightings(janitor: Owner) -> dict[str, FirstSeen]:
    return await variables.load(_key(janitor), dict[str, FirstSeen], "every grace period starts over")


async def save_sightings(janitor: Owner, sightings: Mapping[str, FirstSeen]) -> None:
    about = f"When {janitor.dag_id}.{janitor.task_id} first saw each orphan. Deleting it restarts the grace periods."
    await variables.write(_key(janitor), _SIGHTINGS.dump_json(dict(sightings)).decode(), about)


async def save_report(report: SweepReport) -> None:
    """Replace the stored report, and carry over what that says was ended within a day."""
    with suppress(ValidationError):  # There is none yet, or it is damaged.
        report.carry_over(SweepReport.model_validate_json(await variables.read(REPORT_VARIABLE) or ""))
    await variables.write(REPORT_VARIABLE, report.model_dump_json(), "The janitor's latest report.")


def _key(janitor: Owner) -> str:
    # One for each janitor task: with other places to sweep, each would drop the other's sightings.
    return f"mlfleet_janitor_sightings_{fingerprint([janitor.dag_id, janitor.task_id, janitor.map_index], 8)}"

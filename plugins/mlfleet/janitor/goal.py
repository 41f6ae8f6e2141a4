"""One sweep: survey, stop the jobs, wait for them to end, free the tickets, report."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from mlfleet.core.airflow import installation
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TryAgain
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Notes, Step, Wait
from mlfleet.core.registry import systems
from mlfleet.core.text import log_table
from mlfleet.janitor import places, records, tickets
from mlfleet.janitor.plan import Case, FirstSeen, Item, Use, judge, not_ours, plan
from mlfleet.janitor.report import Outcome, SweepReport
from mlfleet.janitor.survey import Survey, attempt, describe

_PROBLEMS_QUOTED = 5
#: A lease is renewed this long before its end, which allows for two missed sweeps.
_RENEW_AHEAD = timedelta(minutes=15)


class Sweep(BaseModel):
    """How far a sweep has got. It travels in the notes: one that is lost is only begun again."""

    report: SweepReport
    cases: list[Case] = Field(default_factory=list)
    #: The tickets whose leases are to be renewed.
    renewals: list[Item] = Field(default_factory=list)
    advanced: bool = False
    finished: bool = False

    @property
    def pending(self) -> list[Case]:
        return [case for case in self.cases if case.outcome.pending]


Surveyed = tuple[Survey, dict[str, FirstSeen]]


class JanitorNotes(Notes):
    sweep: Sweep | None = None


class JanitorGoal(Goal[Surveyed | Sweep]):
    notes: JanitorNotes = Field(default_factory=JanitorNotes)
    places: dict[str, list[dict[str, Any]]]
    deployment: str
    grace: timedelta = timedelta(minutes=10)
    cap: int = 50
    dry_run: bool = False
    #: Only in a sweep that began before there was an identity, in an Airflow with no name.
    report_only: bool = False

    async def observe(self) -> Surveyed | Sweep:
        # A sweep that was planned without an identity may have taken another Airflow's work for ours.
        if (sweep := self.notes.sweep) and sweep.report.installation:
            return sweep
        survey = Survey(await installation.current())
        await survey.take(places.load(self.places))
        load = partial(records.load_sightings, self.terms.owner)
        return survey, await attempt(load, "read the grace periods", survey.problems) or {}

    def decide(self, snapshot: Surveyed | Sweep, now: datetime) -> Step:
        if not isinstance(snapshot, Sweep):
            return self._plan(*snapshot, now)
        # A survey that used up the time must not mean that nothing is ever stopped.
        if snapshot.pending and not (snapshot.advanced and self.terms.overdue(now)):
            return Act.calling("Ending what is abandoned", self._advance, snapshot)
        if not snapshot.finished:
            return Act.calling("Writing the report", self._finish, snapshot)
        report = snapshot.report
        if report.problems:
            quoted = "\n".join(report.problems[:_PROBLEMS_QUOTED])
            message = f"The sweep is incomplete. {report.summary}\n{quoted}"
            return Fail(FleetError(message, details=report.model_dump(mode="json")))
        return Done(report.summary, report.model_dump(mode="json"))

    @property
    def _hands_off(self) -> bool:
        return self.dry_run or self.report_only

    def _plan(self, survey: Survey, before: dict[str, FirstSeen], now: datetime) -> Step:
        items = [(item, survey.runs[item.key]) for item in survey.items.values()]
        cases, sightings = plan(items, before, now=now, grace=self.grace, cap=self.cap, unread=survey.unread)
        report = SweepReport(
            at=now,
            deployment=self.deployment,
            installation=survey.installation.id,
            by=self.terms.owner,
            dry_run=self._hands_off,
            report_only=self.report_only,
            checked=len(items),
            problems=survey.problems,
        )
        sweep = Sweep(report=report, cases=[*cases, *map(not_ours, survey.namesakes.values())])
        for item, run in () if self._hands_off else items:
            if item.is_ticket and item.due_at and item.due_at < now + _RENEW_AHEAD and run and run.works_on(item):
                sweep.renewals.append(item)
        for case in sweep.pending if self._hands_off else ():
            case.outcome = Outcome.WOULD_END
        changed = None if self.dry_run or sightings == before else sightings
        return Act.calling("Planning the sweep", self._begin, sweep, changed)

    async def _begin(self, sweep: Sweep, sightings: dict[str, FirstSeen] | None) -> None:
        for ticket in sweep.renewals:
            await attempt(partial(tickets.renew, ticket), f"renew ticket {ticket.name}", sweep.report.problems)
        if sightings is not None:
            save = partial(records.save_sightings, self.terms.owner, sightings)
            await attempt(save, "store the grace periods", sweep.report.problems)
        self.notes.sweep = sweep

    async def _advance(self, sweep: Sweep) -> Wait | None:
        sweep = sweep.model_copy(update={"advanced": True}, deep=True)
        await asyncio.gather(*(_try(case, _end_job, sweep) for case in sweep.pending if not case.item.is_ticket))
        await asyncio.gather(*(_try(case, _free_ticket, sweep) for case in sweep.pending if case.item.is_ticket))
        self.notes.sweep = sweep
        return Wait("Waiting for the abandoned work to end") if sweep.pending else None

    async def _finish(self, sweep: Sweep) -> None:
        sweep = sweep.model_copy(update={"finished": True}, deep=True)
        report = sweep.report
        for case in sweep.pending:
            _fail(case, case.trouble or "it had not ended by the sweep's deadline", report)
        for place in tickets.buckets(places.load(self.places)):
            passes = partial(tickets.run_passes, place, dry_run=self._hands_off)
            expire = partial(tickets.expire, place, report)
            report.upkeep += await attempt(passes, f"run the granting passes in {place.label}", report.problems) or []
            await attempt(expire, f"expire finished tickets in {place.label}", report.problems)
        report.findings = [case.finding for case in sorted(sweep.cases, key=lambda it: list(Outcome).index(it.outcome))]
        _log(report)
        if not self.dry_run:  # The page shows the stored report as the latest sweep.
            await attempt(partial(records.save_report, report), "store the report", report.problems)
        self.notes.sweep = sweep


def _log(report: SweepReport) -> None:
    rows = [(each.outcome.replace("_", " "), each.label, each.where, each.reason) for each in report.findings]
    log_table("The sweep would do this" if report.dry_run else "Not in use", ("outcome", "what", "where", "why"), rows)
    for line in report.upkeep:
        task_log.info("%s", line)
    if report.expired:
        task_log.info("%s %d old records of tickets", "Would delete" if report.dry_run else "Deleted", report.expired)


async def _try(case: Case, step: Callable[[Case, Sweep], Any], sweep: Sweep) -> None:
    try:
        await step(case, sweep)
    except TryAgain as error:
        case.trouble = str(error)
    except Exception as error:
        _fail(case, describe(error), sweep.report)
    else:
        case.trouble = ""


async def _end_job(case: Case, sweep: Sweep) -> None:
    job = case.item
    assert job.job
    if case.outcome is Outcome.DUE:
        if not await _is_live(job):
            if case.trouble:  # Our stop may have taken effect, and lost its reply.
                case.outcome = Outcome.ENDED
            else:
                case.outcome, case.reason = Outcome.SPARED, "it had ended already"
            return
        if not await _has_cause(case, job, utcnow()):
            return
        if not case.trouble:
            task_log.warning("Stopping %s in %s: %s", job.name, job.where, case.reason)
        await systems.job_kind(job.job).stop(job.job)
        case.outcome = Outcome.STOPPING
    if not await _is_live(job):
        case.outcome = Outcome.ENDED


async def _is_live(job: Item) -> bool:
    """Say whether a job still runs, or is stopping, under the same owner."""
    assert job.job
    found = await systems.job_kind(job.job).read(job.job)
    return found is not None and found.owner_tags.owner == job.owner


async def _free_ticket(case: Case, sweep: Sweep) -> None:
    if any(other.item.key == case.item.carries for other in sweep.pending):
        return
    if await tickets.free(case.item, partial(_has_cause, case)):
        task_log.warning("Freed ticket %s in %s: %s", case.item.name, case.item.where, case.reason)
        case.outcome = Outcome.ENDED
    elif case.outcome is not Outcome.SPARED:
        case.outcome, case.reason = Outcome.HELD, f"{case.reason}, but it is in use"


async def _has_cause(case: Case, item: Item, now: datetime) -> bool:
    """Ask Airflow once more, at the last moment: the task may have been cleared since the survey."""
    standing, reason = judge(item, await records.RunReader().read(item), now)
    # A lease that was renewed meanwhile leaves an orphan whose grace period has not been served.
    renewed = case.item.due_at not in (None, item.due_at)
    if standing is Use.IN_USE or (standing is Use.ORPHANED and renewed):
        case.outcome, case.reason = Outcome.SPARED, reason if standing is Use.IN_USE else "its lease was renewed"
    return case.outcome is not Outcome.SPARED


def _fail(case: Case, why: str, report: SweepReport) -> None:
    case.outcome, case.reason = Outcome.FAILED, f"{case.reason}; {why}"
    report.problems.append(f"Could not end {case.item.name} in {case.item.where}: {why}")

"""Tell people and monitors how a run went: a message to each owner through Apprise, and metrics."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from airflow.sdk import Context, conf

from mlfleet.core.airflow import metrics, runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, WorkFailed, WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.steps import Done
from mlfleet.testjobs import s3
from mlfleet.testjobs.cause.model import Cause
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.model import RunSettings, Verdict
from mlfleet.testjobs.publish import news
from mlfleet.testjobs.run.quick import QuickOperator
from mlfleet.testjobs.run.results import PLAN, REPORT, RESULT_KEY, SETTINGS_KEY, sibling

#: Takes an owner, what one of their destinations has been told, and the room in one message. Returns the message for
#: that destination, if there is news, and what it will then have been told.
_Tidings = Callable[[str, news.Told, int], tuple[news.Message | None, news.Told]]


class NotifyOperator(QuickOperator):
    """Tell each owner what has changed since they were last told, and emit the run's verdicts as metrics.

    Make it a teardown downstream of the report, so that its failure does not fail the run. Only a run that feeds the
    baselines says anything.

    :param bisect_dag_id: the DAG that is started, if the matrix has ``bisect``, once for each pair of images between
        which tests have newly fallen.
    """

    reason = "Looking for changes to tell the owners of"

    def __init__(self, *, bisect_dag_id: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bisect_dag_id = bisect_dag_id

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        plan, report = sibling(terms.owner, PLAN), sibling(terms.owner, REPORT)
        result, planned = await runtime.published(report, RESULT_KEY), await runtime.published(plan, SETTINGS_KEY)
        if not result or not (settings := RunSettings.model_validate(planned)).record:
            return Done("This run does not feed the baselines, so nobody is told", {"told": []})
        tests = [news.Judged.model_validate(test) for test in result["tests"]]
        _emit_metrics(tests, dag_id=report.dag_id, artifacts=settings.artifacts)
        by_owner, link = grouped((test.owner, test) for test in tests), _link(report, result)

        def tidings(owner: str, before: news.Told, room: int) -> tuple[news.Message | None, news.Told]:
            changes, after = news.compare(before, by_owner[owner], settings.started_at, settings.matrix)
            run = f"{report.dag_id} {report.run_id}"
            return news.compose(owner, changes, run, link, room) if changes else None, after

        try:
            return await _tell_owners(aws, plan, settings.artifacts, by_owner, tidings)
        finally:
            if self.bisect_dag_id and settings.bisects:
                await _start_searches(self.bisect_dag_id, tests, settings)


class NotifyCulpritOperator(QuickOperator):
    """Tell the owners of the tests that fell between two images what a search among those images found."""

    reason = "Telling the owners what the search found"

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        plan, report = sibling(terms.owner, PLAN), sibling(terms.owner, REPORT)
        result = await runtime.published(report, RESULT_KEY) or {}
        artifacts, fall = await runtime.published(plan, "artifacts"), result.get("fall")
        culprit = await History(aws, artifacts).culprit(fall) if fall else None
        if not culprit or culprit.run_id != report.run_id:
            return Done("This run has no news about a regression, so nobody is told", {"told": []})
        by_owner, link = grouped((owner, test) for test, owner in result["fallen"].items()), _link(report, result)
        said = fingerprint([fall, culprit.found.answer, culprit.found.image])

        def tidings(owner: str, before: news.Told, room: int) -> tuple[news.Message | None, news.Told]:
            if said in before.culprits:
                return None, before
            return news.compose_culprit(owner, by_owner[owner], culprit, link, room), news.Told(culprits=[said])

        # In a folder of its own, since a suite's run may be writing an owner's usual file just now.
        return await _tell_owners(aws, plan, s3.join(artifacts, "told", said), by_owner, tidings)


async def _tell_owners(aws: Aws, plan: Owner, folder: str, owners: Collection[str], tidings: _Tidings) -> Done:
    told, problems, may_pass = [], [], False
    for owner, entry in (await runtime.published(plan, "owners") or {}).items():
        try:
            if owner in owners and entry.get("notify") and await _tell(aws, folder, owner, entry["notify"], tidings):
                told.append(owner)
        except (WorkFailed, WrongRequest) as error:
            problems.append(f"{owner}: {error}")
            may_pass |= isinstance(error, WorkFailed)
    if problems:
        # Retries would not mend a missing or wrong connection, and the run would stay open for them.
        later = "a retry or the next run" if may_pass else "once this is mended, the next run"
        message = f"Not every owner was told; {later} will tell them. {'; '.join(problems)}"
        raise FleetError(message, retryable=may_pass)
    return Done(f"Told {', '.join(told)}" if told else "No owner has anything new to hear", {"told": told})


async def _start_searches(dag_id: str, tests: Sequence[news.Judged], settings: RunSettings) -> None:
    """Search with the cheapest of the tests that fell together. The run's id makes a second start do nothing."""
    fresh = (test for test in tests if test.cause == Cause.IMAGE and test.fall and not (test.since or test.quarantine))
    for fall, fallen in grouped((test.fall, test) for test in fresh).items():
        cheapest = min(fallen, key=lambda test: test.instance_hours or 0)
        asked = {"test": cheapest.name} | ({"matrix": settings.matrix} if settings.matrix else {})
        run_id = f"bisect__{fingerprint([settings.artifacts, fall])}"
        if await runtime.start_run(dag_id, run_id, asked):
            task_log.info(
                "Started the run %s of %s, to find the build that %s fell with", run_id, dag_id, cheapest.name
            )


def _emit_metrics(tests: Sequence[news.Judged], *, dag_id: str, artifacts: str) -> None:
    tags = {"dag_id": dag_id, "suite": artifacts.rstrip("/").rpartition("/")[2]}
    counts = Counter(test.verdict for test in tests)
    for verdict in Verdict:  # In the name, because plain StatsD has no tags.
        metrics.gauge(f"tests.{verdict.replace(' ', '_')}", counts[verdict], **tags)
    if counts[Verdict.STOPPED] < len(tests):
        metrics.gauge("tests.last_run_time", utcnow().timestamp(), **tags)


def report_page(report: Owner) -> str:
    """Return where Airflow shows a task's report, to those who log in. With no ``[api] base_url`` it is only a path."""
    base = str(conf.get("api", "base_url", fallback="") or "").rstrip("/")
    return f"{base}/mlfleet/{report.report_page}"


def _link(report: Owner, result: Mapping[str, Any]) -> str:
    return page if (page := report_page(report)).startswith("http") else str(result["html_uri"])


async def _tell(aws: Aws, folder: str, owner: str, conn_id: str, tidings: _Tidings) -> bool:
    """Bring each of a connection's destinations up to date by itself, so that one outage repeats nothing elsewhere."""
    sent, refused, seen = False, [], Counter[str]()
    for destination in await destinations(conn_id):
        # With its secrets starred out, and without the options that Apprise's releases add to it.
        address = destination.url(privacy=True).partition("?")[0]
        seen[address] += 1
        uri = s3.join(folder, "told", f"{fingerprint([owner, conn_id, address, seen[address]])}.json")
        before = await s3.load(aws, uri, news.Told(), "delete it to start afresh")
        message, after = tidings(owner, before, destination.body_maxlen)
        if message:
            if not await asyncio.to_thread(_send, destination, message):
                refused.append(str(destination.service_name))
                continue
            sent = True
            task_log.info("Sent by %s through %s: %s", destination.service_name, conn_id, message.title)
        if after != before:
            # Retried here: starting the pass over would send the message again.
            await patiently(partial(s3.put, aws, uri, after.model_dump_json().encode(), "application/json"), 300)
    if refused:
        raise WorkFailed(f"{', '.join(refused)} of the connection {conn_id!r} did not take the message")
    return sent


async def destinations(conn_id: str) -> list[Any]:
    from airflow.providers.apprise.hooks.apprise import AppriseHook
    from apprise import Apprise

    connection, found = await runtime.connection(conn_id), Apprise()
    # The hook's own ``notify`` does not say whether anything arrived.
    with suppress(KeyError, TypeError, ValueError):
        AppriseHook(conn_id).set_config_from_conn(connection, found)
    if not len(found):
        raise WrongRequest(
            f"The connection {conn_id!r} holds no address that Apprise knows; set its extra like "
            '{"config": {"path": "slack://TOKEN/#channel"}}'
        )
    return list(found)


def _send(destination: Any, message: news.Message) -> bool:
    from apprise import Apprise, NotifyFormat

    sender = Apprise(destination)
    return bool(sender.notify(message.body, message.title, message.severity, body_format=NotifyFormat.TEXT))

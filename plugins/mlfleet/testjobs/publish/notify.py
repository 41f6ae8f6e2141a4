"""Tell people and monitors how a run went: a message to each owner through Apprise, and metrics."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from airflow.sdk import Context, conf

from mlfleet.core.airflow import metrics, runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, WorkFailed, WrongRequest
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.steps import Done
from mlfleet.testjobs import s3
from mlfleet.testjobs.model import RunSettings, Verdict
from mlfleet.testjobs.publish import news
from mlfleet.testjobs.run.quick import QuickOperator
from mlfleet.testjobs.run.results import PLAN, REPORT, RESULT_KEY, SETTINGS_KEY, sibling


@dataclass(frozen=True)
class _Run:
    report: Owner
    triggered_at: datetime
    artifacts: str
    matrix: str
    link: str


class NotifyOperator(QuickOperator):
    """Tell each owner what has changed since they were last told, and emit the run's verdicts as metrics.

    Make it a teardown downstream of the report, so that its failure does not fail the run. Only a run that feeds the
    baselines says anything.
    """

    reason = "Looking for changes to tell the owners of"

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        plan, report = sibling(terms.owner, PLAN), sibling(terms.owner, REPORT)
        result, planned = await runtime.published(report, RESULT_KEY), await runtime.published(plan, SETTINGS_KEY)
        if not result or not (settings := RunSettings.model_validate(planned)).record:
            return Done("This run does not feed the baselines, so nobody is told", {"told": []})
        tests = [news.Judged.model_validate(test) for test in result["tests"]]
        _emit_metrics(tests, dag_id=report.dag_id, artifacts=settings.artifacts)
        run = _Run(
            report, settings.started_at, settings.artifacts, settings.matrix, _link(report) or result["html_uri"]
        )
        told, problems, may_pass = [], [], False
        for owner, entry in (await runtime.published(plan, "owners") or {}).items():
            own = [test for test in tests if test.owner == owner]
            try:
                if own and entry.get("notify") and await _tell(aws, run, owner, own, entry["notify"]):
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


def _emit_metrics(tests: Sequence[news.Judged], *, dag_id: str, artifacts: str) -> None:
    tags = {"dag_id": dag_id, "suite": artifacts.rstrip("/").rpartition("/")[2]}
    counts = Counter(test.verdict for test in tests)
    for verdict in Verdict:  # In the name, because plain StatsD has no tags.
        metrics.gauge(f"tests.{verdict.replace(' ', '_')}", counts[verdict], **tags)
    if counts[Verdict.STOPPED] < len(tests):
        metrics.gauge("tests.last_run_time", utcnow().timestamp(), **tags)


def _link(report: Owner) -> str | None:
    base = str(conf.get("api", "base_url", fallback="") or "").rstrip("/")
    query = urlencode(report.model_dump(include={"dag_id", "run_id", "task_id"}))
    return f"{base}/mlfleet/report?{query}" if base.startswith("http") else None


async def _tell(aws: Aws, run: _Run, owner: str, tests: Sequence[news.Judged], conn_id: str) -> bool:
    """Bring each of a connection's destinations up to date by itself, so that one outage repeats nothing elsewhere."""
    sent, refused, seen = False, [], Counter[str]()
    for destination in await destinations(conn_id):
        # With its secrets starred out, and without the options that Apprise's releases add to it.
        address = destination.url(privacy=True).partition("?")[0]
        seen[address] += 1
        uri = s3.join(run.artifacts, "told", f"{fingerprint([owner, conn_id, address, seen[address]])}.json")
        before = await _read_told(aws, uri)
        changes, after = news.compare(before, tests, run.triggered_at, run.matrix)
        if changes:
            message = news.compose(
                owner, changes, f"{run.report.dag_id} {run.report.run_id}", run.link, destination.body_maxlen
            )
            if not await asyncio.to_thread(_send, destination, message):
                refused.append(str(destination.service_name))
                continue
            sent = True
            task_log.info("Sent by %s through %s: %s", destination.service_name, conn_id, message.title)
        if after != before:
            await _write_told(aws, uri, after)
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


async def _read_told(aws: Aws, uri: str) -> news.Told:
    stored = await aws.call("s3", "GetObject", s3.address(uri), excused="NoSuchKey")
    try:
        return news.Told.model_validate_json(stored["Body"]) if stored else news.Told()
    except ValueError:
        raise WrongRequest(f"{uri} is damaged or from a newer mlfleet; delete it to start afresh") from None


async def _write_told(aws: Aws, uri: str, told: news.Told) -> None:
    # Retried here: starting the pass over would send the message again.
    await patiently(lambda: s3.put(aws, uri, told.model_dump_json().encode(), "application/json"), 300)

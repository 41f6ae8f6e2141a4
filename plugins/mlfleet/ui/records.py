"""What the page reads from Airflow's own database. Only the API server runs this."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from airflow.models import DagRun, TaskInstance
from airflow.models.renderedtifields import RenderedTaskInstanceFields
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from pydantic import BaseModel, ValidationError
from sqlalchemy import and_, select
from sqlalchemy.orm import aliased

from mlfleet.core.airflow import installation, settings
from mlfleet.core.airflow.settings import PLAIN_COPY
from mlfleet.core.aws.account import Aws
from mlfleet.core.identity import Owner

_RECENT_REPORTS = 30
_MAX_NAMES = 20_000
#: Where Airflow keeps a ``ReportLink``. Keys are indexed and operators are not, so this spares a scan of every task.
_LINK_KEY = "_link_ReportLink"
_RESULT_KEYS = ("return_value", f"{PLAIN_COPY}return_value")
_OPERATORS = ("ReportOperator", "AnswerOperator")

TaskKey = tuple[str, str, str, int]


class ReportedVerdict(BaseModel):
    verdict: str
    fails_the_run: bool


class RunReport(BaseModel):
    """What a ``ReportOperator`` published."""

    owner: Owner
    at: datetime
    html_uri: str
    passed: bool
    summary: str
    tests: list[ReportedVerdict]
    matrix: str = ""


def is_the_runs_own(html_uri: str, run: Owner) -> bool:
    """Users can edit an XCom or a record, so an address is believed only if it has the digest of this very run."""
    keys = (run.but(installation=each).run_key for each in ("", *installation.stored().ids))
    return html_uri.endswith(tuple(f"-{key}/report.html" for key in keys)) and ".." not in html_uri.split("/")


def recent_reports() -> list[RunReport]:
    with create_session(scoped=False) as session:
        rows = session.execute(_reports().order_by(XComModel.timestamp.desc()).limit(_RECENT_REPORTS)).all()
    return list({report.owner: report for row in rows if (report := _report(row))}.values())


def find_report(dag_id: str, run_id: str, task_id: str) -> tuple[RunReport, Aws] | None:
    """Return a task's report, and the account that it was written to."""
    ids = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": -1}
    with create_session(scoped=False) as session:
        rows = session.execute(_reports().where(*(getattr(XComModel, name) == ids[name] for name in ids))).all()
        fields = session.scalar(select(RenderedTaskInstanceFields.rendered_fields).filter_by(**ids)) or {}
    if (report := next(filter(None, map(_report, rows)), None)) is None:
        return None
    account = {"conn_id": fields["aws_conn_id"]} if "aws_conn_id" in fields else {}
    return report, Aws(**account, region_name=fields.get("region_name"))


def mapped_names() -> dict[TaskKey, str]:
    """Return the names that ``map_index_template`` has given to the tasks of running runs."""
    task = TaskInstance
    query = (
        select(task.dag_id, task.run_id, task.task_id, task.map_index, task._rendered_map_index)
        .join(DagRun, and_(DagRun.dag_id == task.dag_id, DagRun.run_id == task.run_id))
        .where(DagRun.state == "running", task._rendered_map_index.is_not(None))
        .limit(_MAX_NAMES)
    )
    with create_session(scoped=False) as session:
        return {
            (dag_id, run_id, task_id, index): str(name)
            for dag_id, run_id, task_id, index, name in session.execute(query)
        }


def _reports() -> Any:
    ids = ("dag_id", "run_id", "task_id", "map_index")
    link = aliased(XComModel)
    return (
        select(XComModel.dag_id, XComModel.run_id, XComModel.task_id, XComModel.timestamp, XComModel.value)
        .join(TaskInstance, and_(*(getattr(TaskInstance, name) == getattr(XComModel, name) for name in ids)))
        .join(link, and_(*(getattr(link, name) == getattr(XComModel, name) for name in ids)))
        .where(link.key == _LINK_KEY, XComModel.key.in_(_RESULT_KEYS), TaskInstance.operator.in_(_OPERATORS))
    )


def _report(row: Any) -> RunReport | None:
    owner = Owner(deployment=settings.deployment(), dag_id=row.dag_id, run_id=row.run_id, task_id=row.task_id)
    try:
        return RunReport.model_validate({**row.value, "owner": owner, "at": row.timestamp})
    except (TypeError, ValidationError):
        return None  # Another library's operator of the same name, or a reference into an XCom backend.

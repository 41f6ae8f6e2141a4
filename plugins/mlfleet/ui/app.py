"""The page's routes. Airflow leaves a plugin's routes open, so the login is required on the app as a whole."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import Annotated
from urllib.parse import urlencode, urlsplit

from airflow.api_fastapi.auth.managers.models.resource_details import AccessView, DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag, requires_access_view
from airflow.sdk import conf
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from mlfleet.core.airflow import installation
from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError
from mlfleet.core.identity import Owner, Whose
from mlfleet.testjobs import s3
from mlfleet.ui import feeds, page, records
from mlfleet.ui.cache import Cache
from mlfleet.ui.plugin import PREFIX
from mlfleet.ui.suites import reader, view
from mlfleet.ui.viewer import Viewer

_STATIC = {"fleet.css": "text/css", "tests.css": "text/css", "fleet.js": "text/javascript"}
_MAX_REPORT_BYTES = 50 << 20
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-src 'self'; frame-ancestors 'self'; base-uri 'none'; form-action 'none'"
)
# Whoever can write to the bucket can write the report, so it gets no script and none of Airflow's origin.
_REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'"


def create_app(readings: Cache | None = None, suites: Cache | None = None) -> FastAPI:
    store = readings or Cache(feeds.feeds)
    # Apart, so that neither view makes the API server read what only the other shows.
    histories = cache(lambda: suites or Cache(reader.feeds))
    app = FastAPI(openapi_url=None, dependencies=[Depends(requires_access_view(AccessView.PLUGINS))])
    app.exception_handler(HTTPException)(_refuse)

    @app.get("/")
    def fleet(viewer: Annotated[Viewer, Depends(_viewer)]) -> Response:
        return _html(page.render(store.readings(), viewer, utcnow()), _PAGE_POLICY)

    @app.get("/tests")
    def tests(viewer: Annotated[Viewer, Depends(_viewer)], address: Annotated[view.Address, Depends()]) -> Response:
        return _html(view.render(histories().readings(), viewer, utcnow(), address), _PAGE_POLICY)

    @app.get("/report", dependencies=[Depends(requires_access_dag("GET", DagAccessEntity.XCOM))])
    def report(dag_id: str, run_id: str, task_id: str) -> Response:
        run: Owner | None
        if found := records.find_report(dag_id, run_id, task_id):
            run, uri, aws = found[0].owner, found[0].html_uri, found[1]
        else:
            (run, uri), aws = _recorded_report(histories(), dag_id, run_id), Aws()
        if not (run and records.is_the_runs_own(uri, run)):
            return _text(404, "This task has published no report of its run.")
        try:
            return store.run(_fetch(aws, uri))
        except (FleetError, TimeoutError) as error:
            return _text(502, f"Cannot read {uri}: {str(error) or 'no answer'}")

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        if name not in _STATIC:
            return _text(404, "There is no such file.")
        content = resources.files(__package__).joinpath("static", name).read_bytes()
        return Response(content, media_type=_STATIC[name], headers=_HEADERS)

    return app


def _viewer(request: Request, user: GetUserDep, all_of: Annotated[list[str], Query(alias="all")] = []) -> Viewer:  # noqa: B006
    @cache
    def allowed(dag_id: str, entity: DagAccessEntity) -> bool:
        try:
            requires_access_dag("GET", entity, dag_id)(request, user)
        except HTTPException:
            return False
        return True

    return Viewer(
        installation=installation.stored(),
        sees_tasks=lambda dag_id: allowed(dag_id, DagAccessEntity.TASK_INSTANCE),
        sees_results=lambda dag_id: allowed(dag_id, DagAccessEntity.XCOM),
        unfolded=frozenset(all_of),
    )


def _recorded_report(histories: Cache, dag_id: str, run_id: str) -> tuple[Owner | None, str]:
    """Find a run's report in the history, which outlives the run in Airflow."""
    here = installation.stored()
    for reading in histories.readings(settled=True):
        for run in (*reading.value.runs, *reading.value.unrecorded) if reading.value else ():
            wrote = run.report
            if (wrote.dag_id, wrote.run_id) == (dag_id, run_id) and here.whose(wrote) is not Whose.FOREIGN:
                return wrote, run.report_uri or ""
    return None, ""


async def _refuse(request: Request, error: HTTPException) -> Response:
    """Send a person who is logged out to the login page and back, and tell one who lacks a right so in words."""
    if "text/html" not in request.headers.get("Accept", ""):
        return await http_exception_handler(request, error)
    # Airflow answers 403 to a login that was signed with another key, and to a lack of rights.
    if error.status_code != 401 and error.detail != "Invalid JWT token":
        return _text(error.status_code, f"Airflow does not let your user see this: {error.detail}")
    if request.headers.get("Sec-Fetch-Dest") == "iframe":
        return _text(401, "You are logged out. Reload the page to log in.")
    base = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
    back = f"{base}/{PREFIX}/{request.url.path.rpartition(f'/{PREFIX}/')[2]}?{request.url.query}".rstrip("?")
    return RedirectResponse(f"{base}/api/v2/auth/login?{urlencode({'next': back})}", headers=_HEADERS)


async def _fetch(aws: Aws, uri: str) -> Response:
    if (size := await s3.size(aws, uri)) is None:
        return _text(404, f"The report is no longer at {uri}.")
    if size > _MAX_REPORT_BYTES:
        return _text(502, f"The report is over {_MAX_REPORT_BYTES >> 20} MiB; download it from {uri}.")
    return _html(await s3.get(aws, uri), _REPORT_POLICY)


def _html(content: str | bytes, policy: str) -> Response:
    # Outside text can hold half of a surrogate pair.
    body = content.encode(errors="replace") if isinstance(content, str) else content
    return HTMLResponse(body, headers=_HEADERS | {"Content-Security-Policy": policy})


def _text(status: int, message: str) -> Response:
    return PlainTextResponse(message, status, _HEADERS)

"""The plugin. Every Airflow process imports this, so the page is loaded only when it is first asked for."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.listeners import hookimpl
from airflow.sdk.plugins_manager import AirflowPlugin

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

PREFIX = "mlfleet"


class LazyApp:
    """Stands in for the page's app, whose imports a task process must not pay for."""

    def __init__(self) -> None:
        self._app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            from mlfleet.core.clients.shared import import_aside

            module = await import_aside("mlfleet.ui.app")
            self._app = self._app or module.create_app()
        await self._app(scope, receive, send)


class SchedulerStart:
    """A listener, because that is how a plugin learns that a scheduler is starting."""

    @hookimpl
    def on_starting(self, component: object) -> None:
        # The component is a job that does not know its type yet.
        if "airflow.jobs.scheduler_job_runner" in sys.modules:
            from mlfleet.core.airflow import internals, settings
            from mlfleet.core.registry import systems

            if internals.executor_name() == "LocalExecutor":
                systems.preload()
                if settings.guards_resumes():
                    internals.guard_resumes()


def _icon(colour: str, fill: str) -> str:
    racks = "".join(f'<rect x="3" y="{y}" width="18" height="7" rx="2"/><path d="M7 {y + 3.5}h.01"/>' for y in (3, 14))
    look = f'viewBox="0 0 24 24" fill="{fill}" stroke="{colour}" stroke-width="2" stroke-linecap="round"'
    return "data:image/svg+xml," + quote(f'<svg xmlns="http://www.w3.org/2000/svg" {look}>{racks}</svg>')


class FleetPlugin(AirflowPlugin):
    name = "mlfleet"
    listeners: list[Any] = [SchedulerStart()]  # noqa: RUF012
    fastapi_apps: list[Any] = [{"app": LazyApp(), "url_prefix": f"/{PREFIX}", "name": "Fleet"}]  # noqa: RUF012
    external_views: list[Any] = [  # noqa: RUF012
        {
            "name": "Fleet",
            # Relative, so that it also holds where Airflow is served under a path.
            "href": f"{PREFIX}/",
            "destination": "nav",
            "url_route": "fleet",
            "nav_top_level": True,
            # Filled, to stay visible on the dark patch that marks the open page.
            "icon": _icon("#3a5274", "#eef3fa"),
            "icon_dark_mode": _icon("#dde5f2", "none"),
        }
    ]

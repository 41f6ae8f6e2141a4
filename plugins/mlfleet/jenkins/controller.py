"""All calls to a Jenkins controller."""

from __future__ import annotations

import html
import json
import re
import ssl
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import httpx
from airflow.sdk import Connection
from defusedxml import ElementTree

from mlfleet.core.clients.http import HttpService, json_object
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.inputs.arguments import flag
from mlfleet.jenkins import labels
from mlfleet.jenkins.model import Node, QueueItem
from mlfleet.jenkins.pools import Pool

QUEUE_TREE = (
    "items[id,why,blocked,buildable,pending,inQueueSince,buildableStartMilliseconds,task[name,url,labelExpression]]"
)
NODES_TREE = (
    "computer[displayName,description,offline,temporarilyOffline,idle,assignedLabels[name],"
    "offlineCause[timestamp],offlineCauseReason,executors[idle],oneOffExecutors[idle]]"
)
_PERMISSIONS = {
    "CreateNode": "Agent/Create",
    "ReadSecret": "Agent/Connect",
    "MarkOffline": "Agent/Disconnect",
    "ToggleOffline": "Agent/Connect",
    "DeleteNode": "Agent/Delete",
}
_MISSING_PERMISSION = re.compile(r"is missing the ([\w /]{1,60}) permission")
_LOGIN_WORD = re.compile(r"(?i)(\w*login|signin|oauth2?|sso|saml2?|authorize)\b")
#: The Date header counts whole seconds, so a smaller difference between the clocks is noise.
_CLOCK_NOISE_SECONDS = 5


class Controller:
    def __init__(self, conn_id: str) -> None:
        self.conn_id = conn_id
        self._service = HttpService("jenkins", conn_id, _client)
        self._send = self._service.request
        self._crumb: dict[str, str] = {}

    async def url(self) -> str:
        return str((await self._service.client()).base_url)

    async def nodes(self) -> tuple[str, list[Node]]:
        """Return the controller's session, which changes when it restarts, and every node."""
        computers, response = await self._read("ListNodes", "computer/api/json", NODES_TREE, "computer")
        lead = _clock_lead(response)
        try:
            nodes = [read_node(computer, lead) for computer in computers]
        except (KeyError, TypeError, AttributeError) as error:
            raise WrongRequest(f"{self._who} listed a node without what Jenkins always gives: {error!r}") from None
        return response.headers.get("X-Jenkins-Session", ""), nodes

    async def queue(self) -> list[QueueItem]:
        items, response = await self._read("ListQueue", "queue/api/json", QUEUE_TREE, "items")
        return read_queue(items, _clock_lead(response))

    async def sees_no_jobs(self) -> bool:
        response = await self._send("ListJobs", "GET", "api/json", params={"tree": "jobs[name]"})
        return response.is_success and (json_object(response) or {}).get("jobs") == []

    async def create_node(
        self, name: str, description: str, pool: Pool, *, exclusive: bool, tunnel: str | None
    ) -> None:
        """Create an inbound node. It is no error if the name exists."""
        launcher = {"stapler-class": "hudson.slaves.JNLPLauncher"}
        settings = {
            "name": name,
            "nodeDescription": description,
            "numExecutors": pool.executors,
            "remoteFS": pool.root,
            "labelString": " ".join(map(labels.quote, pool.labels)),
            "mode": "EXCLUSIVE" if exclusive else "NORMAL",
            "launcher": launcher | ({"tunnel": tunnel} if tunnel else {"webSocket": True}),
            "retentionStrategy": {"stapler-class": "hudson.slaves.RetentionStrategy$Always"},
            "nodeProperties": {"stapler-class-bag": "true"},
        }
        form = {"name": name, "type": "hudson.slaves.DumbSlave$DescriptorImpl", "json": json.dumps(settings)}
        response = await self._post("CreateNode", "computer/doCreateItem", data=form)
        # "Already exists" is said in the controller's language, so the node itself is asked.
        if response.status_code != 400 or await self._marked_offline(name) is None:
            self._expect_done("CreateNode", response)

    async def secret(self, name: str) -> str:
        response = await self._send("ReadSecret", "GET", _node_path(name, "jenkins-agent.jnlp"))
        if response.status_code == 404:
            response = await self._send("ReadSecret", "GET", _node_path(name, "slave-agent.jnlp"))
        if response.status_code == 404:
            raise TryAgain(f"The node {name} was deleted before its secret could be read")
        try:
            secret = ElementTree.fromstring(response.content).findtext("application-desc/argument")
        except (ElementTree.ParseError, ValueError):
            secret = None
        if not response.is_success or not secret:
            raise self._refusal("ReadSecret", response)
        return secret

    async def mark_offline(self, name: str, message: str) -> None:
        # Unlike toggleOffline, this is safe to send twice.
        await self._change_node("MarkOffline", name, "changeOfflineCause", offlineMessage=message)

    async def put_online(self, name: str, message: str) -> None:
        """Undo ``mark_offline``. Jenkins can only toggle: if someone else is quicker, ``message`` is its new reason."""
        if await self._marked_offline(name):
            await self._change_node("ToggleOffline", name, "toggleOffline", offlineMessage=message)

    async def delete_node(self, name: str) -> None:
        """Delete a node. Jenkins does not check that it is idle."""
        await self._change_node("DeleteNode", name, "doDelete")

    @property
    def _who(self) -> str:
        return f"Jenkins (connection {self.conn_id!r})"

    async def _marked_offline(self, name: str) -> bool | None:
        """Return None if there is no such node."""
        response = await self._send(
            "ReadNode", "GET", _node_path(name, "api/json"), params={"tree": "temporarilyOffline"}
        )
        if response.status_code == 404:
            return None
        if not isinstance(marked := (json_object(response) or {}).get("temporarilyOffline"), bool):
            raise self._refusal("ReadNode", response)
        return marked

    async def _change_node(self, operation: str, name: str, action: str, **params: str) -> None:
        """That there is no such node is no error."""
        if (response := await self._post(operation, _node_path(name, action), params=params)).status_code != 404:
            self._expect_done(operation, response)

    async def _read(self, operation: str, path: str, tree: str, key: str) -> tuple[list[Any], httpx.Response]:
        response = await self._send(operation, "GET", path, params={"tree": tree})
        if response.is_success and isinstance(found := (json_object(response) or {}).get(key), list):
            return found, response
        if response.is_success and "json" in response.headers.get("Content-Type", "") and not _is_page(response):
            raise TryAgain(f"{self._who} answered {operation} with JSON that is cut short or has no {key!r}")
        raise self._refusal(operation, response)

    async def _post(self, operation: str, path: str, **options: Any) -> httpx.Response:
        response = await self._send(operation, "POST", path, headers=self._crumb, **options)
        if response.status_code == 403 and "No valid crumb" in response.text:
            # A password, unlike an API token, needs a crumb. The client keeps the cookie that goes with it.
            issued = json_object(await self._send("ReadCrumb", "GET", "crumbIssuer/api/json"))
            if issued and "crumb" in issued:
                self._crumb = {issued["crumbRequestField"]: issued["crumb"]}
                response = await self._send(operation, "POST", path, headers=self._crumb, **options)
        return response

    def _expect_done(self, operation: str, response: httpx.Response) -> None:
        if response.status_code not in (200, 302, 303) or _is_login(response):
            raise self._refusal(operation, response)

    def _refusal(self, operation: str, response: httpx.Response) -> WrongRequest:
        # No body is quoted: one may hold an agent's secret.
        status = response.status_code
        if status == 401:
            cause = "HTTP 401: the login or API token is wrong; correct them in the connection"
        elif status == 403 and "No valid crumb" in response.text:
            cause = "HTTP 403: it accepts no crumb; give the connection an API token in place of a password"
        elif status == 403:
            named = _MISSING_PERMISSION.search(html.unescape(response.text))
            permission = named[1] if named else _PERMISSIONS.get(operation, "Overall/Read")
            cause = f"HTTP 403: the connection's user needs the {permission} permission"
        elif _is_login(response) or (response.is_success and _is_page(response)):
            cause = f"a login page or other HTML in place of JSON (HTTP {status}); let API tokens through any proxy"
        elif response.is_redirect:
            target = response.headers.get("Location", "").partition("?")[0]
            cause = f"a redirect to {target[:200]!r}; put the controller's own address in the connection"
        elif error := response.headers.get("X-Error"):
            cause = f"HTTP {status}: {error[:300]}"
        else:
            cause = f"HTTP {status} and not what Jenkins would send; check the connection's host, port and schema"
        return WrongRequest(f"{self._who} answered {operation} with {cause}")


def read_node(computer: Mapping[str, Any], clock_lead: float = 0) -> Node:
    cause = computer.get("offlineCause") or {}
    executors = computer.get("executors") or []
    return Node(
        name=computer["displayName"],
        description=computer.get("description") or "",
        labels=frozenset([computer["displayName"], *(label["name"] for label in computer.get("assignedLabels", ()))]),
        built_in=computer.get("_class") == "hudson.model.Hudson$MasterComputer",
        offline=computer["offline"],
        marked_offline=computer["temporarilyOffline"],
        idle=computer["idle"] and all(each.get("idle") for each in computer.get("oneOffExecutors") or ()),
        free_executors=sum(bool(executor.get("idle")) for executor in executors),
        offline_reason=html.unescape(computer.get("offlineCauseReason") or ""),
        offline_cause=cause.get("_class", ""),
        offline_at=(cause.get("timestamp") or 0) / 1000 - clock_lead,
    )


def read_queue(items: list[Any], clock_lead: float = 0) -> list[QueueItem]:
    """Keep the builds that want an executor. Jenkins counts the time that one was blocked as waiting."""
    return [
        QueueItem(
            name=(task := item.get("task") or {}).get("name") or task.get("url") or f"queue item {item.get('id')}",
            why=item.get("why"),
            since=(item.get("buildableStartMilliseconds") or item.get("inQueueSince") or 0) / 1000 - clock_lead,
            job_label=task.get("labelExpression"),
            id=item.get("id") or 0,
        )
        for item in items
        if item.get("buildable") and not item.get("pending") and not item.get("blocked")
    ]


def base_url(connection: Connection) -> httpx.URL:
    """Read the address as the Jenkins provider does, where ``schema`` is a path, or from a whole URL."""
    host, path = (connection.host or "").strip(), (connection.schema or "").strip("/ ")
    secure = flag(f"Connection {connection.conn_id!r}: use_https", connection.extra_dejson.get("use_https") or False)
    scheme = "https" if secure else "http"
    if path in ("http", "https"):
        scheme, path = "https" if secure else path, ""
    try:
        url = httpx.URL(host if "://" in host else f"{scheme}://{host}")
        steps = [step for step in (url.path.strip("/"), path) if step]
        url = url.copy_with(port=connection.port or url.port, path="/".join(["", *steps, ""]), userinfo=b"", query=None)
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host:
        raise WrongRequest(f"Connection {connection.conn_id!r}: host: give the controller's name or its whole URL")
    return url


def _client(connection: Connection) -> httpx.AsyncClient:
    url = base_url(connection)
    verify: ssl.SSLContext | bool = True
    if ca_file := connection.extra_dejson.get("ca_file"):
        try:
            verify = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise WrongRequest(f"Connection {connection.conn_id!r}: ca_file: cannot load {ca_file}: {error}") from None
    return httpx.AsyncClient(
        base_url=url,
        auth=(connection.login, (connection.password or "").strip()) if connection.login else None,
        headers={"Accept-Language": "en"},
        timeout=httpx.Timeout(60, connect=10),
        verify=verify,
    )


def _node_path(name: str, action: str) -> str:
    return f"computer/{quote(name, safe='')}/{action}"


def _is_page(response: httpx.Response) -> bool:
    return response.text.lstrip().startswith("<")


def _is_login(response: httpx.Response) -> bool:
    if not response.has_redirect_location:
        return response.is_success and 'type="password"' in response.text
    asked, target = urlsplit(str(response.url)), urlsplit(urljoin(str(response.url), response.headers["Location"]))
    if "computer" in target.path.split("/"):
        return False  # Where Jenkins sends a client after any change to a node.
    # The controller's own host and path prefix may hold any word.
    new = {target.hostname or "", *target.path.split("/")} - {asked.hostname, *asked.path.split("/")}
    return any(_LOGIN_WORD.match(part) for part in new)


def _clock_lead(response: httpx.Response) -> float:
    """Return how far the controller's clock is ahead of ours."""
    try:
        lead = parsedate_to_datetime(response.headers["Date"]).timestamp() - utcnow().timestamp()
    except (KeyError, ValueError):
        return 0
    return lead if abs(lead) > _CLOCK_NOISE_SECONDS else 0

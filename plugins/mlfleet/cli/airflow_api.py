"""Airflow's REST API, as a command outside Airflow uses it: with a login, and patient with an outage."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from mlfleet.core import sealing, secrets
from mlfleet.core.airflow.settings import PLAIN_COPY
from mlfleet.core.errors import TryAgain, WrongRequest

URL_VARIABLE = "MLFLEET_AIRFLOW_URL"
TOKEN_VARIABLE = "MLFLEET_AIRFLOW_TOKEN"  # noqa: S105
USER_VARIABLE = "MLFLEET_AIRFLOW_USER"
PASSWORD_VARIABLE = "MLFLEET_AIRFLOW_PASSWORD"  # noqa: S105

_LOGIN = "/auth/token"
_PAGE = 100
_TOKEN_SECONDS = 60


class AirflowApi:
    """Every call may be sent twice. It raises ``TryAgain`` only once Airflow has been away for ``patience`` seconds.

    :param environ: holds the token, or the user and password.
    :param warn: is told of each outage, once.
    :param token_command: a shell command that prints a token. It takes the place of the other logins.
    """

    def __init__(
        self,
        url: str,
        environ: Mapping[str, str],
        *,
        patience: float,
        warn: Callable[[str], None],
        token_command: str | None = None,
    ) -> None:
        self.url = _checked(url)
        self.patience = patience
        self._warn = warn
        self._token_command = token_command
        self._token = _printed_token(token_command) if token_command else environ.get(TOKEN_VARIABLE, "").strip()
        self._login = {"username": environ.get(USER_VARIABLE), "password": environ.get(PASSWORD_VARIABLE)}
        if not (self._token or all(self._login.values())):
            raise WrongRequest(
                f"There is no login: set {TOKEN_VARIABLE}, or {USER_VARIABLE} and {PASSWORD_VARIABLE}, "
                "or give --token-command"
            )
        if not (self._token.isascii() and self._token.isprintable()):
            raise WrongRequest(f"{TOKEN_VARIABLE} holds a line break or another character that no token has")
        self._http = httpx.Client(base_url=self.url, timeout=httpx.Timeout(30, connect=10))

    def call(self, method: str, path: str, body: Any = None, *, excused: int = 0, **query: Any) -> Any:
        """Return the reply's JSON, or None if its status is the ``excused`` one."""
        retrying = Retrying(
            retry=retry_if_exception_type(TryAgain),
            wait=wait_random_exponential(0.25, max=5),
            stop=lambda state: (state.seconds_since_start or 0) >= self.patience,
            before_sleep=self._announce_outage,
            reraise=True,
        )
        return retrying(self._call, method, f"/api/v2{path}", excused, json=body, params=query)

    def listing(self, path: str, member: str, **query: Any) -> Iterator[dict[str, Any]]:
        offset = 0
        while True:
            page = self.call("GET", path, limit=_PAGE, offset=offset, **query)
            yield from page[member]
            offset += len(page[member])
            if not page[member] or offset >= page["total_entries"]:
                return

    def _call(self, method: str, path: str, excused: int, **options: Any) -> Any:
        response = self._send(method, path, self._token, **options) if self._token else None
        # Airflow answers 401 to a token that has expired, and 403 to one whose signing key has changed.
        refused = response is None or response.status_code in (401, 403)
        # A managed service's proxy sends an expired token to its login page instead.
        if self._token_command and (refused or (response and response.is_redirect)):
            try:
                self._token = _printed_token(self._token_command)
            except WrongRequest as error:  # The command has worked before, so the login service may be away.
                raise TryAgain(str(error)) from None
            response = self._send(method, path, self._token, **options)
        elif response is None or (refused and all(self._login.values())):
            self._token = self._read(self._send("POST", _LOGIN, "", json=self._login))["access_token"]
            response = self._send(method, path, self._token, **options)
        return None if response.status_code == excused else self._read(response)

    def _send(self, method: str, path: str, token: str, **options: Any) -> httpx.Response:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            response = self._http.request(method, path, headers=headers, **options)
        except httpx.RequestError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise WrongRequest(
                    f"{self.url}: its certificate is not trusted; name its CA in SSL_CERT_FILE"
                ) from None
            raise TryAgain(f"Airflow at {self.url} does not answer ({type(error).__name__})") from None
        if response.is_server_error or response.status_code in (408, 429):
            raise TryAgain(f"Airflow at {self.url} answers HTTP {response.status_code}")
        return response

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        asked = f"{response.request.method} {response.request.url.path} (HTTP {response.status_code})"
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise WrongRequest(f"{self.url} did not answer {asked} as Airflow 3 does; check --url and any login proxy")
        if response.is_success:
            return reply
        login = f"{USER_VARIABLE} and {PASSWORD_VARIABLE}" if all(self._login.values()) else TOKEN_VARIABLE
        login = "--token-command" if self._token_command else login
        fix = f"; check {login}, and that user's permissions" if response.status_code in (401, 403) else ""
        raise WrongRequest(f"Airflow refused {asked}: {reply.get('detail')}{fix}")

    def _announce_outage(self, state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            self._warn(f"{state.outcome.exception()}; trying again for up to {self.patience:g} s")


@dataclass(frozen=True)
class DagRun:
    """A run whose id the command chose, so that a start which is sent twice makes one run."""

    api: AirflowApi
    dag_id: str
    run_id: str

    @property
    def path(self) -> str:
        return f"/dags/{quote(self.dag_id, safe='')}/dagRuns/{quote(self.run_id, safe='')}"

    @property
    def link(self) -> str:
        return self.api.url + self.path.replace("/dagRuns/", "/runs/")

    def start(self, conf: Mapping[str, Any]) -> None:
        """Airflow stores and shows a conf as it is, so the secrets among its variables are encrypted first."""
        variables = {name: conf[name] for name in ("variables", "base", "new") if conf.get(name)}
        if found := [value for value in secrets.find(variables) if not sealing.is_sealed(value)]:
            secrets.learn(found)
            with secrets.scope(set(found)):
                conf = {**conf, **sealing.seal(variables, self.public_key(), sealing.FOR_A_RUN)}
        body = {"dag_run_id": self.run_id, "logical_date": None, "conf": conf}
        self.api.call("POST", self.path.rpartition("/")[0], body, excused=httpx.codes.CONFLICT)

    @cached_property
    def params(self) -> dict[str, Any]:
        """The DAG's params, each with its default ``value`` and its ``schema``. A DAG that cannot run is refused."""
        dag = self.api.call("GET", f"/dags/{quote(self.dag_id, safe='')}/details", excused=httpx.codes.NOT_FOUND)
        if dag is None:
            raise WrongRequest(
                f"{self.api.url} has no DAG {self.dag_id!r}; check --url and --dag, and Airflow's import errors"
            )
        if dag["is_paused"]:
            raise WrongRequest(f"The DAG {self.dag_id} is paused, so a run would never start; unpause it in Airflow")
        return dict(dag["params"] or {})

    def public_key(self) -> str:
        for param in self.params.values():
            if key := param.get("schema", {}).get(sealing.KEY_IN_SCHEMA):
                return str(key)
        raise WrongRequest(
            f"The DAG {self.dag_id} has no key by which to encrypt a secret; upgrade mlfleet in Airflow and give its "
            "DAG processor [core] fernet_key, or name an Airflow Variable under the test's secrets"
        )

    def state(self) -> str:
        return str(self.api.call("GET", self.path)["state"])

    def stop(self, why: str) -> None:
        """Mark the run failed, unless it has ended or never began. Its teardowns still run."""
        run = self.api.call("GET", self.path, excused=httpx.codes.NOT_FOUND)
        if run and run["state"] in ("queued", "running"):
            self.api.call("PATCH", self.path, {"state": "failed", "note": why})

    def xcom(self, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        """Prefer an XCom's plain copy, which exists where an XCom backend holds the XCom itself."""
        get = partial(self.api.call, "GET", excused=httpx.codes.NOT_FOUND, map_index=map_index, deserialize=True)
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/"
        entry = get(path + PLAIN_COPY + key) or get(path + key)
        return entry["value"] if entry else None

    def post_xcom(self, task_id: str, key: str, value: str) -> None:
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries"
        self.api.call("POST", path, {"key": key, "value": value}, excused=httpx.codes.CONFLICT)

    def xcoms(self, key: str) -> Iterator[dict[str, Any]]:
        """Yield every task's entry under a key, newest first and without its value."""
        path = f"{self.path}/taskInstances/~/xcomEntries"
        return self.api.listing(path, "xcom_entries", xcom_key=key, order_by="-timestamp")


def _printed_token(command: str) -> str:
    """Run ``--token-command``. No error quotes its standard output, which may be a token."""
    try:
        # In a session of its own, so that the Ctrl-C which ends a run does not end the login that is needed for that.
        done = subprocess.run(  # noqa: S602
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TOKEN_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise WrongRequest(f"--token-command: it printed no token within {_TOKEN_SECONDS} s") from None
    if done.returncode:
        said = "".join(f": {line[:300]}" for line in done.stderr.strip().splitlines()[-1:])
        raise WrongRequest(f"--token-command: it exited with {done.returncode}{said}")
    if not re.fullmatch(r"[!-~]+", token := done.stdout.strip()):
        raise WrongRequest("--token-command: it must print just the token, on one line")
    return token


def _checked(url: str) -> str:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.userinfo:
        raise WrongRequest(
            "--url: give the address of Airflow's UI, with no login in it, like https://airflow.example.com"
        )
    return str(parsed).rstrip("/").removesuffix("/api/v2")

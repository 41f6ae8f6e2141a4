"""Run an argument list over one of Airflow's SSH connections."""

from __future__ import annotations

import asyncio
import secrets
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from mlfleet.core.airflow import runtime
from mlfleet.core.errors import TryAgain, Unavailable, WrongRequest
from mlfleet.slurm.controller import replies
from mlfleet.slurm.controller.commands import COMMAND_SECONDS, Finished

if TYPE_CHECKING:
    from airflow.providers.ssh.hooks.ssh import SSHHook
    from airflow.sdk import Connection

#: sshd allows ten sessions on a connection unless told otherwise.
_SESSIONS = 4
_CONNECT_SECONDS = 30
_FENCED = "printf {begin}; printf {begin} >&2; {command}; set -- $?; printf {end}; printf {end} >&2; exit $1"


class SshRunner:
    """Keep one SSH session open, and open another when it breaks. Keys and host keys are the SSH provider's."""

    def __init__(self, conn_id: str) -> None:
        self._conn_id = conn_id
        self._connection: Connection | None = None
        self._hook: SSHHook | None = None
        self._connecting = threading.Lock()
        self._sessions = asyncio.Semaphore(_SESSIONS)

    async def __call__(self, command: Sequence[str], stdin: bytes) -> Finished:
        async with self._sessions:
            connection = await self._look_up()
            # The login shell may print a banner or a farewell on either stream, so the command's output is fenced.
            begin, end = secrets.token_hex(8), secrets.token_hex(8)
            # SSH carries one string, which the remote shell splits, so every argument is quoted.
            line = _FENCED.format(begin=begin, end=end, command=shlex.join(command))
            done = await asyncio.to_thread(self._run, connection, line, stdin)
        if begin.encode() not in done.stdout:
            said = replies.one_line(done.message) or f"exit status {done.status}"
            raise Unavailable(f"SSH connection {self._conn_id!r}: the login shell did not run the command: {said}")
        if end.encode() not in done.stdout:
            raise TryAgain(f"SSH connection {self._conn_id!r}: the command's output was cut short")
        inside = (each.rpartition(begin.encode())[2].partition(end.encode())[0] for each in (done.stdout, done.stderr))
        return Finished(done.status, *inside)

    async def aclose(self) -> None:
        await asyncio.to_thread(self._close)

    async def _look_up(self) -> Connection:
        if self._connection is None:
            self._connection = await runtime.connection(self._conn_id)
        elif self._hook is None:
            # It may have been edited. If Airflow is away, the last one will do.
            with suppress(WrongRequest, TryAgain):
                self._connection = await runtime.connection(self._conn_id)
        return self._connection

    def _run(self, connection: Connection, command: str, given: bytes) -> Finished:
        import paramiko

        where = f"SSH connection {self._conn_id!r}"
        try:
            with self._connecting:
                self._hook = self._hook or _hook_for(connection)
                client = self._hook.get_conn()
            stdin, stdout, stderr = client.exec_command(command, timeout=COMMAND_SECONDS)
            with stdout.channel as channel:
                with suppress(OSError):  # A command may refuse its arguments and end before it has read anything.
                    channel.sendall(given)
                stdin.close()
                output, errors = stdout.read(), stderr.read()
                if not channel.status_event.wait(COMMAND_SECONDS) or channel.exit_status < 0:
                    raise ConnectionResetError
                return Finished(channel.exit_status, output, errors)
        except (paramiko.SSHException, OSError, EOFError) as error:
            self._close()
            if isinstance(error, paramiko.BadHostKeyException) or "not found in known_hosts" in str(error):
                raise WrongRequest(f"{where}: the host's key is not trusted; give it as the extra host_key") from None
            if _is_bad_login(error):
                raise WrongRequest(f"{where}: cannot log in ({error}); check its login, key and password") from None
            address = f"{connection.host}:{connection.port or 22}"
            raise TryAgain(f"{where} to {address} failed: {type(error).__name__}") from None

    def _close(self) -> None:
        with self._connecting:
            hook, self._hook = self._hook, None
        if hook and hook.client:
            hook.client.close()


def _is_bad_login(error: Exception) -> bool:
    import paramiko

    if isinstance(error, paramiko.AuthenticationException):
        return "timeout" not in str(error) and "transport shut down" not in str(error)
    return isinstance(error, FileNotFoundError | PermissionError) or "No authentication methods" in str(error)


def _hook_for(connection: Connection) -> SSHHook:
    from airflow.providers.ssh.hooks.ssh import SSHHook

    class Hook(SSHHook):
        @classmethod
        def get_connection(cls, conn_id: str) -> Connection:
            return connection  # Only one thread may talk to Airflow, and this is not it.

    try:
        hook = Hook(connection.conn_id, conn_retry_attempts=1)
    except Exception as error:
        raise WrongRequest(f"SSH connection {connection.conn_id!r}: {error}") from None
    hook.conn_timeout = hook.conn_timeout or _CONNECT_SECONDS
    # Before its 7.0, the SSH provider trusted any host unless it was told not to.
    if not connection.extra_dejson.keys() & {"no_host_key_check", "ignore_hostkey_verification"}:
        hook.no_host_key_check = False
    return hook

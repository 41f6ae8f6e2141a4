"""The HTTP server under every stand-in."""

from __future__ import annotations

import json
import logging
import socket
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from email.message import Message
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from mlfleet.sandbox.faults import Call, Fault, Faults

HOST = "127.0.0.1"

log = logging.getLogger(__name__)


@dataclass
class Request:
    method: str
    #: The path and query as they were sent, still percent-encoded.
    target: str
    headers: Message
    body: bytes

    @cached_property
    def path(self) -> str:
        return urlsplit(self.target).path

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @cached_property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode(errors="replace"), keep_blank_values=True))

    def json(self) -> Any:
        return json.loads(self.body or b"{}")


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    #: In place of ``body``: each part is sent as it comes.
    stream: Generator[bytes] | None = None

    @classmethod
    def json(cls, value: Any, status: int = 200, content_type: str = "application/json") -> Response:
        return cls(status, json.dumps(value).encode(), {"Content-Type": content_type})


class StandIn(ABC):
    """A service on a loopback port of its own. ``with`` starts and stops it.

    Requests are served in parallel threads; a subclass guards its state with ``self.lock``.
    """

    #: Where every stand-in listens. Only ``mlfleet sandbox --host`` changes it.
    host = HOST

    def __init__(self, *, tls: ssl.SSLContext | None = None) -> None:
        self.faults = Faults()
        self.lock = threading.RLock()
        self._tls = tls
        self._server: _Server | None = None

    @abstractmethod
    def operation(self, request: Request) -> str:
        """Name the call, for fault rules and counts."""

    @abstractmethod
    def handle(self, request: Request) -> Response | None:
        """Serve the call, credentials first. None closes the connection with no reply."""

    @abstractmethod
    def connections(self) -> dict[str, dict[str, Any]]:
        """Return the Airflow connections that lead here, by id, in Airflow's JSON form."""

    def throttled(self, request: Request) -> Response:
        return Response(429)

    def broken(self, request: Request, status: int) -> Response:
        return Response(status)

    @property
    def port(self) -> int:
        assert self._server, "the stand-in has not been started"
        return self._server.server_address[1]

    @property
    def url(self) -> str:
        return f"{'https' if self._tls else 'http'}://{self.host}:{self.port}"

    def start(self) -> None:
        self._server = _Server(self, self._tls)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self) -> None:
        if self._server:
            self._server.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def serve(self, request: Request) -> Response | None:
        """Pass a request through the fault layer."""
        call = Call(self.operation(request), request.method, request.target, request.body[:65536])
        rule = self.faults.admit(call)
        if rule.before:
            rule.before(call)
        response = None
        if rule.fault not in (Fault.THROTTLE, Fault.ERROR, Fault.DROP):
            response = self.handle(request)
        if rule.after:
            rule.after(call)
        if rule.fault is Fault.THROTTLE:
            response = self.throttled(request)
        elif rule.fault in (Fault.ERROR, Fault.ERROR_AFTER):
            response = rule.reply(request) if rule.reply else self.broken(request, rule.status)
        elif rule.fault is Fault.LOSE_REPLY:
            response = None
        call.status = response.status if response else 0
        return response


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, stand_in: StandIn, tls: ssl.SSLContext | None) -> None:
        super().__init__((stand_in.host, 0), _Handler)
        self.stand_in = stand_in
        self.open_sockets: set[socket.socket] = set()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        for kept_alive in list(self.open_sockets):
            with suppress(OSError):
                kept_alive.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A client went away", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.open_sockets.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.open_sockets.discard(self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet: the fault layer keeps the log of calls."""

    def _serve(self) -> None:
        request = Request(self.command, self.path, self.headers, self._read_body())
        try:
            response = self.server.stand_in.serve(request)
        except NotImplementedError:
            response = Response(404, f"The sandbox does not serve {self.command} {request.path}".encode())
        except Exception:
            log.exception("The stand-in failed on %s %s", self.command, request.path)
            response = Response(500, b"the stand-in failed; see its log")
        if response is None:
            self.close_connection = True
            return
        self.send_response_only(response.status)
        size = {"transfer-encoding": "chunked"} if response.stream else {"content-length": str(len(response.body))}
        headers = {"date": self.date_time_string(), **size}
        for name, value in (headers | {name.lower(): text for name, text in response.headers.items()}).items():
            self.send_header(name, value)
        self.end_headers()
        if response.stream:
            with closing(response.stream) as parts:
                for part in parts:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            self.wfile.write(b"0\r\n\r\n")
        elif self.command != "HEAD":
            self.wfile.write(response.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve  # noqa: N815

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            length = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(length)) < length:
                raise ConnectionError("the request was cut short")
            return body
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

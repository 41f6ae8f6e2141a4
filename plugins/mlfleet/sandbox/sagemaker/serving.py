"""Run an endpoint's first variant as one local process. Its image is not used."""

from __future__ import annotations

import logging
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.processes import Child, end
from mlfleet.sandbox.sagemaker import inference
from mlfleet.sandbox.sagemaker.hosted import GONE, NO_PING, Endpoint
from mlfleet.sandbox.sagemaker.output import Lines, LogStream
from mlfleet.sandbox.sagemaker.run import container_environment
from mlfleet.sandbox.sagemaker.transfers import JobFailed
from mlfleet.sandbox.server import HOST, free_port

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_PING_SECONDS = 2.0
_STARTUP_SECONDS = 480
_STOP_GRACE_SECONDS = 30.0


class Server:
    """Starts at once, in a thread. ``move`` sets the endpoint's status and its reason.

    SageMaker restarts a container that exits until the health check's time is up. Here the first exit fails it.
    """

    def __init__(self, endpoint: Endpoint, model: Mapping[str, Any], aws: AwsStandIn, move: Callable[..., None]):
        self.port = free_port()
        self._variant = endpoint.config["ProductionVariants"][0]
        self._group = f"/aws/sagemaker/Endpoints/{endpoint.name}"
        self._model, self._aws, self._move = model, aws, move
        self._stopping, self._abandoned = threading.Event(), threading.Event()
        self._failed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> bool:
        """End the process, and then the endpoint. Return False if it never came to serve."""
        self._stopping.set()
        return not self._failed

    def abandon(self) -> None:
        """Kill the process, and return once it is gone."""
        self._abandoned.set()
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="mlfleet-endpoint-") as folder:
                self._serve(Path(folder).resolve())
        except Exception as error:
            if not isinstance(error, JobFailed):
                log.exception("The sandbox could not serve %s", self._group)
            reason = str(error).removeprefix("ClientError: ")
            self._failed = not self._stopping.is_set()
        if self._failed:
            self._move("Failed", reason)
        elif not self._abandoned.is_set():
            self._move(GONE)

    def _serve(self, root: Path) -> None:
        variables = inference.install(self._aws.client("s3"), self._model, root, {})
        variables |= self._aws.environment() | {"SAGEMAKER_BIND_TO_PORT": str(self.port)}
        command = [*inference.MODEL_SERVER, "serve"]
        child = Child(command, env=container_environment() | variables, log=root / "log", cwd=root)
        name = f"{self._variant['VariantName']}/i-{secrets.token_hex(9)[:17]}"
        lines, stream = Lines(child.log), LogStream(self._aws.client("logs"), self._group, name)
        limit = self._variant.get("ContainerStartupHealthCheckTimeoutInSeconds", _STARTUP_SECONDS)
        give_up_at, healthy = time.monotonic() + limit, False
        try:
            while not self._stopping.wait(_TICK_SECONDS):
                stream.put(lines.read(ended=False))
                if not healthy and (healthy := self._answers_ping()):
                    self._move("InService")
                elif not healthy and (not child.running or time.monotonic() >= give_up_at):
                    raise JobFailed(NO_PING.format(self._variant["VariantName"]))
        finally:
            end([child], grace=_STOP_GRACE_SECONDS if healthy and not self._abandoned.is_set() else 0)
            stream.put(lines.read(ended=True))

    def _answers_ping(self) -> bool:
        with closing(HTTPConnection(HOST, self.port, timeout=_PING_SECONDS)) as connection:
            try:
                connection.request("GET", "/ping")
                reply = connection.getresponse()
                return reply.read() == b"" and reply.status == 200
            except (OSError, HTTPException):
                return False

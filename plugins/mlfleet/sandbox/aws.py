"""One endpoint for all of AWS: moto, with stand-ins of ours mounted where moto is not faithful."""

from __future__ import annotations

import json
import logging
import re
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn, Protocol
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError
from moto.core.base_backend import BackendDict
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.exceptions import NotFound
from werkzeug.test import EnvironBuilder, run_wsgi_app

from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.iam import Enforcer
from mlfleet.sandbox.server import Request, Response, StandIn

REGION = "us-east-1"
ACCOUNT = "123456789012"

_CREDENTIAL = re.compile(r"Credential=([^/]+)/\d+/[^/]+/([^/]+)/")
_REFUSALS = {
    "AccessDeniedException": "User: arn:aws:iam::123456789012:user/airflow is not authorized to perform this action",
    "ExpiredTokenException": "The security token included in the request is expired",
    "InvalidSignatureException": "Signature expired: it is now earlier than the present time less 5 min.",
}
_S3_VERBS = {"GET": "Get", "PUT": "Put", "HEAD": "Head", "DELETE": "Delete", "POST": "Post"}
# moto's state is per process. It checks a condition and then writes, so one request at a time keeps that atomic.
_moto_lock = threading.RLock()


class AwsService(Protocol):
    def handle(self, request: Request) -> Response | None: ...


class AwsStandIn(StandIn):
    """Operations are named ``<service>.<Operation>``, such as ``s3.PutObject``.

    Only the access key is checked, not the signature. Run one per process: they would share moto's state.
    """

    def __init__(self) -> None:
        super().__init__()
        self.access_key = "SANDBOX" + secrets.token_hex(7).upper()
        self.secret_key = secrets.token_urlsafe(24)
        self._mounted: dict[str, AwsService] = {}
        self._clients: dict[str, Any] = {}
        self._own_key = "SANDBOX" + secrets.token_hex(7).upper()
        self._assumed_keys: set[str] = set()
        self.enforcer: Enforcer | None = None

    def enforce(self, policy: Mapping[str, Any]) -> Enforcer:
        """From now on, refuse what an IAM policy does not allow."""
        self.enforcer = Enforcer(policy, f"{REGION}:{ACCOUNT}", self._tags_of)
        return self.enforcer

    def refuse(self, code: str, operation: str | None = None, *, times: float = 1, skip: int = 0) -> None:
        """Answer calls with a 400 of this code, such as AccessDeniedException or ExpiredTokenException."""
        reply = partial(error, code=code, message=_REFUSALS.get(code, code))
        self.faults.add(Rule(operation, Fault.ERROR, skip, times, reply=reply))

    def mount(self, service: str, stand_in: AwsService) -> None:
        """Serve a service with a stand-in of ours, which can pass requests on to ``moto``."""
        self._mounted[service] = stand_in

    def client(self, service: str) -> Any:
        """Return a boto3 client for set-up, for checks and for other stand-ins. It bypasses the fault layer."""
        with self.lock:
            if service not in self._clients:
                self._clients[service] = _session().client(
                    service,
                    region_name=REGION,
                    endpoint_url=self.url,
                    aws_access_key_id=self._own_key,
                    aws_secret_access_key=self.secret_key,
                    config=Config(retries={"total_max_attempts": 1}, signature_version="v4"),
                )
            return self._clients[service]

    def connections(self) -> dict[str, dict[str, Any]]:
        extra = {"endpoint_url": self.url, "region_name": REGION}
        connection = {
            "conn_type": "aws",
            "login": self.access_key,
            "password": self.secret_key,
            "extra": extra,
        }
        return {"aws_default": connection}

    def unrestricted_connection(self) -> dict[str, Any]:
        """Return a connection that, like ``client``, bypasses the fault layer and any policy."""
        return self.connections()["aws_default"] | {"login": self._own_key}

    def environment(self) -> dict[str, str]:
        """Return the variables that point a plain SDK here."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": REGION,
        }

    def operation(self, request: Request) -> str:
        service = _caller(request)[1]
        if target := request.headers.get("X-Amz-Target"):
            return f"{service}.{target.rpartition('.')[2]}"
        if service == "sagemaker":
            return "sagemaker.InvokeEndpoint" + "WithResponseStream" * request.path.endswith("-stream")
        return f"{service}.{_s3_operation(request) if service == 's3' else request.form.get('Action', request.path)}"

    def serve(self, request: Request) -> Response | None:
        return self.handle(request) if _caller(request)[0] == self._own_key else super().serve(request)

    def handle(self, request: Request) -> Response | None:
        key, service = _caller(request)
        if key not in (self.access_key, self._own_key, *self._assumed_keys):
            code = {"s3": "InvalidAccessKeyId", "ec2": "AuthFailure"}.get(service, "UnrecognizedClientException")
            return error(request, code, "The security token included in the request is invalid.", 403)
        if self.enforcer and key != self._own_key and (need := self.enforcer.refusal(self.operation(request), request)):
            code = {"s3": "AccessDenied", "ec2": "UnauthorizedOperation"}.get(service, "AccessDeniedException")
            message = f"User is not authorized to perform: {need.action} on resource: {need.resource}"
            return error(request, code, message, 400 if code.endswith("Exception") else 403)
        if service in self._mounted:
            return self._mounted[service].handle(request)
        response = self.moto(request)
        if service == "sts":
            self._assumed_keys.update(re.findall(r"<AccessKeyId>(\w+)<", response.body.decode()))
        return response

    def moto(self, request: Request) -> Response:
        """Let moto serve a request."""
        headers = [pair for pair in request.headers.items() if pair[0].lower() != "transfer-encoding"]
        builder = EnvironBuilder(
            path=request.path,
            base_url=self.url,
            query_string=urlsplit(request.target).query,
            method=request.method,
            headers=headers,
            data=request.body,
        )
        environ = builder.get_environ() | {"RAW_URI": request.target, "REQUEST_URI": request.target}
        with _moto_lock:
            try:
                body, status, reply_headers = run_wsgi_app(_moto_app(_caller(request)[1]), environ, buffered=True)
            except NotImplementedError:
                return error(
                    request, "UnknownOperationException", f"The sandbox does not serve {self.operation(request)}"
                )
            return Response(int(status[:3]), b"".join(body), dict(reply_headers))

    def throttled(self, request: Request) -> Response:
        service = _caller(request)[1]
        if service == "s3":
            return error(request, "SlowDown", "Please reduce your request rate.", 503)
        if service == "ec2":
            return error(request, "RequestLimitExceeded", "Request limit exceeded.", 503)
        return error(request, "ThrottlingException", "Rate exceeded")

    def broken(self, request: Request, status: int) -> Response:
        if status == 409:
            return error(request, "ConditionalRequestConflict", "A conflicting operation occurred.", status)
        if status == 412:
            return error(request, "PreconditionFailed", "A precondition did not hold.", status)
        return error(request, "InternalError", "We encountered an internal error.", status)

    def _tags_of(self, arn: str) -> dict[str, str]:
        found = []
        with suppress(ClientError):
            if ":sagemaker:" in arn:
                found = self.client("sagemaker").list_tags(ResourceArn=arn, MaxResults=100)["Tags"]
            elif ":instance/" in arn:
                wanted = [{"Name": "resource-id", "Values": [arn.rpartition("/")[2]]}]
                found = self.client("ec2").describe_tags(Filters=wanted)["Tags"]
        return {tag["Key"]: tag["Value"] for tag in found}

    def stop(self) -> None:
        super().stop()
        with _moto_lock:
            BackendDict.reset()


def error(request: Request, code: str, message: str, status: int = 400) -> Response:
    """Return an error in the protocol of the service that was called."""
    if request.headers.get("X-Amz-Target"):
        return Response.json({"__type": code, "message": message}, status, "application/x-amz-json-1.1")
    if _caller(request)[1] == "sagemaker":  # Its runtime, which invokes endpoints.
        return Response(status, json.dumps({"Message": message}).encode(), {"X-Amzn-ErrorType": code})
    text = message.replace("&", "&amp;").replace("<", "&lt;")
    body = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>"
    wrappers = {"s3": "{}", "ec2": "<Response><Errors>{}</Errors></Response>"}
    wrapper = wrappers.get(_caller(request)[1], "<ErrorResponse>{}</ErrorResponse>")
    return Response(status, wrapper.format(body).encode(), {"Content-Type": "application/xml"})


def _caller(request: Request) -> tuple[str, str]:
    """Return the access key and the service that a request was signed for."""
    signed = request.headers.get("Authorization") or f"Credential={request.query.get('X-Amz-Credential')}"
    if match := _CREDENTIAL.search(signed):
        return match[1], match[2]
    return request.query.get("AWSAccessKeyId", ""), "s3"


def _s3_operation(request: Request) -> str:
    if request.path.lstrip("/").partition("/")[2]:
        return f"{_S3_VERBS.get(request.method)}Object"
    if "delete" in request.query:
        return "DeleteObjects"
    return "ListObjectsV2" if "list-type" in request.query else f"{_S3_VERBS.get(request.method)}Bucket"


@cache
def _session() -> boto3.Session:
    return boto3.Session()


@cache
def _moto_app(service: str) -> Any:
    def no_route(_: Exception) -> NoReturn:
        raise NotImplementedError

    try:
        app = create_backend_app(service)  # type: ignore[arg-type]
    except ImportError:  # moto lacks the service, or a library that the service needs.
        raise NotImplementedError from None
    app.debug = False
    app.config["PROPAGATE_EXCEPTIONS"] = True
    app.register_error_handler(NotFound, no_route)
    app.logger.setLevel(logging.ERROR)
    return app

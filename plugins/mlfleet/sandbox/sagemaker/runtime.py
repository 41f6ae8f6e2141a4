"""SageMaker's runtime API, which passes a request to an endpoint's container."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Generator
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPResponse

from mlfleet.sandbox.aws import ACCOUNT, REGION, error
from mlfleet.sandbox.sagemaker.hosting import Hosting
from mlfleet.sandbox.server import HOST, Request, Response

MAX_PAYLOAD = 6_291_456
ANSWER_SECONDS = 60.0

#: A part of a stream need not be one of the container's, so a client that takes each for a whole line breaks here too.
_PART_BYTES = 16
_TIMED_OUT = "Your invocation timed out while waiting for a response from container primary."


def invoke(hosting: Hosting, request: Request) -> Response:
    name, streamed = request.path.split("/")[2], request.path.endswith("-stream")
    endpoint, server = hosting.server(name)
    if endpoint is None:
        return error(request, "ValidationError", f"Endpoint {name} of account {ACCOUNT} not found.")
    if len(request.body) > MAX_PAYLOAD:
        return error(request, "ValidationError", f"Body must have length less than or equal to {MAX_PAYLOAD}")
    if server is None or endpoint.starved:
        return error(request, "ServiceUnavailable", "The endpoint has no instance that can answer.", 503)
    passed = {
        "Content-Type": request.headers.get("Content-Type"),
        "Accept": request.headers.get("X-Amzn-SageMaker-Accept" if streamed else "Accept"),
    }
    connection = HTTPConnection(HOST, server.port, timeout=ANSWER_SECONDS)
    try:
        connection.request("POST", "/invocations", request.body, {key: text for key, text in passed.items() if text})
        reply = connection.getresponse()
        headers = {
            "X-Amzn-SageMaker-Content-Type" if streamed else "Content-Type": reply.headers["Content-Type"],
            "X-Amzn-Invoked-Production-Variant": endpoint.config["ProductionVariants"][0]["VariantName"],
        }
        if streamed and reply.status == 200:
            return Response(200, headers=headers, stream=_events(connection, reply))
        status, body = reply.status, reply.read()
    except (OSError, HTTPException) as failure:
        status, body = 0, (_TIMED_OUT if isinstance(failure, TimeoutError) else "The container hung up.").encode()
    connection.close()
    return Response(200, body, headers) if status == 200 else _model_error(name, status, body.decode(errors="replace"))


def _model_error(name: str, status: int, message: str) -> Response:
    side = "client" if 400 <= status < 500 else "server"
    body = {
        "Message": f'Received {side} error ({status}) from primary with message "{message}".',
        "OriginalStatusCode": status,
        "OriginalMessage": message,
        "LogStreamArn": f"arn:aws:logs:{REGION}:{ACCOUNT}:log-group:/aws/sagemaker/Endpoints/{name}",
    }
    return Response(424, json.dumps(body).encode(), {"X-Amzn-ErrorType": "ModelError"})


def _events(connection: HTTPConnection, reply: HTTPResponse) -> Generator[bytes]:
    with closing(connection):
        try:
            while part := reply.read1(_PART_BYTES):
                yield _event("event", "PayloadPart", part)
        except (OSError, HTTPException) as failure:
            code = "ModelInvocationTimeExceeded" if isinstance(failure, TimeoutError) else "StreamBroken"
            body = {"ErrorCode": code, "Message": f"The container's reply was cut short: {code}"}
            yield _event("exception", "ModelStreamError", json.dumps(body).encode())


def _event(message_type: str, name: str, payload: bytes) -> bytes:
    """Return one message in AWS's event stream encoding, in which 7 is the type of a header that is text."""
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH{len(value)}s", len(key), key.encode(), 7, len(value), value.encode())
        for key, value in {":message-type": message_type, f":{message_type}-type": name}.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))

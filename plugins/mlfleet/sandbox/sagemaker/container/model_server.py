"""What an inference image does with the model's script, which is under model/code.

The script has the inference toolkit's ``model_fn``, and its ``transform_fn`` or any of ``input_fn``, ``predict_fn``
and ``output_fn``. With the argument ``serve`` it answers /ping and /invocations. With CreateTransformJob's request it
sends each file under input/ through the script, into output/.
"""

import gzip
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

#: Takes a payload, its content type and the type to answer in.
Predict = Callable[[bytes, str, str], bytes | Iterator[bytes]]


def payloads(data: bytes, request: dict[str, Any]) -> Iterator[bytes]:
    limit = request.get("MaxPayloadInMB", 6) * 2**20 or sys.maxsize
    batch = bytearray()
    for record in data.splitlines(keepends=True) if request["TransformInput"].get("SplitType") == "Line" else [data]:
        if len(record) > limit:
            sys.exit("Too much data for max payload size")
        if batch and (len(batch) + len(record) > limit or request.get("BatchStrategy") == "SingleRecord"):
            yield bytes(batch)
            batch.clear()
        batch += record
    if batch:
        yield bytes(batch)


def decode(body: Any, content_type: str) -> Any:
    import numpy as np

    return (
        np.array(json.loads(body)) if "json" in content_type else np.loadtxt(body.splitlines(), delimiter=",", ndmin=2)
    )


def encode(prediction: Any, accept: str) -> str:
    import numpy as np

    rows = np.asarray(prediction).tolist()
    return json.dumps(rows) if "json" in accept else "".join(",".join(map(str, np.ravel(row))) + "\n" for row in rows)


def load() -> Predict:
    sys.path[0] = str(Path("model/code").absolute())
    script = importlib.import_module(os.environ["SAGEMAKER_PROGRAM"].removesuffix(".py"))
    model = script.model_fn(str(Path("model").absolute()))

    def predict(payload: bytes, content_type: str, accept: str) -> bytes | Iterator[bytes]:
        body = payload.decode() if content_type in ("application/json", "text/csv") else payload
        if hasattr(script, "transform_fn"):
            reply = script.transform_fn(model, body, content_type, accept)
        else:
            data = getattr(script, "input_fn", decode)(body, content_type)
            prediction = script.predict_fn(data, model) if hasattr(script, "predict_fn") else model.predict(data)
            reply = getattr(script, "output_fn", encode)(prediction, accept)
        reply = reply[0] if isinstance(reply, tuple) else reply
        return map(as_bytes, reply) if isinstance(reply, Iterator) else as_bytes(reply)

    return predict


def as_bytes(reply: Any) -> bytes:
    return reply.encode() if isinstance(reply, str) else bytes(reply)


def whole(reply: bytes | Iterator[bytes]) -> bytes:
    return reply if isinstance(reply, bytes) else b"".join(reply)


def serve(predict: Predict) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, format: str, *args: Any) -> None:
            """Leave the log to the script."""

        def do_GET(self) -> None:
            self.answer(200 if self.path == "/ping" else 404, "text/plain", b"")

        def do_POST(self) -> None:
            payload = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            accept = self.headers.get("Accept", "*/*").replace("*/*", "application/json")
            try:
                reply = predict(payload, self.headers.get("Content-Type", "application/octet-stream"), accept)
            except Exception as error:
                traceback.print_exc()
                self.answer(500, "text/plain", str(error).encode())
            else:
                self.answer(200, accept, reply)

        def answer(self, status: int, content_type: str, reply: bytes | Iterator[bytes]) -> None:
            """An iterator that raises leaves the reply unfinished, and its trace in the log."""
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for part in filter(None, [reply] if isinstance(reply, bytes) else reply):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            self.wfile.write(b"0\r\n\r\n")

    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["SAGEMAKER_BIND_TO_PORT"])), Handler).serve_forever()


def transform(predict: Predict, request: dict[str, Any]) -> None:
    source, target = request["TransformInput"], request["TransformOutput"]
    types = source.get("ContentType", "application/octet-stream"), target.get("Accept", "application/json")
    for file in sorted(filter(Path.is_file, Path("input").rglob("*"))):
        data = gzip.decompress(file.read_bytes()) if source.get("CompressionType") == "Gzip" else file.read_bytes()
        replies = [whole(predict(payload, *types)) for payload in payloads(data, request)]
        if target.get("AssembleWith") == "Line":
            replies = [reply.removesuffix(b"\n") + b"\n" for reply in replies]
        output = Path("output", f"{file.relative_to('input')}.out")
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(b"".join(replies))
        sys.stdout.write(f"Transformed {file.relative_to('input')}\n")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(load())
    else:
        transform(load(), json.loads(sys.argv[1]))

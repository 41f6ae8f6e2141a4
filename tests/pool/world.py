"""Processes that share an in-memory S3, under a clock and a schedule that the test controls.

Each process is an event loop. Its S3 calls park until the test serves them, one at a time and in any order.
"""
# ruff: noqa: N802, N803

import asyncio
import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

from mlfleet.core.aws.account import AwsRefusal
from mlfleet.core.errors import TryAgain

START = datetime(2026, 1, 1, tzinfo=UTC)
PAGE = 4


class Process(asyncio.SelectorEventLoop):
    def __init__(self, world):
        self.world = world
        super().__init__()

    def time(self):
        return self.world.seconds

    def next_timer(self):
        return min((timer.when() for timer in self._scheduled if not timer.cancelled()), default=float("inf"))

    def settle(self):
        while self._ready or self.next_timer() <= self.time():
            self.call_soon(self.stop)
            self.run_forever()

    def kill(self):
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.settle()
        self.close()


@dataclass
class Call:
    process: Process
    operation: str
    params: dict
    reply: asyncio.Future


class World:
    def __init__(self):
        self.seconds = 0.0
        self.objects = {}
        self.processes = []
        self.calls = []
        self.on_put = lambda key, body: None

    @property
    def now(self):
        return START + timedelta(seconds=self.seconds)

    async def call(self, service, operation, params, excused=""):
        process = asyncio.get_running_loop()
        self.calls.append(call := Call(process, operation, params, process.create_future()))
        try:
            return await call.reply
        except AwsRefusal as refused:
            if refused.code != excused:
                raise
            return {}

    def spawn(self):
        self.processes.append(process := Process(self))
        return process

    def kill(self, process):
        self.processes.remove(process)
        process.kill()
        self.calls = [call for call in self.calls if call.process is not process]

    def settle(self):
        for process in self.processes:
            process.settle()

    def skip_to_next_timer(self):
        next_timer = min((process.next_timer() for process in self.processes), default=float("inf"))
        if next_timer < float("inf"):
            self.seconds = max(self.seconds, next_timer)
            self.settle()

    def serve(self, call, fault=None):
        """Faults: ``refused`` and ``409`` have no effect; ``lost`` and ``412`` hide one, as an SDK's resend does."""
        self.calls.remove(call)
        conditional = "IfMatch" in call.params
        try:
            if fault == "refused":
                raise TryAgain("503")
            if fault == "409" and conditional:
                raise refusal("ConditionalRequestConflict", 409)
            reply = getattr(self, call.operation)(**call.params)
            if fault == "lost":
                raise TryAgain("no reply")
            if fault == "412" and conditional:
                raise refusal("PreconditionFailed", 412)
        except (TryAgain, AwsRefusal) as error:
            call.reply.cancelled() or call.reply.set_exception(error)
        else:
            call.reply.cancelled() or call.reply.set_result(reply)
        call.process.settle()

    def GetObject(self, Bucket, Key):
        if Key not in self.objects:
            raise refusal("NoSuchKey", 404)
        body = self.objects[Key][0]
        headers = {"date": format_datetime(self.now, usegmt=True)}
        return {"Body": body, "ETag": etag(body), "ResponseMetadata": {"HTTPHeaders": headers}}

    def PutObject(self, Bucket, Key, Body, ContentType=None, IfMatch=None, IfNoneMatch=None):
        if IfMatch and Key not in self.objects:
            raise refusal("NoSuchKey", 404)
        if (IfNoneMatch and Key in self.objects) or (IfMatch and IfMatch != etag(self.objects[Key][0])):
            raise refusal("PreconditionFailed", 412)
        self.on_put(Key, Body)
        self.objects[Key] = Body, self.now
        return {"ETag": etag(Body)}

    def DeleteObject(self, Bucket, Key):
        self.objects.pop(Key, None)
        return {}

    def ListObjectsV2(self, Bucket, Prefix, ContinuationToken=""):
        keys = [key for key in self.keys(Prefix) if key > ContinuationToken]
        page = [(key, *self.objects[key]) for key in keys[:PAGE]]
        contents = [{"Key": key, "Size": len(body), "ETag": etag(body), "LastModified": at} for key, body, at in page]
        more = {"IsTruncated": True, "NextContinuationToken": keys[PAGE - 1]} if len(keys) > PAGE else {}
        return {"Contents": contents, **more}

    def keys(self, prefix):
        return sorted(key for key in self.objects if key.startswith(prefix))


def etag(body):
    return hashlib.md5(body).hexdigest()


def refusal(code, status):
    return AwsRefusal("s3", code, "", status)

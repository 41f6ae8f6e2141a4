"""The work itself: unpack shards into records, order them, cut them into shards and pack those."""

from __future__ import annotations

import gzip
import io
import math
import random
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import lz4.frame

from mlfleet.sandbox.dsort.request import Spec

_KEY_FORMS = {"int": rb"[+-]?[0-9]+", "float": rb"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"}


class JobError(Exception):
    """Aborts the job, with this text among a target's errors."""


@dataclass(frozen=True)
class Member:
    name: str
    data: bytes
    is_folder: bool = False


@dataclass
class Record:
    """The members of one shard whose paths differ only after the first dot of their last part."""

    stem: str
    members: dict[str, Member] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(len(member.data) for member in self.members.values())


def unpack(data: bytes, extension: str) -> list[Member]:
    if extension == ".zip":
        with zipfile.ZipFile(io.BytesIO(data)) as zipped:
            return [Member(each.filename, zipped.read(each)) for each in zipped.infolist() if not each.is_dir()]
    if extension != ".tar":
        data = lz4.frame.decompress(data) if extension == ".tar.lz4" else gzip.decompress(data)
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        return [
            Member(each.name, file.read() if each.isfile() and (file := tar.extractfile(each)) else b"", each.isdir())
            for each in tar
        ]


def pack(members: Iterable[Member], extension: str) -> bytes:
    buffer = io.BytesIO()
    if extension == ".zip":
        with zipfile.ZipFile(buffer, "w") as zipped:
            for member in members:
                zipped.writestr(member.name + "/" * member.is_folder, member.data)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for member in members:
            header = tarfile.TarInfo(member.name)
            header.size, header.type = len(member.data), tarfile.DIRTYPE if member.is_folder else tarfile.REGTYPE
            tar.addfile(header, io.BytesIO(member.data))
    if extension == ".tar":
        return buffer.getvalue()
    return bytes((lz4.frame.compress if extension == ".tar.lz4" else gzip.compress)(buffer.getvalue()))


def group(members: Iterable[Member], on_duplicate: Callable[[str], None]) -> list[Record]:
    records: dict[str, Record] = {}
    for member in members:
        if member.name.startswith("/") or ".." in member.name.split("/"):
            raise JobError(f'invalid archived file name "{member.name}"')
        folder, slash, last = member.name.rpartition("/")
        stem = folder + slash + last.partition(".")[0]
        record = records.setdefault(stem, Record(stem))
        if member.name in record.members:
            on_duplicate(f'record "{member.name}" is duplicated')
        record.members[member.name] = member
    return list(records.values())


def order(records: list[Record], spec: Spec) -> list[Record]:
    if spec.kind == "none":
        return records
    if spec.kind == "shuffle":
        return random.Random(int(spec.seed) if spec.seed else None).sample(records, len(records))
    if spec.kind == "content":
        return sorted(records, key=lambda record: _content_key(record, spec), reverse=spec.decreasing)
    # "md5" never really hashes the name, so it sorts like "alphanumeric".
    return sorted(
        records, key=lambda record: next(iter(record.members)).encode(errors="replace"), reverse=spec.decreasing
    )


def cut(records: list[Record], spec: Spec, compression: float) -> dict[str, list[Record]]:
    """Return the records of each output shard. A shard closes once its payload reaches the size."""
    size = spec.shard_size / compression or math.ceil(sum(record.size for record in records) / spec.outputs.count)
    shards: list[list[Record]] = []
    filled = math.inf
    for record in records:
        if filled >= size:
            shards.append([])
            filled = 0
        shards[-1].append(record)
        filled += record.size
    if len(shards) > spec.outputs.count:
        raise JobError(f"number of shards to be created exceeds expected number of shards ({spec.outputs.count})")
    return dict(zip(spec.output_names(len(shards)), shards, strict=True))


def _content_key(record: Record, spec: Spec) -> Any:
    if (member := record.members.get(record.stem + spec.key_extension)) is None:
        raise JobError(f'key is missing for "{record.stem}"')
    if spec.key_type == "string":
        return member.data
    if not re.fullmatch(_KEY_FORMS[spec.key_type], member.data):
        raise JobError(f"parsing {member.data[:40]!r} as {spec.key_type}: invalid syntax")
    return int(member.data) if spec.key_type == "int" else float(member.data)

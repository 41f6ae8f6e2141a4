"""Gather a cluster's configuration from Cluster Toolkit's bucket, a copy of that layout, or one merged file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlfleet.core.clients.pacing import in_batches
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TryAgain, Unavailable, WrongRequest
from mlfleet.core.inputs import config, documents
from mlfleet.core.inputs.config import Source

Document = Mapping[str, Any]

_CORE = "config.yaml"
#: The section of the merged file that each folder fills, and the key that names an entry.
_FOLDERS = {
    "nodeset_configs": ("nodeset", "nodeset_name"),
    "nodeset_tpu_configs": ("nodeset_tpu", "nodeset_name"),
    "partition_configs": ("partitions", "partition_name"),
}
_PART = re.compile(rf"(?:{'|'.join(_FOLDERS)})/[^/.][^/]*\.yaml")
_BUCKET = re.compile(r"gs://([a-z0-9][-_.a-z0-9]*)((?:/[^/\s]+)*?)(?:/config\.yaml|/)?")
_MAX_FILES = 1000
_DOWNLOADS_AT_ONCE = 16


def read_cluster(source: Source, gcp_conn_id: str | None) -> tuple[Document, str]:
    """Return the configuration as one merged file would hold it, with the name that errors should use."""
    if _is_bucket(source):
        return _from_bucket(str(source).strip(), gcp_conn_id)
    if isinstance(source, str | os.PathLike) and str(source).strip() and os.path.isdir(config.resolve(source)):
        source = config.resolve(source) / _CORE
    document, origin = config.read(source, "cluster")
    if any(document.get(section) for section in ("nodeset", "nodeset_tpu")):
        return document, origin
    if os.path.isabs(origin) and (parts := _parts_in(Path(origin).parent)):
        return _merged(document, parts, str(Path(origin).parent)), origin
    if _is_bucket(address := document.get("bucket_path")):
        stored, origin = _from_bucket(str(address).strip(), gcp_conn_id)
        return {**document, **stored}, origin
    return document, origin


def folder_of(source: str | os.PathLike[str]) -> Path:
    """Return the folder in which to look for the files that go with a configuration."""
    path = config.resolve("slurm" if _is_bucket(source) else source)
    return path if os.path.isdir(path) else path.parent


def _is_bucket(source: object) -> bool:
    return isinstance(source, str) and source.lstrip().startswith("gs://")


def _parts_in(folder: Path) -> dict[str, Any]:
    names = [f"{name}/{path.name}" for name in _FOLDERS for path in sorted((folder / name).glob("*.yaml"))]
    return {name: documents.read_file(folder / name) for name in _chosen(names, str(folder))}


def _chosen(names: list[str], origin: str) -> list[str]:
    if len(chosen := list(filter(_PART.fullmatch, names))) > _MAX_FILES:
        raise WrongRequest(f"{origin}: it has more than {_MAX_FILES:,} nodesets and partitions")
    return chosen


def _merged(core: Document, parts: Mapping[str, Any], folder: str) -> Document:
    sections: dict[str, dict[str, Any]] = {section: {} for section, _ in _FOLDERS.values()}
    for name, entry in parts.items():
        section, key = _FOLDERS[name.partition("/")[0]]
        if not isinstance(entry, Mapping):
            raise WrongRequest(f"{folder}/{name}: write 'key: value' pairs at the top level")
        if (title := str(entry.get(key) or Path(name).stem)) in sections[section]:
            raise WrongRequest(f"{folder}/{name}: {key}: another file also defines {title}; delete one")
        sections[section][title] = entry
    for title, partition in sections["partitions"].items():
        for section in ("nodeset", "nodeset_tpu"):
            listed = partition.get(f"partition_{section}")
            if isinstance(listed, list) and (missing := [n for n in listed if str(n) not in sections[section]]):
                # Terraform writes the files one by one, so this may be gone at the next try.
                raise Unavailable(f"{folder}: the partition {title} needs {section}_configs/{missing[0]}.yaml")
    documents.check_limits(merged := {**core, **{name: found for name, found in sections.items() if found}}, folder)
    return merged


def _from_bucket(address: str, conn_id: str | None) -> tuple[Document, str]:
    if not (match := _BUCKET.fullmatch(address)):
        raise WrongRequest(f"cluster: write {address[:200]!r} like gs://my-bucket/my-cluster-files")
    if conn_id is None:
        raise Unavailable(f"{address} cannot be read without a Google connection")
    bucket, prefix = match[1], f"{match[2]}/".lstrip("/")
    folder = f"gs://{bucket}{match[2]}"
    texts = run_sync(patiently(partial(_download, bucket, prefix, conn_id, folder), tries=5))
    parts = {name: documents.parse(text, f"{folder}/{name}") for name, text in texts.items()}
    if not isinstance(core := parts.pop(_CORE), Mapping):
        raise WrongRequest(f"{folder}/{_CORE}: write 'key: value' pairs at the top level")
    return _merged(core, parts, folder), folder


async def _download(bucket: str, prefix: str, conn_id: str, folder: str) -> dict[str, str]:
    from mlfleet.slurm.google import NotFound
    from mlfleet.slurm.google.api import GoogleApi

    api, objects = GoogleApi("storage", conn_id), f"b/{bucket}/o"

    async def text_of(name: str) -> str:
        try:
            reply = await api.send("objects.get", "GET", f"{objects}/{quote(prefix + name, safe='')}", alt="media")
        except NotFound:
            raise TryAgain(f"{folder}/{name} was deleted while it was being read") from None
        return reply.text

    try:
        listed = await api.items("objects.list", "GET", objects, prefix=prefix, fields="items(name,size),nextPageToken")
    except WrongRequest as error:
        raise Unavailable(f"{folder}: {error}") from None
    sizes = {each["name"].removeprefix(prefix): int(each["size"]) for each in listed}
    if _CORE not in sizes:
        raise Unavailable(f"{folder}: it has no {_CORE}; give the bucket_path that the controller's own {_CORE} has")
    names = [_CORE, *_chosen(sorted(sizes), folder)]
    if large := [name for name in names if sizes[name] > documents.MAX_BYTES]:
        raise WrongRequest(f"{folder}/{large[0]}: it is larger than the limit of {documents.MAX_BYTES >> 20} MiB")
    return {name: text async for name, text in in_batches(text_of, names, _DOWNLOADS_AT_ONCE)}

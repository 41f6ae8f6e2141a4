"""Cloud TPU nodes. Their calls have no request id, and their operations have a shape of their own."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime

from mlfleet.sandbox.compute import errors, listing
from mlfleet.sandbox.compute.bulk import NAME
from mlfleet.sandbox.compute.cloud import ApiCall, Cloud, last
from mlfleet.sandbox.compute.errors import Json, Refusal, invalid

_VERSIONS = {"v2": "V2", "v3": "V3", "v4": "V4", "v5litepod": "V5LITE_POD", "v5p": "V5P", "v6e": "V6E"}
# These count chips in a type's name, and put up to eight in one VM. The others count cores, two to a chip.
_BY_CHIP = ("V5LITE_POD", "V6E")
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
_RESOURCE_EXHAUSTED = 8


def add(cloud: Cloud, path: str, body: Json, state: str, *, age: float = 0) -> Json:
    config = body.get("acceleratorConfig") or _config(body.get("acceleratorType", ""))
    if not re.fullmatch(r"\d+(x\d+){1,2}", config.get("topology", "")) or "type" not in config:
        raise invalid("acceleratorConfig needs a type and a topology")
    chips = math.prod(map(int, config["topology"].split("x")))
    workers = 1 if chips <= (8 if config["type"] in _BY_CHIP else 4) else chips // 4
    node = cloud.add(path, body, age=age)
    del node["selfLink"], node["creationTimestamp"]
    endpoints = [{"ipAddress": f"10.200.{len(cloud.created) % 256}.{2 + n}", "port": 8470} for n in range(workers)]
    created = datetime.fromtimestamp(time.time() - age, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")
    node.update(name=path, state=state, acceleratorConfig=config, networkEndpoints=endpoints, createTime=created)
    cloud.created.append(last(path))
    return node


def create(cloud: Cloud, call: ApiCall) -> Json:
    name, body = call.values.get("nodeId", ""), call.body
    if not NAME.fullmatch(name) or not body.get("runtimeVersion"):
        raise invalid("A node needs a valid nodeId and a runtimeVersion")
    if bool(body.get("acceleratorType")) == bool(body.get("acceleratorConfig")):
        raise invalid("Give exactly one of acceleratorType and acceleratorConfig")
    if cloud.find(path := f"{call.path}/{name}"):
        raise errors.already_exists(path)
    _check_quota(cloud)
    node = add(cloud, path, body, "CREATING")
    return _bring_up(cloud, call, node, undo=lambda: cloud.remove(node))


def start(cloud: Cloud, call: ApiCall) -> Json:
    node = _single(cloud, call, "STOPPED")
    _check_quota(cloud)
    node["state"] = "STARTING"
    return _bring_up(cloud, call, node, undo=lambda: node.update(state="STOPPED"))


def stop(cloud: Cloud, call: ApiCall) -> Json:
    node = _single(cloud, call, "READY")
    node["state"] = "STOPPING"
    return _operate(cloud, call, node, lambda: halt(cloud, node, "STOPPED"))


def delete(cloud: Cloud, call: ApiCall) -> Json:
    node = cloud.get(call.path)
    node["state"] = "DELETING"

    def finish() -> None:
        cloud.power_off(node)
        cloud.remove(node)

    return _operate(cloud, call, node, finish)


def halt(cloud: Cloud, node: Json, state: str) -> None:
    node["state"] = state
    cloud.power_off(node)


def list_nodes(cloud: Cloud, call: ApiCall) -> Json:
    zone = call.values["locationsId"]
    nodes = [
        node
        for path, node in cloud.resources["nodes"].items()
        if path.split("/")[1] == call.values["projectsId"] and cloud.visible(node)
        if zone in ("-", path.split("/")[3]) and path.split("/")[3] not in cloud.unreachable
    ]
    size = min(int(call.values.get("pageSize", 0)) or 100, 100)
    reply = listing.listed(nodes, {"maxResults": str(size), "pageToken": call.values.get("pageToken", "")}, "nodes")
    missing = sorted(each for each in cloud.unreachable if zone in ("-", each))
    return reply | ({"unreachable": missing} if missing else {})


def get_accelerator_type(cloud: Cloud, call: ApiCall) -> Json:
    return {"name": call.path, "type": last(call.path), "acceleratorConfigs": [_config(last(call.path))]}


def get_operation(cloud: Cloud, call: ApiCall) -> Json:
    if (operation := cloud.resources["tpuOperations"].get(call.path)) is None:
        raise errors.not_found(call.path)
    return operation


def _bring_up(cloud: Cloud, call: ApiCall, node: Json, undo: Callable[[], None]) -> Json:
    zone = call.values["locationsId"]
    if has_room := cloud.room(zone) >= 1:
        cloud.occupy(node, zone)

    def finish() -> Json | None:
        if not has_room:
            undo()
            return {"code": _RESOURCE_EXHAUSTED, "message": f'There is no more capacity in the zone "{zone}"'}
        if node["state"] != "DELETING":
            node["state"] = "READY"
            cloud.power_on(node)
        return None

    return _operate(cloud, call, node, finish)


def _operate(cloud: Cloud, call: ApiCall, node: Json, finish: Callable[[], Json | None]) -> Json:
    path = f"{call.scope}/operations/operation-{cloud.new_id()}"
    metadata = {"target": node["name"], "verb": call.name.rpartition(".")[2], "apiVersion": "v2"}
    operation: Json = {"name": path, "done": False, "metadata": metadata}
    cloud.resources["tpuOperations"][path] = operation

    def end() -> None:
        error = finish()
        response = {} if metadata["verb"] == "delete" else dict(node)
        operation.update({"error": error} if error else {"response": response}, done=True)

    cloud.later(end)
    return operation


def _single(cloud: Cloud, call: ApiCall, state: str) -> Json:
    node = cloud.get(call.path.rpartition(":")[0])
    if len(node["networkEndpoints"]) > 1:
        raise invalid("This operation is not supported on TPU Pod nodes")
    if node["state"] != state:
        raise invalid(f"The node is {node['state']}, and must be {state}")
    return node


def _check_quota(cloud: Cloud) -> None:
    if not cloud.quota_left():
        raise Refusal(429, "quotaExceeded", f"Quota limit 'TPUsPerProjectPerZone' has been exceeded: {cloud.quota}")


def _config(accelerator_type: str) -> Json:
    family, _, size = accelerator_type.partition("-")
    version = _VERSIONS.get(family)
    chips = int(size) // (1 if version in _BY_CHIP else 2) if size.isdigit() else 0
    topology = (_CUBIC if version in ("V4", "V5P") else _FLAT).get(chips)
    if not version or not topology:
        raise errors.not_found(f"acceleratorTypes/{accelerator_type}")
    return {"type": version, "topology": topology}

"""Get, list and aggregated list, which work alike for every kind of resource."""

from __future__ import annotations

import re

from mlfleet.sandbox.compute import errors, listing
from mlfleet.sandbox.compute.cloud import LINK, ApiCall, Cloud, last, zones_of
from mlfleet.sandbox.compute.errors import Json, Refusal

_GPUS = re.compile(r"a\d\w*-\w+-(\d+)g")
_NO_RESULTS = {"warning": {"code": "NO_RESULTS_ON_PAGE", "message": "There are no results for scope on this page."}}


def get(cloud: Cloud, call: ApiCall) -> Json:
    _check_reachable(cloud, call)
    if not cloud.visible(resource := cloud.get(call.path)):
        raise errors.not_found(call.path)
    return resource


def wait(cloud: Cloud, call: ApiCall) -> Json:
    """Return at once, finished or not, as the service may."""
    return cloud.get(call.parent)


def list_all(cloud: Cloud, call: ApiCall) -> Json:
    _check_reachable(cloud, call)
    if call.parent != call.scope and "/global/" not in call.path:
        cloud.get(call.parent)
    return listing.listed(filter(cloud.visible, cloud.under(call.path)), call.values)


def aggregated_list(cloud: Cloud, call: ApiCall) -> Json:
    """List by scope. Zones that cannot be reached are left out of a reply that is still a 200."""
    kind, project = last(call.path), f"projects/{call.values['project']}/"
    found, more = listing.page((each for path, each in cloud.resources[kind].items() if project in path), call.values)
    items: Json = {"zones/europe-north1-a": _NO_RESULTS}
    for resource in filter(cloud.visible, found):
        scope = (resource.get("zone") or resource.get("region") or "global").rpartition(project)[2]
        if items.get(scope, _NO_RESULTS) is _NO_RESULTS:
            items[scope] = {kind: []}
        items[scope][kind].append(resource)
    missing = [f"zones/{zone}" for zone in sorted(cloud.unreachable)]
    items |= {scope: {"warning": {"code": "UNREACHABLE", "message": f"{scope} is unreachable."}} for scope in missing}
    return {"items": items} | more | ({"unreachables": missing} if missing else {})


def get_region(cloud: Cloud, call: ApiCall) -> Json:
    zones = [f"{LINK}projects/{call.values['project']}/zones/{zone}" for zone in zones_of(call.values["region"])]
    return {"name": call.values["region"], "status": "UP", "zones": zones, "selfLink": LINK + call.path}


def get_machine_type(cloud: Cloud, call: ApiCall) -> Json:
    name = last(call.path)
    machine: Json = {"name": name, "zone": call.values["zone"], "selfLink": LINK + call.path}
    if last_part := re.search(r"-(\d+)$", name):
        machine["guestCpus"] = int(last_part[1])
    if gpus := _GPUS.match(name):
        machine["accelerators"] = [{"guestAcceleratorType": "nvidia", "guestAcceleratorCount": int(gpus[1])}]
    return machine


def _check_reachable(cloud: Cloud, call: ApiCall) -> None:
    if call.values.get("zone") in cloud.unreachable:
        raise Refusal(503, "backendError", f"The zone '{call.values['zone']}' is unavailable")

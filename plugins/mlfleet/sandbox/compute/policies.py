"""Regional resource policies."""

from __future__ import annotations

from mlfleet.sandbox.compute import errors
from mlfleet.sandbox.compute.cloud import ApiCall, Cloud, path_of
from mlfleet.sandbox.compute.errors import Json, Refusal


def insert(cloud: Cloud, call: ApiCall) -> Json:
    if not call.body.get("name") or not any(key.endswith("Policy") for key in call.body):
        raise errors.invalid("A resource policy needs a name and one kind of policy.")
    if cloud.find(path := f"{call.path}/{call.body['name']}"):
        raise errors.already_exists(path)
    policy = cloud.add(path, call.body | {"kind": "compute#resourcePolicy", "status": "CREATING"})
    return cloud.operate(call, path, lambda: policy.update(status="READY"))


def delete(cloud: Cloud, call: ApiCall) -> Json:
    policy = cloud.get(call.path)
    path = path_of(policy["selfLink"])
    for user in [*cloud.resources["instances"].values(), *cloud.resources["instanceGroupManagers"].values()]:
        used = user.get("resourcePolicies", [])
        if path in map(path_of, used.values() if isinstance(used, dict) else used):
            message = f"The resource_policy resource '{path}' is already being used by '{path_of(user['selfLink'])}'"
            raise Refusal(400, "resourceInUseByAnotherResource", message)
    policy["status"] = "DELETING"
    return cloud.operate(call, path, lambda: cloud.remove(policy))

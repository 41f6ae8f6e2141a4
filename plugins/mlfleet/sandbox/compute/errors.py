"""Google's two shapes of error: a refused request, and an entry in a failed operation."""

from __future__ import annotations

from typing import Any

from mlfleet.sandbox.server import Response

Json = dict[str, Any]

_STATUS = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    429: "RESOURCE_EXHAUSTED",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
}
_HTTP_STATUS_OF = {
    "QUOTA_EXCEEDED": 403,
    "RESOURCE_ALREADY_EXISTS": 409,
    "RESOURCE_NOT_FOUND": 404,
    "VM_MIN_COUNT_NOT_REACHED": 503,
    "ZONE_RESOURCE_POOL_EXHAUSTED": 503,
}


class Refusal(Exception):
    """The request is refused at once and has no effect."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    def response(self, *, tpu: bool = False) -> Response:
        error: Json = {"code": self.status, "message": str(self)}
        if tpu:
            error["status"] = _STATUS.get(self.status, "INTERNAL")
        else:
            domain = "usageLimits" if self.reason in ("rateLimitExceeded", "quotaExceeded") else "global"
            error["errors"] = [{"message": str(self), "domain": domain, "reason": self.reason}]
        return Response.json({"error": error}, self.status)


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid", message)


def not_found(path: str) -> Refusal:
    return Refusal(404, "notFound", f"The resource '{path}' was not found")


def already_exists(path: str) -> Refusal:
    return Refusal(409, "alreadyExists", f"The resource '{path}' already exists")


def stockout(zone_path: str) -> Json:
    message = f"The zone '{zone_path}' does not have enough resources available to fulfill the request."
    return {"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": message}


def over_quota(limit: float, region: str) -> Json:
    info = {
        "metricName": "compute.googleapis.com/instances",
        "limitName": "INSTANCES-per-project-region",
        "limit": limit,
        "dimensions": {"region": region},
    }
    message = f"Quota 'INSTANCES' exceeded.  Limit: {limit:.1f} in region {region}."
    return {"code": "QUOTA_EXCEEDED", "message": message, "errorDetails": [{"quotaInfo": info}]}


def failure(errors: list[Json]) -> Json:
    """Return the fields that turn a finished operation into a failed one."""
    if not errors:
        return {}
    return {"error": {"errors": errors}, "httpErrorStatusCode": _HTTP_STATUS_OF.get(errors[0]["code"], 400)}

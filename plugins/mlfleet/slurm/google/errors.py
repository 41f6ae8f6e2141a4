"""Google's refusals, from an HTTP reply or a finished operation, sorted by the reaction they need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

import httpx
from pydantic import BaseModel, ConfigDict

from mlfleet.core.errors import FleetError, NoCapacity, WrongRequest

_RATE_REASONS = frozenset({"rateLimitExceeded", "userRateLimitExceeded", "RATE_LIMIT_EXCEEDED"})
_SUMMARY = "VM_MIN_COUNT_NOT_REACHED"
_QUOTA = "QUOTA_EXCEEDED"
_STOCKOUTS = ("RESOURCE_POOL_EXHAUSTED", "RESOURCE_EXHAUSTED", "INSUFFICIENT_CAPACITY", "STOCKOUT")
_RPC_CODES = {3: "INVALID_ARGUMENT", 5: "NOT_FOUND", 6: "ALREADY_EXISTS", 7: "PERMISSION_DENIED"} | {
    8: "RESOURCE_EXHAUSTED",
    9: "FAILED_PRECONDITION",
    13: "INTERNAL",
}
_MAX_MESSAGE = 300


class NotFound(WrongRequest):
    """HTTP 404."""


class Forbidden(WrongRequest):
    """HTTP 403, for want of a permission."""


class AlreadyExists(WrongRequest):
    """The name is taken. Look at what holds it before calling that success."""


class InUse(WrongRequest):
    """Another resource still uses it, or an operation on it has not finished."""


class Cause(BaseModel):
    """Why something could not be made."""

    model_config = ConfigDict(frozen=True)

    code: str
    message: str = ""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else self.code

    @property
    def is_stockout(self) -> bool:
        """Another zone may have room."""
        return self.code == _SUMMARY or any(word in self.code for word in _STOCKOUTS)

    @property
    def is_exhaustion(self) -> bool:
        """Asking again soon would end the same way."""
        return self.is_stockout or self.code == _QUOTA

    @property
    def is_summary(self) -> bool:
        return self.code == _SUMMARY

    @property
    def is_name_taken(self) -> bool:
        return self.code.endswith("ALREADY_EXISTS")

    @classmethod
    def of(cls, error: FleetError) -> Self:
        return cls(code=error.details.get("code") or error.kind.upper(), message=_brief(str(error)))


def causes_in(error: Mapping[str, Any] | None) -> tuple[Cause, ...]:
    """Read the ``error`` of a Compute operation, a resize request or a TPU operation."""
    if not error:
        return ()
    entries = error.get("errors") or [{**error, "code": _RPC_CODES.get(error.get("code", 0), "UNKNOWN")}]
    return tuple(Cause(code=each.get("code", "UNKNOWN"), message=_brief(each.get("message", ""))) for each in entries)


def real_cause(causes: Iterable[Cause]) -> Cause | None:
    """Choose the one to report. Compute Engine lists "minimum count not reached" before the reason for it."""
    return min(causes, key=lambda cause: cause.is_summary, default=None)


def is_throttle(response: httpx.Response) -> bool:
    # Compute Engine throttles with 403. Cloud TPU uses 429 both for its rate and for a full quota.
    if response.status_code not in (httpx.codes.FORBIDDEN, httpx.codes.TOO_MANY_REQUESTS):
        return False
    error = _error_in(response)
    if _reasons(error) & _RATE_REASONS:
        return True
    message = str(error.get("message", "")).lower()
    exhausted = "capacity" in message or ("quota" in message and "per minute" not in message)
    return response.status_code == httpx.codes.TOO_MANY_REQUESTS and not exhausted


def is_outage(response: httpx.Response) -> bool:
    return response.status_code >= 500 and not _stockout_in(_error_in(response))


def refusal(call: str, conn_id: str, response: httpx.Response) -> FleetError:
    """Translate a reply that is neither a success, a throttle nor an outage."""
    error, status = _error_in(response), response.status_code
    reasons = _reasons(error)
    message = f"{call}: {_brief(str(error.get('message') or f'HTTP {status}'))}"
    if reasons & {"quotaExceeded", _QUOTA}:
        return NoCapacity(message, details={"code": _QUOTA})
    if status == httpx.codes.TOO_MANY_REQUESTS or _stockout_in(error):
        return NoCapacity(message, details={"code": _stockout_in(error) or "RESOURCE_EXHAUSTED"})
    if reasons & {"resourceInUseByAnotherResource", "resourceNotReady"}:
        return InUse(message, details={"code": "RESOURCE_IN_USE"})
    if "alreadyExists" in reasons or error.get("status") == "ALREADY_EXISTS":
        return AlreadyExists(message, details={"code": "RESOURCE_ALREADY_EXISTS"})
    if status == httpx.codes.NOT_FOUND:
        return NotFound(message, details={"code": "NOT_FOUND"})
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        kind = Forbidden if status == httpx.codes.FORBIDDEN else WrongRequest
        fix = f"check the credentials and permissions of connection {conn_id!r}"
        return kind(f"{message}; {fix}", details={"code": "PERMISSION_DENIED"})
    return WrongRequest(message, details={"code": "INVALID_ARGUMENT"})


def _error_in(response: httpx.Response) -> Mapping[str, Any]:
    try:
        error = response.json()["error"]
    except (ValueError, KeyError, TypeError):
        return {}
    return error if isinstance(error, Mapping) else {}


def _reasons(error: Mapping[str, Any]) -> set[str]:
    return {str(each.get("reason")) for each in (*error.get("errors", ()), *error.get("details", ()))}


def _stockout_in(error: Mapping[str, Any]) -> str | None:
    return next((reason for reason in sorted(_reasons(error)) if Cause(code=reason).is_stockout), None)


def _brief(message: str) -> str:
    return " ".join(message.split())[:_MAX_MESSAGE]

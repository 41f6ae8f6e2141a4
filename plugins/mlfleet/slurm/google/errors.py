"""Google's refusals, from an HTTP reply or a finished operation, sorted by the reaction they need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import httpx

from mlfleet.core.clients.http import json_object
from mlfleet.core.errors import FleetError, NoCapacity, Unavailable, WrongRequest
from mlfleet.core.frozen import Frozen

# A reply spells a reason "rateLimitExceeded", and an operation "RATE_LIMIT_EXCEEDED". These match the second form.
_THROTTLE = re.compile(
    r".*RATE_(LIMIT_)?EXCEEDED.*|CONCURRENT_(LIMIT|OPERATIONS_QUOTA)_EXCEEDED|SERVING_LIMIT_EXCEEDED"
)
_OUTAGE = re.compile(r"INTERNAL(_ERROR)?|BACKEND_ERROR|(SERVICE_)?UNAVAILABLE.*")
_STOCKOUT = re.compile(r".*(RESOURCE_(POOL_)?EXHAUSTED|INSUFFICIENT_CAPACITY|CAPACITY_INSUFFICIENT|STOCKOUT).*")
#: A limit of the project or the region, which no other zone escapes.
_LIMIT = re.compile(r".*(QUOTA_EXCEEDED|IP_SPACE_EXHAUSTED).*|(DAILY_)?LIMIT_EXCEEDED")
#: Shortages that come under a general reason, such as "conditionNotMet": those of a zone, then of a reservation.
_STOCKOUT_TEXT = re.compile(
    r"not have enough resources available|is currently unavailable in|not have available resources"
)
SHORTFALL = "VM_MIN_COUNT_NOT_REACHED"
_RPC_CODES = {3: "INVALID_ARGUMENT", 5: "NOT_FOUND", 6: "ALREADY_EXISTS", 7: "PERMISSION_DENIED"} | {
    8: "RESOURCE_EXHAUSTED",
    9: "FAILED_PRECONDITION",
    13: "INTERNAL",
    14: "UNAVAILABLE",
}
_MAX_MESSAGE = 300


class NotFound(WrongRequest):
    """HTTP 404."""


class Forbidden(Unavailable):
    """HTTP 403, for want of a permission."""


class AlreadyExists(WrongRequest):
    """The name is taken. Look at what holds it before calling that success."""


class InUse(WrongRequest):
    """Another resource still uses it, or an operation on it has not finished."""


class GoogleCause(Frozen):
    """Why something could not be made."""

    code: str
    message: str = ""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else self.code

    @property
    def is_stockout(self) -> bool:
        """Another zone may have room."""
        return self.is_summary or bool(_STOCKOUT.fullmatch(self.code) or _STOCKOUT_TEXT.search(self.message))

    @property
    def is_exhaustion(self) -> bool:
        """Asking again soon would end the same way."""
        return self.is_stockout or (bool(_LIMIT.fullmatch(self.code)) and not self.is_passing)

    @property
    def is_passing(self) -> bool:
        """Asking again may well work."""
        return bool(_THROTTLE.fullmatch(self.code) or _OUTAGE.fullmatch(self.code)) and not self.is_stockout

    @property
    def is_summary(self) -> bool:
        return self.code == SHORTFALL

    @property
    def is_name_taken(self) -> bool:
        return self.code.endswith("ALREADY_EXISTS")

    @classmethod
    def of(cls, error: FleetError) -> Self:
        return cls(code=error.details.get("code") or error.kind.upper(), message=_brief(str(error)))


def causes_in(error: Mapping[str, Any] | None) -> tuple[GoogleCause, ...]:
    """Read the ``error`` of a Compute operation, a resize request or a TPU operation."""
    if not error:
        return ()
    entries = error.get("errors") or [{**error, "code": _RPC_CODES.get(error.get("code", 0), "UNKNOWN")}]
    return tuple(
        GoogleCause(code=_code(each.get("code", "UNKNOWN")), message=_brief(each.get("message", "")))
        for each in entries
    )


def real_cause(causes: Iterable[GoogleCause]) -> GoogleCause | None:
    """Choose the one to report. Compute Engine lists "minimum count not reached" before the reason for it."""
    return min(causes, key=lambda cause: cause.is_summary, default=None)


def is_throttle(response: httpx.Response) -> bool:
    # Compute Engine throttles with 403. Cloud TPU uses 429 both for its rate and for a full quota.
    if response.status_code not in (httpx.codes.FORBIDDEN, httpx.codes.TOO_MANY_REQUESTS):
        return False
    error = _error_in(response)
    if any(map(_THROTTLE.fullmatch, _reasons(error))):
        return True
    message = str(error.get("message", "")).lower()
    exhausted = "capacity" in message or ("quota" in message and "per minute" not in message)
    return response.status_code == httpx.codes.TOO_MANY_REQUESTS and not exhausted


def is_outage(response: httpx.Response) -> bool:
    return response.status_code >= 500 and not _shortage_in(_error_in(response))


def refusal(call: str, conn_id: str, response: httpx.Response) -> FleetError:
    """Translate a reply that is neither a success, a throttle nor an outage."""
    error, status = _error_in(response), response.status_code
    reasons = _reasons(error)
    message = f"{call}: {_brief(str(error.get('message') or f'HTTP {status}'))}"
    if (shortage := _shortage_in(error)) or status == httpx.codes.TOO_MANY_REQUESTS:
        return NoCapacity(message, details={"code": shortage or "RESOURCE_EXHAUSTED"})
    if reasons & {"RESOURCE_IN_USE_BY_ANOTHER_RESOURCE", "RESOURCE_NOT_READY"}:
        return InUse(message, details={"code": "RESOURCE_IN_USE"})
    if reasons & {"ALREADY_EXISTS", "RESOURCE_ALREADY_EXISTS"} or error.get("status") == "ALREADY_EXISTS":
        return AlreadyExists(message, details={"code": "RESOURCE_ALREADY_EXISTS"})
    if status == httpx.codes.NOT_FOUND:
        return NotFound(message, details={"code": "NOT_FOUND"})
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        kind = Forbidden if status == httpx.codes.FORBIDDEN else Unavailable
        fix = f"check the credentials and permissions of connection {conn_id!r}"
        return kind(f"{message}; {fix}", details={"code": "PERMISSION_DENIED"})
    return WrongRequest(message, details={"code": "INVALID_ARGUMENT"})


def _error_in(response: httpx.Response) -> Mapping[str, Any]:
    return error if isinstance(error := (json_object(response) or {}).get("error"), Mapping) else {}


def _reasons(error: Mapping[str, Any]) -> set[str]:
    return {_code(str(each.get("reason"))) for each in (*error.get("errors", ()), *error.get("details", ()))}


def _code(reason: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", reason).upper()


def _shortage_in(error: Mapping[str, Any]) -> str | None:
    causes = (GoogleCause(code=reason, message=str(error.get("message", ""))) for reason in sorted(_reasons(error)))
    return next((cause.code for cause in causes if cause.is_exhaustion), None)


def _brief(message: str) -> str:
    return " ".join(message.split())[:_MAX_MESSAGE]

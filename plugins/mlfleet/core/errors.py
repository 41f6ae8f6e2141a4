"""Errors, sorted by the reaction they need. Hooks translate SDK errors into these, once."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from mlfleet.core.secrets import hide


class FleetError(Exception):
    """A failure that can cross from the triggerer to a worker. Known secrets are starred out of its message.

    :param retryable: whether Airflow may retry the task; the default depends on the class.
    :param details: plain JSON for downstream tasks, published in the ``outcome`` XCom. No secrets.
    """

    kind: ClassVar[str] = "error"
    retryable: bool = True

    def __init__(
        self, message: str, *, retryable: bool | None = None, details: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(hide(message))
        self.details = dict(details or {})
        if retryable is not None:
            self.retryable = retryable

    def with_details(self, **more: Any) -> FleetError:
        """Return a copy that has more details."""
        other = copy.copy(self)
        other.details = self.details | more
        return other

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "message": str(self), "retryable": self.retryable, "details": self.details}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> FleetError:
        error_class = _BY_KIND.get(data["kind"], FleetError)
        return error_class(data["message"], retryable=data["retryable"], details=data["details"])


class TryAgain(FleetError):
    """The service is briefly away. A write that raised this may still have taken effect."""

    kind = "try_again"


class Throttled(TryAgain):
    """The service refused the call for its rate, so the call had no effect."""


class NoCapacity(FleetError):
    """The machines could not be had: a stockout, a full quota or a queue that never moved."""

    kind = "no_capacity"


class WrongRequest(FleetError):
    """The input, the connection or the permissions are wrong. Before any work exists, it fails the task for good."""

    kind = "wrong_request"
    retryable = False


class Unavailable(WrongRequest):
    """A file, a connection, a credential or a permission is not there. Once work is under way, it is waited for."""


class CannotSee(FleetError):
    """The task could not read its work or its request. The work may be healthy, so it is left for the retry."""

    kind = "cannot_see"


class WorkFailed(FleetError):
    """The remote work failed, or someone else stopped or lost it."""

    kind = "work_failed"


class TimedOut(FleetError):
    """The task's deadline passed."""

    kind = "timed_out"


@contextmanager
def prefixed(where: str) -> Iterator[None]:
    """Say which file or argument a ``WrongRequest`` from inside the block is about."""
    try:
        yield
    except WrongRequest as error:
        raise (Unavailable if isinstance(error, Unavailable) else WrongRequest)(f"{where}{error}") from None


_BY_KIND = {cls.kind: cls for cls in (TryAgain, NoCapacity, WrongRequest, CannotSee, WorkFailed, TimedOut)}

"""A job, a model, an endpoint config or an endpoint. SageMaker's calls and replies have one shape for them all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Self

LIVE_STATUSES = ("InProgress", "Stopping")
#: SageMaker refuses to delete an endpoint in these.
_BUSY_STATUSES = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


class Kind(StrEnum):
    """The kinds that are not jobs, in the order in which they are deleted. A job's is ``Api.kind``."""

    ENDPOINT = "Endpoint"
    CONFIG = "EndpointConfig"
    MODEL = "Model"

    @property
    def name_key(self) -> str:
        return f"{self}Name"


@dataclass(frozen=True)
class Resource:
    """One look at it. A listing carries no ``description``, so an ending is never taken from one."""

    name: str
    arn: str
    created_at: datetime
    status: str
    secondary: str = ""
    description: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: As in ``Describe<kind>`` and ``<kind>Name``.
    kind: str = "TrainingJob"

    @classmethod
    def read(cls, kind: str, reply: Mapping[str, Any], *, described: bool) -> Self:
        return cls(
            reply[f"{kind}Name"],
            reply[f"{kind}Arn"],
            reply["CreationTime"].astimezone(UTC),
            reply.get(f"{kind}Status", ""),
            reply.get("SecondaryStatus", ""),
            {key: value for key, value in reply.items() if key != "ResponseMetadata"} if described else {},
            kind,
        )

    def is_from(self, created_at: datetime) -> bool:
        """Tell it from a later one of the same name. List and Describe may round the time differently."""
        return abs((self.created_at - created_at).total_seconds()) < 1

    @property
    def in_progress(self) -> bool:
        """Whether its status will change by itself."""
        return self.status in (_BUSY_STATUSES if self.kind == Kind.ENDPOINT else LIVE_STATUSES)

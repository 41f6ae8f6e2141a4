"""Tickets, and the ledger that says which of them hold instances."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated, Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field

from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.frozen import Frozen
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.core.inputs import config
from mlfleet.core.inputs.fields import matching
from mlfleet.core.jobs.lease import JobRef

RecordT = TypeVar("RecordT", bound=BaseModel)

FORMAT = 1
TIME_FORMAT = "%Y-%m-%d-%H-%M-%S"
DEFAULT_LEASE = 1800.0
DEFAULT_AGEING = 300.0
MAX_INSTANCES = 100_000
#: A grant that its waiter has not noticed by then is taken back.
ACCEPT_WINDOW = timedelta(minutes=3)
#: Old executors never renew. They get an hour to start, and then the longest that a CodeBuild build can last.
FOREIGN_START_WINDOW = timedelta(hours=1)
FOREIGN_LEASE = timedelta(hours=36)
_HISTORY = 20
_OUR_NAME = re.compile(r"mlf-[a-z0-9-]*[0-9a-f]{16}(x\d+)?_[\d-]{19}")


BucketName = Annotated[
    str, BeforeValidator(matching(r"[A-Za-z0-9._-]{3,255}", "give a bucket's name, without s3:// or a path"))
]
InstanceType = Annotated[
    str, BeforeValidator(matching(r"[a-z0-9][a-z0-9.-]{0,63}", "give an instance type, such as ml.g5.12xlarge"))
]
#: No hyphen: it follows the instance type, after one, in the pool's name.
JobType = Annotated[
    str, BeforeValidator(matching(r"[A-Za-z0-9_]{1,64}", "give one word of letters, digits and _, such as training"))
]
Instances = Annotated[int, Field(ge=1, le=MAX_INSTANCES)]
Priority = Annotated[int, Field(ge=-100, le=100)]


class Status(StrEnum):
    """The statuses of the established format, in the only order in which a ticket may take them."""

    PREPARING = "preparing"
    RUNNING = "running"
    COMPLETED = "completed"
    RUNTIME_ERROR = "runtimeError"

    @property
    def final(self) -> bool:
        return self in (Status.COMPLETED, Status.RUNTIME_ERROR)

    @property
    def rank(self) -> int:
        return list(Status).index(self)

    @classmethod
    def parse(cls, value: object) -> Status:
        try:
            return cls(str(value).strip())
        except ValueError:
            raise UnknownStatus(f"status: {str(value)[:100]!r} is unknown; give one of {', '.join(cls)}") from None


class UnknownStatus(WrongRequest, ValueError):
    """Also a ``ValueError``, which is what old executors catch."""


class Reason(StrEnum):
    """Why a ticket ended. It goes into a dead letter's key, where a hyphen would mislead old readers."""

    RELEASED = "released"
    EXCHANGED = "exchanged"
    #: By its own task, which leaves no dead letter.
    WITHDRAWN = "withdrawn"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    LAPSED = "lapsed"
    OVER_LIMIT = "overLimit"
    DUPLICATE = "duplicatePR"


class PoolRef(Frozen):
    """Where a pool is."""

    bucket: BucketName
    instance_type: InstanceType
    job_type: JobType
    aws_conn_id: str | None = DEFAULT_CONN_ID
    region_name: str | None = None

    @classmethod
    def at(cls, aws: Aws, bucket: str, instance_type: str, job_type: str) -> PoolRef:
        place = {"bucket": bucket, "instance_type": instance_type, "job_type": job_type}
        return config.validate(PoolRef, place | {"aws_conn_id": aws.conn_id, "region_name": aws.region_name}, "pool")

    @property
    def pool(self) -> str:
        return f"{self.instance_type}-{self.job_type}"

    @property
    def aws(self) -> Aws:
        return Aws(conn_id=self.aws_conn_id, region_name=self.region_name)


class QueueEntry(Frozen):
    """What admission needs to know of a ticket. For ours, all of it is in the ticket's key in the queue."""

    name: str
    instances: Instances
    arrived_at: AwareDatetime
    priority: int = 0
    lease: float = FOREIGN_LEASE.total_seconds()
    #: Fingerprints of the DAG run, and of the ticket's ``duplicate_key``.
    run: str = ""
    duplicate: str = ""
    #: When an old requester's ticket times out. Ours are timed by their tasks.
    give_up_at: AwareDatetime | None = None

    @property
    def foreign(self) -> bool:
        return not is_ours(self.name)


class Ticket(PoolRef):
    """What ``AcquireTicketOperator`` returns: enough to reach the ticket from any task."""

    system: Literal["pool"] = "pool"
    format: Literal[1] = 1
    name: str = Field(pattern=f"^{_OUR_NAME.pattern}$")
    instances: Instances
    priority: Priority = 0
    lease: float = Field(default=DEFAULT_LEASE, gt=0)
    duplicate_key: str = ""
    owner: Owner
    requested_at: AwareDatetime
    granted_at: AwareDatetime | None = None
    queue_seconds: float | None = None
    #: How many exchanges lie between the first ticket and this one.
    exchanges: int = 0
    #: No work but a job can be under it: a task took it for its own job, or ``airflow tasks test`` took it.
    one_job: bool = False

    @classmethod
    def parse(cls, value: object) -> Ticket:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = config.read(value, "ticket")[0]
        if not isinstance(value, Mapping) or value.get("system") != "pool":
            raise WrongRequest("ticket: this is not a ticket; pass the output of an AcquireTicketOperator")
        _refuse_newer(value.get("format"), "ticket")
        return config.validate(cls, value, "ticket")

    @property
    def entry(self) -> QueueEntry:
        return QueueEntry(
            name=self.name,
            instances=self.instances,
            arrived_at=self.requested_at,
            priority=self.priority,
            lease=self.lease,
            run=self.owner.run_key,
            duplicate=fingerprint(self.duplicate_key) if self.duplicate_key else "",
        )

    @property
    def longest_pause(self) -> float:
        """However long the poll interval, a waiter has to notice a grant before it lapses."""
        return min(ACCEPT_WINDOW.total_seconds(), self.lease) / 3

    def waited(self, until: datetime) -> float:
        return round(max((until - self.requested_at).total_seconds(), 0.0), 3)

    def exchanged_for(self, instance_type: str, instances: int) -> Ticket:
        """Return the successor in another type's pool. It keeps the arrival time: the wait has been served."""
        stem, _, time = self.name.rpartition("_")
        name = f"{stem.removesuffix(f'x{self.exchanges}')}x{self.exchanges + 1}_{time}"
        changes = {"name": name, "instance_type": instance_type, "instances": instances, "duplicate_key": ""}
        return Ticket.parse(self.model_dump() | changes | {"exchanges": self.exchanges + 1})


def ticket_name(owner: Owner, generation: int, at: datetime, label: str = "") -> str:
    """Return a name that old readers can parse: no ``.``, ``#`` or ``/``, and the time at the end.

    :param label: what the ticket is for, in place of the DAG and the task.
    """
    words = _words(label[:64]) or _words(f"{owner.dag_id[:24]}-{owner.task_id[-24:]}")
    words += [str(owner.map_index)] if owner.map_index >= 0 else []
    unique = fingerprint([owner.key, generation, at.timestamp()])
    return f"{'-'.join(['mlf', *words, _digest(owner.home), unique])}_{at.astimezone(UTC):{TIME_FORMAT}}"


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def is_ours(name: str) -> bool:
    return _OUR_NAME.fullmatch(name) is not None


def first_name(name: str) -> str:
    """Return the name that a ticket had before any exchange."""
    return re.sub(r"x[0-9]+_", "_", name)


def is_from(name: str, homes: Collection[str]) -> bool:
    """Tell by the name, since nothing else that a finished ticket leaves behind says whose it was."""
    return is_ours(name) and name.partition("_")[0].split("-")[-2] in map(_digest, homes)


def _digest(home: str) -> str:
    return fingerprint(home, 6)


class Ending(Frozen):
    reason: Reason
    status: Status = Status.RUNTIME_ERROR
    successor: Ticket | None = None


class Holder(Frozen):
    """A ticket that holds instances. Its times are the store's, so hosts' clocks cannot cut a lease short."""

    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    entry: QueueEntry
    granted_at: AwareDatetime
    expires_at: AwareDatetime
    #: Its waiter has seen the grant, so the whole lease applies.
    accepted: bool = False
    status: Status = Status.PREPARING
    job: JobRef | None = None
    #: Counts the Creates announced on it, so that what was learned about a job is not applied to a later Create.
    starts: int = Field(default=0, alias="claims")
    last_start_at: AwareDatetime | None = Field(default=None, alias="claimed_at")
    #: It takes no more jobs, and ends like this once its job has.
    closing: Ending | None = None

    @property
    def by_hand(self) -> bool:
        """It was moved to ``running`` by hand, so its work is not a job that could be asked about."""
        return self.status is Status.RUNNING and self.job is None

    def expired(self, now: datetime) -> bool:
        return now > self.expires_at

    def renewed(self, now: datetime) -> Holder:
        return self.but(accepted=True, expires_at=now + timedelta(seconds=self.entry.lease))


class Tombstone(Frozen):
    """A ticket that has ended. It stays until its key has left the queue, or it would be granted again."""

    entry: QueueEntry
    ending: Ending
    at: AwareDatetime
    #: Its last status, if it ever held instances.
    held: Status | None = None
    #: Set for a foreign ticket once its keys are written. For ours, the queue key's absence says so.
    tidy: bool = False
    #: It was taken away from a run that may have been working on it, and no job is there to notice.
    cut_short: bool = False


class Ledger(BaseModel):
    """The one object that decides a pool's admission. It changes only by compare-and-swap."""

    format: Literal[1] = 1
    revision: int = 0
    #: Equal bytes give an equal ETag, so no two writes may be alike.
    nonce: str = ""
    limit: int = Field(ge=0)
    #: Seconds of waiting that are worth one step of priority.
    ageing: float = DEFAULT_AGEING
    holders: dict[str, Holder]
    ended: dict[str, Tombstone] = Field(default_factory=dict)
    #: For how many seconds the latest tickets were held.
    history: list[float] = Field(default_factory=list)

    @property
    def in_use(self) -> int:
        return sum(holder.entry.instances for holder in self.holders.values())

    def draft(self) -> Ledger:
        parts = {"holders": dict(self.holders), "ended": dict(self.ended), "history": list(self.history)}
        return self.model_copy(update=parts)

    def end(self, entry: QueueEntry, ending: Ending, now: datetime) -> Tombstone:
        """Free the ticket's instances, if it holds any. The first ending that a ticket was given stands."""
        if entry.name not in self.ended:
            held, cut_short = None, False
            if holder := self.holders.pop(entry.name, None):
                entry, ending, held = holder.entry, holder.closing or ending, holder.status
                taken = ending.reason in (Reason.LAPSED, Reason.CANCELLED)
                cut_short = taken and holder.accepted and holder.job is None and not entry.foreign
                if ending.reason is Reason.RELEASED:
                    self.history = [*self.history, (now - holder.granted_at).total_seconds()][-_HISTORY:]
            self.ended[entry.name] = Tombstone(entry=entry, ending=ending, at=now, held=held, cut_short=cut_short)
        return self.ended[entry.name]


class Unreadable(WrongRequest):
    """A record of ours is damaged or from a newer release. It is left as it is."""


def parse_record(model: type[RecordT], body: bytes, origin: str) -> RecordT:
    try:
        data = json.loads(body)
        _refuse_newer(data["format"], origin)
        return model.model_validate(data)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Unreadable(f"{origin} is damaged, and was left as it is; restore an earlier version of it") from None


def _refuse_newer(version: object, origin: str) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise Unreadable(f"{origin} has format {version}, and this mlfleet reads format {FORMAT}; upgrade mlfleet")

"""Who owns a remote resource, and how that is written on it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any
from urllib.parse import quote, unquote, urlencode

from mlfleet.core.frozen import Frozen

TAG_PREFIX = "mlfleet:"
_TAG_VALUE_LIMIT = 256
_UNSAFE_IN_TAG = re.compile(r"[^A-Za-z0-9_.:/+@-]")


def fingerprint(value: Any, length: int = 16) -> str:
    """Return a hex digest of a JSON value that does not depend on the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def home_of(deployment: str, installation: str) -> str:
    """Return what stands for one Airflow in the names that we derive. Work with no identity keeps its names."""
    return f"{deployment}@{installation}" if installation else deployment


class Owner(Frozen):
    """One task instance of one Airflow. It stays the same across retries and clears; see also ``Holding``."""

    deployment: str
    #: The identity of its Airflow. Empty for a task that began under a release that had none.
    installation: str = ""
    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1

    @property
    def home(self) -> str:
        return home_of(self.deployment, self.installation)

    @property
    def key(self) -> str:
        """Sixteen hex digits, for names and tokens."""
        return fingerprint([self.home, self.dag_id, self.task_id, self.run_id, self.map_index])

    @property
    def run_key(self) -> str:
        """Eight hex digits that stand for its DAG run."""
        return fingerprint([self.home, self.dag_id, self.run_id], 8)

    @property
    def page(self) -> str:
        """Its page, below Airflow's address."""
        dag, run, task = (quote(part, safe="") for part in (self.dag_id, self.run_id, self.task_id))
        return f"/dags/{dag}/runs/{run}/tasks/{task}" + (f"/mapped/{self.map_index}" if self.map_index >= 0 else "")

    @property
    def report_page(self) -> str:
        """The page of the report that it wrote, below the Fleet page."""
        return "report?" + urlencode(self.model_dump(include={"dag_id", "run_id", "task_id"}))


class Whose(Enum):
    OURS = auto()
    #: It has our name and no identity, or our identity under another name. That is so after an upgrade or a
    #: renaming, and also in another Airflow that has a copy of our settings or Variables. It takes more evidence.
    UNPROVEN = auto()
    FOREIGN = auto()


class Installation(Frozen):
    """One Airflow: its name, and the identities that its database holds."""

    deployment: str
    #: More than one if it has taken over the work of an Airflow that it replaced.
    ids: tuple[str, ...] = ()
    #: A user has said that work with no identity, under this name, is this Airflow's.
    owns_unmarked: bool = False
    #: What a system has found to be this Airflow's although it lacks the identity, in that system's own words.
    inherited: frozenset[str] = frozenset()

    @property
    def id(self) -> str:
        """The identity that new work gets. Empty until the first task has run."""
        return min(self.ids, default="")

    @property
    def homes(self) -> set[str]:
        """Each ``Owner.home`` that is certainly this Airflow's."""
        return {home_of(self.deployment, each) for each in (*self.ids, *[""] * self.owns_unmarked)}

    def whose(self, owner: Owner) -> Whose:
        if owner.home in self.homes:
            return Whose.OURS
        unproven = owner.installation in self.ids or owner.home == self.deployment
        return Whose.UNPROVEN if unproven else Whose.FOREIGN


class Holding(Frozen):
    """Which job or ticket a task instance calls its own.

    A run that is deleted and made again has the same owners, and for a scheduled run no field of Airflow's differs.
    But its tasks' stored state is new. So work of the same owner from before that, if not adopted, is the old run's.
    """

    name: str
    #: When the task instance's first try started.
    since: datetime

    def disowns(self, name: str, created_at: datetime) -> bool:
        return name != self.name and created_at < self.since


class OwnerTags(Frozen):
    """What we write on a job, so that a later try and the janitor can tell whose it is and when it is due.

    ``detached`` work is meant to outlive its task, so only its ``deadline`` may end it.
    """

    owner: Owner
    request_hash: str = ""
    detached: bool = False
    deadline: datetime | None = None

    def to_tags(self) -> dict[str, str]:
        """Return the owner tags as AWS tags. A value that is too long for one tag goes on in ``<key>.1`` and so on."""
        values = {"format": "1", **{name: str(value) for name, value in self.owner.model_dump().items()}}
        if self.request_hash:
            values["request_hash"] = self.request_hash
        if self.detached:
            values["detached"] = "true"
        if self.deadline:
            values["deadline"] = self.deadline.astimezone(UTC).isoformat()
        tags = {}
        for name, value in values.items():
            text = _escape(value)
            for part, start in enumerate(range(0, len(text), _TAG_VALUE_LIMIT)):
                tags[_tag_key(name, part)] = text[start : start + _TAG_VALUE_LIMIT]
        return tags

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> OwnerTags | None:
        """Return the owner tags, or None if the tags carry none that this release can read."""
        if _read_tag(tags, "format") != "1":
            return None
        try:
            owner = {name: _read_tag(tags, name) for name in Owner.model_fields}
            owner["installation"] = owner["installation"] or ""
            rest = {name: text for name in cls.model_fields if (text := _read_tag(tags, name))}
            return cls.model_validate({**rest, "owner": owner})
        except ValueError:
            return None


def _tag_key(name: str, part: int) -> str:
    return f"{TAG_PREFIX}{name}.{part}" if part else f"{TAG_PREFIX}{name}"


def _escape(text: str) -> str:
    # Percent-encoding, with "=" as the sign because a tag may not hold "%".
    return _UNSAFE_IN_TAG.sub(lambda match: "".join(f"={byte:02X}" for byte in match[0].encode()), text)


def _read_tag(tags: Mapping[str, str], name: str) -> str | None:
    parts: list[str] = []
    while (key := _tag_key(name, len(parts))) in tags:
        parts.append(tags[key])
    return unquote("".join(parts).replace("=", "%")) if parts else None

"""The List calls and Search."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from mlfleet.sandbox.sagemaker.checks import invalid


class Listed(Protocol):
    """A job, a model, an endpoint or its config."""

    name: str
    created_at: float
    status: str
    tags: dict[str, str]

    def summary(self) -> dict[str, Any]: ...


ListedT = TypeVar("ListedT", bound=Listed)


def position(job: Listed) -> tuple[float, str]:
    return job.created_at, job.name


def cut_page(by_age: Sequence[ListedT], query: Mapping[str, Any]) -> tuple[Sequence[ListedT], dict[str, str]]:
    """Return one page and its ``NextToken``. A token names a place, so new jobs do not shift later pages."""
    size = query.get("MaxResults", 10)
    if not 1 <= size <= 100:
        raise invalid(f"Value '{size}' at 'maxResults' failed to satisfy constraint: Member must be from 1 to 100")
    if query.get("SortBy", "CreationTime") != "CreationTime":
        raise invalid("The sandbox sorts by CreationTime only")
    created_at, _, name = query.get("NextToken", "").partition("/")
    if query.get("SortOrder") == "Descending":
        end = bisect.bisect_left(by_age, (float(created_at), name), key=position) if name else len(by_age)
        page, more = by_age[max(end - size, 0) : end][::-1], end > size
    else:
        start = bisect.bisect_right(by_age, (float(created_at), name), key=position) if name else 0
        page, more = by_age[start : start + size], start + size < len(by_age)
    return page, {"NextToken": f"{page[-1].created_at!r}/{page[-1].name}"} if more else {}


def passes_filters(job: Listed, query: Mapping[str, Any]) -> bool:
    modified_at = job.summary().get("LastModifiedTime", job.created_at)
    return bool(
        query.get("StatusEquals", job.status) == job.status
        and query.get("NameContains", "") in job.name
        and query.get("CreationTimeAfter", 0) < job.created_at < query.get("CreationTimeBefore", math.inf)
        and query.get("LastModifiedTimeAfter", 0) < modified_at < query.get("LastModifiedTimeBefore", math.inf)
    )


def matches(job: Listed, expression: Mapping[str, Any]) -> bool:
    results = [_holds(job, condition) for condition in expression.get("Filters", [])]
    results += [matches(job, inner) for inner in expression.get("SubExpressions", [])]
    return any(results) if expression.get("Operator") == "Or" else all(results)


def _holds(job: Listed, condition: Mapping[str, str]) -> bool:
    name, operator, wanted = condition["Name"], condition.get("Operator", "Equals"), condition.get("Value", "")
    found = job.tags.get(name.removeprefix("Tags.")) if name.startswith("Tags.") else job.summary().get(name)
    outcomes = {
        "Equals": found == wanted,
        "NotEquals": found != wanted,
        "In": found in wanted.split(","),
        "Contains": found is not None and wanted in str(found),
        "Exists": found is not None,
        "NotExists": found is None,
    }
    if operator not in outcomes:
        raise invalid(f"The sandbox's Search has no operator {operator}")
    return outcomes[operator]

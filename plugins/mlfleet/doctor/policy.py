"""Gather every system's grants into an IAM policy or a Google custom role."""

from __future__ import annotations

import json
import pkgutil
import re
from collections.abc import Iterable
from typing import Any

from mlfleet.core.errors import WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.registry import systems
from mlfleet.core.registry.permissions import Grant
from mlfleet.core.registry.systems import LoadedFiles

#: IAM's limit for a managed policy, not counting white space.
MAX_POLICY_CHARACTERS = 6144
_ACCOUNT_ARN = re.compile(r"arn:([a-z-]+):[^:]*:[^:]*:\d{12}:")


def grants(loaded: LoadedFiles, cloud: str) -> list[Grant]:
    declaring = [system.permissions for system in systems.declared() if system.permissions and system.extra.installed]
    return [each for path in declaring for each in pkgutil.resolve_name(path)(loaded) if each.cloud == cloud]


def named_partition(found: Iterable[Grant]) -> str | None:
    """Return the partition of the roles and keys that the files name."""
    named = {match[1] for grant in found for arn in grant.resources if (match := _ACCOUNT_ARN.match(arn))}
    if len(named) > 1:
        raise WrongRequest(
            f"The files name ARNs of {' and '.join(sorted(named))}; keep each partition in its own folder"
        )
    return named.pop() if named else None


def iam_policy(found: Iterable[Grant], partition: str) -> dict[str, Any]:
    """Return one statement for each set of actions that share their resources and condition."""
    resources: dict[tuple[str, str], set[str]] = {}
    for grant in found:
        arns = {re.sub("^arn:aws:", f"arn:{partition}:", arn) for arn in grant.resources}
        for action in grant.actions if arns else ():
            resources.setdefault((action, json.dumps(grant.condition, sort_keys=True)), set()).update(arns)
    actions = grouped(((_outermost(arns), when), action) for (action, when), arns in sorted(resources.items()))
    statements = [
        {"Effect": "Allow", "Action": names, "Resource": list(arns)}
        | ({"Condition": json.loads(condition)} if condition != "{}" else {})
        for (arns, condition), names in actions.items()
    ]
    return {"Version": "2012-10-17", "Statement": statements}


def custom_role(found: Iterable[Grant]) -> dict[str, Any]:
    permissions = sorted({action for grant in found for action in grant.actions})
    return {
        "title": "mlfleet",
        "description": "What mlfleet's tasks call",
        "stage": "GA",
        "includedPermissions": permissions,
    }


def _outermost(arns: set[str]) -> tuple[str, ...]:
    folders = [arn[:-1] for arn in arns if arn.endswith("*")]
    return tuple(sorted(arn for arn in arns if not any(arn != f"{each}*" and arn.startswith(each) for each in folders)))

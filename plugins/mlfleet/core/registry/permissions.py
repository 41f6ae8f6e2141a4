"""How a system says what Airflow's cloud identity must be allowed, for ``mlfleet policy`` and the manual."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mlfleet.core.aws.s3 import S3Address


@dataclass(frozen=True)
class Grant:
    """Some actions on some resources.

    :param why: the reason, in a few words, for the manual's table.
    :param resources: ARNs. Write ``arn:aws:`` whatever the partition; Google's permissions have none.
    :param condition: as in an IAM statement.
    :param missing: for a grant with no resources, what the files must say before it can have any.
    """

    why: str
    actions: tuple[str, ...]
    resources: tuple[str, ...] = ("*",)
    condition: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    cloud: Literal["aws", "gcp"] = "aws"
    missing: str = ""


def bucket_arn(uri: str) -> str:
    return f"arn:aws:s3:::{S3Address.parse(uri).bucket}"


def objects_arn(uri: str, *, exact: bool = False) -> str:
    """Return the ARN of one object, or of everything in a folder."""
    bucket, key = S3Address.parse(uri)
    literal = "".join(f"${{{each}}}" if each in "*?$" else each for each in key)
    return f"arn:aws:s3:::{bucket}/{literal if exact else literal.rstrip('/') + '/' * bool(key) + '*'}"


def role_arns(role: str) -> tuple[str, ...]:
    # A role's ARN has its path between "role/" and its name.
    return (role,) if role.startswith("arn:") else (f"arn:aws:iam::*:role/{role}", f"arn:aws:iam::*:role/*/{role}")


def pass_role(role: str, service: str) -> Iterator[Grant]:
    """Allow handing a role, given by ARN or by name, to a service."""
    arns = role_arns(role)
    yield Grant("Give jobs their role", ("iam:PassRole",), arns, {"StringEquals": {"iam:PassedToService": service}})
    if not role.startswith("arn:"):
        yield Grant("Look up a role that is given by name", ("iam:GetRole",), arns)


def use_key(why: str, actions: tuple[str, ...], key: str) -> Grant:
    """Allow the use of a KMS key, given by ARN, id or alias."""
    if alias := key.partition("alias/")[2]:
        named = {"ForAnyValue:StringEquals": {"kms:ResourceAliases": f"alias/{alias}"}}
        return Grant(why, actions, ("arn:aws:kms:*:*:key/*",), named)
    return Grant(why, actions, (key if key.startswith("arn:") else f"arn:aws:kms:*:*:key/{key}",))

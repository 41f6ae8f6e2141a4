"""Hold the sandbox's AWS to an IAM policy, by the actions and resources of AWS's authorization reference."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import fromstring

from mlfleet.sandbox.server import Request

#: Where the action is not named like the operation.
_S3_ACTIONS = {
    "HeadObject": "GetObject",
    "ListObjectsV2": "ListBucket",
    "HeadBucket": "ListBucket",
    "PutBucket": "CreateBucket",
}
_NAMED_CALL = re.compile(r"(Create|Describe|Stop|Delete)(\w+Job|Model|EndpointConfig|Endpoint)")


@dataclass(frozen=True)
class Need:
    """One thing that a request must be allowed."""

    action: str
    resource: str = "*"
    context: Mapping[str, str] = field(default_factory=dict)


class Enforcer:
    """Judge requests by a policy's Allow statements, and keep what was refused and what was used.

    :param tags_of: returns the tags of an EC2 instance or of something in SageMaker, by its ARN.
    """

    def __init__(self, policy: Mapping[str, Any], scope: str, tags_of: Callable[[str], Mapping[str, str]]) -> None:
        self._statements = policy["Statement"]
        self._scope = scope
        self._tags_of = tags_of
        self.refused: list[Need] = []
        self.unused = {action for statement in self._statements for action in statement["Action"]}

    def refusal(self, operation: str, request: Request) -> Need | None:
        service, _, name = operation.partition(".")
        readers = {"s3": self._s3, "sagemaker": self._sagemaker, "logs": self._logs, "ec2": self._ec2, "iam": self._iam}
        readers["ecr"] = self._ecr
        # Asking who one is, and taking on the connection's role, are not this policy's business.
        needs = [] if service == "sts" else readers.get(service, lambda *_: [Need(f"{service}:{name}")])(name, request)
        for need in needs:
            if not any(_allows(statement, need) for statement in self._statements):
                self.refused.append(need)
                return need
            self.unused.discard(need.action)
        return None

    def _s3(self, name: str, request: Request) -> Iterator[Need]:
        path = unquote(request.path).strip("/")
        if name == "DeleteObjects":
            keys = (each.text for each in fromstring(request.body).iterfind(".//{*}Key"))  # noqa: S314 - our own client's
            yield from (Need("s3:DeleteObject", f"arn:aws:s3:::{path}/{key}") for key in keys)
        else:
            yield Need(f"s3:{_S3_ACTIONS.get(name, name)}", f"arn:aws:s3:::{path}")

    def _sagemaker(self, name: str, request: Request) -> Iterator[Need]:
        if name.startswith("InvokeEndpoint"):
            return  # It is a job that invokes, under its own role.
        body = request.json()
        if not (call := _NAMED_CALL.fullmatch(name)):
            yield Need(f"sagemaker:{name}", body.get("ResourceArn", "*"))
            return
        kind = re.sub(r"\B(?=[A-Z])", "-", call[2]).lower()
        arn = f"arn:aws:sagemaker:{self._scope}:{kind}/{body[f'{call[2]}Name'].lower()}"
        if call[1] != "Create":
            yield Need(f"sagemaker:{name}", arn, _keyed("aws:ResourceTag", self._tags_of(arn)))
            return
        tags = _keyed("aws:RequestTag", {tag["Key"]: tag["Value"] for tag in body.get("Tags", [])})
        yield Need(f"sagemaker:{name}", arn, tags)
        if name == "CreateEndpoint":
            config = f"arn:aws:sagemaker:{self._scope}:endpoint-config/{body['EndpointConfigName'].lower()}"
            yield Need(f"sagemaker:{name}", config, tags)
        if tags:
            yield Need("sagemaker:AddTags", arn, tags | {"sagemaker:TaggingAction": name})
        if role := body.get("RoleArn") or body.get("ExecutionRoleArn"):
            yield Need("iam:PassRole", role, {"iam:PassedToService": "sagemaker.amazonaws.com"})
        resources = body.get("ResourceConfig") or body.get("TransformResources") or {}
        resources = resources or body.get("ProcessingResources", {}).get("ClusterConfig", {})
        if plan := resources.get("TrainingPlanArn"):  # Neither of these is given the request's tags.
            yield Need(f"sagemaker:{name}", plan)
            yield Need(f"sagemaker:{name}", f"arn:aws:sagemaker:{self._scope}:reserved-capacity/x")
        if key := resources.get("VolumeKmsKeyId") or body.get("KmsKeyId"):
            arn = key if ":key/" in key else f"arn:aws:kms:{self._scope}:key/{key}"
            alias = {"kms:ResourceAliases": key[key.find("alias/") :]}
            yield from (Need(action, arn, alias) for action in ("kms:CreateGrant", "kms:DescribeKey"))

    def _ecr(self, name: str, request: Request) -> Iterator[Need]:
        region, body = self._scope.partition(":")[0], request.json()
        yield Need(f"ecr:{name}", f"arn:aws:ecr:{region}:{body['registryId']}:repository/{body['repositoryName']}")

    def _logs(self, name: str, request: Request) -> Iterator[Need]:
        body = request.json()
        stream = body.get("logStreamName", "")
        yield Need(f"logs:{name}", f"arn:aws:logs:{self._scope}:log-group:{body['logGroupName']}:log-stream:{stream}")

    def _iam(self, name: str, request: Request) -> Iterator[Need]:
        yield Need(f"iam:{name}", f"arn:aws:iam::{self._scope.partition(':')[2]}:role/{request.form.get('RoleName')}")

    def _ec2(self, name: str, request: Request) -> Iterator[Need]:
        form, prefix = request.form, f"arn:aws:ec2:{self._scope}"
        if name == "RunInstances":
            yield from self._launch(form, prefix)
        elif ids := [value for key, value in form.items() if re.fullmatch(r"(Instance|Resource)Id\.\d+", key)]:
            for arn in ["*"] if name.startswith("Describe") else [f"{prefix}:instance/{each}" for each in ids]:
                yield Need(f"ec2:{name}", arn, _keyed("aws:ResourceTag", self._tags_of(arn)))
        else:
            yield Need(f"ec2:{name}")

    def _launch(self, form: Mapping[str, str], prefix: str) -> Iterator[Need]:
        tagged = {
            kind: _keyed("aws:RequestTag", _form_tags(form, key.removesuffix("ResourceType")))
            for key, kind in form.items()
            if re.fullmatch(r"TagSpecification\.\d+\.ResourceType", key)
        }
        for kind in ("instance", "volume", "network-interface", "subnet", "security-group", "launch-template"):
            yield Need("ec2:RunInstances", f"{prefix}:{kind}/x", tagged.get(kind, {}))
        yield Need("ec2:RunInstances", f"{prefix.rpartition(':')[0]}::image/x")
        # A launch template can also name these.
        yield from (Need("ec2:RunInstances", f"{prefix}:secondary-{kind}/x") for kind in ("interface", "subnet"))
        yield Need("ec2:RunInstances", f"arn:aws:license-manager:{self._scope}:license-configuration:x")
        yield Need("ec2:RunInstances", f"arn:aws:resource-groups:{self._scope}:group/x")
        for kind, tags in tagged.items():
            yield Need("ec2:CreateTags", f"{prefix}:{kind}/x", tags | {"ec2:CreateAction": "RunInstances"})
        # A launch template for agents is taken to name an instance profile.
        role = f"arn:aws:iam::{self._scope.partition(':')[2]}:role/jenkins-agent"
        yield Need("iam:PassRole", role, {"iam:PassedToService": "ec2.amazonaws.com"})


def _form_tags(form: Mapping[str, str], prefix: str) -> dict[str, str]:
    keys = (key for key in form if key.startswith(prefix) and key.endswith(".Key"))
    return {form[key]: form.get(f"{key.removesuffix('Key')}Value", "") for key in keys}


def _keyed(prefix: str, tags: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}/{key}": value for key, value in tags.items()}


def _allows(statement: Mapping[str, Any], need: Need) -> bool:
    conditions = [(test, *pair) for test, pairs in statement.get("Condition", {}).items() for pair in pairs.items()]
    return (
        need.action in statement["Action"]
        and any(_like(pattern, need.resource) for pattern in statement["Resource"])
        and all(_meets(test, need.context.get(key), wanted) for test, key, wanted in conditions)
    )


def _meets(test: str, found: str | None, wanted: str | list[str]) -> bool:
    values = [wanted] if isinstance(wanted, str) else wanted
    if test == "Null":
        return str(found is None).lower() in values
    if test.removeprefix("ForAnyValue:") == "StringEquals":
        return found in values
    if test == "StringLike":
        return found is not None and any(_like(each, found) for each in values)
    raise NotImplementedError(f"the condition {test}")


def _like(pattern: str, text: str) -> bool:
    parts = re.findall(r"\$\{.\}|.", pattern, re.DOTALL)
    wild = {"*": ".*", "?": "."}
    return bool(re.fullmatch("".join(wild.get(part) or re.escape(part[len(part) // 2]) for part in parts), text))

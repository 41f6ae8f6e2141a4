"""The operator's ``config``, in the forms that the Amazon provider's endpoint operator takes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from pydantic import Field

from mlfleet.core.frozen import Frozen
from mlfleet.core.inputs import config
from mlfleet.sagemaker.endpoints.model import size_of, variants_of
from mlfleet.sagemaker.request import S3Operations, fit_named, tag_conflicts
from mlfleet.sagemaker.resource import Kind

ROLE = "Model.ExecutionRoleArn"
MODEL_DATA = tuple(
    f"Model.{container}.{address}"
    for container in ("PrimaryContainer", "Containers[]")
    for address in ("ModelDataUrl", "ModelDataSource.S3DataSource.S3Uri")
)

#: Stands in for the generation's name, which the model, the config and the endpoint share. It is no legal name.
_OURS = "*"


class EndpointRequest(Frozen):
    """The Create requests of an endpoint and, if they are to be made too, of its config and model."""

    origin: str = "config"
    prefix: str = ""
    #: By kind, as JSON text, which costs a waiting trigger nothing to load.
    text: str = Field(default="{}", repr=False)
    s3_operations: S3Operations = S3Operations()

    @property
    def parts(self) -> dict[str, dict[str, Any]]:
        parts: dict[str, dict[str, Any]] = json.loads(self.text)
        return parts

    @property
    def size(self) -> tuple[str | None, int]:
        return size_of(self.parts.get(Kind.CONFIG, {}))

    def on_type(self, instance_type: str | None) -> EndpointRequest:
        """Return the request for another instance type, if one is given."""
        if not instance_type or instance_type == self.size[0]:
            return self
        parts = self.parts
        for variant in variants_of(parts.get(Kind.CONFIG, {})):
            variant["InstanceType"] = instance_type
            variant.pop("CapacityReservationConfig", None)  # A reservation holds instances of one type.
        return self.but(text=json.dumps(parts))

    def named(self, name: str, role_arn: str = "") -> dict[str, dict[str, Any]]:
        """Return the requests as they are sent."""
        parts = self.parts
        for each in (*parts.values(), *variants_of(parts.get(Kind.CONFIG, {}))):
            each |= {kind.name_key: name for kind in Kind if each.get(kind.name_key) == _OURS}
        if role_arn:
            parts[Kind.MODEL]["ExecutionRoleArn"] = role_arn
        return parts


def load_config(source: config.Source) -> EndpointRequest:
    document, origin = config.read(source, "config")
    given = dict(document)
    operations = config.validate(S3Operations, given.pop("S3Operations", None) or {}, f"{origin}: S3Operations")
    nested = bool(given.keys() & set(Kind))
    given = {key: value for key, value in given.items() if value} if nested else {Kind.ENDPOINT: given}
    known = [*map(str, Kind), "S3Operations"]
    problems = [config.unknown_keys(unknown, known)] if (unknown := [key for key in given if key not in known]) else []
    given, parts, prefix = _linked(given, problems), {}, ""
    for kind in (each for each in Kind if each in given):
        part, found = fit_named(given[kind], f"Create{kind}", kind.name_key, kind * nested)
        parts[kind], prefix = part | {kind.name_key: _OURS}, prefix or part.get(kind.name_key, "")
        problems += found or [f"{kind}." * nested + each for each in tag_conflicts(part)]
    if problems:
        raise config.refusal(problems, origin)
    return EndpointRequest(origin=origin, prefix=prefix, text=json.dumps(parts), s3_operations=operations)


def _linked(given: Mapping[str, Any], problems: list[str]) -> dict[str, Any]:
    """Return the parts with ``_OURS`` where one names another. A name that is left out means the other part."""
    parts: dict[str, Any] = {Kind.ENDPOINT: {}} | deepcopy(dict(given))
    model, made, endpoint = (parts.get(kind) for kind in (Kind.MODEL, Kind.CONFIG, Kind.ENDPOINT))
    if model and not made:
        problems.append("EndpointConfig: the Model gets a new name, which no existing config has; add this part")
    if isinstance(made, dict) and not _link([endpoint], made, Kind.CONFIG):
        problems.append("Endpoint.EndpointConfigName: give the name of the EndpointConfig beside it, or leave it out")
    if isinstance(model, dict) and isinstance(made, dict):
        listed = [made.get(key) for key in ("ProductionVariants", "ShadowProductionVariants")]
        if not _link([each for items in listed if isinstance(items, list) for each in items], model, Kind.MODEL):
            problems.append("EndpointConfig.ProductionVariants: none names the Model beside it; correct ModelName")
    return parts


def _link(users: Sequence[Any], used: Mapping[str, Any], kind: Kind) -> bool:
    key = kind.name_key
    linked = [each for each in users if isinstance(each, dict) and each.get(key) in (None, "", used.get(key))]
    for each in linked:
        each[key] = _OURS
    return bool(linked)

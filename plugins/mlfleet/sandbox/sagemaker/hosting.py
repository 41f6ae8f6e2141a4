"""SageMaker's API for models, endpoint configs and endpoints."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.sagemaker import queries
from mlfleet.sandbox.sagemaker.checks import check_hosting, check_model, invalid, over_quota
from mlfleet.sandbox.sagemaker.hosted import GONE, NO_CAPACITY, Endpoint, Hosted, arn_of, instances_in
from mlfleet.sandbox.sagemaker.serving import Server

Body = Mapping[str, Any]

_NOUNS = {"Model": "model", "EndpointConfig": "endpoint configuration", "Endpoint": "endpoint"}
_IN_PROGRESS = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


class Account(Protocol):
    """What endpoints share with jobs."""

    aws: AwsStandIn
    lock: threading.RLock
    clock: Callable[[], float]
    quotas: dict[str, int]
    no_capacity: set[str]
    search_lag: float
    run_scripts: bool


class Hosting:
    """An endpoint holds its quota from its Create until it is gone, also while it is Failed."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self.models: dict[str, Hosted] = {}
        self.configs: dict[str, Hosted] = {}
        #: Every endpoint that there has been, oldest first.
        self.created: list[Endpoint] = []
        #: How long a scripted endpoint is Creating, and any is Deleting. With ``math.inf``, ``move`` ends that.
        self.creating_seconds = self.deleting_seconds = 0.05
        #: The configs that were deleted under a live endpoint. SageMaker allows that, and goes on billing.
        self.deleted_in_use: list[str] = []
        self._servers: dict[str, Server] = {}

    def operations(self) -> dict[str, Callable[[Body], Body]]:
        operations: dict[str, Callable[[Body], Body]] = {
            "CreateModel": self._create_model,
            "CreateEndpointConfig": self._create_config,
            "CreateEndpoint": self._create_endpoint,
            "UpdateEndpoint": self._update_endpoint,
            "DeleteModel": lambda body: self._delete(self.models, self.find("Model", body["ModelName"])),
            "DeleteEndpointConfig": self._delete_config,
            "DeleteEndpoint": self._delete_endpoint,
        }
        for kind in _NOUNS:
            operations |= {f"Describe{kind}": partial(self._describe, kind), f"List{kind}s": partial(self._list, kind)}
        return operations

    @property
    def endpoints(self) -> dict[str, Endpoint]:
        """Those that exist now."""
        with self._account.lock:
            now = self._account.clock()
            for each in self.created:
                each.catch_up(now)
            return {each.name: each for each in self.created if each.status != GONE}

    def leftovers(self) -> list[str]:
        """Return the ARN of every model, config and endpoint."""
        with self._account.lock:
            return [each.arn for kind in _NOUNS for each in self._all(kind).values()]

    def move(self, name: str, status: str, reason: str | None = None) -> None:
        """Put an endpoint in a status, and keep it there."""
        with self._account.lock:
            self.endpoints[name].enter(status, self._account.clock(), reason)

    def server(self, name: str) -> tuple[Endpoint | None, Server | None]:
        """Return the endpoint, if it takes requests, and its process, if it has one."""
        endpoint = self.endpoints.get(name)
        serves = endpoint and endpoint.status not in ("Creating", "Failed", "OutOfService", "Deleting")
        return (endpoint, self._servers.get(name)) if serves else (None, None)

    def stop(self) -> None:
        for server in list(self._servers.values()):
            server.abandon()

    def find(self, kind: str, name: str) -> Hosted:
        found = self._all(kind).get(name)
        if found is None or not self._visible(found):
            raise invalid(f'Could not find {_NOUNS[kind]} "{arn_of(kind, name)}".')
        return found

    def find_by_arn(self, kind: str, lower_case: str) -> Hosted:
        return self.find(kind, next((name for name in self._all(kind) if name.lower() == lower_case), lower_case))

    def search(self, query: Body) -> Body:
        expression, lag = query.get("SearchExpression", {}), self._account.search_lag
        found = [each for each in self._by_age("Endpoint") if self._visible(each, lag)]
        found = [each for each in found if queries.matches(each, expression)]
        page, more = queries.cut_page(found, {"SortOrder": "Descending", **query})
        return {"Results": [{"Endpoint": each.description() | {"Tags": each.tag_list()}} for each in page], **more}

    def _all(self, kind: str) -> Mapping[str, Hosted]:
        return self.endpoints if kind == "Endpoint" else self.models if kind == "Model" else self.configs

    def _by_age(self, kind: str) -> list[Hosted]:
        return sorted(self._all(kind).values(), key=queries.position)

    def _visible(self, hosted: Hosted, lag: float = 0.0) -> bool:
        lag += 0 if hosted.kind == "Model" else self._account.aws.faults.visibility_lag
        return round(self._account.clock(), 3) >= hosted.created_at + lag

    def _describe(self, kind: str, body: Body) -> Body:
        return self.find(kind, body[f"{kind}Name"]).description()

    def _list(self, kind: str, query: Body) -> Body:
        page, more = queries.cut_page(self._by_age(kind), {"SortOrder": "Descending", **query})
        shown = [each.summary() for each in page if self._visible(each) and queries.passes_filters(each, query)]
        return {f"{kind}s": shown, **more}

    def _new(self, kind: str, body: Body) -> Hosted:
        if (name := body[f"{kind}Name"]) in self._all(kind):
            raise invalid(f'Cannot create already existing {_NOUNS[kind]} "{arn_of(kind, name)}".')
        tags = {tag["Key"]: tag["Value"] for tag in body.get("Tags", [])}
        return Hosted(kind, name, body, tags, round(self._account.clock(), 3))

    def _create_model(self, body: Body) -> Body:
        check_model(body)
        self.models[body["ModelName"]] = model = self._new("Model", body)
        return {"ModelArn": model.arn}

    def _create_config(self, body: Body) -> Body:
        check_hosting("EndpointConfig", body)
        config = self._new("EndpointConfig", body)
        self._models_of(body)
        self.configs[config.name] = config
        return {"EndpointConfigArn": config.arn}

    def _create_endpoint(self, body: Body) -> Body:
        check_hosting("Endpoint", body)
        account, new = self._account, self._new("Endpoint", body)
        config = self.find("EndpointConfig", body["EndpointConfigName"]).request
        models = self._models_of(config)
        for instance_type, wanted in instances_in(config).items():
            used = sum(instances_in(each.config)[instance_type] for each in self.endpoints.values())
            if (limit := account.quotas.get(instance_type)) is not None and used + wanted > limit:
                raise over_quota(f"{instance_type} for endpoint", limit, used, wanted)
        self.created.append(endpoint := Endpoint(**vars(new), config=config))
        endpoint.enter("Creating", endpoint.created_at)
        self._servers.pop(endpoint.name, None)
        if account.no_capacity & instances_in(config).keys():
            endpoint.plan(endpoint.created_at + self.creating_seconds, "Failed", NO_CAPACITY)
        elif account.run_scripts and models:
            self._servers[endpoint.name] = Server(endpoint, models[0], account.aws, partial(self.move, endpoint.name))
        else:
            endpoint.plan(endpoint.created_at + self.creating_seconds, "InService")
        return {"EndpointArn": endpoint.arn}

    def _update_endpoint(self, body: Body) -> Body:
        """The new config shows, and a server goes on with the old model."""
        endpoint, now = self._settled(body), self._account.clock()
        config = self.find("EndpointConfig", body["EndpointConfigName"])
        if endpoint.status == "Failed":
            raise invalid(f'Cannot update failed endpoint "{endpoint.arn}".')
        if config.name == endpoint.config["EndpointConfigName"]:
            raise invalid(f'Cannot update endpoint "{endpoint.name}" with the currently in use endpoint configuration.')
        endpoint.config = config.request
        endpoint.enter("Updating", now)
        endpoint.plan(now + self.creating_seconds, "InService")
        return {"EndpointArn": endpoint.arn}

    def _delete_endpoint(self, body: Body) -> Body:
        endpoint, now = self._settled(body), self._account.clock()
        endpoint.enter("Deleting", now)
        if (server := self._servers.get(endpoint.name)) and server.stop():
            return {}  # It is gone once its process is.
        endpoint.plan(now + self.deleting_seconds, GONE)
        return {}

    def _delete_config(self, body: Body) -> Body:
        config = self.find("EndpointConfig", body["EndpointConfigName"])
        if any(each.config["EndpointConfigName"] == config.name for each in self.endpoints.values()):
            self.deleted_in_use.append(config.name)
        return self._delete(self.configs, config)

    def _delete(self, store: dict[str, Hosted], hosted: Hosted) -> Body:
        del store[hosted.name]
        return {}

    def _settled(self, body: Body) -> Endpoint:
        endpoint = self.find("Endpoint", body["EndpointName"])
        assert isinstance(endpoint, Endpoint)
        if endpoint.status in _IN_PROGRESS:
            raise invalid(f'Cannot update in-progress endpoint "{endpoint.arn}".')
        return endpoint

    def _models_of(self, config: Body) -> list[Body]:
        variants = (*config["ProductionVariants"], *config.get("ShadowProductionVariants", ()))
        return [self.find("Model", each["ModelName"]).request for each in variants if "ModelName" in each]

"""What the rules for an endpoint assume of SageMaker, checked with one small endpoint."""

from __future__ import annotations

from typing import ClassVar

from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.registry.conformance import ConformanceSuite, Unneeded, Verification, refusal_of
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.endpoints import removal, staging
from mlfleet.sagemaker.endpoints.model import serves
from mlfleet.sagemaker.endpoints.request import EndpointRequest
from mlfleet.sagemaker.request import job_name
from mlfleet.sagemaker.resource import Kind, Resource


class EndpointSuite(ConformanceSuite):
    conn_id: ClassVar = DEFAULT_CONN_ID
    _aws = Aws()

    async def prepare(self, loaded: LoadedFiles) -> str:
        whole = [each for each in loaded.values() if isinstance(each, EndpointRequest) and Kind.MODEL in each.parts]
        if not whole:
            raise Unneeded("It brings up a file under endpoint/ that has a Model; write one")
        self._sample = whole[0]
        await hook.read(self._aws, Kind.ENDPOINT, "mlfleet-verify")
        instance_type, instances = self._sample.size
        return (
            f"the model, config and endpoint of {self._sample.origin}, on {instances} {instance_type or 'instances'} "
            "for about ten minutes. Its uploads and the endpoint's log stay"
        )

    async def run(self, run: Verification) -> None:
        aws, tags = self._aws, run.owner_tags
        self._name = name = job_name("mlfleet-verify", tags.owner, 0)
        run.expect("An endpoint, config or model that does not exist reads as absent", await self._is_gone())
        run.undo(f"the endpoint {name}, with its config and model", lambda: self._remove(run))
        await run.until("the model and the config", lambda: self._stage(run))
        request = self._sample.named(name)[Kind.ENDPOINT]
        await hook.create(aws, Kind.ENDPOINT, request, tags.to_tags())
        endpoint = await run.until("the endpoint to show", self._look)
        refused = await refusal_of(hook.call(aws, "DeleteEndpoint", EndpointName=name), WrongRequest)
        run.expect("An endpoint cannot be deleted while it is being created", "in-progress" in refused, refused)
        taken = await refusal_of(hook.create(aws, Kind.ENDPOINT, request, tags.to_tags()), hook.NameTaken)
        run.expect("A second endpoint of the same name is refused", taken)
        found = await hook.owner_tags(aws, endpoint)
        run.expect("An endpoint's owner tags are read back, so it can be adopted", found and found.owner == tags.owner)
        await run.expect_soon("A listing has the endpoint", self._is_listed)
        await run.expect_soon("Search finds the endpoint by its tags", self._is_searched)
        endpoint = await run.until("the creation to end", self._look, lambda each: not each.in_progress)
        run.expect("The endpoint comes to serve", serves(endpoint), endpoint.description.get("FailureReason", ""))
        startup = (endpoint.description["LastModifiedTime"] - endpoint.created_at).total_seconds()
        run.expect("Its LastModifiedTime tells when the creation ended", startup > 0, f"after {startup:.0f} s")
        await run.expect_soon("The endpoint, then its config and its model, can be deleted", lambda: self._removed(run))

    async def _stage(self, run: Verification) -> bool:
        await staging.stage(self._aws, self._sample, self._name, run.owner_tags)
        return True

    async def _look(self) -> Resource | None:
        return await hook.read(self._aws, Kind.ENDPOINT, self._name)

    async def _is_listed(self) -> bool:
        return self._name in [each.name async for page in hook.pages(self._aws, Kind.ENDPOINT) for each in page]

    async def _is_searched(self) -> bool:
        return self._name in [each.name async for each, _ in hook.search(self._aws, Kind.ENDPOINT)]

    async def _is_gone(self) -> bool:
        return await removal.remains(self._aws, self._name) is None

    async def _remove(self, run: Verification) -> None:
        if waiting := await removal.remove(self._aws, self._name, run.owner_tags.owner):
            raise TryAgain(waiting.reason)

    async def _removed(self, run: Verification) -> bool:
        await self._remove(run)
        return await self._is_gone()

"""How the VMs and operations that many tasks wait for are read together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from mlfleet.core.grouping import grouped
from mlfleet.slurm.google.api import GoogleApi, Json, unless_gone
from mlfleet.slurm.google.model import Operation, Vm

_MAX_NAMES_IN_FILTER = 20
#: Metadata's values are left out: a startup script in each of 500 VMs makes a page many megabytes.
VM_FIELDS = (
    "name,zone,status,id,creationTimestamp,lastStartTimestamp,labels,scheduling,resourcePolicies,"
    "networkInterfaces/networkIP,metadata/items/key"
)


async def aggregated(
    api: GoogleApi, project: str, kind: str, pattern: str, fields: str | None = None, *, regions: Collection[str] = ()
) -> list[Json]:
    """Return the resources of every zone and region whose whole name matches a regular expression."""
    pages = api.pages(
        f"{kind}.aggregatedList",
        "GET",
        f"projects/{project}/aggregated/{kind}",
        regions,
        filter=f'name eq "{pattern}"',
        returnPartialSuccess="true",
        fields=fields and f"items/*/{kind}({fields}),nextPageToken,unreachables",
    )
    return [each async for page in pages for scope in page.get("items", {}).values() for each in scope.get(kind, ())]


@dataclass(frozen=True)
class VmReader:
    """A key is a set of node names. Their zones are not known, so the direct read is a listing narrowed to them."""

    api: GoogleApi
    project: str
    cluster: str
    regions: tuple[str, ...]

    async def read(self, key: frozenset[str]) -> list[Vm]:
        return _among(await self._list(key), key)

    async def listing(self, keys: Sequence[frozenset[str]]) -> Mapping[frozenset[str], list[Vm]]:
        vms = await self._list(frozenset().union(*keys))
        return {key: _among(vms, key) for key in keys}

    async def _list(self, names: frozenset[str]) -> dict[str, list[Vm]]:
        few = len(names) <= _MAX_NAMES_IN_FILTER
        pattern = "|".join(sorted(names)) if few else f"{self.cluster}-.*"
        vms = await aggregated(self.api, self.project, "instances", pattern, VM_FIELDS, regions=self.regions)
        return grouped((vm["name"], Vm.parse(vm)) for vm in vms)


def _among(vms: Mapping[str, list[Vm]], names: Iterable[str]) -> list[Vm]:
    return [vm for name in names for vm in vms.get(name, ())]


@dataclass(frozen=True)
class OperationReader:
    """A key is an operation's path. A listing vouches for running bulkInserts; an ending is read directly."""

    api: GoogleApi

    async def read(self, key: str) -> Operation:
        found = await unless_gone(Operation.parse, self.api.call("operations.get", "GET", key))
        # Finished operations are kept for as little as an hour. What they made still shows.
        return found or Operation(key, done=True)

    async def listing(self, keys: Sequence[str]) -> Mapping[str, Operation]:
        running: dict[str, Operation] = {}
        for collection, waiting in Counter(key.rpartition("/")[0] for key in keys).items():
            if waiting > 1:
                wanted = '(operationType = "bulkInsert") AND (status != "DONE")'
                page = await self.api.call("operations.list", "GET", collection, filter=wanted)
                running |= {(each := Operation.parse(item)).path: each for item in page.get("items", ())}
        return running

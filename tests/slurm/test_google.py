import asyncio

import httpx
import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import NoCapacity, Unavailable, WrongRequest
from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.slurm.google import AlreadyExists, GoogleHook, InUse, NotFound, Vm, errors

HOOK = GoogleHook("google_cloud_default", "sandbox", "lab")
OURS = {"slurm_cluster_name": "lab"}


@pytest.fixture
def gce(connect, monkeypatch):
    monkeypatch.setattr("google.auth.default", lambda *_, **__: pytest.fail("default credentials were looked up"))
    with ComputeStandIn() as stand_in:
        connect(stand_in.connections())
        yield stand_in
    assert stand_in.violations == []


@pytest.mark.parametrize(
    ("status", "error", "reaction"),
    [
        (403, {"errors": [{"reason": "rateLimitExceeded"}]}, "throttle"),
        (429, {"message": "Quota exceeded for quota metric 'Requests' per minute"}, "throttle"),
        (503, {"errors": [{"reason": "backendError"}]}, "outage"),
        (502, None, "outage"),
        (503, {"errors": [{"reason": "ZONE_RESOURCE_POOL_EXHAUSTED"}]}, NoCapacity),
        (503, {"errors": [{"reason": "insufficientCapacity"}]}, NoCapacity),
        (503, {"details": [{"reason": "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"}]}, NoCapacity),
        (
            503,
            {"errors": [{"reason": "backendError"}], "message": "An n2 is currently unavailable in the zone"},
            NoCapacity,
        ),
        (
            412,
            {"errors": [{"reason": "conditionNotMet"}], "message": "It does not have available resources"},
            NoCapacity,
        ),
        (412, {"errors": [{"reason": "conditionNotMet"}], "message": "Constraint violated"}, WrongRequest),
        (400, {"details": [{"reason": "IP_SPACE_EXHAUSTED"}]}, NoCapacity),
        (403, {"details": [{"reason": "RESOURCE_QUOTA_EXCEEDED"}]}, NoCapacity),
        (403, {"errors": [{"reason": "dailyLimitExceeded"}]}, NoCapacity),
        (403, {"details": [{"reason": "CONCURRENT_OPERATIONS_QUOTA_EXCEEDED"}]}, "throttle"),
        (403, {"details": [{"reason": "RESOURCE_OPERATION_RATE_EXCEEDED"}]}, "throttle"),
        (403, {"errors": [{"reason": "userRateLimitExceeded"}]}, "throttle"),
        (403, {"errors": [{"reason": "concurrentLimitExceeded"}]}, "throttle"),
        (500, {"details": [{"reason": "SERVICE_UNAVAILABLE_FOR_LOCATION"}]}, "outage"),
        (403, {"details": [{"reason": "PERMISSIONS_ERROR"}]}, errors.Forbidden),
        (401, {"errors": [{"reason": "authError"}]}, Unavailable),
        (400, {"details": [{"reason": "RESOURCE_NOT_READY"}]}, InUse),
        (403, {"errors": [{"reason": "quotaExceeded"}]}, NoCapacity),
        (429, {"message": "There is no more capacity in the zone"}, NoCapacity),
        (409, {"errors": [{"reason": "alreadyExists"}]}, AlreadyExists),
        (409, {"status": "ALREADY_EXISTS"}, AlreadyExists),
        (400, {"errors": [{"reason": "resourceInUseByAnotherResource"}]}, InUse),
        (404, None, NotFound),
        (400, {"message": "Invalid value"}, WrongRequest),
    ],
)
def test_a_reply_is_sorted_by_the_reaction_it_needs(status, error, reaction):
    reply = httpx.Response(status, json={"error": error}) if error else httpx.Response(status, text="<html>")
    passing = "throttle" if errors.is_throttle(reply) else "outage" if errors.is_outage(reply) else None
    assert (passing or type(errors.refusal("call", "conn", reply))) == reaction


def test_a_listing_has_every_page_and_only_the_clusters_vms(gce):
    for index in range(501):
        gce.add_vm(f"lab-cpu-{index}", "us-central1-a", labels=OURS)
    gce.add_vm("lab-cpu-999", "us-central1-b", labels={"slurm_cluster_name": "other"})
    assert len(run_sync(HOOK.vms())) == 501


def test_no_listing_of_vms_fetches_the_values_of_their_metadata(gce, monkeypatch):
    gce.add_vm("lab-cpu-0", "us-central1-a", labels=OURS, metadata={"items": [{"key": "startup-script", "value": "x"}]})
    received, parse = [], Vm.parse
    monkeypatch.setattr(Vm, "parse", lambda vm: received.append(vm) or parse(vm))
    assert run_sync(HOOK.vms()) == run_sync(HOOK.vms_named(["lab-cpu-0"]))
    assert [vm["metadata"] for vm in received] == [{"items": [{"key": "startup-script"}]}] * 2


async def test_waiters_share_the_listings_of_groups_and_of_each_zones_tpus(gce):
    gce.add_tpu("lab-tpu-0", "us-central1-a")
    await asyncio.gather(*(HOOK.groups(resume=str(number)) for number in range(20)))
    found = await asyncio.gather(*map(HOOK.tpus, ["us-central1-a", "us-central1-b"] * 10))
    assert list(map(len, found)) == [1, 0] * 10
    assert gce.faults.count("compute.instanceGroupManagers.aggregatedList") == 1
    assert gce.faults.count("tpu.nodes.list") == 2


def test_an_expired_token_is_replaced(gce):
    async def twice():
        await HOOK.vms()
        gce.account.expire_tokens()
        return await HOOK.vms()

    assert run_sync(twice()) == []
    assert gce.faults.count("oauth2.token") == 2


def test_an_operation_that_google_has_forgotten_is_over(gce):
    operation = run_sync(HOOK.operation("projects/sandbox/zones/us-central1-a/operations/operation-1"))
    assert (operation.done, operation.causes) == (True, ())


@pytest.mark.parametrize(
    ("extra", "fix"),
    [({"keyfile_dict": "{secret"}, "check its key"), ({"compute_endpoint": "localhost/x"}, "write compute_endpoint")],
)
def test_a_wrong_connection_is_named_and_its_key_is_not_shown(gce, connect, extra, fix):
    connections = gce.connections()
    connections["google_cloud_default"]["extra"] |= extra
    connect(connections)
    with pytest.raises(WrongRequest, match=f"'google_cloud_default'.*{fix}") as refusal:
        run_sync(HOOK.vms())
    assert "secret" not in str(refusal.value)

"""The Compute Engine and TPU stand-ins, driven by Google's own discovery client."""

import json
import queue
import uuid
from datetime import UTC, datetime, timedelta
from functools import cache

import httpx
import pytest
from google.auth.exceptions import RefreshError
from google.auth.transport.requests import Request
from google.oauth2.service_account import Credentials
from googleapiclient.discovery import build_from_document
from googleapiclient.discovery_cache import get_static_doc
from googleapiclient.errors import HttpError

from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.sandbox.compute.discovery import find_route
from mlfleet.sandbox.compute.errors import Refusal
from mlfleet.sandbox.compute.listing import parse_filter
from mlfleet.sandbox.faults import Fault

REGION, A, B = "us-central1", "us-central1-a", "us-central1-b"
ZONAL = {"project": "sandbox", "zone": A}
REGIONAL = {"project": "sandbox", "region": REGION}
TEMPLATE = "projects/sandbox/global/instanceTemplates/cpu"
LOCATION = f"projects/sandbox/locations/{A}"


@pytest.fixture
def gce():
    with ComputeStandIn() as stand_in:
        stand_in.add_template("cpu", labels={"team": "ml"})
        yield stand_in


def credentials(gce, **changes):
    key = json.loads(gce.connections()["google_cloud_default"]["extra"]["keyfile_dict"])
    return Credentials.from_service_account_info(key | changes, scopes=["cloud-platform"])


@cache
def description(api, version):
    return json.loads(get_static_doc(api, version))


def client(gce, api="compute", version="beta"):
    endpoint = f"{gce.url}/compute/{version}/" if api == "compute" else f"{gce.url}/"
    options = {"api_endpoint": endpoint}
    return build_from_document(description(api, version), credentials=credentials(gce), client_options=options)


@pytest.fixture
def compute(gce):
    return client(gce)


@pytest.fixture
def nodes(gce):
    return client(gce, "tpu", "v2").projects().locations().nodes()


def send(request):
    """Execute a request, and check the reply against the discovery document too."""
    reply = request.execute()
    route = find_route(request.method, httpx.URL(request.uri).path)
    assert list(route.document.violations(route.method["response"], reply, "reply")) == []
    return reply


def refusal(request):
    with pytest.raises(HttpError) as caught:
        request.execute()
    error = json.loads(caught.value.content)["error"]
    return error["code"], error["errors"][0]["reason"] if "errors" in error else error["status"]


def body(count, prefix="n", **more):
    names = {f"{prefix}-{index}": {} for index in range(count)}
    return {"count": str(count), "sourceInstanceTemplate": TEMPLATE, "perInstanceProperties": names} | more


def insert(compute, request, **query):
    operation = send(compute.instances().bulkInsert(**ZONAL, body=request, **query))
    return send(compute.zoneOperations().wait(**ZONAL, operation=operation["name"]))


def codes(operation):
    return [error["code"] for error in operation.get("error", {}).get("errors", [])]


def test_only_its_own_account_gets_in(gce):
    assert httpx.get(f"{gce.url}/compute/v1/{TEMPLATE}").status_code == 401
    with pytest.raises(RefreshError):
        credentials(gce, client_email="other@example.invalid").refresh(Request())


def test_bulk_insert_patches_the_template_and_tells_the_callbacks(gce, compute):
    events = queue.Queue()
    gce.on_start.append(lambda name: events.put(("start", name)))
    gce.on_stop.append(lambda name: events.put(("stop", name)))
    done = insert(compute, body(1, instanceProperties={"labels": {"job": "7"}}))
    assert (done["status"], codes(done)) == ("DONE", [])
    assert send(compute.instances().get(**ZONAL, instance="n-0"))["labels"] == {"team": "ml", "job": "7"}
    send(compute.instances().delete(**ZONAL, instance="n-0"))
    assert [events.get(timeout=30), events.get(timeout=30)] == [("start", "n-0"), ("stop", "n-0")]


def test_a_repeated_request_id_returns_the_first_operation_even_if_it_failed(gce, compute):
    gce.capacity[A], request_id = 0, str(uuid.uuid4())
    first = insert(compute, body(2), requestId=request_id)
    gce.capacity.clear()
    assert insert(compute, body(2), requestId=request_id) == first
    assert codes(first) == ["VM_MIN_COUNT_NOT_REACHED", "ZONE_RESOURCE_POOL_EXHAUSTED"]
    assert (first["clientOperationId"], gce.created) == (request_id, [])


def test_partial_success_shows_its_causes_only_in_the_vms_own_operations(gce, compute):
    gce.quota = 2
    done = insert(compute, body(3, minCount="1"))
    status = done["instancesBulkInsertOperationMetadata"]["perLocationStatus"][f"zones/{A}"]
    assert (codes(done), status["createdVmCount"], status["failedToCreateVmCount"]) == ([], 2, 1)
    wanted = f'operationGroupId="{done["operationGroupId"]}" AND operationType=insert'
    operations = send(compute.zoneOperations().list(**ZONAL, filter=wanted))["items"]
    assert [codes(each) for each in operations] == [[], [], ["QUOTA_EXCEEDED"]]


def test_too_few_vms_are_rolled_back(gce, compute):
    gce.capacity[A] = 2
    assert codes(insert(compute, body(5))) == ["VM_MIN_COUNT_NOT_REACHED"]
    assert (gce.created, gce.vms()) == (["n-0", "n-1"], {})


@pytest.mark.parametrize(("shape", "zones"), [("ANY_SINGLE_ZONE", [B, B]), ("ANY", [A, B, B])])
def test_a_regional_insert_follows_its_shape(gce, compute, shape, zones):
    gce.capacity.update({A: 1, B: 2})
    policy = {"zones": [{"zone": f"zones/{A}"}, {"zone": f"zones/{B}"}], "targetShape": shape}
    send(compute.regionInstances().bulkInsert(**REGIONAL, body=body(3, minCount="1", locationPolicy=policy)))
    assert sorted(vm["zone"].rpartition("/")[2] for vm in gce.vms().values()) == zones


def test_a_reservation_is_safe_from_a_stockout_but_has_a_size(gce, compute):
    gce.capacity[A] = 0
    gce.add_reservation(A, "kept", 2)
    affinity = {
        "consumeReservationType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": ["projects/sandbox/reservations/kept"],
    }
    insert(compute, body(3, minCount="1", instanceProperties={"reservationAffinity": affinity}))
    assert list(gce.vms()) == ["n-0", "n-1"]
    now = datetime.now(UTC)
    gce.add_future_reservation(A, "soon", now - timedelta(1), now + timedelta(1))
    future = send(compute.futureReservations().get(**ZONAL, futureReservation="soon"))
    made = future["status"]["autoCreatedReservations"][0].rpartition("/")[2]
    assert send(compute.reservations().get(**ZONAL, reservation=made))["status"] == "READY"


def test_limits_are_403s(gce, compute):
    gce.hold = True
    send(compute.instances().bulkInsert(**ZONAL, body=body(5000)))
    assert refusal(compute.instances().bulkInsert(**ZONAL, body=body(3001, "m"))) == (403, "rateLimitExceeded")
    gce.quota, gce.quota_up_front = 10, True
    assert refusal(compute.instances().bulkInsert(**ZONAL, body=body(1, "m"))) == (403, "quotaExceeded")
    gce.faults.inject(Fault.THROTTLE, "compute.instances.get")
    assert refusal(compute.instances().get(**ZONAL, instance="n-0")) == (403, "rateLimitExceeded")


@pytest.mark.parametrize(
    ("version", "change", "complaint"),
    [
        ("beta", {"count": 1}, "expected a JSON string"),
        ("beta", {"minimum": "1"}, "Unknown field"),
        ("beta", {"instanceProperties": {"scheduling": {"onHostMaintenance": "STOP"}}}, "'STOP'"),
        ("v1", {"instanceProperties": {"scheduling": {"maintenanceInterval": "PERIODIC"}}}, "Unknown field"),
    ],
)
def test_bodies_must_fit_the_discovery_document(gce, version, change, complaint):
    request = client(gce, version=version).instances().bulkInsert(**ZONAL, body=body(1) | change)
    assert refusal(request) == (400, "invalid")
    assert complaint in gce.violations[0]
    assert gce.created == []


def test_the_aggregated_list_pages_filters_and_admits_gaps(gce, compute):
    insert(compute, body(1100))
    gce.add_vm("other", A)
    gce.add_vm("hidden", B, labels={"team": "ml"})
    gce.unreachable.add(B)
    instances, pages = compute.instances(), []
    fields = "items/*/instances(name,id),nextPageToken,unreachables"
    request = instances.aggregatedList(project="sandbox", filter="labels.team=ml AND name:n-*", fields=fields)
    while request:
        pages.append(send(request))
        request = instances.aggregatedList_next(request, pages[-1])
    assert [len(page["items"][f"zones/{A}"]["instances"]) for page in pages] == [500, 500, 100]
    assert set(pages[0]["items"][f"zones/{A}"]["instances"][0]) == {"name", "id"}
    assert (pages[0]["unreachables"], pages[0]["items"][f"zones/{B}"]) == ([f"zones/{B}"], {})


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True),
        ("name eq n-(1|2)", True),
        ('(name eq "n-.*") (status ne RUNNING)', False),
        ("name = n-2 OR name = n-1 AND status = RUNNING", True),
        ("name = n-1 OR name = n-2 AND status = STOPPING", False),
        ("labels.team:*", False),
    ],
)
def test_filters(text, matches):
    assert parse_filter(text)({"name": "n-1", "status": "RUNNING"}) is matches


def test_a_filter_may_not_mix_its_two_dialects():
    with pytest.raises(Refusal):
        parse_filter('(operationType eq "insert") (insertTime > "2026")')


def test_an_id_names_one_vm_and_never_its_successor(gce, compute):
    first = gce.add_vm("n-0", A)["id"]
    send(compute.instances().delete(**ZONAL, instance=first))
    insert(compute, body(1))
    assert refusal(compute.instances().delete(**ZONAL, instance=first)) == (404, "notFound")
    assert gce.vms()["n-0"]["status"] == "RUNNING"


def test_a_preempted_vm_starts_again_only_if_there_is_room(gce, compute):
    gce.add_vm("n-0", A)
    gce.preempt("n-0")
    for room, status in [(0, "TERMINATED"), (1, "RUNNING")]:
        gce.capacity[A] = room
        send(compute.instances().start(**ZONAL, instance="n-0"))
        assert gce.vms()["n-0"]["status"] == status


def test_a_policy_is_made_once_kept_while_in_use_and_thinner_in_v1(gce, compute):
    policies, policy = compute.resourcePolicies(), {"name": "near", "groupPlacementPolicy": {"maxDistance": 2}}
    send(policies.insert(**REGIONAL, body=policy))
    assert refusal(policies.insert(**REGIONAL, body=policy)) == (409, "alreadyExists")
    insert(compute, body(1, instanceProperties={"resourcePolicies": ["near"]}))
    assert refusal(policies.delete(**REGIONAL, resourcePolicy="near")) == (400, "resourceInUseByAnotherResource")
    in_v1 = send(client(gce, version="v1").resourcePolicies().get(**REGIONAL, resourcePolicy="near"))
    assert in_v1["groupPlacementPolicy"] == {}


def test_a_resize_request_queues_and_then_gives_all_its_vms(gce, compute):
    managers, resizes = compute.regionInstanceGroupManagers(), compute.regionInstanceGroupManagerResizeRequests()
    group = {
        "name": "flex",
        "targetSize": 0,
        "versions": [{"instanceTemplate": TEMPLATE}],
        "distributionPolicy": {"zones": [{"zone": f"zones/{A}"}], "targetShape": "ANY_SINGLE_ZONE"},
        "updatePolicy": {"instanceRedistributionType": "NONE"},
        "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
    }
    where = REGIONAL | {"instanceGroupManager": "flex"}
    gce.capacity[A] = 1
    send(managers.insert(**REGIONAL, body=group))
    send(resizes.insert(**where, body={"name": "first", "instances": [{"name": "n-0"}, {"name": "n-1"}]}))
    (queued,) = send(resizes.list(**where))["items"]
    assert (queued["state"], list(queued["status"]), gce.vms()) == ("ACCEPTED", ["lastAttempt"], {})
    gce.capacity.clear()
    managed = send(managers.listManagedInstances(**where))["managedInstances"]
    assert [each["name"] for each in managed] == ["n-0", "n-1"]
    assert refusal(resizes.cancel(**where, resizeRequest="first"))[0] == 400
    send(managers.deleteInstances(**where, body={"instances": [managed[0]["instance"]]}))
    assert list(gce.vms()) == ["n-1"]
    send(managers.delete(**where))
    assert (gce.vms(), gce.groups(), gce.resize_requests()) == ({}, {}, [])


@pytest.mark.parametrize(("kind", "workers"), [("v3-8", 1), ("v4-32", 4), ("v5litepod-8", 1), ("v6e-16", 4)])
def test_only_a_tpu_of_one_vm_can_be_stopped(gce, nodes, kind, workers):
    create = nodes.create(parent=LOCATION, nodeId="t-0", body={"acceleratorType": kind, "runtimeVersion": "base"})
    assert send(create)["done"] is False
    assert refusal(create) == (409, "ALREADY_EXISTS")
    (node,) = send(nodes.list(parent=LOCATION))["nodes"]
    assert (node["state"], len(node["networkEndpoints"])) == ("READY", workers)
    if workers == 1:
        send(nodes.stop(name=node["name"]))
        assert gce.tpus()["t-0"]["state"] == "STOPPED"
    else:
        assert refusal(nodes.stop(name=node["name"]))[0] == 400
    send(nodes.delete(name=node["name"]))
    assert gce.tpus() == {}


def test_a_tpu_stockout_shows_in_the_operation(gce, nodes):
    gce.capacity[A] = 0
    started = send(nodes.create(parent=LOCATION, nodeId="t-0", body={"acceleratorType": "v2-8", "runtimeVersion": "x"}))
    done = send(client(gce, "tpu", "v2").projects().locations().operations().get(name=started["name"]))
    assert (done["done"], done["error"]["code"], gce.tpus()) == (True, 8, {})

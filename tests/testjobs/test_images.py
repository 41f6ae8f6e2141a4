"""Images' names, and what each kind of registry says of them."""

import json
import socket
from datetime import timedelta

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.sandbox import images
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.server import Response
from mlfleet.testjobs.backends.slurm.scripts import _for_enroot
from mlfleet.testjobs.cause.variants import Variants
from mlfleet.testjobs.images import oci
from mlfleet.testjobs.images.builds import Build, between, likely_pattern
from mlfleet.testjobs.images.reference import Reference, pinned
from mlfleet.testjobs.images.registries import Registries
from mlfleet.testjobs.run.plan import make_plan
from tests.testjobs.registries import HostedRegistry, real_registry
from tests.testjobs.samples import NOON, OWNER, matrix

DIGEST = "sha256:" + "ab" * 32
ECR = "123456789012.dkr.ecr.us-east-1.amazonaws.com/team/train"


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("ubuntu", ("docker.io", "library/ubuntu", "latest")),
        ("pytorch/pytorch:2.3", ("docker.io", "pytorch/pytorch", "2.3")),
        ("ubuntu:22", ("docker.io", "library/ubuntu", "22")),
        ("index.docker.io/ubuntu:22.04", ("docker.io", "library/ubuntu", "22.04")),
        ("nvcr.io#nvidia/pytorch:24.05-py3", ("nvcr.io", "nvidia/pytorch", "24.05-py3")),
        ("localhost:5000/a/b/c", ("localhost:5000", "a/b/c", "latest")),
        (f"ghcr.io/a/b:v1@{DIGEST}", ("ghcr.io", "a/b", DIGEST)),
        (f"nvcr.io#a/b:{DIGEST}", ("nvcr.io", "a/b", DIGEST)),
        *((path, None) for path in ("", "/images/a", "./a", "train.sqsh", "dockerd://a", "me@nvcr.io#a/b", "a/../b")),
    ],
)
def test_an_images_name_is_taken_apart(image, parts):
    found = Reference.parse(image)
    assert (found and (found.registry, found.repository, found.version)) == parts


def test_enroot_gets_a_digest_in_the_place_of_a_tag():
    assert _for_enroot(pinned("nvcr.io/nvidia/jax:nightly", DIGEST)) == f"nvcr.io#nvidia/jax:{DIGEST}"


def build(minute, *tags):
    return Build(f"sha256:{minute}{tags}", tags, NOON + timedelta(minutes=minute))


def test_the_builds_between_two_images_are_of_their_kind_and_in_order():
    good, bad = build(1, "nightly-8-py311"), build(9, "nightly-py311", "nightly-11-py311")
    others = [build(0, "nightly-7-py311"), build(3, "nightly-9-py312"), build(4, "pr-17-py311"), build(5)]
    builds = [
        bad,
        build(6, "nightly-10-py311"),
        *others,
        good,
        build(2, "nightly-9-py311"),
        build(10, "nightly-12-py311"),
    ]
    pattern = likely_pattern(good, bad)
    assert pattern == "nightly-*-py311"
    wanted = [f"nightly-{number}-py311" for number in (8, 9, 10, 11)]
    assert [each.label(pattern) for each in between(builds, good, bad, pattern)] == wanted
    reproducible = [Build(each.digest, each.tags, NOON) for each in builds]
    assert [each.label(pattern) for each in between(reproducible, reproducible[6], reproducible[0], pattern)] == wanted
    with pytest.raises(WrongRequest, match="is older than the last good one"):
        between(builds, bad, good, pattern)


async def listed(registries, image, pattern="*", digests=()):
    async with registries.repository(Reference.parse(image)) as repository:
        builds = await repository.builds(pattern, digests)
    return [(each.digest, sorted(each.tags)) for each in sorted(builds, key=lambda each: (each.made_at, each.tags))]


async def test_a_real_registry_follows_a_moved_tag_and_forgets_a_deleted_image(tmp_path):
    registries = Registries(Aws(), {})
    with real_registry(tmp_path) as registry:
        image = f"{registry.host}/team/train"
        old = registry.push("team/train", 1, "nightly")
        assert await registries.digests([f"{image}:nightly", f"{image}:no"]) == {
            f"{image}:nightly": old,
            f"{image}:no": None,
        }
        middle, new = registry.push("team/train", 2, "z"), registry.push("team/train", 3, "a", "nightly")
        assert await listed(registries, image, digests=(old,)) == [(old, []), (middle, ["z"]), (new, ["a", "nightly"])]
        registry.delete("team/train", old)
        assert await registries.digests([f"{image}@{old}"]) == {f"{image}@{old}": None}


@pytest.fixture
def hosted(connect, airflow, monkeypatch):
    monkeypatch.setattr(oci, "_TRIES", 2)
    with HostedRegistry() as registry:
        connect(registry.connections())
        registry.client = Registries(Aws(), {f"{registry.host}:{registry.port}": "registry"})
        yield registry


@pytest.mark.parametrize(("scheme", "names_digests"), [("Bearer", True), ("Basic", False)])
async def test_a_hosted_registry_is_logged_in_to_and_read_page_by_page(hosted, scheme, names_digests):
    hosted.scheme, hosted.names_digests = scheme, names_digests
    pushed = [(hosted.push(minute, f"b{9 - minute}"), [f"b{9 - minute}"]) for minute in range(5)]
    hosted.push(9, "other")
    hosted.faults.inject(Fault.ERROR, "tags")
    assert await listed(hosted.client, hosted.image, "b*") == pushed


@pytest.mark.parametrize(
    "trouble", ["no login", "no connection", "away", "a login page", "a realm elsewhere", "no realm"]
)
async def test_a_registry_that_cannot_be_read_gives_no_digest_and_no_absence(hosted, trouble, monkeypatch):
    hosted.push(1, "nightly")
    logins = {"no login": {}, "no connection": dict.fromkeys(hosted.client.logins, "absent")}
    client = Registries(Aws(), logins.get(trouble, hosted.client.logins))
    if trouble == "away":
        hosted.faults.inject(Fault.ERROR, times=100)
    if trouble == "a login page":
        monkeypatch.setattr(hosted, "handle", lambda request: Response(200, b"<html>Sign in</html>"))
    if trouble == "a realm elsewhere":
        hosted.realm = f"http://localhost:{hosted.port}/token"
    if trouble == "no realm":
        handle = hosted.handle
        monkeypatch.setattr(hosted, "handle", lambda asked: Response(404) if "token" in asked.path else handle(asked))
    assert await client.digests([f"{hosted.image}:nightly"]) == {}
    with pytest.raises(FleetError, match=f"the registry {hosted.host}:{hosted.port} cannot be read") as raised:
        await listed(client, hosted.image)
    assert "wörd" not in str(raised.value)


async def test_a_registry_that_is_away_holds_up_a_plan_only_once(hosted):
    document = matrix({"name": "one", "image": f"{hosted.image}:${{tag}}"}, variables={"tag": "a"}, reshard=None)
    variants = Variants(make_plan(document, None, OWNER), document, Aws())
    hosted.faults.inject(Fault.ERROR, times=100)
    requests = []
    for tag in "abc":
        await variants.look_up([variants.recipe("one", {"tag": tag})])
        requests.append(hosted.faults.count())
    assert requests == [4] * 3


async def test_the_offline_environment_lets_no_look_up_leave_this_machine(monkeypatch):
    reached = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: reached.append(host) or [])
    assert await Registries(Aws(), {}).digests(["image", "registry.invalid/team/train:1"]) == {}
    assert reached == []


async def test_ecr_is_read_through_its_own_api_page_by_page(aws):
    class Paging:
        def handle(self, request):
            reply = aws.moto(request)
            if aws.operation(request) != "ecr.DescribeImages":
                return reply
            rest = json.loads(reply.body)["imageDetails"][::-1][(start := int(request.json().get("nextToken", 0))) :]
            return Response.json({"imageDetails": rest[:2]} | ({"nextToken": str(start + 2)} if rest[2:] else {}))

    aws.mount("ecr", Paging())
    pushed = [(images.push(aws, f"{ECR}:b{number}"), [f"b{number}"]) for number in range(3)]
    registries, names = Registries(Aws(), {}), [f"{ECR}:b1", f"{ECR}:b7", f"{ECR}-elsewhere:b1"]
    assert await registries.digests(names) == {names[0]: pushed[1][0], names[1]: None}
    assert await listed(registries, ECR) == pushed
    aws.refuse("AccessDeniedException", "ecr.BatchGetImage")
    assert await registries.digests(names[:1]) == {}

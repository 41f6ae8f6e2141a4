"""Image registries on loopback: Debian's real one, and a stand-in with the habits of the hosted ones."""

import base64
import hashlib
import json
import os
import re
import shutil
from contextlib import contextmanager, suppress

import httpx
import pytest

from mlfleet.sandbox.images import MANIFEST_TYPE, Contents, manifest
from mlfleet.sandbox.processes import Child, end, wait_until
from mlfleet.sandbox.server import HOST, Response, StandIn, free_port

INDEX_TYPE = "application/vnd.oci.image.index.v1+json"


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def config_of(minute):
    created = f"2026-04-01T{minute // 60:02}:{minute % 60:02}:00.123456789Z"
    return json.dumps({"created": created, "architecture": "amd64", "os": "linux"}).encode()


class RealRegistry:
    def __init__(self, port):
        self.host = f"{HOST}:{port}"
        self._http = httpx.Client(base_url=f"http://{self.host}", trust_env=False)

    def is_up(self):
        with suppress(httpx.TransportError):
            return self._http.get("/v2/").is_success

    def push(self, repository, minute, *tags, contents=None):
        config = config_of(minute)
        upload = httpx.URL(self._http.post(f"/v2/{repository}/blobs/uploads/").headers["Location"])
        self._http.put(upload.copy_merge_params({"digest": digest_of(config)}), content=config).raise_for_status()
        content = json.dumps(manifest(config, contents or Contents())).encode()
        for tag in tags:
            headers = {"Content-Type": MANIFEST_TYPE}
            self._http.put(f"/v2/{repository}/manifests/{tag}", content=content, headers=headers).raise_for_status()
        return digest_of(content)

    def delete(self, repository, digest):
        self._http.delete(f"/v2/{repository}/manifests/{digest}").raise_for_status()


@contextmanager
def real_registry(folder):
    if not (program := shutil.which("docker-registry")):
        pytest.skip("docker-registry is not installed; run .ci/install-registry")
    registry = RealRegistry(free_port())
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}, "delete": {"enabled": True}}
    (file := folder / "registry.yaml").write_text(
        json.dumps({"version": 0.1, "storage": storage, "http": {"addr": registry.host}})
    )
    child = Child([program, "serve", str(file)], env={"PATH": os.defpath}, log=folder / "registry.log")
    try:
        wait_until(registry.is_up, "the registry")
        yield registry
    finally:
        end([child], grace=0)


class HostedRegistry(StandIn):
    """One repository, ``team/train``. It wants a token, pages its tags by name, and redirects to its blobs.

    Each image is an index whose first entry is an attestation, as BuildKit may push it.
    """

    def __init__(self, scheme="Bearer"):
        super().__init__()
        self.scheme, self.names_digests = scheme, True
        self.tags, self.content, self.realm = {}, {}, None

    @property
    def image(self):
        return f"{self.host}:{self.port}/team/train"

    def push(self, minute, *tags):
        def keep(content):
            self.content[digest_of(content)] = content
            return digest_of(content)

        keep(config := config_of(minute))
        image = {"digest": keep(json.dumps(manifest(config, Contents())).encode()), "platform": {"os": "linux"}}
        attestation = {"digest": digest_of(b"none"), "platform": {"os": "unknown"}}
        digest = keep(json.dumps({"schemaVersion": 2, "manifests": [attestation, image]}).encode())
        self.tags |= dict.fromkeys(tags, digest)
        return digest

    def connections(self):
        return {"registry": {"conn_type": "generic", "login": "robot", "password": "pa:ss wörd"}}

    def operation(self, request):
        return re.search("token|tags|manifests|blobs|cdn", request.path)[0]

    def handle(self, request):
        kind, last, given = self.operation(request), request.path.rpartition("/")[2], request.headers["Authorization"]
        login = "Basic " + base64.b64encode("robot:pa:ss wörd".encode()).decode()
        if kind == "token":
            asked = {"service": "hosted", "scope": "repository:team/train:pull"}
            return (
                Response.json({"access_token": "t0ken"}) if (given, request.query) == (login, asked) else Response(401)
            )
        if kind == "cdn":
            return Response(200, self.content[last])
        if given != ("Bearer t0ken" if self.scheme == "Bearer" else login):
            realm = self.realm or f"{self.url}/token"
            challenge = f'{self.scheme} realm="{realm}",service="hosted",scope="repository:team/train:pull"'
            return Response(401, headers={"WWW-Authenticate": challenge})
        if kind == "tags":
            later = sorted(tag for tag in self.tags if tag > request.query.get("last", ""))
            reply = Response.json({"name": "team/train", "tags": later[:2]})
            reply.headers |= {"Link": f'<{request.path}?n=2&last={later[1]}>; rel="next"'} if later[2:] else {}
            return reply
        if kind == "blobs":
            return Response(307, headers={"Location": f"/cdn/{last}"})
        if (digest := self.tags.get(last, last)) not in self.content or INDEX_TYPE not in request.headers["Accept"]:
            return Response(404)
        return Response(200, self.content[digest], {"Docker-Content-Digest": digest} if self.names_digests else {})

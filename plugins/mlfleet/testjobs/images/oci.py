"""A repository of any registry that speaks the OCI distribution API. No layer is ever pulled."""

from __future__ import annotations

import hashlib
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Any

import httpx

from mlfleet.core.clients.pacing import in_batches
from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.testjobs.images.builds import Build
from mlfleet.testjobs.images.reference import DIGEST

#: Asked for less, a registry converts the manifest or picks one platform's, and either has another digest.
MANIFEST_TYPES = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
]
#: A listing has no times, so each tag that fits the pattern costs up to four more requests.
MAX_TAGS = 2000
_MAX_PAGES, _AT_ONCE, _TRIES = 1000, 8, 4


class RegistryLogin(httpx.Auth):
    """Answers a registry's challenge with the login itself, or with a token that it gets for the login."""

    def __init__(self, user: str = "", password: str = "") -> None:
        self._basic = httpx.BasicAuth(user, password) if user or password else None
        self._header = ""

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        if self._header:
            request.headers["Authorization"] = self._header
        response = yield request
        # A challenge from where a redirect led is not the registry's, and gets no login.
        if response.status_code != httpx.codes.UNAUTHORIZED or response.url.netloc != request.url.netloc:
            return
        scheme, _, rest = response.headers.get("WWW-Authenticate", "").partition(" ")
        if scheme.lower() == "bearer":
            asked = dict(re.findall(r'(\w+)="([^"]*)"', rest))
            realm = httpx.URL(asked.pop("realm", "")).copy_merge_params(asked)
            if realm.scheme not in ("https", request.url.scheme):
                return
            reply = yield self._signed(httpx.Request("GET", realm, extensions=request.extensions))
            await reply.aread()
            if reply.status_code == httpx.codes.NOT_FOUND:  # Passed on, it would read as "there is no such image".
                raise WrongRequest("its token service answers HTTP 404")
            if not reply.is_success:
                return
            granted = reply.json()
            request.headers["Authorization"] = f"Bearer {granted.get('token') or granted['access_token']}"
        elif not self._basic:
            return
        else:
            self._signed(request)
        self._header = request.headers["Authorization"]
        yield request

    def _signed(self, request: httpx.Request) -> httpx.Request:
        return next(self._basic.auth_flow(request)) if self._basic else request


class OciRepository:
    """``client`` has the registry's address and a ``RegistryLogin``."""

    def __init__(self, client: httpx.AsyncClient, repository: str) -> None:
        self._client, self._path = client, f"/v2/{repository}"

    async def digest(self, version: str) -> str | None:
        """Return the digest of a tag or of a digest, or None if the repository has no such image."""
        # Docker Hub counts a GET as a pull, and a HEAD as none.
        if not (reply := await self._ask("HEAD", f"{self._path}/manifests/{version}")):
            return None
        if re.fullmatch(DIGEST, said := reply.headers.get("Docker-Content-Digest", "")):
            return str(said)
        # The header is optional. A proxy's login page must not be taken for a manifest.
        reply = await self._ask("GET", f"{self._path}/manifests/{version}")
        if reply and "schemaVersion" in reply.json():
            return f"sha256:{hashlib.sha256(reply.content).hexdigest()}"
        raise TryAgain("its reply is no manifest")

    async def builds(self, pattern: str, digests: tuple[str, ...]) -> list[Build]:
        """Return the images with a tag like the pattern, and these, which may have lost theirs."""
        tags = [tag for tag in await self._tags() if fnmatchcase(tag, pattern)]
        if len(tags) > MAX_TAGS:
            raise WrongRequest(f"{len(tags):,} tags fit {pattern!r}, and the limit is {MAX_TAGS:,}; narrow bisect.tags")
        by_digest = grouped([(digest, tag) async for tag, digest in in_batches(self.digest, tags, _AT_ONCE)])
        found = [digest for digest in dict.fromkeys([*by_digest, *digests]) if digest]
        times = in_batches(self._built_at, found, _AT_ONCE)
        return [Build(digest, tuple(by_digest[digest]), at) async for digest, at in times]

    async def _tags(self) -> list[str]:
        tags, address = list[str](), f"{self._path}/tags/list"
        for _ in range(_MAX_PAGES):
            if not (reply := await self._ask("GET", address)):
                raise WrongRequest("it has no such repository")
            tags += reply.json()["tags"] or ()
            if "next" not in reply.links:
                return tags
            # Only the path is taken: the login must not follow a link to another host.
            address = reply.url.join(reply.links["next"]["url"]).raw_path.decode()
        raise WrongRequest(f"its list of tags has more than {_MAX_PAGES} pages")

    async def _built_at(self, digest: str) -> datetime | None:
        manifest = await self._document(f"manifests/{digest}")
        # An index also lists attestations, whose platform is "unknown".
        images = [each for each in manifest.get("manifests", ()) if each.get("platform", {}).get("os") != "unknown"]
        if images:
            manifest = await self._document(f"manifests/{images[0]['digest']}")
        config = await self._document(f"blobs/{manifest['config']['digest']}") if "config" in manifest else {}
        with suppress(ValueError, TypeError, KeyError):
            return built if (built := datetime.fromisoformat(config["created"])).tzinfo else built.replace(tzinfo=UTC)
        return None

    async def _document(self, path: str) -> dict[str, Any]:
        reply = await self._ask("GET", f"{self._path}/{path}")
        return dict(reply.json()) if reply else {}

    async def _ask(self, method: str, address: str) -> httpx.Response | None:
        """Return None for what the registry does not have."""

        async def send() -> httpx.Response | None:
            try:
                reply = await self._client.request(method, address, headers={"Accept": ", ".join(MANIFEST_TYPES)})
            except httpx.RequestError as error:
                # Named by its type alone: its text can quote a header, and so a token.
                raise TryAgain(f"it does not answer ({type(error).__name__})") from None
            if reply.is_server_error or reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
                raise TryAgain(f"it answers HTTP {reply.status_code}")
            if reply.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                raise WrongRequest(f"it refuses the login (HTTP {reply.status_code}); name a connection in registries")
            if not reply.is_success and reply.status_code != httpx.codes.NOT_FOUND:
                raise WrongRequest(f"it answers HTTP {reply.status_code}")
            return reply if reply.is_success else None

        return await patiently(send, tries=_TRIES)

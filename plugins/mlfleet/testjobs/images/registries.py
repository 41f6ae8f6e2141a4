"""Ask whichever registry holds an image about it."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial

import httpx

from mlfleet.core.airflow import settings
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import FleetError, TryAgain, WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.goal import task_log
from mlfleet.testjobs.images import ecr
from mlfleet.testjobs.images.oci import OciRepository, RegistryLogin
from mlfleet.testjobs.images.reference import DOCKER_HUB, Reference

#: How long one look-up may hold up a run that can do without its answer.
_LOOK_UP_SECONDS = 20


@dataclass(frozen=True)
class Registries:
    aws: Aws
    #: The matrix's ``registries``: a connection's id by a registry's host.
    logins: Mapping[str, str]
    #: The registries that gave ``digests`` no answer. Waiting for one again for each test would use up the plan's time.
    _away: set[str] = field(default_factory=set)

    async def digests(self, images: Collection[str]) -> dict[str, str | None]:
        """Return each image's digest, or None if there is no such image. One that cannot be read is left out."""
        found: dict[str, str | None] = {}
        parsed = ((Reference.parse(image), image) for image in images)
        references = ((each, image) for each, image in parsed if each and each.registry not in self._away)

        async def look_up(own: list[tuple[Reference, str]]) -> None:
            try:
                async with self.repository(own[0][0]) as repository:
                    for reference, image in own:
                        ask = patiently(partial(repository.digest, reference.version), tries=2)
                        found[image] = await asyncio.wait_for(ask, _LOOK_UP_SECONDS)
            except FleetError as error:
                task_log.warning("No digest is known for the images of %s: %s", own[0][0].name, error)
                if isinstance(error, TryAgain):
                    self._away.add(own[0][0].registry)

        await asyncio.gather(*map(look_up, grouped((each[0].name, each) for each in references).values()))
        return found

    @asynccontextmanager
    async def repository(self, reference: Reference) -> AsyncIterator[ecr.EcrRepository | OciRepository]:
        """Whatever goes wrong inside is raised as a ``FleetError`` that names the registry."""
        where = f"the registry {reference.registry} cannot be read"
        try:
            if ecr.HOST.fullmatch(reference.registry) and reference.registry not in self.logins:
                yield ecr.EcrRepository(self.aws, reference)
            else:
                async with await self._client(reference.registry) as client:
                    yield OciRepository(client, reference.repository)
        except (TryAgain, WrongRequest) as error:
            raise (TryAgain if isinstance(error, TryAgain) else WrongRequest)(f"{where}: {error}") from None
        except TimeoutError:
            raise TryAgain(f"{where}: it does not answer") from None
        except (ValueError, LookupError, TypeError, AttributeError, OSError, httpx.InvalidURL) as error:
            raise WrongRequest(f"{where}: its reply or its connection is not usable ({type(error).__name__})") from None

    async def _client(self, registry: str) -> httpx.AsyncClient:
        host = "registry-1.docker.io" if registry == DOCKER_HUB else registry
        # As in Docker, a registry on this machine needs no TLS.
        address = f"{'http' if host.partition(':')[0] in ('127.0.0.1', 'localhost') else 'https'}://{host}"
        login, authority = RegistryLogin(), None
        if conn_id := self.logins.get(registry):
            from mlfleet.core.airflow import runtime  # Late: only a login needs Airflow.

            connection = await runtime.connection(conn_id)
            login = RegistryLogin(connection.login or "", connection.password or "")
            address = connection.host if connection.host and "://" in connection.host else address
            authority = connection.extra_dejson.get("ca_file")
        _refuse_unlisted(httpx.URL(address))
        secure = await asyncio.to_thread(ssl.create_default_context, cafile=authority)

        async def check(request: httpx.Request) -> None:
            _refuse_unlisted(request.url)

        return httpx.AsyncClient(
            base_url=address, auth=login, verify=secure, follow_redirects=True, event_hooks={"request": [check]}
        )


def _refuse_unlisted(address: httpx.URL) -> None:
    """It also applies to where a registry sends us for a token or a file."""
    allowed = settings.option("registry_hosts").replace(",", " ").split() or ["*"]
    if not any(fnmatchcase(address.host, pattern) for pattern in allowed):
        raise WrongRequest(f"{address.host} is not among [mlfleet] registry_hosts")

"""An image's name, taken apart. Everything here is pure."""

from __future__ import annotations

import re
from typing import NamedTuple

DOCKER_HUB = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}"
# Enroot parts the registry from the repository with #, and takes a digest in the tag's place.
_REFERENCE = re.compile(
    r"(?P<name>(?:(?P<registry>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)[/#])?"
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*))"
    rf"(?::(?P<tag>\w[\w.-]{{0,127}}))??(?:[@:](?P<digest>{DIGEST}))?",
    re.ASCII,
)


class Reference(NamedTuple):
    #: As it was written, without the tag and the digest.
    name: str
    registry: str
    repository: str
    tag: str
    digest: str

    @classmethod
    def parse(cls, image: str) -> Reference | None:
        """Return None for what no registry holds, such as a squashfs file."""
        if image.endswith(".sqsh") or not (found := _REFERENCE.fullmatch(image)):
            return None
        registry, repository = found["registry"] or DOCKER_HUB, found["repository"]
        if registry in ("index.docker.io", "registry-1.docker.io"):
            registry = DOCKER_HUB
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(found["name"], registry, repository, found["tag"] or "latest", found["digest"] or "")

    @property
    def version(self) -> str:
        return self.digest or self.tag


def pinned(image: str, digest: str) -> str:
    """Return the name by which a job runs the image: its digest if that is known, and else as it was written."""
    reference = Reference.parse(image)
    return f"{reference.name}@{digest}" if reference and digest else image


def short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def described(image: str, digest: str) -> str:
    return f"{image} ({short(digest)})" if digest and digest not in image else image

"""The builds of one repository, and those between two of them. Everything here is pure."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import takewhile

from mlfleet.core.errors import WrongRequest
from mlfleet.testjobs.images.reference import short


@dataclass(frozen=True)
class Build:
    digest: str
    tags: tuple[str, ...]
    #: When it was pushed or, where the registry does not say, built. None if the image does not say either.
    made_at: datetime | None

    def label(self, pattern: str) -> str:
        """Return the tag that tells most about it. ``nightly`` moves on, and ``nightly-0412`` stays."""
        tags = [tag for tag in self.tags if fnmatchcase(tag, pattern)] or self.tags
        return max(tags, key=lambda tag: (len(tag), tag), default=short(self.digest))


def likely_pattern(good: Build, bad: Build) -> str:
    """Return the words that their tags share, as ``nightly-*-py311``. A repository may hold other kinds of build."""

    def shared(old: str, new: str) -> str:
        first, second = re.split(r"([-_.])", old), re.split(r"([-_.])", new)
        start = len(_common(first, second))
        end = _common(first[start:][::-1], second[start:][::-1])
        return "".join([*first[:start], "*", *reversed(end)])

    return max((shared(old, new) for old in good.tags for new in bad.tags), key=len, default="*")


def _common(first: list[str], second: list[str]) -> list[str]:
    return [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def between(builds: Sequence[Build], good: Build, bad: Build, pattern: str) -> list[Build]:
    """Return ``good``, the builds after it that have a tag like the pattern, and ``bad``."""
    wanted = [each for each in builds if any(fnmatchcase(tag, pattern) for tag in each.tags)]
    # Reproducible builds all claim one time. Then the tags' numbers are the only order.
    timed = good.made_at and bad.made_at and good.made_at != bad.made_at

    def place(build: Build) -> tuple[float, list[str]]:
        words = [word.zfill(40) if word.isdigit() else word for word in re.split(r"([0-9]+)", build.label(pattern))]
        return build.made_at.timestamp() if timed and build.made_at else 0, words

    if timed and place(good) > place(bad):
        raise WrongRequest(
            f"The first bad image, {bad.label(pattern)}, is older than the last good one, {good.label(pattern)}; "
            "list the builds from good to bad with --over"
        )
    if not timed and not (good.tags and bad.tags):
        raise WrongRequest("The registry does not say in which order the images were built; list them with --over")
    inner = (each for each in wanted if each.digest not in (good.digest, bad.digest))
    return [good, *sorted((each for each in inner if place(good) < place(each) < place(bad)), key=place), bad]

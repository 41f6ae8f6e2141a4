"""The pools file. All times are in seconds."""

from __future__ import annotations

import re
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from mlfleet.core.inputs.config import UserModel
from mlfleet.core.inputs.fields import ANY_CASE, shaped
from mlfleet.jenkins import labels

DEFAULT_FILE = "jenkins/pools.yaml"
DEFAULT_CONN_ID = "jenkins_default"

_POOL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
_WEEK = 7 * 86400


def _words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _one_line(text: str) -> str:
    if not (text := text.strip()) or not text.isprintable():
        raise ValueError("write it on one line, without control characters, and do not leave it empty")
    return text


def _label(text: str) -> str:
    if isinstance(labels.parse(text), labels.Compound) or text in ("&&", "||"):
        raise ValueError(f"{text!r} is an expression; list the labels that an agent has, such as [gpu, linux]")
    return text


Line = Annotated[str, Field(max_length=255), AfterValidator(_one_line)]
Lines = Annotated[tuple[Line, ...], BeforeValidator(_words), Field(max_length=20)]
TemplateVersion = Annotated[
    str, shaped(r"[1-9][0-9]*|\$Default|\$Latest", "give a version number, $Default or $Latest")
]
Role = Annotated[
    str, shaped(r"(arn:[a-z-]+:iam::\d{12}:role/([\w+=,.@-]+/)*)?[\w+=,.@-]+", "give one IAM role's name or ARN")
]
Tunnel = Annotated[Line, shaped(r"(\[[0-9A-Fa-f:]+\]|[\w.-]*)(:\d*)?", "give host:port, such as agents.example:50000")]


class LaunchOption(NamedTuple):
    """One way to get a machine. None leaves the choice to the launch template."""

    spot: bool
    instance_type: str | None
    subnet: str | None

    def __str__(self) -> str:
        words = ["spot" if self.spot else "", self.instance_type, f"in {self.subnet}" if self.subnet else ""]
        return " ".join(filter(None, words)) or "the template's instance"


class Pool(UserModel):
    labels: Annotated[
        tuple[Annotated[Line, AfterValidator(_label)], ...],
        BeforeValidator(_words),
        Field(min_length=1, max_length=100),
    ]
    launch_template: Line
    max_agents: int = Field(ge=0, le=10_000)
    executors: int = Field(default=1, ge=1, le=1000)
    warm_agents: int = Field(default=0, ge=0)
    min_queue_age: float = Field(default=30, ge=0, le=_WEEK)
    idle_timeout: float = Field(default=600, ge=0, le=_WEEK)
    startup_timeout: float = Field(default=300, gt=0, le=_WEEK)
    max_launches_per_round: int = Field(default=20, ge=1)
    max_failed_starts: int = Field(default=3, ge=1)
    pause_time: float = Field(default=900, ge=0, le=_WEEK)
    unlabelled_jobs: bool = False

    launch_template_version: TemplateVersion = "$Default"
    #: The role of the template's instance profile. Only ``mlfleet policy`` reads it.
    role: Role | None = None
    subnets: Lines = ()
    instance_types: Lines = ()
    market: Annotated[Literal["on-demand", "spot", "spot-then-on-demand"], ANY_CASE] = "on-demand"

    os: Annotated[Literal["linux", "windows"], ANY_CASE] = "linux"
    work_dir: Line | None = None
    setup: str = ""

    @field_validator("setup")
    @classmethod
    def _fits_in_user_data(cls, script: str) -> str:
        if len(script.encode()) > 10_000:
            raise ValueError("it is over 10,000 bytes, and EC2 limits user data; move it into the image")
        return script

    @model_validator(mode="after")
    def _warm_fits(self) -> Self:
        # A maximum of 0 switches a pool off, and should need no second edit.
        if self.warm_agents > self.max_agents > 0:
            raise ValueError(f"warm_agents is above max_agents; lower it to {self.max_agents} or less")
        return self

    @property
    def root(self) -> str:
        return self.work_dir or (r"C:\jenkins" if self.os == "windows" else "/var/lib/jenkins-agent")

    @property
    def options(self) -> list[LaunchOption]:
        """The ways to launch, in the order in which they are tried."""
        markets = {"on-demand": [False], "spot": [True], "spot-then-on-demand": [True, False]}[self.market]
        return [LaunchOption(*each) for each in product(markets, self.instance_types or [None], self.subnets or [None])]


#: Stands for a pool that is no longer in the file, so that its agents are drained.
REMOVED_POOL = Pool(labels=("removed",), launch_template="removed", max_agents=0)


class Pools(UserModel):
    pools: dict[str, Pool] = Field(min_length=1, max_length=100)
    max_launches_per_round: int = Field(default=100, ge=1, le=500)
    restart_grace: float = Field(default=300, ge=0, le=_WEEK)
    #: Takes the place of the controller's address in ownership, so that the address can change.
    controller: Line | None = None
    agent_url: Line | None = None
    tunnel: Tunnel | None = None

    @field_validator("pools")
    @classmethod
    def _names(cls, pools: dict[str, Pool]) -> dict[str, Pool]:
        for name in pools:
            if not _POOL_NAME.fullmatch(name):
                raise ValueError(
                    f"{name[:60]!r} cannot start a node's name; use up to 40 letters, digits, '-', '_' and '.'"
                )
        return pools

    @field_validator("agent_url")
    @classmethod
    def _url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("give a whole URL without credentials, such as https://jenkins.internal/")
        return url.rstrip("/") + "/"

    def pool(self, name: str) -> Pool:
        return self.pools.get(name, REMOVED_POOL)

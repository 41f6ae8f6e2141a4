"""The file that says where to sweep."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from mlfleet.core.aws import DEFAULT_CONN_ID, Aws
from mlfleet.core.config import UserModel
from mlfleet.pool.model import BucketName

DEFAULT_FILE = "janitor.yaml"
_MAX_PLACES = 100


class _AwsPlace(UserModel):
    aws_conn_id: str = DEFAULT_CONN_ID
    region_name: str | None = None

    @property
    def aws(self) -> Aws:
        return Aws(conn_id=self.aws_conn_id, region_name=self.region_name)


class Region(_AwsPlace):
    @property
    def label(self) -> str:
        return f"SageMaker ({', '.join(filter(None, (self.aws_conn_id, self.region_name)))})"


class Cluster(UserModel):
    aistore_conn_id: str = "aistore_default"

    @property
    def label(self) -> str:
        return f"AIStore ({self.aistore_conn_id})"


class PoolBucket(_AwsPlace):
    bucket: BucketName
    expire_finished: bool = True
    keep_finished_days: float = Field(default=30, gt=0, le=36500)
    #: Off by default: a pass also frees other deployments' lapsed tickets.
    granting_pass: bool = False

    @property
    def label(self) -> str:
        return f"s3://{self.bucket}"


class Places(UserModel):
    """A system that is left out is not swept."""

    sagemaker: list[Region] = Field(default_factory=list, max_length=_MAX_PLACES)
    dsort: list[Cluster] = Field(default_factory=list, max_length=_MAX_PLACES)
    pools: list[PoolBucket] = Field(default_factory=list, max_length=_MAX_PLACES)

    @model_validator(mode="after")
    def _check_any(self) -> Self:
        if not (self.sagemaker or self.dsort or self.pools):
            raise ValueError("there is nothing to sweep; list a place under sagemaker, dsort or pools")
        return self

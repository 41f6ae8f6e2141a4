"""The file that Slurm hands its resume program, in the formats of 22.05 and of 23.02 and later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator

from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import is_unset
from mlfleet.slurm import hostlist


def _valid(text: str) -> str:
    hostlist.expand(text)
    return text


_Hostlist = Annotated[str, AfterValidator(_valid)]


class _Part(BaseModel):
    # Each release of Slurm adds keys.
    model_config = ConfigDict(frozen=True, extra="ignore", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, Mapping) else data


class ResumeJob(_Part):
    """Nodes are hostlists. Slurm 22.05 names no partition: ask ``Controller.jobs``."""

    job_id: int = Field(gt=0)
    nodes_alloc: _Hostlist = Field(validation_alias=AliasChoices("nodes_alloc", "nodes", "nodes_resume"))
    nodes_resume: _Hostlist = Field(validation_alias=AliasChoices("nodes_resume", "nodes", "nodes_alloc"))
    partition: str | None = None


class ResumeData(_Part):
    all_nodes_resume: _Hostlist = Field("", validation_alias=AliasChoices("all_nodes_resume", "all_nodes"))
    jobs: tuple[ResumeJob, ...] = ()

    @classmethod
    def load(cls, source: config.Source | None) -> Self:
        """Read an operator's ``resume_data``: nothing, a mapping, JSON text or the path of a file."""
        return cls() if source is None or is_unset(source) else config.load(cls, source, "resume_data")

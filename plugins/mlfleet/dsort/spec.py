"""A dSort spec, checked before it is sent.

The server ignores unknown keys, drops the connection on most wrong values, and reports success for input
that it never found. So everything that can be known without it is settled here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, field_validator, model_validator

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import is_unset
from mlfleet.core.inputs.fields import ANY_CASE, shaped
from mlfleet.core.reconcile.goal import task_log
from mlfleet.dsort.templates import SPECIAL, NameTemplate

MAX_INPUT_SHARDS = 10_000_000
EXTENSIONS = (".tar", ".tgz", ".tar.gz", ".tar.lz4", ".zip")

_SCHEMES = {"ais": "ais", "aws": "s3", "gcp": "gs", "azure": "az", "oci": "oc", "ht": "ht"}
_PROVIDERS = {name: provider for provider, scheme in _SCHEMES.items() for name in (provider, scheme)}
_SIZE = re.compile(r"[0-9]{1,18}B?|[0-9]{1,6}(\.[0-9]+)?[KMGT](I?B)?", re.IGNORECASE)
_BUCKET_NAME = r"(?!\.$|.*\.\.)[A-Za-z0-9_.-]{1,255}"
_REACTIONS = ("missing_shards", "duplicated_records", "ekm_malformed_line", "ekm_missing_key")


def _size(text: str) -> str:
    if not _SIZE.fullmatch(text := text.replace(" ", "")):
        raise ValueError("this is not a size; write it like 10240, 10KB or 1.5GiB")
    return text


def _memory(text: str) -> str:
    text = text.replace(" ", "")
    if not re.fullmatch(r"[1-9][0-9]?%", text) and (text.isdigit() or not _SIZE.fullmatch(text)):
        raise ValueError("give 1% to 99%, or a size with a unit such as 8GiB")
    return text


def _extension(text: str) -> str:
    if (dotted := "." + text.removeprefix(".")) not in EXTENSIONS:
        raise ValueError(f"must be one of {', '.join(EXTENSIONS)}")
    return dotted


def _template(text: str) -> str:
    NameTemplate.parse(text)
    return text


def _seed(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= 2**63:
        raise ValueError("give a whole number from 0 to 2^63 - 1")
    return text


Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=1024)]
Size = Annotated[Text, AfterValidator(_size)]
Extension = Annotated[Text, AfterValidator(_extension)]
TemplateText = Annotated[Text, AfterValidator(_template)]
Reaction = Annotated[Literal["ignore", "warn", "abort"], ANY_CASE]


class _Section(config.UserModel):
    """Keys match in any case, as they do on the server."""

    #: Other spellings that mean the same.
    synonyms: ClassVar[Mapping[str, str]] = {}
    #: Keys that the server would silently ignore, with the fix for each.
    retired: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def from_text(cls, text: str) -> Any:
        """Expand the section's short form, if it has one."""
        return text

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: Any) -> Any:
        data = cls.from_text(data) if isinstance(data, str) else data
        if not isinstance(data, Mapping):
            return data
        spellings = {name: field.alias or name for name, field in cls.model_fields.items()} | dict(cls.synonyms)
        respelled = {}
        for key, value in data.items():
            lower = str(key).lower()
            if lower in cls.retired:
                raise ValueError(f"AIStore would ignore the key {key!r}; {cls.retired[lower]}")
            if (name := spellings.get(lower, key)) in respelled:
                raise ValueError(f"the key {name!r} appears twice; keep one")
            respelled[name] = value
        return respelled


class Namespace(_Section):
    uuid: Text = ""
    name: Text = ""


class Bucket(_Section):
    name: Annotated[Text, shaped(_BUCKET_NAME, "give the bucket's name alone, in letters, digits, '-', '_' and '.'")]
    provider: Text = "ais"
    namespace: Namespace | None = None

    @classmethod
    def from_text(cls, text: str) -> Any:
        scheme, _, name = text.rpartition("://")
        if scoped := re.fullmatch(r"(?:@([^#/]*))?(?:#([^/]*))?/(.+)", name):
            return {
                "provider": scheme,
                "name": scoped[3].removesuffix("/"),
                "namespace": {"uuid": scoped[1], "name": scoped[2]},
            }
        return {"provider": scheme, "name": name.removesuffix("/")}

    @field_validator("provider")
    @classmethod
    def _check_provider(cls, provider: str) -> str:
        if provider.lower() not in _PROVIDERS:
            raise ValueError(f"must be one of {', '.join(_PROVIDERS)}")
        return _PROVIDERS[provider.lower()]

    @property
    def uri(self) -> str:
        return bucket_uri(self.model_dump())


def bucket_uri(bucket: Mapping[str, Any]) -> str:
    """Write a bucket that is given as AIStore's JSON."""
    provider, where = bucket.get("provider") or "ais", namespace_of(bucket)
    return f"{_SCHEMES.get(provider, provider)}://{where}{'/' if where else ''}{bucket.get('name', '')}/"


def namespace_of(bucket: Mapping[str, Any]) -> str:
    space = bucket.get("namespace") or {}
    return "".join(sign + space[key] for sign, key in (("@", "uuid"), ("#", "name")) if space.get(key))


class InputFormat(_Section):
    template: TemplateText | None = None
    objnames: list[Annotated[str, StringConstraints(min_length=1, max_length=1024)]] | None = None

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {"template": text}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.template) == bool(self.objnames):
            raise ValueError("give either template or objnames")
        if self.template and NameTemplate.parse(self.template).count > MAX_INPUT_SHARDS:
            raise ValueError(f"template names more than {MAX_INPUT_SHARDS:,} shards; give it a shorter, closed range")
        seen: set[str] = set()
        for name in self.objnames or ():
            if name in seen:
                raise ValueError(f"objnames lists {name!r} twice; keep one")
            seen.add(name)
        return self


class Algorithm(_Section):
    synonyms: ClassVar = {"ext": "extension", "contentkeytype": "content_key_type"}

    kind: Annotated[Literal["alphanumeric", "none", "shuffle", "md5", "content"], ANY_CASE] = "alphanumeric"
    decreasing: bool = False
    seed: Annotated[Text, AfterValidator(_seed)] | None = None
    extension: Text | None = None
    content_key_type: Annotated[Literal["int", "float", "string"], ANY_CASE] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "content" and not (self.extension or "").startswith("."):
            raise ValueError("kind 'content' needs the extension of the member that holds the key, such as .cls")
        if self.kind == "content" and not self.content_key_type:
            raise ValueError("kind 'content' needs content_key_type: int, float or string")
        return self


class Overrides(_Section):
    #: Clusters ship with "ignore", under which a mistyped template succeeds and writes nothing.
    missing_shards: Reaction = "abort"
    duplicated_records: Reaction | None = None
    ekm_malformed_line: Reaction | None = None
    ekm_missing_key: Reaction | None = None
    dsorter_mem_threshold: Size | None = None
    bundle_multiplier: int | None = Field(default=None, ge=0, le=16)


class DsortSpec(_Section):
    retired: ClassVar = {
        "bck": "write input_bck",
        "order_file": "write ekm_file",
        "order_file_sep": "write ekm_file_sep",
        "extended_metrics": "remove it",
        **dict.fromkeys((*_REACTIONS, "dsorter_mem_threshold", "bundle_multiplier"), "move it under Config"),
    }

    input_bck: Bucket
    input_format: InputFormat
    input_extension: Extension | None = None
    #: The key of AIStore's own examples, which its server no longer reads.
    extension: Extension | None = None
    output_bck: Bucket | None = None
    output_format: TemplateText | None = None
    output_extension: Extension | None = None
    output_shard_size: Size | None = None
    algorithm: Algorithm = Algorithm()
    description: Text = ""
    ekm_file: Annotated[str, StringConstraints(strip_whitespace=True)] | None = None
    ekm_file_sep: str | None = None
    max_mem_usage: Annotated[Text, AfterValidator(_memory)] | None = None
    extract_concurrency_max_limit: int | None = Field(default=None, ge=0, lt=2**31)
    create_concurrency_max_limit: int | None = Field(default=None, ge=0, lt=2**31)
    dry_run: bool = False
    dsorter_type: Literal["dsort_general", "dsort_mem"] | None = None
    config: Overrides = Field(default=Overrides(), alias="Config")

    @field_validator("output_bck", mode="before")
    @classmethod
    def _empty_means_the_input(cls, bucket: Any) -> Any:
        return None if isinstance(bucket, Mapping) and not any(bucket.values()) else bucket

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dry_run:
            raise ValueError("dry_run: a job that writes nothing can never succeed; remove it")
        if self.ekm_file and not re.match(r"https?://[^/\s]", self.ekm_file):
            raise ValueError("ekm_file: give an http or https URL that the cluster can reach")
        if not self.output_format and not self.ekm_file:
            raise ValueError("output_format: this is required; write it like shard-{0000..0099}.tar")
        sized = re.search("[1-9]", self.output_shard_size or "")
        if not sized and (self.ekm_file or not NameTemplate.parse(self.output_format or "").bounded):
            raise ValueError("output_shard_size: this is required with ekm_file or an open range; give a size")
        if (names := self.output_format or "").startswith(("/", "~/")) or {".", ".."} & set(names.split("/")):
            raise ValueError(
                "output_format: a shard's name may not start with '/' or '~/', or have a part that is '.' or '..'"
            )
        self._check_names()
        return self

    @property
    def warnings(self) -> list[str]:
        found = ["AIStore no longer reads 'extension', so it is sent as input_extension and output_extension"] * bool(
            self.extension
        )
        if self.ekm_file and _is_private(self.ekm_file):
            found.append("ekm_file: AIStore 5.0 and later abort a job whose key file is on a private address")
        return found

    def _check_names(self) -> None:
        template, names = self.input_format.template, self.input_format.objnames or []
        reads = _agreed("input", self.input_extension or self.extension, [template] if template else names)
        if not reads:
            raise ValueError(f"input_extension: the input's names do not show it; give one of {', '.join(EXTENSIONS)}")
        writes = _agreed("output", self.output_extension or self.extension, [self.output_format or ""]) or reads
        if self.output_format and self.output_bucket.uri == self.input_bck.uri:
            outputs = _with_extension(self.output_format, writes)
            inputs = _with_extension(template, reads) if template else None
            # Where two ranges overlap, one of them begins inside the other.
            suspects = [name for name in (outputs.first, inputs.first) if name in inputs] if inputs else names
            if shard := next((name for name in suspects if name in outputs), None):
                raise ValueError(
                    f"output_format: it would overwrite the input shard {shard!r}, which a retry could not read "
                    "again; choose other names or another output_bck"
                )

    @property
    def output_bucket(self) -> Bucket:
        return self.output_bck or self.input_bck

    @property
    def output_uri(self) -> str:
        """The folder that holds every output shard, with its final slash."""
        fixed = NameTemplate.parse(self.output_format).texts[0] if self.output_format and not self.ekm_file else ""
        return self.output_bucket.uri + fixed[: fixed.rfind("/") + 1]

    def to_request(self) -> dict[str, Any]:
        """Return the JSON that the server reads."""
        request = self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"dry_run", "extension"})
        if self.extension:
            request = dict.fromkeys(("input_extension", "output_extension"), self.extension) | request
        # The server infers the format from a template, but not from a list.
        if names := self.input_format.objnames:
            request["input_extension"] = _agreed("input", request.get("input_extension"), names)
        return request

    @property
    def input_names(self) -> dict[str, Any]:
        """The input shards by their whole names. Unlike dSort, AIStore's other calls add no extension."""
        if not (template := self.input_format.template):
            return {"objnames": self.input_format.objnames}
        return {"template": template if _ending(template) else f"{template}{self.input_extension or self.extension}"}


def load_spec(source: config.Source, output_to: str | None = None) -> DsortSpec:
    """Read and check a spec.

    :param output_to: a location such as ``s3://bucket/runs/7/``. Its bucket replaces ``output_bck``, and its
        folder goes before ``output_format``.
    """
    document, origin = config.read(source, "spec")
    if not is_unset(output_to):
        document = _redirected(document, str(output_to).strip())
    spec = config.validate(DsortSpec, document, origin)
    for warning in spec.warnings:
        task_log.warning("%s: %s", origin, warning)
    return spec


def _redirected(document: Mapping[str, Any], output: str) -> dict[str, Any]:
    found = re.fullmatch(r"(\w+://(?:[@#][^/]*/)?[^/]+)/?(.*)", output)
    if not found:
        raise WrongRequest("output_to: give a bucket and an optional folder, such as s3://bucket/runs/7/")
    bucket, folder = config.validate(Bucket, found[1], "output_to"), found[2].removesuffix("/")
    if set(SPECIAL) & set(folder) or (folder and {"", ".", ".."} & set(folder.split("/"))):
        raise WrongRequest(
            f"output_to: its folder may not hold {' '.join(SPECIAL)}, '//' or a part that is '.' or '..'"
        )
    redirected: dict[str, Any] = {"output_bck": bucket}
    for key, value in document.items():
        lower = str(key).lower()
        if folder and value and lower == "ekm_file":
            raise WrongRequest("output_to: the spec's ekm_file names the shards, so give a bucket with no folder")
        if lower != "output_bck":
            moves = folder and value and lower == "output_format" and isinstance(value, str)
            redirected[key] = f"{folder}/{value.strip()}" if moves else value
    return redirected


def _is_private(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or not ip_address(host).is_global
    except ValueError:  # A name, which only the cluster can resolve.
        return False


def _ending(name: str) -> str | None:
    return next((extension for extension in EXTENSIONS if name.endswith(extension)), None)


def _agreed(side: str, given: str | None, names: list[str]) -> str | None:
    found = {extension for extension in (given, *map(_ending, names)) if extension}
    if len(found) > 1:
        raise ValueError(f"{side}_extension and {side}_format mix {' and '.join(sorted(found))}; keep to one")
    return found.pop() if found else None


def _with_extension(template: str, extension: str) -> NameTemplate:
    return NameTemplate.parse(template.removesuffix(extension) + extension)

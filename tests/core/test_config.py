import codecs
import json
import re
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import arguments
from mlfleet.core.inputs.config import UserModel, load, read, unknown_keys, validate


class Item(UserModel):
    name: str
    count: int = Field(1, gt=0)
    rate: float | None = None
    enabled: bool = True


class File(UserModel):
    items: list[Item]


CLEAN = "items:\n  - name: café\n    count: 3\n"


@pytest.fixture
def load_bytes(tmp_path):
    def load_bytes(data):
        path = tmp_path / "file.yaml"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return load(File, path, "file")

    return load_bytes


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.replace("3", '"3"'),
        CLEAN + "    rate:\n    enabled: ''\n",
        "---\n# a comment\n" + CLEAN + "...\n",
        '{\n\t"items": [{"name": "café", "count": 3.0}]\n}',
        '{"items": [{"name": "café", "count": 3,},],}',
        "items:\n  - <<: {name: other, count: 3}\n    name: café\n",
    ],
)
def test_files_as_people_save_them_load_like_clean_ones(load_bytes, data):
    assert load_bytes(data) == File(items=[Item(name="café", count=3)])


@pytest.mark.parametrize("typed", ["no", "010", "1.10", "1:30", "2026-01-01", "1e3", "0x1F", "7", "2.5", "a:\xa0b"])
def test_text_stays_as_it_was_typed(load_bytes, typed):
    assert load_bytes(f"items: [name: {typed} ]").items[0].name == typed


def test_a_field_reads_its_own_type_from_such_text(load_bytes):
    item = load_bytes("items: [{name: a, count: 010, rate: 1e-3, enabled: no}]").items[0]
    assert (item.count, item.rate, item.enabled) == (10, 0.001, False)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace("count", "cuont"), r"items\[0\]: unknown key 'cuont'; did you mean 'count'"),
        (CLEAN + "    count: 4\n", "line 4: the key 'count' appears twice"),
        ('{"items": [], "items": []}', "the key 'items' appears twice"),
        (CLEAN.replace("3", "0"), r"items\[0\].count: must be greater than 0"),
        (CLEAN.replace("3", "true"), "count: give a number"),
        (CLEAN.replace("café", ""), r"items\[0\].name: this is required"),
        ("items:\n\t- name: a\n", "line 2: .*cannot start any token"),
        (CLEAN.replace("count: ", "count:\xa0"), "line 4: .*could not find expected ':'"),
        ("items:\n  - name:\xa0a\n", r"items\[0\]: write 'key: value' pairs"),
        (f"```yaml\n{CLEAN}```\n", "line 1: .*cannot start any token"),
        ("items: !!python/object/apply:os.getpid []", "line 1"),
        ("", "it is empty"),
        ("- a\n", "it holds a list"),
        (b"\x81\x00\x8d", "not Unicode text"),
        (CLEAN.encode("cp1252"), "line 2: this is not Unicode text; save the file as UTF-8"),
        (CLEAN.encode() + "# Müller\n".encode("latin-1"), "line 4: this is not Unicode text"),
        *[
            (f"# typed\nitems: !!{tagged}", f"line 2: this is not a valid !!{tagged.split()[0]}")
            for tagged in ("int ''", "int x", "bool maybe", "timestamp x", "timestamp 2026-13-45", "float ''")
        ],
        pytest.param("items: !!int " + "1:" * 400_000 + "1", "not a valid !!int", id="base 60"),
        ('{"items": [{"name": "\\ud800"}]}', "half of a surrogate pair"),
        *[
            pytest.param(f"a: &a {text}\nitems: [{'*a, ' * 20_000}]", "more than 16 MiB of text", id=f"long {name}")
            for name, text in {
                "text": "x" * 200_000,
                "key": f"{{? {'x' * 200_000}: 1}}",
                "bytes": f"!!binary {'A' * 200_000}",
                "member": f"!!set {{? {'x' * 200_000}}}",
            }.items()
        ],
        (
            CLEAN + "    retries: 1\n    zone: 1\n",
            "unknown keys 'retries', 'zone'; the keys are name, count, rate, enabled$",
        ),
        pytest.param("#" * (2**20 + 1), "larger than", id="large"),
        pytest.param("[" * 100_000, "nested more than 32", id="deep json"),
        pytest.param("a: " + "[" * 100_000, "nested more than 32", id="deep yaml"),
        ("a: &a [*a]", "nested more than 32"),
        pytest.param(BOMB, "more than 200,000 values", id="aliases"),
    ],
)
def test_a_wrong_file_names_itself_and_the_cause(load_bytes, data, message):
    with pytest.raises(WrongRequest, match=rf"file\.yaml.*{message}"):
        load_bytes(data)


@pytest.mark.parametrize("pattern", ["(a{99999999999})", "(" * 2000 + ")" * 2000, "(a"])
def test_a_pattern_that_cannot_be_compiled_names_its_file(pattern):
    class Rule(UserModel):
        regex: Annotated[str, AfterValidator(lambda text: re.compile(text).pattern)]

    with pytest.raises(WrongRequest, match=r"^rules\.yaml: "):
        validate(Rule, {"regex": pattern}, "rules.yaml")


def test_a_key_that_only_shares_letters_is_not_suggested():
    assert unknown_keys(["retries"], ["metrics"]) == "unknown key 'retries'; the keys are metrics"


def test_a_source_is_a_mapping_inline_text_or_a_path_from_the_include_folder(tmp_path, monkeypatch):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/file.yaml").write_text(CLEAN)
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(tmp_path / "include"))
    mapping = {"items": [{"name": "café", "count": 3}]}
    for source in (mapping, json.dumps(mapping), CLEAN, "file.yaml", "include/file.yaml"):
        assert load(File, source, "file").items[0].count == 3
    with pytest.raises(WrongRequest, match=r"include/other\.yaml: cannot read it"):
        load(File, "other.yaml", "file")


def test_a_rejected_value_is_not_repeated():
    with pytest.raises(WrongRequest) as error:
        load(File, {"items": [{"name": "a", "count": "hunter2"}]}, "file")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("value", "expected"), [("False", False), (" true", True), (False, False), (1, True)])
def test_a_templated_flag_is_read_strictly(value, expected):
    assert arguments.flag("dry_run", value) is expected


@pytest.mark.parametrize("value", ["flase", "", None, "None", 2])
def test_anything_else_is_no_flag(value):
    with pytest.raises(WrongRequest, match="dry_run"):
        arguments.flag("dry_run", value)


@pytest.mark.parametrize("value", ["nan", "inf", 1e30, -1, 0, True, "5 minutes", [1]])
def test_what_is_no_duration(value):
    with pytest.raises(WrongRequest, match="timeout"):
        arguments.seconds("timeout", value)


def test_a_mapping_comes_through_a_template_as_json_or_is_refused():
    mapping = {"region": None, "regex": r"loss=(\d+)", "quotes": "'\"\n", "rate": 1e-08, "on": [True, "None"]}
    assert read(json.dumps(mapping), "config")[0] == mapping
    with pytest.raises(WrongRequest, match=r"^config: .*\| tojson"):
        read(str(mapping), "config")

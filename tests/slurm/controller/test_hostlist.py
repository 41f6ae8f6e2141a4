import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlfleet.core.errors import WrongRequest
from mlfleet.slurm.hostlist import compress, expand, sort_key
from tests.slurm.controller.lab import Lab, require_slurm

# What `scontrol show hostnames` prints.
EXPANSIONS = {
    "n[0-3]": "n0 n1 n2 n3",
    "n[08-11]": "n08 n09 n10 n11",
    "n[8-11]": "n8 n9 n10 n11",
    "n[001-3]": "n001 n002 n003",
    "n[1-003]": "n1 n2 n3",
    "n[9,010]": "n9 n010",
    "n[3,1,2]": "n3 n1 n2",
    "n1,n1": "n1 n1",
    "n[1-2,2-3]": "n1 n2 n2 n3",
    "b1,a1": "b1 a1",
    "r[1-2]n[1-2]": "r1n1 r1n2 r2n1 r2n2",
    "n[1-2]-[3-4]": "n1-3 n1-4 n2-3 n2-4",
    "a b": "a b",
    "n1,,n2": "n1 n2",
    "": "",
    "c-ns-[0-1],c-gpu-5": "c-ns-0 c-ns-1 c-gpu-5",
}
EXPANSIONS_OF_NEWER_SLURM = {"n[1-2]x": "n1x n2x", "n[1-2].dom": "n1.dom n2.dom"}
AS_PEOPLE_TYPE = {" n[0-1, 3]\r\n\tm1, m2\n": "n0 n1 n3 m1 m2"}
# What `scontrol show hostlist` and `hostlistsorted` print.
COMPRESSIONS = [
    ("n1,n2,n3", "n[1-3]", "n[1-3]"),
    ("n3,n1,n2", "n[3,1-2]", "n[1-3]"),
    ("n9,n10", "n[9-10]", "n[9-10]"),
    ("n09,n10", "n[09-10]", "n[09-10]"),
    ("n1,n01", "n[1,01]", "n[1,01]"),
    ("n1,n1", "n[1,1]", "n[1,1]"),
    ("r1n1,r1n2,r2n1,r2n2", "r1n[1-2],r2n[1-2]", "r1n[1-2],r2n[1-2]"),
    ("n1x,n2x", "n1x,n2x", "n1x,n2x"),
    ("c-ns-0,c-ns-1,c-ns-10,c-gpu-0", "c-ns-[0-1,10],c-gpu-0", "c-gpu-0,c-ns-[0-1,10]"),
]
NAMES = st.builds(
    lambda prefix, number, width, suffix: f"{prefix}{number:0{width}d}{suffix}",
    st.sampled_from(["n", "lab-cpu-", "r1n", ""]),
    st.integers(0, 12) | st.integers(97, 102),
    st.integers(1, 3),
    st.sampled_from(["", "", "", "x"]),
)


@pytest.mark.parametrize(("text", "names"), (EXPANSIONS | EXPANSIONS_OF_NEWER_SLURM | AS_PEOPLE_TYPE).items())
def test_expand(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(("names", "in_order", "when_sorted"), COMPRESSIONS)
def test_compress(names, in_order, when_sorted):
    assert compress(names.split(",")) == in_order
    assert compress(names.split(","), sort=True) == when_sorted


def test_the_tables_are_what_scontrol_prints(tmp_path):
    require_slurm()
    lab = Lab(tmp_path)
    for text, names in EXPANSIONS.items():
        assert not text or lab.run("scontrol", "show", "hostnames", text).split() == names.split()
    for names, *printed in COMPRESSIONS:
        assert [lab.run("scontrol", "show", how, names).strip() for how in ("hostlist", "hostlistsorted")] == printed


@given(st.lists(NAMES, max_size=30))
def test_what_is_compressed_expands_to_the_same_names(names):
    assert expand(compress(names)) == names
    assert expand(compress(set(names))) == sorted(set(names), key=sort_key)


def test_no_range_passes_slurms_limit():
    assert len(expand("n[1-65536]")) == 65536
    assert compress(f"n{number}" for number in range(1, 70001)) == "n[1-65536,65537-70000]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[3-1]", "runs backwards"),
        ("n[1-2", "brackets do not pair"),
        ("n1-2]", "brackets do not pair"),
        ("n[[1-2]]", "brackets do not pair"),
        ("n[]", "not a number"),
        ("n[1-5/2]", "not a number"),
        ("n[a-c]", "not a number"),
        ("n[١-٢]", "not a number"),
        ("n[1-3]!n2", "only letters"),
        ("n1;reboot", "only letters"),
        ("--all", "only letters"),
        ("n[1-65537]", "Slurm's limit"),
        ("n[1-100001]", "Slurm's limit"),
        ("n[1-999999999999999999]", "Slurm's limit"),
        ("a[1-65536]b[1-65536]c[1-65536]", "more than 262,144 hosts"),
        pytest.param("n[1-65536]," * 1000, "more than 262,144 hosts", id="many ranges"),
        pytest.param("n1," * 300_000, "more than 262,144 hosts", id="many names"),
        pytest.param("n[" + "9" * 5000 + "]", "not a number", id="a long number"),
        pytest.param("n" + "[1]" * 100_000, "at most 255", id="many brackets"),
        pytest.param("[" * 1_000_000, "at most 255", id="open brackets"),
        pytest.param("n," * 3_000_000, "longer than", id="a long text"),
        (None, "A hostlist is text"),
        ([1, 2], "A hostlist is text"),
    ],
)
def test_a_bad_hostlist_is_refused_with_its_cause(text, cause):
    with pytest.raises(WrongRequest, match=cause) as refusal:
        expand(text)
    assert len(str(refusal.value)) < 300


def test_a_name_cannot_smuggle_in_other_names():
    with pytest.raises(WrongRequest):
        compress(["n1", "n2,n3"])

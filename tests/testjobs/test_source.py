"""A test's ``source``: what is sent of it, and what is refused."""

import shutil
import subprocess

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import source
from mlfleet.testjobs.matrix.source import Sources

PRIVATE = "-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEga2V5\n"


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    write(root, {"include/m.yaml": "", "src/net/train.py": "", "src/shared.py": "", ".git/HEAD": ""})
    write(tmp_path, {"outside/run.py": ""})
    return root


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def sent(project, script="src/net/train.py", folder="src", **options):
    found = Sources(project / "include", **options).find(script, folder)
    return {path.relative_to(found.folder).as_posix() for path in found.listing.members if path.is_file()}


def test_the_script_is_named_from_its_source_which_is_by_default_its_own_folder(project):
    sources = Sources(project / "include")
    assert sources.find("src\\net\\train.py", "src/").program == "net/train.py"
    assert sources.find("src/net/train.py", "..").program == "src/net/train.py"
    assert sources.find("src/net/train.py").program == "train.py"


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_what_is_sent_is_what_git_would_add(project, saved):
    rules = {
        ".gitignore": "*.ckpt\n/src/data/\n/shared.py\nlogs/\n!logs/keep.txt\n# note\n!\nbad\\\n**/tmp/*\n!**/tmp/a\n",
        "src/net/.gitignore": "!small.ckpt\n/out\né*\n",
    }
    names = "a.ckpt data/x net/data/x logs/keep.txt net/logs net/small.ckpt net/out/x out/x net/été tmp/a tmp/b"
    write(project, {name: saved(text) for name, text in rules.items()} | {f"src/{name}": "" for name in names.split()})
    shutil.rmtree(project / ".git")
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    by_git = set(subprocess.check_output(listing, cwd=project / "src", text=True).split("\0")) - {"", "net/.gitignore"}
    assert sent(project) == by_git
    assert {"net/small.ckpt", "shared.py"} <= by_git
    assert "a.ckpt" not in by_git


def test_rules_from_outside_the_repository_or_above_an_ignored_folder_do_not_apply(project):
    write(project.parent, {".gitignore": "shared.py\n"})
    write(project, {".gitignore": "build/\n*.so\n", "build/run.py": "", "build/fast.so": ""})
    assert "shared.py" in sent(project)
    assert sent(project, "build/run.py", "build") == {"run.py", "fast.so"}


@pytest.mark.parametrize(
    ("name", "content", "is_key"),
    [
        ("id_ed25519", "", True),
        ("deploy.PEM", "text", True),
        ("github", PRIVATE, True),
        ("project-4f2a.json", f'{{"private_key": {PRIVATE!r}}}', True),
        ("aws.ini", "aws_secret_access_key = " + "x" * 40, True),
        ("both.pem", "-----BEGIN CERTIFICATE-----\n" + PRIVATE, True),
        ("ca.pem", "-----BEGIN CERTIFICATE-----", False),
        ("id_rsa.pub", "ssh-rsa AAAA", False),
        ("keys.py", f"EXAMPLE = {PRIVATE!r}", False),
        ("tokenizer.json", "{}", False),
    ],
)
def test_a_key_file_is_named_and_left_out_unless_it_is_asked_for(project, name, content, is_key):
    write(project, {f"src/{name}": content})
    sources = Sources(project / "include")
    sources.find("src/net/train.py", "src")
    assert (name in "".join(sources.warnings), name in sent(project)) == (is_key, not is_key)
    write(project, {".gitignore": f"!{name}\n"})
    assert name in sent(project)


@pytest.mark.parametrize(
    ("script", "folder", "said"),
    [
        ("src/net/train.py", "lib", "source: there is no folder"),
        ("src/net/train.py", "../..", "source: '../..' leads out of"),
        ("src/net/train.py", "/", "source: '/' leads out of"),
        ("src/shared.py", "src/net", "script: .* is not in its source"),
        ("src/../../outside/run.py", "src", "script: .* is not in its source"),
        ("src/net/train.py", "sr\0c", "source: .* is not a path"),
        ("src/made.py", "src", "script: .* hidden or in .gitignore"),
    ],
)
def test_a_wrong_path_is_refused_with_its_field(project, script, folder, said):
    write(project, {".gitignore": "made.py", "src/made.py": ""})
    with pytest.raises(WrongRequest, match=said):
        sent(project, script, folder)


def test_a_link_is_followed_inside_its_source_and_refused_if_it_leaves(project):
    (project / "src/net/same.py").symlink_to("../shared.py")
    assert "net/same.py" in sent(project)
    (project / "src/net/far").symlink_to(project.parent / "outside")
    assert "far/run.py" in sent(project, folder=None)
    for options in ({}, {"folder": None, "confined": True}):
        with pytest.raises(WrongRequest, match=r"far is a link to .*outside, which is not in"):
            sent(project, **options)
    write(project, {".gitignore": "far"})
    assert "net/far/run.py" not in sent(project)


def test_too_many_files_are_refused_but_ignored_ones_do_not_count(project, monkeypatch):
    monkeypatch.setattr(source, "MAX_SOURCE_FILES", 4)
    write(project, {f"src/data/{number}": "" for number in range(5)})
    with pytest.raises(WrongRequest, match=r"source: .* more than 4 files"):
        sent(project)
    write(project, {".gitignore": "data"})
    assert len(sent(project)) == 2

import io
import os
import tarfile

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.archive import pack, pack_source


def names(packed):
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        return tar.getnames()


@pytest.fixture
def folder(tmp_path):
    for name in ("code/train.py", "code/.env", "code/__pycache__/train.pyc", "common/util.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "code/empty").mkdir()
    (tmp_path / "code/lib").symlink_to(tmp_path / "common")
    return tmp_path / "code"


def test_a_scripts_folder_is_packed_with_what_it_links_to_and_without_hidden_files(folder):
    assert names(pack_source(folder)) == ["train.py", "empty", "lib/util.py"]


def test_an_upload_keeps_hidden_files_and_may_be_one_file(folder):
    pack(folder, whole := io.BytesIO(), limit=1000)
    pack(folder / "train.py", one := io.BytesIO(), limit=1000)
    assert ".env" in names(whole.getvalue())
    assert names(one.getvalue()) == ["train.py"]


def test_only_an_edit_changes_the_bytes(folder):
    before = pack_source(folder)
    os.utime(folder / "train.py", (0, 0))
    assert pack_source(folder) == before
    (folder / "train.py").write_text("edited")
    assert pack_source(folder) != before


def test_a_link_in_a_circle_is_refused(folder):
    (folder / "again").symlink_to(folder)
    with pytest.raises(WrongRequest, match="again is a link to a folder that holds it"):
        pack_source(folder)

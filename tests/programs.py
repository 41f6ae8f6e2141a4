"""The system programs that some tests need. ``.ci/run`` installs them."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def program(name):
    """Return a program's path, or skip the test."""
    folders = [ROOT / ".tools" / name / "bin", os.environ["PATH"], *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or pytest.skip(f"{name} is not installed")


def environment(name, holding="train"):
    """Return the folder of an environment that ``.ci/install-toolkits`` makes, or skip the test."""
    folder = ROOT / ".tools" / name
    return folder if (folder / "bin" / holding).exists() else pytest.skip(f"{name} is not installed")

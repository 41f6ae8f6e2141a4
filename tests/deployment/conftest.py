import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.programs import ROOT, program


@pytest.fixture
def compose(tmp_path):
    """Run ``docker-compose config`` on a copy of the file, beside newly generated secrets."""
    shutil.copy(ROOT / "docker-compose.yaml", tmp_path)
    secrets = subprocess.run([sys.executable, ROOT / "deploy/make_env.py"], capture_output=True, check=True).stdout
    (tmp_path / ".env").write_bytes(secrets)

    def config(*options):
        command = [program("docker-compose"), *options, "config", "--format", "json"]
        done = subprocess.run(command, cwd=tmp_path, env={"PATH": os.defpath}, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(done.stderr)
        return json.loads(done.stdout)["services"]

    return config

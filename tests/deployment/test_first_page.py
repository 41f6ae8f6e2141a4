"""The manual's first page, followed as written: from the installed wheel, in an empty folder."""

import os
import re
import subprocess
from contextlib import ExitStack

import pytest

from mlfleet.sandbox.environment import offline
from mlfleet.sandbox.processes import Child, end, wait_until
from tests.deployment.test_packaging import NAME, UV, install, run
from tests.programs import ROOT

#: Each block of commands, with the block of output that follows it, if one does.
STEPS = re.findall(r"```sh\n(.*?)```(?:\s*```text\n(.*?)```)?", (ROOT / "docs/first-suite.md").read_text(), re.DOTALL)


@pytest.mark.live
@pytest.mark.long
def test_each_command_does_what_the_page_says(tmp_path, machine_to_myself):
    run(UV, "build", "--offline", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
    programs = install(tmp_path, f"{NAME}[all] @ {next(tmp_path.glob('*.whl')).as_uri()}")
    (folder := tmp_path / "my project").mkdir()
    shell = offline({}) | {"PATH": f"{programs}{os.pathsep}{os.defpath}", "HOME": str(tmp_path)}
    with machine_to_myself(), ExitStack() as terminals:
        for commands, shown in STEPS:
            if commands == "mlfleet up\n":
                up = Child(["bash", "-c", commands], env=shell, log=tmp_path / "up.log", cwd=folder)
                terminals.callback(end, [up])
                wait_until(lambda up=up: "Ctrl-C ends" in up.tail() or not up.running, "the sandbox", 600, 0.5)
                assert up.running, up.tail()
                continue
            done = subprocess.run(["bash", "-ec", commands], cwd=folder, env=shell, capture_output=True, text=True)
            output = done.stdout + done.stderr
            assert done.returncode == ("# exits with 1" in commands), commands + output
            assert set(shown.splitlines()) <= set(map(str.rstrip, output.splitlines())), commands + output
    assert 'name="parity"' in (folder / "junit.xml").read_text()

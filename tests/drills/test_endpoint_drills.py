import subprocess
import sys

import pytest

from mlfleet.sandbox.drills.endpoints.catalogue import EndpointMishap


@pytest.mark.live
@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_we_leave_nothing_and_the_drills_catch_the_stock_operator(tmp_path, machine_to_myself):
    with machine_to_myself():
        command = [sys.executable, "-m", "mlfleet", "drill", "--endpoints"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "proved nothing" in done.stdout) == (0, False), done.stdout + done.stderr
    rows = [words for line in done.stdout.splitlines() if len(words := line.split()) == 7 and words[-1].isdigit()]
    left = {(mishap, operator): sum(map(int, counts)) for mishap, operator, _, *counts in rows}
    assert [left[mishap, "mlfleet"] for mishap in EndpointMishap] == [0] * 6
    assert [left[mishap, "stock"] for mishap in EndpointMishap] == [3, 3, 3, 0, 0, 3]

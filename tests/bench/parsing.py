"""How long each shipped DAG file takes to load, beyond ``import airflow.sdk``: the median of three new processes."""

import statistics
import subprocess
import sys

from tests.bench._setup import ROOT, go_offline, table

TARGET = 0.5
SCRIPT = """
import runpy, sys, time
from airflow.sdk import DAG
began = time.perf_counter()
runpy.run_path(sys.argv[1])
print(time.perf_counter() - began)
"""


def seconds(path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


if __name__ == "__main__":
    go_offline()
    times = {path.name: statistics.median(seconds(path) for _ in range(3)) for path in sorted(ROOT.glob("dags/*.py"))}
    rows = [(name, f"{time:.2f}", "met" if time < TARGET else "MISSED") for name, time in times.items()]
    table(("DAG file", "Seconds", f"Under {TARGET} s"), rows)

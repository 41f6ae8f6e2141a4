"""How quickly the commands answer that need no Airflow: what ``mlfleet run`` adds to a script, and ``mlfleet plan``.

Each is a new process, as a user starts it. The medians of several runs.
"""

import json
import statistics
import subprocess
import sys
import time

import yaml

from mlfleet import project
from mlfleet.testjobs.matrix.model import MAX_TESTS
from tests.bench._setup import go_offline, table

RUNS, LINES = 7, 50_000
CHATTY = f"for step in range({LINES}): print('step', step, 'loss=0.001')"


def seconds(folder, *arguments):
    def once():
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began

    once()  # It fills Python's cache of compiled files.
    return statistics.median(once() for _ in range(RUNS))


if __name__ == "__main__":
    folder = go_offline() / "project"
    list(project.copy_into(folder, suite_only=True))
    matrix_file, many = folder / "include" / project.MATRIX_FILE, folder / "include/many.yaml"
    matrix = yaml.safe_load(matrix_file.read_text())
    tests = [matrix["tests"][0] | {"name": f"test-{number}"} for number in range(MAX_TESTS)]
    many.write_text(yaml.safe_dump(matrix | {"tests": json.loads(json.dumps(tests))}))
    script, run = seconds(folder, "include/example/train.py"), seconds(folder, "-m", "mlfleet", "run")
    (folder / "include/example/train.py").write_text(CHATTY)
    chatty = seconds(folder, "-m", "mlfleet", "run") - seconds(folder, "-u", "include/example/train.py")
    plan = seconds(folder, "-m", "mlfleet", "plan", "--matrix", many.name)
    rows = [
        ("The script alone", f"{script:.2f} s", ""),
        ("What `mlfleet run` adds", f"{run - script:.2f} s", "under 2 s"),
        (f"The same for a script that prints {LINES:,} lines", f"{chatty:.2f} s", "under 2 s"),
        (f"`mlfleet plan` for {MAX_TESTS} tests", f"{plan:.2f} s", "under 2 s"),
    ]
    table(["Command", "Time", "Target"], rows)

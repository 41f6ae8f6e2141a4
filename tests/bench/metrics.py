"""Ten metrics over a log of 6 MB and of 60 MB, each time in a new process, beside a plain ``re`` search."""

import json
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlfleet.testjobs.judge.metrics import MetricReader
from mlfleet.testjobs.matrix.fields import Threshold
from tests.bench._setup import table

NAMES = ["loss", "lr", "grad_norm", "tokens_per_s", "step_time", "mfu", "memory", "accuracy", "data_time", "scale"]
WAYS = {"name": "By name", "regex": "By regex", "re": "`re.findall`, with no checks"}
PAGE_BYTES = 1 << 20
SMALL_MB, LARGE_MB = 6, 60
TARGET_MB, TARGET_RATIO = 200, 10


def pages(megabytes):
    """Every line has all ten metrics."""
    rng, step = random.Random(1), 0
    for _ in range(megabytes):
        page, size = [], 0
        while size < PAGE_BYTES:
            step += 1
            values = " | ".join(f"{name}: {rng.uniform(0, 100):.4f}" for name in NAMES)
            page.append(f"2026-01-05 02:00:{step % 60:02} INFO step {step} | {values}")
            size += len(page[-1]) + 1
        yield page


def measure(way, megabytes, folder):
    """Return the CPU seconds for the log's first megabytes, and by how many megabytes the process grew."""
    reader = MetricReader(
        {name: Threshold(take="median", regex=rf"\b{name}: ([0-9.]+)" if way == "regex" else None) for name in NAMES}
    )
    values = {name: [] for name in NAMES}
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    for number in range(megabytes):
        page = Path(folder, str(number)).read_text()
        if way == "re":
            for name in NAMES:
                # A leading \b would keep re from skipping ahead to the name, and make it several times slower.
                values[name] += map(float, re.findall(rf" {name}: ([0-9.]+)", page))
        else:
            reader.read("rank 0", page.split("\n"))
    if way == "re":
        medians = [statistics.median(each) for each in values.values()]
    else:
        medians = [each.value for each in reader.measurements().values()]
    assert all(45 < median < 55 for median in medians), medians
    return time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_a_new_process(way, megabytes, folder):
    command = [sys.executable, "-m", "tests.bench.metrics", way, str(megabytes), folder]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def row(way, folder):
    # The small log is read before and after the large one, since a machine's speed drifts.
    runs = [in_a_new_process(way, megabytes, folder) for megabytes in (SMALL_MB, LARGE_MB, SMALL_MB)]
    small, (large, memory) = (runs[0][0] + runs[2][0]) / 2, runs[1]
    met = "met" if memory <= TARGET_MB and large / small <= TARGET_RATIO else "MISSED"
    return WAYS[way], f"{small:.2f}", f"{large:.1f}", f"{large / small:.2f}", f"{memory:.0f}", met * (way != "re")


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mlfleet-bench-") as scratch:
        for place, lines in enumerate(pages(LARGE_MB)):
            Path(scratch, str(place)).write_text("\n".join(lines))
        rows = [row(way, scratch) for way in WAYS]
    sizes = f"CPU for {SMALL_MB} MB, s", f"For {LARGE_MB} MB, s"
    targets = f"At most {TARGET_RATIO} times, and {TARGET_MB} MB"
    table(("Ten medians", *sizes, "Times as long", "More memory, MB", targets), rows)

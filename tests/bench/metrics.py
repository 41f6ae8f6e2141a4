"""Ten metrics over a log of 6 MB and of 60 MB, each in a new process, beside a plain ``re`` search."""

import json
import random
import re
import resource
import subprocess
import sys
import time

from mlfleet.testjobs.judge.metrics import MetricReader
from mlfleet.testjobs.matrix.fields import Threshold
from tests.bench._setup import table

NAMES = ["loss", "lr", "grad_norm", "tokens_per_s", "step_time", "mfu", "memory", "accuracy", "data_time", "scale"]
PAGE_BYTES = 1 << 20
TARGET_MB, TARGET_RATIO = 200, 10


def pages(megabytes):
    """Every line has all ten metrics, which is the most work that a log of this size can be."""
    rng, step = random.Random(1), 0
    for _ in range(megabytes):
        page, size = [], 0
        while size < PAGE_BYTES:
            step += 1
            values = " | ".join(f"{name}: {rng.uniform(0, 100):.4f}" for name in NAMES)
            page.append(f"2026-01-05 02:00:{step % 60:02} INFO step {step} | {values}")
            size += len(page[-1]) + 1
        yield page


def measure(way, megabytes):
    patterns = {name: rf"\b{name}: ([0-9.]+)" for name in NAMES}
    reader = MetricReader(
        {name: Threshold(take="median", regex=patterns[name] if way == "regex" else None) for name in NAMES}
    )
    values = {name: [] for name in NAMES}
    before, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for page in pages(megabytes):
        began = time.process_time()
        if way == "re":
            for name, pattern in patterns.items():
                values[name] += map(float, re.findall(pattern, "\n".join(page)))
        else:
            reader.read("rank 0", page)
        seconds += time.process_time() - began
    began = time.process_time()
    if way == "re":
        medians = [sorted(each)[len(each) // 2] for each in values.values()]
    else:
        medians = [each.value for each in reader.measurements().values()]
    assert all(45 < median < 55 for median in medians), medians
    return seconds + time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_a_new_process(way, megabytes):
    command = [sys.executable, "-m", "tests.bench.metrics", way, str(megabytes)]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
elif __name__ == "__main__":
    rows = []
    for way, title in {"name": "By name", "regex": "By regex", "re": "`re.findall`, with no checks"}.items():
        (small, _), (large, memory) = in_a_new_process(way, 6), in_a_new_process(way, 60)
        met = "met" if memory <= TARGET_MB and large / small <= TARGET_RATIO else "MISSED"
        rows.append(
            (title, f"{small:.2f}", f"{large:.1f}", f"{large / small:.1f}", f"{memory:.0f}", met * (way != "re"))
        )
    targets = f"At most {TARGET_RATIO} times, and {TARGET_MB} MB"
    table(("Ten medians", "CPU for 6 MB, s", "For 60 MB, s", "Times as long", "More memory, MB", targets), rows)

"""Read one metric from a test's own text."""

from mlfleet.testjobs.judge.metrics import MetricReader
from mlfleet.testjobs.matrix.fields import Threshold

#: The job named the metric, and its value cannot be trusted.
SPOILED = "spoiled"


def outcome(measured):
    if not measured.found:
        return None
    return SPOILED if measured.problem else measured.value


def measure(logs, name="loss", others=(), **keys):
    """``logs`` is one rank's text, or a list with each rank's. With ``file``, it is that file's content."""
    reader = MetricReader(dict.fromkeys(others, Threshold()) | {name: Threshold(**keys)})
    for rank, log in enumerate(logs if isinstance(logs, list) else [logs]):
        if "file" in keys:
            reader.read_file(keys["file"], f"host {rank}", log if isinstance(log, bytes) else log.encode())
        else:
            reader.read(f"rank {rank}", log.split("\n"))
    return reader.measurements()[name]

"""Read each metric's series from a job's log or results files. Every verdict on a number rests on this.

Nothing here imports Airflow or an SDK, or waits for anything.
"""

from mlfleet.testjobs.judge.metrics.from_file import MAX_FILE_BYTES
from mlfleet.testjobs.judge.metrics.reader import MetricReader
from mlfleet.testjobs.judge.metrics.series import Measurement

__all__ = ["MAX_FILE_BYTES", "Measurement", "MetricReader"]

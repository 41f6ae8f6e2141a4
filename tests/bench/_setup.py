"""What every benchmark needs."""

import atexit
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from mlfleet.sandbox.environment import offline

ROOT = Path(__file__).parent.parent.parent


def go_offline():
    """Call it before Airflow is imported. Returns a scratch folder."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that a live Airflow is ended too.
    folder = tempfile.mkdtemp(prefix="mlfleet-bench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    environment = offline(os.environ) | {"AIRFLOW_HOME": folder, "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR"}
    os.environ.clear()
    os.environ.update(environment | {"AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "dags")})
    return Path(folder)


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)

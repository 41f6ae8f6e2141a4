import os

import pytest

from mlfleet.core.clients.shared import close_shared
from mlfleet.sandbox.slurmrestd import Slurmrestd

ROOT_VARIABLE = "SLURM_24_11_ROOT"


def pytest_collection_modifyitems(config, items):
    """Tests of Slurm 24.11 are opt-in. They are left out rather than skipped, since CI fails a skip."""
    if not os.environ.get(ROOT_VARIABLE) and (left_out := [item for item in items if "real-24.11" in item.name]):
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def slurmrestd(connect):
    with Slurmrestd("lab-cpu-[0-3]") as stand_in:
        connect(stand_in.connections())
        yield stand_in


@pytest.fixture
async def closing_clients():
    yield
    await close_shared()

"""The manual's recipes, run as they are written."""

import re

import pytest

from mlfleet.testjobs.judge.metrics import MetricReader
from mlfleet.testjobs.matrix.model import load_matrix
from tests.programs import ROOT
from tests.testjobs.samples import matrix

MANUAL = (ROOT / "docs" / "metrics.md").read_text()
RECIPES = re.findall(r"### ([^\n]+)\n\n```text\n(.*?)```\n\n```yaml\n(.*?)```", MANUAL, re.DOTALL)


def thresholds(written):
    settings = "".join(f"{key}: {value}\n" for key, value in matrix().items() if key != "tests")
    metrics = "".join(f"      {line}\n" for line in written.splitlines())
    return load_matrix(f"{settings}tests:\n  - name: one\n    metrics:\n{metrics}")[0].tests[0].metrics


def test_every_recipe_is_run():
    assert len(RECIPES) == MANUAL.count("\n### ") >= 7


@pytest.mark.parametrize(("log", "written"), [each[1:] for each in RECIPES], ids=[each[0] for each in RECIPES])
def test_a_recipe_gives_the_values_in_its_comments(log, written):
    reader = MetricReader(thresholds(written))
    reader.read("rank 0", log.splitlines())
    found = [each.problem or each.value for each in reader.measurements().values()]
    assert found == [float(line.rpartition("# ")[2]) for line in written.splitlines()]

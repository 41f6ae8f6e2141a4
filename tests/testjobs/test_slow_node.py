"""A real Slurm, one of whose nodes is slow."""

import os
import sys
from pathlib import Path

import pytest

from tests.slurm.controller.lab import Lab, require_slurm
from tests.testjobs.test_on_slurm import on_slurm

SCRIPT = """
import os, pathlib
slow = os.environ["SLURMD_NODENAME"] in pathlib.Path(os.environ["SLOW"]).read_text()
print(f"speed={70 if slow else 100}")
"""


@pytest.mark.long
def test_a_slow_node_is_named_and_neither_drained_nor_taken_for_the_new_build(suite, connect, tmp_path_factory):
    require_slurm()
    script, slow = tmp_path_factory.mktemp("code") / "bench.py", tmp_path_factory.mktemp("state") / "slow"
    script.write_text(SCRIPT)
    slow.write_text("")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "SLOW": str(slow)}
    test = {"name": "one", "metrics": {"speed": {"better": "higher"}}}

    def night():
        suite.plan(on_slurm(test, script=str(script), environment=variables))
        result = suite.ended(suite.train().start(), timeout=240).xcom["return_value"]
        return suite.report().xcom["return_value"]["tests"][0], [job["hosts"] for job in result["jobs"]]

    suite.seed([100] * 5, runs_on="slurm", instance_type="batch", image="")
    with Lab(tmp_path_factory.mktemp("slurm"), "lab-cpu-[0-1]") as lab:
        lab.power_up("lab-cpu-[0-1]")
        connect({"slurm_default": lab.connection(transport="local")})
        _, ((first,),) = night()
        slow.write_text(first)
        script.write_text(SCRIPT + "# A new build.\n")
        found, hosts = night()
        assert "drain" not in lab.run("sinfo", "--noheader", "--format=%T")
    assert (found["verdict"], found["cause"], found["nodes"]) == ("passed", "machines", [first])
    assert (hosts[0], hosts[1] != [first], hosts[-1], found["steps"][-1]["title"]) == (
        [first],
        True,
        [first],
        "control",
    )
    assert "the last good run's build gave 70" in found["evidence"]
    assert f"A job on the node {first} was slow" in found["notes"][0]

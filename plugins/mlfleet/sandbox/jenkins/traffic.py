"""Work for the example pools, so that the autoscaler has something to do."""

from __future__ import annotations

from mlfleet.sandbox.ec2 import Ec2Layer
from mlfleet.sandbox.jenkins.model import Computer, ControllerModel
from mlfleet.sandbox.jenkins.server import JenkinsStandIn

_TEMPLATES = {"cpu-agent": "c5.xlarge", "gpu-agent": "g5.xlarge", "windows-agent": "m5.xlarge"}
_BURST = (("unit-tests", "cpu", 40, 5), ("lint", "linux&&!gpu", 20, 2), ("train-smoke", "gpu&&linux", 60, 3))
_BURST_SECONDS = 600


def seed(jenkins: JenkinsStandIn, ec2: Ec2Layer) -> None:
    """Add the launch templates, a node that is not ours, and a burst of builds every ten minutes."""
    for name, instance_type in _TEMPLATES.items():
        ec2.add_template(name, instance_type)
    with jenkins.model() as model:
        model.add(Computer("release-signer", frozenset({"signing"}), description="Made by hand", connected=True))
        _burst(model)


def _burst(model: ControllerModel) -> None:
    if not model.queue:  # Builds must not pile up while the DAG is paused.
        for job, label, seconds, count in _BURST:
            for _ in range(count):
                model.submit(f"{job} #{len(model.builds) + 1}", label, seconds)
    model.at(model.now + _BURST_SECONDS, lambda: _burst(model))

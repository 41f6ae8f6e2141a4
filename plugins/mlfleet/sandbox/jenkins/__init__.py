"""A Jenkins controller whose builds queue, take executors and finish."""

from mlfleet.sandbox.jenkins.server import JenkinsStandIn

__all__ = ["JenkinsStandIn"]

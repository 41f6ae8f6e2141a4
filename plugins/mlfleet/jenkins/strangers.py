"""Find the instances that carry the fleet's tag but may be another controller's agents. Pure.

A test controller that is given production's ``controller`` key sees production's instances. Here they have no node
or, if its home folder was copied, one that never connects. Clearing them up would kill production's builds.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlfleet.jenkins.logbook import State
from mlfleet.jenkins.model import FleetSnapshot, Instance, Node


def find_strangers(snapshot: FleetSnapshot) -> set[str]:
    """Return the names of the agents that have a live instance, and nothing to tie it to this controller."""
    nodes = {node.name: node for node in snapshot.nodes}
    live = [instance for instance in snapshot.instances if instance.alive]
    doubtful = [each for each in live if not _belongs(each, nodes.get(each.agent), snapshot)]
    if len(doubtful) < len(live):
        # This controller has some of the fleet, so a missing node by itself is only an orphan.
        doubtful = [each for each in doubtful if each.agent in nodes or each.address not in ("", snapshot.address)]
    return {each.agent for each in doubtful}


def wrong_controller(snapshot: FleetSnapshot, strangers: set[str]) -> str:
    """Say why nothing may be done, if every live instance is a stranger."""
    live = [instance for instance in snapshot.instances if instance.alive]
    if not live or any(instance.agent not in strangers for instance in live):
        return ""
    lacks = "a connected node" if any(node.name in strangers for node in snapshot.nodes) else "a node"
    return (
        f"None of the fleet's {len(live)} instances has {lacks} on {snapshot.address}, so they may be another "
        f"controller's{_launched_for(live)} and nothing was changed. Give this controller a `controller` key "
        f"of its own. If they really are its own, terminate them by their tag "
        f"mlfleet:fleet={' or '.join(snapshot.fleet.ids)}"
    )


def _belongs(instance: Instance, node: Node | None, snapshot: FleetSnapshot) -> bool:
    logbook = snapshot.logbook
    seen = logbook.agents.get(instance.agent)
    known = seen is not None and not seen.stranger
    # A session is one run of one controller, so it is proof. An address can pass to another controller.
    if snapshot.session and snapshot.session in (instance.session, logbook.session if known else ""):
        return True
    known_here = known and logbook.address == snapshot.address
    if node is None:
        return known_here and seen is not None and (seen.state is State.NO_NODE or not snapshot.session)
    return node.in_use or not node.predates(snapshot.session) or known_here or instance.address == snapshot.address


def _launched_for(instances: Sequence[Instance]) -> str:
    addresses = sorted({each.address for each in instances} - {""})
    return f" (launched for {', '.join(addresses[:3])})" if addresses else ""

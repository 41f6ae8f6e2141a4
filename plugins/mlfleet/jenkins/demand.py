"""Decide which pools could run each waiting build, or say why none can. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlfleet.core.grouping import grouped
from mlfleet.core.text import first_few
from mlfleet.jenkins import labels, why
from mlfleet.jenkins.model import Node, QueueItem
from mlfleet.jenkins.pools import Pools
from mlfleet.jenkins.why import Form, Why

_BUILT_IN_NAMES = ("Jenkins", "Built-In Node", "built-in", "master")
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Match:
    pools: tuple[str, ...] = ()
    #: Why the build launches nothing.
    problem: str = ""
    #: With placeholders, Jenkins might name a label where it now names a node or nothing.
    unsure: bool = False
    #: Jenkins listed refusals, and none of those shown gave the label.
    label_hidden: bool = False
    #: The nodes with room that may have refused it.
    refused_by: tuple[str, ...] = ()
    #: How many such builds one agent may run at once, if a throttle says so.
    per_node: int = 0


@dataclass
class Demand:
    #: When each build began to wait, grouped by the pools that could run it, in the file's order.
    waiting: dict[tuple[str, ...], list[float]] = field(default_factory=lambda: defaultdict(list))
    #: For each of those builds in turn, its ``Match.per_node``.
    per_node: dict[tuple[str, ...], list[int]] = field(default_factory=lambda: defaultdict(list))
    #: The builds that each node with room may have refused, by their queue ids.
    refusals: dict[tuple[str, ...], list[int]] = field(default_factory=lambda: defaultdict(list))
    #: How many builds launch nothing. The warnings say why.
    unserved: int = 0
    warnings: list[str] = field(default_factory=list)
    needs_placeholders: bool = False
    needs_label_probe: bool = False


def read_demand(
    config: Pools,
    queue: Sequence[QueueItem],
    nodes: Sequence[Node],
    *,
    revealed: bool,
    pool_of: Mapping[str, str] | None = None,
) -> Demand:
    """Sort the queue. ``revealed`` says that every pool has its placeholders; ``pool_of`` names our agents."""
    matcher = _Matcher(config, nodes, revealed, pool_of or {})
    alike = grouped(((item.why, item.job_label), item) for item in queue)
    demand = Demand()
    problems: dict[str, list[str]] = defaultdict(list)
    for (message, job_label), items in alike.items():
        found = matcher.match(message, job_label)
        demand.needs_placeholders |= found.unsure and not revealed
        demand.needs_label_probe |= found.label_hidden
        if found.refused_by:
            demand.refusals[found.refused_by] += [item.id for item in items]
        if found.pools:
            demand.per_node[found.pools] += [found.per_node] * len(items)
            demand.waiting[found.pools] += [item.since for item in items]
        elif found.problem:
            problems[found.problem] += [item.name for item in items]
    demand.warnings = [f"Nothing is launched for {listing(names)}: {problem}" for problem, names in problems.items()]
    demand.unserved = sum(map(len, problems.values()))
    return demand


def listing(names: Iterable[str]) -> str:
    return first_few([_shown(name) for name in dict.fromkeys(names)], _NAMES_SHOWN)


def _shown(text: str | None, limit: int = 120) -> str:
    """Quote text from Jenkins, so that it stays on its line of a log."""
    return repr(text if text is None or len(text) <= limit else text[:limit] + "...")


class _Matcher:
    def __init__(self, config: Pools, nodes: Sequence[Node], revealed: bool, pool_of: Mapping[str, str]) -> None:
        self._pool_of = pool_of
        self._revealed = revealed
        self._labels = {name: frozenset(pool.labels) for name, pool in config.pools.items()}
        self._for_unlabelled = tuple(name for name, pool in config.pools.items() if pool.unlabelled_jobs)
        self._node_names = {*_BUILT_IN_NAMES, *(node.name for node in nodes)}
        self._no_agents = all(node.built_in for node in nodes)
        self._with_room = [node for node in nodes if node.free_executors and not node.offline]

    def match(self, message: str | None, job_label: str | None) -> Match:
        said = why.read(message)
        match said.form:
            case Form.LABEL:
                return self._for_label(said.subject)
            case Form.LABEL_OR_NODE | Form.NODE:
                return self._for_name(said, job_label)
            case Form.BARE:
                return self._for_bare(job_label)
            case Form.REFUSALS:
                return self._for_refusals(said, message, job_label)
            case Form.SHUTDOWN:
                return Match(problem="Jenkins is about to shut down")
            case Form.NOT_DEMAND:
                return Match()
        room = f"; there is room on {listing(node.name for node in self._with_room)}" if self._with_room else ""
        return Match(
            problem=f"cannot read Jenkins's reason {_shown(message, 400)}, which may be a plugin's refusal or "
            f"in another language{room}"
        )

    def _serving(self, text: str) -> tuple[str, ...]:
        expression = labels.parse(text)
        return tuple(name for name, has in self._labels.items() if text in has or expression.matches(has))

    def _for_label(self, text: str | None) -> Match:
        if not text:
            return Match(self._for_unlabelled, "it has no label, and no pool sets unlabelled_jobs")
        return Match(self._serving(text), f"no pool serves the label {_shown(text)}")

    def _for_bare(self, job_label: str | None) -> Match:
        if not self._no_agents:
            return self._for_label(job_label)
        hidden = "Jenkins hides its label until the placeholder nodes exist"
        return Match(self._serving(job_label) if job_label else (), hidden, unsure=True)

    def _for_name(self, said: Why, job_label: str | None) -> Match:
        name = said.subject
        if said.form is Form.LABEL_OR_NODE and (name not in self._node_names or self._serving(name)):
            return self._for_label(name)
        if self._revealed:
            # A label that a pool serves matches its two placeholders, so Jenkins would not name one node.
            return Match(problem=f"it is pinned to the node {_shown(name)}, or to a label that no pool serves")
        hidden = f"it may be pinned to the node {_shown(name)}; the placeholder nodes will tell"
        return Match(self._serving(job_label) if job_label else (), hidden, unsure=True)

    def _for_refusals(self, said: Why, message: str | None, job_label: str | None) -> Match:
        label = said.subject or (None if said.unlabelled else job_label)
        hidden = not (label or said.unlabelled) and bool(said.cut_short or said.per_node)
        if label:
            expression = labels.parse(label)
            room = [node for node in self._with_room if expression.matches(node.labels)]
        else:
            # Jenkins cuts a long list of refusals short, so our own agents' may be missing from it. Only our agents
            # count here, since we cannot tell whether another node takes builds with no label.
            cut_short = said.cut_short and not said.unlabelled
            room = [
                node for node in self._with_room if cut_short and self._pool_of.get(node.name) in self._for_unlabelled
            ]
        if said.per_node:
            room = [node for node in room if node.idle]  # A busy node is already at the throttle's limit.
        if said.refused or room:
            where = listing(node.name for node in room) if room else "a node"
            problem = f"it was refused by {where} with free room: {_shown(message, 400)}"
            by = tuple(node.name for node in (room if label else self._with_room))
            return Match(problem=problem, label_hidden=hidden, refused_by=by)
        found = self._for_throttling_pool() if hidden and said.per_node else self._for_label(label)
        return replace(found, label_hidden=hidden, per_node=said.per_node)

    def _for_throttling_pool(self) -> Match:
        """Only a node that suits a build, and runs others, throttles it."""
        pools = {self._pool_of.get(node.name, "") for node in self._with_room if not node.idle}
        known = len(pools) == 1 and pools <= self._labels.keys()
        return Match(tuple(pools) if known else (), "it is throttled, and Jenkins hides its label")

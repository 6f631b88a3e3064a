"""What a plan will do to each node, and what it costs beside the alternatives."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import lcm

from shardkv_proto.cluster.plans import Forecast, NodeForecast, Share
from shardkv_proto.records import Node, StorageId
from shardkv_router.controller.members.topology import Topology
from shardkv_router.controller.planner.model import ClusterModel, Step
from shardkv_router.controller.planner.spans import Span, whole


def forecast(
    cluster: ClusterModel, topology: Topology, spans: Sequence[Span], steps: Sequence[Step]
) -> Forecast:
    partitions = (partition for _, own in cluster.tables for partition in own)
    today = [Span.of([whole(partition, cluster.usage)]) for partition in partitions]
    before, after = shares(today), shares(spans)
    moved = sum(step.size for step in steps for move in step.moves if move.target)
    least = max(_least_bytes(today, spans), _spreading_bytes(topology, steps))
    old, new = len(before), len(after)
    return Forecast(
        nodes=node_forecasts(cluster.nodes, before, after),
        total_bytes=max(sum(s.bytes for s in each.values()) for each in (before, after)),
        moved_bytes=moved,
        least_bytes=min(least, moved),  # Halving rounds sizes down.
        modulo_share=1 - min(old, new) / lcm(old, new) if old and new else 0.0,
        splits=sum(step.split for step in steps),
        merges=sum(step.merge for step in steps),
        handovers=sum(step.leader != step.before[0] for step in steps),
    )


def node_forecasts(
    nodes: Iterable[Node], before: Mapping[StorageId, Share], after: Mapping[StorageId, Share]
) -> list[NodeForecast]:
    nothing = Share(0, 0, 0, 0.0)
    return [
        NodeForecast(n.name, n.zone, before.get(n.id, nothing), after.get(n.id, nothing), n.host)
        for n in nodes
        if n.state != "retired"
    ]


def shares(spans: Iterable[Span]) -> dict[StorageId, Share]:
    held: defaultdict[StorageId, list[Span]] = defaultdict(list)
    for span in spans:
        for node in span.replicas:
            held[node].append(span)
    return {
        node: Share(
            replicas=len(own),
            primaries=sum(span.leader == node for span in own),
            bytes=sum(span.usage.bytes for span in own),
            load=round(sum(_load_on(node, span) for span in own), 1),
        )
        for node, own in held.items()
    }


def _load_on(node: StorageId, span: Span) -> float:
    usage = span.usage
    own = usage.load if span.leader == node else usage.writes
    return own + usage.stale_reads / len(span.replicas)


def _least_bytes(today: Iterable[Span], spans: Iterable[Span]) -> int:
    """What each node gains of each table has to be copied to it, whichever partitions that is."""
    gain: Counter[tuple[int, StorageId]] = Counter()
    for sign, placement in ((-1, today), (1, spans)):
        for span in placement:
            for node in span.replicas:
                gain[span.layout, node] += sign * span.usage.bytes
    return sum((+gain).values())


def _spreading_bytes(topology: Topology, steps: Iterable[Step]) -> int:
    """A partition that is to lie in one more zone, or on one more host, has to be copied there."""

    def gain(step: Step, place: Mapping[StorageId, str]) -> int:
        return len({place[n] for n in step.after}) - len({place[n] for n in step.before})

    return sum(s.size * max(gain(s, topology.zone), gain(s, topology.host), 0) for s in steps)

"""The reasons for which the controller proposes a plan by itself."""

from collections import Counter

from shardkv_proto.cluster.plans import Forecast
from shardkv_proto.records import StorageId
from shardkv_router.controller.planner import ClusterModel, Usage

UNEVEN_FROM = 0.2  # A node's distance from the mean, as a share of it.
UNEVEN_BYTES_MIN = 1_000_000
_CHANGE_MIN = 0.1  # In some node's data, as a share of it.
UNEVEN = "growth has left the nodes uneven"
CROWDED = "copies share a host or zone"


def reasons_to_plan(cluster: ClusterModel, is_crowded: bool) -> list[str]:
    """The most pressing first. The words stay the same for as long as their cause lasts."""
    size: Counter[StorageId] = Counter()  # Has every node that holds a copy.
    for _, partitions in cluster.tables:
        for partition in partitions:
            for node in partition.replicas:
                size[node] += cluster.usage.get(partition.id, Usage()).bytes
    up = [node for node in cluster.nodes if node.state == "up"]
    if not size or not up:
        return []
    holders = [node for node in cluster.nodes if node.id in size]
    wiped = [node.name for node in holders if node.state == "retired"]
    disks = [(node, cluster.disks[node.id]) for node in holders if node.id in cluster.disks]
    # As after a cancelled change of copies, or an index that was made during one.
    miscounted = [
        table.name
        for table, partitions in cluster.tables
        if any({p.copies, len(p.replicas)} != {table.replicas} for p in partitions)
    ]
    reasons = [
        *(f"{name} came back without its data" for name in dict.fromkeys(wiped)),
        *(f"{node.name} has stayed down" for node in holders if node.id in cluster.long_dead),
        *(f"table {name} has the wrong number of copies" for name in miscounted),
        *([CROWDED] if is_crowded else []),
        *(f"{node.name} is low on disk" for node, disk in disks if disk.free < disk.reserve),
        *(f"{n.name} has joined" for n in up if n.id not in size and n.name not in wiped),
    ]
    mean = sum(size[node.id] for node in up) / len(up)
    spread = max(abs(size[node.id] - mean) for node in up)
    return reasons or ([UNEVEN] if spread > max(UNEVEN_FROM * mean, UNEVEN_BYTES_MIN) else [])


def is_worth_balancing(forecast: Forecast) -> bool:
    """Hosts or zones of unequal size keep nodes far from the mean, and no plan changes that."""
    return any(
        abs(node.after.bytes - node.before.bytes) > _CHANGE_MIN * node.after.bytes
        for node in forecast.nodes
    )

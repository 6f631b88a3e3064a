"""Where the copies of a new table go.

In order of importance: a partition's copies lie in different zones and on different hosts, the
table is even over the nodes, and the cluster is even. The same then goes for preferred
primaries.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from shardkv_proto.records import Node, Partition, StorageId
from shardkv_router.controller.members.topology import Topology


def place(
    count: int, copies: int, nodes: Sequence[Node], existing: Iterable[Partition]
) -> list[tuple[StorageId, ...]]:
    """The replicas of `count` new partitions, each with its preferred primary first."""
    held: Counter[StorageId] = Counter()
    led: Counter[StorageId] = Counter()
    for partition in existing:
        held.update(partition.replicas)
        led[partition.replicas[0]] += 1
    groups = _choose_groups(count, copies, nodes, held)
    return [
        (primary, *(node for node in group if node != primary))
        for group, primary in zip(groups, _choose_primaries(groups, led), strict=True)
    ]


def _choose_groups(
    count: int, copies: int, nodes: Sequence[Node], held: Counter[StorageId]
) -> list[list[StorageId]]:
    queue = [node.id for node in nodes]
    topology = Topology(nodes, tuple(queue))
    zone, host = topology.zone, topology.host
    zone_size, host_size = Counter(zone.values()), Counter(host.values())
    load = dict.fromkeys(queue, 0)
    zone_load, host_load = dict.fromkeys(zone_size, 0), dict.fromkeys(host_size, 0)

    def rank(node: StorageId) -> tuple[int, float, float, int]:
        # A zone or host that falls behind cannot catch up: it gets one copy of each partition.
        its_zone, its_host = zone[node], host[node]
        return (
            load[node],
            zone_load[its_zone] / zone_size[its_zone],
            host_load[its_host] / host_size[its_host],
            held[node],
        )

    groups = []
    for _ in range(count):
        queue.sort(key=rank)
        groups.append(topology.choose(copies, queue))
        for node in groups[-1]:
            load[node] += 1
            zone_load[zone[node]] += 1
            host_load[host[node]] += 1
    return groups


def _choose_primaries(groups: list[list[StorageId]], led: Counter[StorageId]) -> list[StorageId]:
    """Give each partition to the least loaded node that can be reached from its group.

    A node outside the group is reached when members can pass other partitions along to it.
    """
    primaries: list[StorageId] = []
    load = {node: (0, led[node]) for group in groups for node in group}
    # For each node, the partitions that it leads, under each other node that could lead them.
    passable: dict[StorageId, dict[StorageId, dict[int, None]]] = {node: {} for node in load}

    def give(index: int, node: StorageId) -> None:
        for other in groups[index]:
            passable[primaries[index]].get(other, {}).pop(index, None)
            passable[node].setdefault(other, {})[index] = None
        primaries[index] = node

    for index, group in enumerate(groups):
        least = min(load.values())
        came_from: dict[StorageId, StorageId | None] = dict.fromkeys(group)
        reached = list(group)
        for node in reached:
            if load[node] == least:
                break
            for other, partitions in passable[node].items():
                if partitions and other not in came_from:
                    came_from[other] = node
                    reached.append(other)
        node = min(reached, key=load.__getitem__)
        load[node] = (load[node][0] + 1, load[node][1])
        while (giver := came_from[node]) is not None:
            give(next(iter(passable[giver][node])), node)
            node = giver
        primaries.append(node)
        give(index, node)
    return primaries

"""Where the copies of a new table go.

In order of importance: a partition's copies lie in different zones, the table is even over the
nodes, and the cluster is even. The same then goes for preferred primaries.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from shardkv_proto.records import Node, Partition, StorageId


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
    zone = {node.id: node.failure_domain for node in nodes}
    zone_size = Counter(zone.values())
    load = dict.fromkeys(zone, 0)
    zone_load = dict.fromkeys(zone_size, 0)

    def rank(node: StorageId) -> tuple[int, float, int]:
        # A zone that falls behind cannot catch up, since it gets one copy of each partition.
        return load[node], zone_load[zone[node]] / zone_size[zone[node]], held[node]

    queue = list(load)
    groups = []
    for _ in range(count):
        queue.sort(key=rank)
        group: list[StorageId] = []
        zones: list[tuple[str, str]] = []
        for sharing in range(copies):  # How many copies a zone may hold already.
            for node in queue:
                if len(group) == copies:
                    break
                if node not in group and zones.count(zone[node]) <= sharing:
                    group.append(node)
                    zones.append(zone[node])
                    load[node] += 1
                    zone_load[zone[node]] += 1
        groups.append(group)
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

"""Gathers from the nodes what the search for hot spots needs."""

import asyncio

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import StorageId, Table
from shardkv_proto.reports.heat import Bulk, Heat, Touch
from shardkv_proto.reports.queries import SampleTraffic, Weigh
from shardkv_router.monitoring.hotspots import find_hot_spots, worth_weighing
from shardkv_router.peers import Peers, for_all_nodes

WEIGHINGS_MAX = 8  # For one command: the largest partitions.


async def heat(peers: Peers, cluster_map: ClusterMap, only: Table | None) -> Heat:
    """Every table is sampled, since a node's load is that of them all."""
    touches, reports = await asyncio.gather(
        sample(peers, cluster_map, None), peers.inspect_nodes(cluster_map)
    )
    sizes: dict[int, int] = {}
    for report in reports.values():
        sizes |= {copy.partition: copy.bytes for copy in report.copies if copy.serving}
    large = [p for p in worth_weighing(cluster_map, sizes) if not only or p.layout == only.layout]
    large.sort(key=lambda partition: -sizes[partition.id])
    questions = {p.id: (cluster_map.nodes[p.primary], Weigh(p.id)) for p in large[:WEIGHINGS_MAX]}
    bulks = await peers.query_each(questions, Bulk)
    return find_hot_spots(cluster_map, touches, sizes, bulks, only.name if only else None)


async def traffic(peers: Peers, cluster_map: ClusterMap, table: Table) -> list[Touch]:
    touches = await sample(peers, cluster_map, table.layout)
    return sorted((t for own in touches.values() for t in own), key=lambda touch: -touch.age_s)


async def sample(
    peers: Peers, cluster_map: ClusterMap, layout: int | None, within_s: float | None = None
) -> dict[StorageId, list[Touch]]:
    query = SampleTraffic(layout, within_s)
    return await peers.query_each(for_all_nodes(cluster_map, query), list[Touch])

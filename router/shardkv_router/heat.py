"""Gathers from the nodes what the search for hot spots needs."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import Error
from shardkv_proto.heat import Bulk, Heat, Touch
from shardkv_proto.inquiries import FindBatches, Inquiry, SampleTraffic, Weigh
from shardkv_proto.records import Node, StorageId, Table
from shardkv_proto.schema import HASH_BYTES
from shardkv_router.advisor.hotspots import find_hot_spots, worth_weighing
from shardkv_router.peers import INSPECT_WITHIN_S, Peers

K = TypeVar("K")
T = TypeVar("T")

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
    bulks = await _ask(peers, questions, Bulk)
    return find_hot_spots(cluster_map, touches, sizes, bulks, only.name if only else None)


async def traffic(peers: Peers, cluster_map: ClusterMap, table: Table) -> list[Touch]:
    touches = await sample(peers, cluster_map, table.layout)
    return sorted((t for own in touches.values() for t in own), key=lambda touch: -touch.age_s)


async def saw_batches(peers: Peers, cluster_map: ClusterMap, table: Table, prefix: bytes) -> bool:
    """Whether any node remembers an atomic batch on a hash key."""
    inquiry = FindBatches(table.id, prefix[:HASH_BYTES])
    running = [n for n in cluster_map.nodes.values() if n.state not in ("down", "retired")]
    return any((await _ask(peers, {n.id: (n, inquiry) for n in running}, bool)).values())


async def sample(
    peers: Peers, cluster_map: ClusterMap, layout: int | None, within_s: float | None = None
) -> dict[StorageId, list[Touch]]:
    running = [n for n in cluster_map.nodes.values() if n.state not in ("down", "retired")]
    inquiry = SampleTraffic(layout, within_s)
    return await _ask(peers, {n.id: (n, inquiry) for n in running}, list[Touch])


async def _ask(
    peers: Peers, questions: Mapping[K, tuple[Node, Inquiry]], answer_type: type[T]
) -> dict[K, T]:
    """The answers that come in time."""
    answers = {}

    async def ask(key: K) -> None:
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(INSPECT_WITHIN_S):
                answers[key] = await peers.inquire(*questions[key], answer_type)

    await asyncio.gather(*map(ask, questions))
    return answers

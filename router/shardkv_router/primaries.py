"""Waiting until a change to a table holds on every node that could take a write."""

import asyncio
import time
from collections.abc import Callable

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import OutcomeUnknown
from shardkv_proto.records import Table
from shardkv_router.peers import Peers

PATIENCE_S = 3.0  # The client then sends the command again, for as long as its timeout allows.
_LOOK_AGAIN_S = 0.02


async def until_renamed(peers: Peers, cluster_map: ClusterMap, token: str) -> None:
    def revision_of(table: Table) -> int:
        return table.renamed.revision if table.renamed.token == token else 0

    await _until_known(peers, cluster_map, revision_of, "name")


async def until_ttl_holds(peers: Peers, cluster_map: ClusterMap, id: int, revision: int) -> None:
    await _until_known(peers, cluster_map, lambda table: revision if table.id == id else 0, "TTL")


async def _until_known(
    peers: Peers, cluster_map: ClusterMap, revision_of: Callable[[Table], int], what: str
) -> None:
    """`cluster_map` is the live one, and shows the change. Tables that it left alone give 0.

    Once a primary serves, no earlier one commits anything, and later ones come from later maps.
    """
    deadline = time.monotonic() + PATIENCE_S
    confirmed: set[int] = set()
    while waiting := [
        (table, partition)
        for table in cluster_map.tables.values()
        if revision_of(table) and not table.retired
        for partition in cluster_map.partitions_of(table)
        if partition.id not in confirmed
    ]:
        table, partition = waiting[0]
        if time.monotonic() > deadline:
            raise OutcomeUnknown(
                f"the {what} has changed, but partition {partition.id} of {table.name} has not "
                "confirmed it, and may still take writes under the old one"
            )
        await asyncio.sleep(_LOOK_AGAIN_S)
        for report in (await peers.inspect_nodes(cluster_map)).values():
            if report.revision >= revision_of(table):
                confirmed.update(copy.partition for copy in report.copies if copy.serving)

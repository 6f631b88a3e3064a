"""Waiting until a rename holds on every node that could take a write."""

import asyncio
import time

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import OutcomeUnknown
from shardkv_router.peers import Peers

PATIENCE_S = 3.0  # The client then sends the command again, for as long as its timeout allows.
_LOOK_AGAIN_S = 0.02


async def until_primaries_know(peers: Peers, cluster_map: ClusterMap, token: str) -> None:
    """`cluster_map` is the live one, and shows the rename.

    Once a primary serves, no earlier one commits anything, and later ones come from later maps.
    """
    deadline = time.monotonic() + PATIENCE_S
    confirmed: set[int] = set()
    while waiting := [
        (table, partition)
        for table in cluster_map.tables.values()
        if table.renamed.token == token and not table.retired
        for partition in cluster_map.partitions_of(table)
        if partition.id not in confirmed
    ]:
        table, partition = waiting[0]
        if time.monotonic() > deadline:
            raise OutcomeUnknown(
                f"the name has changed, but partition {partition.id} of {table.name} has not "
                "confirmed it, and may still take writes under the old one"
            )
        await asyncio.sleep(_LOOK_AGAIN_S)
        for report in (await peers.inspect_nodes(cluster_map)).values():
            if report.revision >= table.renamed.revision:
                confirmed.update(copy.partition for copy in report.copies if copy.serving)

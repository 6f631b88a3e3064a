"""Where a new table's row versions begin.

A caller may hold a version from an earlier table of the same name, which must match no row of the
new one. Nothing remembers how far a dropped table got, and a backup brings versions from anywhere.
So each table gets a stretch of numbers of its own, chosen by its id, which is never used twice.

Fibonacci hashing keeps the stretches apart: tables whose ids differ by D begin at least a third of
the span, divided by D, from each other. Other clusters count from other offsets.
"""

from xxhash import xxh3_64_intdigest

from shardkv_proto.cluster.backups import VERSION_GAP, Origin
from shardkv_proto.cluster.clustermap import ClusterMap

# It leaves room for recoveries below the microseconds since 1970, and so below 2**53, which a
# reader of JSON can hold.
VERSION_SPAN = 10**15

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio.


def version_floor(cluster_map: ClusterMap, table_id: int, origin: Origin | None) -> int:
    """A restored table goes on above its source, and apart from other restores of that backup."""
    offset = xxh3_64_intdigest(cluster_map.cluster.id.encode()) if cluster_map.cluster else 0
    share = (offset + table_id * _GOLDEN) % (1 << 64)
    if origin is None:
        return share * VERSION_SPAN >> 64
    highest = max(origin.version, origin.table.cutover.version)
    return highest + VERSION_GAP + (share * VERSION_GAP >> 64)

"""Every table's partitions along its keys: a pure function of the map and what the nodes report."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

from shardkv_proto.admin import PartitionInfo
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.expiry import format_ttl
from shardkv_proto.encoding.indexes import IndexInfo
from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.records import StorageId, Table
from shardkv_proto.reports.heat import Touch
from shardkv_proto.reports.keyspaces import KeySpace, Stretch, edge_text, key_text
from shardkv_proto.reports.queries import copies_in
from shardkv_router.monitoring.diagnosis import Copies, Reports
from shardkv_router.monitoring.indexes import index_infos
from shardkv_router.monitoring.status import history_info, partition_infos

LOAD_SPAN_S = 4.0


def key_spaces(
    cluster_map: ClusterMap, reports: Reports, touches: Mapping[StorageId, list[Touch]]
) -> list[KeySpace]:
    """Load is from the `touches` of the last `LOAD_SPAN_S`, and so agrees with the heat map."""
    rates: defaultdict[int, float] = defaultdict(float)
    for touch in chain.from_iterable(touches.values()):
        if layout := cluster_map.layout(touch.layout):
            rates[layout.at(touch.position).id] += touch.weight / LOAD_SPAN_S
    copies = copies_in(reports)
    tables = [
        table
        for _, table in sorted(cluster_map.tables.items())
        if not (table.is_shadow or table.retired)
    ]
    indexes = index_infos(cluster_map, tables, reports)
    return [_key_space(cluster_map, table, indexes, copies, rates) for table in tables]


def _key_space(
    cluster_map: ClusterMap,
    table: Table,
    indexes: list[IndexInfo],
    copies: Copies,
    rates: Mapping[int, float],
) -> KeySpace:
    schema, infos = table.schema, partition_infos(cluster_map, table, copies)
    history = history_info(cluster_map, table, copies)
    return KeySpace(
        table=table.name,
        method="index" if table.is_index else schema.method,
        hashed=[] if table.is_index else list(map(str, schema.hashed)),
        ordered=[] if table.is_index else list(map(str, schema.ordered)),
        partitioning=table.partitioning,
        replicas=table.replicas,
        ttl=format_ttl(table.ttl_ms) if table.ttl_ms else "",
        ttl_field=table.ttl_field,
        is_changing_ttl=table.is_changing_ttl,
        history=format_ttl(table.history_ms) if table.history_ms else "",
        history_bytes=history.bytes,
        holds=history.holds,
        protected=table.protected,
        counters=table.counters,
        salts=[(key_text(schema.decode(salt.prefix)), len(salt.buckets)) for salt in table.salts],
        tags=table.tags,
        indexes=[index for index in indexes if index.table == table.name],
        partitions=[_stretch(table, info, len(infos), rates[info.id]) for info in infos],
    )


def _hash_at(position: bytes) -> int:
    return int.from_bytes(position[:HASH_BYTES].ljust(HASH_BYTES, b"\0"))


def _stretch(table: Table, info: PartitionInfo, count: int, ops_per_s: float) -> Stretch:
    hashes = (_hash_at(info.end) - _hash_at(info.start)) / 256**HASH_BYTES
    return Stretch(
        id=info.id,
        start=edge_text(table.schema, info.start),
        width=hashes if table.schema.hashed else 1 / count,
        primary=info.primary,
        replicas=info.replicas,
        in_sync=info.in_sync,
        rows=info.rows,
        bytes=info.bytes,
        ops_per_s=round(ops_per_s, 1),
    )

"""Every table's partitions along its keys: a pure function of the map and the nodes' reports."""

from collections import defaultdict
from contextlib import suppress

from shardkv_proto.admin import PartitionInfo
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.inquiries import copies_in
from shardkv_proto.keyspaces import KeySpace, Stretch
from shardkv_proto.records import Table
from shardkv_proto.schema import HASH_BYTES
from shardkv_proto.shell import plain
from shardkv_router.status import Reports, describe_partitions

LABEL_CHARACTERS_MAX = 80


def key_spaces(cluster_map: ClusterMap, reports: Reports) -> list[KeySpace]:
    rates: defaultdict[int, float] = defaultdict(float)
    copies = copies_in(reports)
    for copy in copies.values():
        rates[copy.partition] += copy.reads_per_s + copy.writes_per_s
    tables = [table for _, table in sorted(cluster_map.tables.items()) if not table.is_heir]
    return [
        KeySpace(
            table=table.name,
            method="index" if table.is_index else table.schema.method,
            key=[] if table.is_index else list(map(str, table.schema.columns)),
            partitions=[_stretch(table, info, len(infos), rates[info.id]) for info in infos],
        )
        for table in tables
        for infos in [describe_partitions(cluster_map, table, copies)]
    ]


def label(table: Table, position: bytes) -> str:
    if table.schema.hashed:
        return f"{_hash_at(position):016x}" if position else ""
    text = position.hex()
    if not table.is_index:
        with suppress(InvalidRequest):
            text = ", ".join(str(plain(value)) for value in table.schema.decode(position))
    return text if len(text) <= LABEL_CHARACTERS_MAX else f"{text[:LABEL_CHARACTERS_MAX]}…"


def _hash_at(position: bytes) -> int:
    return int.from_bytes(position[:HASH_BYTES].ljust(HASH_BYTES, b"\0"))


def _stretch(table: Table, info: PartitionInfo, count: int, ops_per_s: float) -> Stretch:
    hashes = (_hash_at(info.end) - _hash_at(info.start)) / 256**HASH_BYTES
    return Stretch(
        id=info.id,
        start=label(table, info.start),
        width=hashes if table.schema.hashed else 1 / count,
        primary=info.primary,
        replicas=info.replicas,
        in_sync=info.in_sync,
        rows=info.rows,
        bytes=info.bytes,
        ops_per_s=round(ops_per_s, 1),
    )

"""The records of a shadow table: its partitions, its buckets and its own copy of every index."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.salts import Salt
from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Node, Partition, Record, StorageId, Table
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.catalog.indexing import design_entries
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.plans.registry import Rekey


class Shadow(NamedTuple):
    table: Table
    partitions: list[Partition]  # Not counting those of its indexes.
    records: list[Record]  # All of them.
    next_id: int


def lay_out(
    rekey: Rekey, table: Table, cluster_map: ClusterMap, nodes: list[Node], first_id: int
) -> Shadow:
    """The indexes are ready at once, since the shadow table is empty."""
    create = CreateTable(
        name=f"{table.name}/+next",  # No index can have that name.
        schema=rekey.schema,
        token=table.token,
        partitions=rekey.partitions,
        split_at=rekey.split_at,
    )
    blueprint = tables.design(create, cluster_map, nodes, table.replicas, first_id)
    salts = choose_buckets(rekey.salted, blueprint.partitions)
    target = replace(
        blueprint.table,
        partitioning=rekey.partitioning,
        counters=table.counters,
        salts=salts,
        index_of=table.id,
        is_shadow=True,
    )
    records: list[Record] = [*blueprint.partitions]
    indexes, next_id = [], blueprint.partitions[-1].id + 1
    for index in table.live_indexes:
        try:  # Also as the plan begins, since the index may be newer than the plan.
            index.check(target.schema)
        except InvalidRequest as error:
            raise InvalidRequest(f"index {index.name} does not fit that key: {error}") from None
        indexes.append(replace(index, id=next_id, hashed=target.schema.hashed if salts else ()))
        if index.scope == "global":
            entries = design_entries(target, index, cluster_map, nodes, next_id)
            records += [*entries.partitions, entries.table]
            next_id += len(entries.partitions)
        next_id += 1
    target = replace(target, indexes=tuple(indexes))
    records.append(target)
    _check_fits(records)
    return Shadow(target, blueprint.partitions, records, next_id)


def _check_fits(records: Sequence[Record]) -> None:
    trial = Edit()
    for record in records:
        trial.put(record, "")
    if trial.full:
        count = sum(isinstance(record, Partition) for record in records)
        raise InvalidRequest(
            f"the new layout and its indexes would begin with {count:,} partitions, "
            "which is too many to create at once: ask for fewer"
        )


def choose_buckets(
    salted: Sequence[tuple[bytes, int]], partitions: Sequence[Partition]
) -> tuple[Salt, ...]:
    """A key's buckets share a primary, and then a partition, only when all have one."""
    salts = []
    everyone: Counter[int | StorageId] = Counter()
    for prefix, count in salted:
        own: Counter[int | StorageId] = Counter()
        buckets = []
        for number in range(count):
            home = min(
                partitions,
                key=lambda p: (own[p.id], own[p.primary], everyone[p.primary], everyone[p.id]),
            )
            own.update([home.id, home.primary])
            everyone.update([home.id, home.primary])
            low, high = int.from_bytes(home.start), int.from_bytes(home.end[:HASH_BYTES])
            offset = xxh3_64_intdigest(prefix, seed=number + 1) % (high - low)
            buckets.append((low + offset).to_bytes(HASH_BYTES))
        salts.append(Salt(prefix, tuple(buckets)))
    return tuple(salts)

"""Turns a request for a table into its records, or says what is wrong with it."""

from dataclasses import dataclass

from msgspec.json import encode

from shardkv_proto.access import digest_of
from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.expiry import TTL_MS_MAX, format_ttl
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import HASH_BYTES, Schema, check_name
from shardkv_proto.encoding.text import counted
from shardkv_proto.errors import ConditionFailed, InvalidRequest, Unavailable
from shardkv_proto.limits import (
    HISTORY_MS_DEFAULT,
    HISTORY_MS_MAX,
    HISTORY_MS_MIN,
    INT_MAX,
    PARTITIONS_MAX,
    PROPERTIES_BYTES_MAX,
    REPLICAS_MAX,
    TAGS_MAX,
)
from shardkv_proto.records import Node, Partition, Partitioning, Table
from shardkv_router.controller.catalog import restoring
from shardkv_router.controller.partitions.placement import place

SPLIT_BYTES_DEFAULT = 64_000_000
SPLIT_BYTES_MIN = 1_000
FIRST_PARTITIONS_PER_NODE = 4
_TOKEN_CHARACTERS_MAX = 128
_UUID_BYTES = 16


@dataclass(frozen=True, slots=True)
class Blueprint:
    table: Table
    partitions: list[Partition]  # Those of its hidden tables too.
    hidden: tuple[Table, ...] = ()

    @property
    def next_id(self) -> int:
        return 1 + max([self.partitions[-1].id, *(index.id for index in self.table.indexes)])


def check_idempotency_token(token: str) -> None:
    """It tells a command's retry from another command."""
    if not 1 <= len(token) <= _TOKEN_CHARACTERS_MAX:
        raise InvalidRequest(f"an idempotency token has 1 to {_TOKEN_CHARACTERS_MAX} characters")


def check_history(history_ms: int) -> None:
    if not HISTORY_MS_MIN <= history_ms <= HISTORY_MS_MAX:
        least, most = format_ttl(HISTORY_MS_MIN), format_ttl(HISTORY_MS_MAX)
        raise InvalidRequest(f"a table's history is from {least} to {most}")


def check_properties(tags: dict[str, str], settings: dict[str, str]) -> None:
    if len(tags) > TAGS_MAX:
        raise InvalidRequest(f"a table has at most {TAGS_MAX} tags")
    if len(encode([tags, settings])) > PROPERTIES_BYTES_MAX:
        raise InvalidRequest(
            f"a table's tags and settings take {PROPERTIES_BYTES_MAX:,} bytes at most"
        )


def require_visible(table: Table) -> None:
    if table.index_of:
        raise InvalidRequest(
            f"{table.name} is an internal table: change the table that it belongs to"
        )


def require_no_rekey(table: Table) -> None:
    if table.rekeying or table.is_shadow:
        raise ConditionFailed(
            f"table {table.name!r} is being salted or rekeyed: wait for that plan, or cancel it"
        )


def with_hidden(cluster_map: ClusterMap, table: Table) -> list[Table]:
    """A table, its global indexes and retired layouts, and its shadow table with its indexes."""
    owners = {table.id, table.rekeying.layout if table.rekeying else table.id}
    return [table, *(each for each in cluster_map.tables.values() if each.index_of in owners)]


def check_request(command: CreateTable) -> None:
    """Refuse what would be wrong in any cluster."""
    check_name("table", command.name)
    command.schema.check()
    if command.origin:
        restoring.check_origin(command.origin, command.schema)
        check_history(command.origin.table.history_ms)
    elif command.hold:
        raise InvalidRequest("only a clone rests on a hold")
    if command.history_ms is not None:
        check_history(command.history_ms)
    check_idempotency_token(command.token)
    check_properties(command.tags, command.settings)
    for what, value, least, most in (
        ("the number of replicas", command.replicas, 1, REPLICAS_MAX),
        ("the number of partitions", command.partitions, 1, PARTITIONS_MAX),
        ("the number of partitions per node", command.partitions_per_node, 1, PARTITIONS_MAX),
        ("the split size in bytes", command.split_bytes, SPLIT_BYTES_MIN, INT_MAX),
        ("the time to live in milliseconds", command.ttl_ms, 1, TTL_MS_MAX),
    ):
        if value is not None and not least <= value <= most:
            bounds = f"at least {least:,}" if value < least else f"at most {most:,}"
            raise InvalidRequest(f"{what} must be {bounds}, not {value:,}")
    if [command.partitions, command.partitions_per_node, command.split_bytes].count(None) < 2:
        raise InvalidRequest(
            "give only one of a number of partitions, partitions per node and a split size"
        )
    if command.counters and (command.schema.method != "hash" or command.ttl_ms):
        raise InvalidRequest("a counter table has a hash key alone, and no time to live")
    if command.split_at and command.schema.hashed:
        raise InvalidRequest(
            "only a range table takes split points; a hashed one is divided evenly"
        )
    if len(command.split_at) >= PARTITIONS_MAX:
        raise InvalidRequest(f"the limit is {PARTITIONS_MAX:,} partitions")
    for point in command.split_at:
        _check_split_point(command.schema, point)


def design(
    command: CreateTable,
    cluster_map: ClusterMap,
    nodes: list[Node],
    copies: int,
    first_id: int,
    floor: int = 0,
) -> Blueprint:
    """The table takes `first_id`, as does its first layout. Its partitions take those after it.

    Its versions begin above `floor`, and above those of its origin.
    """
    if origin := command.origin:
        floor = max(floor, origin.version, origin.table.cutover.version)
    up = [node for node in nodes if node.state == "up"]
    if copies > len(nodes):
        raise InvalidRequest(
            f"cannot keep {counted(copies, 'copy', 'copies')} on {counted(len(nodes), 'node')}: "
            "add nodes, or ask for fewer replicas"
        )
    existing = [p for p in cluster_map.partitions.values() if cluster_map.table_of(p)]
    partitioning, count = _partitioning(command, len(nodes))
    if len(existing) + count > PARTITIONS_MAX:
        raise InvalidRequest(
            f"the table needs {count:,} partitions and the cluster has {len(existing):,}; "
            f"the limit is {PARTITIONS_MAX:,} partitions in all"
        )
    edges = [b"", *_boundaries(command, count), END]
    if (needed := copies // 2 + 1 if command.quorum_suffices else copies) > len(up):
        raise Unavailable(
            f"the table needs {needed} nodes for its copies, and {len(up)} of {len(nodes)} are up"
        )
    # These get their copies when they return, as after a split that they missed.
    absent = tuple(node.id for node in nodes if node.state != "up")[: max(copies - len(up), 0)]
    table = Table(
        id=first_id,
        name=command.name,
        schema=command.schema,
        replicas=copies,
        partitioning=partitioning,
        layout=first_id,
        token=command.token,
        counters=command.counters,
        ttl_ms=command.ttl_ms or 0,
        history_ms=command.history_ms or HISTORY_MS_DEFAULT,
        created=floor,
        rules=command.rules,
        protected=command.protected,
        tags=command.tags,
        settings=command.settings,
        # Every client sees this record, and whoever has a hold's id can release it.
        hold=digest_of(command.hold) if command.hold else "",
    )
    partitions = [
        Partition(
            id=first_id + 1 + index,
            layout=table.layout,
            start=edges[index],
            end=edges[index + 1],
            version=1,
            epoch=1,
            primary=founders[0],
            copies=copies,
            replicas=founders + absent,
            in_sync=founders,
            founders=founders,
            version_floor=floor,
        )
        for index, founders in enumerate(place(count, copies - len(absent), up, existing))
    ]
    if command.origin:
        return Blueprint(*restoring.as_restored(command.origin, table, partitions))
    return Blueprint(table, partitions)


def warnings_for(table: Table, partitions: int, nodes: int) -> list[str]:
    warnings = []
    if table.replicas == 2:
        warnings.append(
            "two copies cannot take writes through a failure: both must be up. Three copies can"
        )
    if table.partitioning.policy == "fixed" and partitions < 2 * nodes:
        warnings.append(
            f"a fixed count of {partitions} caps growth: no more than {partitions} "
            f"{'node' if partitions == 1 else 'nodes'} can ever lead this table's partitions, "
            f"and the cluster has {nodes} already"
        )
    return warnings


def _check_split_point(schema: Schema, point: bytes) -> None:
    if not point or schema.prefix(schema.decode(point)) != point:
        raise InvalidRequest("a split point must be the leading values of a key")


def _partitioning(command: CreateTable, nodes: int) -> tuple[Partitioning, int]:
    """The policy, and how many partitions it starts with."""
    if origin := command.origin:
        policy, count = origin.table.partitioning, len(origin.boundaries) + 1
        if command.schema.hashed and policy.policy == "proportional":
            count = policy.per_node * nodes
        elif command.schema.hashed and policy.policy == "dynamic":
            count = max(count, FIRST_PARTITIONS_PER_NODE * nodes)
        return policy, count
    if command.partitions:
        return Partitioning(policy="fixed"), command.partitions
    if per_node := command.partitions_per_node:
        return Partitioning(policy="proportional", per_node=per_node), per_node * nodes
    dynamic = Partitioning(policy="dynamic", split_bytes=command.split_bytes or SPLIT_BYTES_DEFAULT)
    if command.schema.hashed:
        return dynamic, FIRST_PARTITIONS_PER_NODE * nodes
    return dynamic, len(set(command.split_at)) + 1


def _boundaries(command: CreateTable, count: int) -> list[bytes]:
    if command.origin and len(command.origin.boundaries) == count - 1:
        return list(command.origin.boundaries)
    points = sorted(set(command.split_at))
    if command.schema.hashed:
        return even_boundaries(count, HASH_BYTES)
    if not points and command.schema.ordered[0].type == "uuid":
        return even_boundaries(count, _UUID_BYTES)
    if len(points) != count - 1:
        raise InvalidRequest(
            f"a range table of {count} partitions needs {count - 1} different split points "
            f"(--split-at), not {len(points)}, since only you know where its keys will lie"
        )
    return points


def even_boundaries(count: int, width: int) -> list[bytes]:
    return [((index << 8 * width) // count).to_bytes(width) for index in range(1, count)]

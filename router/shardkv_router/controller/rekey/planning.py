"""Turns a request to salt or to rekey into a plan, or says what is wrong with it."""

import reprlib
from datetime import datetime

from shardkv_proto.admin import CreateTable, RekeyTable, SaltKey
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import Forecast
from shardkv_proto.encoding.salts import BUCKETS_MAX, SALTED_KEYS_MAX
from shardkv_proto.errors import ConditionFailed, InvalidRequest
from shardkv_proto.records import Node, Partition, Partitioning, Table
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import Move, Step, Usage
from shardkv_router.controller.planner.forecast import node_forecasts, shares
from shardkv_router.controller.planner.spans import Span, whole
from shardkv_router.controller.plans.registry import Plan, Rekey
from shardkv_router.controller.rekey.shadow import Shadow, lay_out

_DYNAMIC_PARTITIONS_MAX = 128  # To begin with. It splits as it fills.


def plan_rekey(
    command: SaltKey | RekeyTable,
    id: int,
    cluster_map: ClusterMap,
    nodes: list[Node],
    statistics: Statistics,
    now: datetime,
) -> tuple[Plan, list[Step]]:
    table = cluster_map.table(command.table)
    if obstacle := obstacle_in(table):
        raise ConditionFailed(obstacle)
    partitions = cluster_map.partitions_of(table)
    if isinstance(command, SaltKey):
        rekey = _salt(command, table, len(partitions), len(nodes))
    else:
        rekey = _rekey(command, table, len(partitions), cluster_map, nodes)
    shadow = lay_out(rekey, table, cluster_map, nodes, 1)
    steps = [_step(table, p, statistics.row_bytes.get(p.id, 0)) for p in partitions]
    plan = Plan(
        id=id,
        token=command.token,
        reason=_reason(command, table, shadow),
        by="size",
        nodes=tuple(node.id for node in nodes),
        drain=(),
        replaces=(),
        alter=None,
        rekey=rekey,
        forecast=_forecast(cluster_map, nodes, statistics, table, shadow),
        proposed_by=command.who,
        proposed_at=now,
    )
    return plan, steps


def obstacle_in(table: Table) -> str:
    if table.index_of:
        return f"{table.name} is an internal table: change the table that it belongs to"
    if table.restoring:
        return f"table {table.name} is being restored"
    building = (index.name for index in table.indexes if index.state == "building")
    return next((f"index {name} of {table.name} is being built" for name in building), "")


def _salt(command: SaltKey, table: Table, partitions: int, nodes: int) -> Rekey:
    schema = table.schema
    if schema.method == "range":
        raise InvalidRequest(
            f"{table.name} is a range table, so it has no hash key to salt: split its partitions, "
            "or give it one with `shardkv table rekey`"
        )
    if schema.method == "hash" and not table.counters:
        raise InvalidRequest(
            f"a key of {table.name} is a lone row, which cannot be divided without giving up its "
            "consistency: salting spreads the rows of a compound table's hash key, or the adds of "
            "a counter table's"
        )
    key = schema.decode(command.prefix)
    if len(key) != len(schema.hashed) or schema.prefix(key) != command.prefix:
        raise InvalidRequest(f"give the hash key, ({', '.join(map(str, schema.hashed))})")
    if not 1 <= command.buckets <= BUCKETS_MAX:
        raise InvalidRequest(f"a key has 1 to {BUCKETS_MAX} buckets, not {command.buckets:,}")
    salted = {salt.prefix: len(salt.buckets) for salt in table.salts}
    was = salted.pop(command.prefix, 1)
    if was == command.buckets:
        state = f"has {was} buckets already" if was > 1 else "is not salted"
        raise ConditionFailed(f"the key {state}")
    if command.buckets > 1:
        salted[command.prefix] = command.buckets
    if len(salted) > SALTED_KEYS_MAX:
        raise InvalidRequest(
            f"the limit is {SALTED_KEYS_MAX} salted keys in a table; "
            "past that, choose a finer key with `shardkv table rekey`"
        )
    return Rekey(
        layout=table.layout,
        schema=schema,
        partitioning=table.partitioning,
        partitions=hashed_count(table, max(partitions, command.buckets), partitions, nodes),
        salted=tuple(sorted(salted.items())),
    )


def hashed_count(table: Table, wanted: int, today: int, nodes: int) -> int:
    """The number of partitions that a hashed shadow table begins with, under the table's policy."""
    policy = table.partitioning
    if policy.policy == "dynamic":
        return max(tables.FIRST_PARTITIONS_PER_NODE * nodes, min(wanted, _DYNAMIC_PARTITIONS_MAX))
    return policy.per_node * nodes or today


def _rekey(
    command: RekeyTable, table: Table, partitions: int, cluster_map: ClusterMap, nodes: list[Node]
) -> Rekey:
    schema = command.schema
    create = CreateTable(
        name=table.name,
        schema=schema,
        token=command.token,
        partitions=command.partitions,
        partitions_per_node=command.partitions_per_node,
        split_bytes=command.split_bytes,
        split_at=command.split_at,
    )
    tables.check_request(create)
    if table.counters:
        raise InvalidRequest(f"{table.name} is a counter table, whose rows hold no other key")
    if schema == table.schema:
        raise ConditionFailed(f"table {table.name} has that key already")
    types = {column.name: column.type for column in table.schema.columns}
    for column in schema.columns:
        if (known := types.get(column.name, column.type)) != column.type:
            raise InvalidRequest(f"every row holds {known} in {column.name!r}, not {column.type}")
    policy = table.partitioning
    if command.partitions or command.partitions_per_node or command.split_bytes:
        blueprint = tables.design(create, cluster_map, nodes, table.replicas, 1)
        policy, count = blueprint.table.partitioning, len(blueprint.partitions)
    elif schema.hashed:
        count = hashed_count(table, partitions, partitions, len(nodes))
    else:  # Nobody knows where its keys will lie, so it must find its own boundaries.
        split_bytes = policy.split_bytes or tables.SPLIT_BYTES_DEFAULT
        policy = Partitioning(policy="dynamic", split_bytes=split_bytes)
        count = len(set(command.split_at)) + 1
    return Rekey(
        layout=table.layout,
        schema=schema,
        partitioning=policy,
        partitions=count,
        split_at=command.split_at,
    )


def _reason(command: SaltKey | RekeyTable, table: Table, shadow: Shadow) -> str:
    if isinstance(command, RekeyTable):
        columns = ", ".join(map(str, command.schema.columns))
        return f"to give {table.name} the {command.schema.method} key ({columns})"
    values = (
        reprlib.repr(v) if isinstance(v, str) else str(v)
        for v in table.schema.decode(command.prefix)
    )
    key = f"({', '.join(values)}) of {table.name}"
    if command.buckets == 1:
        return f"to take the salt from {key}"
    salt = next(salt for salt in shadow.table.salts if salt.prefix == command.prefix)
    homes = [p for p in shadow.partitions if any(p.start <= b < p.end for b in salt.buckets)]
    unit, cost = "buckets", "a scan of this key will read every bucket"
    if table.counters:
        unit, cost = "stripes", "an add to this key will not return its total"
    return (
        f"to salt {key} into {command.buckets} {unit} (partitions: {len(homes)}, "
        f"primaries: {len({home.primary for home in homes})}); {cost}"
    )


def _step(table: Table, partition: Partition, size: int) -> Step:
    return Step(
        table=table.name,
        layout=table.layout,
        partition=partition.id,
        start=partition.start,
        end=partition.end,
        size=size * table.replicas,
        before=partition.replicas,
        moves=(Move(partition.primary, None),),
        copies=partition.copies,
        leader=partition.primary,
    )


def _forecast(
    cluster_map: ClusterMap, nodes: list[Node], statistics: Statistics, table: Table, shadow: Shadow
) -> Forecast:
    """Of this table alone, if it comes to lie evenly. Raises if a disk cannot hold it twice.

    Only its rows are copied. Its history stays in the old layout, until that goes.
    """
    partitions = cluster_map.partitions_of(table)
    old = [Span.of([whole(p, statistics.usage)]) for p in partitions]
    _, *rates = map(sum, zip(*(span.usage for span in old), strict=True))
    size = sum(statistics.row_bytes.get(p.id, 0) for p in partitions)
    count = len(shadow.partitions)
    each = Usage(size // count, *(rate / count for rate in rates))
    new = [Span.of([whole(p, {p.id: each})]) for p in shadow.partitions]
    forecasts = node_forecasts(nodes, shares(old), shares(new))
    for node, forecast in zip(nodes, forecasts, strict=True):
        if (report := statistics.reports.get(node.id)) and report.free_bytes < forecast.after.bytes:
            raise InvalidRequest(f"{node.name} has too little disk for a second copy of the table")
    moved = size * table.replicas
    return Forecast(forecasts, moved, moved, moved, 0.0, 0, 0, 0)

"""Making and dropping indexes, and declaring their builds over.

A primary's report that its partition is built rests on committed entries, and every later primary
of those positions knows of the index. So the report stays true, whoever leads and whatever is
split, and needs no record: the primaries repeat it until the index is no longer building.
"""

from itertools import product

from msgspec.structs import replace

from shardkv_proto.admin import CreateIndex, CreateTable, DropIndex, Revision
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import Built
from shardkv_proto.encoding.indexes import ENTRY_SCHEMA, INDEXES_MAX, Index, entries_name
from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound
from shardkv_proto.limits import PARTITIONS_MAX
from shardkv_proto.records import Node, Record, Table
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.edit import AllocateIds, Edit

_FIRST_PARTITIONS_MAX = 256  # So that a new index fits one write.
_PROBLEM_CHARACTERS_MAX = 600


class Indexer:
    """It is only ever given an empty edit."""

    def __init__(self, cluster_map: ClusterMap, allocate_ids: AllocateIds) -> None:
        self._map = cluster_map
        self._allocate_ids = allocate_ids
        self._ended: dict[int, dict[int, str]] = {}  # By index and partition: the problem, if any.

    def hear(self, report: Built) -> None:
        for index, problem in report.indexes.items():
            self._ended.setdefault(index, {})[report.partition] = problem

    def advance(self, edit: Edit) -> None:
        for id, ended in list(self._ended.items()):
            table, index = self._find(id)
            if not table or not index or index.state != "building":
                del self._ended[id]
            elif problem := max(ended.values()):
                failed = replace(index, state="failed", problem=problem[:_PROBLEM_CHARACTERS_MAX])
                self._change(edit, table, index, failed, "has failed")
                return
            elif all(partition.id in ended for partition in self._map.partitions_of(table)):
                self._change(edit, table, index, replace(index, state="ready"), "is ready")
                return

    def create(self, command: CreateIndex, nodes: list[Node], edit: Edit) -> Revision | None:
        table = self._map.table_with_id(command.table)
        if table is None or table.index_of:
            raise NotFound("there is no such table to index")
        wanted = command.index
        wanted.check(table.schema)
        tables.check_idempotency_token(wanted.token)
        old = next((index for index in table.indexes if index.name == wanted.name), None)
        if old and old.token == wanted.token:
            return Revision(self._map.revision)
        tables.require_no_rekey(table)
        if table.counters:
            raise InvalidRequest(f"{table.name!r} is a counter table, which has no indexes")
        if old and old.state != "failed":
            raise ConditionFailed(f"table {table.name!r} already has an index {wanted.name!r}")
        if not old and len(table.indexes) >= INDEXES_MAX:
            raise InvalidRequest(f"the limit is {INDEXES_MAX} indexes on one table")
        _check_types_agree(table, wanted)
        is_local = wanted.scope == "local"
        id = self._allocate_ids(edit, 1) if is_local else self._lay_out(edit, table, wanted, nodes)
        hashed = table.schema.hashed if table.salts else ()
        new = replace(wanted, id=id, state="building", problem="", hashed=hashed)
        self._change(edit, table, old, new, "is created")
        return None

    def drop(self, command: DropIndex, edit: Edit) -> Revision | None:
        table, index = self._find(command.index)
        if not table or not index:
            return Revision(self._map.revision)
        tables.require_no_rekey(table)
        self._change(edit, table, index, None, "is dropped")
        return None

    def _find(self, id: int) -> tuple[Table | None, Index | None]:
        pairs = ((t, index) for t in self._map.tables.values() for index in t.indexes)
        return next((pair for pair in pairs if pair[1].id == id), (None, None))

    def _change(
        self, edit: Edit, table: Table, old: Index | None, new: Index | None, what: str
    ) -> None:
        reason = f"index {next(i.name for i in (new, old) if i)} of {table.name} {what}"
        indexes = [index for index in (*table.indexes, new) if index and index is not old]
        edit.put(replace(table, indexes=tuple(sorted(indexes, key=lambda i: i.name))), reason)
        if old and (not new or new.state == "failed") and (entries := self._map.layout(old.id)):
            edit.delete(entries.table, reason)

    def _lay_out(self, edit: Edit, table: Table, index: Index, nodes: list[Node]) -> int:
        """Write a global index's hidden table, and return its layout."""
        id = self._allocate_ids(edit, _first_partitions(index, nodes) + 1)
        blueprint = design_entries(table, index, self._map, nodes, id)
        records: list[Record] = [*blueprint.partitions, blueprint.table]
        for record in records:
            edit.put(record, f"index {index.name} of {table.name} is created")
        return id


def _first_partitions(index: Index, nodes: list[Node]) -> int:
    spread = min(tables.FIRST_PARTITIONS_PER_NODE * len(nodes), _FIRST_PARTITIONS_MAX)
    return spread if index.by == "hash" else 1


def design_entries(
    table: Table, index: Index, cluster_map: ClusterMap, nodes: list[Node], id: int
) -> tables.Blueprint:
    """A global index's hidden table."""
    create = CreateTable(
        name=entries_name(table.name, index.name),
        schema=ENTRY_SCHEMA,
        token=index.token,
        split_bytes=table.partitioning.split_bytes or None,
        split_at=tuple(tables.even_boundaries(_first_partitions(index, nodes), HASH_BYTES)),
    )
    blueprint = tables.design(create, cluster_map, nodes, table.replicas, id)
    entries = replace(blueprint.table, index_of=table.id, unique=index.unique)
    return tables.Blueprint(entries, blueprint.partitions)


def with_indexes(
    blueprint: tables.Blueprint, command: CreateTable, cluster_map: ClusterMap, nodes: list[Node]
) -> tables.Blueprint:
    """A new table is empty, so its indexes need no build."""
    if len({index.name for index in command.indexes}) < len(command.indexes):
        raise InvalidRequest("two indexes have the same name")
    if len(command.indexes) > INDEXES_MAX:
        raise InvalidRequest(f"the limit is {INDEXES_MAX} indexes on one table")
    if command.indexes and (command.counters or command.origin):
        raise InvalidRequest("neither a counter table nor a restored one starts with indexes")
    for wanted in sorted(command.indexes, key=lambda index: index.name):
        table, partitions, hidden = blueprint.table, blueprint.partitions, blueprint.hidden
        wanted.check(table.schema)
        _check_types_agree(table, wanted)
        index = replace(
            wanted, id=blueprint.next_id, state="ready", problem="", token=command.token, hashed=()
        )
        if index.scope == "global":
            entries = design_entries(table, index, cluster_map, nodes, index.id)
            partitions, hidden = partitions + entries.partitions, (*hidden, entries.table)
        table = replace(table, indexes=(*table.indexes, index))
        blueprint = tables.Blueprint(table, partitions, hidden)
    if (
        blueprint.hidden
        and len(cluster_map.partitions) + len(blueprint.partitions) > PARTITIONS_MAX
    ):
        raise InvalidRequest(f"the limit is {PARTITIONS_MAX:,} partitions in all")
    return blueprint


def _check_types_agree(table: Table, wanted: Index) -> None:
    """Otherwise a field could hold nothing but null."""
    for index in table.live_indexes:
        for column, other in product(index.columns, wanted.columns):
            if taken := column.conflict(other):
                raise InvalidRequest(f"index {index.name!r} already takes {taken}")

"""The partition map: the cluster's records at one revision, indexed for routing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping

from shardkv_proto.access import Limit
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.errors import NotFound
from shardkv_proto.records import (
    Cluster,
    Hold,
    Node,
    Partition,
    Record,
    Router,
    StorageId,
    Table,
    Token,
    decode_record,
)


class Layout:
    """A table's partitions in order. They cover every position exactly once."""

    def __init__(self, table: Table, partitions: list[Partition]) -> None:
        self.table = table
        self.partitions = sorted(partitions, key=lambda partition: partition.start)
        self._starts = [partition.start for partition in self.partitions]

    def at(self, position: bytes) -> Partition:
        return self.partitions[bisect_right(self._starts, position) - 1]

    def at_each(self, positions: Iterable[bytes]) -> list[Partition]:
        partitions, starts = self.partitions, self._starts
        return [partitions[bisect_right(starts, position) - 1] for position in positions]

    def group(self, positions: Iterable[bytes]) -> list[tuple[Partition, list[int]]]:
        """The partitions that hold some positions, each with the indexes of its own, in order."""
        starts = self._starts
        groups: dict[int, list[int]] = {}
        for index, position in enumerate(positions):
            groups.setdefault(bisect_right(starts, position), []).append(index)
        return [(self.partitions[after - 1], indexes) for after, indexes in groups.items()]

    def before(self, position: bytes) -> Partition:
        """The partition in which an interval that ends at `position` ends."""
        return self.partitions[bisect_left(self._starts, position) - 1]

    def overlapping(self, start: bytes, end: bytes) -> list[Partition]:
        if start >= end:
            return []
        first = bisect_right(self._starts, start) - 1
        return self.partitions[first : bisect_left(self._starts, end)]


class ClusterMap:
    """Changed in place by `apply`, at a cost that follows the size of the change.

    A large table's partitions are written before its record and deleted after it, so `partitions`
    may hold some that belong to no layout.
    """

    def __init__(self) -> None:
        self.revision = 0
        self.limit: Limit | None = None  # If it is a limited token's, and has only those tables.
        self.encoded: dict[str, bytes] = {}
        self.cluster: Cluster | None = None
        self.nodes: dict[StorageId, Node] = {}
        self.tables: dict[str, Table] = {}
        self.partitions: dict[int, Partition] = {}
        self.tokens: dict[str, Token] = {}
        self.holds: dict[str, Hold] = {}
        self._records: dict[str, Record] = {}
        self._tables_by_layout: dict[int, Table] = {}
        self._partitions_by_layout: dict[int, dict[int, Partition]] = {}
        self._layouts: dict[int, Layout] = {}

    def changes_to(self, whole: Mapping[str, bytes]) -> dict[str, bytes]:
        """The changes that would make this map hold exactly the records given."""
        deleted = {key: b"" for key in self.encoded if key not in whole}
        return deleted | {key: data for key, data in whole.items() if self.encoded.get(key) != data}

    def apply(self, revision: int, changes: Mapping[str, bytes]) -> list[Record]:
        """Take changed records, where empty bytes delete one. Returns old and new records."""
        new = {key: decode_record(key, data) for key, data in changes.items() if data}
        old = [self._records.pop(key) for key in changes if key in self._records]
        for key in changes:
            self.encoded.pop(key, None)
        for record in old:
            self._remove(record)
        for key, record in new.items():
            self._records[key], self.encoded[key] = record, changes[key]
            self._add(record)
        self.revision = revision
        return [*old, *new.values()]

    def record(self, key: str) -> Record | None:
        return self._records.get(key)

    def check_limit(self, name: str) -> None:
        if self.limit:
            self.limit.check(name)

    def table(self, name: str) -> Table:
        if name not in self.tables:
            self.check_limit(name)
            raise NotFound(f"there is no table {name!r}{did_you_mean(name, self.tables)}")
        return self.tables[name]

    def table_with_id(self, id: int | None) -> Table | None:
        return next((table for table in self.tables.values() if table.id == id), None)

    def layout(self, layout_id: int) -> Layout | None:
        layout = self._layouts.get(layout_id)
        if layout is None and (table := self._tables_by_layout.get(layout_id)):
            partitions = list(self._partitions_by_layout[layout_id].values())
            layout = self._layouts[layout_id] = Layout(table, partitions)
        return layout

    def table_of(self, partition: Partition) -> Table | None:
        return self._tables_by_layout.get(partition.layout)

    def partitions_of(self, table: Table) -> list[Partition]:
        layout = self.layout(table.layout)
        return layout.partitions if layout else []

    def layouts_of(self, table: Table) -> list[Layout]:
        """Those that hold its history, oldest first. The last is the one that it has now."""
        return [each for each in map(self.layout, (*table.retired_layouts, table.layout)) if each]

    def held_version(self, table: Table) -> int | None:
        """The oldest version at which a hold keeps it readable."""
        return min((h.version for h in self.holds.values() if h.covers(table)), default=None)

    def running_nodes(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.is_running]

    @property
    def controller(self) -> Router | None:
        routers = self.cluster.routers if self.cluster else ()
        return next((router for router in routers if router.controller), None)

    def _add(self, record: Record) -> None:
        match record:
            case Cluster():
                self.cluster = record
            case Node():
                self.nodes[record.id] = record
            case Token():
                self.tokens[record.id] = record
            case Hold():
                self.holds[record.id] = record
            case Table():
                self.tables[record.name] = self._tables_by_layout[record.layout] = record
            case Partition():
                self.partitions[record.id] = record
                self._partitions_by_layout.setdefault(record.layout, {})[record.id] = record
                self._layouts.pop(record.layout, None)

    def _remove(self, record: Record) -> None:
        match record:
            case Cluster():
                self.cluster = None
            case Node():
                del self.nodes[record.id]
            case Token():
                del self.tokens[record.id]
            case Hold():
                del self.holds[record.id]
            case Table():
                del self.tables[record.name], self._tables_by_layout[record.layout]
                self._layouts.pop(record.layout, None)
            case Partition():
                siblings = self._partitions_by_layout[record.layout]
                del self.partitions[record.id], siblings[record.id]
                if not siblings:
                    del self._partitions_by_layout[record.layout]
                self._layouts.pop(record.layout, None)

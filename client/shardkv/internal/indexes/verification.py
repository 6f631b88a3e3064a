"""Comparing an index with its table, under live writes.

Each node checks its part of a local index, where rows and entries change together. A global index
trails its table, so a mismatch counts only if it outlasts a flush with its record unchanged: any
write that could explain it has been delivered by then.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from shardkv.internal import auditing
from shardkv.internal.connection import Connection
from shardkv.internal.indexes import catalog
from shardkv.internal.indexes.hits import Named, Pair, RowFetcher, read_pages, rows_named
from shardkv.internal.indexes.shares import Share, Target, flush
from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.requests.placing import layout_of
from shardkv.values import FaultKind, IndexFault, IndexVerification
from shardkv_proto.admin import ReportRepair
from shardkv_proto.encoding.entry_cache import EntryCache
from shardkv_proto.encoding.indexes import Index, owners_in
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.salts import unsalted
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.operations import Status
from shardkv_proto.records import Node, Table
from shardkv_proto.requests import CheckIndex, Scan

FAULTS_LISTED_MAX = 1_000
REPAIR_ROWS_MAX = 20  # In one request, if each may cost its node a whole list.


async def verify(
    connection: Connection, table: Table, name: str, repair: bool
) -> IndexVerification:
    """After a repair, `ok` is what a second look finds."""
    await connection.catch_up()
    index = await catalog.find_ready(connection, table, name)
    table = layout_of(connection.feed.map, table).table
    if not repair:
        return await _Comparison(connection.dispatcher, table, index).run()
    id = os.urandom(8).hex()
    found = await _Comparison(connection.dispatcher, table, index, id).run()
    repaired = found.missing + found.ghosts
    await auditing.report(connection, ReportRepair(table.name, id, index.name, repaired))
    if not repaired:
        return found
    again = await _Comparison(connection.dispatcher, table, index).run()
    # Two rows with one unique value show only once the index names both.
    faults = [each for each in found.faults if each.kind != "duplicate"]
    faults += [each for each in again.faults if each.kind == "duplicate"]
    return replace(
        found, ok=again.ok, duplicates=again.duplicates, repaired=repaired, faults=faults
    )


class _Comparison:
    def __init__(
        self, dispatcher: Dispatcher, table: Table, index: Index, repair_id: str = ""
    ) -> None:
        """With an id, it repairs what it finds."""
        dispatcher = dispatcher.for_job("verify", index.name)
        self._dispatcher, self._table, self._index = dispatcher, table, index
        self._repair_id = repair_id
        self._map = dispatcher.network.feed.map
        self._target = Target(dispatcher.network, table, index)
        self._entries = 0
        self._counts = Counter[FaultKind]()
        self._faults: list[IndexFault] = []
        self._unchecked: list[str] = []

    async def run(self) -> IndexVerification:
        if self._index.scope == "local":
            partitions = layout_of(self._map, self._table).partitions
            nodes = [self._map.nodes[n] for n in {n for p in partitions for n in p.replicas}]
            await asyncio.gather(*(self._check_node(n) for n in nodes if n.state != "retired"))
        else:
            entries = catalog.entries_table(self._map, self._table, self._index)
            if self._index.unique:  # No write has waited for its updates.
                await flush(self._target)
            await self._find_ghosts(entries)
            await self._find_missing(entries)
            catalog.current(self._map, self._table, self._index)
        return IndexVerification(
            ok=not self._faults and not self._unchecked,
            entries=self._entries,
            missing=self._counts["missing"],
            ghosts=self._counts["ghost"],
            duplicates=self._counts["duplicate"],
            repaired=0,
            faults=self._faults,
            unchecked=sorted(self._unchecked),
        )

    def _note(self, kind: FaultKind, position: bytes, node: str | None) -> None:
        self._counts[kind] += 1
        if len(self._faults) < FAULTS_LISTED_MAX:
            self._faults.append(IndexFault(kind, self._table.schema.decode(position), node))

    async def _check_node(self, node: Node) -> None:
        if not node.is_serving:
            self._unchecked.append(node.name)
            return
        cursor = b""
        while True:
            check = CheckIndex(self._index.id, cursor, bool(self._repair_id), self._repair_id)
            reply = unwrap(await self._target.send(Share(node.id, []), check))
            assert reply is not None
            self._entries += reply.count
            for status, position in zip(reply.statuses, reply.positions, strict=True):
                self._note(
                    "missing" if status == Status.NOT_FOUND else "ghost", position, node.name
                )
            if not reply.resume:
                return
            cursor = reply.resume

    async def _find_ghosts(self, entries: Table) -> None:
        fetcher, cache = RowFetcher(self._dispatcher, self._table), EntryCache()
        async for page in read_pages(self._dispatcher, entries, Scan(b"", END)):
            suspects: list[Named] = []
            holders: dict[bytes, list[Pair]] = {}  # The rows that bear each entry out.
            async for batch in fetcher.join(rows_named(page)):
                for named, position, row in batch:
                    if cache.has(self._index, position, row, named.entry):
                        is_shared = self._index.unique and len(owners_in(named.stored)) > 1
                        holders.setdefault(named.entry, []).append(
                            (position, row if is_shared else b"")
                        )
                    elif not named.owner.is_claim:  # The index looks into those by itself.
                        suspects.append(named)
            self._entries += len(holders.keys() | {named.entry for named in suspects})
            await self._find_duplicates([rows for rows in holders.values() if len(rows) > 1])
            if suspects:
                await flush(self._target)
                same = set(await self._unchanged(entries, [named[:2] for named in suspects]))
                ghosts = [
                    (e, owner.position) for e, stored, owner in suspects if (e, stored) in same
                ]
                await self._convict("ghost", ghosts)

    async def _find_duplicates(self, suspects: list[list[Pair]]) -> None:
        """Rows that were each seen with one unique value had it at once if none has changed."""
        for rows in suspects:
            if len(await self._unchanged(self._table, rows)) == len(rows):
                for position, _ in rows:
                    self._note("duplicate", position, None)

    async def _find_missing(self, entries: Table) -> None:
        async for page in read_pages(self._dispatcher, self._table, Scan(b"", END)):
            wanted = self._entries_of(page)
            while part := dict(islice(wanted, BATCH_ITEMS_MAX)):
                if suspects := await self._absent(entries, part):
                    await flush(self._target)
                    suspects = await self._absent(entries, suspects)
                    rows = set(await self._unchanged(self._table, list(set(suspects.values()))))
                    missing = [(entry, row[0]) for entry, row in suspects.items() if row in rows]
                    await self._convict("missing", missing)

    def _entries_of(self, rows: list[Pair]) -> Iterator[tuple[bytes, Pair]]:
        for position, stored in rows:
            for entry in self._index.entries(position, fields_of(stored)):
                yield entry, (position, stored)

    async def _absent(self, entries: Table, wanted: dict[bytes, Pair]) -> dict[bytes, Pair]:
        """Of some entries, each with its row, those that the index lacks."""
        found = await self._dispatcher.get_many(entries, list(wanted), stale=False)
        return {
            entry: row
            for (entry, row), stored in zip(wanted.items(), found, strict=True)
            if row[0] not in [owner.position for owner in owners_in(stored)]
        }

    async def _unchanged(self, table: Table, records: list[Pair]) -> list[Pair]:
        """Versions only grow, so an equal record has not been written in between."""
        keys = [unsalted(table.salts, key) for key, _ in records]
        now = await self._dispatcher.get_many(table, keys, stale=False)
        return [record for record, stored in zip(records, now, strict=True) if record[1] == stored]

    async def _convict(self, kind: FaultKind, faults: list[Pair]) -> None:
        for _, position in faults:
            self._note(kind, position, None)
        if not self._repair_id:
            return
        positions = iter(dict.fromkeys(position for _, position in faults))
        rows_max = REPAIR_ROWS_MAX if self._index.on_elements else None
        while rows := set(islice(positions, rows_max)):
            await flush(
                self._target, [fault for fault in faults if fault[1] in rows], self._repair_id
            )

"""Restoring a backup.

Each table is made in the state `restoring`, in which it takes the backup's rows and serves nobody.
Only when every table has its rows and its indexes are they opened.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Self, TypeVar

from msgspec.structs import replace

from shardkv.internal.backups.files import (
    Manifest,
    Piece,
    SavedTable,
    blocks_of,
    chunks_of,
    read_manifest,
)
from shardkv.internal.backups.stores import Location, Store, open_store
from shardkv.internal.backups.workers import OnProgress, each
from shardkv.internal.commands import idempotency_token
from shardkv.internal.connection import Connection
from shardkv.internal.indexes import catalog
from shardkv.internal.requests.dispatcher import Draft, unwrap
from shardkv_proto.admin import CreateTable, DropTable, FinishRestore
from shardkv_proto.cluster.backups import Origin, Rows
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest, NotFound
from shardkv_proto.operations import Kind
from shardkv_proto.records import Table

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Restored:
    name: str
    rows: int
    indexes: list[str]
    warnings: list[str]


def manifest_at(location: Location) -> Manifest:
    with closing(open_store(location)) as store:
        return read_manifest(store)


async def check(location: Location, names: Iterable[str] | None) -> list[SavedTable]:
    """The backup's tables of these names, or all, once their files have passed their checksums."""
    with closing(await asyncio.to_thread(open_store, location)) as store:
        saved = await _choose(store, names)
        await _check_files(store, saved)
    return saved


async def restore(
    connection: Connection,
    location: Location,
    tables: Iterable[str] | Mapping[str, str] | None,
    replicas: int | None,
    progress: OnProgress | None,
) -> list[Restored]:
    with closing(await asyncio.to_thread(open_store, location)) as store:
        saved = await _choose(store, [tables] if isinstance(tables, str) else tables)
        names = [tables[t.name] if isinstance(tables, Mapping) else t.name for t in saved]
        await connection.catch_up()
        for name in names:
            check_vacant(name, connection.feed.map.tables.get(name))
            if names.count(name) > 1:
                raise InvalidRequest(f"two tables cannot both be restored as {name!r}")
        await _check_files(store, saved)
        restored = []
        async with Restorer(connection, replicas, progress) as restorer:
            for table, name in zip(saved, names, strict=True):
                pieces = [_in_thread(blocks_of(store, piece)) for piece in table.pieces]
                indexes, warnings = await restorer.load(table.origin, name, pieces)
                restored.append(Restored(name, table.rows, indexes, warnings))
    return restored


async def _choose(store: Store, names: Iterable[str] | None) -> list[SavedTable]:
    saved = {t.name: t for t in (await asyncio.to_thread(read_manifest, store)).tables}
    wanted = list(dict.fromkeys(saved if names is None else names))
    for name in wanted:
        if name not in saved:
            raise NotFound(f"the backup has no table {name!r}; it has {', '.join(saved)}")
    return [saved[name] for name in wanted]


async def _check_files(store: Store, tables: list[SavedTable]) -> None:
    async def read(piece: Piece) -> None:
        async for _ in _in_thread(chunks_of(store, piece)):
            pass

    await each(read, [piece for table in tables for piece in table.pieces])


async def _in_thread(items: Iterator[T]) -> AsyncIterator[T]:
    while (item := await asyncio.to_thread(next, items, None)) is not None:
        yield item


def check_vacant(name: str, holder: Table | None) -> None:
    check_name("table", name)
    if holder and holder.restoring:
        job = "clone" if holder.hold else "restore"
        raise ConditionFailed(
            f"table {name!r} is being {job}d; if that {job} has stopped, drop the table first"
        )
    if holder:
        raise ConditionFailed(f"table {name!r} already exists; give the new one another name")


class Restorer:
    """Makes tables from stored rows. They are opened as its block ends, or dropped if it fails."""

    def __init__(
        self,
        connection: Connection,
        replicas: int | None,
        progress: OnProgress | None,
        hold: str = "",
    ) -> None:
        self._connection = connection
        self._replicas = replicas
        self._progress = progress
        self._hold = hold
        self._unfinished: list[int] = []  # The ids of the tables that it has made.
        self._rows = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        connection = self._connection
        try:
            while self._unfinished and error is None:
                finished = await connection.admin(FinishRestore(self._unfinished.pop(0)))
                await connection.see(finished.revision)
        finally:
            with suppress(Error):  # Whatever is left stays closed, and `status` names it.
                while self._unfinished and isinstance(error, Exception | None):
                    await connection.admin(DropTable(self._unfinished.pop(0)))

    async def load(
        self, origin: Origin, name: str, pieces: Sequence[AsyncIterator[Rows]]
    ) -> tuple[list[str], list[str]]:
        """Returns the names of the indexes that it built, and warnings."""
        connection, source = self._connection, origin.table
        command = CreateTable(
            name=name,
            schema=source.schema,
            token=idempotency_token(),
            replicas=self._replicas,
            origin=origin,
            hold=self._hold,
        )
        created = await connection.admin(command)
        table, warnings = created.table, created.warnings
        self._unfinished.append(table.id)
        await connection.see(created.revision)
        if self._replicas is None and table.replicas < source.replicas:
            warnings.append(
                f"it had {source.replicas} copies, and this cluster has nodes for {table.replicas}"
            )
        await each(lambda piece: self._load_piece(table, piece), pieces)
        built = []
        for index in source.live_indexes:
            wanted = replace(index, id=0, state="building", token=command.token)
            try:
                begun = await catalog.create(connection, table, wanted, exist_ok=False)
                built.append((await catalog.until_built(connection, table, begun)).name)
            except InvalidRequest as error:  # The index may be newer than these rows or this key.
                warnings.append(str(error))
        return built, warnings

    async def _load_piece(self, table: Table, piece: AsyncIterator[Rows]) -> None:
        async for rows in piece:
            self._check_room(table)
            drafts: list[Draft] = [(at, Kind.LOAD, stored) for at, stored in rows]
            for outcome in await self._connection.dispatcher.write_many(table, drafts):
                unwrap(outcome)
            self._rows += len(rows)
            if self._progress:
                self._progress(self._rows)

    def _check_room(self, table: Table) -> None:
        """A low disk would cost every table its history, and a full one would stop writes."""
        map = self._connection.feed.map
        for node in map.running_nodes():
            if node.nearly_low_disk and any(
                node.id in partition.replicas for partition in map.partitions_of(table)
            ):
                job = "clone" if self._hold else "restore"
                otherwise = "take a backup at that time instead" if self._hold else "add nodes"
                raise ConditionFailed(
                    f"{node.name} has too little disk for the {job}: "
                    f"free some space, or {otherwise}"
                )

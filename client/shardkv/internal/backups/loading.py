"""Restoring a backup.

Each table is made in the state `restoring`, in which it takes the backup's rows and serves nobody.
Only when every table has its rows and its indexes are they opened.
"""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from shardkv.internal.backups.files import Piece, SavedTable, read_manifest
from shardkv.internal.backups.workers import OnProgress, each
from shardkv.internal.connection import Connection
from shardkv.internal.indexes import catalog
from shardkv.internal.requests.dispatcher import Draft, unwrap
from shardkv_proto.admin import CreateTable, DropTable, FinishRestore
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest, NotFound
from shardkv_proto.operations import Kind
from shardkv_proto.records import Table


@dataclass(frozen=True, slots=True)
class Restored:
    name: str
    rows: int
    indexes: list[str]
    warnings: list[str]


async def check(directory: Path, names: Iterable[str] | None) -> list[SavedTable]:
    """The backup's tables of these names, or all, once their files have passed their checksums."""
    saved = {t.name: t for t in (await asyncio.to_thread(read_manifest, directory)).tables}
    wanted = list(dict.fromkeys(saved if names is None else names))
    for name in wanted:
        if name not in saved:
            raise NotFound(f"the backup has no table {name!r}; it has {', '.join(saved)}")
    pieces = [piece for name in wanted for piece in saved[name].pieces]
    await each(lambda piece: asyncio.to_thread(piece.check, directory), pieces)
    return [saved[name] for name in wanted]


async def restore(
    connection: Connection,
    directory: Path,
    tables: Iterable[str] | Mapping[str, str] | None,
    replicas: int | None,
    progress: OnProgress | None,
) -> list[Restored]:
    saved = await check(directory, [tables] if isinstance(tables, str) else tables)
    names = [tables[table.name] if isinstance(tables, Mapping) else table.name for table in saved]
    await connection.catch_up()
    for name in names:
        _check_vacant(name, connection.feed.map.tables.get(name))
        if names.count(name) > 1:
            raise InvalidRequest(f"two tables cannot both be restored as {name!r}")
    loader = _Loader(connection, directory, replicas, progress)
    try:
        restored = [await loader.load(*pair) for pair in zip(saved, names, strict=True)]
        while loader.unfinished:
            await connection.see((await connection.admin(FinishRestore(loader.take()))).revision)
    except Exception:
        with suppress(Error):  # Whatever is left stays closed, and `status` names it.
            while loader.unfinished:
                await connection.admin(DropTable(loader.take()))
        raise
    return restored


def _check_vacant(name: str, holder: Table | None) -> None:
    check_name("table", name)
    if holder and holder.restoring:
        raise ConditionFailed(
            f"table {name!r} is being restored; if that restore has stopped, drop the table first"
        )
    if holder:
        raise ConditionFailed(f"table {name!r} already exists; restore it under another name")


class _Loader:
    def __init__(
        self,
        connection: Connection,
        directory: Path,
        replicas: int | None,
        progress: OnProgress | None,
    ) -> None:
        self.unfinished: list[int] = []  # The ids of the tables that it has made.
        self._connection = connection
        self._directory = directory
        self._replicas = replicas
        self._progress = progress
        self._rows = 0

    def take(self) -> int:
        return self.unfinished.pop(0)

    async def load(self, saved: SavedTable, name: str) -> Restored:
        connection, source = self._connection, saved.origin.table
        command = CreateTable(
            name=name,
            schema=source.schema,
            token=os.urandom(8).hex(),
            replicas=self._replicas,
            origin=saved.origin,
        )
        created = await connection.admin(command)
        table, warnings = created.table, created.warnings
        self.unfinished.append(table.id)
        await connection.see(created.revision)
        if self._replicas is None and table.replicas < source.replicas:
            warnings.append(
                f"it had {source.replicas} copies, and this cluster has nodes for {table.replicas}"
            )
        await each(lambda piece: self._load_piece(table, piece), saved.pieces)
        built = []
        for index in source.live_indexes:
            wanted = replace(index, id=0, state="building", token=command.token)
            begun = await catalog.create(connection, table, wanted, exist_ok=False)
            try:
                built.append((await catalog.until_built(connection, table, begun)).name)
            except InvalidRequest as error:  # As its build in the source may have been about to.
                warnings.append(str(error))
        return Restored(name, saved.rows, built, warnings)

    async def _load_piece(self, table: Table, piece: Piece) -> None:
        blocks = piece.blocks(self._directory)
        while rows := await asyncio.to_thread(next, blocks, None):
            drafts: list[Draft] = [(at, Kind.LOAD, stored) for at, stored in rows]
            for outcome in await self._connection.dispatcher.write_many(table, drafts):
                unwrap(outcome)
            self._rows += len(rows)
            if self._progress:
                self._progress(self._rows)

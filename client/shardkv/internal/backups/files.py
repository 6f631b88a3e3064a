"""A backup's files. `docs/formats.md` has the specification.

The manifest is written last, and only once all that it names is stored. So a place with a manifest
has a whole backup, and one without has none.
"""

import asyncio
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import datetime
from typing import Self

import msgspec
from msgspec import Struct

from shardkv.internal.backups.stores import Store
from shardkv.internal.backups.workers import PIECES_IN_FLIGHT_MAX
from shardkv_proto.cluster.backups import Origin, Rows
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest, NotFound, UnknownFormat

FORMAT = 2  # Its rows may hold what those of format 1 cannot, so both are read alike.
MANIFEST = "manifest.json"
PIECE_BYTES = 4 << 20  # A file ends with the block that takes it past this.
READ_BYTES = 8 << 20  # So one read has all of a file, unless it is of format 1.
YIELD_WITHIN_S = 5.0

_CLAIM = "claim-"
_NAMES_MAX = 100
_LOOK_AGAIN_S = 0.1
_LENGTH_BYTES = 4


class Piece(Struct, frozen=True):
    """A file of rows, all from one partition as the backup first found them."""

    number: int
    rows: int
    bytes: int
    sha256: str

    @property
    def name(self) -> str:
        return f"{self.number:05}.rows"


class SavedTable(Struct, frozen=True):
    origin: Origin
    pieces: list[Piece]

    @property
    def name(self) -> str:
        return self.origin.table.name

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def bytes(self) -> int:
        return sum(piece.bytes for piece in self.pieces)


class Manifest(Struct, frozen=True):
    cluster: str
    release: str
    began_at: datetime
    ended_at: datetime
    tables: list[SavedTable]
    version: int = 0  # The instant that it holds. One of format 1 holds no single instant.


class _Envelope(Struct):
    format: int
    sha256: str = ""
    backup: msgspec.Raw = msgspec.Raw(b"null")


class PieceWriter:
    """The next file of a partition, in memory."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._rows = self.size = 0

    def append(self, rows: Rows, added: int) -> None:
        block = zlib.compress(msgspec.msgpack.encode(rows), level=1)
        self._blocks += [len(block).to_bytes(_LENGTH_BYTES), block]
        self._rows += added
        self.size += _LENGTH_BYTES + len(block)

    def finish(self, number: int) -> tuple[Piece, bytes]:
        """It is then empty again."""
        data, rows = b"".join(self._blocks), self._rows
        self._blocks, self._rows, self.size = [], 0, 0
        return Piece(number, rows, len(data), hashlib.sha256(data).hexdigest()), data


class Destination:
    """An empty place, which one backup claims. If its block fails, its files are removed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._claim = _CLAIM + os.urandom(16).hex()
        self._threads = ThreadPoolExecutor(PIECES_IN_FLIGHT_MAX + 1, "backup")
        self._under_way: set[Future[None]] = set()
        self._made: list[str] = []  # Or perhaps made, by a write that failed.
        self._pieces = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """The thread goes on after a cancellation, and the process waits for it before it exits."""
        tidied = self._threads.submit(self._tidy, is_whole=error is None)
        self._threads.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(tidied))

    async def claim(self) -> None:
        await self._run(self._take)

    async def add(self, writer: PieceWriter) -> Piece:
        number = self._pieces = self._pieces + 1
        piece, data = await asyncio.to_thread(writer.finish, number)
        await self._run(lambda: self._write(piece.name, data))
        return piece

    async def seal(self, manifest: Manifest) -> None:
        body = msgspec.json.format(msgspec.json.encode(manifest))
        envelope = _Envelope(FORMAT, hashlib.sha256(body).hexdigest(), msgspec.Raw(body))
        await self._run(lambda: self._write(MANIFEST, msgspec.json.encode(envelope) + b"\n"))

    async def _run(self, work: Callable[[], None]) -> None:
        self._under_way.add(future := self._threads.submit(work))
        await asyncio.wrap_future(future)
        self._under_way.remove(future)

    def _write(self, name: str, data: bytes) -> None:
        self._made.append(name)
        self._store.write(name, data)

    def _take(self) -> None:
        """Write a claim, and only then look for others', so that of two backups one sees the other.

        If both do, the later name withdraws. Not every S3 server has conditional writes.
        """
        if not (others := self._others()):
            self._write(self._claim, b"")
            deadline = time.monotonic() + YIELD_WITHIN_S
            while (
                (others := self._others())
                and all(name.startswith(_CLAIM) and name > self._claim for name in others)
                and time.monotonic() < deadline
            ):
                time.sleep(_LOOK_AGAIN_S)
        if others:
            is_claimed = any(name.startswith(_CLAIM) for name in others) and MANIFEST not in others
            what = "an unfinished backup, which may still be running" if is_claimed else "something"
            raise ConditionFailed(f"{self._store.where()} already holds {what}; name a new path")

    def _others(self) -> list[str]:
        return [name for name in self._store.names(_NAMES_MAX) if name != self._claim]

    def _tidy(self, is_whole: bool) -> None:
        """The manifest goes first and the claim last, so it is safe to stop at any failure."""
        wait(self._under_way)
        with suppress(Error, OSError):
            for name in [self._claim] if is_whole else reversed(self._made):
                self._store.delete(name)


def read_manifest(store: Store) -> Manifest:
    first = store.read(MANIFEST, 0, READ_BYTES)
    if first is None and not store.exists():
        raise NotFound(f"there is no backup at {store.where()}")
    if first is None:
        raise InvalidRequest(
            f"{store.where()} has no {MANIFEST}: it is not a backup, or is an unfinished one"
        )
    chunks = [first]
    while len(chunks[-1]) == READ_BYTES:
        chunks.append(store.read(MANIFEST, len(chunks) * READ_BYTES, READ_BYTES) or b"")
    try:
        envelope = msgspec.json.decode(b"".join(chunks), type=_Envelope)
        if not 1 <= envelope.format <= FORMAT:
            raise UnknownFormat(f"the backup in {store.where()}", envelope.format, FORMAT)
        if hashlib.sha256(envelope.backup).hexdigest() != envelope.sha256:
            raise _damaged(store, MANIFEST, "fails its checksum")
        return msgspec.json.decode(envelope.backup, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(store, MANIFEST, f"cannot be read: {error}") from None


def chunks_of(store: Store, piece: Piece) -> Iterator[bytes]:
    """The last comes only if the file passes its checksum."""
    digest = hashlib.sha256()
    for offset in range(0, piece.bytes + 1, READ_BYTES):
        if (chunk := store.read(piece.name, offset, READ_BYTES)) is None:
            raise _damaged(store, piece.name, "is missing")
        digest.update(chunk)
        is_last = offset + READ_BYTES > piece.bytes
        if is_last and digest.hexdigest() != piece.sha256:
            raise _damaged(store, piece.name, "fails its checksum")
        yield chunk


def blocks_of(store: Store, piece: Piece) -> Iterator[Rows]:
    """In order: in format 1, a later block may change or remove the rows of an earlier one."""
    held = bytearray()
    for chunk in chunks_of(store, piece):
        held += chunk
        while len(held) >= (end := _LENGTH_BYTES + int.from_bytes(held[:_LENGTH_BYTES])):
            try:
                yield msgspec.msgpack.decode(zlib.decompress(held[_LENGTH_BYTES:end]), type=Rows)
            except (zlib.error, msgspec.DecodeError):
                raise _damaged(store, piece.name, "has changed since it was checked") from None
            del held[:end]


def _damaged(store: Store, name: str, how: str) -> InvalidRequest:
    return InvalidRequest(f"the backup is damaged: {store.where(name)} {how}")

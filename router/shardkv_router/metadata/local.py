"""The metadata of a cluster on one machine, in an LMDB file that a single router holds locked."""

import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import lmdb
import msgspec

from shardkv_proto.errors import Error
from shardkv_proto.files.datadir import lock_directory, sync_directory
from shardkv_proto.files.lmdbfile import open_file, reopen
from shardkv_proto.files.lmdbpages import flaw_in
from shardkv_proto.records import Router, encode_record, open_record
from shardkv_router.metadata.store import Conflict, Election, Snapshot, StoreLost

_HEAD_KEY = b"revision"


class _Head(msgspec.Struct, frozen=True):
    revision: int = 0
    checksum: int = 0  # The exclusive or of every record's, since LMDB keeps none.


class LocalStore:
    def __init__(self, directory: Path) -> None:
        self.description = f"a local file in {directory.resolve()} (one router, no ZooKeeper)"
        self._path = directory / "metadata.mdb"
        self._term = secrets.token_hex(8)
        with ExitStack() as held:
            held.enter_context(lock_directory(directory))
            try:
                exists = self._path.exists() and self._path.stat().st_size
                if exists and (flaw := flaw_in(self._path)):
                    raise Error(
                        f"cannot open the metadata in {directory}: {flaw}; "
                        "see `shardkv recover metadata`"
                    )
                self._env = open_file(self._path, subdir=False)
            except (lmdb.Error, OSError) as error:
                raise Error(f"cannot open the metadata in {directory}: {error}") from error
            held.callback(lambda: self._env.close())  # Whichever is open by then.
            sync_directory(directory)
            self._held = held.pop_all()

    def watch(self, wake: Callable[[], None]) -> None:
        """Nobody else can change anything."""

    def elect(self, candidate: Router) -> Election:
        return Election((candidate,), self._term)

    def read(self, known: Snapshot) -> Snapshot:
        with self._transaction(write=False) as txn:
            head = _read_head(txn)
            if head.revision == known.revision:
                return known
            items = [(bytes(key), bytes(data)) for key, data in txn.cursor() if key != _HEAD_KEY]
        checksum = 0
        for key, data in items:
            checksum ^= _checksum(key, data)
        if checksum != head.checksum:
            raise Error(f"the metadata in {self._path} is damaged: it fails its checksum")
        return Snapshot(head.revision, {key.decode(): data for key, data in items})

    def write(
        self, term: str, base: Snapshot, changes: Mapping[str, bytes], leap_to: int = 0
    ) -> Snapshot:
        with self._transaction(write=True) as txn:
            head = _read_head(txn)
            if term != self._term or head.revision != base.revision:
                raise Conflict("the metadata has changed, or its controller has")
            if not changes:
                return base
            checksum = head.checksum
            for name, data in changes.items():
                key = name.encode()
                checksum ^= _checksum(key, base.records.get(name, b"")) ^ _checksum(key, data)
                if data:
                    txn.put(key, data)
                else:
                    txn.delete(key)
            revision = max(head.revision + 1, leap_to)
            txn.put(_HEAD_KEY, encode_record(_Head(revision, checksum)))
        return base.after(changes, revision)

    def close(self) -> None:
        self._held.close()

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[lmdb.Transaction]:
        try:
            try:
                with self._env.begin(write=write) as txn:
                    yield txn
            except (lmdb.PanicError, lmdb.MapFullError) as error:
                self._env = reopen(self._env, grow=isinstance(error, lmdb.MapFullError))
                raise
        except (lmdb.Error, OSError) as error:
            raise StoreLost(f"cannot use {self._path}: {error}") from error


def _read_head(txn: lmdb.Transaction) -> _Head:
    if data := txn.get(_HEAD_KEY):
        return open_record(_HEAD_KEY.decode(), bytes(data), _Head)
    return _Head()


def _checksum(key: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key)) if data else 0

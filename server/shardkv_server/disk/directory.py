"""A node's data directory: a lock, and a data file and a log that carry the same storage id."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import lmdb
import msgspec
from xxhash import xxh3_64_hexdigest

from shardkv_proto.datadir import lock_directory, sync_directory
from shardkv_proto.errors import Error, UnknownFormat
from shardkv_proto.records import StorageId
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.environment import open_environment, used_bytes
from shardkv_server.disk.logfile import MARK_FILE, LogFile, sync

FORMAT = 2  # Its data file has running sums, which the release of format 1 would not keep up.
PARTS = ("data", "log")
IDENTITY_KEY = b"!identity"  # Sorts before every other key of the data file.
IDENTITY_FILE = "identity.json"  # In the log's folder.
_DRAFT_FILE = "identity.new"

log = logging.getLogger(__name__)


class _Format(msgspec.Struct, frozen=True):
    format: int


class _Identity(_Format, frozen=True):
    id: StorageId
    name: str
    checksum: str = ""  # From format 2.

    @classmethod
    def of(cls, id: StorageId, name: str) -> "_Identity":
        return cls(FORMAT, id, name, xxh3_64_hexdigest(f"{FORMAT} {id} {name}".encode()))


class Directory(NamedTuple):
    path: Path
    id: StorageId
    data: DataFile
    log: LogFile


@contextmanager
def open_directory(path: Path, name: str) -> Iterator[Directory]:
    with lock_directory(path), ExitStack() as stack:
        try:
            storage_id = _existing_id(path, name) or _create(path, name)
            data = stack.enter_context(open_environment(path / "data"))
            log_file = stack.enter_context(closing(LogFile(path / "log")))
        except (lmdb.Error, OSError, msgspec.DecodeError) as error:
            raise Error(f"cannot open the data in {path}: {error}") from error
        data_file = stack.enter_context(closing(DataFile(data)))
        yield Directory(path, storage_id, data_file, log_file)


def _existing_id(path: Path, name: str) -> StorageId | None:
    """The storage id, if both halves have it. One without the other would forget its promises."""
    found = {part: _read_identity(path / part) for part in PARTS}
    for identity in found.values():
        if identity and identity.name != name:
            raise Error(f"{path} holds the data of node {identity.name!r}, not of {name!r}")
    if found["data"] and found["log"] and found["data"].id == found["log"].id:
        if any(each and each.format < FORMAT for each in found.values()):
            _write_identity(path, _Identity.of(found["data"].id, name))
        return found["data"].id
    for part, identity in found.items():
        if identity:
            aside = (path / part).rename(path / f"{part}.unmatched-{identity.id}")
            log.warning("%s lost its other half, so the node starts empty; kept as %s", part, aside)
    return None


def _read_identity(path: Path) -> _Identity | None:
    read = _identity_in_data if path.name == "data" else _identity_in_log
    stored = read(path) if path.exists() else None
    if stored is None:
        return None
    found = msgspec.json.decode(stored, type=_Format).format
    if not 1 <= found <= FORMAT:
        raise UnknownFormat(f"the {path.name} file in {path.parent}", found, FORMAT)
    return msgspec.json.decode(stored, type=_Identity)


def _identity_in_data(path: Path) -> bytes | None:
    with open_environment(path) as environment, environment.begin() as transaction:
        # Reading a page beyond the end of the file would be SIGBUS.
        if (path / "data.mdb").stat().st_size < used_bytes(environment):
            raise Error(f"the file in {path} has been cut short")
        stored = transaction.get(IDENTITY_KEY)
        if stored is None and environment.stat()["entries"]:
            raise Error(f"{path} holds an LMDB file that is not a shardkv node's")
    return stored


def _identity_in_log(path: Path) -> bytes | None:
    if (path / IDENTITY_FILE).exists():
        return (path / IDENTITY_FILE).read_bytes()
    if any(each.is_file() and each.name not in (MARK_FILE, _DRAFT_FILE) for each in path.iterdir()):
        raise Error(
            f"{path} lacks its {IDENTITY_FILE}, which says whose log it is; "
            "start the node on an empty directory, to be refilled from the other copies"
        )
    return None


def _create(path: Path, name: str) -> StorageId:
    storage_id = secrets.token_hex(8)
    (path / "log").mkdir(mode=0o700, exist_ok=True)
    LogFile.create(path / "log")
    _write_identity(path, _Identity.of(storage_id, name))
    sync_directory(path)
    sync_directory(path.resolve().parent)
    return storage_id


def _write_identity(path: Path, identity: _Identity) -> None:
    """Each half takes it whole, and the log last."""
    encoded = msgspec.json.encode(identity)
    with open_environment(path / "data") as environment, environment.begin(write=True) as writing:
        writing.put(IDENTITY_KEY, encoded)
    sync_directory(path / "data")
    draft = path / "log" / _DRAFT_FILE
    with draft.open("wb") as file:
        file.write(encoded)
        file.flush()
        sync(file.fileno())
    draft.rename(path / "log" / IDENTITY_FILE)
    sync_directory(path / "log")

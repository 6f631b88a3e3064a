"""Whose a data file or a log is. Each carries the same small record, so either can vouch for it."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import msgspec
from xxhash import xxh3_64_hexdigest

from shardkv_proto.errors import Error, UnknownFormat
from shardkv_proto.files.datadir import sync_directory, write_file
from shardkv_proto.files.lmdbpages import flaw_in
from shardkv_proto.records import StorageId
from shardkv_server.core.storage.store import Item
from shardkv_server.disk.environment import (
    CORRUPTION,
    Unreadable,
    checked,
    is_bad_read,
    open_environment,
    with_checksum,
)
from shardkv_server.disk.logfile import MARK_FILE, LogFile

FORMAT = 2  # It has running sums, and a section for tombstones. See `upgrade`.
IDENTITY_KEY = b"!identity"  # Sorts before every other key of the data file.
IDENTITY_FILE = "identity.json"  # In the log's folder.
_RECORDS_SAMPLED = 100  # To tell a node's file from another program's.


class _Format(msgspec.Struct, frozen=True):
    format: int


class Identity(_Format, frozen=True):
    id: StorageId
    name: str
    checksum: str = ""  # From format 2.

    @classmethod
    def of(cls, id: StorageId, name: str) -> "Identity":
        return cls(FORMAT, id, name, xxh3_64_hexdigest(f"{FORMAT} {id} {name}".encode()))


class Blank(Unreadable):
    """A data file that holds nothing at all."""


def read_from_data(folder: Path) -> Identity | None:
    """None if there is no such folder. Raises `Unreadable`."""
    if not folder.exists():
        return None
    try:
        if not (folder / "data.mdb").stat().st_size:
            raise Blank("it has been cut short, to nothing")
        if flaw := flaw_in(folder / "data.mdb"):
            raise Unreadable(flaw)
    except FileNotFoundError:
        raise Blank("it is missing") from None
    except OSError as error:
        if is_bad_read(error):
            raise Unreadable(f"it cannot be read ({error.strerror})") from error
        raise
    try:
        with open_environment(folder, readonly=True) as file, file.begin() as reading:
            if (stored := reading.get(IDENTITY_KEY)) is None:
                sample = list(islice(reading.cursor(), _RECORDS_SAMPLED))
                if not sample:
                    raise Blank("it holds nothing")
                if not any(_is_ours(*item) for item in sample):
                    raise Error(f"{folder} holds an LMDB file that is not a shardkv node's")
                raise Unreadable("its identity record is missing")
    except CORRUPTION as error:
        raise Unreadable.reported(error) from error
    return _decode(stored, folder)


def _is_ours(key: bytes, record: bytes) -> bool:
    return checked(key, record) is not None or record.startswith(b'{"format":%d,"id":' % FORMAT)


def read_from_log(folder: Path) -> Identity | None:
    """None if there is no log yet. Raises `Unreadable`."""
    try:
        return _decode((folder / IDENTITY_FILE).read_bytes(), folder)
    except FileNotFoundError:
        begun = (MARK_FILE, Path(IDENTITY_FILE).with_suffix(".new").name)
        if any(each.is_file() and each.name not in begun for each in folder.glob("*")):
            raise Unreadable(f"its {IDENTITY_FILE} is missing") from None
        return None
    except OSError as error:
        if is_bad_read(error):
            raise Unreadable(f"its {IDENTITY_FILE} cannot be read ({error.strerror})") from error
        raise


def _decode(stored: bytes, folder: Path) -> Identity:
    format, identity = None, None
    try:
        format = msgspec.json.decode(stored, type=_Format).format
        identity = msgspec.json.decode(stored, type=Identity)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    if identity:
        sound = Identity.of(identity.id, identity.name)
        if identity in (sound, Identity(1, identity.id, identity.name)):
            return identity
        if identity.checksum == sound.checksum:  # It is the format's number that has changed.
            format = FORMAT
    if format and format > FORMAT:
        raise UnknownFormat(f"the {folder.name} file in {folder.parent}", format, FORMAT)
    raise Unreadable("its identity record is damaged")


def write_to_data(folder: Path, identity: Identity, beside: Iterable[Item] = ()) -> None:
    """In one transaction. Makes the file if need be."""
    try:
        with open_environment(folder) as file, file.begin(write=True) as writing:
            writing.put(IDENTITY_KEY, msgspec.json.encode(identity))
            for key, value in beside:
                writing.put(key, with_checksum(key, value))
    except CORRUPTION as error:
        raise Unreadable.reported(error) from error
    sync_directory(folder)


def write_to_log(folder: Path, identity: Identity) -> None:
    write_file(folder / IDENTITY_FILE, msgspec.json.encode(identity))


def create(path: Path, identity: Identity, beside: Iterable[Item] = ()) -> None:
    """Make a data file and a log in a folder that has neither."""
    write_to_data(path / "data", identity, beside)
    (path / "log").mkdir(mode=0o700, exist_ok=True)
    LogFile.create(path / "log")
    write_to_log(path / "log", identity)
    sync_directory(path)

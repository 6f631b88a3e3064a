"""A node's data directory: a lock, and a data file and a log that carry the same storage id."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import lmdb

from shardkv_proto.errors import Error
from shardkv_proto.files.datadir import lock_directory, sync_directory
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import PUT_BACK
from shardkv_server.disk import crashes, draft, identity, replacement, retirement
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.environment import Unreadable, open_environment
from shardkv_server.disk.identity import FORMAT, Blank, Identity
from shardkv_server.disk.logfile import LogFile
from shardkv_server.disk.parts import PARTS, make_folder, move_files
from shardkv_server.disk.upgrade import upgrade

log = logging.getLogger(__name__)


class Directory(NamedTuple):
    path: Path
    id: StorageId
    name: str
    data: DataFile
    log: LogFile


@contextmanager
def open_directory(path: Path, name: str, *, watch_crashes: bool = False) -> Iterator[Directory]:
    """Mends what it safely can. Raises `Retired`, or an `Error` that says why it is refused."""
    with lock_directory(path), ExitStack() as stack:
        try:
            draft.delete(path)
            retirement.check(path)
            replacement.complete(path)
            _put_back(path, name)
            crashed = crashes.review(path)
            if watch_crashes:
                stack.enter_context(crashes.watching(path))
            storage_id = _existing_id(path, name, crashed) or _create(path, name)
            sync_directory(path / "data")  # A compaction may have died just after its rename.
            data = stack.enter_context(open_environment(path / "data"))
            upgrade(data)
            data_file = stack.enter_context(closing(DataFile(data)))
            log_file = stack.enter_context(closing(LogFile(path / "log")))
        except (lmdb.Error, OSError) as error:
            raise Error(f"cannot open the data in {path}: {error}") from error
        yield Directory(path, storage_id, name, data_file, log_file)


def _put_back(path: Path, name: str) -> None:
    source = path / PUT_BACK
    if source.exists():
        found = _read(identity.read_from_log, source / "log", name)
        if not isinstance(found, Identity):
            raise Error(f"{source} is not a folder that a node has set aside, or has lost its log")
        replacement.prepare_putting_back(path, Identity.of(found.id, name))
        replacement.complete(path)


def _existing_id(path: Path, name: str, crashed: str) -> StorageId | None:
    """The storage id, if both halves have it. One without the other would forget its promises."""
    of_log = _read(identity.read_from_log, path / "log", name)
    of_data = (
        Unreadable(crashed) if crashed else _read(identity.read_from_data, path / "data", name)
    )
    match of_data, of_log:
        case Identity(), Identity() if of_data.id == of_log.id:
            if min(of_data.format, of_log.format) < FORMAT:
                _mark(path, Identity.of(of_log.id, name))
            return of_log.id
        case Unreadable(), Identity():
            _replace(path, Identity.of(of_log.id, name), of_data)
            return of_log.id
        case Identity(), Unreadable():
            # It may be another node's log. Given up as a damaged one, it can do no harm.
            log.error("the log is given up, since %s", of_log)
            LogFile.give_up(path / "log")
            _mark(path, Identity.of(of_data.id, name))
            return of_data.id
        case Blank(), None:  # A crash cut its making short.
            return None
        case (Unreadable(), _) | (_, Unreadable()):
            raise Error(
                f"nothing in {path} says whose data it is (the data file: {of_data or 'none'}; "
                f"the log: {of_log or 'none'}); start the node on an empty directory, to be "
                "refilled from the other copies"
            )
    for part, found in zip(PARTS, (of_data, of_log), strict=True):
        if isinstance(found, Identity):
            aside = path / f"{part}.unmatched-{found.id}"
            make_folder(aside, path / part, path / part / aside.name)
            move_files(path / part, aside)
            log.warning("%s lost its other half, so the node starts empty; kept as %s", part, aside)
    return None


def _read(
    read: Callable[[Path], Identity | None], folder: Path, name: str
) -> Identity | Unreadable | None:
    try:
        found = read(folder)
    except Unreadable as damage:
        return damage
    if found and found.name != name:
        raise Error(f"{folder.parent} holds the data of node {found.name!r}, not of {name!r}")
    return found


def _mark(path: Path, own: Identity) -> None:
    """Give both halves the identity in today's format. An older release refuses either."""
    identity.write_to_log(path / "log", own)
    try:
        identity.write_to_data(path / "data", own)
    except Unreadable as damage:
        _replace(path, own, damage)


def _replace(path: Path, own: Identity, damage: Unreadable) -> None:
    replacement.prepare(path, own, str(damage))
    replacement.complete(path)


def _create(path: Path, name: str) -> StorageId:
    own = Identity.of(secrets.token_hex(8), name)
    identity.create(path, own)
    sync_directory(path.resolve().parent)
    return own.id

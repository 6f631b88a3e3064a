"""A backup's directory. `docs/formats.md` has the specification.

The manifest is written last, and only once all that it names is on disk. So a directory with a
manifest is a whole backup, and one without is none.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator
from datetime import datetime
from io import BufferedRandom
from pathlib import Path

import msgspec
from msgspec import Struct

from shardkv_proto.cluster.backups import Origin, Rows
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound, UnknownFormat
from shardkv_proto.files.datadir import sync_directory
from shardkv_proto.files.paths import local_path

FORMAT = 2  # Its rows may hold what those of format 1 cannot, so both are read alike.
MANIFEST = "manifest.json"
_LENGTH_BYTES = 4


class Piece(Struct, frozen=True):
    """A file of rows: one partition, as the backup first found them."""

    number: int
    rows: int
    bytes: int
    sha256: str

    def check(self, directory: Path) -> None:
        path = piece_path(directory, self.number)
        if not path.is_file():
            raise InvalidRequest(f"the backup is damaged: {path} is missing")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
                raise InvalidRequest(f"the backup is damaged: {path} fails its checksum")

    def blocks(self, directory: Path) -> Iterator[Rows]:
        """In order: in format 1, a later block may change or remove the rows of an earlier one."""
        with piece_path(directory, self.number).open("rb") as file:
            while length := int.from_bytes(file.read(_LENGTH_BYTES)):
                yield msgspec.msgpack.decode(zlib.decompress(file.read(length)), type=Rows)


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


def piece_path(directory: Path, number: int) -> Path:
    return directory / f"{number:05}.rows"


class PieceWriter:
    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        self._rows = 0

    def append(self, rows: Rows, added: int) -> None:
        block = zlib.compress(msgspec.msgpack.encode(rows), level=1)
        self._file.write(len(block).to_bytes(_LENGTH_BYTES) + block)
        self._rows += added

    def finish(self, number: int) -> Piece:
        file, size = self._file, self._file.tell()
        _sync(file)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")
        return Piece(number, self._rows, size, digest.hexdigest())


class Destination:
    """An empty directory, and the files that one backup has made there."""

    def __init__(self, directory: Path) -> None:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise ConditionFailed(f"{directory} already holds something; name a new directory")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory = directory
        self._made: list[Path] = []

    def create(self, path: Path) -> BufferedRandom:
        file = open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._made.append(path)
        return file

    def seal(self, manifest: Manifest) -> None:
        body = msgspec.json.format(msgspec.json.encode(manifest))
        envelope = _Envelope(FORMAT, hashlib.sha256(body).hexdigest(), msgspec.Raw(body))
        draft = self.directory / f"{MANIFEST}.new"
        with self.create(draft) as file:
            file.write(msgspec.json.encode(envelope) + b"\n")
            _sync(file)
        sync_directory(self.directory)
        draft.rename(self.directory / MANIFEST)
        sync_directory(self.directory)
        sync_directory(self.directory.absolute().parent)

    def discard(self) -> None:
        for path in self._made:
            path.unlink(missing_ok=True)


def read_manifest(directory: Path) -> Manifest:
    path = local_path(directory) / MANIFEST
    if not directory.is_dir():
        raise NotFound(f"there is no directory {directory}")
    if not path.exists():
        raise InvalidRequest(
            f"{directory} has no {MANIFEST}: it is not a backup, or is an unfinished one"
        )
    try:
        envelope = msgspec.json.decode(path.read_bytes(), type=_Envelope)
        if not 1 <= envelope.format <= FORMAT:
            raise UnknownFormat(f"the backup in {directory}", envelope.format, FORMAT)
        if hashlib.sha256(envelope.backup).hexdigest() != envelope.sha256:
            raise InvalidRequest(f"the backup is damaged: {path} fails its checksum")
        return msgspec.json.decode(envelope.backup, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"the backup is damaged: {path}: {error}") from None


def _sync(file: BufferedRandom) -> None:
    file.flush()
    os.fsync(file.fileno())

"""Where a backup's files are kept: a folder on this machine, or a path in an S3 bucket."""

import os
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Protocol, TypeAlias

from shardkv.internal import forks
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.extras import install_line
from shardkv_proto.files.datadir import sync_directory
from shardkv_proto.files.paths import local_path

Location: TypeAlias = str | os.PathLike[str]

_S3 = "s3://"


class Store(Protocol):
    """Every call blocks, and any thread may make it."""

    def where(self, name: str = "") -> str:
        """Itself or one of its files, as a user would name it."""

    def exists(self) -> bool: ...

    def names(self, most: int) -> list[str]:
        """Of some of what it holds, which includes whatever has been written."""

    def read(self, name: str, offset: int, size: int) -> bytes | None:
        """Fewer bytes only at the file's end, and None if there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, and is durable once this returns."""

    def delete(self, name: str) -> None:
        """It need not be there."""

    def close(self) -> None: ...


def open_store(location: Location) -> Store:
    if not (isinstance(location, str) and location.lower().startswith(_S3)):
        advice = "backups go only to a local folder or to s3://BUCKET/PATH (in Python, a str)"
        return Folder(local_path(location, advice))
    if not find_spec("boto3"):
        raise InvalidRequest(f"S3 needs boto3: {install_line('s3')}")
    with forks.held_off:
        from shardkv.internal.backups.s3 import Bucket

    return Bucket(location[len(_S3) :])


class Folder:
    """It is made by the first write. Only its owner can read it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def where(self, name: str = "") -> str:
        return str(self._path / name)

    def exists(self) -> bool:
        return self._path.is_dir()

    def names(self, most: int) -> list[str]:
        if self._path.is_dir():
            return [path.name for path in islice(self._path.iterdir(), most)]
        return [self._path.name] if self._path.exists() else []

    def read(self, name: str, offset: int, size: int) -> bytes | None:
        if not (path := self._path / name).is_file():
            return None
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def write(self, name: str, data: bytes) -> None:
        if not self._path.is_dir():
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync_directory(self._path.absolute().parent)
        draft = self._path / f"{name}.new"
        try:
            with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(self._path / name)
        finally:
            draft.unlink(missing_ok=True)
        sync_directory(self._path)

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def close(self) -> None:
        pass

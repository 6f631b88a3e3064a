"""Erasing a drained node's directory, down to a marker that says so."""

import shutil
from contextlib import suppress
from pathlib import Path

from shardkv_proto.errors import Error
from shardkv_proto.files.datadir import LOCK_FILE, sync_directory, write_file
from shardkv_proto.reports.queries import PUT_BACK
from shardkv_server.disk import crashes
from shardkv_server.disk.parts import PARTS, files_in
from shardkv_server.disk.replacement import ASIDE_PREFIX

MARKER = "retired.txt"
_BEGUN = "retiring.txt"  # Renamed at the end, so that nothing put here later is ever erased.
# Whatever else the directory holds is not the node's to delete.
_FOLDERS = (*(f"{part}.unmatched-*" for part in PARTS), f"{ASIDE_PREFIX}*", "replacing*")
_OURS = (
    *PARTS,
    *_FOLDERS,  # These may be within the parts too.
    PUT_BACK,
    crashes.LATEST,
    crashes.EARLIER,
    LOCK_FILE,
)


class Retired(Error):
    """The node is no longer part of the cluster, and so has nothing more to do. It is no fault."""


def erase(path: Path, farewell: str) -> None:
    """With the directory locked."""
    write_file(path / _BEGUN, f"{farewell}\n".encode())
    _finish(path)


def check(path: Path) -> None:
    """Raise `Retired` if the directory is, after finishing what a crash cut short."""
    if (path / _BEGUN).exists():
        _finish(path)
    if (path / MARKER).exists():
        (path / LOCK_FILE).unlink(missing_ok=True)
        raise Retired((path / MARKER).read_text(errors="replace").strip())


def _finish(path: Path) -> None:
    for each in _matching(path, _OURS):
        _delete(each)
    sync_directory(path)
    (path / _BEGUN).rename(path / MARKER)
    sync_directory(path)


def _matching(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [each for pattern in patterns for each in path.glob(pattern)]


def _delete(path: Path) -> None:
    if path.name in PARTS:
        for each in {*files_in(path), *_matching(path, _FOLDERS)}:
            _delete(each)
        with suppress(OSError):  # A link or a mount point stays.
            sync_directory(path)
            path.rmdir()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()

"""Erasing a drained node's directory, down to a marker that says so."""

import shutil
from pathlib import Path

from shardkv_proto.datadir import LOCK_FILE, sync_directory, write_file
from shardkv_proto.errors import Error
from shardkv_server.disk import crashes
from shardkv_server.disk.replacement import ASIDE_PREFIX, PARTS, PUT_BACK

MARKER = "retired.txt"
_BEGUN = "retiring.txt"  # Renamed at the end, so that nothing put here later is ever erased.
# Whatever else the directory holds is not the node's to delete.
_OURS = (
    *PARTS,
    *(f"{part}.unmatched-*" for part in PARTS),
    f"{ASIDE_PREFIX}*",
    "replacing*",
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
    for each in [each for pattern in _OURS for each in path.glob(pattern)]:
        _delete(each)
    sync_directory(path)
    (path / _BEGUN).rename(path / MARKER)
    sync_directory(path)


def _delete(path: Path) -> None:
    if path.name in PARTS and (path.is_symlink() or path.is_mount()):  # It is on another disk.
        for each in path.glob("*"):
            if each.is_file():
                each.unlink()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()

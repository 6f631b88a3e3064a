"""Moving the files of `data/` and `log/`, either of which may be a link or a mount point.

So the two folders themselves never move, and no file leaves its file system.
"""

import errno
import os
from pathlib import Path

from shardkv_proto.files.datadir import sync_directory

PARTS = ("data", "log")
_PROBE = "moving"


def make_folder(folder: Path, part: Path, inner: Path) -> None:
    """One that files of `part` can be renamed to and from. It may be called again after a crash.

    Where that takes another file system, it is a link to `inner`, which is within `part`.
    """
    if not os.path.lexists(folder):
        part.mkdir(mode=0o700, exist_ok=True)
        (part / _PROBE).mkdir(mode=0o700, exist_ok=True)
        try:
            move(part / _PROBE, folder)  # Only trying shows a bind mount.
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            (part / _PROBE).rmdir()
            folder.symlink_to(os.path.relpath(inner, folder.parent))
    if folder.is_symlink():
        sync_directory(folder.parent)
        folder.resolve().mkdir(mode=0o700, exist_ok=True)
        sync_directory(part)


def files_in(folder: Path) -> list[Path]:
    """In order, so that a log's identity moves after its batches."""
    return sorted(each for each in folder.glob("*") if each.is_file())


def move_files(source: Path, target: Path) -> None:
    for file in files_in(source):
        if (target / file.name).exists():
            raise FileExistsError(f"{target / file.name} is in the way")
        move(file, target / file.name)


def move(source: Path, target: Path) -> None:
    source.rename(target)
    for folder in dict.fromkeys([target.parent, source.parent]):
        sync_directory(folder)

"""Setting a data file that is beyond use aside, with its log, and starting afresh in their place.

The node keeps its storage id, so its placement stands and it is refilled with no plan. The fresh
data file passes for an old directory, whose copies count for nothing until they are made again.

`prepare` makes the fresh pair in a folder, and one rename of that folder decides the matter. From
then on `complete`, which every start runs, carries on from wherever a crash left it.

A file that is put back would only be set aside again. So its sound records are copied into a new
one, which takes the place of the node's present file in the same way. The running sums among them
tell the node which copies have lost anything.
"""

import logging
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from shardkv_proto.errors import Error
from shardkv_proto.files.datadir import sync, sync_directory, write_file
from shardkv_proto.files.lmdbpages import remains_of
from shardkv_proto.reports.queries import PUT_BACK, SetAside
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import CHECKPOINT_BYTES, ITEM_OVERHEAD_BYTES, Item
from shardkv_server.disk import crashes
from shardkv_server.disk.environment import checked
from shardkv_server.disk.identity import Identity, create, write_to_data
from shardkv_server.disk.parts import PARTS, files_in, make_folder, move, move_files

ASIDE_PREFIX = "damaged-"
ASIDE_MAX = 20  # A disk that spoils every file must not be filled with them.
_DRAFT, _DECIDED, _CAUSE = "replacing.new", "replacing", "cause.txt"
_FRESH, _ENTERING = "fresh", "entering"  # The fresh pair, before and after the old one has left.
_WAS_PUT_BACK = "was-put-back"  # In a folder that was, and in the one that made way for it.
_OLD_DIRECTORY = (sections.GENERATION, sections.NO_GENERATION)

log = logging.getLogger(__name__)


def prepare(path: Path, identity: Identity, cause: str) -> None:
    """The data file and the log may still be open."""
    if len(list(path.glob(f"{ASIDE_PREFIX}*"))) >= ASIDE_MAX:
        raise Error(
            f"the data file in {path} is beyond use ({cause}), like {ASIDE_MAX} before it; "
            f"replace the disk, or move the folders {ASIDE_PREFIX}* away to let the node try again"
        )
    create(_begin(path), identity, [_OLD_DIRECTORY])
    _decide(path, f"the data file is beyond use: {cause}")


def prepare_putting_back(path: Path, identity: Identity) -> None:
    source = path / PUT_BACK
    log.info("copying what can still be read in %s", source)
    fresh, size_bytes = _begin(path), 0
    batch: list[Item] = []
    for key, record in remains_of(source / "data/data.mdb"):
        if (value := checked(key, record)) is not None:
            batch.append((key, value))
            size_bytes += ITEM_OVERHEAD_BYTES + len(key) + len(value)
        if size_bytes >= CHECKPOINT_BYTES:
            write_to_data(fresh / "data", identity, batch)
            batch, size_bytes = [], 0
    write_to_data(fresh / "data", identity, batch)
    for copied in shutil.copytree(source / "log", fresh / "log", dirs_exist_ok=True).iterdir():
        with copied.open("rb") as file:
            sync(file.fileno())
    sync_directory(fresh / "log")
    sync_directory(fresh)
    write_file(fresh.parent / _WAS_PUT_BACK, b"")
    _decide(path, "the data file has made way for an earlier one that was put back")


def _begin(path: Path) -> Path:
    _delete_drafts(path)
    fresh = path / _DRAFT / _FRESH
    fresh.parent.mkdir(mode=0o700)
    fresh.mkdir(mode=0o700)
    for part in PARTS:
        make_folder(fresh / part, path / part, path / part / _DRAFT)
    return fresh


def _delete_drafts(path: Path) -> None:
    for draft in _within(path, _DRAFT):
        shutil.rmtree(draft)


def _within(path: Path, pattern: str) -> list[Path]:
    return [each for part in ("", *PARTS) for each in sorted((path / part).glob(pattern))]


def _decide(path: Path, cause: str) -> None:
    write_file(path / _DRAFT / _CAUSE, f"{cause}\n".encode())
    move(path / _DRAFT, path / _DECIDED)


def complete(path: Path) -> None:
    folder = path / _DECIDED
    if not folder.exists():
        return
    if (folder / _FRESH).exists():
        for part in PARTS:
            make_folder(folder / part, path / part, _free_name(path / part))
            move_files(path / part, folder / part)
        move(folder / _FRESH, folder / _ENTERING)
    if (folder / _ENTERING).exists():
        for part in PARTS:
            move_files(folder / _ENTERING / part, path / part)
        _delete_drafts(path)
        shutil.rmtree(folder / _ENTERING)
    if (folder / _WAS_PUT_BACK).exists() and (path / PUT_BACK).exists():
        write_file(path / PUT_BACK / _WAS_PUT_BACK, b"")
        move(path / PUT_BACK, _free_name(path))
    crashes.forget(path)
    aside = _free_name(path)
    log.error(
        "%s. It is set aside in %s, with its log, and the node is being refilled from the other "
        "copies, which may need that space. Delete the folder as soon as every partition has a "
        "whole copy elsewhere: `shardkv status` says when",
        _cause_in(folder),
        aside,
    )
    move(folder, aside)


def folders_set_aside(path: Path) -> tuple[SetAside, ...]:
    found = []
    for folder in _within(path.absolute(), f"{ASIDE_PREFIX}*"):
        with suppress(OSError):  # It is being deleted.
            holders = [folder, *(folder / p for p in PARTS if not (folder / p).is_symlink())]
            size_bytes = sum(file.stat().st_size for each in holders for file in files_in(each))
            has_file = (folder / "data/data.mdb").exists()
            may_put_back = has_file and not (folder / _WAS_PUT_BACK).exists()
            found.append(SetAside(str(folder), size_bytes, _cause_in(folder), may_put_back))
    return tuple(found)


def _cause_in(folder: Path) -> str:
    try:
        return (folder / _CAUSE).read_text(errors="replace").strip()
    except OSError:  # As in a folder within `data/` or `log/`.
        return "it holds files that were replaced"


def _free_name(path: Path) -> Path:
    names = (path / f"{ASIDE_PREFIX}{number}" for number in count(1))
    return next(name for name in names if not name.exists())

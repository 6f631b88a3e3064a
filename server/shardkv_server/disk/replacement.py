"""Setting a data file that is beyond use aside, with its log, and starting afresh in their place.

The node keeps its storage id, so its placement stands and it is refilled with no plan. The fresh
data file passes for an old directory, whose copies count for nothing until they are made again.

`prepare` makes the fresh pair in a folder, and one rename of that folder decides the matter. From
then on `complete`, which every start runs, carries on from wherever a crash left it.
"""

import logging
import shutil
from itertools import count
from pathlib import Path

from shardkv_proto.datadir import sync_directory, write_file
from shardkv_proto.errors import Error
from shardkv_server.core.storage import keyspace
from shardkv_server.disk import crashes
from shardkv_server.disk.identity import Identity, create

ASIDE_PREFIX = "damaged-"
ASIDE_MAX = 20  # A disk that spoils every file must not be filled with them.
PARTS = ("data", "log")
_DRAFT, _DECIDED, _FRESH, _CAUSE = "replacing.new", "replacing", "fresh", "cause.txt"
_OLD_DIRECTORY = (keyspace.GENERATION, (-1).to_bytes(8, signed=True))

log = logging.getLogger(__name__)


def prepare(path: Path, identity: Identity, cause: str) -> None:
    """The data file and the log may still be open."""
    if len(list(path.glob(f"{ASIDE_PREFIX}*"))) >= ASIDE_MAX:
        raise Error(
            f"the data file in {path} is beyond use ({cause}), like {ASIDE_MAX} before it; "
            f"replace the disk, or move the folders {ASIDE_PREFIX}* away to let the node try again"
        )
    draft = path / _DRAFT
    if draft.exists():
        shutil.rmtree(draft)
    draft.mkdir(mode=0o700)
    (draft / _FRESH).mkdir(mode=0o700)
    create(draft / _FRESH, identity, [_OLD_DIRECTORY])
    write_file(draft / _CAUSE, f"{cause}\n".encode())
    _move(draft, path / _DECIDED)


def complete(path: Path) -> None:
    folder = path / _DECIDED
    if not folder.exists():
        return
    for part in PARTS:
        if (folder / _FRESH / part).exists():
            if (path / part).exists():
                _move(path / part, folder / part)
            _move(folder / _FRESH / part, path / part)
    if (folder / _FRESH).exists():
        (folder / _FRESH).rmdir()
    crashes.forget(path)
    names = (path / f"{ASIDE_PREFIX}{number}" for number in count(1))
    aside = next(name for name in names if not name.exists())
    log.error(
        "the data file is beyond use: %s. It is set aside in %s, with its log, and the node is "
        "being refilled from the other copies. Delete that folder once `shardkv status` is healthy",
        (folder / _CAUSE).read_text(errors="replace").strip(),
        aside,
    )
    _move(folder, aside)


def _move(source: Path, target: Path) -> None:
    source.rename(target)
    for folder in dict.fromkeys([target.parent, source.parent]):
        sync_directory(folder)

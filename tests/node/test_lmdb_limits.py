"""A node's data file and a lone router's, when LMDB panics or address space is short."""

import asyncio
import fcntl
import os
import resource
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import lmdb
import psutil
import pytest

from shardkv_proto.errors import Error
from shardkv_proto.files import lmdbfile
from shardkv_router.metadata.local import LocalStore
from shardkv_router.metadata.store import Snapshot, StoreLost
from shardkv_server.core.storage.store import Span
from shardkv_server.disk.directory import open_directory

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the limit is ignored")


def break_meta_writes(path):
    """LMDB writes its meta page through a descriptor of its own. Make that one read-only."""
    (descriptor,) = (
        each.fd
        for each in psutil.Process().open_files()
        if path.samefile(each.path) and fcntl.fcntl(each.fd, fcntl.F_GETFL) & os.O_DSYNC
    )
    with path.open("rb") as file:
        os.dup2(file.fileno(), descriptor)


async def test_a_node_outlives_a_failed_write_of_the_meta_page(tmp_path):
    file, away = tmp_path / "data/data.mdb", tmp_path / "away"
    with open_directory(tmp_path, "node1") as directory:
        data = directory.data
        await data.commit([(b"row", b"old")])
        break_meta_writes(file)
        with pytest.raises(lmdb.Error):
            await data.commit([(b"row", b"new")])
        file.rename(away)  # For a while, it cannot be opened again either.
        with pytest.raises(FileNotFoundError):
            await data.commit([(b"row", b"new")])
        assert data.page(Span(b"r", b"s")).items == [(b"row", b"old")]
        assert data.sizes()[0] > 0
        away.rename(file)
        await data.commit([(b"row", b"new")])
        assert data.get(b"row") == b"new"
    with open_directory(tmp_path, "node1") as directory:
        assert directory.data.get(b"row") == b"new"


def test_a_lone_router_outlives_a_failed_write_of_the_meta_page(tmp_path):
    with closing(LocalStore(tmp_path)) as store:
        term = store.elect(None).term
        first = store.write(term, Snapshot(), {"a": b"old"})
        break_meta_writes(tmp_path / "metadata.mdb")
        with pytest.raises(StoreLost):
            store.write(term, first, {"a": b"new"})
        with pytest.raises(StoreLost):
            store.read(Snapshot())
        assert store.read(Snapshot()) == first
        assert store.write(term, first, {"a": b"new"}) == store.read(Snapshot())


def test_a_lone_routers_file_that_is_cut_short_is_refused(tmp_path):
    with closing(LocalStore(tmp_path)) as store:
        store.write(store.elect(None).term, Snapshot(), {"a": bytes(1_000_000)})
    os.truncate(tmp_path / "metadata.mdb", 500_000)
    with pytest.raises(Error, match=r"cut short.*recover metadata"):
        LocalStore(tmp_path)


def limit_to(more_bytes):
    used_bytes = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + more_bytes, resource.RLIM_INFINITY))


async def grow_under_a_limit(path):
    lmdbfile.MAP_STEP_BYTES, room_bytes, value = 1 << 20, 20 << 20, bytes(3 << 20)
    limit_to(lmdbfile.HEAP_BYTES // 2)
    with pytest.raises(Error, match="ulimit -v"), open_directory(path / "node", "node1"):
        pass

    limit_to(2 << 30)
    with closing(LocalStore(path / "router")) as store:
        term = store.elect(None).term
        with pytest.raises(StoreLost):
            store.write(term, Snapshot(), {"a": bytes(1_500_000)})
        assert store.write(term, Snapshot(), {"a": bytes(1_500_000)}).revision == 1
    with open_directory(path / "node", "node1") as directory:
        await directory.data.commit([(b"r00", value)])
        limit_to(lmdbfile.HEAP_BYTES + room_bytes)
        with pytest.raises(OSError, match="ulimit -v"):
            for number in range(1, 20):
                await directory.data.commit([(b"r%02d" % number, value)])
        assert number > 2
        assert directory.data.get(b"r%02d" % (number - 1)) == value
        limit_to(2 << 30)
        await directory.data.commit([(b"r%02d" % number, value)])


@linux_only
def test_a_file_grows_as_far_as_the_address_space_allows(tmp_path):
    subprocess.run([sys.executable, "-m", __name__, tmp_path], check=True)


if __name__ == "__main__":
    asyncio.run(grow_under_a_limit(Path(sys.argv[1])))

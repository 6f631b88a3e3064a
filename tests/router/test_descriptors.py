"""A router with no file descriptors to spare, while ZooKeeper restarts."""

import resource

import psutil

from shardkv_deploy.testing import temporary_cluster
from tests.waiting import wait_until
from tests.zookeeper import ZooKeeper


def test_it_reconnects_once_it_has_some(tmp_path):
    with (
        ZooKeeper(tmp_path) as zookeeper,
        # Looking up a name takes a descriptor, and kazoo's thread ends if it gets none.
        temporary_cluster(1, zookeeper=zookeeper.hosts.replace("127.0.0.1", "localhost")) as own,
    ):
        router = psutil.Process(own.pid("router1"))
        usual, most = router.rlimit(resource.RLIMIT_NOFILE)
        threads = {thread.id for thread in router.threads()}
        router.rlimit(resource.RLIMIT_NOFILE, (3, most))
        zookeeper.kill(0)
        wait_until(lambda: threads - {thread.id for thread in router.threads()})
        zookeeper.start(0)
        router.rlimit(resource.RLIMIT_NOFILE, (usual, most))
        own.wait_healthy()
        with own.connect() as db:
            assert db.create_table("t", hash="id:int").put({"id": 1})

import re
import signal
import uuid

import pytest

# A shell ignores Ctrl-C in what it starts in the background, and the commands under test would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    from shardkv_deploy.zookeeper import ZooKeeper

    with ZooKeeper(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(zookeeper):
    """Three nodes and two routers, shared by all tests. One that breaks things makes its own."""
    from shardkv_deploy.testing import temporary_cluster

    with temporary_cluster(nodes=3, routers=2, zookeeper=f"{zookeeper.hosts}/shared") as shared:
        yield shared


@pytest.fixture
def db(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def name(request):
    """A table name that no other test has."""
    test = re.sub(r"\W", "_", request.node.name.removeprefix("test_"), flags=re.ASCII)
    return f"{test[:30]}_{uuid.uuid4().hex[:8]}"

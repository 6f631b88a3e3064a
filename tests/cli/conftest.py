import pytest

from tests.cli.running import Shell


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


@pytest.fixture
def kv(sh):
    """A shell whose table has the key `id`, and keeps its rows in order."""
    sh.run("table create T --range id:str")
    return sh

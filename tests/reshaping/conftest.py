import pytest

from shardkv_deploy.testing import temporary_cluster
from tests.cli.running import Shell


@pytest.fixture(scope="module")
def cluster():
    """Of its own, since nodes are killed here."""
    with temporary_cluster() as own:
        yield own


@pytest.fixture
def sh(cluster, db, name):
    yield Shell(name, SHARDKV_CLUSTER=cluster.address)
    for table in db.tables():
        db.drop_table(table.name)

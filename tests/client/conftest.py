import pytest

import shardkv
from tests.client.scripted import scripted_cluster


@pytest.fixture
def make_table(db, name):
    """Makes tables that are dropped after the test, so that the shared cluster stays small."""
    made = []

    def make(**options):
        made.append(db.create_table(f"{name}_{len(made)}", **options))
        return made[-1]

    yield make
    for table in made:
        db.drop_table(table.name)


@pytest.fixture
def users(make_table):
    return make_table(hash="id:int", partitions=6)


@pytest.fixture
async def aio_db(cluster):
    async with shardkv.aio.connect(cluster.address) as client:
        yield client


@pytest.fixture
async def scripted():
    async with scripted_cluster() as cluster:
        yield cluster

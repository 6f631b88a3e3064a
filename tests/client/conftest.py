from itertools import count

import pytest

import shardkv
from shardkv_net import link
from tests.client.scripted import scripted_cluster


@pytest.fixture
def make_table(db, name):
    numbers = count()
    return lambda **options: db.create_table(f"{name}_{next(numbers)}", **options)


@pytest.fixture
def users(make_table):
    return make_table(hash="id:int", partitions=6)


@pytest.fixture
async def aio_db(cluster):
    async with shardkv.aio.connect(cluster.address) as client:
        yield client


@pytest.fixture
async def scripted(monkeypatch):
    # A link that gave up on a slow start would have its requests sent again, in another order.
    monkeypatch.setattr(link, "FIRST_CONNECTION_SECONDS", 60)
    async with scripted_cluster() as cluster:
        yield cluster

from itertools import count

import pytest

from tests.cli.running import Shell


@pytest.fixture
def make_table(db, name):
    numbers = count()
    return lambda **options: db.create_table(f"{name}_{next(numbers)}", **options)


@pytest.fixture
def pair(make_table):
    """Rows 1 and 2, with the values 10 and 20, in two partitions."""
    table = make_table(range="id:int", split_at=[2])
    table.put_many([{"id": 1, "value": 10}, {"id": 2, "value": 20}])
    return table


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)

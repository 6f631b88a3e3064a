"""What a caller is told while one of a transaction's partitions does not serve."""

import pytest

from shardkv import Unavailable
from shardkv_deploy.testing import temporary_cluster
from tests.deadlines import giving_up
from tests.transactions.steps import begin, commit, values


def test_a_partition_that_is_down_is_named_and_nothing_is_written():
    with temporary_cluster(nodes=2) as cluster, cluster.connect(timeout=60) as db:
        table = db.create_table("t", range="id:int", split_at=[2], replicas=1)
        table.put_many([{"id": 1, "value": 10}, {"id": 2, "value": 20}])
        lost = table.locate(2)
        assert lost.primary != table.locate(1).primary
        reader, writer = begin(db, 2)
        reader.get(table, 2)
        reader.delete(table, 1)
        writer.delete(table, 1)
        writer.delete(table, 2)
        cluster.kill(lost.primary)
        for tx in (reader, writer):
            named = f"partition {lost.id} "
            with giving_up(named), pytest.raises(Unavailable, match=named):
                commit(tx)
        cluster.start(lost.primary)
        assert values(table.scan()) == {1: 10, 2: 20}

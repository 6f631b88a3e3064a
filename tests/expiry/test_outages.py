"""Real nodes that are killed."""

import pytest

from shardkv import PartialWrite
from shardkv_deploy.testing import temporary_cluster
from tests.deadlines import giving_up
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def cluster():
    with temporary_cluster() as own:
        yield own


def test_deletions_outlast_the_loss_of_a_node(cluster, db):
    copied = db.create_table("copied", range="id:int")
    single = db.create_table("single", range="id:int", replicas=1, split_at=[10, 20])
    victim = copied.partitions()[0].primary
    (lost,) = [partition for partition in single.partitions() if partition.primary == victim]
    single.put_many({"id": id} for id in range(30))
    single.put({"id": single.schema.decode(lost.start)[0] if lost.start else 0}, ttl="1s")
    copied.put_many(({"id": id} for id in range(50)), ttl="1s")
    copied.put_many({"id": id} for id in range(50, 100))

    cluster.kill(victim)
    assert copied.delete_range(gte=60) == 40
    with giving_up(refusals=10), pytest.raises(PartialWrite) as stopped:
        single.delete_range(everything=True)
    wait_until(lambda: copied.partitions()[0].rows == 10)

    cluster.start(victim)
    cluster.wait_healthy()
    left = 29 - stopped.value.applied
    wait_until(lambda: sum(partition.rows or 0 for partition in single.partitions()) == left)
    assert single.delete_range(everything=True) == left
    assert [row["id"] for row in copied.scan()] == list(range(50, 60))

"""Real processes that die under a client."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import shardkv
from shardkv_deploy.testing import temporary_cluster


@pytest.fixture(scope="module")
def own():
    with temporary_cluster() as cluster:
        yield cluster


def test_clients_go_on_without_routers(own):
    with own.connect(timeout=60) as db:
        table = db.create_table("routerless", hash="id:int", partitions=6)
        table.put_many({"id": key} for key in range(20))
        own.wait_healthy()
        own.kill("router1")
        table.put_many({"id": key} for key in range(20, 40))
        for route in ("direct", "any"):
            with shardkv.connect(own.address_of("node2"), route=route) as newcomer:
                assert newcomer.table("routerless").count() == 40
                with pytest.raises(shardkv.NotFound):
                    newcomer.table("other")
        own.start("router1")
        assert db.create_table("other", hash="id:int").get(1) is None


def test_a_client_rides_out_a_restart_of_everything(own):
    with own.connect(timeout=120) as db, ThreadPoolExecutor() as pool:
        table = db.create_table("restarted", hash="id:int")
        table.put({"id": 1, "n": 1})
        own.kill(*own.names())
        update, status = pool.submit(table.update, 1, add={"n": 1}), pool.submit(db.status)
        own.start(*own.names())
        assert update.result() == table.get(1) == {"id": 1, "n": 2}
        assert len(status.result().nodes) == 3

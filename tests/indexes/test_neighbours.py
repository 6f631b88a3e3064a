"""A stalled partition holds up none of the callers who share a request with its own."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest

from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Status
from shardkv_server.core.features.expiry.reaper import Reaper
from shardkv_server.core.node import Node
from shardkv_server.core.partition.outbox import queue
from shardkv_server.core.partition.outbox.messages import Batch
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.replication.lease import LEASE_S
from tests.indexes.rig import Rig

SOON_S = 0.1  # Simulated.


@pytest.fixture
def rig():
    return Rig(Schema.parse(hash="id:int"), partitions=12)


def position(rig, key):
    return rig.table.schema.position([key])


def neighbours(rig):
    """Two keys in different partitions of one primary."""
    homes = {key: rig.partition_at(position(rig, key)) for key in range(100)}
    home = homes[0]
    return 0, next(k for k, p in homes.items() if p.primary == home.primary and p.id != home.id)


def losing(is_lost):
    receive = Node.receive

    def deafly(node, sender, messages):
        receive(node, sender, [message for message in messages if not is_lost(message)])

    return patch.object(Node, "receive", deafly)


def followers_frozen(rig, key):
    stalled = rig.partition_at(position(rig, key)).id
    return losing(lambda message: message.partition == stalled)


def statuses_soon(rig, attempt):
    began, answer = rig.world.now, attempt()
    assert rig.world.now - began < SOON_S
    return answer.statuses


def test_a_write_does_not_wait_for_anothers_followers(rig):
    stalled, healthy = neighbours(rig)
    writes = rig.puts([{"id": stalled}, {"id": healthy}])
    with followers_frozen(rig, stalled):
        statuses = statuses_soon(rig, lambda: rig.send(writes, shared=True))
    assert statuses == [Status.IN_DOUBT, Status.OK]
    assert rig.send(writes, shared=True).statuses == [Status.OK, Status.OK]


def test_the_slowest_get_as_long_again_as_the_first_took():
    runtime, answered_at = SimpleNamespace(ticks=40), []
    stragglers = Stragglers(runtime)
    stragglers.wait(lambda: answered_at.append(runtime.ticks), arrived_tick=10)
    while runtime.ticks < 100:
        runtime.ticks += 1
        stragglers.tick()
    assert answered_at == [70]


def test_a_write_does_not_wait_for_the_index_of_another_in_its_partition(monkeypatch):
    rig = Rig(Schema.parse(range="id:int"))
    for name in ("down", "up"):
        rig.index(name, f"{name}:int", scope="global")
    down = rig.table.indexes[0].id
    writes = rig.puts([{"id": 0, "down": 1}, {"id": 1, "up": 1}, {"id": 2}])
    with losing(lambda message: type(message) is Batch and message.items[0].layout == down):
        for ending in (Status.IN_DOUBT, Status.RETRY):  # Then its row's outbox is full.
            statuses = statuses_soon(rig, lambda: rig.send(writes, shared=True))
            assert statuses == [ending, Status.OK, Status.OK]
            monkeypatch.setattr(queue, "ROW_OUTBOX_MAX", 1)


def test_a_get_does_not_wait_for_anothers_lease(rig):
    keys = neighbours(rig)
    positions = [position(rig, key) for key in keys]
    with followers_frozen(rig, keys[0]):
        rig.world.run_until(rig.world.now + LEASE_S)
        assert statuses_soon(rig, lambda: rig.get(positions)) == [Status.RETRY, Status.OK]


def test_a_get_does_not_wait_for_anothers_row_to_expire(rig, monkeypatch):
    monkeypatch.setattr(Reaper, "tick", lambda reaper: None)
    keys = neighbours(rig)
    positions = [position(rig, key) for key in keys]
    rig.write(rig.puts([{"id": keys[0]}], ttl_ms=1))
    with followers_frozen(rig, keys[0]):
        assert statuses_soon(rig, lambda: rig.get(positions)) == [Status.RETRY, Status.OK]

"""Builds, copies to a shadow table and reaping go on, however full writers keep the outbox."""

import pytest

from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Write
from shardkv_server.core.partition import backfill
from shardkv_server.core.partition.outbox import queue, sender
from tests.simulation.operations import ask, token
from tests.simulation.simulation import Simulation

OUTBOX_MAX = 40
BUSY_KEYS = range(10)  # These and the next lie in the first partition.
QUIET_KEYS = range(10, 30)


class UnderWrites:
    """Writers outrun an asynchronous index until `job` has ended, which it must while they do."""

    def __init__(self, cluster, job):
        self._cluster, self._job = cluster, job
        self._is_writing = self._ended_in_time = False

    def activities(self):
        return [self._lead, self._write, self._write, self._write]

    def _lead(self, client):
        yield from put(self._cluster, client, QUIET_KEYS)
        yield from build(self._cluster, client, "busy", "tag:int")
        self._is_writing = True
        while primary(self._cluster).leader.outbox.size < OUTBOX_MAX:
            yield 0.01
        yield from self._job(self._cluster, client)
        self._is_writing, self._ended_in_time = False, self._cluster.is_working

    def _write(self, client):
        while self._cluster.is_working:
            if self._is_writing:
                yield from put(self._cluster, client, BUSY_KEYS)
            yield 0.01

    def final_activity(self, client):
        yield 0

    def check(self):
        assert self._ended_in_time, "the job waited for the writes to stop"


def primary(cluster):
    partition = cluster.metadata.map.partitions_of(cluster.table)[0]
    return cluster.by_id[partition.primary].core.partitions[partition.id]


def put(cluster, client, keys, ttl_ms=0):
    writes = []
    for key in keys:
        row = {"key": key, "tag": cluster.world.random.getrandbits(30), "other": key}
        position, body = encode_row(cluster.table.schema, row)
        writes.append(Write(key, position, Kind.PUT, body, ttl_ms=ttl_ms))
    client.timeout_s = 10
    yield from client.write(cluster.table, writes)


def build(cluster, client, name="new", on="other:int"):
    columns = parse_index_columns(on)
    index = Index(
        name=name, columns=columns, token=token(cluster), scope="global", asynchronous=True
    )
    yield from ask(cluster, admin.CreateIndex(cluster.table.id, index))
    while not any(each.name == name and each.state == "ready" for each in cluster.table.indexes):
        yield 0.05


def rekey(cluster, client):
    old = cluster.table.layout
    order = admin.RekeyTable(token=token(cluster), table="t", schema=Schema.parse(hash="key:int"))
    plan = yield from ask(cluster, order)
    yield from ask(cluster, admin.SteerPlan(plan.id, "approve", "the test"))
    while cluster.table.layout == old:
        yield 0.05


def reap(cluster, client):
    yield from put(cluster, client, QUIET_KEYS, ttl_ms=100)
    while primary(cluster).copy.size.count > len(BUSY_KEYS):
        yield 0.05


def no_fault(cluster):
    yield 0


@pytest.mark.parametrize("job", [build, rekey, reap])
@pytest.mark.parametrize("limit", ["PARTITION_OUTBOX_MAX", "NODE_OUTBOX_MAX"])
def test_steady_writes_starve_no_job(job, limit, monkeypatch):
    monkeypatch.setattr(queue, limit, OUTBOX_MAX)
    monkeypatch.setattr(queue, "_SMALL_OUTBOX", OUTBOX_MAX)
    monkeypatch.setattr(sender, "BATCH_ITEMS_MAX", 5)
    monkeypatch.setattr(backfill, "STEP_ROWS", 5)
    Simulation(1, [no_fault], [lambda cluster: UnderWrites(cluster, job)]).run()

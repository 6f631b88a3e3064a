"""The outcomes that a node keeps for retries must not fill its disk."""

import pytest

from shardkv_proto.limits import OUTCOME_RETENTION_MS
from shardkv_proto.operations import Outcome, Status, request_id
from shardkv_server.core.partition import idempotency
from shardkv_server.core.partition.idempotency import RETENTION_MS_MIN, Group, IdempotencyRecords
from shardkv_server.core.storage.store import Store
from tests.simulation.disks import MemoryDisk

START_MS = 1_000_000


def update_each_second(kept, seconds, row_bytes):
    """Returns the request ids."""
    group = Group(b"a", b"a", {0: Outcome(Status.OK, 1, bytes(row_bytes))}).encode()
    ids = [request_id(START_MS + second * 1000, bytes(8)) for second in range(seconds)]
    for id in ids:
        kept.add(id, group)
    return ids


@pytest.mark.parametrize(
    ("row_bytes", "seconds_kept"),
    [(10, OUTCOME_RETENTION_MS // 1000), (1950, 50), (50_000, RETENTION_MS_MIN // 1000)],
)
def test_large_outcomes_go_early_and_the_floor_covers_them(monkeypatch, row_bytes, seconds_kept):
    monkeypatch.setattr(idempotency, "RECORDS_BYTES_MAX", 100_000)
    kept = IdempotencyRecords(Store(MemoryDisk()))
    ids = update_each_second(kept, 200, row_bytes)
    while kept.forget_old(START_MS + 200_000):
        pass
    assert [id for id in ids if kept.outcomes(id)] == ids[-seconds_kept:]
    assert ids[-seconds_kept - 1] < request_id(kept.horizon_ms, b"") <= ids[-seconds_kept]


def test_one_step_forgets_many_of_the_largest_outcomes():
    kept = IdempotencyRecords(Store(MemoryDisk()))
    ids = update_each_second(kept, 12, 1 << 20)
    assert not kept.forget_old(START_MS + 2 * OUTCOME_RETENTION_MS)
    assert not any(map(kept.outcomes, ids))


def test_a_follower_that_does_not_know_the_time_still_forgets():
    kept = IdempotencyRecords(Store(MemoryDisk()))
    ids = update_each_second(kept, 600, 10)
    assert not kept.forget_old(0)
    assert [id for id in ids if kept.outcomes(id)] == ids[-2 * OUTCOME_RETENTION_MS // 1000 - 1 :]

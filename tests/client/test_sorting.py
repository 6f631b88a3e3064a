"""The sort behind `load` and `import`, with runs small enough to need every kind of merge."""

from itertools import pairwise
from random import Random

import pytest

from shardkv.internal.loading import sorting
from shardkv.internal.loading.staging import RepeatedKey, open_stage
from shardkv.internal.tables import create_command
from shardkv_proto.encoding.rows import decode_fields
from shardkv_proto.errors import Error

HASHED = create_command("t", {"hash": "id:int"}).schema


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(sorting, "RUN_BYTES", 10_000)
    monkeypatch.setattr(sorting, "BLOCK_BYTES", 1_000)
    monkeypatch.setattr(sorting, "MERGE_BYTES", 8_000)


@pytest.mark.parametrize("count", [0, 1, 40, 3_000])
def test_records_come_out_in_order_as_often_as_they_are_read(count):
    random = Random(count)
    records = [(random.randbytes(2), n, bytes(random.randrange(900))) for n in range(count)]
    with sorting.open_sorter() as sorter:
        for record in records:
            sorter.add(record)
        merged_blocks = len(list(sorter.finish()))
        assert list(sorter) == list(sorter) == sorted(records)
    assert bool(merged_blocks) == (count == 3_000)


def staged(stage, ids):
    for number, id in enumerate(ids, 1):
        stage.add(f"row {number}", {"id": id, "number": number})
    list(stage.finish())
    return list(stage)


def test_hashed_rows_leave_as_four_ascending_streams_in_turn():
    with open_stage(HASHED) as stage:
        positions = [row.position for row in staged(stage, range(2_000))]
    assert len(set(positions)) == stage.count == 2_000
    for stream in range(4):
        assert all(a < b for a, b in pairwise(p for p in positions if p[0] // 64 == stream))
    assert len({position[0] // 64 for position in positions[:50]}) == 4


def test_the_earliest_repeat_is_named_however_far_apart_the_rows_are():
    with open_stage(HASHED) as stage, pytest.raises(RepeatedKey, match=r"\(7\).*row 8 ") as caught:
        staged(stage, [*range(1_000), 7, *range(1_000)])
    assert caught.value.place == "row 1001"


def test_the_last_row_of_a_key_wins_however_far_apart_they_are():
    with open_stage(HASHED, keep_last=True) as stage:
        rows = [decode_fields(row.body) for row in staged(stage, [*range(500)] * 3)]
    assert {row["id"]: row["number"] for row in rows} == {n: 1_001 + n for n in range(500)}
    assert (len(rows), stage.count, stage.replaced) == (500, 500, 1_000)


def test_a_full_temporary_directory_is_named():
    with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
        sorter = sorting.Sorter(full)
        with pytest.raises(Error, match="temporary directory: No space left"):
            sorter.add((b"", bytes(10_000)))

import gzip
import io
import sys
from datetime import UTC, datetime
from uuid import UUID

import pytest
from arro3.core import Array, DataType, Field, Table, list_array, struct_array
from arro3.io import write_parquet

from shardkv_proto.errors import InvalidRequest


def ints(*values):
    return Array(list(values), DataType.int64())


def parquet(**columns):
    file = io.BytesIO()
    write_parquet(Table.from_pydict(columns), file, compression="zstd(1)")
    return file.getvalue()


def test_arrow_types_become_ours(read):
    def decimal(text):
        return Array([text], DataType.string()).cast(DataType.decimal128(30, 2))

    content = parquet(
        ID=ints(2**63 - 1),
        text=Array(["Zoë"], DataType.string()),
        none=Array([None], DataType.float64()),
        raw=Array([b"\xff"], DataType.binary()),
        naive=ints(1_000_001).cast(DataType.timestamp("us")),
        zoned=ints(1).cast(DataType.timestamp("s", tz="+02:00")),
        day=Array([1], DataType.int32()).cast(DataType.date32()),
        price=decimal("1.10"),
        huge=decimal("12345678901234567890.12"),
        list=list_array(Array([0, 2], DataType.int32()), ints(1, 2)),
        struct=struct_array([ints(1)], fields=[Field("a", DataType.int64())]),
    )
    row = {
        "id": 2**63 - 1,
        "text": "Zoë",
        "none": None,
        "raw": b"\xff",
        "naive": datetime(1970, 1, 1, 0, 0, 1, 1, tzinfo=UTC),
        "zoned": datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC),
        "day": datetime(1970, 1, 2, tzinfo=UTC),
        "price": 1.1,
        "huge": "12345678901234567890.12",
        "list": [1, 2],
        "struct": {"a": 1},
    }
    assert read(content) == read(gzip.compress(content)) == [row]


def test_a_uuid_key_takes_sixteen_bytes(read):
    content = parquet(id=Array([UUID(int=5).bytes], DataType.binary()))
    assert read(content, key="id:uuid") == [{"id": UUID(int=5)}]


def test_rows_keep_their_order_and_number_across_batches(read):
    assert read(parquet(id=ints(*range(1000, 0, -1)))) == [{"id": n} for n in range(1000, 0, -1)]
    with pytest.raises(InvalidRequest, match=r"row 1001: the key \(7\) is on row 8 too"):
        read(parquet(id=ints(*range(1000), 7)))


def test_a_damaged_file_is_refused(read, capfd):
    content = parquet(id=ints(1, 2))
    with pytest.raises(InvalidRequest, match="cut short"):
        read(content[:-20])
    for damaged in (content[:5] + b"\xff" * 30 + content[35:], content[:-40] + content[-8:]):
        with pytest.raises(InvalidRequest, match="cannot read rows as Parquet"):
            read(damaged)
    assert capfd.readouterr().err == ""


def test_without_the_extra_the_message_says_what_to_install(read, monkeypatch):
    content = parquet(id=ints(1))
    monkeypatch.setitem(sys.modules, "arro3.io", None)
    with pytest.raises(InvalidRequest, match=r"shardkv\[parquet\]"):
        read(content)

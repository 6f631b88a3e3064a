"""numpy's and pandas' scalars, wherever a value is taken."""

from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from shardkv_proto.encoding.expiry import expiry_of_write
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import decode_value, encode_value
from shardkv_proto.errors import InvalidRequest

NEW_YEAR = datetime(2030, 1, 1, tzinfo=UTC)


def read_back(value):
    return decode_value(encode_value(value, "v"))


def test_a_masked_value_is_null():
    assert read_back(np.ma.array([1, 2], mask=[False, True])) == [1, None]


@pytest.mark.parametrize("unit", ["Y", "M", "D", "h", "s", "us", "ns"])
def test_a_time_in_any_unit(unit):
    assert read_back(np.datetime64("2030", unit)) == NEW_YEAR
    assert read_back(np.datetime64("NaT", unit)) is None


@pytest.mark.parametrize("unit", ["D", "h", "s", "ms"])
def test_a_time_out_of_range_does_not_wrap_around(unit):
    with pytest.raises(InvalidRequest, match="holds a datetime64"):
        read_back(np.datetime64(2**62, unit))


@pytest.mark.parametrize(
    ("kind", "given", "plain"),
    [
        ("int", np.int64(5), 5),
        ("float", np.float32(0.5), 0.5),
        ("decimal", np.int8(5), 5),
        ("bool", np.True_, True),
        ("timestamp", np.datetime64("2030"), NEW_YEAR),
    ],
)
def test_a_query_takes_them_but_no_missing_value(kind, given, plain):
    index = Index(name="i", columns=parse_index_columns(f"v:{kind}"), scope="local")
    assert index.prefix([given]) == index.prefix([plain])
    for missing in pd.NA, pd.NaT, np.datetime64("NaT", "s"):
        with pytest.raises(InvalidRequest, match="index 'i'"):
            index.prefix([missing])


def test_a_ttl_takes_them_but_no_missing_value():
    for seconds in np.int64(90), np.float32(90), Decimal(90), pd.Timedelta(seconds=90):
        assert expiry_of_write(seconds) == (90_000, 0)
    assert expiry_of_write(np.datetime64("2030")) == expiry_of_write(NEW_YEAR)
    for missing in pd.NA, pd.NaT, np.datetime64("NaT", "s"), np.float32("nan"):
        with pytest.raises(InvalidRequest):
            expiry_of_write(missing)

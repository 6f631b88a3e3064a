import math
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal, localcontext
from enum import IntEnum, StrEnum
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
from hypothesis import given

from shardkv_proto.encoding.expiry import EXPIRY_MS_MAX
from shardkv_proto.encoding.rows import (
    decode_fields,
    encode_fields,
    encode_row,
    fields_of,
    has_sound_header,
    highest_version,
    stored_row,
    version_of,
)
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from tests.proto.strategies import damaged, nest, rows, sets

Colour = StrEnum("Colour", ["red"])
Level = IntEnum("Level", ["low"])


class Moment(datetime):
    pass


def types_in(value):
    if isinstance(value, dict):
        return {name: types_in(item) for name, item in value.items()}
    return list(map(types_in, value)) if isinstance(value, list) else type(value)


def read_back(value):
    return decode_fields(encode_fields({"v": value}))["v"]


@given(rows)
def test_rows_come_back_with_their_values_types_and_order(row):
    found = decode_fields(encode_fields(row))
    assert list(found.items()) == list(row.items())
    assert types_in(found) == types_in(row)


@pytest.mark.parametrize(
    "value",
    [
        2**63 - 1,
        -(2**63),
        math.nan,
        -0.0,
        -math.inf,
        Decimal("19.90"),
        Decimal("-0.00"),
        Decimal("9" * 38 + "E+962"),
        Decimal("1." + "1" * 37 + "E-999"),
        set(),
        datetime.min.replace(tzinfo=UTC),
        datetime.max.replace(tzinfo=UTC),
    ],
)
def test_extreme_values_come_back_exactly(value):
    assert repr(read_back(value)) == repr(value)


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ((1, (2,)), [1, [2]]),
        (bytearray(b"a"), b"a"),
        (memoryview(b"a"), b"a"),
        (Colour.red, "red"),
        (Level.low, 1),
        (frozenset({Level.low}), {1}),
        (Decimal("1" + "0" * 40), Decimal("1." + "0" * 37 + "E+40")),
        (np.int8(-3), -3),
        (np.bool_(True), True),
        (np.float32(0.5), 0.5),
        (np.float64(0.1), 0.1),
        (np.str_("a"), "a"),
        (np.array([[1, 2]]), [[1, 2]]),
        ({np.int64(1)}, {1}),
        (np.datetime64("2024-01-01T00:00:00.000001000"), datetime(2024, 1, 1, 0, 0, 0, 1, UTC)),
        (np.datetime64("NaT", "ns"), None),
        (pd.NA, None),
        (pd.NaT, None),
        (pd.Timestamp("2024-01-01T01:00+01:00"), datetime(2024, 1, 1, tzinfo=UTC)),
        (MappingProxyType({Colour.red: 1}), {"red": 1}),
        (Moment(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, tzinfo=UTC)),
        (datetime.fromisoformat("2024-01-01T02:00+02:00"), datetime(2024, 1, 1, tzinfo=UTC)),
    ],
)
def test_near_relatives_are_stored_as_the_plain_type(value, stored):
    assert repr(read_back(value)) == repr(stored)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (2**63, "64 bits"),
        (-(2**63) - 1, "64 bits"),
        (Decimal("1" * 39), "up to 38 digits"),
        (Decimal("1E+1000"), "up to 38 digits"),
        (Decimal("1E-1000"), "up to 38 digits"),
        (Decimal("NaN"), "holds Decimal"),
        (Decimal("-Infinity"), "holds Decimal"),
        ({1, "a"}, "a set of int and str"),
        ({0.5, Decimal("0.1")}, "a set of Decimal and float"),
        ({True}, "a set of bool"),
        ({None}, "a set of NoneType"),
        ({(1, 2)}, "a set of list"),
        ({frozenset({1})}, "a set of set"),
        ({math.nan}, "no NaN"),
        (np.timedelta64(1, "ns"), "holds a timedelta64"),
        (np.uint64(2**63), "64 bits"),
        (np.datetime64("12000-01-01"), "holds a datetime64"),
        (pd.Timestamp("2024-01-01"), "no time zone"),
        (date(2024, 1, 1), "holds a date"),
        (timedelta(1), "holds a timedelta"),
        (datetime(2024, 1, 1), "no time zone"),
        (datetime.min.replace(tzinfo=timezone(timedelta(hours=1))), "out of range"),
        ({1: "a"}, "names must be strings"),
        ("\ud800", "surrogates"),
    ],
)
def test_what_would_not_come_back_is_refused_at_any_depth(value, reason):
    for holder in value, [value], {"in": [value]}:
        with pytest.raises(InvalidRequest, match=reason):
            encode_fields({"v": holder})


@given(sets)
def test_equal_sets_are_equal_bytes(elements):
    backwards = dict.fromkeys(sorted(elements, reverse=True)).keys()
    assert encode_fields({"v": backwards}) == encode_fields({"v": elements})


def test_the_decimal_context_of_the_caller_changes_nothing():
    schema, row = (
        Schema.parse(hash="k:decimal"),
        {"k": Decimal("-1.23456E+50"), "v": Decimal("1E-9")},
    )
    expected = encode_row(schema, row)
    with localcontext(prec=2, capitals=0, Emax=5, Emin=-5):
        assert encode_row(schema, row) == expected
        assert decode_fields(expected[1]) == row
        assert schema.decode(expected[0]) == (row["k"],)


@pytest.mark.parametrize("key", [100, np.int32(100), Decimal("1E+2"), Decimal("100.000")])
def test_a_decimal_key_has_one_spelling(key):
    schema = Schema.parse(hash="k:decimal")
    position, body = encode_row(schema, {"k": key})
    assert repr(decode_fields(body)["k"]) == repr(schema.decode(position)[0]) == "Decimal('100')"


def test_the_nesting_limit():
    assert read_back(nest(32)) == nest(32)
    cycle = []
    cycle.append(cycle)
    for value in nest(33), nest(5000), cycle:
        with pytest.raises(InvalidRequest, match="'v' is past the nesting limit of 32"):
            encode_fields({"v": value})


def test_the_row_limit():
    largest = bytes(2**20 - 8)
    assert len(encode_fields({"v": largest})) == 2**20
    with pytest.raises(InvalidRequest, match="1,048,577 bytes encoded; the row limit is 1 MiB"):
        encode_fields({"v": largest + b"a"})


MALFORMED = {
    "empty": "",
    "not a map": "90",
    "cut short": "81 a176",
    "bytes left over": "80 00",
    "a name that is a number": "81 01 01",
    "an inner name that is a number": "81 a176 81 01 01",
    "an inner name that is a map": "81 a176 81 80 01",
    "bad UTF-8": "81 a176 a1 ff",
    "an unused type": "81 a176 c1",
    "an unknown extension": "81 a176 d4 02 00",
    "a short uuid": "81 a176 d4 01 00",
    "a time past the year 9999": "81 a176 c70cff 00000000 7fffffffffffffff",
    "an int past 63 bits": "81 a176 cf 8000000000000000",
    "a list that claims billions of items": "81 a176 dd ffffffff",
    "endless nesting": "81 a176" + "91" * 100_000 + "00",
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_body_does_not_survive_being_encoded_again(fault):
    with pytest.raises(InvalidRequest):
        encode_fields(decode_fields(bytes.fromhex(MALFORMED[fault])))


@given(damaged(rows.map(encode_fields)))
def test_damaged_bytes_are_invalid_or_make_a_sound_row(body):
    sound = encode_fields({})
    with suppress(InvalidRequest):
        sound = encode_fields(decode_fields(body))
    assert encode_fields(decode_fields(sound)) == sound


def test_a_float_key_has_one_spelling():
    schema = Schema.parse(range="k:float")
    assert encode_row(schema, {"k": 1}) == encode_row(schema, {"k": 1.0})
    assert encode_row(schema, {"k": -0.0}) == encode_row(schema, {"k": 0.0})


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"v": 1}, "lacks key column 'k'"),
        ([1], "not list"),
        ({"k": 1, 2: 3}, "names must be strings"),
    ],
)
def test_a_row_is_a_mapping_with_its_key(row, reason):
    with pytest.raises(InvalidRequest, match=reason):
        encode_row(Schema.parse(hash="k:int"), row)


def test_a_stored_row_starts_with_its_version():
    stored = stored_row(258, encode_fields({"v": None}))
    assert stored == bytes.fromhex("93 cf0000000000000102 cf0000000000000000 81a176c0")
    assert (version_of(stored), fields_of(stored)) == (258, {"v": None})


def test_a_header_from_outside_is_sound_only_if_a_node_could_have_written_it():
    sound = stored_row(1, b"\x80")
    assert has_sound_header(sound)
    assert has_sound_header(stored_row(2**62 - 1, b"\x80", EXPIRY_MS_MAX, True, True))
    for version, expiry_ms in (0, 0), (2**62, 0), (1, EXPIRY_MS_MAX + 1):
        assert not has_sound_header(stored_row(version, b"\x80", expiry_ms))
    for mark in 0, 1, 10:
        assert not has_sound_header(sound[:mark] + b"\xce" + sound[mark + 1 :])


def test_the_highest_version_is_found_whatever_the_rows_expire_by():
    rows = [stored_row(5, b"\x80", 9, is_from_field=True), b"", stored_row(7, b"\x80")]
    assert (highest_version(rows), highest_version([b""]), highest_version([])) == (7, 0, 0)

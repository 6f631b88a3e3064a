from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkv_cli.terminal import printable
from shardkv_cli.units import Size, format_size
from shardkv_cli.values import as_text, as_type, dump_json, load_json, tagged
from shardkv_proto.encoding.rows import encode_fields
from shardkv_proto.errors import InvalidRequest

TAGS = "bytes $bytes float uuid timestamp decimal set $set oid date numberLong binary other"
names = st.sampled_from(["a", *(f"${tag}" for tag in TAGS.split())])
exponents = st.integers(-90, 0) | st.integers(38, 80)  # 1E+2 is written as 100.
decimals = st.builds(lambda n, e: Decimal(f"{n}e{e}"), st.integers(-(10**37), 10**37), exponents)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats()
    | st.text()
    | st.binary()
    | st.uuids()
    | decimals
    | st.datetimes(timezones=st.just(UTC)).map(lambda moment: moment.replace(fold=0)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2),
)


@given(values)
def test_every_value_survives_json(value):
    assert repr(load_json(dump_json(tagged(value)))) == repr(value)


@given(st.sets(decimals | st.integers(-9, 9)) | st.sets(st.text()) | st.sets(st.binary()))
def test_every_set_survives_json(value):
    read = load_json(dump_json(tagged(value)))
    assert type(read) is set
    assert repr(sorted(read)) == repr(sorted(value))


def test_decimals_and_sets_as_text():
    assert as_text(Decimal("19.90")) == "19.90"
    assert as_text({10, Decimal("9.50"), 2}) == '{"$set": [2, {"$decimal": "9.50"}, 10]}'
    assert repr([as_type("decimal", v) for v in ("1.50", 2, 0.1)]) == repr(
        [Decimal("1.50"), Decimal(2), Decimal("0.1")]
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("19.90", 19.9),
        ("0.0", 0.0),
        ("1E5", 1e5),
        ("5e-324", 5e-324),
        ("0.10000000000000001", 0.1),
        ("1.000000000000000056e-01", 0.1),
        ("-9223372036854775808", -(2**63)),
        ("9223372036854775808", Decimal(2**63)),
        ("9007199254740993.0", Decimal("9007199254740993.0")),
        ("12345678901234567.89", Decimal("12345678901234567.89")),
        ('{"$oid": "64b000000000000000000001"}', "64b000000000000000000001"),
        ('{"$date": "1980-01-02T01:00:00.5+0100"}', datetime(1980, 1, 2, 0, 0, 0, 500_000, UTC)),
        ('{"$date": {"$numberLong": "-86400000"}}', datetime(1969, 12, 31, tzinfo=UTC)),
        ('{"$numberInt": "7"}', 7),
        ('{"$numberDouble": "-Infinity"}', float("-inf")),
        ('{"$numberDecimal": "19.90"}', Decimal("19.90")),
        ('{"$binary": {"base64": "AP8=", "subType": "00"}}', b"\0\xff"),
        ('{"$binary": {"base64": "AAAAAAAAAAAAAAAAAAAAAQ==", "subType": "04"}}', UUID(int=1)),
        ('{"$timestamp": {"t": 5, "i": 1}}', {"$timestamp": {"t": 5, "i": 1}}),
        ('{"$minKey": 1}', {"$minKey": 1}),
    ],
)
def test_numbers_keep_their_digits_and_mongodb_tags_are_read(text, value):
    assert repr(load_json(text)) == repr(value)


def test_output_holds_nothing_that_a_terminal_obeys():
    text = "\x1b[2J\x9b\x7f\u202e\n größe"
    assert dump_json(text) == r'"\u001b[2J\u009b\u007f\u202e\n größe"'
    assert printable(text) == r"\x1b[2J\x9b\x7f\u202e\n größe"


@pytest.mark.parametrize(
    "text",
    [
        *('{"a": 1, "a": 2}', "[" * 9999, "{"),
        *("1e1000", "1e-1000", "1e" + "9" * 30, "9" * 9999, "0." + "123" * 13),
        *('{"$bytes": "xyz"}', '{"$uuid": 5}', '{"$decimal": 1.5}', '{"$decimal": "NaN"}'),
        *('{"$set": "ab"}', '{"$set": [[1]]}', '{"$set": [1, true]}', '{"$set": [1, "a"]}'),
        *('{"$date": 999999999999999999}', '{"$binary": {"base64": "?", "subType": "00"}}'),
    ],
    ids=lambda text: text[:20],
)
def test_json_that_would_be_misread_is_refused(text):
    with pytest.raises(InvalidRequest):
        encode_fields({"v": load_json(text)})


def test_sizes():
    sizes = [Size().convert(text, None, None) for text in ("512", "64MB", "1.5 kib")]
    assert sizes == [512, 64_000_000, 1536]
    assert list(map(format_size, sizes)) == ["512 B", "64.0 MB", "1.5 KB"]

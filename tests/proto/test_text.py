from datetime import UTC, datetime

import pytest

from shardkv_proto.encoding.text import parse_text
from shardkv_proto.errors import InvalidRequest

NEW_YEAR = datetime(2024, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("text", ["1701011200000", "1701011200", "2024-01-02-03", "2024010203"])
def test_digits_that_only_resemble_a_time_are_refused(text):
    with pytest.raises(InvalidRequest, match="not an ISO 8601 time"):
        parse_text("timestamp", text)


@pytest.mark.parametrize("text", ["2024-01-02T03:00Z", "2024-01-02 03:00", "20240102T0400+01"])
def test_the_spellings_of_one_time_agree(text):
    assert parse_text("timestamp", text) == datetime(2024, 1, 2, 3, tzinfo=UTC)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("str", " 007 ", " 007 "),
        ("int", " -007 ", -7),
        ("float", "1e3", 1000.0),
        ("bool", "False", False),
        ("timestamp", "2024-01-01 00:00", NEW_YEAR),
        ("timestamp", "2023-12-31T19:00:00-05:00", NEW_YEAR),
    ],
)
def test_text_is_read_as_a_known_type(kind, text, value):
    assert repr(parse_text(kind, text)) == repr(value)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("int", ""),
        ("int", "1.0"),
        ("int", "1_000"),
        ("float", "1_0.5"),
        ("bool", "yes"),
        ("bytes", "0"),
        ("timestamp", "2024-02-30"),
        ("timestamp", "0001-01-01T00:00+01:00"),
        ("uuid", "1234"),
        ("uuid", "0x112233445566778899aabbccddeeff"),
        ("uuid", "0_112233445566778899aabbccddeeff"),
    ],
)
def test_text_of_another_type_is_refused(kind, text):
    with pytest.raises(InvalidRequest, match="is not"):
        parse_text(kind, text)

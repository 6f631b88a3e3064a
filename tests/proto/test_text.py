from datetime import UTC, datetime

import pytest

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.text import parse_text


@pytest.mark.parametrize("text", ["1701011200000", "1701011200", "2024-01-02-03", "2024010203"])
def test_digits_that_only_resemble_a_time_are_refused(text):
    with pytest.raises(InvalidRequest, match="not an ISO 8601 time"):
        parse_text("timestamp", text)


@pytest.mark.parametrize("text", ["2024-01-02T03:00Z", "2024-01-02 03:00", "20240102T0400+01"])
def test_the_spellings_of_one_time_agree(text):
    assert parse_text("timestamp", text) == datetime(2024, 1, 2, 3, tzinfo=UTC)

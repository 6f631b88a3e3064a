from decimal import Decimal
from functools import reduce

import pytest

from shardkv_gateway.dynamodb import shapes
from shardkv_gateway.dynamodb.batches import BatchWriteItem
from shardkv_gateway.dynamodb.errors import ApiError
from shardkv_gateway.dynamodb.items import PutItem
from shardkv_gateway.dynamodb.tables.definitions import CreateTable
from shardkv_gateway.dynamodb.values import read_number, read_value, show_value
from shardkv_proto.encoding.rows import encode_fields
from shardkv_proto.encoding.sizes import GROWTH_MAX, item_size, value_size


def nested(levels):
    return reduce(lambda inner, _: {"L": [inner]}, range(levels - 1), {"S": "a"})


@pytest.mark.parametrize(
    ("text", "kind", "shown"),
    [
        ("007", int, "7"),
        ("-0.0e999", int, "0"),
        ("+1.50e2", int, "150"),
        (str(-(2**63)), int, str(-(2**63))),
        (str(2**63), Decimal, str(2**63)),
        (".50", Decimal, "0.5"),
        ("1.5" + "0" * 60, Decimal, "1.5"),
        ("9" * 38 + "e88", Decimal, "9" * 38 + "0" * 88),
        ("-1e-130", Decimal, "-0." + "0" * 129 + "1"),
    ],
)
def test_a_number_is_an_int_if_it_can_be_and_is_shown_in_full(text, kind, shown):
    assert type(number := read_number(text)) is kind
    assert show_value(number) == {"N": shown}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *(({"N": text}, "cannot be converted") for text in ["", " 1", "1_0", "NaN", "1e", "٣"]),
        ({"N": "1" * 39}, "more than 38 significant digits"),
        ({"N": "1e126"}, "Number overflow"),
        ({"N": "1e" + "9" * 30}, "Number overflow"),
        ({"N": "1e-131"}, "Number underflow"),
        ({"NS": ["1", "1.0"]}, "contains duplicates"),
        ({"BS": []}, "should not be empty"),
        ({"B": "a"}, "not valid Base64"),
        ({"S": 1}, "Unexpected JSON type"),
        ({"SS": [None]}, "must be JSON strings"),
        ({"S": "a", "N": "1"}, "more than one datatypes"),
        ({"S": None, "X": "a"}, "is empty"),
        ({"M": {"": {"S": "a"}}}, "Empty attribute name"),
        ({"M": {"ö" * 32_768: {"S": "a"}}}, "Attribute name is too large"),
        (nested(33), "Nesting Levels"),
    ],
)
def test_a_bad_value_is_refused(value, message):
    with pytest.raises(ApiError, match=message):
        read_value(value)


def test_null_members_are_absent_and_a_value_has_32_levels():
    assert read_value({"S": "a", "N": None}) == "a"
    assert show_value(read_value(nested(32))) == nested(32)


@pytest.mark.parametrize(
    ("value", "size"),
    [
        *[(0, 1), (7, 2), (100, 2), (101, 3), (-1, 3), (Decimal("0.5"), 2), (Decimal("1.5"), 3)],
        *[(Decimal("1E+100"), 2), (10**18, 2), (Decimal(1200), 2), (Decimal(120), 3), (120, 3)],
        *[("ö", 2), (b"abc", 3), (None, 1), ({"a", "bc"}, 3), ([], 3), ({"ab": [True]}, 11)],
        ([-1] * 100, 403),
    ],
)
def test_item_sizes(value, size):
    assert value_size(value) == size
    assert item_size({"v": value}) == size + 1 <= GROWTH_MAX * len(encode_fields({"v": value}))


@pytest.mark.parametrize(
    ("shape", "body", "kind", "message"),
    [
        (PutItem, b"{", "SerializationException", "truncated"),
        (
            PutItem,
            rb'{"Item":{"a":{"S":"\ud83d"}}}',
            "SerializationException",
            "unpaired surrogate",
        ),
        (PutItem, b"[]", "SerializationException", "object"),
        (PutItem, b'{"TableName":5,"Item":{}}', "SerializationException", "TableName"),
        (PutItem, b'{"TableName":"abc\\n","Item":{}}', "ValidationException", "regular expression"),
        (BatchWriteItem, b'{"RequestItems":{"a":[]}}', "ValidationException", "Map keys must"),
        (PutItem, b'{"TableName":"abc"}', "ValidationException", "Value null at 'item'"),
        (PutItem, b'{"Item":{"a":' + b"[" * 10**6, "ValidationException", "Nesting Levels"),
        (
            CreateTable,
            b'{"AttributeDefinitions":[null],"KeySchema":[]}',
            "ValidationException",
            "2 validation errors detected: Value null at 'attributeDefinitions.1.member' failed",
        ),
    ],
    ids=range(9),
)
def test_a_bad_request_is_refused_in_the_words_of_dynamodb(shape, body, kind, message):
    with pytest.raises(ApiError, match=message) as caught:
        shapes.decode(shape, body)
    assert caught.value.kind == kind

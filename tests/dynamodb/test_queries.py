from decimal import Decimal
from operator import itemgetter

import pytest

from tests.dynamodb.plain import Table, index, plain, refused
from tests.waiting import wait_until

# Every third lacks `l`, and every fifth `g`. The long values differ only past an entry's length.
ITEMS = [
    {"pk": f"p{n % 4}", "sk": Decimal(n - 30) / 4, "v": n, "w": "w"}
    | ({"l": "x" * 500 * (n % 2) + f"{n * 7 % 10}"} if n % 3 else {})
    | ({"g": n % 2} if n % 5 else {})
    for n in range(60)
]


@pytest.fixture
def table(dynamodb, name):
    made = Table.create(
        dynamodb,
        name,
        "sk",
        {"sk": "N", "g": "N", "l": "S"},
        LocalSecondaryIndexes=[index("local", "pk", "l", "KEYS_ONLY")],
        GlobalSecondaryIndexes=[
            index("global", "g", "l", "INCLUDE", "v"),
            index("unsorted", "g"),
            index("several", "g pk", "l sk"),
        ],
    )
    made.fill(ITEMS)
    return made


def having(*names, **values):
    return [e for e in ITEMS if e.keys() >= set(names) and e.items() >= values.items()]


def keys(items):
    return sorted(map(itemgetter("pk", "sk"), items))


def test_queries_page_in_order_in_both_directions(table):
    one = {"p": "p1"}
    for name, text, values, order, expected in [
        (None, "pk = :p", one, "sk", having(pk="p1")),
        (None, "pk = :p AND sk < :n", one | {"n": -5}, "sk", having(pk="p1")[:3]),
        (None, "pk = :p AND sk BETWEEN :n AND :m", one | {"n": 0, "m": 2}, "sk", ITEMS[33:38:4]),
        ("local", "pk = :p", one, "l", having("l", pk="p1")),
        ("global", "g = :g", {"g": 0}, "l", having("l", g=0)),
        ("global", "g = :g AND begins_with(l, :x)", {"g": 1, "x": "xx"}, "l", having("l", g=1)),
        ("global", "g = :g AND l = :x", {"g": 0, "x": "4"}, "l", having(g=0, l="4")),
        ("unsorted", "g = :g", {"g": 1}, "g", having(g=1)),
        ("several", "pk = :p AND g = :g", one | {"g": 1}, "l", having("l", g=1, pk="p1")),
    ]:
        request = {"KeyConditionExpression": text, "values": values, "Limit": 4}
        request |= {"IndexName": name} if name else {}
        forwards = table.read("query", **request)
        assert keys(forwards) == keys(expected) != [], text
        assert forwards == sorted(forwards, key=itemgetter(order))
        assert table.read("query", ScanIndexForward=False, **request) == forwards[::-1]


def test_segments_share_out_a_table_or_an_index(table):
    for source, expected in [
        ({}, ITEMS),
        ({"IndexName": "local"}, having("l")),
        ({"IndexName": "global"}, having("g", "l")),
    ]:
        parts = [
            table.read("scan", Segment=n, TotalSegments=5, Limit=9, **source) for n in range(5)
        ]
        assert keys(item for part in parts for item in part) == keys(expected)
        assert max(map(len, parts)) < len(expected)
        assert keys(table.read("scan", **source)) == keys(expected)
    start = table.scan(Limit=1)["LastEvaluatedKey"]
    with refused("with correct Segment"):
        table.scan(Segment=999_999, TotalSegments=10**6, ExclusiveStartKey=plain(start))


def test_what_a_read_returns_and_refuses(table):
    def names(**request):
        return {name for item in table.query(**request)["Items"] for name in item}

    by_key = {"KeyConditionExpression": "pk = :p", "values": {"p": "p1"}}
    local = by_key | {"IndexName": "local"}
    by_g = {"KeyConditionExpression": "g = :g", "values": {"g": 0}, "IndexName": "global"}
    assert names(**local) == {"pk", "sk", "l"}
    assert names(**local, FilterExpression="attribute_exists(w)") == {"pk", "sk", "l"}
    assert names(**local, Select="ALL_ATTRIBUTES") == {"pk", "sk", "l", "g", "v", "w"}
    assert names(**local, ProjectionExpression="w") == {"w"}
    assert names(**by_g) == {"pk", "sk", "l", "g", "v"}
    pages = table.pages("query", **by_key, FilterExpression="v < g", Limit=5, Select="COUNT")
    assert [(p["Count"], p["ScannedCount"], "Items" in p) for p in pages] == [
        *[(0, 5, False)] * 3,
        (0, 0, False),
    ]
    for request, message in [
        (by_g | {"Select": "ALL_ATTRIBUTES"}, "its projection type is not ALL"),
        (by_g | {"ProjectionExpression": "w"}, "does not project [w]"),
        (by_g | {"ConsistentRead": True}, "Consistent reads are not supported"),
        (by_g | {"IndexName": "several"}, "missed key schema element: pk"),
        (by_g | {"IndexName": "absent"}, "does not have the specified index: absent"),
        (by_g | {"values": {"g": "0"}}, "does not match schema type"),
        (by_g | {"ExclusiveStartKey": {"pk": "p0", "sk": 1}}, "starting key is invalid"),
        (by_key | {"ExclusiveStartKey": {"pk": "p0", "sk": 1}}, "outside query boundaries"),
        ({"KeyConditions": {}}, "Conditions can be of length 1 or 2 only"),
        ({}, "Either the KeyConditions or KeyConditionExpression"),
        (by_key | {"ExclusiveStartKey": {"": 1}}, "starting key is invalid: One or more"),
        (by_key | {"FilterExpression": "sk > v"}, "Primary key attribute: sk"),
        (by_key | {"KeyConditionExpression": "pk > :p"}, "Query key condition not supported"),
        (by_key | {"KeyConditionExpression": "pk = :p AND w = :p"}, "schema element: sk"),
    ]:
        with refused(message):
            table.query(**request)


def test_the_indexes_of_the_python_client_are_served(dynamodb, db, name):
    native, table = db.create_table(name, hash="pk:str"), Table(dynamodb, name)
    native.put_many(ITEMS[n] | {"pk": str(n)} for n in range(20))
    indexes = {
        "ranged": {"on": "g:int,l:str:desc", "scope": "global"},
        "spread": {"on": "g:int,l:str", "scope": "local"},
        "unique": {"on": "v:int", "scope": "global", "unique": True},
        "listed": {"on": "tags[]:str", "scope": "local"},
    }
    for each, options in indexes.items():
        native.create_index(each, wait=False, **options)
    wait_until(lambda: all(each.state == "ready" for each in native.indexes()))
    whole = [n for n in range(20) if n % 3 and n % 5]
    for each in "ranged", "spread":
        even = {"KeyConditionExpression": "g = :g", "values": {"g": 0}}
        found = [item["l"] for item in table.read("query", IndexName=each, Limit=2, **even)]
        assert found == sorted(ITEMS[n]["l"] for n in whole if n % 2 == 0)
    for each, expected in ("ranged", whole), ("spread", whole), ("unique", list(range(20))):
        segments = ({"Segment": n, "TotalSegments": 2} for n in range(2))
        parts = [table.read("scan", IndexName=each, Limit=3, **segment) for segment in segments]
        assert sorted(item["v"] for part in parts for item in part) == expected
    with refused("unique", "ConditionalCheckFailedException"):
        table.put_item(Item={"pk": "another", "v": 1})
    with refused("does not serve index listed"):
        table.scan(IndexName="listed")


def test_a_page_ends_with_the_item_that_brings_it_to_a_megabyte(dynamodb, db, name):
    table = Table.create(dynamodb, name, "sk", {"sk": "S"})
    rows = [{"pk": "a", "sk": f"{n:04}", "v": "x" * 1_014} for n in range(1_500)]  # 1,024 each.
    db.table(name).put_many(rows)
    request = {"FilterExpression": "size(v) < :n", "values": {"n": 1}}
    pages = table.pages("scan", ReturnConsumedCapacity="TOTAL", **request)
    assert [page["ScannedCount"] for page in pages] == [1_024, 476]
    assert plain(pages[0]["LastEvaluatedKey"]) == {"pk": "a", "sk": "1023"}
    assert pages[0]["ConsumedCapacity"]["CapacityUnits"] == 128

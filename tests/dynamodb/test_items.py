import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from boto3.dynamodb.types import Binary

from shardkv import InvalidRequest, Unavailable, aio
from shardkv.internal.requests.calls import Call
from shardkv_gateway.dynamodb.api import Api
from shardkv_gateway.dynamodb.errors import ApiError
from tests.dynamodb.plain import Table, index, plain, refused, wire

KEY = {"pk": "a"}
FAILED = "The conditional request failed", "ConditionalCheckFailedException"


@pytest.fixture
def table(dynamodb, name):
    return Table.create(dynamodb, name)


@pytest.fixture
def indexed(dynamodb, name):
    return Table.create(
        dynamodb,
        name,
        "sk",
        {"sk": "N", "g": "S", "l": "N"},
        GlobalSecondaryIndexes=[index("by_g", "g", "", "KEYS_ONLY")],
        LocalSecondaryIndexes=[index("by_l", "pk", "l")],
    )


def test_an_item_is_a_row_of_plain_values(table, db):
    row = {
        "pk": "a",
        "n": 7,
        "d": Decimal("19.9"),
        "s": "",
        "b": b"\0\xff",
        "z": None,
        "t": True,
        "m": {"l": [1, {"x"}]},
        "ns": {1, Decimal("1.5")},
        "bs": {b"a"},
    }
    table.put_item(Item=row)
    assert table.get("a") == row | {"b": Binary(b"\0\xff"), "bs": {Binary(b"a")}}
    stored = db.table(table.name).get("a")
    assert (stored, type(stored["n"])) == (row, int)
    picked = table.get_item(Key=KEY, ProjectionExpression="m.l[1], n, absent")["Item"]
    assert plain(picked) == {"m": {"l": [{"x"}]}, "n": 7}
    assert table.get_item(Key=KEY, AttributesToGet=["m.l"])["Item"] == {}
    assert table.get("b") is None


def test_a_table_of_the_python_client_is_served(dynamodb, db, name):
    native = db.create_table(name, hash="pk:uuid", sort="at:timestamp:desc")
    id, times = UUID(int=1), [datetime(2024, 1, day, tzinfo=UTC) for day in (1, 2, 3)]
    native.put_many({"pk": id, "at": at, "f": 0.1, "empty": set()} for at in times)
    table, key = Table(dynamodb, name), {"pk": str(id), "at": "2024-01-02T01:00:00+01:00"}
    table.update_item(Key=key, UpdateExpression="ADD f :n", values={"n": Decimal("0.2")})
    assert native.get((id, times[1]))["f"] == Decimal("0.3")
    items = table.read("query", KeyConditionExpression="pk = :p", values={"p": str(id)}, Limit=1)
    assert [datetime.fromisoformat(item["at"]) for item in items] == times
    assert (items[0]["f"], items[0]["empty"]) == (Decimal("0.1"), [])
    with refused("does not match the schema"):
        table.get("no uuid", at=key["at"])
    db.create_table("ranged", range="pk:str")
    assert dynamodb.list_tables()["TableNames"] == [name]
    with refused("its key has 0 hash and 1 sort or range columns"):
        Table(dynamodb, "ranged").get("a")


@pytest.mark.parametrize(
    ("kind", "key", "neighbour"),
    [
        ("float", 2**53, 2**53 + 1),
        ("float", Decimal("0.1"), Decimal("0.10000000000000000001")),
        ("timestamp", "2024-01-01T00:00:00.123456000Z", "2024-01-01T00:00:00.123456001Z"),
    ],
)
def test_no_key_is_rounded_to_that_of_another_item(dynamodb, db, name, kind, key, neighbour):
    db.create_table(name, hash=f"pk:{kind}", partitions=1)
    (table := Table(dynamodb, name)).put_item(Item={"pk": key, "n": 1})
    with refused(f"pk is a {kind} in this table, which cannot hold {neighbour} exactly"):
        table.put_item(Item={"pk": neighbour, "n": 2})
    assert table.get(key)["n"] == 1


def test_a_page_may_end_at_an_infinite_key(dynamodb, db, name):
    native = db.create_table(name, hash="pk:float", partitions=1)
    native.put_many({"pk": float(text)} for text in ("-inf", "1", "inf"))
    assert len(Table(dynamodb, name).read("scan", Limit=1)) == 3


def test_conditions_and_what_a_write_returns(table):
    def update(wanted):
        table.put_item(Item={"pk": "a", "m": {"x": 1, "y": 2}, "l": [1, 2], "n": 1})
        text = "SET m.x = :v, o = :v REMOVE l[0]"
        reply = table.update_item(
            Key=KEY, UpdateExpression=text, values={"v": 5}, ReturnValues=wanted
        )
        return plain(reply["Attributes"]) if "Attributes" in reply else None

    after = {"pk": "a", "m": {"x": 5, "y": 2}, "l": [2], "n": 1, "o": 5}
    assert update("NONE") is None
    assert update("UPDATED_OLD") == {"m": {"x": 1}, "l": [1]}
    assert update("UPDATED_NEW") == {"m": {"x": 5}, "o": 5}
    assert update("ALL_OLD")["l"] == [1, 2]
    assert update("ALL_NEW") == after
    absent = {"ConditionExpression": "attribute_not_exists(pk)"}
    with refused(*FAILED) as caught:
        table.put_item(Item=KEY, ReturnValuesOnConditionCheckFailure="ALL_OLD", **absent)
    assert plain(caught.value.response["Item"]) == after
    with refused(*FAILED) as caught:
        table.delete_item(Key=KEY, **absent)
    assert "Item" not in caught.value.response
    assert plain(table.delete_item(Key=KEY, ReturnValues="ALL_OLD")["Attributes"]) == after
    assert "Attributes" not in table.update_item(Key=KEY, ReturnValues="ALL_OLD")
    assert table.get("a") == KEY
    with refused("unused in expressions: keys: {:v}"):
        table.put_item(Item=KEY, values={"v": 1}, **absent)


def test_the_parameters_from_before_expressions(table):
    def update(**changes):
        given = {
            n: {"Action": a} | (wire({"Value": v}) if v else {}) for n, (a, v) in changes.items()
        }
        table.update_item(Key=KEY, AttributeUpdates=given)

    update(n=("DELETE", None))
    assert table.get("a") is None
    for _ in range(2):
        update(n=("ADD", 2), l=("ADD", [1]), **{"a.b": ("PUT", {"x", "y"})})
    update(**{"a.b": ("DELETE", {"x"})})
    assert table.get("a") == {"pk": "a", "n": 4, "l": [1, 1], "a.b": {"y"}}
    with refused("Type mismatch for attribute to update"):
        update(l=("ADD", 1))
    among = {"ComparisonOperator": "IN", "AttributeValueList": [{"N": str(n)} for n in range(150)]}
    expected = {"n": among, "l": {"Exists": False}}
    assert table.scan(ScanFilter={"n": among})["Count"] == 1
    with refused(*FAILED):
        table.delete_item(Key=KEY, Expected=expected)
    with refused("Value must be provided when Exists is true"):
        table.delete_item(Key=KEY, Expected={"n": {"Exists": True}})
    with refused("Can not use both"):
        table.delete_item(Key=KEY, Expected=expected, ConditionExpression="n > l")
    table.delete_item(Key=KEY, Expected=expected, ConditionalOperator="OR")
    assert table.get("a") is None


def test_the_primary_holds_every_client_to_the_item_size(table, db):
    room = 400 * 1024 - len("pk" + "a" + "v")
    table.put_item(Item={"pk": "a", "v": "x" * room})
    for size in room + 1, 2 << 20:
        with refused("Item size has exceeded"):
            table.put_item(Item={"pk": "a", "v": "x" * size})
    with refused("Item size to update has exceeded"):
        table.update_item(Key=KEY, UpdateExpression="SET w = pk")
    with pytest.raises(InvalidRequest, match="item size is 409,601 bytes"):
        db.table(table.name).update("a", set={"w": ""})
    assert table.get("a").keys() == {"pk", "v"}


def test_keys_and_index_keys_are_checked(indexed, db):
    key = {"pk": "a", "sk": 1}
    for item, message in [
        ({"pk": "a"}, "Missing the key sk"),
        ({"pk": "a", "sk": "1"}, "Type mismatch for key sk expected: N actual: S"),
        ({"pk": "", "sk": 1}, "cannot contain an empty string value. Key: pk"),
        ({"pk": "x" * 500, "sk": 1}, "shardkv does not support keys of this length"),
        ({"pk": "x" * 2_049, "sk": 1}, "Size of hashkey"),
        (key | {"g": None}, "Index Key g Expected: S Actual: NULL IndexName: by_g"),
        (key | {"g": ""}, "IndexName: by_g, IndexKey: g"),
        (key | {"g": "x" * 2_049}, "Size limit exceeded for Index Key g"),
    ]:
        with refused(message):
            indexed.put_item(Item=item)
    indexed.put_item(Item=key | {"e": "", "z": None, "g": "x" * 2_048})
    for text, message in [
        ("SET g = e", "cannot contain an empty string"),
        ("SET g = z", "unsupported type"),
        ("SET l = pk", "unsupported type"),
        ("REMOVE g[0]", "Key attributes must be scalars"),
        ("REMOVE sk", "Cannot update attribute sk"),
    ]:
        with refused(message):
            indexed.update_item(Key=key, UpdateExpression=text)
    with refused("are not allowed: Key: pk"):
        indexed.get_item(Key=key, ProjectionExpression="pk.a")
    with refused("are not allowed: IndexKey: l"):
        indexed.scan(FilterExpression="attribute_exists(l[0])")
    with refused("does not match the schema"):
        indexed.get("a", sk=1, other=2)
    with pytest.raises(InvalidRequest, match="no null or empty value in 'pk'"):
        db.table(indexed.name).put({"pk": "", "sk": 1})
    assert indexed.get("a", sk=Decimal("10e-1"))["g"] == "x" * 2_048


def test_capacity_counts_the_table_and_each_index_that_changes(indexed):
    def units(operation, **request):
        reply = getattr(indexed, operation)(ReturnConsumedCapacity="INDEXES", **request)
        used = reply["ConsumedCapacity"]
        parts = {"": used["Table"]} | used.get("GlobalSecondaryIndexes", {})
        parts |= used.get("LocalSecondaryIndexes", {})
        assert used["CapacityUnits"] == sum(part["CapacityUnits"] for part in parts.values())
        return {name: part["CapacityUnits"] for name, part in parts.items()}

    key = {"pk": "a", "sk": 1}
    item = key | {"g": "x", "l": 1, "v": "v" * 5_000}
    assert units("put_item", Item=item) == {"": 5, "by_g": 1, "by_l": 5}
    assert units("put_item", Item=item | {"v": ""}) == {"": 5, "by_l": 5}
    assert units("put_item", Item=item | {"g": "y"}) == {"": 5, "by_g": 2, "by_l": 5}
    assert units("get_item", Key=key) == {"": 1}
    assert units("get_item", Key=key, ConsistentRead=True) == {"": 2}
    assert units("scan", IndexName="by_g") == {"": 0, "by_g": 0.5}
    by_arn = Table(indexed.client, indexed.described()["TableArn"])
    counted = {"ReturnConsumedCapacity": "TOTAL"}
    assert by_arn.get_item(Key=key, **counted)["ConsumedCapacity"]["TableName"] == by_arn.name
    puts = [{"Put": by_arn.request(Item=item)}]
    [used] = by_arn.client.transact_write_items(TransactItems=puts, **counted)["ConsumedCapacity"]
    assert used["TableName"] == by_arn.name
    metrics = indexed.delete_item(Key=key, ReturnItemCollectionMetrics="SIZE")
    assert metrics["ItemCollectionMetrics"] == {
        "ItemCollectionKey": wire(KEY),
        "SizeEstimateRangeGB": [0, 1],
    }


def test_a_batch_is_checked_whole_before_any_is_written(table, dynamodb):
    def write(*requests):
        dynamodb.batch_write_item(RequestItems={table.name: requests})

    put, delete = {"PutRequest": {"Item": wire(KEY)}}, {"DeleteRequest": {"Key": wire(KEY)}}
    for other, message in [
        (delete, "contains duplicates"),
        ({"PutRequest": {"Item": wire({"pk": "b", "v": "x" * 410_000})}}, "Item size"),
        ({"PutRequest": {"Item": wire({"v": 1})}}, "does not match the schema"),
        ({}, "exactly one of"),
    ]:
        with refused(message):
            write(put, other)
    assert table.get("a") is None
    write(put)
    write(delete, {"PutRequest": {"Item": wire({"pk": "b"})}})
    assert table.read("scan") == [{"pk": "b"}]


def test_a_batch_of_gets_leaves_what_is_past_16_mb_unprocessed(table, dynamodb, db):
    names = [str(n) for n in range(45)]
    db.table(table.name).put_many({"pk": name, "v": "x" * 400_000} for name in names)
    keys = [wire({"pk": name}) for name in ["absent", *names]]
    left, batches = {table.name: {"Keys": keys, "ProjectionExpression": "pk"}}, []
    while left:
        reply = dynamodb.batch_get_item(RequestItems=left)
        batches.append(list(map(plain, reply["Responses"][table.name])))
        left = reply["UnprocessedKeys"]
    assert batches == [[{"pk": name} for name in part] for part in (names[:41], names[41:])]


@pytest.mark.parametrize("operation", ["UpdateItem", "TransactWriteItems"])
async def test_a_write_whose_answer_is_lost_is_settled(operation, table, cluster, monkeypatch):
    request = table.request(Key=KEY, UpdateExpression="ADD n :n", values={"n": 1})
    if operation == "TransactWriteItems":
        request = {"TransactItems": [{"Update": request}]}
    land, lost = Call._land, []

    def lose_the_first_outcome(call, flight, reply):
        if reply.statuses == [0] and not lost:
            lost.append(reply)
            call._time_out()
        else:
            land(call, flight, reply)

    async with aio.connect(cluster.address, timeout=60) as db:
        await db.table(table.name)
        monkeypatch.setattr(Call, "_land", lose_the_first_outcome)
        assert await Api(db).call(operation, json.dumps(request).encode()) == b"{}"
    assert lost
    assert table.get("a")["n"] == 1


async def test_a_batch_gives_back_what_was_unavailable(table, cluster, db, monkeypatch):
    names, land = [str(n) for n in range(25)], Call._land
    away = db.table(table.name).locate("0").primary

    def refuse_at_one_node(call, flight, reply):
        if call._network.feed.map.nodes[flight.node].name != away:
            return land(call, flight, reply)
        del call._flights[flight]
        return call._fail(flight.items, Unavailable("the node is away"))

    table.fill({"pk": name} for name in names)
    stranded = [wire({"pk": n}) for n in names if db.table(table.name).locate(n).primary == away]
    async with aio.connect(cluster.address, timeout=60) as client:

        async def call(operation, items):
            body = json.dumps({"RequestItems": {table.name: items}}).encode()
            return json.loads(await Api(client).call(operation, body))

        monkeypatch.setattr(Call, "_land", refuse_at_one_node)
        got = await call("BatchGetItem", {"Keys": [wire({"pk": name}) for name in names]})
        assert got["UnprocessedKeys"] == {table.name: {"Keys": stranded}}
        assert len(got["Responses"][table.name]) == len(names) - len(stranded)
        deletes = [{"DeleteRequest": {"Key": wire({"pk": name})}} for name in names]
        left = (await call("BatchWriteItem", deletes))["UnprocessedItems"][table.name]
        assert [each["DeleteRequest"]["Key"] for each in left] == stranded
        with pytest.raises(ApiError, match="the node is away") as caught:
            await call("BatchWriteItem", left)
        assert caught.value.status == 503


def test_what_is_not_served_is_refused(table, dynamodb):
    with refused("does not support PartiQL", "UnknownOperationException"):
        dynamodb.execute_statement(Statement=f"SELECT * FROM {table.name}")
    with refused("does not support the operation 'CreateBackup'", "UnknownOperationException"):
        table.create_backup(BackupName="backup")
    with refused("Requested resource not found", "ResourceNotFoundException"):
        Table(dynamodb, "absent").get("a")

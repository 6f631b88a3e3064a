"""Streams and TTL, through boto3."""

import asyncio
import json
import time
from contextlib import suppress

import pytest
from botocore.exceptions import ClientError
from msgspec.structs import replace

from shardkv import HistoryGone, aio
from shardkv_deploy.testing import temporary_cluster
from shardkv_gateway.dynamodb.api import Api
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.streams import catalog
from shardkv_gateway.dynamodb.streams.positions import Iterator
from shardkv_proto import admin
from shardkv_proto.encoding.schema import Schema
from tests.dynamodb.clients import client_of
from tests.waiting import wait_until

BOTH = "NEW_AND_OLD_IMAGES"


def create(dynamodb, name, view=None):
    stream = {"StreamSpecification": {"StreamEnabled": True, "StreamViewType": view}}
    return dynamodb.create_table(
        TableName=name,
        KeySchema=[
            {"AttributeName": "id", "KeyType": "HASH"},
            {"AttributeName": "n", "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[
            {"AttributeName": "id", "AttributeType": "S"},
            {"AttributeName": "n", "AttributeType": "N"},
        ],
        BillingMode="PAY_PER_REQUEST",
        **(stream if view else {}),
    )["TableDescription"].get("LatestStreamArn")


def item(n=0, id="a", **more):
    return {"id": {"S": id}, "n": {"N": str(n)}, **more}


def turn(dynamodb, name, view=None):
    wanted = {"StreamEnabled": bool(view)} | ({"StreamViewType": view} if view else {})
    return dynamodb.update_table(TableName=name, StreamSpecification=wanted)["TableDescription"]


def set_ttl(dynamodb, name, enabled, attribute="at"):
    wanted = {"Enabled": enabled, "AttributeName": attribute}
    return dynamodb.update_time_to_live(TableName=name, TimeToLiveSpecification=wanted)


def refusal(call, *arguments, **request):
    with pytest.raises(ClientError) as caught:
        call(*arguments, **request)
    return "{Code}: {Message}".format(**caught.value.response["Error"])


class Reader:
    """Of all a stream's shards."""

    def __init__(self, streams, arn, kind="TRIM_HORIZON", **start):
        self.streams, self.arn = streams, arn
        self.shards = streams.describe_stream(StreamArn=arn)["StreamDescription"]["Shards"]
        self.iterators = {
            s["ShardId"]: self.iterator(s["ShardId"], kind, **start) for s in self.shards
        }

    def iterator(self, shard, kind, **start):
        return self.streams.get_shard_iterator(
            StreamArn=self.arn, ShardId=shard, ShardIteratorType=kind, **start
        )["ShardIterator"]

    def read(self, limit=1000):
        """To the present. Each record is given its shard."""
        records = []
        for shard in self.iterators:
            while iterator := self.iterators[shard]:
                page = self.streams.get_records(ShardIterator=iterator, Limit=limit)
                assert len(page["Records"]) <= limit
                self.iterators[shard] = page.get("NextShardIterator")
                records += [record | {"shard": shard} for record in page["Records"]]
                if not page["Records"]:
                    break
        return records


def numbers(records):
    return [int(record["dynamodb"]["Keys"]["n"]["N"]) for record in records]


def test_each_view_has_its_images_and_a_stream_only_the_writes_while_it_was_on(
    dynamodb, streams, name
):
    create(dynamodb, name)
    old, new, arns = item(v={"N": "1"}), item(v={"BOOL": True}), {}
    for view in BOTH, "NEW_IMAGE", "OLD_IMAGE", "KEYS_ONLY":
        dynamodb.put_item(TableName=name, Item=item(99, v={"S": view}))
        arns[view] = turn(dynamodb, name, view)["LatestStreamArn"]
        assert "already has an enabled stream" in refusal(turn, dynamodb, name, view)
        for each in old, dict(reversed(old.items())), item(v={"N": "1.0"}), new, new:
            dynamodb.put_item(TableName=name, Item=each)
        for _ in range(2):
            dynamodb.delete_item(TableName=name, Key=item())
        described = turn(dynamodb, name)
        assert (described["LatestStreamArn"], described.get("StreamSpecification")) == (
            arns[view],
            None,
        )
    assert "no stream to disable" in refusal(turn, dynamodb, name)

    for view, arn in arns.items():
        records = (reader := Reader(streams, arn)).read()
        assert [record["eventName"] for record in records] == ["INSERT", "MODIFY", "REMOVE"]
        bodies = [record["dynamodb"] for record in records]
        assert [(body["Keys"], body["StreamViewType"]) for body in bodies] == [(item(), view)] * 3
        for age, images in ("Old", [None, old, new]), ("New", [old, new, None]):
            wanted = images if age.upper() in view else [None] * 3
            assert [body.get(f"{age}Image") for body in bodies] == wanted
        assert set(reader.iterators.values()) == {None}
        (ends,) = [
            s["SequenceNumberRange"] for s in reader.shards if s["ShardId"] == records[0]["shard"]
        ]
        order = [ends["StartingSequenceNumber"], *(body["SequenceNumber"] for body in bodies)]
        order = list(map(int, [*order, ends["EndingSequenceNumber"]]))
        assert order == sorted(order)
    first = streams.list_streams(TableName=name, Limit=3)
    rest = streams.list_streams(ExclusiveStartStreamArn=first["LastEvaluatedStreamArn"])
    assert [each["StreamArn"] for each in first["Streams"] + rest["Streams"]] == [*arns.values()]


def test_iterators_of_every_type_find_their_place_within_a_version(dynamodb, streams, db, name):
    arn = create(dynamodb, name, "KEYS_ONLY")
    table = db.table(name)
    with table.atomic() as batch:  # Its writes have one version.
        for n in range(5):
            batch.put({"id": "a", "n": n})
    latest = Reader(streams, arn, "LATEST")
    table.put({"id": "a", "n": 5})
    assert numbers(latest.read()) == [5]
    records = Reader(streams, arn).read(limit=2)
    assert numbers(records) == [0, 1, 2, 3, 4, 5]
    assert len({record["eventID"] for record in records}) == 6
    shard, number = records[2]["shard"], records[2]["dynamodb"]["SequenceNumber"]
    start = next(s for s in latest.shards if s["ShardId"] == shard)["SequenceNumberRange"]
    for kind, place, first in (
        ("AT_SEQUENCE_NUMBER", {"SequenceNumber": number}, 2),
        ("AFTER_SEQUENCE_NUMBER", {"SequenceNumber": number}, 3),
        ("AT_SEQUENCE_NUMBER", {"SequenceNumber": start["StartingSequenceNumber"]}, 0),
        ("AT_TIMESTAMP", {"Timestamp": records[0]["dynamodb"]["ApproximateCreationDateTime"]}, 0),
    ):
        page = streams.get_records(ShardIterator=latest.iterator(shard, kind, **place))
        assert numbers(page["Records"]) == list(range(first, 6))

    other = next(id for id in latest.iterators if id != shard)
    for id, kind, place, complaint in (
        (other, "AT_SEQUENCE_NUMBER", {"SequenceNumber": number}, "Invalid SequenceNumber"),
        (shard, "AT_SEQUENCE_NUMBER", {"SequenceNumber": "9" + number}, "ValidationException"),
        (shard, "AT_SEQUENCE_NUMBER", {"SequenceNumber": "x" * 21}, "Invalid SequenceNumber"),
        (shard, "AT_SEQUENCE_NUMBER", {}, "must be specified"),
        (shard, "AT_TIMESTAMP", {"Timestamp": time.time() + 600}, "future"),
        (shard + "0", "LATEST", {}, "ResourceNotFoundException"),
    ):
        assert complaint in refusal(latest.iterator, id, kind, **place)
    text = latest.iterators[shard]
    aged = replace(Iterator.decode(text), issued_ms=Iterator.decode(text).issued_ms - 16 * 60_000)
    assert "ExpiredIterator" in refusal(streams.get_records, ShardIterator=aged.encode())
    assert "Invalid ShardIterator" in refusal(streams.get_records, ShardIterator=text[:-8])

    db.clone_table(name, f"{name}_clone")
    assert [each["StreamArn"] for each in streams.list_streams()["Streams"]] == [arn]
    dynamodb.delete_table(TableName=name)
    create(dynamodb, name, "KEYS_ONLY")
    assert "ResourceNotFound" in refusal(streams.get_records, ShardIterator=text)


def test_a_page_ends_at_a_megabyte(dynamodb, streams, db, name):
    reader = Reader(streams, create(dynamodb, name, BOTH))
    db.table(name).put_many({"id": "a", "n": n, "text": "x" * 300_000} for n in range(5))
    pages = [streams.get_records(ShardIterator=each) for each in reader.iterators.values()]
    assert sorted(len(page["Records"]) for page in pages) == [0, 0, 0, 3]
    assert sorted(numbers(reader.read())) == [0, 1, 2, 3, 4]


def test_a_reader_that_has_fallen_behind_the_history_is_told(dynamodb, streams, db, name):
    arn = create(dynamodb, name, "KEYS_ONLY")
    behind, oldest = Reader(streams, arn, "LATEST"), Reader(streams, arn)
    table = db.table(name)
    version = table.put({"id": "a", "n": 0})
    db.admin(admin.SetHistory(table.record.id, 1_000))

    def is_trimmed():
        with suppress(HistoryGone):
            return table.get(("a", 0), at=version - 1)
        return True

    wait_until(is_trimmed)
    db.admin(admin.SetHistory(table.record.id, 3_600_000))
    table.put({"id": "a", "n": 1})
    assert "TrimmedDataAccessException" in refusal(behind.read)
    assert numbers(oldest.read()) == [1]


def test_ttl_deletes_only_what_is_due_and_the_stream_says_who_did(dynamodb, streams, name):
    reader, now = Reader(streams, create(dynamodb, name, BOTH)), int(time.time())
    times = [{"N": str(now + s)} for s in (-60, 3_600, -6 * 365 * 86_400)] + [{"S": str(now)}]
    for n, at in enumerate(times):
        dynamodb.put_item(TableName=name, Item=item(n, at=at))
    assert [record.get("userIdentity") for record in reader.read()] == [None] * 4

    def status():
        return dynamodb.describe_time_to_live(TableName=name)["TimeToLiveDescription"]

    assert "already disabled" in refusal(set_ttl, dynamodb, name, False)
    assert set_ttl(dynamodb, name, True)["TimeToLiveSpecification"]["Enabled"]
    wait_until(lambda: status() == {"TimeToLiveStatus": "ENABLED", "AttributeName": "at"})
    assert "already enabled" in refusal(set_ttl, dynamodb, name, True)
    assert "different AttributeName" in refusal(set_ttl, dynamodb, name, False, "other")
    assert [each["n"]["N"] for each in dynamodb.scan(TableName=name)["Items"]] == ["1", "2", "3"]
    (record,) = reader.read()
    assert (record["eventName"], record["dynamodb"]["OldImage"]) == ("REMOVE", item(at=times[0]))
    assert record["userIdentity"] == {"Type": "Service", "PrincipalId": "dynamodb.amazonaws.com"}

    set_ttl(dynamodb, name, False)
    wait_until(lambda: status() == {"TimeToLiveStatus": "DISABLED"})
    assert reader.read() == []
    dynamodb.put_item(TableName=name, Item=item(at=times[0]))
    assert "Item" in dynamodb.get_item(TableName=name, Key=item())


@pytest.mark.parametrize("subject", ["stream", "ttl"])
async def test_of_two_changes_made_at_once_one_is_refused(
    dynamodb, cluster, name, monkeypatch, subject
):
    create(dynamodb, name)
    record, both_have_looked = Store.record, asyncio.Barrier(2)

    async def look_together(store, name):
        found = await record(store, name)
        await both_have_looked.wait()
        monkeypatch.setattr(Store, "record", record)
        return found

    def change(api, word):
        stream = {"StreamSpecification": {"StreamEnabled": True, "StreamViewType": word}}
        ttl = {"TimeToLiveSpecification": {"Enabled": True, "AttributeName": word}}
        body = json.dumps({"TableName": name} | (stream if subject == "stream" else ttl))
        return api.call("UpdateTable" if subject == "stream" else "UpdateTimeToLive", body.encode())

    monkeypatch.setattr(Store, "record", look_together)
    async with aio.connect(cluster.address) as db:
        changes = [change(Api(db), word) for word in ("NEW_IMAGE", "KEYS_ONLY")]
        answers = await asyncio.gather(*changes, return_exceptions=True)
    assert {getattr(each, "kind", "ok") for each in answers} == {"ok", "ResourceInUseException"}


async def test_a_reader_resumes_after_a_record_that_it_got_as_the_stream_was_turned_off(
    dynamodb, streams, cluster, name, monkeypatch
):
    reader, records = Reader(streams, create(dynamodb, name, "KEYS_ONLY")), []
    closed_present = catalog.closed_present

    async def then_write_and_read(store, table):
        end = await closed_present(store, table)
        dynamodb.put_item(TableName=name, Item=item())
        records.extend(reader.read())
        return end

    monkeypatch.setattr(catalog, "closed_present", then_write_and_read)
    async with aio.connect(cluster.address) as db:
        request = {"TableName": name, "StreamSpecification": {"StreamEnabled": False}}
        await Api(db).call("UpdateTable", json.dumps(request).encode())
    streams.describe_stream(StreamArn=reader.arn)
    (shard, number), *_ = [(each["shard"], each["dynamodb"]["SequenceNumber"]) for each in records]
    page = streams.get_records(
        ShardIterator=reader.iterator(shard, "AFTER_SEQUENCE_NUMBER", SequenceNumber=number)
    )
    assert (page["Records"], page.get("NextShardIterator")) == ([], None)


def test_a_new_key_ends_a_stream_rather_than_move_items_between_its_shards(
    dynamodb, streams, db, name
):
    reader = Reader(streams, create(dynamodb, name, "KEYS_ONLY"))
    dynamodb.put_item(TableName=name, Item=item(1))
    key = db.table(name).schema
    plan = db.admin(admin.RekeyTable(name, Schema(key.ordered, key.hashed), name, partitions=1))
    db.admin(admin.SteerPlan(plan.id, "approve"))
    wait_until(lambda: db.admin(admin.GetPlan(plan.id)).state == "done")
    dynamodb.put_item(TableName=name, Item=item(2))

    old = streams.describe_stream(StreamArn=reader.arn)["StreamDescription"]
    assert (old["StreamStatus"], old["KeySchema"][0]["AttributeName"]) == ("DISABLED", "id")
    assert "StreamSpecification" not in dynamodb.describe_table(TableName=name)["Table"]
    later = Reader(streams, turn(dynamodb, name, "KEYS_ONLY")["LatestStreamArn"])
    dynamodb.put_item(TableName=name, Item=item(3))
    assert (numbers(reader.read()), set(reader.iterators.values())) == ([1], {None})
    assert numbers(later.read()) == [3]


def test_readers_go_on_through_a_split_a_salt_and_a_failover():
    with temporary_cluster() as cluster, cluster.connect(timeout=60) as db:
        streams = client_of(cluster.dynamodb, "dynamodbstreams")
        reader = Reader(streams, create(client_of(cluster.dynamodb), "orders", "KEYS_ONLY"))
        table, ids = db.table("orders"), [f"id{n}" for n in range(12)]

        def salt():
            prefix = table.schema.prefix([ids[0]])
            plan = db.admin(admin.SaltKey("orders", prefix, 4, "token"))
            db.admin(admin.SteerPlan(plan.id, "approve"))
            wait_until(lambda: db.admin(admin.GetPlan(plan.id)).state == "done")

        records = []
        changes = [
            lambda: db.admin(admin.SplitPartition("orders", table.schema.prefix([ids[1]]))),
            salt,
            lambda: cluster.kill(table.locate((ids[2], 0)).primary),
            lambda: None,
        ]
        for n, change in enumerate(changes):
            table.put_many({"id": id, "n": n} for id in ids)
            change()
            records += reader.read(limit=5)
        for id in ids:
            own = [each for each in records if each["dynamodb"]["Keys"]["id"]["S"] == id]
            assert (numbers(own), len({each["shard"] for each in own})) == ([0, 1, 2, 3], 1)
        assert len({each["shard"] for each in records}) > 1
        again = Reader(streams, reader.arn).read()
        assert sorted(again, key=str) == sorted(records, key=str)

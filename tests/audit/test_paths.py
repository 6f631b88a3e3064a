"""Every way in leaves an entry. The shared cluster is open, and keeps its trail in ZooKeeper."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import grpc
import pytest

import shardkv
from shardkv import ConditionFailed, F
from shardkv_deploy.chaos.probes import BareSession, read_map
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase
from shardkv_proto.operations import Kind, Write
from shardkv_proto.requests import Request, Writes
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.cli.running import Shell
from tests.dynamodb.clients import client_of
from tests.grpc.calling import DIRECT


def story(entries):
    return [(entry.action, entry.outcome, entry.details) for entry in entries]


@pytest.mark.parametrize("entry", ["router1", "router2", "node1"])
def test_a_tables_life_is_told_through_any_server(cluster, name, entry):
    with shardkv.connect(cluster.address_of(entry), route="any") as db:
        table = db.create_table(name, hash="id:int", partitions=1)
        with pytest.raises(ConditionFailed):
            db.create_table(name, hash="id:int")
        db.verify(name)
        db.verify(name, repair=True)
        table.delete_range(everything=True)
        before = datetime.now(UTC)
        db.drop_table(name)
        entries = db.audit(name)
        assert story(entries) == [
            ("create table", "ok", {"key": "id:int", "partitions": 1}),
            ("create table", "failed", {"key": "id:int"}),
            ("verify", "ok", {"repair": True}),
            ("delete range", "ok", {"all": True, "rows": 0}),
            ("drop table", "ok", {}),
        ]
        assert {each.who for each in entries} == {"127.0.0.1"}
        assert db.audit(name, since=before) == entries[-1:]
        assert db.audit(name, since=timedelta(hours=1)) == entries


def test_each_range_deletion_has_one_entry_with_no_values(cluster, db, name):
    table = db.create_table(name, range="id:int", split_at=[10, 20])
    table.put_many({"id": n, "word": "hidden" * (n % 2)} for n in range(30))
    table.delete_range(where=F("word") == "hidden")
    with grpc.insecure_channel(cluster.address_of("node2"), DIRECT) as channel:
        KvStub(channel).DeleteRange(kv.DeleteRangeRequest(table=name, everything=True))
    # A program of one's own, which says nothing of what it does.
    partition = read_map(cluster.address_of("router1")).partitions_of(table.record)[0]
    step = Writes(bytes(16), [Write(0, b"", Kind.ERASE, Erase(END, b"").encode())])
    with closing(BareSession(cluster.address_of("node1"), 60)) as session:
        session.ask(Request(partition.primary, partition.layout, step))
    assert story(db.audit(name))[1:] == [
        ("delete range", "ok", {"filter": True, "rows": 15}),
        ("delete range", "ok", {"all": True, "rows": 15}),
        ("delete range", "started", {}),
    ]

    shell = Shell(name, SHARDKV_CLUSTER=cluster.address)
    listed = shell.json("audit T --since 5m")
    assert [each["action"] for each in listed] == ["create table", *["delete range"] * 3]
    assert shell.json(f"audit T --since {listed[-1]['time']}") == listed[-1:]
    assert shell.json("audit T --who nobody") == []
    assert "filter rows=15" in shell.run("audit T").stdout


def test_each_repair_of_an_index_has_one_entry_that_ends(db, name):
    table = db.create_table(name, hash="id:int", partitions=1)
    table.create_index("by_n", on="n:int", scope="local")
    for repair in (True, False, True):
        table.verify_index("by_n", repair=repair)
    done = ("repair index", "ok", {"name": "by_n", "repaired": 0})
    assert story(db.audit(name))[2:] == [done, done]


def test_undoing_and_dynamodb_are_told(cluster, db, name, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client_of(cluster.dynamodb).create_table(
        TableName=name,
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    db.clone_table(name, f"{name}_old")
    db.rename_table(f"{name}_old", name, swap=True)
    assert [(e.who, e.action, e.table) for e in db.audit(name)] == [
        ("127.0.0.1", "create table", name),
        ("127.0.0.1", "clone table", f"{name}_old"),
        ("127.0.0.1", "rename table", f"{name}_old"),
    ]

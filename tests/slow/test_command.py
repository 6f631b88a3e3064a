"""`shardkv slow` on a real cluster, for each way in."""

from contextlib import closing

import grpc
import pytest
from msgspec.msgpack import encode

from shardkv import F, InvalidRequest, NotFound
from shardkv_deploy.chaos.probes import BareSession
from shardkv_proto.reports.slow import Shape, Trace
from shardkv_proto.requests import Request, Scan
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.cli.running import Shell
from tests.dynamodb.clients import client_of
from tests.grpc import calling
from tests.waiting import wait_until

ROWS = 3_000
RED = F("colour") == "red"


@pytest.fixture
def table(db, name):
    table = db.create_table(name, hash="shop:str", sort="id:int", partitions=6)
    table.put_many(
        {
            "shop": f"s{id % 30}",
            "id": id,
            "colour": "blue" if id % 100 else "red",
            "price": id / 4,
            "tags": [f"t{id}"],
        }
        for id in range(ROWS)
    )
    return table


@pytest.fixture
def sh(cluster, table):
    return Shell(table.name, SHARDKV_CLUSTER=cluster.address)


def reads(db, table):
    """A busy machine may add any request that goes by key."""
    kinds = ("scan", "count", "query", "delete range")
    return [each for each in db.slow(table.name, by="rows", limit=100) if each.kind in kinds]


def entry(db, table, filter, returned):
    """The only one with this filter. A count of rows returned may still be on its way."""

    def matching():
        return [each for each in reads(db, table) if each.filter == filter]

    wait_until(lambda: [each.returned for each in matching()] == [returned])
    return matching()[0]


def test_a_scan_is_one_entry_whose_command_makes_the_index_that_serves_it(db, table, sh):
    assert len(sh.rows("scan T --where colour=red --where 'price>100'")) == 25
    (shown,) = [each for each in sh.json("slow T") if each["kind"] == "scan"]
    expected = {"who": "127.0.0.1", "table": table.name, "examined": ROWS, "returned": 25}
    assert shown.items() >= expected.items()
    assert (shown["filter"], shown["runs"]) == ("colour = ? and price > ?", 1)
    assert 0 < shown["seconds"] == shown["total_seconds"]
    assert shown["command"].endswith("by_colour_price --on colour:str,price:float --local")
    text = sh.run("slow").stdout
    assert f"127.0.0.1: scan {table.name} where colour = ? and price > ?" in text
    assert "3,000 rows examined, 25 returned" in text

    sh.run(shown["command"].removeprefix("shardkv "))
    scan = entry(db, table, shown["filter"], 25)
    assert scan.command == f"shardkv query {table.name} by_colour_price COLOUR --gte LOW --lte HIGH"
    assert len(list(table.query("by_colour_price", where=RED & (F("price") > 100)))) == 25
    query = reads(db, table)[1]
    assert (query.kind, query.index, query.examined) == ("query", "by_colour_price", 25)
    assert not query.command


def test_repeats_and_pages_are_gathered_and_no_value_is_shown(db, table, sh):
    for secret in range(40):
        table.count(where=(F("shop") == "s1") & F("tags").contains(f"secret{secret}"))
    cursor = table.scan_page(limit=700).cursor
    while cursor:
        cursor = table.scan_page(limit=700, cursor=cursor).cursor
    assert table.delete_range(where=RED) == 30
    deletion, whole, counts = sorted(reads(db, table), key=lambda each: each.filter[:1] or "d")
    assert (deletion.kind, deletion.examined, deletion.returned) == ("delete range", ROWS, 30)
    assert (entry(db, table, "", ROWS).runs, whole.examined >= ROWS) == (1, True)
    assert (counts.runs, counts.examined, counts.total_examined) == (40, 100, 4_000)
    assert counts.command.endswith("--on 'shop:str,tags[]:str' --local")
    assert "secret" not in sh.run("slow T --json").stdout
    assert len(db.slow(table.name, limit=1)) == 1


def test_a_global_index_counts_the_rows_that_pass_the_filter(db, table):
    table.create_index("i", on="colour:str", scope="global")
    assert len(list(table.query("i", prefix="blue", where=F("price") < 2))) == 7
    query = entry(db, table, "colour = ? and price < ?", 7)
    assert (query.kind, query.table, query.examined, query.runs) == ("query", table.name, 2_970, 1)
    assert "--on colour:str,price:float" in query.command


def test_the_pages_of_a_grpc_scan_are_one_run(cluster, db, table):
    request = kv.ScanRequest(table=table.name, where=[calling.where("colour", "=", "red")], limit=8)
    with grpc.insecure_channel(cluster.address_of("node2"), calling.DIRECT) as channel:
        assert len(calling.ids(*calling.pages(KvStub(channel).Scan, request))) == 30
    scan = entry(db, table, "colour = ?", 30)
    assert (scan.who, scan.runs, scan.examined >= ROWS) == ("127.0.0.1", 1, True)


def test_dynamodb_filters_are_shown_though_nodes_never_see_them(cluster, db, table, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client = client_of(cluster.dynamodb)

    def count(operation, values, **options):
        pages = client.get_paginator(operation).paginate(
            TableName=table.name,
            ExpressionAttributeValues={name: {"S": value} for name, value in values.items()},
            **options,
        )
        return sum(page["Count"] for page in pages)

    assert count("scan", {":c": "red"}, FilterExpression="colour = :c", Limit=900) == 30
    scan = entry(db, table, "colour = ?", 30)
    assert (scan.who, scan.kind, scan.runs, scan.examined >= ROWS) == ("127.0.0.1", "scan", 1, True)
    assert scan.command.endswith("--on colour:str --global --by hash")

    values = {":s": "s0", ":c": "red"}
    assert count("scan", values, FilterExpression="shop = :s AND NOT colour = :c") == 90
    assert "give shop in a Query" in entry(db, table, "shop = ? and colour != ?", 90).advice
    options = {"KeyConditionExpression": "shop = :s", "FilterExpression": "colour = :c"}
    assert count("query", values, **options) == 10
    query = entry(db, table, "shop = ? and colour = ?", 10)
    assert (query.kind, query.examined) == ("query", 100)


def test_a_relayed_request_has_its_callers_name_and_not_the_one_it_claims(cluster, db, table):
    node = next(each.id for each in db._driver.connection().feed.map.nodes.values())
    with closing(BareSession(cluster.address_of("router1"), 60)) as session:
        for run, shape in enumerate([encode(Shape("scan", filter="x")), b"\xc1 damaged"]):
            scan, trace = Scan(b"", b"\xff", stale=True), Trace(run, 0, shape)
            session.ask(Request(node, table.record.layout, scan, caller="admin", trace=trace))
    assert [(each.who, each.filter) for each in reads(db, table)] == [("127.0.0.1", "x")]


def test_bad_input(db, cluster):
    with pytest.raises(NotFound):
        db.slow("absent")
    for options in ({"limit": 0}, {"by": "size"}):
        with pytest.raises(InvalidRequest):
            db.slow(**options)

"""The services as seen with nothing but the generated stubs, or a bare socket."""

import asyncio
import threading
import time
from contextlib import closing, suppress
from decimal import Decimal

import grpc
import msgspec
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from shardkv import InvalidRequest
from shardkv_deploy.chaos.probes import BareSession, read_map
from shardkv_net.addresses import split_address
from shardkv_net.commands import Call
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.limits import ROW_BYTES_MAX
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.operations import request_id as new_id
from shardkv_proto.protocol import Service
from shardkv_proto.requests import Gets, Request, Scan, Writes
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub


@pytest.fixture(params=["router1", "node2"])
def entry(cluster, request):
    return cluster.address_of(request.param)


@pytest.fixture
def channel(entry):
    with grpc.insecure_channel(entry, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def number(value):
    return kv.Value(integer=value)


def status_of(call, request):
    with pytest.raises(grpc.RpcError) as raised:
        call(request)
    return raised.value.code().name


def test_kv_stores_and_returns_every_type(channel, users):
    stub, key = KvStub(channel), {"table": users.name, "key": [number(1)]}
    items = [
        kv.Value(),
        kv.Value(boolean=False),
        kv.Value(real=0.0),
        kv.Value(text=""),
        kv.Value(binary=b"\0"),
        kv.Value(timestamp=Timestamp(seconds=-1, nanos=1000)),
        kv.Value(uuid="00000000-0000-0000-0000-000000000007"),
        kv.Value(list=kv.List()),
        kv.Value(mapping=kv.Fields(fields={"null": kv.Value()})),
    ]
    fields = {"id": number(1), "null": kv.Value(), "all": kv.Value(list=kv.List(items=items))}
    version = stub.Put(kv.PutRequest(table=users.name, fields=fields)).version
    assert stub.Get(kv.GetRequest(**key)).row == kv.Row(fields=fields, version=version)
    stub.Delete(kv.DeleteRequest(**key, if_version=version))
    assert not stub.Get(kv.GetRequest(**key)).HasField("row")


def decimal(text):
    return kv.Value(decimal=text)


def set_of(*elements):
    return kv.Value(set=kv.List(items=elements))


def test_kv_passes_decimals_and_sets_exactly(channel, users):
    stub, key = KvStub(channel), {"table": users.name, "key": [number(1)]}
    texts = ["19.90", "-0.00", "1E-999", "9.9E+999", "0." + "123456789" * 4 + "01"]
    fields = {text: decimal(text) for text in texts} | {"id": number(1), "none": set_of()}
    sent = set_of(decimal("10.50"), number(9), decimal("-1"), number(9))
    stub.Put(kv.PutRequest(table=users.name, fields=fields | {"set": sent}))
    in_order = set_of(decimal("-1"), number(9), decimal("10.50"))
    assert dict(stub.Get(kv.GetRequest(**key)).row.fields) == fields | {"set": in_order}
    row = users.get(1)
    assert [repr(row[text]) for text in texts] == [repr(Decimal(text)) for text in texts]
    assert (row["none"], row["set"]) == (set(), {-1, 9, Decimal("10.5")})


def test_kv_refuses_what_is_no_decimal_or_no_set(channel, users):
    texts = ["", " 1", "1\n", "1_0", "1,5", "NaN", "Infinity", "\u0661", "1E+1000", "1" * 39]
    strangers = [kv.Value(boolean=True), kv.Value(), kv.Value(text="1"), set_of()]
    sets = [set_of(number(1), each) for each in strangers]
    sets += [set_of(decimal("1"), kv.Value(real=1)), set_of(kv.Value(real=float("nan")))]
    for value in [*map(decimal, texts), *sets]:
        request = kv.PutRequest(table=users.name, fields={"id": number(1), "v": value})
        assert status_of(KvStub(channel).Put, request) == "INVALID_ARGUMENT"
    assert users.count() == 0


def test_kv_takes_decimals_as_keys_and_bounds(channel, make_table):
    stub, table = KvStub(channel), make_table(range="price:decimal")
    prices = ["-2", "1.5", "1.5" + "0" * 35 + "1", "10"]
    for price in prices:
        stub.Put(kv.PutRequest(table=table.name, fields={"price": decimal(price)}))

    def scan(**bounds):
        rows = stub.Scan(kv.ScanRequest(table=table.name, **bounds)).rows
        return [row.fields["price"].decimal for row in rows]

    assert scan(gt=decimal("1.50"), lte=number(10)) == prices[2:]
    assert scan(prefix=[decimal("15e-1")]) == ["1.5"]
    stub.Delete(kv.DeleteRequest(table=table.name, key=[decimal("1.500")]))
    assert stub.Get(kv.GetRequest(table=table.name, key=[decimal("1E+1")])).HasField("row")
    assert scan(lt=decimal("10")) == [prices[0], prices[2]]


def test_kv_filters_on_paths_decimals_and_sets(channel, users):
    users.put({"id": 1, "price": Decimal("19.90"), "tags": {"a", "b"}, "attrs": {"sizes": ["S"]}})
    users.put({"id": 2, "price": Decimal("19.900000000000000001"), "tags": ["b"], "attrs": None})
    users.put({"id": 3, "attrs.sizes[0]": "M"})
    a, b, small, medium = (kv.Value(text=text) for text in "abSM")

    def scan(field, operator, value):
        where = kv.Where(field=field, operator=operator, value=value)
        return KvStub(channel).Scan(kv.ScanRequest(table=users.name, where=[where]))

    for *where, ids in [
        ("price", "=", decimal("19.9"), {1}),
        ("price", ">", decimal("19.9"), {2}),
        ("tags", "=", set_of(b, a), {1}),
        ("tags", "contains", b, {1, 2}),
        ("attrs.sizes[0]", "!=", small, {2, 3}),
        ("attrs.sizes[0]", "in", set_of(small, medium), {1, 3}),
        ("attrs", "in", kv.Value(list=kv.List(items=[kv.Value()])), {2, 3}),
        ("attrs", "exists", kv.Value(boolean=True), {1, 2}),
        ("attrs", "exists", kv.Value(boolean=False), {3}),
    ]:
        assert {row.fields["id"].integer for row in scan(*where).rows} == ids, where
    for where in [("tags", "in", a), ("tags", "exists", kv.Value()), ("tags", "<", set_of(a))]:
        assert status_of(lambda where: scan(*where), where) == "INVALID_ARGUMENT"


def test_kv_put_can_keep_an_expiry(channel, users):
    def put(ttl):
        KvStub(channel).Put(kv.PutRequest(table=users.name, fields={"id": number(1)}, ttl=ttl))
        return users.get(1).expires_at

    assert put("1h") == put("keep") != put("")


def test_kv_errors_are_statuses(channel, users):
    stub, row = KvStub(channel), {"id": number(1)}
    bad_uuid = row | {"u": kv.Value(uuid="7")}
    for request, code in [
        (kv.PutRequest(table="none", fields=row), "NOT_FOUND"),
        (kv.PutRequest(table=users.name), "INVALID_ARGUMENT"),
        (kv.PutRequest(table=users.name, fields=bad_uuid), "INVALID_ARGUMENT"),
        (kv.PutRequest(table=users.name, fields=row, if_version=1 << 63), "INVALID_ARGUMENT"),
        (kv.PutRequest(table=users.name, fields=row, if_version=5), "FAILED_PRECONDITION"),
    ]:
        assert status_of(stub.Put, request) == code
    assert status_of(stub.Scan, kv.ScanRequest(table=users.name, cursor="x")) == "INVALID_ARGUMENT"
    assert users.count() == 0


def test_kv_pages_end_at_the_limit_or_before_they_grow_too_large(channel, make_table):
    table = make_table(range="id:int", split_at=[3])
    table.put_many({"id": n, "blob": b"x" * (1 << 19) * (n > 4)} for n in range(11))
    request, pages = kv.ScanRequest(table=table.name, gte=number(0), limit=5), []
    while not pages or request.cursor:
        reply = KvStub(channel).Scan(request)
        pages.append([row.fields["id"].integer for row in reply.rows])
        request.cursor = reply.cursor
    assert pages == [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9, 10]]


def test_kv_replies_of_many_small_values_fit_a_default_client(channel, make_table):
    table = make_table(range="id:int")
    # The first two are just under 2 MiB and just over in protobuf, and neither is 1 MiB as a row.
    lists = [[20_000] * 340_000, [20_000] * 349_000 + [0] * 1_000, []]
    table.put_many({"id": n, "v": items} for n, items in enumerate(lists))
    request, pages = kv.ScanRequest(table=table.name), []
    while not pages or request.cursor:
        reply = KvStub(channel).Scan(request)
        pages.append([len(row.fields["v"].list.items) for row in reply.rows])
        request.cursor = reply.cursor
    assert pages == [[340_000], [350_000], [0]]


def field(number, body):
    """Of a protobuf message, with its length in four bytes."""
    length = bytes(len(body) >> 7 * at & 127 | 128 * (at < 3) for at in range(4))
    return bytes([number << 3 | 2]) + length + body


def put_of_list(table, items):
    row = kv.PutRequest(table=table.name, fields={"id": number(1)}).SerializeToString()
    return row + field(2, field(1, b"v") + field(2, field(8, items)))


def test_requests_far_past_the_row_limit_are_refused(channel, users):
    put, null, one = channel.unary_unary("/shardkv.v1.Kv/Put"), b"\n\0", b"\n\2\x10\2"
    for items, code, details in [
        (null * 15_000_000, "RESOURCE_EXHAUSTED", "larger than max"),
        (null * 3_000_000, "INVALID_ARGUMENT", "the request is 6,000,"),
        (one * 1_500_000, "INVALID_ARGUMENT", "a list holds more"),
    ]:
        with pytest.raises(grpc.RpcError, match=details) as raised:
            put(put_of_list(users, items))
        assert raised.value.code().name == code
    assert users.count() == 0


def test_a_command_of_too_many_values_is_refused_before_it_is_decoded(entry):
    with closing(BareSession(entry, 60, service=Service.COMMAND)) as stream:
        stream.send(Call(b"[" + b"[]," * 2_000_000))
        with pytest.raises(InvalidRequest, match="past the limit"):
            stream.receive(bytes)


@pytest.mark.soak
@pytest.mark.parametrize(("item", "value"), [(b"\n\0", None), (b"\n\3\x10\xfe\1", 127)])
def test_the_densest_legal_rows_are_put_and_scanned(entry, users, item, value):
    count = ROW_BYTES_MAX - 20
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 6 << 20)]
    with grpc.insecure_channel(entry, options) as channel:
        channel.unary_unary("/shardkv.v1.Kv/Put")(put_of_list(users, item * count))
        (row,) = KvStub(channel).Scan(kv.ScanRequest(table=users.name)).rows
    assert len(row.fields["v"].list.items) == count
    assert users.get(1)["v"] == [value] * count


def test_undecodable_requests_are_invalid(channel, users):
    named = kv.GetRequest(table=users.name).SerializeToString()
    for method in ("Kv/Get", "Kv/Put", "Kv/Delete", "Kv/Scan"):
        path = f"/shardkv.v1.{method}"
        assert status_of(channel.unary_unary(path), b"\xff\xff") == "INVALID_ARGUMENT"
        assert status_of(channel.stream_unary(path), iter(())) == "INVALID_ARGUMENT"
        for data in (named + field(2, b"\xff"), field(1, b"\xff")):
            assert status_of(channel.unary_unary(path), data) == "INVALID_ARGUMENT"


def test_large_calls_on_one_channel_wait_for_room_and_for_no_stalled_call(channel, users):
    stub, blob, done = KvStub(channel), kv.Value(binary=b"x" * 1_000_000), threading.Event()
    stalled = channel.stream_unary("/shardkv.v1.Kv/Put").future(iter(done.wait, True))
    try:
        rows = [{"id": number(n), "v": blob} for n in range(24)]
        puts = [stub.Put.future(kv.PutRequest(table=users.name, fields=row)) for row in rows]
        assert all(put.result().version for put in puts)
        gets = [stub.Get.future(kv.GetRequest(table=users.name, key=[row["id"]])) for row in rows]
        assert all(get.result().row.fields["v"] == blob for get in gets)
        assert not stalled.done()
    finally:
        done.set()


async def test_a_large_put_gets_through_a_slow_link(cluster, users):
    async def carry(reader, writer, bytes_per_second):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 14):
                await asyncio.sleep(len(data) / bytes_per_second)
                writer.write(data)

    async def link(reader, writer):
        links.append(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection(*split_address(entry))
        await asyncio.gather(carry(reader, far_writer, 250_000), carry(far_reader, writer, 250_000))

    entry = cluster.address_of("node1")
    links, row = [], {"id": number(1), "v": kv.Value(binary=bytes(1_000_000))}
    async with await asyncio.start_server(link, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            put = kv.PutRequest(table=users.name, fields=row)
            reply = await asyncio.to_thread(KvStub(channel).Put, put)
        await asyncio.gather(*links)
    assert users.get(1).version == reply.version


def test_malformed_requests_write_nothing_and_harm_no_node(cluster, entry, channel, users):
    position, body = encode_row(users.schema, {"id": 1})
    # Nothing below is sent twice, so the primary must be serving, and the way to it open.
    KvStub(channel).Get(kv.GetRequest(table=users.name, key=[kv.Value(integer=1)]))
    primary = users.locate(1).primary
    node = next(each.id for each in read_map(entry).nodes.values() if each.name == primary)
    pids = [cluster.pid(name) for name in cluster.names()]

    def writes(request_id=None, **changes):
        write = {"ordinal": 0, "position": position, "kind": Kind.PUT, "body": body} | changes
        return Writes(request_id or new_id(time.time_ns() // 10**6, b"12345678"), [Write(**write)])

    def status(body, node=node):
        with closing(BareSession(entry, 60)) as session:
            return session.ask(Request(node, users.record.layout, body)).status

    too_many_conditions = msgspec.msgpack.encode({"where": [["a", "=", 1, False]] * 101})
    malformed = [
        Writes(bytes(16), []),
        writes(request_id=b"short"),
        writes(kind=9),
        writes(if_version=-2),
        writes(ttl_ms=1 << 63),
        writes(position=b""),
        writes(position=users.schema.position([2])),
        writes(position=b"x" * 600, kind=Kind.DELETE, body=b""),
        writes(body=b"\xc1"),
        writes(body=msgspec.msgpack.encode([1])),
        writes(body=msgspec.msgpack.encode({"id": 1, "n": 1 << 63})),
        writes(body=b"x" * (5 << 20)),
        writes(kind=Kind.UPDATE),
        writes(ordinal=-1),
        ("future",),
        Scan(b"", b"\xff", limit=-1),
        Gets(["text"]),
        Gets([]),
        Gets([b"x" * 600]),
        Scan(b"", b"\xff", where=b"\x01"),
        Scan(b"", b"\xff", where=too_many_conditions),
        Scan(b"", b"\xff", fields=["a"] * 1001),
    ]
    assert list(map(status, malformed)) == [Status.INVALID] * len(malformed)
    assert (status(Gets([]), ""), status(Gets([]), "nobody")) == (Status.INVALID, Status.RETRY)
    with pytest.raises(ConnectionError):
        status(writes(body=b"x" * (9 << 20)))

    assert users.count() == 0
    assert pids == [cluster.pid(name) for name in cluster.names()]
    assert status(writes()) == Status.OK
    assert users.get(1) == {"id": 1}

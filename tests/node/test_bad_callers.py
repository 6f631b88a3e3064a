"""Whatever arrives at a port costs no more than its own connection."""

import asyncio
import logging
import socket
from contextlib import closing, suppress
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from shardkv import Error, F, InvalidRequest
from shardkv_deploy.chaos.probes import BareSession, read_map
from shardkv_gateway.listener import Port
from shardkv_gateway.tokens import Gate
from shardkv_net import commands
from shardkv_net.addresses import split_address
from shardkv_net.credentials import PLAIN
from shardkv_net.feed import MapFeed
from shardkv_net.wire import KNOCK, frame
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.expressions.conditions import encode_where
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.protocol import Service
from shardkv_proto.records import Node, encode_record, key_of
from shardkv_proto.reports import queries as queries
from shardkv_proto.requests import (
    Changes,
    CheckIndex,
    Flush,
    Gets,
    Hello,
    Now,
    Query,
    Request,
    Scan,
    Writes,
)
from shardkv_server import peers
from tests.expressions.excesses import (
    CONDITIONS_PAST_LIMITS,
    PROJECTIONS_PAST_LIMITS,
    UPDATES_PAST_LIMITS,
)


def raw_frame(body):
    return len(body).to_bytes(4) + body


BAD_FRAMES = [
    raw_frame(b"\xc1"),
    raw_frame(b"\xa1\xff"),
    raw_frame(b"\x91" * 10_000),
    raw_frame(b"\x92\xa1a\xdd\xff\xff\xff\xff"),  # Four billion messages, and none of them there.
    raw_frame(b"\x94\xa1a\x01\x92\xa4gets\xdd\xff\xff\xff\xff"),
    frame(("a", [["future", 1]])),
    frame({"service": 7}),
    b"\xff\xff\xff\xff",
]


@pytest.fixture
def table(cluster, db, name):
    """Afterwards every process is the same one, and serves."""
    pids = list(map(cluster.pid, cluster.names()))
    table = db.create_table(name, hash="id:int", sort="n:int", partitions=3)
    table.put_many({"id": n % 9, "n": n, "v": [n, str(n), None][n % 3]} for n in range(30))
    yield table
    assert table.count() == 30
    assert list(map(cluster.pid, cluster.names())) == pids


def test_bad_frames_end_their_connection(cluster, table):
    map = read_map(cluster.address_of("router1"))
    for member in (map.controller, next(iter(map.nodes.values()))):
        for address in (member.address, member.peer_address):
            for service in (None, "session", "replication"):
                hello = frame(Hello(service, {})) if service else b""
                for bad in BAD_FRAMES:
                    with socket.create_connection(split_address(address), 20) as connection:
                        connection.sendall(KNOCK + hello + bad)
                        with suppress(ConnectionResetError):
                            heard = b"".join(iter(lambda: connection.recv(1 << 16), b""))
                            assert not heard.endswith(bytes(4 * 20))  # Beats of a long silence.
            with closing(BareSession(address, 60)) as session:
                assert not session.greeting.refusal


async def test_bad_queries_are_answered_with_errors(cluster, table):
    node = next(iter(read_map(cluster.address_of("router1")).nodes.values()))
    asked = [queries.CheckCopy(-1), queries.Sift(1 << 70), queries.FindSplit(-1, "load")]
    texts = [b"", b"\xff", b"[" * 10_000, b'{"type":"Future"}', *map(msgspec.json.encode, asked)]
    errors = []
    for text in texts:
        with pytest.raises(Error) as raised:
            await commands.send([node.peer_address], PLAIN, Service.NODE, commands.Call(text))
        errors.append(raised.type.__name__)
    assert errors == ["InvalidRequest"] * 4 + ["Unavailable"] * 3


@pytest.mark.parametrize("service", ["command", "controller", "heartbeats", "clock"])
def test_a_bad_message_in_a_stream_is_answered_with_an_error(cluster, service):
    address = read_map(cluster.address_of("router1")).controller.peer_address
    for bad in BAD_FRAMES[:-1]:
        with closing(BareSession(address, 60, service=service)) as stream:
            stream.socket.sendall(bad)
            with pytest.raises(InvalidRequest, match="malformed"):
                stream.receive(bytes)


def test_rows_and_filters_past_the_limit_are_refused_before_they_are_decoded(cluster, table):
    dense = b"\x81\xa1v\xdd" + (4_000_000).to_bytes(4) + b"\x80" * 4_000_000
    write = Write(0, table.schema.position([1, 1]), Kind.PUT, dense)
    with closing(BareSession(cluster.address_of("node1"), 60)) as session:
        for body, refusal in [
            (Writes(bytes(16), [write]), "a write is 4,000,008 bytes"),
            (Scan(b"", END, where=dense), "the expression is 4,000,008 bytes encoded"),
        ]:
            reply = session.ask(Request(session.greeting.node, table.record.layout, body))
            assert (reply.status, reply.message.partition(";")[0]) == (Status.INVALID, refusal)


def test_a_node_holds_expressions_to_their_limits_itself(cluster, table):
    position, row = encode_row(table.schema, {"id": 1, "n": 1})
    before, bodies = table.get((1, 1)), []
    for where in CONDITIONS_PAST_LIMITS.values():
        erase = Erase(END, where).encode()
        writes = [Write(0, position, Kind.PUT, row, where=where), Write(0, b"", Kind.ERASE, erase)]
        bodies += [Scan(b"", END, where=where), *(Writes(bytes(16), [each]) for each in writes)]
    for update in UPDATES_PAST_LIMITS.values():
        bodies.append(Writes(bytes(16), [Write(0, position, Kind.UPDATE, update)]))
    bodies += [Scan(b"", END, fields=fields) for fields in PROJECTIONS_PAST_LIMITS.values()]
    with closing(BareSession(cluster.address_of("node1"), 60)) as session:
        for body in bodies:
            reply = session.ask(Request(session.greeting.node, table.record.layout, body))
            assert reply.status == Status.INVALID
            assert "limit" in reply.message or "too large" in reply.message
    assert table.get((1, 1)).version == before.version


def test_reads_at_the_edges_of_every_field_are_answered(cluster, table):
    table.create_index("by_v", on="n:int", scope="local")
    record = read_map(cluster.address_of("router1")).table(table.name)
    pick, counts = Random(1).choice, [0, 1, (1 << 32) - 1]
    real = table.schema.position([1, 1])
    edges = [b"", b"\0", real[:3], real[:8], real, real + b"\0", END[:-1], END, bytes(len(END))]
    operands = [None, float("inf"), [[]], {"": {}}, b"", "", True]
    filters = [b"", b"\x80", *(encode_where(F("v") != each) for each in operands)]

    versions = [0, 1, record.created, table.get((1, 1)).version, (1 << 63) - 1]

    def interval():
        return tuple(sorted([pick(edges), pick(edges)]))

    def scan():
        flags = [pick([False, True]) for _ in range(3)]
        fields = pick([(), [""], ["v", "v"]])
        return Scan(*interval(), flags[0], pick(counts), pick(filters), fields, *flags[1:])

    def index():
        return pick([record.indexes[0].id, *counts])

    makers = [
        scan,
        lambda: Gets([pick(edges), pick(edges)], pick([False, True])),
        lambda: Query(index(), [interval()], scan()),
        lambda: Gets([pick(edges), pick(edges)], at=pick(versions)),
        lambda: replace(scan(), at=pick(versions)),
        lambda: Now([interval()]),
        lambda: Changes(
            [interval()],
            pick(versions),
            pick(edges),
            pick(versions),
            pick(versions),
            0,
            pick(counts),
        ),
        lambda: CheckIndex(index(), pick([b"", b"\0", b"\1", b"\xff"]) + pick(edges)),
        lambda: Flush(index(), [interval()], pick([(), [(pick(edges), pick(edges))]])),
    ]
    with closing(BareSession(cluster.address_of("node1"), 60)) as session:
        node = session.greeting.node
        requests = (Request(node, record.layout, pick(makers)()) for _ in range(2_000))
        statuses = {session.ask(request).status for request in requests}
    assert statuses == {Status.OK, Status.INVALID, Status.RETRY, Status.GONE, Status.FUTURE}


async def test_why_replication_was_refused_is_logged_once(caplog):
    port, map = Port("127.0.0.1:0", PLAIN, Gate(MapFeed())), ClusterMap()
    node = Node(id="b", name="b", zone="", address="", peer_address=port.address, version="")
    map.apply(1, {key_of(node): encode_record(node)})
    sender = peers.Peers("a", map, PLAIN, print)
    await port.start()
    try:
        for _ in range(3):
            sender.send("b", [])
            await asyncio.wait([sender._streams["b"].task])
    finally:
        await port.stop(None)
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert warnings == [
        f"cannot replicate to b at {port.address}: this address has no such service"
    ]

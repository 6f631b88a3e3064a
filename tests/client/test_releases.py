"""Meeting 0.1.0, whose bytes these are: each side fails at once, and says why."""

import asyncio
import socket
import subprocess
import sys

import grpc
import msgspec
import pytest

import shardkv
from shardkv_gateway.timekeeping import keep_time
from shardkv_net.addresses import split_address
from shardkv_net.clock import SystemClock
from shardkv_net.credentials import PLAIN
from shardkv_proto.cluster.clock import SteadyClock

HEADER = ("shardkv-protocol", "1-1 0.1.0")
HELLO = b"S\0\0\x006\x82\xa7service\xa7session\xa8metadata\x81\xb0shardkv-protocol\xa91-1 0.1.0"
GREETING = (
    b"\x83\xa4node\xa0\xa7refusal\xd9_this client (shardkv 0.2.0) is too new for the server "
    b"(shardkv 0.1.0): upgrade the server first\xa9is_denied\xc2"
)
TOO_OLD = "this program (shardkv 0.1.0) is too old for the server"
TOO_NEW = r"is too new for the server \(shardkv 0.1.0\)"


@pytest.mark.parametrize("entry", ["router1", "node1"])
def test_its_clients_and_members_are_told_to_upgrade(cluster, entry):
    address = cluster.address_of(entry)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in ("Introduce", "WatchMap", "Admin"):
            with pytest.raises(grpc.RpcError) as raised:
                channel.unary_unary(f"/shardkv.v1.Cluster/{method}")(b"", metadata=[HEADER])
            assert raised.value.code() == grpc.StatusCode.FAILED_PRECONDITION
            assert raised.value.details().startswith(TOO_OLD)
    with socket.create_connection(split_address(address), 30) as session:
        session.sendall(HELLO)
        stream = session.makefile("rb")
        greeting = msgspec.msgpack.decode(stream.read(int.from_bytes(stream.read(4))))
    assert greeting["is_denied"]
    assert greeting["refusal"].startswith(TOO_OLD)


@pytest.fixture
async def old_server():
    async def refuse(reader, writer):
        await reader.readexactly(int.from_bytes((await reader.readexactly(5))[1:]))
        writer.write(len(GREETING).to_bytes(4) + GREETING)
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_a_client_does_not_wait_for_its_timeout(old_server):
    async with shardkv.aio.connect(old_server, timeout=3600) as db:
        for call in (db.status, db.tables):
            with pytest.raises(shardkv.Denied, match=TOO_NEW):
                await call()


async def test_a_node_exits(old_server, tmp_path):
    options = ["--name=n", "--listen=127.0.0.1:0", f"--data={tmp_path}", f"--routers={old_server}"]
    command = [sys.executable, "-m", "shardkv_cli", "node", *options]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(b"error: cannot join the router at")


async def test_no_member_goes_on_under_its_controller(old_server, scripted):
    cluster, replace = scripted.feed.map.cluster, msgspec.structs.replace
    controller = replace(cluster.routers[0], peer_address=old_server)
    scripted.publish(replace(cluster, routers=(controller,)))
    with pytest.raises(shardkv.Error, match=TOO_NEW):
        await keep_time(scripted.feed, SteadyClock(SystemClock()), None, PLAIN)

"""How a node or a router keeps its count of the cluster's time (`shardkv_proto.clock`)."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import grpc
import msgspec

from shardkv_net.credentials import Credentials
from shardkv_net.feed import MapFeed
from shardkv_net.transport import open_channel
from shardkv_proto.clock import DELAY_S_MAX, Reading, SteadyClock, TimeAnswer
from shardkv_proto.errors import UNDECODABLE
from shardkv_proto.v1.peer_pb2 import Frame
from shardkv_proto.v1.peer_pb2_grpc import RouterPeerStub

_RECONNECT_S = 0.1


async def keep_time(
    feed: MapFeed, steady: SteadyClock, read: Callable[[], Reading], credentials: Credentials
) -> NoReturn:
    """Compare `steady` with whichever router is the controller, and pass it on to the feed."""
    feed.forget_clock()
    while True:
        if not (controller := feed.map.controller):
            await feed.changed()
            continue
        async with open_channel(controller.peer_address, credentials) as channel:
            stub = RouterPeerStub(channel)
            with suppress(grpc.aio.AioRpcError, grpc.aio.InternalError, TimeoutError, *UNDECODABLE):
                while feed.map.controller == controller:
                    asked_at, frame = steady.clock.now(), Frame(body=msgspec.msgpack.encode(read()))
                    async with asyncio.timeout(2 * DELAY_S_MAX):  # gRPC's own goes by the date.
                        reply = await stub.SyncClock(frame, metadata=credentials.metadata)
                    steady.take(msgspec.msgpack.decode(reply.body, type=TimeAnswer), asked_at)
                    if steady.is_told and (cluster := feed.map.cluster):
                        feed.set_clock(steady.now_ms() + cluster.steps.request_ms)
                    await asyncio.sleep(steady.pause_s)
        await asyncio.sleep(_RECONNECT_S)

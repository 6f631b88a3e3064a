"""How a node or a router keeps its count of the cluster's time (`shardkv_proto.cluster.clock`)."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from shardkv_net.credentials import Credentials
from shardkv_net.dialing import Incompatible
from shardkv_net.feed import MapFeed
from shardkv_net.streams import open_stream
from shardkv_net.wire import Broken
from shardkv_proto.cluster.clock import DELAY_S_MAX, Reading, SteadyClock, TimeAnswer
from shardkv_proto.errors import Error
from shardkv_proto.protocol import Service

_RECONNECT_S = 0.1


async def keep_time(
    feed: MapFeed, steady: SteadyClock, read: Callable[[], Reading], credentials: Credentials
) -> NoReturn:
    """Compare `steady` with whichever router is the controller, and pass it on to the feed.

    Raises if that router runs a release that this one cannot talk to.
    """
    feed.forget_clock()
    while True:
        if not (controller := feed.map.controller):
            await feed.changed()
            continue
        try:
            async with open_stream(controller.peer_address, credentials, Service.CLOCK) as stream:
                while feed.map.controller == controller:
                    asked_at = steady.clock.now()
                    stream.send(read())
                    async with asyncio.timeout(2 * DELAY_S_MAX):
                        steady.take(await stream.receive(TimeAnswer), asked_at)
                    if steady.is_told and (cluster := feed.map.cluster):
                        feed.set_clock(steady.now_ms() + cluster.steps.request_ms)
                    await asyncio.sleep(steady.pause_s)
        except Incompatible as error:
            raise Error(
                f"cannot work with the controller at {controller.address}: {error}"
            ) from None
        except (Broken, Error, TimeoutError):
            await asyncio.sleep(_RECONNECT_S)

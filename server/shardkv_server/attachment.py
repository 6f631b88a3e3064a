"""What a node sends to whichever router is the controller: heartbeats, requests and its clocks."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from types import NoneType
from typing import NoReturn

from msgspec.structs import replace

from shardkv_gateway.timekeeping import keep_time
from shardkv_net.credentials import Credentials
from shardkv_net.streams import open_stream
from shardkv_net.wire import Broken
from shardkv_proto.cluster.control import HEARTBEAT_INTERVAL_S, Heartbeat
from shardkv_proto.cluster.host import boot_id
from shardkv_proto.errors import Denied, Error
from shardkv_proto.protocol import Service
from shardkv_proto.records import Node, NodeState
from shardkv_server.driver import Driver

RECONNECT_S = 0.1
HANDOVER_S_MAX = 5.0

log = logging.getLogger(__name__)


class Attachment:
    def __init__(self, driver: Driver, record: Node, credentials: Credentials) -> None:
        self._credentials = credentials
        self._driver = driver
        self._map = driver.feed.map
        self._record = record
        self._attached_to: str | None = None
        self._stopping = False
        driver.feed.listeners.append(lambda *_: self._on_map())

    async def run(self) -> None:
        """Until cancelled. Raises if the controller turns the node away for good."""
        tasks = [asyncio.create_task(work) for work in (self._keep_time(), self._stay_attached())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _keep_time(self) -> NoReturn:
        node = self._driver.node
        node.clock.recall(boot_id())
        await keep_time(self._driver.feed, node.clock, node.read_clocks, self._credentials)

    async def _stay_attached(self) -> NoReturn:
        complaint = None
        while True:
            if address := self._controller_address():
                details = await self._attach(address)
                if details != complaint:
                    log.info("not attached to the controller at %s: %s", address, details)
                complaint = details
            await _at_most(RECONNECT_S, self._driver.feed.changed())

    async def hand_over(self) -> None:
        """Have the controller move this node's duties away, for as long as that can help."""
        self._stopping = True
        self._driver.has_news.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(HANDOVER_S_MAX):
                while self._attached_to and self._driver.feed.live and self._has_duties():
                    await _at_most(RECONNECT_S, self._driver.feed.changed())

    def _has_duties(self) -> bool:
        me, runtime = self._record.id, self._driver.node.runtime
        records = (replica.copy.record for replica in self._driver.node.partitions.values())
        return runtime.is_up(me) or any(
            record.primary == me and any(map(runtime.is_up, record.in_sync)) for record in records
        )

    def _controller_address(self) -> str | None:
        return self._map.controller.peer_address if self._map.controller else None

    def _on_map(self) -> None:
        if self._attached_to != self._controller_address():
            self._driver.has_news.set()

    async def _attach(self, address: str) -> str:
        """Send heartbeats for as long as a router takes them. Returns why that ended."""
        news = self._driver.has_news
        try:
            async with open_stream(address, self._credentials, Service.HEARTBEATS) as stream:
                # The controller answers through the map. Here it sends nothing but a refusal.
                ending = asyncio.create_task(stream.receive(NoneType))
                ending.add_done_callback(lambda _: news.set())
                try:
                    while not ending.done() and address == self._controller_address():
                        news.clear()
                        stream.send(self._heartbeat())
                        self._attached_to = address
                        await _at_most(HEARTBEAT_INTERVAL_S, news.wait())
                finally:
                    self._attached_to = None
                    ended_by = None if ending.cancel() else ending.exception()
                if ended_by:
                    raise ended_by
        except Denied as error:
            raise Error(str(error)) from None
        except (Broken, Error) as error:
            return str(error)
        return "another router has been elected"

    def _heartbeat(self) -> Heartbeat:
        fault = self._driver.fault
        state: NodeState = "stopping" if self._stopping else "faulty" if fault else "up"
        return self._driver.node.heartbeat(replace(self._record, state=state, fault=fault))


async def _at_most(seconds: float, waiting: Awaitable[object]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await waiting

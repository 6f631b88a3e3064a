"""Asks the nodes for the statistics and the boundaries that the controller's core wants."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from shardkv_proto.errors import Error
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import FindSplit, SplitReport
from shardkv_router.controller import Controller
from shardkv_router.peers import Peers

BOUNDARIES_AWAITED_S = 2.0  # A slower answer still counts, whenever it comes.
VERSIONS_AWAITED_S = 0.5
_NO_LAYOUT = 0


class Poller:
    def __init__(self, core: Controller, peers: Peers, wake: Callable[[], None]) -> None:
        self._peers = peers
        self._core = core
        self._wake = wake
        self._asking: dict[FindSplit, asyncio.Task[None]] = {}

    async def run(self) -> NoReturn:
        try:
            while True:
                await self.poll()
                rested_s = 0.0
                while rested_s < self._core.poll_interval_s:  # Which shortens once a plan runs.
                    rested_s += await asyncio.sleep(0.2, result=0.2)
        finally:
            for task in self._asking.values():
                task.cancel()

    async def poll(self) -> None:
        reports = await self._peers.inspect_nodes(self._core.map)
        for node, question in self._core.take_reports(reports):
            if question not in self._asking:
                self._asking[question] = asyncio.create_task(self._ask(node, question))
        if self._asking:
            await asyncio.wait(self._asking.values(), timeout=BOUNDARIES_AWAITED_S)
        self._core.end_poll()
        self._wake()

    async def poll_versions(self) -> None:
        reports = await self._peers.inspect_nodes(self._core.map, _NO_LAYOUT, VERSIONS_AWAITED_S)
        self._core.take_versions(reports)

    async def _ask(self, node: StorageId, question: FindSplit) -> None:
        try:
            with suppress(Error):  # The core asks again if it still wants to know.
                report = await self._peers.query(self._core.map.nodes[node], question, SplitReport)
                self._core.take_boundary(question, report.boundary)
                self._wake()
        finally:
            del self._asking[question]

"""Questions for nodes and commands for the controller, on their peer addresses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import grpc
import msgspec

from shardkv.internal.commands import read_answer
from shardkv.internal.credentials import Credentials
from shardkv.internal.transport import describe, open_channel
from shardkv_proto.admin import Command
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import Error, OutcomeUnknown, Unavailable
from shardkv_proto.inquiries import Inquiry, Inspect, NodeReport
from shardkv_proto.records import Node, Router, StorageId
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.peer_pb2_grpc import NodePeerStub, RouterPeerStub

T = TypeVar("T")

INSPECT_WITHIN_S = 2.0


class Peers:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._metadata = credentials.metadata

    async def inquire(self, node: Node, inquiry: Inquiry, answer_type: type[T]) -> T:
        """Takes as long as the node does, unless it freezes or goes away."""
        async with self._connected(node.peer_address, f"node {node.name}") as channel:
            try:
                answer = await NodePeerStub(channel).Inquire(
                    _encode(inquiry), metadata=self._metadata
                )
            except grpc.aio.AioRpcError as error:
                raise Unavailable(f"node {node.name} did not answer: {describe(error)}") from None
        return read_answer(answer, answer_type)

    async def inspect_nodes(
        self, cluster_map: ClusterMap, layout: int | None = None, within_s: float = INSPECT_WITHIN_S
    ) -> dict[StorageId, NodeReport]:
        """The reports of those running nodes that answer in time."""
        reports = {}

        async def inspect(node: Node) -> None:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(within_s):
                    reports[node.id] = await self.inquire(node, Inspect(layout), NodeReport)

        running = [
            node for node in cluster_map.nodes.values() if node.state not in ("down", "retired")
        ]
        await asyncio.gather(*map(inspect, running))
        return reports

    async def pass_on(self, controller: Router, command: Command[Any]) -> object:
        who = f"the controller ({controller.address})"
        async with self._connected(controller.peer_address, who) as channel:
            try:
                answer = await RouterPeerStub(channel).Admin(
                    _encode(command), metadata=self._metadata
                )
            except grpc.aio.AioRpcError as error:
                raise OutcomeUnknown(f"{who} did not answer: {describe(error)}") from None
        return read_answer(answer, command.answer_type())

    @asynccontextmanager
    async def _connected(self, address: str, who: str) -> AsyncIterator[grpc.aio.Channel]:
        """Connecting first tells a call that was never sent from one that is in doubt."""
        async with open_channel(address, self._credentials) as channel:
            while (
                state := channel.get_state(try_to_connect=True)
            ) != grpc.ChannelConnectivity.READY:
                if state == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                    raise Unavailable(f"{who} cannot be reached at {address}")
                await channel.wait_for_state_change(state)
            yield channel


def _encode(command: msgspec.Struct) -> pb.Command:
    return pb.Command(json=msgspec.json.encode(command))

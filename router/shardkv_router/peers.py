"""Questions for nodes and commands for the controller, on their peer addresses."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import grpc
import msgspec

from shardkv_net.commands import connects, read_answer
from shardkv_net.credentials import Credentials
from shardkv_net.transport import describe, open_channel
from shardkv_proto.admin import Command
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import Error, OutcomeUnknown, Unavailable
from shardkv_proto.inquiries import Inquiry, Inspect, NodeReport
from shardkv_proto.records import Node, Router, StorageId
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.peer_pb2_grpc import NodePeerStub, RouterPeerStub

K = TypeVar("K")
T = TypeVar("T")

ANSWER_WITHIN_S = 2.0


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

    async def inquire_each(
        self,
        questions: Mapping[K, tuple[Node, Inquiry]],
        answer_type: type[T],
        within_s: float = ANSWER_WITHIN_S,
    ) -> dict[K, T]:
        """The answers that come in time."""
        answers = {}

        async def ask(key: K) -> None:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(within_s):
                    answers[key] = await self.inquire(*questions[key], answer_type)

        await asyncio.gather(*map(ask, questions))
        return answers

    async def inspect_nodes(
        self, cluster_map: ClusterMap, layout: int | None = None, within_s: float = ANSWER_WITHIN_S
    ) -> dict[StorageId, NodeReport]:
        questions = for_all_nodes(cluster_map, Inspect(layout, cluster_map.revision))
        return await self.inquire_each(questions, NodeReport, within_s)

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
        async with open_channel(address, self._credentials) as channel:
            if not await connects(channel):
                raise Unavailable(f"{who} cannot be reached at {address}")
            yield channel


def for_all_nodes(
    cluster_map: ClusterMap, inquiry: Inquiry
) -> dict[StorageId, tuple[Node, Inquiry]]:
    return {node.id: (node, inquiry) for node in cluster_map.running_nodes()}


def _encode(command: msgspec.Struct) -> pb.Command:
    return pb.Command(json=msgspec.json.encode(command))

"""Questions for nodes and commands for the controller, on their peer addresses."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from shardkv_net import commands
from shardkv_net.credentials import Credentials
from shardkv_proto.admin import Command
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import Error, OutcomeUnknown, Unavailable
from shardkv_proto.protocol import Service
from shardkv_proto.records import Node, Router, StorageId
from shardkv_proto.reports.queries import Inspect, NodeQuery, NodeReport

K = TypeVar("K")
T = TypeVar("T")

ANSWER_WITHIN_S = 2.0


class Peers:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def query(self, node: Node, query: NodeQuery, answer_type: type[T]) -> T:
        """Takes as long as the node does, unless it freezes or goes away."""
        who, call = f"node {node.name}", commands.Call(msgspec.json.encode(query))
        try:
            return await self._call(who, node.peer_address, Service.NODE, call, answer_type)
        except OutcomeUnknown as error:  # A question leaves nothing in doubt.
            raise Unavailable(str(error)) from None

    async def query_each(
        self,
        questions: Mapping[K, tuple[Node, NodeQuery]],
        answer_type: type[T],
        within_s: float = ANSWER_WITHIN_S,
    ) -> dict[K, T]:
        """The answers that come in time."""
        answers = {}

        async def ask(key: K) -> None:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(within_s):
                    answers[key] = await self.query(*questions[key], answer_type)

        await asyncio.gather(*map(ask, questions))
        return answers

    async def inspect_nodes(
        self, cluster_map: ClusterMap, layout: int | None = None, within_s: float = ANSWER_WITHIN_S
    ) -> dict[StorageId, NodeReport]:
        questions = for_all_nodes(cluster_map, Inspect(layout, cluster_map.revision))
        return await self.query_each(questions, NodeReport, within_s)

    async def pass_on(
        self, controller: Router, command: Command[Any], caller: Caller | None
    ) -> object:
        who, address = f"the controller ({controller.address})", controller.peer_address
        call = commands.Call(msgspec.json.encode(command))
        if caller:
            call = replace(call, caller=caller.token, address=caller.address, id=caller.id)
        return await self._call(who, address, Service.CONTROLLER, call, command.answer_type())

    async def _call(
        self, who: str, address: str, service: Service, call: commands.Call, answer_type: type[T]
    ) -> T:
        answer = await commands.send([address], self._credentials, service, call, who)
        return msgspec.json.decode(answer, type=answer_type)


def for_all_nodes(
    cluster_map: ClusterMap, query: NodeQuery
) -> dict[StorageId, tuple[Node, NodeQuery]]:
    return {node.id: (node, query) for node in cluster_map.running_nodes()}

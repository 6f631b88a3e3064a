"""The controller's core with simulated nodes: its own CPU time, without network or ZooKeeper."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from benchmarks.growth.findings import Finding, Findings, Scale
from shardkv_proto import __version__
from shardkv_proto.admin import Command, CreateTable, MakePlan
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import HEARTBEAT_INTERVAL_S, Heartbeat
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import Error
from shardkv_proto.records import Cluster, Node, is_map_key
from shardkv_proto.reports.queries import CopyReport, NodeReport
from shardkv_router.controller import Controller
from shardkv_router.controller.members.liveness import TICK_S

T = TypeVar("T")

_CLUSTER = Cluster(id="simulated", metadata="memory", default_replicas=3)
_PARTITION_BYTES = 32_000_000
_IDLE_S = 10


class Simulation:
    def __init__(self) -> None:
        self.records: dict[str, bytes] = {}
        self.writes = 0
        self.written_bytes = 0
        self.nodes: dict[str, Node] = {}
        self.now = 0.0
        self.core = Controller(0, {}, self.now)
        self.core.describe(_CLUSTER)
        self.settle()

    def settle(self) -> dict[int, object]:
        """Every write succeeds at once."""
        answers = {}
        while decision := self.core.decide():
            self.records.update(decision.changes)
            self.writes += bool(decision.changes)
            self.written_bytes += sum(map(len, decision.changes.values()))
            self.core.committed(decision)
            answers.update(decision.answers)
        return answers

    def join(self, count: int) -> None:
        for number in range(len(self.nodes), len(self.nodes) + count):
            name = f"node{number}"
            self.nodes[name] = Node(
                id=name, name=name, zone="", address=name, peer_address=name, version=__version__
            )
        self.idle(HEARTBEAT_INTERVAL_S)

    def idle(self, seconds: float) -> None:
        for tick in range(round(seconds / TICK_S)):
            if tick % round(HEARTBEAT_INTERVAL_S / TICK_S) == 0:
                for node in self.nodes.values():
                    if refusal := self.core.heartbeat(0, Heartbeat(_CLUSTER.id, node)):
                        raise Error(refusal.reason)
            self.now += TICK_S
            self.core.tick(self.now)
            self.settle()

    def order(self, command: Command[T]) -> T:
        assert isinstance(command, CreateTable | MakePlan)
        ticket = self.core.submit(command)
        if ticket not in (answers := self.settle()):  # A plan waits for fresh statistics.
            self.poll(self.reports())
            answers = self.settle()
        if not isinstance(answer := answers.get(ticket), kind := command.answer_type()):
            raise Error(f"the controller gave no {kind.__name__}, but {answer!r}")
        return answer  # type: ignore[return-value]

    def reports(self) -> dict[str, bytes]:
        copies: dict[str, list[CopyReport]] = {node: [] for node in self.nodes}
        for each in self.core.map.partitions.values():
            for node in filter(copies.__contains__, each.replicas):
                serving = node == each.primary
                copies[node].append(
                    CopyReport(each.id, "whole", 1, _PARTITION_BYTES, True, serving)
                )
        return {
            node: msgspec.json.encode(NodeReport(self.writes, 0, 1 << 40, 1 << 40, held))
            for node, held in copies.items()
        }

    def poll(self, reports: dict[str, bytes]) -> None:
        decode = partial(msgspec.json.decode, type=NodeReport)
        self.core.take_reports({node: decode(report) for node, report in reports.items()})
        self.core.end_poll()

    def lose_a_node(self) -> None:
        lost, _ = self.nodes.popitem()
        self.core.closed(lost, 0, self.now)
        self.settle()
        if any(each.primary == lost for each in self.core.map.partitions.values()):
            raise Error("a dead node still leads a partition")


def _cpu_ms(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return 1e3 * (time.process_time() - began)


async def controller(scale: Scale) -> Findings:
    nodes, count = scale.of(100, least=4), scale.of(10_000, least=12)
    world = Simulation()
    world.join(nodes)
    create = CreateTable("t", Schema.parse("key:str", None, None), "create", partitions=count)
    title = f"controller, {nodes} nodes: creating {count:,} partitions"
    yield Finding(title, _cpu_ms(partial(world.order, create)), "ms")

    idle_ms = _cpu_ms(partial(world.idle, _IDLE_S))
    yield Finding("heartbeats and ticks", idle_ms / _IDLE_S / 10, "% of a core")
    poll_ms = _cpu_ms(partial(world.poll, world.reports())) + _cpu_ms(world.settle)
    yield Finding(f"a poll, due every {world.core.poll_interval_s:g} s", poll_ms, "ms")

    public = {key: data for key, data in world.records.items() if is_map_key(key)}
    yield Finding("the whole map", sum(map(len, public.values())) / 1e6, "MB")
    yield Finding(
        "reading it, in a new client", _cpu_ms(lambda: ClusterMap().apply(1, public)), "ms"
    )
    takeover_ms = _cpu_ms(lambda: Controller(world.writes, world.records, 0).decide())
    yield Finding("taking over, in a new controller", takeover_ms, "ms")

    world.join(1)
    yield Finding("a plan for a new node", _cpu_ms(partial(world.order, MakePlan("plan"))), "ms")

    world.nodes = dict(reversed(world.nodes.items()))  # The one to go must hold partitions.
    writes, written_bytes = world.writes, world.written_bytes
    yield Finding("failing a node over", _cpu_ms(world.lose_a_node), "ms")
    yield Finding("its metadata writes", world.writes - writes, "writes")
    changed_kb = (world.written_bytes - written_bytes) / 1e3
    yield Finding("its changes, which every node and client is sent", changed_kb, "kB")

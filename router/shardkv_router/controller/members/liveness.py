"""Which nodes are alive, as far as this controller can tell.

Silence is measured on a clock that only advances while the controller is running, so its own
pauses are never held against a node. A new controller trusts the map's record of each node, and
starts counting from nothing.
"""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import NODE_SILENCE_MAX_S, RETIRED, Heartbeat
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Node, NodeState, StorageId, encode_record
from shardkv_router.controller.members.slowness import Slowness

TICK_S = 0.1
POSITIONS_EVERY_S = 5.0  # How far each node has synced is recorded so often, and with any change.
_STEP_MAX_S = 0.5  # A longer gap between ticks means that the controller was not running.
_WAKING_S = 1.0  # For so long after that, a closed stream may be a node that gave up on us.
_NODE_RECORD_BYTES_MAX = 8_000
_RUNNING = ("up", "stopping", "faulty")


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a node's stream must be ended. Unless it is `final`, the node may try again."""

    reason: str
    final: bool = False


@dataclass(slots=True)
class Member:
    node: Node  # As it should be recorded.
    heard_at: float
    up_since: float
    stream: int = -1
    attached: bool = False
    synced: tuple[int, int] = (0, 0)  # The furthest that it has said.


class Liveness:
    def __init__(self, cluster_map: ClusterMap, now: float) -> None:
        self.members: dict[StorageId, Member] = {}
        self.clock = 0.0
        # The reader clears these.
        self.changed = False  # A member has, in a way that may concern its partitions.
        self.advanced = False  # One has only synced more of its log.
        self._map = cluster_map
        self._ticked_at = now
        self._awake_from = 0.0
        self._slowness = Slowness()
        self._positions_due_at = 0.0

    def is_up(self, node: StorageId) -> bool:
        return node in self.members and self.members[node].node.state == "up"

    def is_slow(self, node: StorageId) -> bool:
        return node in self.members and self.members[node].node.slow

    def name(self, node: StorageId) -> str:
        return self.members[node].node.name if node in self.members else node

    def state(self, node: StorageId) -> NodeState:
        return self.members[node].node.state if node in self.members else "retired"

    def down_for(self, node: StorageId) -> float:
        return self.clock - self.members[node].heard_at if self.state(node) == "down" else 0.0

    def all_nodes(self) -> list[Node]:
        return sorted((m.node for m in self.members.values()), key=lambda n: (n.name, n.id))

    def nodes(self) -> list[Node]:
        """Every node that is not retired, by name."""
        return [node for node in self.all_nodes() if node.state != "retired"]

    def learn(self, node: Node) -> None:
        if node.id not in self.members or node.state == "retired":
            self.members[node.id] = Member(node, self.clock, self.clock, synced=node.synced)
            self.changed = True

    def tick(self, now: float) -> None:
        step, self._ticked_at = max(now - self._ticked_at, 0.0), now
        self.clock += min(step, _STEP_MAX_S)
        if step > _STEP_MAX_S:
            self._awake_from = self.clock + _WAKING_S
        for member in self.members.values():
            if member.node.state in _RUNNING and self.clock - member.heard_at > NODE_SILENCE_MAX_S:
                self._record(member, replace(member.node, state="down"))
        self._judge_speeds()
        if self.clock >= self._positions_due_at:
            self._positions_due_at = self.clock + POSITIONS_EVERY_S
            for member in self.members.values():
                if member.synced != member.node.synced:
                    member.node, self.advanced = replace(member.node, synced=member.synced), True

    def _judge_speeds(self) -> None:
        nodes = [member.node for member in self.members.values() if member.node.state != "retired"]
        were_slow = {node.id for node in nodes if node.slow}
        slow = self._slowness.judge({node.id: node.host for node in nodes}, were_slow, self.clock)
        for member in map(self.members.__getitem__, slow ^ were_slow):
            self._record(member, replace(member.node, slow=not member.node.slow))

    def closed(self, node: StorageId, stream: int, now: float) -> None:
        self.tick(now)
        member = self.members.get(node)
        if member and member.stream == stream and member.attached:
            member.attached = False
            if member.node.state in _RUNNING and self.clock >= self._awake_from:
                self._record(member, replace(member.node, state="down"))

    def hear(self, stream: int, beat: Heartbeat) -> Refusal | None:
        node = beat.node
        if refusal := self._check(beat):
            return refusal
        member = self.members.get(node.id)
        if member and (stream < member.stream or (stream == member.stream and not member.attached)):
            return Refusal("a newer stream has replaced this one")
        if member and _is_clone(member, node):
            return Refusal(
                f"node {node.name} is running at {member.node.address} on a copy of this directory"
            )
        newly_named = member is None or member.node.name != node.name
        if newly_named and (refusal := self._take_name(node)):
            return refusal
        if member is None:
            member = self.members[node.id] = Member(node, self.clock, self.clock)
        if member.stream != stream:
            member.stream, member.attached, member.up_since = stream, True, self.clock
            self.changed = True
        member.heard_at = self.clock
        member.synced = max(member.synced, node.synced)
        self._slowness.hear(node.id, beat.delays, self.clock)
        old_host = member.node.host
        self._record(member, replace(node, slow=member.node.slow))
        if old_host and node.host not in ("", old_host):
            self._follow_reboot(old_host, node.host)
        return None

    def _follow_reboot(self, old_host: str, new_host: str) -> None:
        """A host gets a new id when it reboots, and its first node to return speaks for the rest.

        Otherwise one machine would count as two, both in votes on the time and as a place for
        copies. If a node still runs under the old id, the one that reported has only moved.
        """
        left = [member for member in self.members.values() if member.node.host == old_host]
        if not any(member.attached and member.node.is_running for member in left):
            for member in left:
                member.node = replace(member.node, host=new_host)

    def _record(self, member: Member, node: Node) -> None:
        if node.differs_from(member.node):
            if member.node.state != "up":
                member.up_since = self.clock
            member.node = replace(node, synced=member.synced)
            self.changed = True

    def _check(self, beat: Heartbeat) -> Refusal | None:
        node, cluster = beat.node, self._map.cluster
        try:
            check_name("node", node.name)
            if node.zone:
                check_name("zone", node.zone)
        except InvalidRequest as error:
            return Refusal(str(error), final=True)
        if (
            not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", node.id)
            or node.state not in _RUNNING
            or len(encode_record(node)) > _NODE_RECORD_BYTES_MAX
        ):
            return Refusal(f"node {node.name} sent a malformed record of itself", final=True)
        if cluster is None:
            return Refusal("the cluster is still being created")
        if beat.cluster != cluster.id:
            # Not final: if the metadata was lost, the node must go on serving until it is rebuilt.
            return Refusal(
                f"the data of node {node.name} belongs to cluster {beat.cluster[:64]!r}, "
                f"but this is cluster {cluster.id!r}"
            )
        if node.id in self.members and self.members[node.id].node.state == "retired":
            # Not final: the node goes by the map, which also says whether it may erase its rows.
            return Refusal(
                f"this data directory of node {node.name} (storage id {node.id}) {RETIRED}"
            )
        return None

    def _take_name(self, node: Node) -> Refusal | None:
        """Retire whoever had the name before, unless it may still be running."""
        holders = [other for other in self.nodes() if other.name == node.name]
        for holder in holders:
            if holder.state != "down":
                return Refusal(f"another node named {node.name} is running at {holder.address}")
        for holder in holders:
            self._record(self.members[holder.id], replace(holder, state="retired"))
        return None


def _is_clone(member: Member, node: Node) -> bool:
    """Whether a second process claims a running node's storage id, as a cloned machine's would."""
    first = member.node
    is_other = first.incarnation != node.incarnation and first.address != node.address
    return is_other and member.attached and first.is_running

"""Who leads each partition, and who is in its in-sync set.

Safety rests on four rules, whatever `Liveness` believes about who is alive:

- Only a member of the in-sync set becomes primary, and always under a higher epoch.
- Only the primary's proposal, at the record's exact version, adds a member.
- The set never falls below the quorum, and always holds the primary. One that a recovery has left
  smaller only grows, and commits nothing until it is a quorum.
- Every change raises the version.

Everything else here is preference, and is forgotten with the controller.
"""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import ControlRequest, Propose, Resign
from shardkv_proto.records import Partition, StorageId
from shardkv_router.controller.members.liveness import Liveness

HAND_BACK_AFTER_S = 1.5
INCOMPLETE_RETRY_S = 2.0
BACK_OFF_FIRST_S = 5.0
BACK_OFF_MAX_S = 120.0

# When the quorum lets only some members go, those least likely to help again go first.
_LEAVING_ORDER = {"retired": 0, "faulty": 1, "down": 2, "stopping": 3, "up": 4}

_Revised = tuple[Partition, str]  # The next record, and why.


@dataclass(frozen=True, slots=True)
class _Resignation:
    at: float
    version: int
    back_off_s: float
    incomplete: bool


class Leadership:
    def __init__(self, cluster_map: ClusterMap, liveness: Liveness) -> None:
        self._map = cluster_map
        self._liveness = liveness
        self._requests: dict[int, ControlRequest] = {}
        self._resignations: dict[int, dict[StorageId, _Resignation]] = {}
        self._alarms: dict[int, float] = {}
        self._next_alarm = float("inf")
        self._led: Counter[tuple[StorageId, int | None]] | None = None

    def hear(self, sender: StorageId, request: ControlRequest) -> bool:
        """Keep a primary's request until the record changes. Returns whether it is news."""
        partition = self._map.partitions.get(request.partition)
        if not partition or (partition.primary, partition.version) != (sender, request.version):
            return False
        if not isinstance(request, Propose | Resign):
            return False
        kept = self._requests.get(partition.id)
        if kept and kept.version == request.version:
            if isinstance(kept, Resign) and isinstance(request, Propose):
                return False  # Sent earlier: a primary that has resigned proposes nothing.
            if kept == request:
                return False
        self._requests[partition.id] = request
        if isinstance(request, Resign) and request.reason != "restarted":
            self._remember(sender, request)
        return True

    def forget(self, partition: int) -> None:
        self._requests.pop(partition, None)
        self._resignations.pop(partition, None)

    def due(self) -> list[int]:
        """The partitions that were waiting for time to pass."""
        clock = self._liveness.clock
        if clock < self._next_alarm:
            return []
        due = [partition for partition, at in self._alarms.items() if at <= clock]
        self._alarms = {partition: at for partition, at in self._alarms.items() if at > clock}
        self._next_alarm = min(self._alarms.values(), default=float("inf"))
        return due

    def begin_write(self) -> None:
        self._led = None

    def review(self, old: Partition) -> _Revised | None:
        request = self._requests.get(old.id)
        if request and request.version != old.version:
            del self._requests[old.id]
            request = None

        new, reasons = old, []
        if isinstance(request, Propose):
            new, reason = self._consider(old, request)
            reasons.append(reason)
        resigned = request.reason if isinstance(request, Resign) else None
        if change := self._appoint(new, resigned):
            new = change[0]
            reasons.append(change[1])
        if self._liveness.is_up(new.primary) and (change := self._drop_absent(new)):
            new = change[0]
            reasons.append(change[1])
        if not reasons and not resigned and (change := self._hand_back(old)):
            new = change[0]
            reasons.append(change[1])
        return (replace(new, version=old.version + 1), "; ".join(reasons)) if reasons else None

    def _consider(self, partition: Partition, proposal: Propose) -> _Revised:
        proposed = set(proposal.in_sync)
        added = [node for node in proposal.in_sync if node not in partition.in_sync]
        if not (
            partition.primary in proposed
            and proposed <= set(partition.replicas)
            and len(proposal.in_sync) == len(proposed)
            and len(proposed) >= min(partition.quorum, len(partition.in_sync) + 1)
            and len(added) <= 1
            and all(map(self._liveness.is_up, added))
        ):
            return partition, "the primary's proposal is refused"
        resignations = self._resignations.get(partition.id, {})
        for node in added:
            if past := resignations.get(node):
                resignations[node] = _Resignation(past.at, past.version, past.back_off_s, False)
        names = ", ".join(sorted(map(self._liveness.name, proposed)))
        return replace(partition, in_sync=proposal.in_sync), f"in sync, as proposed: {names}"

    def _appoint(self, partition: Partition, resigned: str | None) -> _Revised | None:
        """Replace a primary that is not up, is slow or has resigned, if a member can take over."""
        liveness, old = self._liveness, partition.primary
        is_up = liveness.is_up(old)
        if is_up and not resigned and not liveness.is_slow(old):
            return None
        others = [node for node in partition.in_sync if node != old and liveness.is_up(node)]
        if is_up and resigned == "restarted":
            is_unscrubbed = liveness.members[old].node.unscrubbed
            others = [node for node in others if is_unscrubbed and self._is_fit(partition, node)]
        elif is_up and resigned:
            others = [node for node in others if self._worth_trying(partition, node)]
        elif is_up:
            others = [node for node in others if self._is_fit(partition, node)]
        if not others and (not is_up or resigned in (None, "incomplete")):
            return None

        successor = min(others, key=lambda node: self._rank(partition, node), default=old)
        in_sync = partition.in_sync
        if successor != old and resigned in ("incomplete", "isolated"):
            in_sync = _without(partition, [old])
        state = "slow" if is_up else liveness.state(old)
        cause = f"resigned ({resigned})" if resigned else f"is {state}"
        reason = f"{liveness.name(old)} {cause}, so {liveness.name(successor)} leads"
        return replace(self._promote(partition, successor), in_sync=in_sync), reason

    def _drop_absent(self, partition: Partition) -> _Revised | None:
        liveness = self._liveness
        followers = (node for node in partition.in_sync if node != partition.primary)
        absent = [node for node in followers if not liveness.is_up(node) or liveness.is_slow(node)]
        absent.sort(key=lambda node: _LEAVING_ORDER[self._liveness.state(node)])
        in_sync = _without(partition, absent)
        if in_sync == partition.in_sync:
            return None
        names = ", ".join(self._liveness.name(node) for node in absent if node not in in_sync)
        return replace(partition, in_sync=in_sync), f"no longer in sync: {names}"

    def _hand_back(self, partition: Partition) -> _Revised | None:
        preferred = partition.replicas[0]
        if preferred == partition.primary or preferred not in partition.in_sync:
            return None
        member = self._liveness.members.get(preferred)
        if partition.sealed or not member or not member.attached or member.node.state != "up":
            return None
        if member.node.slow or member.node.unscrubbed:
            return None
        ready_at = member.up_since + HAND_BACK_AFTER_S
        if past := self._resignation(partition, preferred):
            ready_at = max(ready_at, past.at + past.back_off_s)
        if not self._reached(partition, ready_at):
            return None
        return self._promote(partition, preferred), f"handed back to {member.node.name}"

    def _promote(self, partition: Partition, successor: StorageId) -> Partition:
        if self._led is not None:
            for scope in (partition.layout, None):
                self._led[partition.primary, scope] -= 1
                self._led[successor, scope] += 1
        return replace(partition, primary=successor, epoch=partition.epoch + 1)

    def _rank(self, partition: Partition, node: StorageId) -> tuple[int, ...]:
        """Lower is better: complete, heard from, scrubbed, quick, preferred, leading the least."""
        if self._led is None:
            self._led = Counter(
                (other.primary, scope)
                for other in self._map.partitions.values()
                for scope in (other.layout, None)
            )
        past = self._resignation(partition, node)
        return (
            past is not None and past.incomplete,
            not self._liveness.members[node].attached,
            self._liveness.members[node].node.unscrubbed,
            self._liveness.is_slow(node),
            past is not None or node != partition.replicas[0],
            self._led[node, partition.layout],
            self._led[node, None],
        )

    def _is_fit(self, partition: Partition, node: StorageId) -> bool:
        """To take over from a primary that could go on."""
        record, past = self._liveness.members[node].node, self._resignation(partition, node)
        is_doubted = past is not None and not self._reached(partition, past.at + past.back_off_s)
        return not (record.slow or record.unscrubbed or is_doubted)

    def _worth_trying(self, partition: Partition, node: StorageId) -> bool:
        """Keeps two incomplete copies from passing a partition to and fro at full speed."""
        past = self._resignation(partition, node)
        if not past or not past.incomplete:
            return True
        return self._reached(partition, past.at + INCOMPLETE_RETRY_S)

    def _reached(self, partition: Partition, at: float) -> bool:
        """Whether a time has come. If not, the partition is due for review when it does."""
        if self._liveness.clock >= at:
            return True
        self._alarms[partition.id] = min(at, self._alarms.get(partition.id, at))
        self._next_alarm = min(at, self._next_alarm)
        return False

    def _remember(self, node: StorageId, resign: Resign) -> None:
        clock = self._liveness.clock
        resignations = self._resignations.setdefault(resign.partition, {})
        past, back_off_s = resignations.get(node), BACK_OFF_FIRST_S
        if past and past.version == resign.version:
            back_off_s = past.back_off_s
        elif past and clock - past.at < 2 * BACK_OFF_MAX_S:
            back_off_s = min(2 * past.back_off_s, BACK_OFF_MAX_S)
        incomplete = resign.reason == "incomplete"
        resignations[node] = _Resignation(clock, resign.version, back_off_s, incomplete)

    def _resignation(self, partition: Partition, node: StorageId) -> _Resignation | None:
        return self._resignations.get(partition.id, {}).get(node)


def _without(partition: Partition, nodes: list[StorageId]) -> tuple[StorageId, ...]:
    """The in-sync set without as many of `nodes`, from the first, as the quorum can spare."""
    leaving = nodes[: max(len(partition.in_sync) - partition.quorum, 0)]
    return tuple(node for node in partition.in_sync if node not in leaving)

"""Keeping due rows out of a read's answer, and holding that back until they are gone for good."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.rows import expiry_of, is_due
from shardkv_proto.operations import Status
from shardkv_proto.requests import Reply
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.store import Damaged

_NO_TIME = "a row may have expired, and the node does not know the time yet; see `shardkv status`"


class ExpiryFilter:
    """For one attempt at one read, which `answer` must follow in the same step."""

    def __init__(
        self,
        runtime: Runtime,
        partitions: Mapping[int, HostedPartition],
        stragglers: Stragglers,
        layout: Layout,
        now_ms: int,
        stale: bool,
    ) -> None:
        self.now_ms = now_ms
        self.is_noted = False  # Its stamps lie below the deletions, so it is made again after them.
        self._runtime, self._partitions = runtime, partitions
        self._layout, self._stale = layout, stale
        self._hidden: list[bytes] = []
        self._asked: Sequence[bytes] = ()  # By a get, whose items fail one by one.
        self._doubts: dict[bytes, str] = {}  # By position: why it cannot be called there, or gone.
        self._stragglers = stragglers
        self._unsettled: dict[int, list[bytes]] = {}  # The hidden positions, by partition.

    def hides(self, position: bytes, stored: bytes) -> bool:
        if due := is_due(stored, self.now_ms, self._layout.table.ttl_field):
            self._hidden.append(position)
        elif not self.now_ms and expiry_of(stored):
            self._doubts[position] = _NO_TIME
        return due

    def is_any_due(self, rows: Iterable[bytes]) -> bool:
        return any(is_due(row, self.now_ms, self._layout.table.ttl_field) for row in rows)

    def blank(self, positions: Sequence[bytes], statuses: list[Status], rows: list[bytes]) -> None:
        """Take the due rows out of the answer to a get."""
        self._asked = positions
        for slot, stored in enumerate(rows):
            if stored and statuses[slot] == Status.OK and self.hides(positions[slot], stored):
                rows[slot] = b""

    def answer(self, caller: object, answer: Reply) -> None:
        if self._doubts and answer.status == Status.OK:
            answer = self._amended(answer)
        if self._stale or not self._hidden or answer.status != Status.OK:
            self._runtime.answer(caller, answer)
            return
        self._caller, self._answer = caller, answer
        for partition, slots in self._layout.group(self._hidden):
            self._unsettled[partition.id] = [self._hidden[slot] for slot in slots]
        if len(self._asked) > 1:  # They may be those of several callers.
            self._stragglers.wait(self._leave_the_rest, self._runtime.ticks)
        for id, positions in list(self._unsettled.items()):
            self._expire(id, positions)

    def _leave_the_rest(self) -> None:
        for partition, positions in list(self._unsettled.items()):
            self._settle(partition, positions, "is deleting rows that have expired")

    def _expire(self, partition: int, positions: list[bytes]) -> None:
        """An entry is logged even if the deletions are under way, to learn that they commit."""
        leader, settle = self._partitions[partition].admit(), partial(self._settle, partition)
        if isinstance(leader, str):
            settle(positions, leader)
            return

        def done(committed: bool) -> None:
            if committed:
                settle(left, "was still writing or deleting rows that are due to expire")
            else:
                settle(positions, "changed its primary meanwhile")

        evaluation = Evaluation(leader, self.now_ms)
        room = evaluation.proposal.room
        try:
            # A write that is not yet committed may have found the row alive, and prolonged it.
            # What the entry has no room for is left to the read's next attempt.
            left = [
                each
                for each in positions
                if room.is_used_up or leader.locks.blocks(each) or evaluation.read(each)
            ]
        except Damaged:
            settle(positions, "has a damaged copy here")
        else:  # It does not wait for global indexes, since a query checks each entry's row.
            leader.propose(evaluation.proposal, done)

    def _settle(self, partition: int, doubted: list[bytes], reason: str) -> None:
        if self._unsettled.pop(partition, None) is None:
            return
        self._doubts |= dict.fromkeys(doubted, f"partition {partition} {reason}")
        if not self._unsettled:
            self._stragglers.forget(self._leave_the_rest)
            answer = self._amended(self._answer) if self._doubts else self._answer
            self._runtime.answer(self._caller, self._again(answer) if self.is_noted else answer)

    def _again(self, answer: Reply) -> Reply:
        if not self._asked:
            return answer if answer.status else Reply(Status.NO_ROOM)
        deleted = set(self._hidden).difference(self._doubts)
        pairs = zip(self._asked, answer.statuses, strict=True)
        return replace(answer, statuses=[Status.NO_ROOM if at in deleted else s for at, s in pairs])

    def _amended(self, answer: Reply) -> Reply:
        if not self._asked:
            return Reply(Status.RETRY, next(iter(self._doubts.values())))
        statuses, values = list(answer.statuses), list(answer.values)
        for slot, position in enumerate(self._asked):
            if reason := self._doubts.get(position):
                statuses[slot], values[slot] = Status.RETRY, reason.encode()
        return replace(answer, statuses=statuses, values=values)

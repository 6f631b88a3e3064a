"""Keeping due rows out of a read's answer, and holding that back until they are gone for good."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from shardkv_proto.clustermap import Layout
from shardkv_proto.operations import Status
from shardkv_proto.requests import Reply
from shardkv_proto.rows import is_due
from shardkv_server.core.context import Context
from shardkv_server.core.expiry.reaper import evaluate_expiry, log_expiry
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.storage.store import Damaged


class Screen:
    """For one attempt at one read, which `answer` must follow in the same step."""

    def __init__(
        self, context: Context, replicas: dict[int, Replica], layout: Layout, stale: bool
    ) -> None:
        self.now_ms = context.time_ms()
        self._context, self._replicas, self._layout, self._stale = context, replicas, layout, stale
        self._hidden: list[bytes] = []
        self._asked: Sequence[bytes] = ()  # By a get, whose items fail one by one.
        self._doubts: dict[bytes, str] = {}  # By position: why the row may not be gone.
        self._unsettled = 0

    def hides(self, position: bytes, stored: bytes) -> bool:
        if due := is_due(stored, self.now_ms):
            self._hidden.append(position)
        return due

    def blank(self, positions: Sequence[bytes], statuses: list[Status], rows: list[bytes]) -> None:
        """Take the due rows out of the answer to a get."""
        self._asked = positions
        for slot, stored in enumerate(rows):
            if stored and statuses[slot] == Status.OK and self.hides(positions[slot], stored):
                rows[slot] = b""

    def answer(self, token: object, answer: Reply) -> None:
        if self._stale or not self._hidden or answer.status != Status.OK:
            self._context.answer(token, answer)
            return
        groups = self._layout.group(self._hidden)
        self._unsettled = len(groups)
        for partition, slots in groups:
            self._expire(partition.id, [self._hidden[slot] for slot in slots], token, answer)

    def _expire(self, partition: int, positions: list[bytes], token: object, answer: Reply) -> None:
        """An entry is logged even if the deletions are under way, to learn that they commit."""
        replica, settle = self._replicas[partition], partial(self._settle, partition, token, answer)
        refusal, upkeep = replica.write_refusal(), replica.upkeep()
        if not refusal and upkeep and upkeep.outbox.is_full():
            refusal = "is waiting for a global index to catch up"
        if refusal:
            settle(positions, refusal)
            return
        evaluation = evaluate_expiry(replica, self.now_ms)
        try:
            # A write that is not yet committed may have found the row alive, and prolonged it.
            rewritten = [position for position in positions if evaluation.read(position)]
        except Damaged:
            settle(positions, "has a damaged copy here")
            return

        def done(committed: bool) -> None:
            if committed:
                settle(rewritten, "was writing a row that is due to expire")
            else:
                settle(positions, "changed its primary meanwhile")

        log_expiry(replica, evaluation, done)

    def _settle(
        self, partition: int, token: object, answer: Reply, doubted: list[bytes], reason: str
    ) -> None:
        self._doubts |= dict.fromkeys(doubted, f"partition {partition} {reason}")
        self._unsettled -= 1
        if not self._unsettled:
            self._context.answer(token, self._amended(answer) if self._doubts else answer)

    def _amended(self, answer: Reply) -> Reply:
        if not self._asked:
            return Reply(Status.RETRY, next(iter(self._doubts.values())))
        statuses, values = list(answer.statuses), list(answer.values)
        for slot, position in enumerate(self._asked):
            if reason := self._doubts.get(position):
                statuses[slot], values[slot] = Status.RETRY, reason.encode()
        return replace(answer, statuses=statuses, values=values)

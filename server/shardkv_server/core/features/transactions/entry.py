"""One log entry, which the steps of many transactions share."""

from collections.abc import Callable

from shardkv_proto.encoding.rows import with_version
from shardkv_proto.operations import Outcome
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.locks import Lock, Resume
from shardkv_server.core.storage.sections import LOCKS


class SharedEntry:
    """Its methods may raise `Damaged`. The copy has then left service, with all of its locks."""

    def __init__(self, leader: Leader) -> None:
        self.leader, self.locks = leader, leader.locks
        self.evaluation = Evaluation(leader, leader.stamps.clock.time_ms())
        self.proposal = self.evaluation.proposal
        self.awaiting: list[Callable[[bool], None]] = []  # Each learns whether it committed.
        self.resumed: list[Resume] = []  # Plain writes whose rows it frees.
        self.recalled: dict[bytes, dict[int, Outcome] | Outcome] = {}  # By request id.
        self._released: list[Lock] = []

    @property
    def is_logged(self) -> bool:
        return bool(self.awaiting or self.proposal.items)

    def fresh_stamp(self) -> int:
        self.proposal.version += 1
        return self.proposal.version

    def move_past(self, version: int) -> None:
        """Whatever the node writes or locks from now on lies above this."""
        if version > self.proposal.version:
            self.proposal.version = version

    def lock(self, lock: Lock) -> None:
        self.locks.take(lock)
        if lock.is_logged:
            self.proposal.put(LOCKS, lock.position, lock.encode())

    def put(self, position: bytes, row: bytes | None, version: int) -> None:
        proposal = self.proposal
        proposal.put_row(
            position, proposal.row(position), row and with_version(row, version), version
        )

    def resolve(self, lock: Lock, version: int) -> None:
        """The lock becomes its row."""
        if lock.changes:
            self.put(lock.position, lock.row, version)
        self.move_past(version)
        self.release(lock)

    def release(self, lock: Lock) -> None:
        self.resumed += self.locks.release(lock)
        if lock.is_logged:
            self.proposal.put(LOCKS, lock.position, None)
        self._released.append(lock)

    def propose(self) -> None:
        leader, proposal = self.leader, self.proposal
        leader.stamps.observe(proposal.version)
        if self.is_logged:
            leader.propose(proposal, self.settle)
        else:
            self.settle(True)
        for resume in self.resumed:
            resume(True)

    def abandon(self) -> None:
        self.settle(False)
        for resume in self.resumed:
            resume(False)

    def settle(self, committed: bool) -> None:
        for lock in self._released:
            self.locks.settle(lock)
        awaiting, self.awaiting = self.awaiting, []  # They refer to it, and its rows may be large.
        for done in awaiting:
            done(committed)

"""Locks that last. Their home may have died, or a message may have been lost.

Nothing here decides anything: an attempt that its home's primary does not know can never commit.
"""

from collections.abc import Iterator

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import Partition
from shardkv_server.core.features.transactions.messages import AskDecision, Decision
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.locks import Lock
from shardkv_server.core.runtime import ticks

ASK_TICKS = ticks(0.2)  # A lock is asked about once it is so old, and then so often.


def home_of(cluster_map: ClusterMap, lock: Lock) -> Partition | None:
    """None once its layout is dropped or replaced, which waited for its commit records."""
    layout = cluster_map.layout(lock.home_layout)
    return None if layout is None or layout.table.retired else layout.at(lock.home_position)


def lasting(leader: Leader, age_ticks: int) -> list[list[Lock]]:
    """The locks that are at least so old, by attempt, oldest first."""
    by_attempt: dict[int, list[Lock]] = {}
    taken_by = leader.copy.runtime.ticks - age_ticks
    for lock in leader.locks.held.values():
        if lock.since_tick > taken_by:
            break
        by_attempt.setdefault(lock.attempt, []).append(lock)
    return list(by_attempt.values())


def ask_homes(leader: Leader) -> Iterator[Decision]:
    """Yields the decisions that need no asking."""
    runtime, id = leader.copy.runtime, leader.copy.record.id
    for locks in lasting(leader, ASK_TICKS):
        first, positions = locks[0], [lock.position for lock in locks]
        if not first.is_logged:
            continue
        if home := home_of(runtime.map, first):
            question = AskDecision(home.id, id, first.attempt, first.home_position, positions)
            runtime.send(home.primary, question)
        else:
            yield Decision(id, first.attempt, positions)


def committed_version(leader: Leader, question: AskDecision) -> int:
    """Or 0 if the home has no commit record of the attempt. Once delivered, one leaves no lock."""
    items = leader.outbox.of_rows([question.home_position])
    return next((item.commit for item in items if item.attempt == question.attempt), 0)

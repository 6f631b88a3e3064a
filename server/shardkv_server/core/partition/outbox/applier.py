"""Batches of items, as they reach the partition that they are for."""

from collections.abc import Sequence
from functools import partial

from shardkv_proto.errors import InvalidRequest, Unavailable
from shardkv_proto.records import StorageId
from shardkv_server.core.partition.feature import ApplyItem, Feature
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Work
from shardkv_server.core.partition.outbox.messages import Batch, BatchAck, MayMakeWay, OutboxItem
from shardkv_server.core.partition.outbox.queue import Writer
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.store import Damaged


class Applier:
    def __init__(self, runtime: Runtime, traffic: Traffic, features: Sequence[Feature]) -> None:
        self._runtime, self._traffic, self._features = runtime, traffic, features

    def receive(self, hosted: HostedPartition | None, sender: StorageId, batch: Batch) -> None:
        items, taken = batch.items, 0

        def acknowledge(is_in: bool, problem: str = "", is_certain: bool = True) -> None:
            ack = BatchAck(
                batch.source, batch.partition, batch.id, taken if is_in else 0, problem, is_certain
            )
            self._runtime.send(sender, ack)

        leader = hosted.admit(Work.DELIVERY) if hosted else ""
        rules = () if isinstance(leader, str) else (f.applier(leader) for f in self._features)
        if not hosted or isinstance(leader, str) or not (apply := next(filter(None, rules), None)):
            acknowledge(False)
            return
        proposal = leader.begin()
        try:
            taken = _fill(proposal, apply, items)
        except (Unavailable, Damaged):
            acknowledge(False)
            return
        except InvalidRequest as error:
            acknowledge(False, str(error), not isinstance(error, MayMakeWay))
            # Its keys are given up all the same, since the rows in its way may be waiting for them.
            if 0 < len(gone := [item for item in items if not item.present]) < len(items):
                self.receive(hosted, sender, Batch(batch.partition, batch.source, 0, gone))
            return

        def done(committed: bool) -> None:
            if committed and leader.keeps_writers:  # So a shadow's indexes are right at cutover.
                keys = [item.key for item in items[:taken]]
                writer = Writer(acknowledge, partial(acknowledge, False))
                leader.await_delivery(keys, proposal.version, writer)
            else:
                acknowledge(committed)

        # It is logged even if it changes nothing, since that may rest on uncommitted entries.
        leader.propose(proposal, done)
        if leader.table.is_index:
            self._count(hosted, items)

    def _count(self, hosted: HostedPartition, items: list[OutboxItem]) -> None:
        now, layout = self._runtime.clock.now(), hosted.state.layout
        hosted.load.writes.add(len(items), now)
        if self._traffic.count(now, layout, len(items)):
            self._traffic.draw(now, layout, range(len(items)), lambda at: (items[at].key, "write"))


def _fill(proposal: Proposal, apply: ApplyItem, items: list[OutboxItem]) -> int:
    """Returns how many are in, from the first. Later ones come again, which does no harm."""
    # Keys are given up first, so that the row which takes one does not meet the row that had it.
    order = sorted(range(len(items)), key=lambda slot: items[slot].present)
    for count, slot in enumerate(order):
        if proposal.room.is_used_up:
            return min(order[count:])
        apply(proposal, items[slot])
    return len(items)

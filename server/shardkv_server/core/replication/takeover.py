"""Comparing logs before a primary begins, since its own disk may have lost the end of its own.

Every committed entry is on at least two members, so it is enough to hear from one other. The
primary takes over the furthest log that it is shown, by last epoch and then by length, as a
proposer does in Paxos. Such a log holds every committed entry that its own does.
"""

from msgspec.structs import replace

from shardkv_proto.cluster.control import Resign
from shardkv_proto.records import StorageId
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.messages import Prepare, Promise
from shardkv_server.core.replication.tracker import PROBE_TICKS, SILENCE_TICKS_MAX, WINDOW_BYTES
from shardkv_server.core.runtime import ticks
from shardkv_server.core.storage.entries import Entry

STRAGGLER_TICKS = ticks(0.5)  # For the other members, once one has answered.


def promise(copy: Copy, prepare: Prepare) -> Promise:
    """A follower's side."""
    log, progress = copy.log, copy.progress
    after = min(max(prepare.after_index, progress.commit), log.last_index)
    return Promise(
        copy.record.id,
        progress.epoch,
        copy.is_complete,
        progress.commit,
        progress.commit_epoch,
        log.last,
        after,
        log.epoch_at(after),
        log.following(after, WINDOW_BYTES) if log.last > prepare.last else [],
    )


class Takeover:
    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._promises: dict[StorageId, Promise] = {}
        self._heard_at: dict[StorageId, int] = {}  # A tick.
        self._matched: dict[StorageId, int] = {}  # The logs are known to be alike through this.
        self._ticks = 0
        self._ask_all()

    def ask(self, node: StorageId) -> None:
        copy = self._copy
        after = max(self._matched.get(node, 0), copy.progress.commit)
        copy.runtime.send(node, Prepare(copy.record.id, copy.progress.epoch, copy.log.last, after))

    def on_promise(self, node: StorageId, promise: Promise) -> None:
        copy = self._copy
        if (
            not copy.vouches_for(node, promise.commit, promise.commit_epoch)
            and not copy.is_complete
        ):
            return
        if not promise.is_complete or any(map(self._is_twin, promise.entries)):
            promise = replace(promise, last=(0, 0))  # It may be the one that went back in time.
        self._promises[node], self._heard_at[node] = promise, self._ticks
        if node != self._further():
            return
        if not copy.log.holds(promise.after_index, promise.after_epoch):
            self._matched.pop(node, None)
        elif promise.entries:
            copy.merge(promise.entries)
            self._matched[node] = promise.entries[-1].index
            if self._further():
                self.ask(node)

    @property
    def is_over(self) -> bool:
        record, is_up = self._copy.record, self._copy.runtime.is_up
        if self._further() or (record.quorum > 1 and not self._promises):
            return False
        has_heard = any(self._promises[n].is_complete for n in self._members if n in self._promises)
        patience = STRAGGLER_TICKS if has_heard else SILENCE_TICKS_MAX
        return self._ticks > patience or all(
            node in self._promises or not is_up(node) for node in self._members
        )

    def request(self) -> Resign | None:
        record, is_up = self._copy.record, self._copy.runtime.is_up
        is_cut_off = not self._promises and self._ticks > SILENCE_TICKS_MAX
        if is_cut_off and any(map(is_up, self._members)):
            return Resign(record.id, record.version, "isolated")
        return None

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % PROBE_TICKS == 0:
            self._ask_all()

    @property
    def _members(self) -> list[StorageId]:
        return [node for node in self._copy.record.in_sync if node != self._copy.runtime.id]

    def _is_twin(self, entry: Entry) -> bool:
        """Whether our log has another entry under the same index and epoch."""
        return self._copy.log.holds(entry.index, entry.epoch) and not self._copy.log.has(entry)

    def _ask_all(self) -> None:
        copy, further = self._copy, self._further()
        for node in copy.record.replicas:
            if node != copy.runtime.id and (node not in self._promises or node == further):
                self.ask(node)

    def _further(self) -> StorageId | None:
        """The replica with the furthest log, if that is past ours and it still answers."""
        heard = [n for n, at in self._heard_at.items() if self._ticks - at <= SILENCE_TICKS_MAX]
        node = max(heard, key=lambda node: self._promises[node].last, default=None)
        return node if node and self._promises[node].last > self._copy.log.last else None

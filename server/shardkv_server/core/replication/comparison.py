"""Comparing the in-sync copies of a partition, by their running sums as of one commit index.

Each copy's walk shows that it holds what its sums say, and this shows that the sums are alike.
Where they are not, a majority of at least two overrules the rest, the primary included.
"""

from collections import Counter
from collections.abc import Callable

from shardkv_proto.records import StorageId
from shardkv_server.core.replication.copy import OVERRULED, Copy
from shardkv_server.core.replication.messages import AskDigest, Digest, Overrule

DISPUTED = "its records differ from the primary's, and no third copy says which is right"

Listener = Callable[[dict[StorageId, str]], None]  # Is told what is wrong with which copies.


class Comparison:
    """A primary's, for one epoch."""

    def __init__(self, copy: Copy) -> None:
        self.disputed: list[StorageId] = []
        self._copy = copy
        self._agreed: tuple[int, int] | None = None  # The commit index and the record's version.
        self._commit = 0
        self._digests: dict[StorageId, Digest] = {}
        self._listeners: list[Listener] = []
        self._trusts_primary = False

    def renew(self) -> None:
        """Due every few seconds. Sums change only with commits, so an idle partition is left be."""
        if self._digests:
            self._judge()
        self._trusts_primary = False
        if self._agreed != (self._copy.progress.commit, self._copy.record.version):
            self._begin()

    def request(self, listener: Listener, trust_primary: bool) -> None:
        """Compare now. The listener hears only if every member answers, or one is found wrong."""
        self._listeners, self._trusts_primary = [*self._listeners[-3:], listener], trust_primary
        self._begin()

    def on_digest(self, node: StorageId, digest: Digest) -> None:
        if self._digests and digest.commit == self._commit and node in self._copy.record.in_sync:
            self._digests[node] = digest
            if self._has_all:
                self._judge()

    @property
    def _has_all(self) -> bool:
        return all(node in self._digests for node in self._copy.record.in_sync)

    def _begin(self) -> None:
        copy, runtime = self._copy, self._copy.runtime
        own = copy.digest_message()
        if own is None or not copy.is_complete:
            return
        self._commit, self._digests = own.commit, {runtime.id: own}
        for node in copy.record.in_sync:
            if node != runtime.id:
                runtime.send(node, AskDigest(own.partition, own.epoch, own.commit))
        if self._has_all:
            self._judge()

    def _judge(self) -> None:
        copy, runtime, digests = self._copy, self._copy.runtime, self._digests
        right, votes = Counter(digest.sums for digest in digests.values()).most_common(1)[0]
        has_majority = 2 * votes > len(digests)
        if not has_majority:
            right = digests[runtime.id].sums
        wrong = [node for node, digest in digests.items() if digest.sums != right]
        is_decided = has_majority or (self._trusts_primary and len(digests) >= copy.record.copies)
        for node in wrong if is_decided else ():
            if node == runtime.id:
                copy.damage(OVERRULED)
            else:
                runtime.send(
                    node, Overrule(copy.record.id, copy.progress.epoch, digests[node].copy)
                )
        if wrong or self._has_all:
            self.disputed = [] if is_decided else wrong
            self._agreed = None if wrong else (self._commit, copy.record.version)
            for listener in self._listeners:
                listener(dict.fromkeys(wrong, OVERRULED if is_decided else DISPUTED))
            self._listeners = []
        self._digests = {}

"""Whom a primary waits for, and the changes to the in-sync set that it asks for.

The controller may have accepted a proposal that the primary has not heard back about. So until
the record's version rises, the primary waits for the old members and the proposed ones alike.
"""

from shardkv_proto.cluster.control import Propose, Resign
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import COMPLETE
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.tracker import Tracker


class Membership:
    def __init__(self, copy: Copy) -> None:
        self.followers: dict[StorageId, Tracker] = {}
        self.required: list[Tracker] = []  # Every commit and every lease needs all of these.
        self._copy = copy
        self._members: list[Tracker] = []
        self._joining: Tracker | None = None
        self._proposal: Propose | None = None
        self.on_record()

    def on_record(self) -> None:
        copy, record = self._copy, self._copy.record
        if self._proposal and self._proposal.version == record.version:
            return
        self.followers = {
            node: self.followers.get(node) or Tracker(copy, node)
            for node in record.replicas
            if node != copy.runtime.id
        }
        self._members = [f for f in self.followers.values() if f.node in record.in_sync]
        self._proposal = None
        self._await(None)

    def _await(self, joining: Tracker | None) -> None:
        self._joining = joining
        self.required = [*self._members, joining] if joining else self._members

    def reachable(self) -> list[Tracker]:
        """Those worth sending to."""
        if len(self.required) == len(self.followers):
            return self.required
        is_up = self._copy.runtime.is_up
        return [f for f in self.followers.values() if f in self.required or is_up(f.node)]

    def request(self, first_index: int) -> Propose | Resign | None:
        """What to ask of the controller. `first_index` is the primary's first entry."""
        if self._proposal:
            return self._proposal
        record = self._copy.record
        failing = [*filter(Tracker.is_failing, self._members)]
        newcomer = self._newcomer(first_index)
        if not failing and not newcomer:
            return None
        kept = [self._copy.runtime.id, *(m.node for m in self._members if m not in failing)]
        if newcomer:
            kept.append(newcomer.node)
        elif len(kept) < record.quorum:
            is_up = self._copy.runtime.is_up
            cut_off = any(m.is_silent and is_up(m.node) and not m.is_incomplete for m in failing)
            return Resign(record.id, record.version, "isolated") if cut_off else None
        kept += [member.node for member in failing[: max(record.quorum - len(kept), 0)]]
        self._proposal = Propose(record.id, record.version, tuple(kept))
        return self._proposal

    def _newcomer(self, first_index: int) -> Tracker | None:
        """A replica that holds everything committed, if there is one outside the set.

        Under steady writes it would always be a little behind, so commits wait for it first.
        """
        if len(self._members) == len(self.followers):
            return None
        outside = (f for f in self.followers.values() if f not in self._members)
        joining = self._joining if self._joining and self._may_join(self._joining) else None
        joining = joining or next(filter(self._may_join, outside), None)
        if joining is not self._joining:
            self._await(joining)
            self._copy.wake()
        needed = max(self._copy.progress.commit, first_index)
        return joining if joining and joining.synced >= needed else None

    def _may_join(self, follower: Tracker) -> bool:
        return (
            follower.state == COMPLETE
            # Under an older record it may yet learn that it was removed, and delete its copy.
            and follower.record_version == self._copy.record.version
            and follower.is_close
            and not follower.is_failing()
            and not (self._copy.runtime.is_slow(follower.node) and self._has_a_quorum)
        )

    @property
    def _has_a_quorum(self) -> bool:
        return 1 + sum(not m.is_failing() for m in self._members) >= self._copy.record.quorum

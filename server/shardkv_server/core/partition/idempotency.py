"""Idempotency records: recent writes' outcomes by request id, so a retry gets the first answer.

They are kept for the node, not for a partition, so a split or merge leaves them alone. Ids begin
with their time. The horizon lies above every id that this node, or one that it copied from, has
forgotten: below it, finding nothing proves nothing. That time is request time, which no step of the
cluster's clock moves, so an id's age is the time that has elapsed.
"""

from collections import Counter

from msgspec import Raw, Struct
from msgspec.msgpack import Decoder, encode

from shardkv_proto.encoding.keys import invert
from shardkv_proto.limits import OUTCOME_RETENTION_MS
from shardkv_proto.operations import Outcome, Status, request_id, request_time_ms
from shardkv_proto.records import Table
from shardkv_server.core.partition.copiers import Copier, SectionPage
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.prefetch import Needs
from shardkv_server.core.storage.store import Damaged, Item, Span, Store

# An update's outcome holds the whole row, so a counter in a large row would soon fill the disk.
# Past this size outcomes go early, though never before a call with the default timeout has ended.
RECORDS_BYTES_MAX = 256 << 20
RETENTION_MS_MIN = 15_000

FORGET_BYTES = 16 << 20  # For each step: more than a node can write between two.
# For each page of a copy. All are decoded, though few may be its partition's, and callers wait.
_COPY_REQUESTS, _COPY_BYTES = 250, 128 << 10

_REUSED = Outcome(
    Status.INVALID,
    value=b"the request id is that of another write: repeat exactly the call that gave you the id",
)


def for_repeat(known: Outcome, table: Table, target: int, request: bytes) -> Outcome:
    """The answer to a write whose id has an outcome already.

    An outcome may hold a row, so tables are compared exactly. The target only catches a mistake,
    and says nothing if the write may have been to an earlier layout. Version 0.1.0 kept neither.
    """
    may_have_moved = request_time_ms(request) < table.cutover.until_ms
    is_same = known.table in (0, table.id) and (known.target in (0, target) or may_have_moved)
    return known if is_same else _REUSED


class Group(Struct, frozen=True, array_like=True, gc=False):
    """The outcomes of one request in one partition, and the row keys that they lie between."""

    low: bytes
    high: bytes
    outcomes: dict[int, Outcome]  # By ordinal.

    def encode(self) -> bytes:
        return encode(self)


class _Bounds(Struct, array_like=True, gc=False):
    low: bytes
    high: bytes


_PREFIX = sections.IDEMPOTENCY.prefix
_decode_raw = Decoder(list[Raw]).decode
_decode_groups = Decoder(list[Group]).decode
_decode_bounds = Decoder(_Bounds).decode


class IdempotencyRecords:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.horizon_ms = int.from_bytes(store.get(sections.HORIZON) or b"")
        self.has_gaps = bool(store.get(sections.HORIZON_IS_DUE))
        self._forgotten_to = _PREFIX
        self._added: dict[bytes, list[bytes]] = {}  # Groups that the store lacks, by request.
        self._bytes_by_second: Counter[int] = Counter()  # Added since the node started.

    def outcomes(self, request: bytes) -> dict[int, Outcome]:
        if request in self._added:
            self.store_added()
        stored = self._get(_PREFIX + request)
        groups = _decode_groups(stored) if stored else []
        return {ordinal: outcome for group in groups for ordinal, outcome in group.outcomes.items()}

    def add(self, request: bytes, group: bytes) -> None:
        """It is stored later, with the request's groups from other partitions."""
        _decode_bounds(group)  # If a peer has sent nonsense, it is its copy that must fail.
        self._added.setdefault(request, []).append(group)

    def store_added(self) -> None:
        """At each tick, and before each checkpoint."""
        added, self._added = self._added, {}
        for request, groups in added.items():
            key = _PREFIX + request
            stored = self._get(key)
            known = _decode_raw(stored) if stored else []
            if new := [each for each in map(Raw, dict.fromkeys(groups)) if each not in known]:
                self._store.put(key, encode(known + new), is_new=not stored)
                self._bytes_by_second[request_time_ms(request) // 1000] += sum(map(len, new))

    def newest_ms(self) -> int:
        """No request that has ever had an outcome here is from a later time."""
        self.store_added()
        start, end = sections.IDEMPOTENCY.keys
        while start < end:
            try:
                items, end = self._store.page(Span(start, end, True, items_max=1))
            except Damaged as damage:
                if damage.is_structural:
                    raise
                items, end = [], damage.key
            if items:
                return max(request_time_ms(items[0][0][len(_PREFIX) :]), self.horizon_ms)
        return self.horizon_ms

    def note_gaps(self) -> None:
        """Any outcome so far may be lost. The horizon rises above all once the time is known."""
        self.has_gaps = True
        self._store.put(sections.HORIZON_IS_DUE, b"1")

    def raise_horizon(self, horizon_ms: int) -> None:
        if horizon_ms > self.horizon_ms:
            self.horizon_ms = horizon_ms
            self._store.put(sections.HORIZON, horizon_ms.to_bytes(8))

    def export(self, span: Span, low: bytes, high: bytes) -> tuple[list[Item], bytes]:
        """The groups of a reverse page that touch the row keys [low, high), and where it ended."""
        self.store_added()
        try:
            page = self._store.page(span)
        except Damaged as damage:
            self._store.put(damage.key, None)  # The time in that key may be what is damaged.
            self.note_gaps()
            self._store.hurry()
            return [], span.end
        groups = [
            (key[len(_PREFIX) :], bytes(group))
            for key, stored in page.items
            for group in _decode_raw(stored)
            if (bounds := _decode_bounds(group)).high >= low and bounds.low < high
        ]
        return groups, page.rest

    def needs_to_forget(self, now_ms: int) -> Needs:
        end = _PREFIX + request_id(self._keep_from_ms(now_ms), b"")
        yield Span(self._forgotten_to, end, bytes_max=FORGET_BYTES)

    def forget_old(self, now_ms: int) -> bool:
        """Forget a page of old records. Returns whether more are left.

        A follower that has not been told the time gives 0. It then goes by its newest id, which no
        primary accepted more than a retention early.
        """
        self.store_added()
        if self.has_gaps and now_ms:
            self.raise_horizon(max(self.newest_ms(), now_ms) + 1)
            self.has_gaps = False
            self._store.put(sections.HORIZON_IS_DUE, None)
        now_ms = now_ms or self.newest_ms() - OUTCOME_RETENTION_MS
        end = _PREFIX + request_id(self._keep_from_ms(now_ms), b"")
        span = Span(self._forgotten_to, end, bytes_max=FORGET_BYTES, checked=False)
        page = self._store.page(span)
        for key, _ in page.items:
            self._forget(key)
        self._forgotten_to = page.rest if page.rest < end else _PREFIX
        return page.rest < end

    def _keep_from_ms(self, now_ms: int) -> int:
        keep_from_ms, newer_bytes = max(now_ms - OUTCOME_RETENTION_MS, 0), 0
        for second in sorted(self._bytes_by_second, reverse=True):
            newer_bytes += self._bytes_by_second[second]
            end_ms = (second + 1) * 1000
            if end_ms < now_ms - OUTCOME_RETENTION_MS:
                del self._bytes_by_second[second]
            elif newer_bytes > RECORDS_BYTES_MAX:
                keep_from_ms = max(keep_from_ms, min(end_ms, now_ms - RETENTION_MS_MIN))
        return keep_from_ms

    def _get(self, key: bytes) -> bytes | None:
        try:
            return self._store.get(key)
        except Damaged:
            self._forget(key)
            return None

    def _forget(self, key: bytes) -> None:
        self.raise_horizon(request_time_ms(key[len(_PREFIX) :]) + 1)
        self._store.put(key, None)


class IdempotencyCopier(Copier):
    def __init__(self, records: IdempotencyRecords) -> None:
        super().__init__(sections.IDEMPOTENCY)
        self._records = records

    def keys(self, copy: Copy) -> sections.KeyRange:
        return self.section.keys

    def read(self, copy: Copy, span: Span) -> tuple[SectionPage, bytes] | None:
        """The newest go first, or a busy node could add more than the walk gets through. The
        learner has all later ones from the log. The cursor is a request id inverted, so it rises.
        """
        records, passed = self._records, span.start[len(_PREFIX) :]
        end = _PREFIX + invert(passed) if passed else span.end
        unread = Span(_PREFIX, end, True, _COPY_REQUESTS, _COPY_BYTES)
        groups, rest = records.export(unread, copy.start, copy.end)
        if records.has_gaps:  # Its horizon does not yet stand for them.
            return None
        cursor = span.end if rest == _PREFIX else _PREFIX + invert(rest[len(_PREFIX) :])
        return SectionPage(_PREFIX, groups, records.horizon_ms.to_bytes(8)), cursor

    def write(self, copy: Copy, page: SectionPage) -> None:
        self._records.raise_horizon(int.from_bytes(page.forgotten))
        for request, group in page.items:
            self._records.add(request, group)
        self._records.store_added()

"""What requests, and the messages that act for them, will read. See `storage.prefetch`."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.ranges import Erase
from shardkv_proto.encoding.rows import stored_row, version_of
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX, ROW_BYTES_MAX
from shardkv_proto.operations import ChangeKind, Kind, Write
from shardkv_proto.requests import (
    Body,
    Changes,
    CheckIndex,
    Commits,
    Flush,
    Gets,
    Query,
    Scan,
    Writes,
)
from shardkv_proto.transactions import Noted, decode_commit
from shardkv_server.core.features.global_index.unique.messages import AskOwners, ClaimEntries
from shardkv_server.core.features.history.changes import POSITION_BYTES_MAX
from shardkv_server.core.features.local_index.reading import QUERY_ENTRIES_MAX
from shardkv_server.core.features.transactions.messages import AskVote
from shardkv_server.core.partition.evaluation import ERASE_ROWS
from shardkv_server.core.partition.history_records import decode_record
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.outbox.messages import Batch
from shardkv_server.core.partition.rows import Rows
from shardkv_server.core.requests.commits import REQUEST_ITEMS_MAX
from shardkv_server.core.runtime import PeerMessage
from shardkv_server.core.storage.prefetch import Needs
from shardkv_server.core.storage.sections import (
    ENTRIES,
    HISTORY,
    MARKERS,
    PREFIX_BYTES,
    ROWS,
    TOMBSTONES,
    history_key,
    position_in_history,
    under,
)
from shardkv_server.core.storage.store import PAGE_ITEMS, Span, Store

CHANGES_BACK_MAX = 16  # Of one row. One that changes more often has its records in memory.
_CHANGE_PAGES_MAX = 8
_ERASE = int(Kind.ERASE)
_COMMITTED_KEY_BYTES = 32  # The least that a read or a write takes in an encoded commit, roughly.


def count_keys(asked: Body | PeerMessage) -> int:
    """About how many pages it may need, at a glance."""
    match asked:
        case Gets():
            return len(asked.positions)
        case Writes():
            return ERASE_ROWS if any(w.kind == _ERASE for w in asked.writes) else len(asked.writes)
        case Scan() if asked.limit and not (asked.where or asked.at):
            return 1 + asked.limit // 2  # Neighbours share pages.
        case Query() if asked.scan.limit and not asked.scan.where:
            return asked.scan.limit
        case Scan() | Query() | Changes() | CheckIndex():
            return BATCH_ITEMS_MAX
        case Commits():
            return 1 + sum(map(len, asked.commits)) // _COMMITTED_KEY_BYTES
        case Flush():
            return len(asked.doubted)
        case AskVote():
            return len(asked.reads) + len(asked.writes)
        case Batch() if type(asked) is Batch:
            return len(asked.items)
        case ClaimEntries():
            return len(asked.claims)
        case AskOwners():
            return len(asked.questions)
    return 0


class RequestNeeds:
    def __init__(
        self, map: ClusterMap, store: Store, rows: Rows, partitions: Mapping[int, HostedPartition]
    ) -> None:
        self._map, self._store, self._rows, self._partitions = map, store, rows, partitions

    def of_request(self, layout: int, body: Body) -> Needs:
        """It has yet to be admitted, so one that is past a limit must cost nothing here."""
        match body:
            case Gets(positions, _, at) if len(positions) <= BATCH_ITEMS_MAX:
                yield _keys(ROWS.of(layout), positions)
                yield from self._past(layout, positions, at) if at else ()
            case Writes(_, writes) if len(writes) <= BATCH_ITEMS_MAX:
                yield from self._writes(layout, writes)
            case Scan():
                yield from self._scan(layout, body)
            case Query():
                yield from self._query(layout, body)
            case Changes():
                yield from self._changes(layout, body)
            case Commits(commits):
                yield from self._commits(commits)
            case Flush(doubted=doubted):
                yield _keys(
                    ROWS.of(layout), [position for _, position in doubted[:BATCH_ITEMS_MAX]]
                )
            case CheckIndex(_, cursor) if cursor.startswith(ROWS.prefix):
                yield (span := Span(ROWS.of(layout) + cursor[1:], under(ROWS.of(layout))[1]))
                yield self._rows.derived_keys(self._store.page(span).items)
            case CheckIndex(index, cursor):
                yield (span := Span(ENTRIES.of(index) + cursor[1:], under(ENTRIES.of(index))[1]))
                yield _keys(ROWS.of(layout), [at for _, at in self._store.page(span).items])

    def of_message(self, layout: int, message: PeerMessage) -> Needs:
        match message:
            case AskVote(writes=writes, reads=reads):
                yield from self._reads(layout, reads)
                yield from self._writes(layout, writes)
            case Batch(items=items):
                yield from self._rows.needs(layout, [(i.key, i.row or None) for i in items])
                yield _keys(TOMBSTONES.of(layout), [item.key for item in items])
            case ClaimEntries(claims=claims):
                yield _keys(ROWS.of(layout), [claim.entry for claim in claims])
            case AskOwners(questions=questions):
                yield _keys(ROWS.of(layout), [each.owner.position for each in questions])

    def _writes(self, layout: int, writes: Sequence[Write]) -> Needs:
        rows, has_derived = [], bool(self._rows.following(layout, ()))
        for write in writes:
            if len(write.body) > ROW_BYTES_MAX or (write.kind == _ERASE and len(writes) > 1):
                return
            if write.kind == _ERASE:
                end = Erase.decode(write.position, write.body).end
                yield Span(*ROWS.between(layout, write.position, end), items_max=ERASE_ROWS)
            is_put = has_derived and write.kind == Kind.PUT
            rows.append((write.position, stored_row(0, write.body) if is_put else None))
        yield from self._rows.needs(layout, rows)
        yield _keys(MARKERS.of(layout), [write.position for write in writes])

    def _reads(self, layout: int, reads: Sequence[Noted]) -> Needs:
        """The client has just read them, so an interval is seldom cold."""
        keys = [read.start for read in reads if not read.end]
        yield _keys(ROWS.of(layout), keys)
        yield _keys(MARKERS.of(layout), keys)

    def _commits(self, commits: Sequence[bytes]) -> Needs:
        """Only for what is led here. The other primaries are asked to vote."""
        writes: dict[int, list[Write]] = defaultdict(list)
        reads: dict[int, list[Noted]] = defaultdict(list)
        room = REQUEST_ITEMS_MAX
        for commit in map(decode_commit, commits):
            for layout, write in commit.writes:
                if self._leads(layout, write.position):
                    writes[layout].append(write)
            for read in commit.reads:
                if self._leads(read.layout, read.start):
                    reads[read.layout].append(read)
            if (room := room - len(commit.writes) - len(commit.reads)) <= 0:
                break
        for layout, noted in reads.items():
            yield from self._reads(layout, noted)
        for layout, own in writes.items():
            yield from self._writes(layout, own)

    def _leads(self, layout: int, position: bytes) -> bool:
        found = self._map.layout(layout)
        hosted = found and self._partitions.get(found.at(position).id)
        return bool(hosted and hosted.leader)

    def _scan(self, layout: int, scan: Scan) -> Needs:
        if not (found := self._map.layout(layout)):
            return
        partition = found.before(scan.end) if scan.reverse else found.at(scan.start)
        start, end = max(scan.start, partition.start), min(scan.end, partition.end)
        count = min(scan.limit or BATCH_ITEMS_MAX, BATCH_ITEMS_MAX)
        count = max(count, BATCH_ITEMS_MAX // 4) if scan.where or scan.at else count
        span = Span(*ROWS.between(layout, start, end), scan.reverse, count, BATCH_BYTES_MAX)
        yield span
        if not scan.at:
            return
        yield (markers := Span(*MARKERS.between(layout, start, end), scan.reverse))
        hosted = self._partitions.get(partition.id)
        if hosted and hosted.state.history.progress.newest > scan.at:
            keys = self._store.keys(span)[0] + self._store.keys(markers)[0]
            yield from self._past(layout, [key[PREFIX_BYTES:] for key in keys], scan.at)

    def _past(self, layout: int, positions: Sequence[bytes], at: int) -> Needs:
        store, rows, markers = self._store, ROWS.of(layout), MARKERS.of(layout)
        yield _keys(markers, positions)
        versions, room = {}, BATCH_BYTES_MAX
        for position in positions:
            if room > 0:
                room -= len(row := store.get(rows + position) or b"")
                marker = b"" if row else store.get(markers + position) or b""
                versions[position] = version_of(row) if row else int.from_bytes(marker)
        keys = {p: history_key(HISTORY.of(layout), v, p) for p, v in versions.items() if v > at}
        for _ in range(CHANGES_BACK_MAX if keys else 0):
            yield list(keys.values())
            records, keys, room = keys, {}, BATCH_BYTES_MAX
            for position, key in records.items():
                if room > 0 and (stored := store.get(key)):
                    room -= len(stored)
                    if (previous := decode_record(stored).previous) > at:
                        keys[position] = history_key(HISTORY.of(layout), previous, position)

    def _query(self, layout: int, query: Query) -> Needs:
        scan, edges = query.scan, [edge for interval in query.intervals for edge in interval]
        wanted = min(scan.limit or BATCH_ITEMS_MAX, BATCH_ITEMS_MAX)
        keys = ENTRIES.between(query.index, scan.start, scan.end)
        span = Span(*keys, scan.reverse, min(4 * wanted, PAGE_ITEMS))
        wanted = QUERY_ENTRIES_MAX if scan.where else wanted
        for _ in range(QUERY_ENTRIES_MAX // PAGE_ITEMS):
            yield span
            items, rest = self._store.page(span)
            positions = [at for _, at in items if bisect_right(edges, at) % 2][:wanted]
            yield _keys(ROWS.of(layout), positions)
            span = span._replace(end=rest) if scan.reverse else span._replace(start=rest)
            span = span._replace(items_max=min(4 * span.items_max, PAGE_ITEMS))
            if (wanted := wanted - len(positions)) <= 0 or span.start >= span.end:
                return

    def _changes(self, layout: int, changes: Changes) -> Needs:
        """The records of other nodes' partitions lie between, and an insert's lacks its row."""
        edges = [edge for interval in changes.intervals for edge in interval]
        start, end = (
            history_key(HISTORY.of(layout), changes.after, b""),
            under(HISTORY.of(layout))[1],
        )
        start += changes.after_position[:POSITION_BYTES_MAX]
        wanted, room = BATCH_ITEMS_MAX, min(changes.bytes_max or BATCH_BYTES_MAX, BATCH_BYTES_MAX)
        for _ in range(_CHANGE_PAGES_MAX):
            yield (span := Span(start, end))
            items, start = self._store.page(span)
            own = [item for item in items if bisect_right(edges, position_in_history(item[0])) % 2]
            inserts = [key for key, r in own if decode_record(r).kind == ChangeKind.INSERT]
            yield _keys(ROWS.of(layout), map(position_in_history, inserts))
            wanted, room = wanted - len(own), room - sum([len(stored) for _, stored in own])
            if start >= end or wanted <= 0 or room <= 0:
                return


def _keys(prefix: bytes, positions: Iterable[bytes]) -> list[bytes]:
    return [prefix + position for position in positions]

"""The requests of transactions: reads that are noted, and the commits that carry the notes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from shardkv.internal.requests.calls import Call, Network, Receiver
from shardkv.internal.requests.fingerprints import fingerprint, misuse, table_id
from shardkv.internal.requests.placing import Swapped, any_layout_of, place
from shardkv.internal.retry import Again, Home, Name, Verdict, WriteRetries
from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.salts import unsalted
from shardkv_proto.errors import Conflict, Error, InvalidRequest
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX, TRANSACTION_WAIT_MS_MAX
from shardkv_proto.operations import Outcome, Status, Write
from shardkv_proto.records import Table
from shardkv_proto.requests import Body, Commits, Gets, Reply
from shardkv_proto.transactions import Commit, Noted

WAIT_SHARE = 0.8  # Of the time that is left, for locks. The rest is for the answer.


class Found(Struct, gc=False):
    """What a noted get found."""

    stored: bytes
    noted: Noted
    renamed: int  # Of its table, then.


class NotedGetCall(Call[Found]):
    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        for first in range(0, len(items), BATCH_ITEMS_MAX):
            part = items[first : first + BATCH_ITEMS_MAX]
            yield Gets([self._positions[item] for item in part], noted=True), part

    def _answered(self, items: list[int], reply: Reply) -> None:
        assert self._landing
        layout, renamed = self._landing.layout, self._landing.renamed
        self._network.calls.see(max(reply.versions, default=0))
        done, found = [], []
        for item, status, value, stamp in zip(
            items, reply.statuses, reply.values, reply.versions, strict=True
        ):
            if status:
                self._read_failed(item, status, value.decode(errors="replace"))
            else:
                done.append(item)
                found.append(
                    Found(value, Noted(layout, self._positions[item], b"", stamp), renamed)
                )
        if done:
            self._settle_all(done, found)


class Submission(Struct):
    """A transaction on its way. With no writes and a name, it asks for that one's outcome."""

    home: bytes  # A plain position, of the table that it is submitted with.
    writes: Sequence[tuple[Table, Write]] = ()  # At plain positions.
    reads: list[Noted] = []
    renamed: dict[int, int] = {}  # By layout that was read, unless it is 0.
    began_ms: int = 0
    returns_rows: bool = False
    waits_until: float = inf  # For locks, by the loop's time, if its call lasts that long.
    # The rest is kept by its call.
    ordinal: int = 0
    table_ids: list[int] = []  # What the name of each write's table meant when it was sent.
    sent_home: Home | None = None


class CommitCall(Call[Outcome]):
    """Transactions whose homes are in one table. The result is an outcome whose status is OK.

    Each is encoded anew whenever it is sent, since any of its tables may have been salted or given
    a new key. If one is in doubt and can no longer be put as it was, its outcome is asked for.
    """

    def __init__(
        self,
        network: Network,
        table: Table,
        submissions: Sequence[Submission],
        receiver: Receiver[Outcome],
        *,
        read_only: bool = False,
        name: Name | None = None,
    ) -> None:
        super().__init__(
            network, table, [each.home for each in submissions], receiver, stored=False
        )
        for ordinal, submission in enumerate(submissions, name.ordinal if name else 0):
            submission.ordinal = ordinal
        self._submissions = submissions
        self._is_read_only = read_only
        self._name = name
        self._encoded: dict[int, bytes] = {}
        self._expired: list[Submission] = []
        self._retries = WriteRetries(
            name.request_id if name else b"" if read_only else network.new_request_id(),
            resent=bool(name),
            fingerprint=self._fingerprint,
            what="transaction",
        )

    def start(self) -> None:
        """Under a caller's request id goes only what went under it before."""
        given = self._name.fingerprint if self._name else ""
        first = self._submissions[0]
        if given and first.writes and (error := misuse(given, self._fingerprint(first))):
            self._receiver.deliver([0], [error])
        else:
            super().start()

    def _send(self, items: Sequence[int]) -> None:
        if self._expired:
            self._retries.renew(self._expired, self._network.new_request_id())
            self._expired = []
        super()._send(items)

    def _place(self, now: Table, item: int) -> bytes:
        if not self._is_read_only:
            with suppress(InvalidRequest):
                return super()._place(now, item)
        return self._given[item]  # It has no write that can be sent, so any partition will do.

    def _send_in(self, layout: Layout, items: Sequence[int]) -> None:
        now_s = self._network.loop.time()
        self._encoded = {}
        for item in items:
            left_s = min(self._last_attempt_at, self._submissions[item].waits_until) - now_s
            wait_ms = max(0, min(int(left_s * WAIT_SHARE * 1000), TRANSACTION_WAIT_MS_MAX))
            try:
                self._encoded[item] = self._commit(item, layout.table, wait_ms).encode()
            except Error as error:
                self._fail([item], error)
        super()._send_in(layout, list(self._encoded))

    def _commit(self, item: int, now: Table, wait_ms: int) -> Commit:
        submission = self._submissions[item]
        if self._is_read_only:
            self._check_reads(submission)
            return Commit(reads=submission.reads, renamed=submission.renamed, wait_ms=wait_ms)
        is_doubted, home = self._retries.in_doubt(submission), submission.sent_home
        if is_doubted and home and home.table != now.id:
            raise Swapped(now.name)
        renamed = {now.layout: now.renamed.revision} if now.renamed.revision else {}
        try:
            writes, reads = self._placed(submission, renamed, is_doubted), submission.reads
            self._check_reads(submission)
            renamed |= submission.renamed
        except Error:
            if not is_doubted:
                raise
            writes, reads = [], []
        position = self._positions[item]
        submission.sent_home = home = Home(now.id, now.layout, unsalted(now.salts, position))
        if (named := self._name and self._name.home) and named.position != home.position:
            writes, reads = [], []  # It has a new key, under which `settle` could miss a commit.
        return Commit(
            self._retries.request_id(submission),
            submission.ordinal,
            now.layout,
            position,
            writes,
            reads,
            renamed,
            submission.began_ms,
            wait_ms,
            submission.returns_rows,
        )

    def _check_reads(self, submission: Submission) -> None:
        """A node cannot tell a layout that has gone from one that it has yet to hear of. And it
        only tells a write under an old name to come again, which would not mend a read.
        """
        for id in {noted.layout for noted in submission.reads}:
            if (layout := self._network.feed.map.layout(id)) is None:
                raise Conflict(
                    "a table that the transaction read has been dropped, salted or rekeyed"
                )
            if layout.table.renamed.revision > submission.renamed.get(id, 0):
                raise Conflict("a table that the transaction read has since been renamed")

    def _placed(
        self, submission: Submission, renamed: dict[int, int], is_doubted: bool
    ) -> list[tuple[int, Write]]:
        map, placed, ids = self._network.feed.map, [], []
        opened = now = None
        for table, write in submission.writes:
            if table is not opened or now is None:
                opened, now = table, any_layout_of(map, table).table
                if now.renamed.revision:
                    renamed[now.layout] = now.renamed.revision
            if now.salts or now.layout != table.layout:
                placed.append(
                    (now.layout, replace(write, position=place(table, now, write.position)))
                )
            else:
                placed.append((now.layout, write))
            ids.append(now.id)
        if is_doubted and submission.table_ids and ids != submission.table_ids:
            raise Swapped(self._table.name)  # A clone may have the first attempt's writes already.
        submission.table_ids = ids
        return placed

    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        parts: list[list[int]] = []
        room_bytes = 0
        for item in items:
            size_bytes = len(self._encoded[item])
            if size_bytes > room_bytes or len(parts[-1]) == BATCH_ITEMS_MAX:
                parts.append([])
                room_bytes = BATCH_BYTES_MAX
            parts[-1].append(item)
            room_bytes -= size_bytes
        seen, encoded = self._network.calls.seen, self._encoded
        for part in parts:
            yield Commits([encoded[item] for item in part], seen, self._is_read_only), part

    def _addressed(self, table: Table) -> tuple[int, int]:
        return 0, 0  # Each commit names its own.

    def _answered(self, items: list[int], reply: Reply) -> None:
        self._network.calls.see(max(reply.versions, default=0))
        outcomes = list(map(Outcome, reply.statuses, reply.versions, reply.values))
        for slot, detail in (reply.details or {}).items():
            outcomes[slot] = replace(outcomes[slot], detail=detail)
        if reply.statuses.count(Status.OK) == len(items):
            self._settle_all(items, outcomes)
            return
        for item, outcome in zip(items, outcomes, strict=True):
            verdict = self._retries.answered(self._submissions[item], outcome)
            self._follow(item, verdict, outcome.value.decode(errors="replace"), reply)

    def _refused(self, items: list[int], reply: Reply) -> None:
        if self._is_read_only:
            super()._refused(items, reply)
            return
        for item in items:
            verdict = self._retries.refused(self._submissions[item], reply.status, reply.message)
            self._follow(item, verdict, reply.message, reply)

    def _follow(self, item: int, verdict: Verdict, reason: str, reply: Reply) -> None:
        if not isinstance(verdict, Again):
            self._settle(item, verdict)
            return
        if verdict is Again.NEW_ID:
            self._network.feed.set_clock(reply.clock_ms)
            self._expired.append(self._submissions[item])
        self._repeat(item, reason, at_once=verdict is Again.AT_ONCE)

    def _subject(self) -> str:
        return "a partition of the transaction"

    def _give_up(self, item: int, error: Error) -> Error:
        return (
            error if self._is_read_only else self._retries.give_up(self._submissions[item], error)
        )

    def _fingerprint(self, submission: Submission) -> str:
        """With the home, at which a later call can ask for the outcome."""
        if self._name and self._name.home and not submission.writes:
            return self._name.fingerprint
        map, writes = self._network.feed.map, submission.writes
        ids = submission.table_ids or [table_id(map, table) for table, _ in writes]
        home = (self._name and self._name.home) or submission.sent_home
        each = [(id, table.schema, write) for id, (table, write) in zip(ids, writes, strict=True)]
        return fingerprint(each) + (f"-{home}" if home else "")

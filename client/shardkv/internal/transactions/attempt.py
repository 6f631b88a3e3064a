"""One run of a transaction: what it has read and written, and how it ends."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from shardkv.internal.requests.commits import Found, Submission
from shardkv.internal.requests.dispatcher import Dispatcher, Draft, unwrap
from shardkv.internal.requests.fingerprints import fingerprint, table_id
from shardkv.internal.requests.runtime import sleep
from shardkv.internal.requests.turns import RowName, Turn
from shardkv.internal.retry import Home, Name
from shardkv.internal.scans.plan import ScanPlan
from shardkv.internal.transactions.pending import after_writes, replaces
from shardkv.internal.transactions.scans import TransactionScan
from shardkv_proto.encoding.rows import version_of
from shardkv_proto.errors import Conflict, Error, InvalidRequest, Unavailable
from shardkv_proto.limits import (
    TRANSACTION_BYTES_MAX,
    TRANSACTION_READ_BYTES_MAX,
    TRANSACTION_READS_MAX,
    TRANSACTION_TABLES_MAX,
    TRANSACTION_WRITES_MAX,
)
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_proto.records import Table
from shardkv_proto.transactions import Noted

BACKOFF_SECONDS_MIN = 0.002
BACKOFF_SECONDS_MAX = 0.5
BACKOFF_SHARE_MAX = 0.05  # Of the time that is left.

_CHECK = int(Kind.CHECK)
_TOO_MANY_READS = f"{TRANSACTION_READS_MAX:,} reads, each a key or a page of a scan"


def check_present(stale: object, at: object) -> None:
    if stale or at is not None:
        what = "make a stale read" if stale else "read the past"
        raise InvalidRequest(f"a transaction cannot {what}: do that outside the transaction")


class TableState:
    """What a transaction has done in one table, by plain position."""

    __slots__ = ("found", "record", "scans", "writes")

    def __init__(self, record: Table) -> None:
        self.record = record
        self.found: dict[bytes, Found] = {}
        self.scans: list[TransactionScan] = []
        self.writes: dict[bytes, list[Write]] = {}  # Less the checks.


class Attempt:
    """Only its coroutines need the event loop. After a fork, give it the child's `dispatcher`."""

    def __init__(self, dispatcher: Dispatcher, name: Name | None = None) -> None:
        self.dispatcher = dispatcher
        self.writes: list[tuple[Table, Write]] = []
        self.outcome: Outcome | None = None  # Once it has committed.
        self.is_submitted = self.is_ended = False
        self.returns_rows = False  # Set it to get the row after each update, in the outcome.
        self.gives_way = False  # To those whose turn it is. Set it only if `retry` will follow.
        # It first sees the error of a write that failed, or that a read found is bound to.
        self.on_failure: Callable[[Error], None] = _ignore
        self.began_ms = dispatcher.network.feed.clock_ms()  # Of the first attempt.
        self._name = name
        self._tables: dict[str, TableState] = {}
        self._adopted: list[tuple[Noted, int]] = []
        self._size_bytes = 0
        self._read_count = 0
        self._excess = ""  # The limit that it has passed.
        self._earlier_attempts = 0
        self.turn: Turn | None = None
        self._started_at: float | None = None
        self._deadline: float | None = None

    def write(self, table: Table, draft: Draft) -> None:
        state, write = self._state(table), Write(len(self.writes), *draft)
        self._size_bytes += len(write.position) + len(write.body) + len(write.where)
        if write.ordinal == TRANSACTION_WRITES_MAX:
            raise self._past_limit(f"{TRANSACTION_WRITES_MAX:,} writes")
        if self._size_bytes > TRANSACTION_BYTES_MAX:
            raise self._past_limit(f"{TRANSACTION_BYTES_MAX >> 20} MiB of writes")
        self.writes.append((table, write))
        if write.kind != _CHECK:
            state.writes.setdefault(write.position, []).append(write)

    def written(self, table: Table) -> list[bytes]:
        return list(self._state(table).writes)

    async def get(self, table: Table, position: bytes) -> bytes:
        return (await self.get_many(table, [position]))[0]

    async def get_many(self, table: Table, positions: Sequence[bytes]) -> list[bytes]:
        """Stored rows, which are empty where there is none."""
        state, count = self._state(table), len(self.writes)
        await self.read(table, self.unread(table, positions, count))
        if not state.writes:
            return [state.found[position].stored for position in positions]
        return [self.row(table, position, count) for position in positions]

    async def read(self, table: Table, unread: list[bytes]) -> None:
        """Get these rows from their nodes, and note them."""
        state = self._state(table)
        if unread:
            self.count_reads(len(unread))
            found = list(map(unwrap, await self.dispatcher.get_noted(table, unread)))
            if state.scans:
                await self._confirm_scanned(state, zip(unread, found, strict=True))
            self.check_open()
            for position, each in zip(unread, found, strict=True):
                state.found.setdefault(position, each)

    def has_read(self, table: Table, position: bytes) -> bool:
        return position in self._state(table).found

    def forget(self, table: Table, position: bytes) -> None:
        """Nothing rests on a read, so it is not to be validated."""
        self._state(table).found.pop(position, None)

    def scan(self, plan: ScanPlan) -> TransactionScan:
        state = self._state(plan.table)
        check_present(plan.stale, plan.past or plan.at)
        state.scans.append(scan := TransactionScan(self, plan))
        return scan

    async def commit(self) -> int:
        """Returns its version, or 0 if it has neither read nor written."""
        self.check_open()
        self.end()
        try:
            return await self._commit()
        finally:
            await self.end_turn()

    async def _commit(self) -> int:
        if self.writes:
            if self.gives_way and self._is_out_of_turn():
                raise Conflict("other transactions of this client were using the same rows")
            table, first = self.writes[0]
            submission = self._submission(first.position, self.notes())
            submission.writes, submission.returns_rows = self.writes, self.returns_rows
            self.is_submitted = True
            result = await self.dispatcher.commit(table, submission, self._name)
            if isinstance(result, Error):
                self.on_failure(result)
            self.outcome = unwrap(result)
        elif self._name:
            raise InvalidRequest(
                "the request id is that of a transaction with writes: repeat the same writes"
            )
        else:
            self.outcome = await self._validate(self.notes())
        return self.outcome.version if self.outcome else 0

    async def abort(self, error: BaseException) -> None:
        """The caller's code raised `error`. If that may be due to old reads, this is a conflict."""
        self.end()
        await self.end_turn()
        if not (self._excess or isinstance(error, Conflict | Unavailable)):
            await self._validate(self.notes())

    async def retry(self, conflict: Conflict) -> "Attempt":
        """Pause, wait for a turn at its rows, and give the next attempt.

        Of those who want the same rows, about one commits in the time that an attempt takes. So the
        pause is random, up to that time doubled for each conflict so far. It shortens again
        as the deadline nears, or newcomers, who pause least, would starve those who have waited.
        """
        network, count = self.dispatcher.network, self._earlier_attempts + 1
        started_at, deadline = self._start()
        now = network.loop.time()
        took_s = max(now - started_at, BACKOFF_SECONDS_MIN)
        if now >= deadline:
            tries = f"{count:,} attempts" if count > 1 else "one attempt"
            raise Conflict(f"{conflict}; gave up after {tries} in {network.timeout:g} s") from None
        if not self._is_out_of_turn():  # Or the queue is pause enough.
            left_s = (deadline - now) * BACKOFF_SHARE_MAX
            longest_s = min(took_s * (1 << min(count, 16)), left_s, BACKOFF_SECONDS_MAX)
            await sleep(network.loop, longest_s * int.from_bytes(network.random.randbytes(1)) / 256)
        following = Attempt(self.dispatcher)
        following.began_ms, following._deadline = self.began_ms, deadline
        following._earlier_attempts = count
        if rows := self._contested():
            following.turn = await network.turns.take(network.loop, rows, (deadline - now) / 2)
        return following

    def _contested(self) -> list[RowName]:
        """Those that it got and then wrote, which no two transactions can do side by side."""
        tables = self._tables.items()
        return [(name, at) for name, state in tables for at in state.writes if at in state.found]

    def _is_out_of_turn(self) -> bool:
        network = self.dispatcher.network
        if not (taken := network.turns.taken) or taken.isdisjoint(self._contested()):
            return False
        return network.loop.time() < self._start()[1]

    async def end_turn(self) -> None:
        if turn := self.turn:
            network, self.turn = self.dispatcher.network, None
            network.turns.give_back(network.loop, turn)

    def end(self) -> None:
        self.is_ended = True

    def check_open(self) -> None:
        if self.is_ended:
            raise InvalidRequest(
                "the transaction has ended: use it, and its scans, inside its function or block"
            )
        if self._excess:  # Even if the caller went on, a part of its writes must not commit.
            raise self._past_limit(self._excess)

    # For a server, whose callers read in one call and commit in another.

    async def get_first(self, table: Table, positions: list[bytes], bytes_max: int) -> list[bytes]:
        """As the dispatcher's. It is for an attempt that does nothing else."""
        state = self._state(table)
        found = list(
            map(unwrap, await self.dispatcher.get_first_noted(table, positions, bytes_max))
        )
        for position, each in zip(positions, found, strict=False):
            state.found.setdefault(position, each)
        return [state.found[position].stored for position in positions[: len(found)]]

    def adopt(self, notes: Sequence[tuple[Noted, int]]) -> None:
        """Commit only if what another attempt has read still holds."""
        self.count_reads(len(notes))
        self._adopted += notes

    def new_name(self) -> Name:
        """For these writes, whose caller may never hear how their commit ended."""
        if not self.writes:
            raise InvalidRequest("a transaction with no writes needs no request id")
        network, (first_table, first) = self.dispatcher.network, self.writes[0]
        each = [(table_id(network.feed.map, t), t.schema, write) for t, write in self.writes]
        home = Home(first_table.id, first_table.layout, first.position)
        return Name(network.new_request_id(), 0, f"{fingerprint(each)}-{home}")

    # For its scans.

    def unread(self, table: Table, positions: Iterable[bytes], count: int) -> list[bytes]:
        """Those that must be read, to tell what the first `count` writes leave there."""
        state = self._tables[table.name]
        unread = [each for each in dict.fromkeys(positions) if each not in state.found]
        if state.writes:
            return [each for each in unread if not any(map(replaces, _first(state, each, count)))]
        return unread

    def row(self, table: Table, position: bytes, count: int, stored: bytes = b"") -> bytes:
        """After the first `count` writes. `stored` is the row before, if no get has read it."""
        state = self._tables[table.name]
        if found := state.found.get(position):
            stored = found.stored
        if not (writes := _first(state, position, count)):
            return stored
        start = max((at for at, write in enumerate(writes) if replaces(write)), default=0)
        now_ms = self.dispatcher.network.feed.clock_ms()
        try:
            return after_writes(table, stored, writes[start:], now_ms)
        except Error as error:
            self.on_failure(error)
            raise

    def count_reads(self, count: int) -> None:
        self._start()
        self._read_count += count
        if self._read_count > TRANSACTION_READS_MAX:
            raise self._past_limit(_TOO_MANY_READS)

    async def confirm_overlap(self, scan: TransactionScan, start: bytes, end: bytes) -> None:
        """A scan has read [start, end). What was read there before must still hold."""
        state = self._tables[scan.plan.table.name]
        found = ((e.noted, e.renamed) for at, e in state.found.items() if start <= at < end)
        scanned = (each.notes(start, end) for each in state.scans if each is not scan)
        await self._validate(chain(found, *scanned))

    async def _confirm_scanned(self, state: TableState, got: Iterable[tuple[bytes, Found]]) -> None:
        """Likewise for gets. A row that is no newer than a scan is as that scan saw it."""
        await self._validate(
            (noted, renamed)
            for position, found in got
            for scan in state.scans
            for noted, renamed in scan.notes(position, position + b"\0")
            if not found.stored or version_of(found.stored) > noted.stamp
        )

    def notes(self) -> Iterable[tuple[Noted, int]]:
        """All that was read, each with the `renamed` of its table then."""
        yield from self._adopted
        for state in self._tables.values():
            for found in state.found.values():
                yield found.noted, found.renamed
            for scan in state.scans:
                yield from scan.notes()

    async def _validate(self, notes: Iterable[tuple[Noted, int]]) -> Outcome | None:
        submission = self._submission(b"", notes)
        if not submission.reads:
            return None
        # Any node will do, but one that leads what was read has less to ask of others.
        first, map = submission.reads[0], self.dispatcher.network.feed.map
        layout = map.layout(first.layout)
        if layout is None or layout.table.retired:
            raise Conflict("a table that the transaction read has been dropped, salted or rekeyed")
        submission.home = first.start
        return unwrap(await self.dispatcher.commit(layout.table, submission))

    def _submission(self, home: bytes, notes: Iterable[tuple[Noted, int]]) -> Submission:
        _, deadline = self._start()
        reads, size_bytes = [], 0
        renamed: dict[int, int] = {}
        for noted, revision in notes:
            reads.append(noted)
            size_bytes += len(noted.start) + len(noted.end)
            if renamed.setdefault(noted.layout, revision) != revision:
                raise Conflict("a table was renamed between two reads of the transaction")
        if len(reads) > TRANSACTION_READS_MAX:
            raise self._past_limit(_TOO_MANY_READS)
        if size_bytes > TRANSACTION_READ_BYTES_MAX:
            raise self._past_limit(f"{TRANSACTION_READ_BYTES_MAX >> 20} MiB of keys that are read")
        renamed = {layout: revision for layout, revision in renamed.items() if revision}
        submission = Submission(home, (), reads, renamed, self.began_ms)
        if self._earlier_attempts:  # The first may be a block that lasts longer than the timeout.
            submission.waits_until = deadline
        return submission

    def _start(self) -> tuple[float, float]:
        """When this attempt first needed the loop, and when no other may follow."""
        network = self.dispatcher.network
        if self._started_at is None:
            self._started_at = network.loop.time()
        if self._deadline is None:
            self._deadline = self._started_at + network.timeout
        return self._started_at, self._deadline

    def _state(self, table: Table) -> TableState:
        self.check_open()
        state = self._tables.get(table.name)
        if state is None:
            if table.counters:
                raise InvalidRequest(
                    f"a transaction cannot use {table.name!r}, which is a counter table: keep the "
                    "number in an ordinary table, and change it with `add`"
                )
            if len(self._tables) == TRANSACTION_TABLES_MAX:
                raise self._past_limit(f"{TRANSACTION_TABLES_MAX} tables")
            state = self._tables.setdefault(table.name, TableState(table))  # Threads may race.
        elif state.record is not table and state.record.schema != table.schema:
            raise InvalidRequest(
                f"the transaction has two handles of table {table.name!r}, from before and after "
                "its key changed: open it again with db.table()"
            )
        return state

    def _past_limit(self, limit: str) -> InvalidRequest:
        self._excess = limit
        return InvalidRequest(f"a transaction's limit is {limit}")


def _ignore(error: Error) -> None:
    pass


def _first(state: TableState, position: bytes, count: int) -> list[Write]:
    """A row's writes among the first `count` of the transaction."""
    return [write for write in state.writes.get(position, ()) if write.ordinal < count]

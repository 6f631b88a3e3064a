"""Snapshots and feeds, while a few rows change all the time.

At the end one feed from the beginning is held to the writes' answers and to the table. Every
snapshot, and every feed that was read during the faults, must then agree with that one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, cast

from shardkv import Database, Row, Table
from shardkv_deploy.chaos.workloads.base import Caller, Entry, Workload, complain

KEYS = 40
PARTITIONS = 4
SHARES = {"put": 5, "delete": 1, "snapshot": 2, "feed": 2}

State = dict[int, int]  # Each key's serial, which names the put that wrote it.


class Seen(NamedTuple):
    """A change, with serials for rows."""

    version: int
    key: int
    old: int | None
    new: int | None


class History(Workload):
    def create(self, db: Database) -> Table:
        boundaries = list(range(0, KEYS, KEYS // PARTITIONS))[1:]
        table = db.create_table(self.name, range="key:int", split_at=boundaries, history="1d")
        with db.snapshot(self.name) as empty:
            self._start = empty.version
        self._cursors: dict[str, str] = {}
        self._feeds: defaultdict[str, list[Seen]] = defaultdict(list)  # By caller.
        return table

    def step(self, caller: Caller) -> None:
        name, table, key = caller.name, caller.table, caller.random.randrange(KEYS)
        match caller.random.choices(list(SHARES), list(SHARES.values()))[0]:
            case "put":
                row = {"key": key, "serial": next(self.serials)}
                self.attempt(name, row["serial"], "put", lambda: table.put(row))
            case "delete":
                self.attempt(
                    name, key, "delete", lambda: _serial(table.delete(key, return_old=True))
                )
            case "snapshot":
                self.attempt(name, None, "snapshot", lambda: self._read_twice(caller))
            case "feed":
                self.attempt(name, None, "feed", lambda: self._read_on(name, table))

    def _read_twice(self, caller: Caller) -> tuple[int, State, State]:
        with caller.db.snapshot(self.name) as snapshot:
            scanned = _state(caller.table.scan(at=snapshot))
            got = _state(filter(None, caller.table.get_many(range(KEYS), at=snapshot)))
            return snapshot.version, scanned, got

    def _read_on(self, caller: str, table: Table) -> int:
        """To the present, from the caller's last change. Returns how many it has had in all."""
        for change in table.changes(since=self._cursors.get(caller, self._start), follow=False):
            key = cast(int, change.key[0])
            seen = Seen(change.version, key, _serial(change.old), _serial(change.new))
            self._feeds[caller].append(seen)
            self._cursors[caller] = change.cursor
        return len(self._feeds[caller])

    def check(self) -> Iterator[str]:
        self._read_on("last", self.table)
        feed = self._feeds["last"]
        yield from self._check_feed(feed)
        strayed = [name for name, own in self._feeds.items() if own != feed[: len(own)]]
        yield from complain("callers whose feed differs from the last", strayed)
        yield from self._check_snapshots(feed)
        yield from self._check_freshness()

    def _check_feed(self, feed: list[Seen]) -> Iterator[str]:
        mirror: State = {}
        broken = [change.version for change in feed if _apply(mirror, change) != change.old]
        yield from complain("changes whose old row is not the one before", broken)
        disordered = [b.version for a, b in pairwise(feed) if a[:2] >= b[:2]]
        yield from complain("changes repeated or out of order", disordered)
        if mirror != _state(self.table.scan()):
            yield "the feed does not rebuild the table"
        puts = {(change.new, change.version) for change in feed}
        deleted = {change.old for change in feed if change.new is None}
        missing = [e.key for e in self._answered("put") if (e.key, e.result) not in puts]
        missing += [
            e.result for e in self._answered("delete") if e.result and e.result not in deleted
        ]
        yield from complain("acknowledged writes missing from the feed", missing)
        times = Counter(change.new for change in feed if change.new)
        allowed = Counter(
            e.key for e in self.history if e.call == "put" and e.outcome != "unavailable"
        )
        yield from complain("puts in the feed twice, or though refused", times - allowed)

    def _check_snapshots(self, feed: list[Seen]) -> Iterator[str]:
        mirror: State = {}
        wrong, ahead = [], feed[::-1]
        snapshots = sorted((e.result for e in self._answered("snapshot")), key=lambda s: s[0])
        for version, scanned, got in snapshots:
            while ahead and ahead[-1].version <= version:
                _apply(mirror, ahead.pop())
            if not scanned == got == mirror:
                wrong.append(version)
        yield from complain("snapshots that differ from the feed at their version", wrong)

    def _check_freshness(self) -> Iterator[str]:
        """A read has every put that was acknowledged before it began. A caller's are in order."""
        unended = sorted(self._answered("put"), key=lambda put: -put.end)
        acknowledged, behind = 0, []
        for read in sorted(self._answered("snapshot", "feed"), key=lambda read: read.start):
            while unended and unended[-1].end < read.start:
                acknowledged = max(acknowledged, unended.pop().result)
            if read.call == "snapshot":
                reached = read.result[0]
            else:
                reached = self._feeds[read.caller][read.result - 1].version if read.result else 0
            if reached < acknowledged:
                behind.append(f"{read.call} by {read.caller} at {read.start:.2f}")
        yield from complain("reads that lack an earlier write", behind)
        puts = sorted(self._answered("put"), key=lambda put: (put.caller, put.start))
        reordered = [
            b.key for a, b in pairwise(puts) if a.caller == b.caller and a.result >= b.result
        ]
        yield from complain("puts with no higher version than their caller's last", reordered)

    def _answered(self, *calls: str) -> list[Entry]:
        return [entry for entry in self.history if entry.call in calls and entry.outcome == "ok"]


def _serial(row: Row | None) -> int | None:
    return row["serial"] if row else None


def _state(rows: Iterable[Row]) -> State:
    return {row["key"]: row["serial"] for row in rows}


def _apply(mirror: State, change: Seen) -> int | None:
    """Returns what was there."""
    old = mirror.pop(change.key, None)
    if change.new:
        mirror[change.key] = change.new
    return old

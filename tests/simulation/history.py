"""Snapshots and feeds, held against the true order of commits.

The simulator watches each entry commit, and keeps every change apart from the nodes' own history.
Reads are judged only at the end, so a change that commits below a version which was read shows.
"""

from bisect import bisect_right
from collections import defaultdict
from functools import partial
from operator import attrgetter
from typing import NamedTuple
from unittest.mock import patch

from shardkv.expressions import update_of
from shardkv.internal.history import merge, primaries
from shardkv.internal.history.cursors import Place
from shardkv.internal.scans.plan import plan_scan
from shardkv.internal.scans.reader import ScanReader
from shardkv_proto import admin
from shardkv_proto.encoding.rows import encode_row, expiry_of, fields_of, version_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import Error, HistoryGone, InvalidRequest, Unavailable
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.operations import ChangeKind, Kind, Outcome, Write
from shardkv_server.core.features.history import changes, past, trimmer
from shardkv_server.core.partition.effects import decode_effect
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged
from shardkv_server.core.storage.tallies import Tally
from tests.simulation import clocks, faults
from tests.simulation.operations import ask, run_plan, token
from tests.simulation.rekeys import BUCKETS, RekeySimulation
from tests.simulation.world import SimulationFailure

SHORT_HISTORY_S = 2
MARGIN_S = 0.6  # For clocks that drift, and commits that take time.
GROUPS, KEYS = range(2), range(10, 100, 20)
BY_RANGE = Schema.parse(range="key:int,group:int")
BY_GROUP = Schema.parse(hash="group:int", sort="key:int")
SCHEMAS = [BY_RANGE, BY_GROUP, Schema.parse(hash="key:int,group:int")]


class Change(NamedTuple):
    version: int
    table: str
    key: tuple
    old: bytes
    new: bytes


def key_in(schema, position):
    values = dict(zip(schema.names, schema.decode(position), strict=True))
    return values["group"], values["key"]


class Truth:
    """Every change that has committed, in the order in which it did."""

    def __init__(self, world, tables):
        self.changes = []
        self.made_at = []  # For each: when its primary made it, on the world's clock.
        self._world, self._tables = world, tables
        self._by_row = defaultdict(list)
        self._seen = set()
        self._logged_at = {}

    def on_append(self, copy, entries):
        for entry in entries:
            self._logged_at.setdefault((copy.record.id, entry.index, entry.epoch), self._world.now)

    def on_commit(self, copy, entries):
        table = copy.runtime.map.table_of(copy.record)
        for entry in entries if table and table.name[0] in self._tables else ():
            name = copy.record.id, entry.index, entry.epoch
            if entry.payload and name not in self._seen:
                self._seen.add(name)
                effect = decode_effect(entry.payload)
                for (position, new, _), change in zip(effect.rows, effect.changes, strict=False):
                    if change:
                        self._add(table, position, version_of(new) if new else change[0], new)
                        self.made_at.append(self._logged_at[name])

    def _add(self, table, position, version, new):
        name, key = table.name[0], key_in(table.schema, position)
        earlier = self._by_row[name, key]
        if earlier and earlier[-1].version >= version and not table.counters:
            raise SimulationFailure(f"the versions of row {key} do not rise: {earlier[-1]}")
        change = Change(version, name, key, earlier[-1].new if earlier else b"", new or b"")
        earlier.append(change)
        self.changes.append(change)

    def row(self, table, key, at):
        changes = self._by_row.get((table, key), ())
        count = bisect_right(changes, at, key=attrgetter("version"))
        return changes[count - 1].new if count else b""

    def rows(self, table, at):
        found = {key: self.row(name, key, at) for name, key in self._by_row if name == table}
        return {key: stored for key, stored in found.items() if stored}


class Snapshots:
    """Writers of every kind on two tables, with readers of snapshots and of the feed."""

    def __init__(self, cluster):
        self._cluster, self._world, self._truth = cluster, cluster.world, cluster.truth
        self._acknowledged = 0  # The highest version of a write that has been.
        self._reads = []  # Table, version, keys or None for all, and the rows found.
        self._feeds = []  # Each with its start, the changes that it gave, and how far it got.

    def activities(self):
        self._tables = [self._cluster.metadata.map.tables[name] for name in self._cluster.TABLES]
        readers = [self._read_snapshots, self._read_snapshots, self._follow]
        return [self._write, self._write, *readers, self._reshape]

    def _reshape(self, client):
        cluster, random = self._cluster, self._world.random
        while cluster.is_working and cluster.reshapes:
            yield random.expovariate(1 / 1.0)
            if cluster.table.schema == BY_GROUP and random.random() < 0.7:
                prefix = BY_GROUP.prefix([random.choice(GROUPS)])
                command = admin.SaltKey("t", prefix, random.choice(BUCKETS), token(cluster))
            else:
                command = admin.RekeyTable("t", random.choice(SCHEMAS), token(cluster))
            yield from run_plan(cluster, command)

    # Writers.

    def _write(self, client):
        world, random, last = self._world, self._world.random, 0
        while self._cluster.is_working:
            yield random.choice([0, 0, 0.02, 0.3])
            table, group = random.choice(self._tables), random.choice(GROUPS)
            if world.chance(0.04):
                yield from client.delete_range(self._tables[1], prefix=group)
                continue
            is_atomic = table.name == "u" and world.chance(0.4)
            keys = random.choices(KEYS, k=3 if is_atomic else random.choice([1, 1, 2]))
            writes = [self._any_write(table.schema, group, key) for key in keys]
            verdicts = yield from client.write(table, writes, atomic=is_atomic)
            versions = {each.version for each in verdicts if isinstance(each, Outcome)}
            if versions and min(versions) <= last:
                raise SimulationFailure(f"a client wrote at {last}, and then at {min(versions)}")
            if is_atomic and len(versions) > 1:
                raise SimulationFailure(f"an atomic batch has the versions {versions}")
            last = max([last, *versions])
            self._acknowledged = max(self._acknowledged, last)

    def _any_write(self, schema, group, key):
        random = self._world.random
        position, body = encode_row(schema, {"group": group, "key": key, "n": random.random()})
        if random.random() < 0.25:
            return Write(0, position, Kind.DELETE, b"")
        return Write(0, position, Kind.PUT, body, ttl_ms=random.choice([0, 0, 0, 200]))

    # Snapshots.

    def _present(self, client):
        due = self._acknowledged
        work = partial(primaries.present, client.network, self._tables)
        version = yield from client.wait_for(self._tables[1], work)
        if isinstance(version, Error):
            self._allow(version, 0)
            return None
        if version < due:
            raise SimulationFailure(f"a snapshot at {version} lacks the acknowledged write {due}")
        return version

    def _read_snapshots(self, client):
        random, taken = self._world.random, []
        while self._cluster.is_working:
            yield random.choice([0, 0.05, 0.4])
            if version := (yield from self._present(client)):
                taken.append(version)
            known = [each.version - random.randrange(2) for each in self._truth.changes[-20:]]
            for at in [*taken[-1:], *random.sample(taken + known, bool(taken))]:
                read = random.choice([self.scan, self._get])
                yield from read(client, random.choice(self._tables), at)

    def scan(self, client, table, at):
        random = self._world.random
        options = {"reverse": random.random() < 0.3 and not table.schema.hashed}

        async def read_all():
            reader, rows = ScanReader(plan_scan(table, options | {"at": at})), []
            while not reader.ended:
                await reader.fetch(client.dispatcher)
                rows += reader._untaken
            return rows

        client._page_rows = random.choice([0, 2])
        rows = yield from client.wait_for(table, read_all)
        return self._note(table, at, None, rows)

    def _get(self, client, table, at):
        random, schema = self._world.random, table.schema
        keys = {(random.choice(GROUPS), random.choice(KEYS)) for _ in range(4)}
        positions = [encode_row(schema, {"group": g, "key": key})[0] for g, key in sorted(keys)]
        work = partial(client.dispatcher.get_many, table, positions, False, at)
        return self._note(table, at, keys, (yield from client.wait_for(table, work)))

    def _note(self, table, at, keys, rows):
        if isinstance(rows, Error):
            self._allow(rows, at)
            return False
        self._world.mark("read at a version")
        if any(version_of(each.old) <= at < each.version for each in self._truth.changes):
            self._world.mark("read of the past")
        self._reads.append((table.name, at, keys, [*filter(None, rows)]))
        return True

    def _allow(self, error, at):
        """History may be gone only where something that came after it is old enough to trim."""
        world, truth = self._world, self._truth
        world.mark(f"refused: {type(error).__name__}")
        if isinstance(error, HistoryGone):
            later = [
                t for c, t in zip(truth.changes, truth.made_at, strict=True) if c.version >= at
            ]
            later += [moment for version, moment in self._cluster.cutovers if version >= at]
            age_s = world.now - min(later, default=world.now)
            is_before = at < max(table.created for table in self._tables)
            if age_s < self._cluster.history_s - MARGIN_S and not is_before:
                self._cluster.expect_whole_history(f"it is gone after {age_s:.1f} s: {error}")
        elif isinstance(error, InvalidRequest):
            # After a step back, the nodes that had reached a version may all have lost it.
            is_lost = "future" in str(error) and self._cluster.has_wrong_clocks
            if not (is_lost or "key" in str(error)):
                raise SimulationFailure(f"a read was refused: {error!r}")
        elif not isinstance(error, Unavailable):
            raise SimulationFailure(f"a read ended in {error!r}")

    # Feeds.

    def _follow(self, client):
        """It begins at a snapshot, now and then falls behind, and restarts from its cursor."""
        world, network, feed = self._world, client.network, None
        while self._cluster.is_working:
            if feed is None:
                yield 0.05
                if not (version := (yield from self._present(client))):
                    continue
                feed = {"start": version, "changes": [], "place": Place(version)}
                self._feeds.append(feed)
                reader = merge.Merge(self._tables, feed["place"])
            if not (yield from self._take(client, reader, feed, 0.5)):
                feed = None
            elif world.chance(0.05):
                world.mark("feed resumed")
                reader.close(network)
                yield world.random.choice([0, 0.5, 3])
                kept = world.random.randint(len(feed["changes"]) * 9 // 10, len(feed["changes"]))
                del feed["changes"][kept:]
                feed["place"] = feed["changes"][-1].place if kept else Place(feed["start"])
                reader = merge.Merge(self._tables, feed["place"])
        if feed:
            reader.close(network)

    def _take(self, client, reader, feed, wait):
        """Returns whether the feed can go on."""
        page = yield from client.wait_for(
            self._tables[1], partial(reader.next, client.network, wait)
        )
        if isinstance(page, Error):
            self._allow(page, feed["place"].version)
            return isinstance(page, Unavailable)
        feed["changes"] += page
        feed["place"] = reader.place
        return True

    # The end.

    def final_activity(self, client):
        version = yield from self._present(client)
        for table in self._tables:
            if not (version and (yield from self.scan(client, table, version))):
                raise SimulationFailure(f"table {table.name} has no snapshot in a healed cluster")
        for feed in self._feeds[-1:]:
            reader = merge.Merge(self._tables, feed["place"], max(version, feed["place"].version))
            deadline = self._world.now + client.timeout_s
            while not reader.has_ended and (yield from self._take(client, reader, feed, None)):
                if self._world.now > deadline:
                    raise SimulationFailure("a feed does not reach the present in a healed cluster")

    def check(self):
        for name, at, keys, found in self._reads:
            rows = self._truth.rows(name, at)
            expected = [stored for key, stored in rows.items() if keys is None or key in keys]
            if sorted(found) != sorted(expected):
                wrong = [(version_of(s), fields_of(s)) for s in set(found) ^ set(expected)]
                raise SimulationFailure(f"a read of {name} at {at} is wrong in {wrong}")
        for feed in self._feeds:
            self._check_feed(feed["start"], feed["changes"], feed["place"])

    def _check_feed(self, start, merged, place):
        mirror = {
            (name, k): row
            for name in self._cluster.TABLES
            for k, row in self._truth.rows(name, start).items()
        }
        given = []
        for number, (at, share, record) in enumerate(merged):
            key = key_in(share.layout.table.schema, record.position)
            given.append(Change(record.version, share.table.name, key, record.old, record.new))
            if mirror.get((share.table.name, key), b"") != record.old:
                raise SimulationFailure(f"a feed's change does not follow its mirror: {record}")
            mirror[share.table.name, key] = record.new
            self._check_kind(record)
            for following in merged[number + 1 : number + 2]:
                is_last = following.record.version > record.version
                if following.place <= at or at.ends_version != is_last:
                    raise SimulationFailure(f"a feed has {following.place} after {at}")
        whole = place.version - (not place.ends_version)
        expected = [each for each in self._truth.changes if start < each.version <= whole]
        if sorted(each for each in given if each.version <= whole) != sorted(expected):
            raise SimulationFailure(f"a feed lacks or invents {set(given) ^ set(expected)}")

    def _check_kind(self, record):
        kind = ChangeKind(record.kind)
        self._world.mark(f"change: {kind.name.lower()}")
        is_right = {
            ChangeKind.INSERT: record.new and not record.old,
            ChangeKind.UPDATE: record.new and record.old,
            ChangeKind.DELETE: record.old and not record.new,
            ChangeKind.EXPIRE: expiry_of(record.old) and not record.new,
        }
        if not is_right[kind]:
            raise SimulationFailure(f"a change is of the wrong kind: {record}")


class Totals(Snapshots):
    """A counter is striped again and again. At a version, it holds the adds up to there."""

    SCHEMA = Schema.parse(hash="group:int,key:int")
    PLAIN = SCHEMA.position([0, 0])

    def activities(self):
        return [each for each in super().activities() if each != self._follow]

    def _reshape(self, client):
        while self._cluster.is_working:
            yield self._world.random.expovariate(1 / 0.7)
            buckets = self._world.random.choice(BUCKETS)
            command = admin.SaltKey("t", self.PLAIN, buckets, token(self._cluster))
            yield from run_plan(self._cluster, command)

    def _write(self, client):
        add = Write(0, self.PLAIN, Kind.UPDATE, encode_update(self.SCHEMA, update_of(add={"n": 1})))
        while self._cluster.is_working:
            yield self._world.random.choice([0, 0.02, 0.3])
            (verdict,) = yield from client.write(self._tables[0], [add])
            if isinstance(verdict, Outcome):
                self._acknowledged = max(self._acknowledged, verdict.version)

    def _get(self, client, table, at):
        work = partial(client.dispatcher.get_many, self._tables[0], [self.PLAIN], False, at)
        return self._note(self._tables[0], at, None, (yield from client.wait_for(table, work)))

    def check(self):
        for name, at, _, found in self._reads:
            total = sum(fields_of(stored)["n"] for stored in found)
            adds = sum(each.table == name and each.version <= at for each in self._truth.changes)
            if total != adds:
                raise SimulationFailure(f"a read of {name} at {at} has {total} adds, not {adds}")


def skewed_count(cluster):
    """A node's count of cluster time is off, until it next hears from the controller."""
    world, node = cluster.world, cluster.world.random.choice(cluster.nodes)
    if node.running and node.core.clock.origin_ms is not None:
        world.mark("skewed count", node.name)
        cluster.has_wrong_clocks = True
        node.core.clock.origin_ms += world.random.choice([-2_000, -300, 300, 2_000])
    yield 0


def step_of_time(cluster):
    cluster.has_wrong_clocks = True
    yield from clocks.majority_jump(cluster)


def damaged_history(cluster):
    node = cluster.world.random.choice(cluster.nodes)
    prefixes = sections.HISTORY.prefix, sections.MARKERS.prefix
    keys = [key for key in node.disk.records if key[:1] in prefixes]
    if keys and cluster.spend_a_disk():
        cluster.world.mark("damaged history", node.name)
        node.disk.damaged.update(cluster.world.random.choices(keys, k=2))
    yield 0


class HistorySimulation(RekeySimulation):
    TABLES = "tu"
    FAULTS = (skewed_count, step_of_time, damaged_history, faults.partial_isolation)

    def __init__(self, seed, workload=None, *, reshapes=None, history_s=None, **options):
        super().__init__(seed, lambda cluster: None, **options)
        random = self.world.random
        self.truth, self.cutovers, self.hosts = Truth(self.world, self.TABLES), [], "each"
        self.workloads = [(workload or (Totals if seed % 6 == 5 else Snapshots))(self)]
        self.reshapes = seed % 2 if reshapes is None else reshapes
        self.history_s = history_s or random.choice([SHORT_HISTORY_S, 600])
        self.has_wrong_clocks = False
        if "faults" not in options:
            self.faults += random.sample(self.FAULTS, 2)
        if step_of_time in self.faults:
            self.reboots = 0  # If all reboot with their clocks ahead, that passes for an outage.

    def expect_whole_history(self, problem):
        """A skewed count ages records early, and a lone damaged copy may lose some."""
        if self._spare_disks == 1 and not self.world.marks["skewed count"]:
            raise SimulationFailure(f"the history was cut short: {problem}")

    def _table_order(self):
        random, history_ms = self.world.random, 1000 * self.history_s
        if isinstance(self.workloads[0], Totals):
            return admin.CreateTable("t", Totals.SCHEMA, "t", counters=True, history_ms=history_ms)
        if self.reshapes and random.random() < 0.5:
            return admin.CreateTable("t", BY_GROUP, "t", history_ms=history_ms)
        split_at = tuple(BY_RANGE.prefix([key]) for key in (40, 70))[: random.randint(0, 2)]
        return admin.CreateTable("t", BY_RANGE, "t", split_at=split_at, history_ms=history_ms)

    def _found(self):
        super()._found()
        for command in self._other_tables():
            self.world.spawn(ask(self, command))
        tables, wanted = self.metadata.map.tables, set(self.TABLES)
        self._wait(lambda: "" if wanted <= tables.keys() else "a table is missing", step_s=0.005)

    def _other_tables(self):
        return [admin.CreateTable("u", BY_GROUP, "u", history_ms=1000 * self.history_s)]

    def _on_map(self, before):
        super()._on_map(before)
        version = self._last.cutover.version if self._last else 0
        if version not in [0, *(known for known, _ in self.cutovers)]:
            self.cutovers.append((version, self.world.now))

    def _instrumented(self):
        stack, random, truth = super()._instrumented(), self.world.random, self.truth
        append, commit_through = Copy.append, Copy.commit_through

        def watched_append(copy, entries):
            truth.on_append(copy, entries)
            append(copy, entries)

        def watched_commit(copy, index):
            entries = copy.log.between(copy.progress.commit, max(index, copy.progress.commit))
            commit_through(copy, index)
            truth.on_commit(copy, entries)

        for owner, name, value in [
            (Copy, "append", watched_append),
            (Copy, "commit_through", watched_commit),
            (merge, "WAIT_SECONDS", 0.2),  # Less than the simulated link's patience.
            (merge, "BUFFER_BYTES", random.choice([1, 3 << 20])),
            (merge, "PAGE_BYTES_MIN", 1),
            (past, "STEP_RECORDS", random.choice([2, 250])),
            (changes, "STEP_RECORDS", random.choice([2, 500])),
            (changes, "STEPS_MAX", random.choice([2, 16])),
            (trimmer, "STEP_RECORDS", random.choice([3, 1_000])),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        return stack

    def run(self):
        marks = super().run()
        with self._instrumented():
            self._wait(self._untidy_or_damaged)
        return marks

    def _untidy_or_damaged(self):
        try:
            return self._untidy()
        except Damaged as damage:
            return f"the scrubber has yet to find that {damage}"

    def _untidy(self):
        """Each record belongs to a copy and is in its tally, copies agree, and old records go."""
        digests = defaultdict(set)
        for node in self.nodes:
            store = node.core.store
            left = {*store.items(*sections.HISTORY.keys)}
            if self.history_s == SHORT_HISTORY_S and (
                left or any(store.items(*sections.MARKERS.keys))
            ):
                return f"{node.name} has not trimmed its history"
            for partition, hosted in node.core.partitions.items():
                history = hosted.state.history
                own = [i for i in left if i[0].startswith(history.prefix) and history.owns(i[0])]
                if history.digest != Tally.of(own):
                    return f"the history of partition {partition} is miscounted on {node.name}"
                left.difference_update(own)
                # A copy with no other to go by answers damage by raising its own horizon.
                horizon = history.horizon if self._spare_disks < 1 else 0
                digests[partition, horizon].add(history.digest)
            if left:
                return f"{node.name} keeps history of no partition"
        return "the histories differ" if any(len(each) > 1 for each in digests.values()) else ""

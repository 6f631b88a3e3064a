"""Indexes are built, written, queried, repaired and dropped while they and their table are split,
moved and failed over.
"""

from functools import partial
from unittest.mock import patch

from msgspec.msgpack import encode

from shardkv.internal.indexes.shares import Share, Target
from shardkv.internal.requests.placing import layout_of
from shardkv_proto import admin, requests
from shardkv_proto.encoding.indexes import (
    Bounds,
    Index,
    entries_name,
    parse_index_columns,
    position_in,
)
from shardkv_proto.encoding.keys import END, after_prefix
from shardkv_proto.encoding.rows import encode_row, fields_of, version_of
from shardkv_proto.errors import Error, InvalidRequest, Unavailable
from shardkv_proto.operations import Kind, Outcome, Status, Write
from shardkv_proto.requests import CheckIndex, Flush
from shardkv_server.core.partition import backfill
from shardkv_server.core.partition import rows as stored_rows
from shardkv_server.core.partition.outbox import queue, sender
from shardkv_server.core.partition.outbox.applier import Applier
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged
from tests.simulation.clients import call
from tests.simulation.operations import ask, token
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

KEYS = range(2, 100, 4)
TAGS = range(4)
KINDS = {
    "local": {"scope": "local"},
    "global": {"scope": "global"},
    "async": {"scope": "global", "asynchronous": True},
}
COLUMNS = {"tag:int": "plain", "about.tag:int": "nested", "tags[]:int": "elements"}


def fields_with(tag, others=()):
    """Those by which an index on any of the columns finds a tag."""
    return {"tag": tag, "about": {"tag": tag}, "tags": [*others, tag]}


class Indexes:
    """A query finds every acknowledged write that still stands. In the end every copy of every
    index holds exactly what the rows call for, and no outbox, tombstone or dropped entry is left.
    """

    WRITERS = 3

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._acknowledged = {}  # By key: a tag, and the version that has it.
        self._wrote_a_wrong_type = False

    def activities(self):
        names = self._world.random.sample(list(KINDS), self._world.random.randint(1, 3))
        return [*[self._write] * self.WRITERS, *(partial(self._manage, name) for name in names)]

    def _write(self, client):
        random = self._world.random
        keys = random.sample(KEYS, 12)
        while self._cluster.is_working:
            tags = {key: random.choice([*TAGS, *TAGS, None, "deleted"]) for key in keys}
            if self._world.chance(0.03):
                tags[keys[-1]], self._wrote_a_wrong_type = "of the wrong type", True
            yield from self._store(client, tags)
            ready = [index for index in self._indexes(client) if index.state == "ready"]
            if ready and self._world.chance(0.7):
                key = random.choice([keys[0], keys[0], random.choice(KEYS)])
                yield from self._look_for(client, random.choice(ready), key)
            keys = random.sample(random.choice([KEYS, KEYS[::8]]), random.choice([1, 1, 3]))
            yield random.expovariate(1 / 0.2)

    def _store(self, client, tags):
        table, writes = self._cluster.table, []
        for ordinal, (key, tag) in enumerate(tags.items()):
            random = self._world.random
            fields = fields_with(tag, random.choices(TAGS, k=random.randrange(4)))
            position, body = encode_row(table.schema, {"key": key} | fields)
            kind, body = (Kind.DELETE, b"") if tag == "deleted" else (Kind.PUT, body)
            writes.append(Write(ordinal, position, kind, body))
        verdicts = yield from client.write(table, writes)
        for (key, tag), verdict in zip(tags.items(), verdicts, strict=True):
            if isinstance(verdict, Outcome) and tag in TAGS:
                self._acknowledged[key] = tag, verdict.version
            elif isinstance(verdict, InvalidRequest):
                self._world.mark("wrong type refused")
            elif isinstance(verdict, Unavailable):
                self._world.mark("write: Unavailable")

    @staticmethod
    def _indexes(client):
        return client.map.tables["t"].indexes if "t" in client.map.tables else ()

    def _look_for(self, client, index, key):
        """Returns whether the cluster answered."""
        if key not in self._acknowledged:
            return True
        (tag, version), table = self._acknowledged[key], self._cluster.table
        position = table.schema.position([key])
        if index.scope == "local":
            found = yield from self._query(client, index, tag, position)
        elif index.asynchronous and not (yield from self._flush(client, index, position, [])):
            return False
        else:
            found = yield from self._scan_entries(client, index, tag)
        if found is None:
            return False
        self._world.mark(f"query: {index.name}")
        self._world.mark(f"query: {COLUMNS[str(index.columns[0])]}")
        if position not in found and index in self._cluster.table.indexes:
            stored = yield from client.get(table, position)
            if not isinstance(stored, Unavailable) and version_of(stored) == version:
                raise SimulationFailure(f"index {index.name} lacks key {key} at version {version}")
        return True

    def _ask_primary(self, client, index, position, request_for):
        """`request_for` takes the intervals of the position's partition. None if that fails."""
        table, answer = self._cluster.table, None

        async def ask_once():
            partition = layout_of(client.map, table).at(position)
            share = Share(partition.primary, [(partition.start, partition.end)])
            target = Target(client.network, table, index)
            return await target.send(share, request_for(share.intervals))

        while answer is None:  # The partition has been split.
            answer = yield from client.wait_for(table, ask_once)
        return None if isinstance(answer, Error) else answer

    def _query(self, client, index, tag, position):
        """For the tag alone, or for those from it on, a few rows at a time."""
        table, start, random = self._cluster.table, index.prefix([tag]), self._world.random
        last = random.choice([tag, TAGS[-1]])
        stored, end = [], after_prefix(index.prefix([last]))
        bounds, limit = Bounds(start, end), random.choice([0, 3])
        while start < end:
            scan = requests.Scan(start, end, limit=limit)
            query = partial(requests.Query, index.id, scan=scan, bounds=bounds)
            if not (answer := (yield from self._ask_primary(client, index, position, query))):
                return None
            stored += answer.values
            start = answer.resume
        found = list(map(fields_of, stored))
        tags = [row["tags"] if index.on_elements else [row["tag"]] for row in found]
        if not all(set(each) & set(range(tag, last + 1)) for each in tags):
            raise SimulationFailure(f"a query for {tag} to {last} gave {found}")
        if len(set(stored)) < len(stored):
            raise SimulationFailure(f"a query gave one version of a row twice: {found}")
        return [table.schema.position([row["key"]]) for row in found]

    def _flush(self, client, index, position, doubted):
        flush = partial(Flush, index.id, doubted=doubted)
        return (yield from self._ask_primary(client, index, position, flush))

    def _scan_entries(self, client, index, tag):
        if not (layout := client.map.layout(index.id)):
            return None
        found, start = [], index.prefix([tag])
        end = after_prefix(start)
        while start < end:
            answer = yield from client.page(layout.table, requests.Scan(start, end))
            if isinstance(answer, Unavailable):
                return None
            found += map(position_in, answer.values)
            start = answer.resume
        return found

    def _manage(self, name, client):
        cluster, random = self._cluster, self._world.random
        yield random.choice([0, random.uniform(0, 4)])
        while cluster.is_working:
            index = next((each for each in cluster.table.indexes if each.name == name), None)
            if index is None or index.state == "failed":
                columns = parse_index_columns(random.choice([*COLUMNS, "tags[]:int"]))
                wanted = Index(name=name, columns=columns, token=token(cluster), **KINDS[name])
                yield from ask(cluster, admin.CreateIndex(cluster.table.id, wanted))
                if index:
                    self._world.mark("build failed")
            elif self._world.chance(0.15):
                self._world.mark("index dropped")
                yield from ask(cluster, admin.DropIndex(index.id))
            elif index.scope == "global":
                yield from random.choice([self._split, self._split, self._merge, self._repair])(
                    client, index
                )
            yield random.expovariate(1)

    def _some_entry(self, index):
        random = self._world.random
        position = self._cluster.table.schema.position([random.choice(KEYS)])
        return index.entries(position, fields_with(random.choice(TAGS)))[0], position

    def _split(self, client, index):
        order = admin.SplitPartition(entries_name("t", index.name), self._some_entry(index)[0])
        if isinstance((yield from ask(self._cluster, order)), admin.Reshaped):
            self._world.mark("index split")

    def _merge(self, client, index):
        partition = self._world.random.choice(
            self._cluster.metadata.map.layout(index.id).partitions
        )
        name = entries_name("t", index.name)
        order = admin.MergePartition(name, partition.id, token(self._cluster))
        if isinstance((yield from ask(self._cluster, order)), admin.Reshaped):
            self._world.mark("index merged")

    def _repair(self, client, index):
        """Of an entry that needs none, which must do no harm whatever it races with."""
        doubted = self._some_entry(index)
        is_ready = index in self._indexes(client) and index.state == "ready"
        if is_ready and (yield from self._flush(client, index, doubted[1], [doubted])):
            self._world.mark("repair")

    def final_activity(self, client):
        while any(index.state == "building" for index in self._cluster.table.indexes):
            yield 0.1
        while self._indexes(client) != self._cluster.table.indexes:
            yield 0.1
        self._acknowledged = {}
        yield from self._store(client, {KEYS[0]: TAGS[0]})
        if not self._acknowledged:
            raise SimulationFailure("a write is unavailable in a healed cluster")
        for index in self._cluster.table.live_indexes:
            if not (yield from self._look_for(client, index, KEYS[0])):
                raise SimulationFailure(f"index {index.name} is unavailable in a healed cluster")
            for node in self._cluster.nodes if index.scope == "local" else ():
                yield from self._audit(node, index)
        for _ in range(150):
            if not (left := self.leftovers()):
                return
            yield 0.2
        raise SimulationFailure(left)

    def _audit(self, node, index):
        cursor, table = b"", self._cluster.table
        while node.running and node.core.partitions:
            answer = yield call(node.id, table, CheckIndex(index.id, cursor))
            if answer.status != Status.OK:
                yield 0.1
            elif answer.positions:
                raise SimulationFailure(f"an audit of {node.name} found faults: {answer}")
            elif not (cursor := answer.resume):
                return

    def _stores(self):
        nodes = self._cluster.metadata.map.nodes
        return [
            (node, node.core.store)
            for node in self._cluster.nodes
            if node.running and node.id in nodes and nodes[node.id].state != "retired"
        ]

    def leftovers(self):
        for node, store in self._stores():
            try:
                records = [
                    *store.items(*sections.OUTBOX.keys),
                    *store.items(*sections.TOMBSTONES.keys),
                ]
            except Damaged as damage:
                records = [damage]
            if records or node.core.manager.backlog.outbox_size:
                return f"{node.name} still has outboxes or tombstones: {records}"
        return ""

    def check(self):
        table = self._cluster.table
        rows = {position: fields_of(stored) for position, stored in self._contents(table.layout)}
        for index in table.indexes:
            if index.state == "failed":
                if not self._wrote_a_wrong_type:
                    raise SimulationFailure(index.failure)
                continue
            try:
                for row in rows.values():
                    index.values_of(row)
            except Error as error:
                raise SimulationFailure(f"a row slipped past the build: {error}") from None
            if index.scope == "local":
                self._check_local(table, index)
                continue
            wanted = _entries(index, rows.items())
            found = {entry: position_in(stored) for entry, stored in self._contents(index.id)}
            if found != wanted:
                raise SimulationFailure(
                    f"{index.name} is wrong at {found.items() ^ wanted.items()}"
                )

    def _contents(self, layout):
        """From the primaries. The invariants compare the other copies with them."""
        for partition in self._cluster.metadata.map.layout(layout).partitions:
            copy = self._cluster.by_id[partition.primary].core.manager.copies[partition.id]
            yield from _under(copy.store, copy.prefix, partition.start, partition.end)

    def _check_local(self, table, index):
        for node, store in self._stores():
            rows = _under(store, sections.ROWS.of(table.layout))
            wanted = _entries(index, ((p, fields_of(stored)) for p, stored in rows))
            found = dict(_under(store, sections.ENTRIES.of(index.id)))
            if found != wanted:
                raise SimulationFailure(f"{node.name} is wrong at {found.items() ^ wanted.items()}")


def _entries(index, rows):
    return {entry: position for position, row in rows for entry in index.entries(position, row)}


def _under(store, prefix, start=b"", end=END):
    return [(key[len(prefix) :], value) for key, value in store.items(prefix + start, prefix + end)]


def damaged_index(cluster):
    node = cluster.world.random.choice(cluster.nodes)
    keys = [
        key
        for key in node.disk.records
        if key[:1] in (sections.ENTRIES.prefix, sections.OUTBOX.prefix, sections.TOMBSTONES.prefix)
    ]
    if keys and cluster.spend_a_disk():
        cluster.world.mark("damaged index", node.name)
        node.disk.damaged.update(cluster.world.random.choices(keys, k=3))
    yield 0


class IndexSimulation(Simulation):
    def __init__(self, seed, **options):
        super().__init__(seed, workloads=[Indexes], **options)
        if "faults" not in options and self.world.chance(0.2):
            self.faults.append(damaged_index)

    def _echoing(self, receive):
        """Some batches come again much later than the network would bring them."""

        def receive_and_echo(applier, hosted, source, batch):
            receive(applier, hosted, source, batch)
            if self.is_working and self.world.chance(0.2):
                self.world.after(self.world.random.expovariate(1 / 2), self._echo, source, batch)

        return receive_and_echo

    def _echo(self, source, batch):
        if partition := self.metadata.map.partitions.get(batch.partition):
            node = self.by_id[partition.primary]
            node.deliver(node.receive, partition.primary, source, [encode(batch)])

    def _instrumented(self):
        stack, random = super()._instrumented(), self.world.random
        for owner, name, values in [
            (Applier, "receive", [self._echoing(Applier.receive)]),
            (backfill, "STEP_ROWS", [1, 3, 250]),
            (backfill, "STEP_WEIGHT", [2, 2_000]),
            (stored_rows, "STEP_WEIGHT", [2, 2_000]),
            (sender, "BATCH_ITEMS_MAX", [2, 2_000]),
            (queue, "PARTITION_OUTBOX_MAX", [20, 10_000]),
        ]:
            stack.enter_context(patch.object(owner, name, random.choice(values)))
        return stack

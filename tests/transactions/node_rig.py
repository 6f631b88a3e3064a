"""A simulated cluster whose commits a test makes by hand, and stops at any message."""

from msgspec.structs import replace

from shardkv.expressions import condition_of, update_of
from shardkv_proto import admin
from shardkv_proto.encoding.rows import encode_row, fields_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.expressions.conditions import encode_where
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.operations import Kind, Outcome, Status, Write, request_id
from shardkv_proto.requests import Commits, Gets, Request, Scan
from shardkv_proto.transactions import Commit, Noted
from shardkv_server.core.node import Node
from tests.indexes.rig import Rig
from tests.simulation.operations import ask

SCHEMA = Schema.parse(range="n:int")
A, B, C = 1, 101, 201  # A row in each of a table's three partitions.


def at(n):
    return SCHEMA.position([n])


def put(n, v, **options):
    position, body = encode_row(SCHEMA, {"n": n, "v": v})
    return Write(0, position, Kind.PUT, body, **options)


def add(n, amount, where=None):
    body = encode_update(SCHEMA, update_of(add={"v": amount}))
    condition = b"" if where is None else encode_where(condition_of(where))
    return Write(0, at(n), Kind.UPDATE, body, where=condition)


def delete(n):
    return Write(0, at(n), Kind.DELETE, b"")


class NodeRig(Rig):
    """Rows A, B and C of table t begin as 10."""

    def __init__(self, monkeypatch, **options):
        super().__init__(SCHEMA, split_at=(at(100), at(200)), **options)
        self.write([replace(put(n, 10), ordinal=n) for n in (A, B, C)])
        self.held, self._kinds, receive = [], (), Node.receive

        def sift(core, sender, messages):
            messages = list(messages)
            self.held += [(core, sender, m) for m in messages if type(m) in self._kinds]
            receive(core, sender, [m for m in messages if type(m) not in self._kinds])

        monkeypatch.setattr(Node, "receive", sift)
        monkeypatch.setattr(Node, "_contain", _raise)

    def hold(self, *kinds):
        """Keep these kinds of message back, and no others. What was kept stays in `held`."""
        self._kinds = kinds

    def deliver(self, messages):
        for core, sender, message in messages:
            node = self.by_id[core.runtime.id]
            if node.core is core:
                node.deliver(core.receive, sender, [message])

    def release(self):
        held, self.held, self._kinds = self.held, [], ()
        self.deliver(held)

    def sleep(self, seconds):
        self.world.run_until(self.world.now + seconds)

    def command(self, command):
        answers = []

        def steps():
            answers.append((yield from ask(self, command)))

        self.finish(steps())
        return answers[0]

    def another_table(self, name="u"):
        table = self.command(admin.CreateTable(name, SCHEMA, name, split_at=(at(100),))).table
        self.settle()
        return table

    def primary_of(self, n, table=None):
        layout = self.metadata.map.layout((table or self.table).layout)
        return self.by_id[layout.at(at(n)).primary]

    @property
    def locks(self):
        return sum(node.core.manager.backlog.locks for node in self.nodes if node.running)

    def start(self, body, n, table=None):
        """A list that the reply of row n's primary will be added to."""
        node, table, replies = self.primary_of(n, table), table or self.table, []
        node.deliver(node.core.serve, replies.append, Request("", table.layout, body))
        return replies

    def reply(self, replies):
        self.until(lambda: replies)
        return replies[0]

    def outcome(self, replies):
        reply = self.reply(replies)
        detail = (reply.details or {}).get(0)
        return Outcome(reply.statuses[0], reply.versions[0], reply.values[0], 0, detail)

    def new_id(self):
        core = next(node.core for node in self.nodes if node.running)
        return request_id(core.clock.request_ms(), next(self._names).to_bytes(8))

    def transaction(self, *writes, reads=(), **options):
        """A write is to table t, or comes with another. The first is the home."""
        pairs = [each if isinstance(each, tuple) else (self.table, each) for each in writes]
        placed = [(t.layout, replace(write, ordinal=n)) for n, (t, write) in enumerate(pairs)]
        home = placed[0][0], placed[0][1].position
        return Commit(self.new_id(), 0, *home, placed, list(reads), **options)

    def submit(self, commit):
        layout = self.metadata.map.layout(commit.home_layout or commit.reads[0].layout)
        node, replies = self.by_id[layout.at(commit.home_position).primary], []
        node.deliver(node.core.serve, replies.append, Request("", 0, Commits([commit.encode()])))
        return replies

    def decide(self, commit):
        """Its outcome, with all the attempts that it takes."""
        while (outcome := self.outcome(self.submit(commit))).status in _AGAIN:
            self.sleep(0.1)
        return outcome

    def note(self, n):
        while (reply := self.reply(self.start(Gets([at(n)], noted=True), n))).statuses[0]:
            pass
        return Noted(self.table.layout, at(n), b"", reply.versions[0])

    def note_scan(self, low, high):
        reply = self.reply(self.start(Scan(at(low), at(high), noted=True), low))
        return Noted(self.table.layout, at(low), at(high), reply.version)

    def values(self, *rows, table=None):
        return [self._value(n, table) for n in rows]

    def _value(self, n, table):
        for _ in range(100):
            replies = (
                self.start(Gets([at(n)]), n, table) if self.primary_of(n, table).running else []
            )
            self.sleep(0.3)
            if replies and replies[0].statuses == [Status.OK]:
                return value_of(replies[0].values[0])
        raise AssertionError(f"row {n} cannot be read")


_AGAIN = Status.RETRY, Status.IN_DOUBT


def value_of(stored):
    return fields_of(stored)["v"] if stored else None


def _raise(node, hosted, error):
    raise error

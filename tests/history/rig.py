"""A simulated cluster, for requests to one node's history that a test makes by hand."""

from shardkv_proto import admin
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import ChangeKind, Kind, Status, Write
from shardkv_proto.requests import Changes, Gets, Now, Request
from shardkv_server.core.storage import sections
from tests.indexes.rig import Rig
from tests.simulation.operations import ask

SCHEMA = Schema.parse(hash="g:int", sort="n:int")
ALL = [(b"", END)]
SECOND = 1_000_000


class HistoryRig(Rig):
    """Its table has one partition."""

    def __init__(self, schema=SCHEMA, **options):
        super().__init__(schema, partitions=1 if schema.hashed else None, **options)

    def request(self, body):
        request = Request("", self.table.layout, body)
        return self.ask(b"", lambda core, caller: core.serve(caller, request))

    def now(self):
        return self.request(Now(ALL)).version

    def position(self, n):
        return self.table.schema.position([0, n])

    def put(self, n, value, **options):
        return self.write(self.puts([{"g": 0, "n": n, "v": value}], **options))[0].version

    def delete(self, n):
        return self.write([Write(0, self.position(n), Kind.DELETE, b"")])[0].version

    def value_at(self, n, at):
        reply = self.request(Gets([self.position(n)], at=at))
        assert (reply.status, reply.statuses) == (Status.OK, [Status.OK]), reply
        return value_of(reply.values[0])

    def changes(self, after):
        reply = self.request(Changes(ALL, after))
        assert reply.status == Status.OK, reply
        return [(ChangeKind(c.kind).name, value_of(c.old), value_of(c.new)) for c in reply.changes]

    def sleep(self, seconds):
        self.world.run_until(self.world.now + seconds)

    @property
    def primary(self):
        return self.by_id[self.partition_at(b"").primary]

    def kept(self):
        """The records and markers on all the nodes."""
        stores = [node.core.store for node in self.nodes]
        both = sections.HISTORY, sections.MARKERS
        return [item for store in stores for each in both for item in store.items(*each.keys)]


def value_of(stored):
    return fields_of(stored)["v"] if stored else None


def rekey(rig):
    def steps():
        plan = yield from ask(rig, admin.RekeyTable("t", Schema.parse(hash="g:int,n:int"), "rekey"))
        yield from ask(rig, admin.SteerPlan(plan.id, "approve"))

    rig.finish(steps())
    rig.until(lambda: rig.table.retired_layouts)

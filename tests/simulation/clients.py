"""The client's real core, on the simulator's time and network.

A client runs generators. They yield a number to sleep, a `call` to get one node's answer, or a
future of the core's. Workloads `yield from` the methods here, which return errors and raise none.
"""

from functools import partial

from msgspec.msgpack import Decoder, encode
from msgspec.structs import astuple, replace

from shardkv.internal.requests.calls import Call, Network
from shardkv.internal.requests.dispatcher import Dispatcher
from shardkv.internal.requests.gathering import Each
from shardkv.internal.scans import deletion
from shardkv.internal.scans.plan import plan_scan
from shardkv.internal.scans.reader import ScanReader
from shardkv.internal.transactions.attempt import Attempt
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import Error, NotFound, Unavailable
from shardkv_proto.limits import MESSAGE_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.operations import Kind, Status, request_id
from shardkv_proto.requests import Reply, Request, Scan, Writes
from tests.simulation.loops import Future, Loop
from tests.simulation.nodes import WALL_START_MS
from tests.simulation.world import Process, SimulationFailure

ATTEMPT_S = 0.5  # Then a link takes its node for silent.

_decode_request, _decode_reply = Decoder(Request).decode, Decoder(Reply).decode


def _encode(message, bytes_max):
    if len(encoded := encode(message)) > bytes_max:
        raise SimulationFailure(f"a {type(message).__name__} is too large to send")
    return encoded


def call(node, table, body):
    """One attempt at one node, whatever the map says."""
    return Request(node, table.layout, body)


class _Network(Network):
    def new_request_id(self):
        return self.feed.new_request_id()  # Where checks can watch it, and scripts choose it.


class _ReadCall(Call):
    """Any read, for the primary of a position."""

    def __init__(self, network, table, position, body, reply):
        super().__init__(network, table, [position], Each([reply]))
        self._body = body

    def _requests(self, items):
        yield self._body, items

    def _answered(self, items, reply):
        self._settle(0, reply)


class SimulatedClient(Process):
    """To the core, it is the feed of the map and the sender to every node."""

    def __init__(self, cluster, name):
        super().__init__(cluster.world, name)
        self.cluster = cluster
        self.running = True
        self.map = ClusterMap()
        self.skew_ms = 0
        self.loop, random = Loop(self), self.world.random
        timeout_s = random.choice([0.7, 3, 10])
        self.network = _Network(self, lambda node: self, timeout_s, self.loop, random)
        self.dispatcher = Dispatcher(self.network)
        self._page_rows = 0
        self._doubted = {}  # The layout in which each write, by its id, was first left in doubt.
        self.later(0, self._poll)

    @property
    def timeout_s(self):
        return self.network.timeout

    @timeout_s.setter
    def timeout_s(self, seconds):
        self.network.timeout = seconds

    def run(self, steps, value=None):
        try:
            wanted = steps.send(value)
        except StopIteration:
            return
        if isinstance(wanted, Future):
            wanted.when_done(lambda: self.run(steps, wanted.result()))
        elif isinstance(wanted, Request):
            self._call(replace(wanted, sent_ms=self.clock_ms()), partial(self.run, steps))
        else:
            self.later(wanted, self.run, steps)

    # For workloads.

    def get(self, table, position):
        """The stored row, empty bytes if there is none, or Unavailable."""
        return (yield from self._read(table, partial(self.dispatcher.get, table, position, False)))

    def read(self, table, position, body):
        """The reply of the position's primary, or Unavailable."""

        def start(reply):
            _ReadCall(self.network, table, position, body, reply).start()

        return (yield from self._read(table, start))

    def page(self, table, scan):
        """One reply, in stored positions, or Unavailable."""
        if not (yield from self._open(table)):
            return Unavailable("the table is not in the map")
        return _as_read((yield self.dispatcher.read_page(table, scan)))

    def scan(self, table, reverse, page_rows):
        """Every stored row, or Unavailable."""

        async def read_all():
            reader, rows = ScanReader(plan_scan(table, {"reverse": reverse})), []
            while not reader.ended:
                await reader.fetch(self.dispatcher)
                rows += reader._untaken
            return rows

        self._page_rows = page_rows
        rows = yield from self.wait_for(table, read_all)
        self._page_rows = 0
        return _as_read(rows)

    def delete_range(self, table, **options):
        """How many rows were deleted, or an Error."""
        plan = deletion.plan_erasure(table, options, everything=False)
        return (yield from self.wait_for(table, partial(deletion.erase, self.dispatcher, plan)))

    def write(self, table, writes, *, atomic=False):
        """An Outcome or an Error for each write. They set out under one request id."""
        if not (yield from self._open(table)):
            return [Unavailable("the table is not in the map")] * len(writes)
        drafts = [astuple(write)[1:] for write in writes]
        is_step = writes[0].kind in (Kind.LOAD, Kind.ERASE)
        if atomic:
            attempt = Attempt(self.dispatcher)
            for draft in drafts:
                attempt.write(table, draft)
            ended = yield from self.wait_for(table, attempt.commit)
            return [attempt.outcome or ended] * len(writes)
        if is_step or self.world.chance(0.5):
            return (yield self.dispatcher.write_many(table, drafts))
        futures, verdicts = [self.loop.create_future() for _ in drafts], []
        for draft, future in zip(drafts, futures, strict=True):  # As if from so many callers.
            self.dispatcher.write(table, draft, None, future)
        for future in futures:
            verdicts.append((yield future))
        return verdicts

    def wait_for(self, table, work):
        """The result of any coroutine function of the core, or the Error that it raised."""

        async def caught():
            try:
                return await work()
            except Error as error:
                return error

        if not (yield from self._open(table)):
            return Unavailable("the table is not in the map")
        return (yield self.loop.create_task(caught()))

    def _read(self, table, start):
        if not (yield from self._open(table)):
            return Unavailable("the table is not in the map")
        start(result := self.loop.create_future())
        return _as_read((yield result))

    def _open(self, table):
        """Workloads take tables from the true map, but a real caller has only those of its own."""
        deadline = self.world.now + self.timeout_s
        while not ((known := self.map.tables.get(table.name)) and known.layout >= table.layout):
            if self.world.now >= deadline:
                return False
            yield 0.05
        return True

    # For the core.

    def take_map(self, revision, whole):
        if revision > self.map.revision:
            changes = self.map.changes_to(whole)
            self.dispatcher.map_changed(changes, self.map.apply(revision, changes))

    def _poll(self):
        self.cluster.metadata.send_map(self)
        self.later(1.0, self._poll)

    def clock_ms(self):
        return WALL_START_MS + int(self.world.now * 1000) + self.skew_ms

    def set_clock(self, clock_ms):
        self.world.mark("request id renewed")
        if clock_ms:
            self.skew_ms += clock_ms - self.clock_ms()

    def new_request_id(self):
        return request_id(self.clock_ms(), self.world.random.randbytes(8))

    def send(self, request, respond):
        def watched(reply):
            if isinstance(request.body, Writes):
                self._watch(request, reply)
            respond(reply)

        if self._page_rows and isinstance(request.body, Scan):  # As if the rows were large.
            request = replace(request, body=replace(request.body, limit=self._page_rows))
        self._call(request, watched)

    def withdraw(self, request):
        return False

    def _watch(self, request, reply):
        body = request.body
        statuses = reply.statuses or [reply.status] * len(body.writes)
        for write, status in zip(body.writes, statuses, strict=True):
            name = body.request_id, write.ordinal
            if status == Status.IN_DOUBT:
                self._doubted.setdefault(name, request.layout)
            elif status == Status.OK and name in self._doubted:
                self.world.mark("doubt settled by a retry")
                if self._doubted.pop(name) != request.layout:
                    self.world.mark("doubt settled across a cutover")

    def _call(self, request, then):
        """As a session carries it: encoded, within the size limits, and checked on arrival."""
        world, node, waiting = self.world, self.cluster.by_id[request.node], [then]
        encoded = _encode(request, REQUEST_BYTES_MAX)

        def finish(answer):
            if waiting:
                waiting.pop()(answer)

        def respond(reply):
            answer = _decode_reply(_encode(reply, MESSAGE_BYTES_MAX))
            world.send(node.name, self.name, self.deliver, finish, answer)

        def arrive():
            if node.id == request.node:
                node.core.serve(respond, _decode_request(encoded))

        if node.running and node.id == request.node:
            # A stream may lose a request or deliver it late, but never twice.
            world.send(self.name, node.name, node.deliver, arrive, repeatable=False)
            self.later(ATTEMPT_S, finish, Reply(Status.IN_DOUBT, "no answer"))
        else:
            self.later(0.02, finish, Reply(Status.RETRY, "connection refused"))


def _as_read(result):
    """A table may be dropped under a read, as a global index's is. No other error is in order."""
    if isinstance(result, NotFound):
        return Unavailable(str(result))
    if isinstance(result, Error) and not isinstance(result, Unavailable):
        raise SimulationFailure(f"a read ended in {result!r}")
    return result

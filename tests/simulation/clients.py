"""The simulator's driver for the client's retry rules.

A client runs generators. They yield a number to sleep, or a `Call` to get a node's answer.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.msgpack import Decoder, encode

from shardkv.internal.retry import Again, WriteRetries, pause_seconds
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.keys import END
from shardkv_proto.errors import Unavailable
from shardkv_proto.limits import MESSAGE_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.operations import Outcome, Status, request_id
from shardkv_proto.requests import Gets, Reply, Request, Scan, Writes
from tests.simulation.nodes import WALL_START_MS
from tests.simulation.world import Process, SimulationFailure

ATTEMPT_S = 0.5
SLOWDOWN = 4  # Longer pauses than a real client's, which would only make runs take longer.

_decode_request, _decode_reply = Decoder(Request).decode, Decoder(Reply).decode


class Call(NamedTuple):
    node: str
    action: Callable  # Given the node's core, and the caller to answer.


def _encode(message, bytes_max):
    if len(encoded := encode(message)) > bytes_max:
        raise SimulationFailure(f"a {type(message).__name__} is too large to send")
    return encoded


def call(node, table, body):
    """As a session carries it: encoded, within the size limits, and checked on arrival."""
    request = _encode(Request(node, table.layout, body), REQUEST_BYTES_MAX)

    def action(core, caller):
        def respond(reply):
            caller(_decode_reply(_encode(reply, MESSAGE_BYTES_MAX)))

        core.serve(respond, _decode_request(request))

    return Call(node, action)


def outcome_in(reply, slot):
    detail = (reply.details or {}).get(slot)
    return Outcome(reply.statuses[slot], reply.versions[slot], reply.values[slot], detail=detail)


class SimulatedClient(Process):
    def __init__(self, cluster, name):
        super().__init__(cluster.world, name)
        self.cluster = cluster
        self.running = True
        self.map = ClusterMap()
        self.timeout_s = self.world.random.choice([0.7, 3, 10])
        self.skew_ms = 0
        self.later(0, self._poll)

    def take_map(self, revision, whole):
        if revision > self.map.revision:
            self.map.apply(revision, self.map.changes_to(whole))

    def _poll(self):
        self.cluster.metadata.send_map(self)
        self.later(1.0, self._poll)

    def run(self, steps, value=None):
        try:
            wanted = steps.send(value)
        except StopIteration:
            return
        if isinstance(wanted, Call):
            self._call(wanted, steps)
        else:
            self.later(wanted, self.run, steps)

    def _call(self, call, steps):
        world, node, waiting = self.world, self.cluster.by_id[call.node], [steps]
        sent_ms = self.clock_ms()

        def finish(answer):
            if waiting:
                self.run(waiting.pop(), answer)

        def respond(answer):
            world.send(node.name, self.name, self.deliver, finish, answer)

        def arrive():
            if node.id == call.node:
                node.core.reads.hear_time(sent_ms)
                call.action(node.core, respond)

        if node.running and node.id == call.node:
            # A stream may lose a request or deliver it late, but never twice.
            world.send(self.name, node.name, node.deliver, arrive, repeatable=False)
            self.later(ATTEMPT_S, finish, Reply(Status.IN_DOUBT, "no answer"))
        else:
            self.later(0.02, finish, Reply(Status.RETRY, "connection refused"))

    def attempts(self):
        deadline, pauses = self.world.now + self.timeout_s, 0
        while self.world.now < deadline:
            yield pause_seconds(pauses) * SLOWDOWN
            pauses += 1

    def clock_ms(self):
        return WALL_START_MS + int(self.world.now * 1000) + self.skew_ms

    def new_request_id(self):
        return request_id(self.clock_ms(), self.world.random.randbytes(8))

    def get(self, table, position):
        """The stored row, empty bytes if there is none, or Unavailable."""
        for pause in self.attempts():
            if layout := self.map.layout(table.layout):
                answer = yield call(layout.at(position).primary, table, Gets([position]))
                if answer.status == Status.OK and answer.statuses[0] == Status.OK:
                    return answer.values[0]
            yield pause
        return Unavailable("timed out")

    def scan(self, table, reverse, page_rows):
        """Every stored row, or Unavailable."""
        start, end, rows = b"", END, []
        while start < end:
            answer = yield from self.page(table, Scan(start, end, reverse, page_rows))
            if isinstance(answer, Unavailable):
                return answer
            rows += answer.values
            start, end = (start, answer.resume) if reverse else (answer.resume, end)
        return rows

    def page(self, table, scan):
        for pause in self.attempts():
            if layout := self.map.layout(table.layout):
                partition = layout.before(scan.end) if scan.reverse else layout.at(scan.start)
                answer = yield call(partition.primary, table, scan)
                if answer.status == Status.OK:
                    return answer
            yield pause
        return Unavailable("timed out")

    def write(self, table, writes):
        """An Outcome or an Error for each write. They set out under one request id."""
        retries, verdicts = WriteRetries(self.new_request_id()), {}
        for pause in self.attempts():
            groups = {}
            if layout := self.map.layout(table.layout):
                for write in writes:
                    if write.ordinal not in verdicts:
                        primary = layout.at(write.position).primary
                        groups.setdefault((primary, retries.request_id(write)), []).append(write)
            for (primary, name), group in groups.items():
                verdicts |= yield from self.attempt(table, primary, name, group, retries)
            if len(verdicts) == len(writes):
                break
            yield pause
        timed_out = Unavailable("timed out")
        return [verdicts.get(w.ordinal) or retries.give_up(w, timed_out) for w in writes]

    def attempt(self, table, primary, name, writes, retries):
        answer = yield call(primary, table, Writes(name, writes))
        verdicts = {}
        for slot, write in enumerate(writes):
            if answer.status == Status.OK:
                outcome = outcome_in(answer, slot)
                was_in_doubt = retries.in_doubt(write)
                verdict = retries.answered(write, outcome)
                if was_in_doubt and isinstance(verdict, Outcome):
                    self.world.mark("doubt settled by a retry")
            else:
                verdict = retries.refused(write, answer.status, answer.message)
            if verdict is Again.RENAMED:
                self.world.mark("request id renewed")
                self.skew_ms = answer.clock_ms - WALL_START_MS - int(self.world.now * 1000)
                retries.rename([write], self.new_request_id())
            elif not isinstance(verdict, Again):
                verdicts[write.ordinal] = verdict
        return verdicts

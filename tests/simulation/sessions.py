"""Any read, and atomic batches, with a client's retries.

Each function is a generator for a `SimulatedClient` to run.
"""

from shardkv.internal.retry import Again, WriteRetries
from shardkv_proto.errors import Unavailable
from shardkv_proto.operations import Status
from shardkv_proto.requests import Writes
from tests.simulation.clients import call, outcome_in
from tests.simulation.nodes import WALL_START_MS
from tests.simulation.world import SimulationFailure


def read(client, table, position, body):
    """The reply of the position's primary, or Unavailable."""
    for pause in client.attempts():
        if layout := client.map.layout(table.layout):
            reply = yield call(layout.at(position).primary, table, body)
            if is_served(reply):
                return reply
        yield pause
    return Unavailable("timed out")


def is_served(reply):
    return reply.status == Status.OK and not any(reply.statuses)


def write(client, table, writes):
    """One write, or an atomic batch of several. Returns the first's Outcome, or an Error."""
    retries, first = WriteRetries(client.new_request_id()), writes[0]
    for pause in client.attempts():
        if layout := client.map.layout(table.layout):
            body = Writes(retries.request_id(first), writes, atomic=len(writes) > 1)
            reply = yield call(layout.at(first.position).primary, table, body)
            if len(set(reply.statuses)) > 1:
                raise SimulationFailure(f"the writes of a batch have different fates: {reply}")
            if reply.status == Status.OK:
                outcome = outcome_in(reply, 0)
                verdict = retries.answered(first, outcome)
            else:
                verdict = retries.refused(first, reply.status, reply.message)
            if not isinstance(verdict, Again):
                return verdict
            if verdict is Again.RENAMED:
                client.skew_ms = reply.clock_ms - WALL_START_MS - int(client.world.now * 1000)
                retries.rename([first], client.new_request_id())
        yield pause
    return retries.give_up(first, Unavailable("timed out"))

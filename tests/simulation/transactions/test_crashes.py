"""One transaction, with a crash at each step of its commit.

It reads C and writes A and B, so those are in a partition that validates, the home and a
participant. The judges see to it that it is whole, takes effect once and leaves no lock.
"""

import pytest

from shardkv_server.core.features.transactions.messages import AskVote, Vote
from shardkv_server.core.partition.outbox.messages import BatchAck, Resolve
from shardkv_server.core.replication.messages import Ack, Append
from tests.simulation.transactions.stage import A, B, C, play

# In order, each with the message that is about to arrive and the partition that it is for.
STEPS = {
    "asking for the lock": (AskVote, B),
    "storing the lock": (Append, B),
    "committing the lock": (Ack, B),
    "voting": (Vote, None),
    "asking for validation": (AskVote, C),
    "answering that": (Vote, None),
    "storing the decision": (Append, A),
    "committing the decision": (Ack, A),
    "delivering the commit record": (Resolve, B),
    "storing the resolution": (Append, B),
    "committing the resolution": (Ack, B),
    "acknowledging the commit record": (BatchAck, A),
    "clearing the commit record": (Append, A),
}
VICTIMS = {
    "home": lambda stage, client: [stage.primary(A)],
    "participant": lambda stage, client: [stage.primary(B)],
    "client": lambda stage, client: [client],
    "home and client": lambda stage, client: [stage.primary(A), client],
    "everyone": lambda stage, client: [*stage.nodes, client],
}


def advance_to(stage, wanted):
    """Let the commit go a message at a time, and stop it before the one of a step."""
    gate = None
    for step, (kind, row) in STEPS.items():
        earlier, gate = (
            gate,
            stage.hold(kind, row, lambda message: getattr(message, "entries", True)),
        )
        if earlier:
            earlier.open()
        yield from stage.reach(gate)
        if step == wanted:
            return gate


@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize("step", STEPS)
def test_a_transaction_is_whole_after_a_crash(step, victim):
    def script(stage):
        assert len({stage.primary(row) for row in (A, B, C)}) == 3
        commit = yield from stage.read(C, then_append=[A, B])
        task, (record,) = commit(), stage.records.all
        gate = yield from advance_to(stage, step)
        victims = VICTIMS[victim](stage, record.client)
        for process in victims:
            process.crash(*[True] * (process in stage.nodes))
        gate.open()
        yield 0.1
        for node in stage.nodes:
            if not node.running:
                node.start()
        if record.client not in victims:
            yield from stage.expect(task)
        last = yield from stage.expect(stage.append(B, A, reading=[A, B]))
        found = [fields for step in last.steps[:2] for fields in step.fields.values()]
        # With the client and the home both gone, nobody is left to try again.
        place = [*STEPS].index(step) - [*STEPS].index("storing the decision")
        if place > 0 or len(victims) == 1:
            assert all(found)
        elif place < 0:
            assert not any(found)

    play(script)

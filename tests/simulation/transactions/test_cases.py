"""Single cases, which need the cluster or a clock to be just so."""

import pytest

from shardkv_proto import admin
from shardkv_proto.errors import Conflict
from tests.simulation.transactions.records import SCRATCH
from tests.simulation.transactions.stage import A, B, C, play
from tests.simulation.transactions.stories import X, with_scratch_table


def test_transactions_commit_with_every_router_down():
    def script(stage):
        commit = yield from stage.read(C, then_append=[A, B])
        stage.controller.pause(6)
        stage.stop_the_map(*stage.nodes, *stage.clients)
        yield 5
        yield from stage.expect(commit(), seconds=0.2)
        yield from stage.expect(stage.append(B, C, reading=[A, B]), seconds=0.2)

    play(script)


@pytest.mark.parametrize("writes", [[], [A]])
def test_a_read_of_a_table_that_is_then_dropped_is_a_conflict(writes):
    def script(stage):
        yield from with_scratch_table(stage)
        go = stage.client().loop.create_future()
        task = stage.append(*writes, reading=[C, X], after=go)
        yield 1
        stage.order(admin.DropTable(stage.record_of(SCRATCH).id))
        yield from stage.until_all_know(SCRATCH, lambda table: not table)
        go.set_result(None)
        yield from stage.demand(task.done, "the commit has not ended", seconds=0.5)
        assert isinstance(task.result().error, Conflict)

    play(script)


def test_a_clients_clock_does_not_expire_a_row_that_it_has_updated():
    async def update_and_read(tx):
        tx.client.skew_ms = 60_000
        tx.add(A, 1)
        assert (await tx.get(A))["n"] == 6

    def script(stage):
        yield from stage.expect(stage.plain(lambda tx: tx.put(A, ttl=30, n=5)))
        yield from stage.expect(stage.start(update_and_read))

    play(script)

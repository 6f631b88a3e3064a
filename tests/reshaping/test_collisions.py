"""In the simulator: a new key passes from one row to another while news of that is held up."""

import pytest

from shardkv.internal.requests import drafts
from shardkv.internal.transactions.attempt import Attempt
from shardkv_proto import admin
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Write
from shardkv_server.core.features.rekey.collisions import Collisions
from shardkv_server.core.features.transactions.messages import Decision
from shardkv_server.core.partition.outbox.messages import Batch, Resolve
from tests.simulation.transactions.stage import play
from tests.simulation.world import SimulationFailure

NAME, STALL_S = "aliases", 6
BY_KEY, BY_ALIAS = Schema.parse(range="key:int"), Schema.parse(hash="alias:int")


def put(stage, key, alias):
    position, body = encode_row(BY_KEY, {"key": key, "alias": alias})
    writes = [Write(0, position, Kind.PUT, body)]
    return stage.beside(lambda client: client.write(stage.record_of(NAME), writes))


def hold_news_of(stage, key):
    layout = stage.metadata.map.layout(stage.record_of(NAME).layout)
    source = layout.at(BY_KEY.position([key])).id
    return stage.hold(Batch, where=lambda batch: batch.source == source)


def half_copied(stage):
    """Rows 0, 1 and 2 have a partition each. The last is kept from the shadow table."""
    points = tuple(BY_KEY.prefix([key]) for key in (1, 2))
    stage.order(admin.CreateTable(NAME, BY_KEY, "create", split_at=points))
    yield from stage.until_all_know(NAME, bool)
    puts = [put(stage, key, alias=key) for key in range(3)]
    yield from stage.until(lambda: all(each.done() for each in puts))
    last = hold_news_of(stage, 2)
    stage.controller.submit(
        admin.RekeyTable(NAME, BY_ALIAS, "rekey", partitions=2),
        lambda plan: stage.world.after(0, stage.order, admin.SteerPlan(plan.id, "approve")),
    )
    yield from stage.reach(last)
    yield 1
    return last


def ends_with_key(stage, schema):
    yield from stage.demand(lambda: not stage.record_of(NAME).rekeying, "the plan goes on", 20)
    if stage.record_of(NAME).schema != schema:
        raise SimulationFailure(f"the table has the key {stage.record_of(NAME).schema.names}")


def the_news_waits_in_an_outbox(stage):
    last = yield from half_copied(stage)
    news = hold_news_of(stage, 0)
    put(stage, 0, alias=7)
    yield from stage.reach(news)
    put(stage, 1, alias=0)
    yield STALL_S
    news.open()
    last.open()
    yield from ends_with_key(stage, BY_ALIAS)


def the_news_waits_behind_a_lock(stage):
    async def hand_over(client):
        attempt = Attempt(client.dispatcher)
        for row in {"key": 1, "alias": 0}, {"key": 0, "alias": 7}:
            attempt.write(stage.record_of(NAME), drafts.put(BY_KEY, row))
        await attempt.commit()

    last = yield from half_copied(stage)
    news = stage.hold(Resolve | Decision)
    stage.run_beside(hand_over)
    yield from stage.reach(news)
    yield STALL_S
    news.open()
    last.open()
    yield from ends_with_key(stage, BY_ALIAS)


def both_rows_keep_the_key(stage):
    yield from half_copied(stage)
    put(stage, 1, alias=0)
    yield from ends_with_key(stage, BY_KEY)


HANDOVERS = [the_news_waits_in_an_outbox, the_news_waits_behind_a_lock]


@pytest.mark.parametrize("script", HANDOVERS)
def test_a_key_that_passes_between_rows_is_no_collision(script):
    play(script)


def test_a_true_collision_fails_the_plan():
    with pytest.raises(SimulationFailure, match=r"rows \(0\) and \(1\) would both get the key"):
        play(both_rows_keep_the_key)


@pytest.mark.parametrize("script", HANDOVERS)
def test_the_plan_fails_if_the_primaries_are_not_asked(monkeypatch, script):
    monkeypatch.setattr(Collisions, "is_certain", lambda self, *case: True)
    with pytest.raises(SimulationFailure, match="has the key"):
        play(script)

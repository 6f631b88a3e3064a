"""In the simulator: rows get a later expiry while a rekey holds copies with the former one."""

from unittest.mock import patch

import pytest

from shardkv_proto import admin
from shardkv_proto.encoding.rows import encode_row, expiry_of
from shardkv_proto.operations import Kind, Write
from shardkv_server.core.features.expiry.revision import ExpiryRevision
from tests.reshaping.test_collisions import BY_ALIAS, BY_KEY, NAME, ends_with_key, hold_news_of
from tests.simulation.transactions.stage import play

TTL_S, FIELD_S = 5, 4_102_444_800


@pytest.mark.parametrize(
    ("change", "expiry_ms"),
    [
        (lambda id: admin.SetTtl(id, 0, existing=True), 0),
        (lambda id: admin.SetTtlField(id, "until"), 1000 * FIELD_S),
    ],
    ids=["reset", "field"],
)
def test_a_row_whose_life_was_lengthened_outlasts_the_cutover(change, expiry_ms):
    def expiries(stage):
        reading = stage.beside(lambda client: client.scan(stage.record_of(NAME), False, 100))
        yield from stage.until(reading.done)
        return list(map(expiry_of, reading.result()))

    def script(stage):
        points = (BY_KEY.prefix([1]),)
        stage.order(admin.CreateTable(NAME, BY_KEY, "create", split_at=points, ttl_ms=1000 * TTL_S))
        yield from stage.until_all_know(NAME, bool)
        rows = (encode_row(BY_KEY, {"key": n, "alias": n, "until": FIELD_S}) for n in range(2))
        writes = [Write(n, position, Kind.PUT, body) for n, (position, body) in enumerate(rows)]
        yield from stage.until(
            stage.beside(lambda client: client.write(stage.record_of(NAME), writes)).done
        )
        last = hold_news_of(stage, 1)
        stage.controller.submit(
            admin.RekeyTable(NAME, BY_ALIAS, "rekey", partitions=1),
            lambda plan: stage.world.after(0, stage.order, admin.SteerPlan(plan.id, "approve")),
        )
        yield from stage.reach(last)
        yield 1
        stage.order(change(stage.record_of(NAME).id))
        yield TTL_S
        assert (yield from expiries(stage)) == [expiry_ms] * 2
        with patch.object(ExpiryRevision, "work", lambda self: 0):  # As in a large table.
            last.open()
            yield from ends_with_key(stage, BY_ALIAS)
            yield 2
        yield from stage.until(lambda: not stage.record_of(NAME).is_changing_ttl)
        assert (yield from expiries(stage)) == [expiry_ms] * 2

    play(script)

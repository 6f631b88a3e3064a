"""How fast plans run, and what they and splits leave for writers, in virtual time."""

from collections import defaultdict
from unittest.mock import patch

import pytest

from shardkv_proto import admin
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Write, request_id
from shardkv_server.core.node import Node
from shardkv_server.core.partition import idempotency
from shardkv_server.core.replication import learner, pacing, seal, tracker
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage import sections, store
from tests.simulation.nodes import SimulatedNode
from tests.simulation.operations import ask, token
from tests.simulation.scripts import play

PAGE_BYTES = 16_000
ROWS = 600


def prepare(stage, partitions):
    """A table of 2.4 MB, a new node, and a plan that gives it all that another holds."""
    cluster = stage.cluster
    schema = Schema.parse(hash="key:int")
    yield from ask(cluster, admin.CreateTable("big", schema, token(cluster), partitions=partitions))
    yield 0.5
    rows = (encode_row(schema, {"key": key, "pad": "x" * 4_000}) for key in range(ROWS))
    writes = [Write(n, position, Kind.PUT, body) for n, (position, body) in enumerate(rows)]
    yield from stage.client.write(cluster.metadata.map.tables["big"], writes)
    cluster.nodes.append(SimulatedNode(cluster, "new"))
    cluster.nodes[-1].start()
    yield 2.5  # For the controller to hear of the sizes.
    held = cluster.metadata.map.partitions_of(cluster.metadata.map.tables["big"])[0]
    drain = (cluster.by_id[held.primary].name,)
    return (yield from ask(cluster, admin.MakePlan(token(cluster), drain=drain)))


def run(stage, plan, rate, watch=lambda: None):
    """Returns the seconds that were forecast at the start, and those that it took."""
    began = stage.world.now
    with patch.object(learner, "PAGE_BYTES", PAGE_BYTES):
        plan = yield from ask(stage.cluster, admin.SteerPlan(plan.id, "approve", rate=rate))
        forecast_s = plan.progress.seconds_left
        while plan.state == "running":
            watch()
            plan = yield from ask(stage.cluster, admin.GetPlan(plan.id))
    assert plan.state == "done"
    return forecast_s, stage.world.now - began


@pytest.mark.parametrize("partitions", [1, 40])
def test_a_plan_keeps_to_its_rate_and_its_forecast(partitions):
    def script(stage):
        stage.world.latency = lambda: 0.001
        plan = yield from prepare(stage, partitions)
        rate = plan.forecast.moved_bytes // 12
        forecast_s, took_s = yield from run(stage, plan, rate)
        assert 0.9 < plan.forecast.moved_bytes / took_s / rate < 1.05
        assert 0.9 < forecast_s / took_s < 1.1

    play(script)


def test_the_forecast_follows_a_new_rate_at_once():
    def script(stage):
        plan = yield from prepare(stage, 1)
        rate = plan.forecast.moved_bytes // 40
        with patch.object(learner, "PAGE_BYTES", PAGE_BYTES):
            yield from ask(stage.cluster, admin.SteerPlan(plan.id, "approve", rate=rate))
            yield 4
            faster = admin.SteerPlan(plan.id, "throttle", rate=10 * rate)
            plan, began = (yield from ask(stage.cluster, faster)), stage.world.now
            forecast_s = plan.progress.seconds_left
            while plan.state == "running":
                yield 0.1
                plan = yield from ask(stage.cluster, admin.GetPlan(plan.id))
        assert 0.75 < forecast_s / (stage.world.now - began) < 1.25

    play(script)


def test_a_copy_takes_several_pages_in_each_round_trip():
    def script(stage):
        plan = yield from prepare(stage, 1)
        stage.world.latency = lambda: 0.04
        _, took_s = yield from run(stage, plan, 10**9)
        assert took_s < plan.forecast.moved_bytes / PAGE_BYTES * 0.08 / 3

    play(script)


def test_a_copy_leaves_room_in_the_memtable_for_writers(monkeypatch):
    monkeypatch.setattr(store, "BULK_BYTES_MAX", 200_000)

    def script(stage):
        plan, sizes = (yield from prepare(stage, 1)), []
        for node in stage.cluster.nodes:
            node.checkpoint_s = 0.2
        name = next(move.target for move in plan.moves if move.table == "big")
        target = next(node.core for node in stage.cluster.nodes if node.name == name)
        yield from run(stage, plan, 10**9, lambda: sizes.append(target.store.checkpoint_bytes))
        assert 150_000 < max(sizes) < 300_000

    play(script)


@pytest.mark.parametrize(("calls", "least_s", "most_s"), [(0, 0, 0.01), (9, 0.03, 0.06)])
def test_pages_that_are_picked_from_a_shared_section_give_way_to_callers(
    monkeypatch, calls, least_s, most_s
):
    read_at = defaultdict(list)

    def read_in_5_ms(copy, fetch, start):
        if start.startswith(sections.IDEMPOTENCY.prefix):
            copy.runtime.clock.leap(0.005)
            read_at[fetch.copy].append(copy.runtime.clock.now())
        return learner.read_chunk(copy, fetch, start)

    def begin_busy_tick(runtime):
        runtime.calls = calls
        begin_tick(runtime)

    def script(stage):
        stage.world.latency = lambda: 0.001
        for value in range(30):
            yield from stage.put(value)
        plan = yield from prepare(stage, 1)
        yield from run(stage, plan, 10**9)

    begin_tick = Runtime.begin_tick
    monkeypatch.setattr(Runtime, "begin_tick", begin_busy_tick)
    monkeypatch.setattr(tracker, "read_chunk", read_in_5_ms)
    monkeypatch.setattr(idempotency, "_COPY_REQUESTS", 1)
    play(script)
    times = max(read_at.values(), key=len)
    assert least_s < (times[-1] - times[0]) / (len(times) - 1) < most_s


def test_a_copy_ends_though_requests_come_faster_than_it_reads_their_outcomes(monkeypatch):
    monkeypatch.setattr(idempotency, "_COPY_REQUESTS", 1)
    monkeypatch.setattr(pacing, "PAGES_MAX", 1)

    def script(stage):
        plan = yield from prepare(stage, 1)
        stage.world.latency = lambda: 0.02
        monkeypatch.setattr(Node, "tick", tick_with_a_request)
        plan = yield from ask(stage.cluster, admin.SteerPlan(plan.id, "approve", rate=10**9))
        deadline = stage.world.now + 20
        while plan.state == "running":
            assert stage.world.now < deadline
            plan = yield from ask(stage.cluster, admin.GetPlan(plan.id))

    def tick_with_a_request(core, *arguments, tick=Node.tick):
        elsewhere = idempotency.Group(b"", b"", {}).encode()
        core.idempotency.add(request_id(core.clock.request_ms(), bytes(8)), elsewhere)
        tick(core, *arguments)

    play(script)


def test_a_busy_primary_serves_on_after_a_seal_and_loses_no_write_by_it():
    def script(stage):
        parent, primary = stage.partition.id, stage.nodes[0]
        role, stored_late = primary.core.partitions[parent].replica.role, 0
        yield from stage.put(0)
        position, _ = encode_row(stage.cluster.table.schema, {"key": 15})
        with patch.object(seal, "LIGHT_BYTES", 0):
            stage.cluster.controller.submit(admin.SplitPartition("t", position), lambda _: None)
            for value in range(1, 100):
                was_sealed = role.copy.record.sealed
                assert (yield from stage.put(value))
                stored_late += was_sealed and stage.partition.id == parent
        assert stored_late and stage.partition.id != parent
        yield from stage.expect(99)

    play(script)

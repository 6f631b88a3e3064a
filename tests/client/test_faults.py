"""What the client does about each thing that a node can do to it."""

import asyncio

import pytest

from shardkv import (
    ConditionFailed,
    Error,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    PartialWrite,
    Unavailable,
)
from shardkv.internal.requests import calls, gathering
from shardkv.internal.retry import parse_name
from shardkv_net.link import FIRST_CONNECTION_SECONDS
from shardkv_proto.encoding.rows import encode_fields, stored_row
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.operations import Status, request_time_ms
from shardkv_proto.requests import Reply
from tests.client.scripted import position, refused, written
from tests.deadlines import giving_up, hurried

ROUTES = ["direct", "router", "any"]


def name_of(request, item=0):
    return request.body.request_id, request.body.writes[item].ordinal


def positions_in(request):
    return [write.position for write in request.body.writes]


def ordinals_in(request):
    return [write.ordinal for write in request.body.writes]


def accept(request):
    return written(*[Status.OK] * len(request.body.writes))


def absent(request):
    count = len(request.body.positions)
    return Reply(statuses=[Status.OK] * count, values=[b""] * count)


async def linked(scripted):
    """A client and its table, once it has a link to node a, which is then as it was."""
    db = await scripted.connect()
    table, scripted.a.script = await db.table("t"), absent
    await table.get(1)
    scripted.a.script, scripted.a.seen = None, []
    return db, table


@pytest.mark.parametrize("route", ROUTES)
async def test_a_write_keeps_its_name_when_its_primary_dies(scripted, route):
    table = await scripted.table(route=route)
    put = asyncio.create_task(table.put({"id": 1}))
    first, _ = await scripted.a.next()
    await scripted.a.server.stop(None)
    scripted.b.script = accept
    scripted.publish(scripted.partition(1, "b"))
    assert await put == 7
    assert name_of(scripted.b.seen[-1]) == name_of(first)


async def test_a_silent_primary_is_left_once_the_map_has_another(scripted):
    table = await scripted.table(timeout=600)
    get = asyncio.create_task(table.get(1))
    await scripted.a.next()
    scripted.b.script = absent
    scripted.publish(scripted.partition(1, "b"))
    assert await asyncio.wait_for(get, 30) is None


async def test_refusals_end_as_unavailable_with_the_nodes_reason(scripted, monkeypatch):
    # The last attempt gets half of the time for its answer, or a slow one would leave a doubt.
    monkeypatch.setattr(calls, "LAST_ATTEMPT_SHARE", 0.5)
    monkeypatch.setattr(calls, "LAST_ATTEMPT_SECONDS_MAX", 60)
    db, table = await linked(scripted)
    scripted.a.script = lambda _: refused(message="partition 1 is overloaded")
    with hurried(db, 4), pytest.raises(Unavailable, match="partition 1 is overloaded"):
        await table.put({"id": 1})
    assert len(scripted.a.seen) > 1
    assert len(set(map(name_of, scripted.a.seen))) == 1


async def test_silence_ends_in_doubt_and_the_write_can_be_sent_again(scripted):
    (db, hasty), patient = await linked(scripted), await scripted.table()
    with hurried(db, 1):
        results = await asyncio.gather(
            hasty.put({"id": 0}), hasty.put({"id": 1}), hasty.get(1), return_exceptions=True
        )
    assert list(map(type, results)) == [OutcomeUnknown, OutcomeUnknown, Unavailable]
    asked = [await scripted.a.next(), await scripted.a.next()]
    (first,) = [request for request, _ in asked if request.kind == "writes"]
    assert parse_name(results[1].request_id)[:2] == name_of(first, 1)

    scripted.a.script = accept
    await patient.put({"id": 1}, request_id=results[1].request_id)
    assert name_of(scripted.a.seen[-1]) == name_of(first, 1)


async def test_a_write_that_never_left_is_unavailable(scripted):
    silent = scripted.silent_address()
    scripted.change_node("a", address=silent, peer_address=silent)
    db = await scripted.connect()
    table = await db.table("t")
    with hurried(db, 0.3), pytest.raises(Unavailable, match="a did not answer"):
        await table.put({"id": 1})


async def test_an_expired_id_is_replaced_by_one_from_the_nodes_clock(scripted):
    table = await scripted.table()
    feed = table._dispatcher(None).network.feed
    while not feed.live:  # The update that shows this sets the clock too.
        await feed.changed()
    put = asyncio.create_task(table.put({"id": 1}))
    _, respond = await scripted.a.next()
    respond(refused(Status.EXPIRED, clock_ms=5_000_000))
    second, respond = await scripted.a.next()
    assert 5_000_000 <= request_time_ms(second.body.request_id) < 5_060_000
    respond(written(Status.OK))
    assert await put == 7


async def test_an_id_that_expires_while_in_doubt_is_not_replaced(scripted):
    table = await scripted.table()
    replies = iter([written(Status.IN_DOUBT), refused(Status.EXPIRED, clock_ms=1)])
    scripted.a.script = lambda _: next(replies)
    with pytest.raises(OutcomeUnknown):
        await table.put({"id": 1})


async def test_callers_share_a_request_but_not_their_fates(scripted):
    table = await scripted.table()
    puts = [asyncio.create_task(table.put({"id": key})) for key in range(5)]
    request, respond = await scripted.a.next()
    assert positions_in(request) == [position(key) for key in range(5)]
    puts[0].cancel()
    puts[1].cancel()
    scripted.a.script = accept
    respond(written(Status.OK, Status.RETRY, Status.CONDITION_FAILED, Status.RETRY, Status.OK))
    results = await asyncio.gather(*puts[2:], return_exceptions=True)
    assert (type(results[0]), results[1:]) == (ConditionFailed, [7, 7])
    assert ordinals_in(scripted.a.seen[-1]) == [3]  # The cancelled one is not sent again.


async def test_a_crowd_that_is_not_answered_holds_up_nobody_else(scripted):
    table = await scripted.table(timeout=600)
    crowd = asyncio.gather(*map(table.get, range(20)))
    request, respond = await scripted.a.next()
    scripted.a.script = absent
    assert await asyncio.wait_for(table.get(1), 30) is None
    respond(absent(request))
    assert await crowd == [None] * 20


async def test_nobody_is_gathered_behind_a_crowd_while_an_earlier_one_is_stalled(
    scripted, monkeypatch
):
    monkeypatch.setattr(gathering, "STALL_SECONDS", 0)
    table, gets = await scripted.table(timeout=600), []
    for hold_seconds in (0, 0, 500, 500):  # The second crowd finds the first overdue.
        monkeypatch.setattr(gathering, "HOLD_SECONDS_MAX", hold_seconds)
        gets.append(asyncio.gather(*map(table.get, range(20))))
        request, _ = await scripted.a.next()
        assert len(request.body.positions) == 20
    scripted.b.script = absent
    scripted.publish(scripted.partition(1, "b"))
    assert await asyncio.gather(*gets) == [[None] * 20] * 4


async def test_writes_to_a_partition_that_fell_behind_travel_apart(scripted, monkeypatch):
    monkeypatch.setattr(calls, "STALLED_SECONDS", 500)
    middle = position(50)
    halves = scripted.partition(2, "a", end=middle), scripted.partition(3, "a", start=middle)
    scripted.publish(*halves, deleted=["partition-1"])
    table = await scripted.table(timeout=600)
    puts = [asyncio.create_task(table.put({"id": key})) for key in (1, 2, 99)]
    request, respond = await scripted.a.next()
    assert request.body.shared
    respond(written(Status.OK, Status.RETRY, Status.IN_DOUBT))
    asked = [await scripted.a.next() for _ in range(2)]
    puts += [asyncio.create_task(table.put({"id": key})) for key in (3, 98, 4)]
    asked += [await scripted.a.next() for _ in range(2)]
    assert [positions_in(request) for request, _ in asked] == [
        list(map(position, keys)) for keys in ([2], [99], [3, 4], [98])
    ]
    for request, respond in asked:
        respond(accept(request))
    assert await asyncio.gather(*puts) == [7] * 6


def answers(*statuses):
    return Reply(statuses=statuses, values=[b""] * len(statuses))


async def test_batches_of_gets_share_a_request_but_not_their_fates(scripted):
    table = await scripted.table(timeout=600)
    batches = [[0, 1], [], [2, 3], [4], [5, 6]]
    stalled, empty, cancelled, invalid, sound = map(
        asyncio.create_task, map(table.get_many, batches)
    )
    request, respond = await scripted.a.next()
    assert request.body.positions == [position(key) for key in range(7)]
    cancelled.cancel()
    ok, retry = Status.OK, Status.RETRY
    respond(answers(ok, retry, retry, ok, Status.INVALID, ok, ok))
    assert (await empty, await sound) == ([], [None, None])
    with pytest.raises(InvalidRequest):
        await invalid
    request, respond = await scripted.a.next()
    assert request.body.positions == [position(1)]
    respond(absent(request))
    assert await stalled == [None, None]


async def test_what_found_no_room_does_not_wait_out_anothers_pause(scripted, monkeypatch):
    monkeypatch.setattr(calls, "pause_seconds", lambda pauses: 500)
    table = await scripted.table(timeout=600)
    stalled, large = (asyncio.create_task(table.get_many([key])) for key in (0, 1))
    _, respond = await scripted.a.next()
    scripted.a.script = absent
    respond(answers(Status.RETRY, Status.NO_ROOM))
    assert await asyncio.wait_for(large, 30) == [None]
    stalled.cancel()


async def test_the_rest_of_a_batch_that_a_node_has_cut_gets_a_timeout_of_its_own(scripted):
    db, table = await linked(scripted)
    with hurried(db, 600):
        putting = asyncio.create_task(table.put_many({"id": key} for key in range(3)))
        _, respond = await scripted.a.next()
    with hurried(db, 1):
        respond(written(Status.OK, Status.NO_ROOM, Status.NO_ROOM))
        with pytest.raises(PartialWrite, match="1 rows written"):
            await asyncio.wait_for(putting, 30)


async def test_a_batch_is_regrouped_after_a_split(scripted):
    table = await scripted.table()
    putting = asyncio.create_task(table.put_many({"id": key} for key in range(4)))
    first, _ = await scripted.a.next()
    scripted.a.script = scripted.b.script = accept
    halves = (
        scripted.partition(2, "a", end=position(2)),
        scripted.partition(3, "b", start=position(2)),
    )
    scripted.publish(*halves, deleted=["partition-1"])
    assert await putting == 4
    left, right = scripted.a.seen[-1], scripted.b.seen[-1]
    assert (ordinals_in(left), ordinals_in(right)) == ([0, 1], [2, 3])
    assert left.body.request_id == right.body.request_id == first.body.request_id


async def test_a_key_is_never_in_two_batches_in_flight(scripted):
    table = await scripted.table()
    keys = [*range(2 * BATCH_ITEMS_MAX), 0]
    putting = asyncio.create_task(table.put_many({"id": key} for key in keys))
    (first, answer_first), (second, answer_second) = (
        await scripted.a.next(),
        await scripted.a.next(),
    )
    answer_second(accept(second))
    answer_first(refused())
    again, answer = await scripted.a.next()
    assert again.body == first.body
    scripted.a.script = accept
    answer(accept(again))
    assert await putting == len(keys)
    assert positions_in(scripted.a.seen[-1]) == [position(0)]


async def test_a_partial_write_accounts_for_every_row(scripted):
    table = await scripted.table()
    fates = {position(0): Status.OK, position(1): Status.RETRY, position(2): Status.IN_DOUBT}
    scripted.a.script = lambda request: written(*map(fates.get, positions_in(request)))
    with giving_up(refusals=3), pytest.raises(PartialWrite) as raised:
        await table.put_many([{"id": 0}, {"id": 1}, {"id": 2}, {"id": 0}])
    error = raised.value
    assert (error.applied, error.failed, error.in_doubt) == (2, [{"id": 1}], [{"id": 2}])


@pytest.mark.parametrize("unreachable", ["silent", "another node"])
async def test_direct_goes_through_the_entry_point_to_a_node_it_cannot_reach(
    scripted, unreachable, monkeypatch
):
    monkeypatch.setattr("shardkv_net.link.FIRST_CONNECTION_SECONDS", FIRST_CONNECTION_SECONDS)
    address = scripted.silent_address() if unreachable == "silent" else scripted.b.address
    scripted.change_node("a", address=address)
    scripted.a.script = absent
    table = await scripted.table(scripted.a.address)
    assert await table.get(1) is None
    assert not scripted.b.seen


async def test_stale_reads_spread_over_the_copies_that_are_up(scripted):
    scripted.a.script = scripted.b.script = absent
    table = await scripted.table()
    for _ in range(40):
        await table.get(1, stale=True)
    assert scripted.a.seen
    assert scripted.b.seen

    scripted.change_node("a", state="down")
    scripted.a.script = None
    table = await scripted.table()
    for _ in range(20):
        assert await table.get(1, stale=True) is None


async def test_a_dropped_table_ends_the_calls_that_wait_for_it(scripted):
    table = await scripted.table()
    get = asyncio.create_task(table.get(1))
    await scripted.a.next()
    scripted.publish(deleted=["table-1", "partition-1"])
    with pytest.raises(NotFound, match="dropped"):
        await get


async def test_closing_ends_the_calls_that_wait(scripted):
    db = await scripted.connect()
    table = await db.table("t")
    put = asyncio.create_task(table.put({"id": 1}))
    await scripted.a.next()
    await db.close()
    with pytest.raises(OutcomeUnknown, match="closed"):
        await put
    with pytest.raises(Error, match="closed"):
        await table.get(1)


def pages_of(cluster, node):
    """Serves keys 1 to 100, at most seven to a page, where the map says that `node` leads."""

    def serve(request):
        scan, layout = request.body, cluster.feed.map.layout(1)
        partition = layout.before(scan.end) if scan.reverse else layout.at(scan.start)
        if partition.primary != node:
            return refused()
        start, end = max(scan.start, partition.start), min(scan.end, partition.end)
        inside = [key for key in range(1, 101) if start <= position(key) < end]
        keys = sorted(inside, reverse=scan.reverse)[: min(scan.limit or 7, 7)]
        resume = start if scan.reverse else end
        if len(keys) < len(inside):
            resume = position(keys[-1] if scan.reverse else keys[-1] + 1)
        rows = [stored_row(1, encode_fields({"id": key})) for key in keys]
        return Reply(positions=list(map(position, keys)), values=rows, resume=resume)

    return serve


@pytest.mark.parametrize("reverse", [False, True])
async def test_a_scan_and_its_cursor_outlive_a_split(scripted, reverse):
    scripted.a.script, scripted.b.script = pages_of(scripted, "a"), pages_of(scripted, "b")
    table = await scripted.table()
    scan = table.scan(reverse=reverse)
    head = [(await anext(scan))["id"] for _ in range(10)]
    cursor = scan.cursor
    middle = position(50)
    halves = scripted.partition(2, "a", end=middle), scripted.partition(3, "b", start=middle)
    scripted.publish(*halves, deleted=["partition-1"])
    for rest in (scan, table.scan(reverse=reverse, cursor=cursor)):
        assert head + [row["id"] async for row in rest] == sorted(range(1, 101), reverse=reverse)


async def test_a_scan_goes_on_after_an_error_however_it_is_iterated(scripted):
    serve, failures = pages_of(scripted, "a"), iter([False, True])
    scripted.a.script = lambda ask: refused(Status.INVALID) if next(failures, False) else serve(ask)
    scan = (await scripted.table()).scan()
    rows, seen = aiter(scan), []
    with pytest.raises(InvalidRequest):
        while True:
            seen.append(await anext(rows))
    async for row in rows:
        seen += [row, await anext(scan, None)]
    assert [row["id"] for row in seen if row] == list(range(1, 101))


async def test_a_small_limit_reads_one_partition(scripted):
    middle = position(50)
    halves = scripted.partition(2, "a", end=middle), scripted.partition(3, "b", start=middle)
    scripted.publish(*halves, deleted=["partition-1"])
    scripted.a.script = pages_of(scripted, "a")
    page = await (await scripted.table()).scan_page(limit=3)
    assert page.rows == [{"id": 1}, {"id": 2}, {"id": 3}]
    assert ([request.body.limit for request in scripted.a.seen], scripted.b.seen) == ([4], [])
